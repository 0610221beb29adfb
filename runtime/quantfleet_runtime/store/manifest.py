"""A folder as an OCI manifest: one uncompressed layer per file, as ORAS lays artifacts out."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from quantfleet_api.failures import Cause, Failure

MEDIA_TYPE = "application/vnd.oci.image.manifest.v1+json"
CHUNK = 1 << 20
EMPTY = b"{}"
"""The config blob, and the only layer of an empty folder."""

_ARTIFACT_TYPE = "application/vnd.quantfleet.artifact.v1"
_TITLE = "org.opencontainers.image.title"
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


def is_digest(reference: str) -> bool:
    return _DIGEST.fullmatch(reference) is not None


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def file_digest(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"


@dataclass(frozen=True)
class Blob:
    digest: str
    size: int
    path: str | None = None
    """Its place in the folder. None for what is not a file, such as the config."""


@dataclass(frozen=True)
class Manifest:
    content: bytes
    blobs: tuple[Blob, ...]

    @property
    def digest(self) -> str:
        return digest_of(self.content)

    @property
    def files(self) -> dict[str, Blob]:
        return {blob.path: blob for blob in self.blobs if blob.path}


def describe(folder: Path) -> Manifest:
    """Holds no time and no host name, so equal folders have equal digests."""
    empty = {"mediaType": "application/vnd.oci.empty.v1+json", "digest": digest_of(EMPTY), "size": len(EMPTY)}
    layers: list[dict[str, Any]] = [
        {
            "mediaType": "application/octet-stream",
            "digest": file_digest(path),
            "size": path.stat().st_size,
            "annotations": {_TITLE: path.relative_to(folder).as_posix()},
        }
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    ]
    document = {
        "schemaVersion": 2,
        "mediaType": MEDIA_TYPE,
        "artifactType": _ARTIFACT_TYPE,
        "config": empty,
        "layers": layers or [empty],
    }
    return parse(json.dumps(document, separators=(",", ":")).encode())


def parse(content: bytes) -> Manifest:
    try:
        document = json.loads(content)
        blobs = [Blob(document["config"]["digest"], int(document["config"]["size"]))]
        blobs += [
            Blob(layer["digest"], int(layer["size"]), layer.get("annotations", {}).get(_TITLE))
            for layer in document["layers"]
        ]
        for blob in blobs:
            _check(blob)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Failure(
            Cause.ARTIFACT_REFUSED, f"{digest_of(content)} is not the manifest of an OCI artifact: {error!r}"
        ) from error
    return Manifest(content, tuple(blobs))


def _check(blob: Blob) -> None:
    if not is_digest(blob.digest):
        raise ValueError(f"{blob.digest} is not a sha256 digest")
    if blob.path is not None:
        path = PurePosixPath(blob.path)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in blob.path:
            raise Failure(
                Cause.ARTIFACT_REFUSED, f"the artifact's file {blob.path!r} lies outside its folder"
            )
