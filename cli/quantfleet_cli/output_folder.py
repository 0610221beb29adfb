"""The folder that `build` writes and `serve` reads.

It is two things at once: the artifact's plain files, and an OCI layout whose blobs are hard links to
them, tagged with the model's name. Files that someone else put there are never touched.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.store import Store
from quantfleet_runtime.store.base import corrupt
from quantfleet_runtime.store.layout import BLOBS, INDEX, MARKER, Layout
from quantfleet_runtime.store.manifest import file_digest

_TELLTALES = ("artifact.json", "model.onnx", "report.json", "report.html", INDEX)


def check_writable(folder: Path) -> None:
    """Before the build, so that its minutes are not spent in vain."""
    if folder.exists() and not folder.is_dir():
        raise Failure(Cause.INVALID_SPEC, f"--output {folder} is a file; name a folder")
    _refuse_foreign(folder, set(_TELLTALES))
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def write(store: Store, digest: str, folder: Path, name: str) -> None:
    """Replaces the artifact that an earlier build left, so a failed gate never lies beside a model."""
    manifest = store.manifest(digest)
    _refuse_foreign(folder, set(manifest.files))
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        staged = Layout(Path(scratch))
        store.copy(digest, staged, name)
        for path, blob in manifest.files.items():
            _link(staged.path_of(blob.digest), staged.folder / path)
        for path in _ours(folder):
            (folder / path).unlink(missing_ok=True)
        # The index goes first, so that the next build knows what an interrupted one left.
        files = [file for file in staged.folder.rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda f: (f.name != INDEX, f != staged.path_of(digest))):
            destination = folder / file.relative_to(staged.folder)
            destination.parent.mkdir(parents=True, exist_ok=True)
            file.replace(destination)


def verify(folder: Path) -> tuple[str, str]:
    """Checks every file against its digest, and returns the model's name and the artifact's digest."""
    layout = Layout(folder)
    tags = layout.tags()
    if len(tags) != 1:
        raise Failure(
            Cause.ARTIFACT_NOT_FOUND,
            f"{folder} holds no artifact; make one with `quantfleet build FILE -o {folder}`",
        )
    ((name, digest),) = tags.items()
    for path, blob in layout.manifest(digest).files.items():
        if not (folder / path).is_file():
            raise Failure(Cause.ARTIFACT_NOT_FOUND, f"{folder / path} is missing; build it again")
        if file_digest(folder / path) != blob.digest:
            raise corrupt(str(folder / path))
    return name, digest


def _ours(folder: Path) -> set[str]:
    """What an earlier build wrote here."""
    layout = Layout(folder)
    with suppress(Failure, ValueError):
        (digest,) = layout.tags().values()
        manifest = layout.manifest(digest)
        if _TELLTALES[0] in manifest.files:
            digests = [digest, *(blob.digest for blob in manifest.blobs)]
            return {
                INDEX,
                MARKER,
                *manifest.files,
                *(f"{BLOBS}/{d.removeprefix('sha256:')}" for d in digests),
            }
    return set()


def _refuse_foreign(folder: Path, paths: set[str]) -> None:
    if taken := sorted(path for path in paths - _ours(folder) if (folder / path).exists()):
        raise Failure(
            Cause.INVALID_SPEC,
            f"--output {folder} holds {', '.join(taken)}, which no earlier build wrote; name another folder",
        )


def _link(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, destination)
    except OSError:  # Not every file system has hard links.
        shutil.copyfile(source, destination)
