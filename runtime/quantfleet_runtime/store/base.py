"""What a registry and a layout folder have in common.

Two invariants hold for both: nothing is read without its digest being checked, and a manifest is
written only after all its blobs, so an interrupted push leaves nothing that looks complete.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.scratch import scratch_folder
from quantfleet_runtime.store.manifest import EMPTY, Blob, Manifest, describe, digest_of, is_digest, parse


class TagTaken(Failure):
    """The tag names another manifest, and the store will not move it."""


class Store(ABC):
    location: str

    def expect_writes(self) -> None:  # noqa: B027
        """Call it before the first read: Quay lets nobody but a writer look into a new repository."""

    @abstractmethod
    def read_manifest(self, reference: str) -> bytes | None:
        """By tag or digest, unchecked. None if there is none."""

    @abstractmethod
    def write_manifest(self, manifest: Manifest, tag: str | None) -> None: ...

    @abstractmethod
    def has_blob(self, blob: Blob) -> bool: ...

    @abstractmethod
    def download(self, blob: Blob, destination: Path) -> None:
        """Writes through `write_verified`."""

    @abstractmethod
    def upload(self, blob: Blob, source: Path) -> None:
        """Replaces the blob if it exists."""

    def resolve(self, tag: str) -> str | None:
        content = self.read_manifest(tag)
        return None if content is None else digest_of(content)

    def manifest(self, reference: str) -> Manifest:
        content = self.read_manifest(reference)
        if content is None:
            raise Failure(Cause.ARTIFACT_NOT_FOUND, f"{self.location} does not hold {reference}")
        if is_digest(reference) and digest_of(content) != reference:
            raise corrupt(f"the manifest {reference} in {self.location}")
        return parse(content)

    def push(self, folder: Path, tag: str | None, *, overwrite: bool = False) -> str:
        """`overwrite` sends blobs that the store claims to have, which mends corrupt ones."""
        manifest = self.upload_files(folder, overwrite=overwrite)
        self.write_manifest(manifest, tag)
        return manifest.digest

    def upload_files(self, folder: Path, *, overwrite: bool) -> Manifest:
        """Leaves the manifest to be written."""
        self.expect_writes()
        manifest = describe(folder)
        with scratch_folder() as scratch:
            empty = scratch / "empty"
            empty.write_bytes(EMPTY)
            for blob in manifest.blobs:
                if overwrite or not self.has_blob(blob):
                    self.upload(blob, folder / blob.path if blob.path else empty)
        return manifest

    def pull(self, reference: str, folder: Path, only: Collection[str] | None = None) -> str:
        manifest = self.manifest(reference)
        folder.mkdir(parents=True, exist_ok=True)
        for path, blob in manifest.files.items():
            if only is None or path in only:
                self.download(blob, folder / path)
        return manifest.digest

    def copy(self, reference: str, destination: "Store", tag: str | None) -> str:
        """Keeps the manifest byte for byte, and so the digest."""
        destination.expect_writes()
        manifest = self.manifest(reference)
        with scratch_folder() as scratch:
            for blob in manifest.blobs:
                if not destination.has_blob(blob):
                    self.download(blob, scratch / "blob")
                    destination.upload(blob, scratch / "blob")
        destination.write_manifest(manifest, tag)
        return manifest.digest


def corrupt(what: str) -> Failure:
    return Failure(
        Cause.DIGEST_MISMATCH,
        f"{what} does not match its digest: it is damaged or was altered; build it again",
    )


def write_verified(chunks: Iterable[bytes], blob: Blob, destination: Path, origin: str) -> None:
    """`destination` appears only whole and correct."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    hasher, size = hashlib.sha256(), 0
    with scratch_folder(destination.parent) as scratch:
        partial = scratch / "blob"
        with partial.open("wb") as file:
            for chunk in chunks:
                hasher.update(chunk)
                size += file.write(chunk)
                if size > blob.size:
                    break
        if size != blob.size or f"sha256:{hasher.hexdigest()}" != blob.digest:
            raise corrupt(f"{blob.path or blob.digest} in {origin}")
        partial.replace(destination)
