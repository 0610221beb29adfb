"""http:// and https://. A download that breaks off resumes where the server allows it."""

import logging
import os
import time
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import requests

from quantfleet_api.failures import Cause
from quantfleet_runtime.sources.base import Request, Tree, inside
from quantfleet_runtime.sources.trust import untrusted

log = logging.getLogger(__name__)

RETRY_SECONDS = (0.2, 1.0, 3.0, 8.0)
_TIMEOUT_SECONDS = (15, 60)


class WebTree(Tree):
    def __init__(self, request: Request) -> None:
        self._request = request
        try:
            self._url = urlsplit(request.source.uri)
            requests.Request("GET", request.source.uri).prepare()
        except ValueError:
            message = f"{request.uri} is not a valid URL; percent-encode special characters"
            raise request.failure(Cause.INVALID_SPEC, message) from None
        self._parent, _, last = self._url.path.rpartition("/")
        self.file = unquote(last).replace("/", "_").strip(".") or "download"
        self.folder = request.new_folder()
        self._session = self._new_session()

    def _new_session(self) -> requests.Session:
        session = requests.Session()
        # Offsets and checksums refer to the file as it is stored.
        session.headers["Accept-Encoding"] = "identity"
        if token := self._request.secret("token"):
            session.headers["Authorization"] = f"Bearer {token}"
        elif username := self._request.secret("username"):
            session.auth = (username.encode(), (self._request.secret("password") or "").encode())  # type: ignore[assignment]
        self._trust = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("SSL_CERT_FILE")
        return session

    def sizes(self) -> dict[str, int]:
        return {}

    def download(self, name: str) -> Path:
        path = inside(self._request, self.folder, name)
        url = self._url if name == self.file else self._url._replace(path=f"{self._parent}/{quote(name)}")
        return self._fetch(url.geturl(), self._request.uri if name == self.file else name, path)

    def _fetch(self, url: str, shown: str, path: Path) -> Path:
        resume: dict[str, str] = {}
        for pause in (*RETRY_SECONDS, None):
            try:
                problem = self._attempt(url, shown, path, resume)
            except requests.exceptions.SSLError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise untrusted(self._request) from None
                problem = "the TLS connection failed"
            except requests.RequestException as error:
                # The library's own message quotes the URL, query and all.
                problem = _describe(error)
            if problem is None:
                return path
            if pause is not None:
                log.info("Retrying %s: %s", shown, problem)
                time.sleep(pause)
        raise self._request.failure(
            Cause.SOURCE_UNAVAILABLE, f"cannot download {shown}: {problem}; check the address and any proxy"
        )

    def _attempt(self, url: str, shown: str, path: Path, resume: dict[str, str]) -> str | None:
        """Returns what went wrong, if another attempt may help."""
        headers = {"Range": f"bytes={path.stat().st_size}-", **resume} if resume else {}
        with self._session.get(
            url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS, verify=self._trust or True
        ) as response:
            status = response.status_code
            if status in (408, 416, 429) or status >= 500:
                resume.clear()
                return f"the server answered {status}"
            self._check(response, shown)
            with path.open("ab" if status == 206 else "wb") as file:
                resume.clear()
                version = response.headers.get("ETag") or response.headers.get("Last-Modified")
                if version and not version.startswith("W/") and "Content-Encoding" not in response.headers:
                    resume["If-Range"] = version
                for chunk in response.iter_content(1 << 16):
                    file.write(chunk)
        return None

    def _check(self, response: requests.Response, shown: str) -> None:
        request, status = self._request, response.status_code
        if status in (401, 403, 407):
            fix = request.where_to_set("token, or username and password")
            if request.access.mounts is None:
                fix = "put the credentials in ~/.netrc"
            if self._url.query or self._url.username:
                fix = "check the credentials in the URL, which may have expired"
            raise request.failure(Cause.SOURCE_DENIED, f"{shown} was refused ({status}); {fix}")
        if status not in (200, 206):
            raise request.failure(Cause.SOURCE_NOT_FOUND, f"{shown} was not found ({status}); check the URL")
        is_page = response.headers.get("Content-Type", "").startswith("text/html")
        if (
            is_page
            and status == 200
            and response.content.lstrip()[:9].lower().startswith((b"<!doctype", b"<html"))
        ):
            raise request.failure(
                Cause.SOURCE_NOT_FOUND, f"{shown} is a web page, not a file; use the direct (raw) link"
            )


def _describe(error: requests.RequestException) -> str:
    if isinstance(error, requests.exceptions.ProxyError):
        return "the proxy did not connect"
    if isinstance(error, requests.Timeout):
        return "the server did not answer in time"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the connection broke off"
    if isinstance(error, requests.ConnectionError):
        return "the host name is unknown" if "NameResolution" in str(error) else "the connection failed"
    return type(error).__name__
