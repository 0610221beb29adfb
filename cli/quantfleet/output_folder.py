"""The folder that `build` writes and `serve` reads.

It is two things at once: the artifact's plain files, and an OCI layout whose blobs are hard links to
them, tagged with the model's name. Files that someone else put there are never touched.

A new artifact is staged whole before the old one is touched, so the next build can finish a swap that was
killed half way.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.core.scratch import locked, scratch_folder
from quantfleet_runtime.store import Store
from quantfleet_runtime.store.base import corrupt
from quantfleet_runtime.store.layout import BLOBS, INDEX, MARKER, Layout
from quantfleet_runtime.store.manifest import file_digest

_TELLTALES = ("artifact.json", "model.onnx", "report.json", "report.html", INDEX)
_STAGED = ".quantfleet-next"


def check_writable(folder: Path) -> None:
    """Before the build, so that its minutes are not spent in vain."""
    if folder.exists() and not folder.is_dir():
        raise Failure(Cause.INVALID_SPEC, f"--output {folder} is a file; name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        _swap(folder)
        _refuse_foreign(folder, set(_TELLTALES))
    tempfile.TemporaryFile(dir=folder).close()


def write(store: Store, digest: str, folder: Path, name: str) -> None:
    """Replaces the artifact that an earlier build left, so a failed gate never lies beside a model."""
    manifest = store.manifest(digest)
    folder.mkdir(exist_ok=True)
    with locked(folder), scratch_folder(folder) as scratch:
        _swap(folder)
        _refuse_foreign(folder, set(manifest.files))
        staged = Layout(scratch / "artifact")
        store.copy(digest, staged, name)
        for path, blob in manifest.files.items():
            _link(staged.path_of(blob.digest), staged.folder / path)
        staged.folder.rename(folder / _STAGED)
        _swap(folder)


def remove_report(folder: Path) -> None:
    """Removes what a failed build wrote, and the folder too if nothing else is in it."""
    with suppress(Failure, OSError):
        if not read_info(folder).summary.servable:
            for path in _ours(folder):
                (folder / path).unlink(missing_ok=True)
            for emptied in (folder / BLOBS, (folder / BLOBS).parent, folder):
                emptied.rmdir()


def _swap(folder: Path) -> None:
    """Puts a staged artifact in place of the old one. It can be repeated from any point."""
    staged = folder / _STAGED
    # An index is the last of its files both to go and to come, so it names all that is left to remove.
    if (staged / INDEX).exists():
        for path in _ours(folder):
            (folder / path).unlink(missing_ok=True)
        (folder / INDEX).unlink(missing_ok=True)
        for file in sorted(filter(Path.is_file, staged.rglob("*")), key=lambda file: file == staged / INDEX):
            destination = folder / file.relative_to(staged)
            destination.parent.mkdir(parents=True, exist_ok=True)
            file.replace(destination)
    shutil.rmtree(staged, ignore_errors=True)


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


def _ours(folder: Path) -> list[str]:
    """What an earlier build wrote here. The files that list the others come last."""
    layout = Layout(folder)
    with suppress(Failure, ValueError):
        (digest,) = layout.tags().values()
        manifest = layout.manifest(digest)
        if _TELLTALES[0] in manifest.files:
            digests = [*(blob.digest for blob in manifest.blobs), digest]
            blobs = (f"{BLOBS}/{d.removeprefix('sha256:')}" for d in digests)
            return [*manifest.files, MARKER, *blobs, INDEX]
    return []


def _refuse_foreign(folder: Path, paths: set[str]) -> None:
    if taken := sorted(path for path in paths.difference(_ours(folder)) if (folder / path).exists()):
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
