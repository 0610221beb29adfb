"""A store in an OCI registry. docs/architecture.md says why the client is our own."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.store.base import Store, TagTaken, write_verified
from quantfleet_runtime.store.connection import Connection
from quantfleet_runtime.store.manifest import MEDIA_TYPE, Blob, Manifest
from quantfleet_runtime.store.retries import Refusal, Retries, retrying
from quantfleet_runtime.store.uploads import Uploader

_MANIFEST_BYTES = 4 << 20


class Registry(Store):
    def __init__(
        self, url: str, credentials: Path | None = None, *, via: str = "", headers: Mapping[str, str] = {}
    ) -> None:
        """`url` is http(s)://HOST/REPOSITORY. `via` is a proxy's URL to use in place of the host's."""
        self._connection = Connection(url, credentials, via, headers)
        self._request = self._connection.request
        self._uploader = Uploader(self._connection)
        self.location = self._connection.location

    def expect_writes(self) -> None:
        self._connection.will_write = True

    def read_manifest(self, reference: str) -> bytes | None:
        def read() -> bytes | None:
            accept = f"{MEDIA_TYPE}, application/vnd.docker.distribution.manifest.v2+json"
            with self._request("GET", f"manifests/{reference}", {"Accept": accept}, missing_ok=True) as found:
                if found.status_code == 404:
                    return None
                content = b""
                for chunk in self._connection.body(found):
                    content += chunk
                    if len(content) > _MANIFEST_BYTES:
                        raise Failure(Cause.LIMIT_EXCEEDED, f"{self.location} sent a manifest of over 4 MiB")
                return content

        return retrying(read)

    def write_manifest(self, manifest: Manifest, tag: str | None) -> None:
        path, headers = f"manifests/{tag or manifest.digest}", {"Content-Type": MEDIA_TYPE}
        try:
            retrying(lambda: self._request("PUT", path, headers, data=manifest.content))
        except Refusal as refusal:
            # Registries share no answer for an immutable tag, so see whether the tag exists.
            held = None
            if tag and not refusal.cause.transient:
                with suppress(Failure):
                    held = self.resolve(tag)
            if held is None:
                raise
            if held != manifest.digest:
                message = f"{refusal}; if its tags are immutable, exempt {tag}, which names {held} already"
                raise TagTaken(refusal.cause, message) from None

    def has_blob(self, blob: Blob) -> bool:
        return retrying(lambda: self._request("HEAD", f"blobs/{blob.digest}", missing_ok=True).ok)

    def download(self, blob: Blob, destination: Path) -> None:
        write_verified(self._chunks(blob), blob, destination, self.location)

    def upload(self, blob: Blob, source: Path) -> None:
        self._uploader.upload(blob, source)

    def _chunks(self, blob: Blob) -> Iterator[bytes]:
        """Goes on from where a connection broke."""
        retries, received = Retries(), 0
        while True:
            start = received
            headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={start}-"} if start else {})}
            try:
                with self._request("GET", f"blobs/{blob.digest}", headers) as response:
                    position = start if response.status_code == 206 else 0
                    for chunk in self._connection.body(response):
                        yield chunk[received - position :]
                        position += len(chunk)
                        received = max(received, position)
                return
            except Refusal as refusal:
                if received == blob.size > 0:
                    return
                if received > start:
                    retries = Retries()
                retries.pause(refusal)
