"""Image archives for the nodes' containerd."""

import hashlib
import io
import json
import platform
import shutil
import tarfile
from collections.abc import Collection
from pathlib import Path
from typing import IO

REFERENCE = "org.opencontainers.image.ref.name"


def write_pause_image(path: Path, name: str) -> None:
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as archive:
        archive.add("/bin/busybox", "bin/busybox")
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Entrypoint": ["/bin/busybox", "sleep", "inf"], "User": "65532"},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer.getvalue()).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    with tarfile.open(path, "w") as archive:
        _add(archive, "layer.tar", layer.getvalue())
        _add(archive, "config.json", json.dumps(config).encode())
        _add(archive, "manifest.json", json.dumps(manifest).encode())


def stream_images(layout: Path, names: Collection[str], known: Collection[str], output: IO[bytes]) -> None:
    """Writes images of an OCI layout as an archive, leaving out the layers that the node has."""
    index = json.loads((layout / "index.json").read_text())
    index["manifests"] = [m for m in index["manifests"] if m.get("annotations", {}).get(REFERENCE) in names]
    digests = set()
    for entry in index["manifests"]:
        entry["annotations"]["io.containerd.image.name"] = entry["annotations"][REFERENCE]
        manifest = json.loads((layout / blob_path(entry["digest"])).read_text())
        digests |= {entry["digest"], manifest["config"]["digest"]}
        digests |= {layer["digest"] for layer in manifest["layers"] if layer["digest"] not in known}
    small = {"oci-layout": (layout / "oci-layout").read_bytes(), "index.json": json.dumps(index).encode()}
    # By hand, because tarfile copies gigabytes through Python 16 KiB at a time.
    for name, content in small.items():
        output.write(_entry(name, len(content)).tobuf() + content + _padding(len(content)))
    for path in map(blob_path, digests):
        size = (layout / path).stat().st_size
        output.write(_entry(path, size).tobuf())
        with (layout / path).open("rb") as blob:
            shutil.copyfileobj(blob, output, 1 << 20)
        output.write(_padding(size))
    output.write(bytes(2 * tarfile.BLOCKSIZE))


def blob_path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _entry(name: str, size: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    archive.addfile(_entry(name, len(content)), io.BytesIO(content))
