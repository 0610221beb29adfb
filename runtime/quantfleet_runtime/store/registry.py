"""A store in an OCI registry.

The `oras` package is not used: it sets no timeouts, holds whole blobs in memory and checks no
digest, which leaves only the few requests below for it to make.
"""

import base64
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import requests

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.store.base import Store, write_verified
from quantfleet_runtime.store.credentials import login_for
from quantfleet_runtime.store.manifest import CHUNK, MEDIA_TYPE, Blob, Manifest

T = TypeVar("T")

_TIMEOUT = (10, 120)
"""Seconds to connect, and of silence: a registry hashes a large blob before it answers."""
_PAUSES = (0.5, 2.0, 5.0)
_MANIFEST_BYTES = 4 << 20


class Registry(Store):
    def __init__(
        self, url: str, credentials: Path | None = None, *, via: str = "", headers: Mapping[str, str] = {}
    ) -> None:
        """`url` is http(s)://HOST/REPOSITORY. `via` is a proxy's URL to use in place of the host's."""
        parts = urlsplit(url)
        self._host, repository = parts.netloc, parts.path.strip("/")
        if "@" in self._host or not self._host or not repository:
            raise Failure(
                Cause.INVALID_SPEC, "a registry location is HOST/REPOSITORY, with no credentials in it"
            )
        self.location = f"{self._host}/{repository}"
        host = "registry-1.docker.io" if self._host == "docker.io" else self._host
        self._base = f"{via or f'{parts.scheme}://{host}'}/v2/{repository}/"
        self._credentials = credentials
        self._authorization: str | None = None
        self._session = requests.Session()
        self._session.headers.update(headers)
        # The bundled store lies inside the cluster: a proxy could not reach it, and must not see its token.
        bundled = parts.scheme == "http" and self._mounted_token() is not None
        self._session.trust_env = not (via or bundled)

    def read_manifest(self, reference: str) -> bytes | None:
        def read() -> bytes | None:
            accept = f"{MEDIA_TYPE}, application/vnd.docker.distribution.manifest.v2+json"
            with self._request("GET", f"manifests/{reference}", {"Accept": accept}, missing_ok=True) as found:
                if found.status_code == 404:
                    return None
                content = b""
                for chunk in found.iter_content(CHUNK):
                    content += chunk
                    if len(content) > _MANIFEST_BYTES:
                        raise Failure(Cause.LIMIT_EXCEEDED, f"{self.location} sent a manifest of over 4 MiB")
                return content

        return self._retrying(read)

    def write_manifest(self, manifest: Manifest, tag: str | None) -> None:
        path, headers = f"manifests/{tag or manifest.digest}", {"Content-Type": MEDIA_TYPE}
        self._retrying(lambda: self._request("PUT", path, headers, data=manifest.content).close())

    def has_blob(self, blob: Blob) -> bool:
        return self._retrying(lambda: self._request("HEAD", f"blobs/{blob.digest}", missing_ok=True).ok)

    def download(self, blob: Blob, destination: Path) -> None:
        def read() -> None:
            with self._request("GET", f"blobs/{blob.digest}") as response:
                write_verified(response.iter_content(CHUNK), blob, destination, self.location)

        self._retrying(read)

    def upload(self, blob: Blob, source: Path) -> None:
        def write() -> None:
            with self._request("POST", "blobs/uploads/") as started, source.open("rb") as file:
                self._request(
                    "PUT",
                    urljoin(started.url, started.headers["Location"]),
                    {"Content-Type": "application/octet-stream"},
                    params={"digest": blob.digest},
                    data=file if blob.size else b"",
                ).close()

        self._retrying(write)

    def _retrying(self, attempt: Callable[[], T]) -> T:
        pauses = iter(_PAUSES)
        while True:
            try:
                return attempt()
            except requests.exceptions.SSLError as error:
                raise Failure(
                    Cause.STORE_DENIED,
                    f"TLS to {self._host} failed ({_root(error)}); for a private CA set REQUESTS_CA_BUNDLE, "
                    "and for a registry without TLS use plain HTTP",
                ) from None
            except requests.RequestException as error:
                failure = Failure(Cause.STORE_UNAVAILABLE, f"cannot reach {self._host}: {_root(error)}")
            except Failure as error:
                failure = error
            if not failure.cause.transient or (pause := next(pauses, None)) is None:
                raise failure
            time.sleep(pause)

    def _request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] = {},
        missing_ok: bool = False,
        **options: Any,
    ) -> requests.Response:
        url = urljoin(self._base, path) if "://" in path else self._base + path

        def send() -> requests.Response:
            # An upload may be handed to another host, which must not see this one's credentials.
            same_host = urlsplit(url).netloc == urlsplit(self._base).netloc
            authorization = (self._mounted_token() or self._authorization) if same_host else None
            sent = {**headers, "Authorization": authorization} if authorization else headers
            return self._session.request(method, url, headers=sent, stream=True, timeout=_TIMEOUT, **options)

        response = send()
        if response.status_code == 401 and self._log_in(response.headers.get("WWW-Authenticate", "")):
            response.close()
            if hasattr(options.get("data"), "seek"):
                options["data"].seek(0)
            response = send()
        if response.ok or (missing_ok and response.status_code == 404):
            return response
        raise self._refusal(response)

    def _mounted_token(self) -> str | None:
        # Read each time, because the kubelet renews it.
        file = self._credentials and self._credentials / "token"
        return f"Bearer {file.read_text().strip()}" if file and file.is_file() else None

    def _log_in(self, challenge: str) -> bool:
        login = login_for(self._host, self._credentials)
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if challenge.lower().startswith("basic") and login:
            self._authorization = f"Basic {base64.b64encode(':'.join(login).encode()).decode()}"
            return True
        realm = fields.pop("realm", "")
        as_secure = urlsplit(realm).scheme in ("https", urlsplit(self._base).scheme)
        if not challenge.lower().startswith("bearer") or not as_secure:
            return False
        query = {"service": fields.get("service"), "scope": fields.get("scope", "").split()}
        granted = self._session.get(realm, params=query, auth=login, timeout=_TIMEOUT)
        if not granted.ok:
            raise self._refusal(granted)
        self._authorization = f"Bearer {granted.json().get('token') or granted.json().get('access_token')}"
        return True

    def _refusal(self, response: requests.Response) -> Failure:
        status, said = response.status_code, " ".join(response.text[:300].split())
        if status in (401, 403):
            return Failure(
                Cause.STORE_DENIED,
                f"{self.location} refused access ({status} {said}); give it credentials that allow this: "
                "a kubernetes.io/dockerconfigjson Secret in a cluster, `docker login` elsewhere",
            )
        if status == 404 and response.request.method == "GET":
            return Failure(Cause.ARTIFACT_NOT_FOUND, f"{self.location} has lost a blob ({said})")
        # An upload that the registry has forgotten, or a blob it has dropped, is mended by pushing again.
        passing = status >= 500 or status in (404, 408, 429) or "BLOB_U" in said
        cause = Cause.STORE_UNAVAILABLE if passing else Cause.ARTIFACT_REFUSED
        return Failure(cause, f"{self.location} answered {status} {said}")


def _root(error: BaseException) -> str:
    """The innermost error, whose text has no URL and so no signed query."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__
