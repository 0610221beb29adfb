"""A store in a folder, in the OCI image layout that skopeo and oras read."""

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.store.base import Store, write_verified
from quantfleet_runtime.store.manifest import CHUNK, MEDIA_TYPE, Blob, Manifest, is_digest

INDEX = "index.json"
MARKER = "oci-layout"
BLOBS = "blobs/sha256"
_TAG = "org.opencontainers.image.ref.name"


class Layout(Store):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.location = str(folder)

    def path_of(self, digest: str) -> Path:
        return self.folder / BLOBS / digest.removeprefix("sha256:")

    def tags(self) -> dict[str, str]:
        return {tag: entry["digest"] for tag, entry in self._entries().items()}

    def read_manifest(self, reference: str) -> bytes | None:
        digest = reference if is_digest(reference) else self.tags().get(reference, "")
        if not is_digest(digest) or not self.path_of(digest).exists():
            return None
        return self._used(digest).read_bytes()

    def write_manifest(self, manifest: Manifest, tag: str | None) -> None:
        blob = Blob(manifest.digest, len(manifest.content))
        write_verified([manifest.content], blob, self.path_of(blob.digest), self.location)
        if tag is None:
            return
        entry = {
            "mediaType": MEDIA_TYPE,
            "digest": blob.digest,
            "size": blob.size,
            "annotations": {_TAG: tag},
        }
        with self._locked():
            entries = {**self._entries(), tag: entry}
            staged = self.folder / f".{INDEX}"
            staged.write_text(json.dumps({"schemaVersion": 2, "manifests": list(entries.values())}))
            staged.replace(self.folder / INDEX)

    def has_blob(self, blob: Blob) -> bool:
        return self.path_of(blob.digest).exists() and self._used(blob.digest).stat().st_size == blob.size

    def download(self, blob: Blob, destination: Path) -> None:
        if not self.path_of(blob.digest).exists():
            raise Failure(Cause.ARTIFACT_NOT_FOUND, f"{self.location} has lost {blob.path or blob.digest}")
        self._copy(blob, self._used(blob.digest), destination)

    def upload(self, blob: Blob, source: Path) -> None:
        self._copy(blob, source, self.path_of(blob.digest))

    def forget_unused(self, seconds: float) -> None:
        """For a layout that is a cache: whatever is removed can be fetched or built again."""
        for path in (self.folder / BLOBS).glob("[!.]*"):
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - seconds:
                    path.unlink()

    def _copy(self, blob: Blob, source: Path, destination: Path) -> None:
        with source.open("rb") as file:
            write_verified(iter(partial(file.read, CHUNK), b""), blob, destination, self.location)

    def _used(self, digest: str) -> Path:
        with suppress(OSError):  # The folder may be read-only.
            self.path_of(digest).touch()
        return self.path_of(digest)

    def _entries(self) -> dict[str, dict[str, Any]]:
        try:
            entries = json.loads((self.folder / INDEX).read_text())["manifests"]
            return {entry.get("annotations", {}).get(_TAG, entry["digest"]): entry for entry in entries}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise Failure(Cause.ARTIFACT_REFUSED, f"{self.folder / INDEX} is not an OCI index") from error

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.folder / MARKER).open("a") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX)
            if marker.seek(0, 2) == 0:
                marker.write('{"imageLayoutVersion":"1.0.0"}')
            yield
