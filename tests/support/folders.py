"""Small folders to push, and ways to look at what comes back."""

import os

import pytest

from quantfleet_api.failures import Failure

FILES = {"model.onnx": os.urandom(3 << 20), "task/deep/task.json": b"{}", "empty": b""}


def write(folder, files=FILES):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def damage(root, digest):
    """Flips a byte of a blob, in a layout's folder or a registry's."""
    (found,) = (p for p in root.rglob(digest.removeprefix("sha256:")) if "blobs" in p.parts)
    file = found / "data" if found.is_dir() else found
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)


def refusal(call, *arguments):
    with pytest.raises(Failure) as caught:
        call(*arguments)
    return caught.value
