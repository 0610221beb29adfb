"""Single requests to one repository of a registry: logging in, and saying why one failed."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.store.credentials import Login, login_for
from quantfleet_runtime.store.manifest import CHUNK
from quantfleet_runtime.store.retries import Refusal
from quantfleet_runtime.store.session import Session

_TIMEOUT = (10, 120)
"""Seconds to connect, and of silence: a registry hashes a large blob before it answers."""
_LOGINS = 2
"""Quay makes a repository when asked for a token to push to it, and only the next token may read it."""


class Connection:
    def __init__(self, url: str, credentials: Path | None, via: str, headers: Mapping[str, str]) -> None:
        parts = urlsplit(url)
        self._host, self._repository = parts.netloc, parts.path.strip("/")
        if "@" in self._host or not self._host or not self._repository:
            raise Failure(
                Cause.INVALID_SPEC, "a registry location is HOST/REPOSITORY, with no credentials in it"
            )
        self.location = f"{self._host}/{self._repository}"
        self.will_write = False
        host = "registry-1.docker.io" if self._host == "docker.io" else self._host
        self._base = f"{via or f'{parts.scheme}://{host}'}/v2/{self._repository}/"
        self._credentials = credentials
        self._authorization: str | None = None
        self._session = Session()
        self._session.headers.update(headers)
        if self._base.startswith("https:"):
            self._session.trust_authorities_of(self._host, credentials)
        # The bundled store lies inside the cluster: a proxy could not reach it, and must not see its token.
        bundled = parts.scheme == "http" and self._mounted_token() is not None
        self._session.trust_env = not (via or bundled)

    def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] = {},
        missing_ok: bool = False,
        **options: Any,
    ) -> requests.Response:
        """`path` lies in the repository, or is a whole URL. Only a GET's body is left to be read."""
        url = path if "://" in path else self._base + path

        def send() -> requests.Response:
            if hasattr(options.get("data"), "seek"):
                options["data"].seek(0)
            # An upload may be handed to another host, which must not see this one's credentials.
            authorization = (self._mounted_token() or self._authorization) if self._is_ours(url) else None
            sent = {**headers, "Authorization": authorization} if authorization else headers
            stream = method == "GET"
            return self._session.request(
                method, url, headers=sent, stream=stream, timeout=_TIMEOUT, **options
            )

        with self._explained():
            response = send()
            for _ in range(_LOGINS):
                # ECR answers an expired password with 403, and the Secret may hold a new one by now.
                if response.status_code not in (401, 403) or not self._log_in(response):
                    break
                response.close()
                response = send()
            if response.ok or (missing_ok and response.status_code == 404):
                return response
            raise self._refusal(response)

    def body(self, response: requests.Response) -> Iterator[bytes]:
        with self._explained():
            yield from response.iter_content(CHUNK)

    def _is_ours(self, url: str) -> bool:
        return urlsplit(url).netloc == urlsplit(self._base).netloc

    def _mounted_token(self) -> str | None:
        # Read each time, because the kubelet renews it.
        file = self._credentials and self._credentials / "token"
        return f"Bearer {file.read_text().strip()}" if file and file.is_file() else None

    def _log_in(self, refused: requests.Response) -> bool:
        """Whether there is something new to try."""
        if not self._is_ours(refused.url):
            return False
        challenge = refused.headers.get("WWW-Authenticate", "")
        login, before = login_for(self._host, self._credentials), self._authorization
        if challenge.lower().startswith("bearer"):
            self._authorization = self._bearer(login, dict(re.findall(r'(\w+)="([^"]*)"', challenge)))
        elif (challenge or before or "").lower().startswith("basic"):
            self._authorization = login.basic
        return self._authorization not in (before, None)

    def _bearer(self, login: Login, challenge: dict[str, str]) -> str | None:
        realm = challenge.get("realm", "")
        if urlsplit(realm).scheme not in ("https", urlsplit(self._base).scheme):
            return None
        scopes = challenge.get("scope", f"repository:{self._repository}:pull").split()
        if self.will_write:
            scopes = [re.sub(r"^(repository:.*):pull$", r"\1:pull,push", scope) for scope in scopes]
        service, granted = {"service": challenge.get("service")}, None
        if login.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            form = {**grant, **service, "scope": " ".join(scopes), "client_id": "quantfleet"}
            # A redirect would carry the form, and so the token, to any host.
            granted = self._session.post(realm, form, timeout=_TIMEOUT, allow_redirects=False)
        if granted is None or (login.basic and not granted.ok):
            headers = {"Authorization": login.basic} if login.basic else {}
            query = {**service, "scope": scopes}
            granted = self._session.get(realm, params=query, headers=headers, timeout=_TIMEOUT)
        if granted.status_code != 200:
            raise self._refusal(granted, logging_in=True)
        return f"Bearer {granted.json().get('token') or granted.json().get('access_token')}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except requests.RequestException as error:
            root = _root(error)
            # A connection that is cut under TLS raises the same class as a failed handshake.
            if isinstance(error, requests.exceptions.SSLError) and not re.search("EOF|BAD_RECORD", root):
                raise Failure(
                    Cause.STORE_DENIED,
                    f"TLS to {self._host} failed ({root}); for a private CA set the chart's store.caBundle "
                    "or the Secret's ca.crt in a cluster, and SSL_CERT_FILE elsewhere; for a registry "
                    "without TLS use plain HTTP",
                ) from None
            raise Refusal(Cause.STORE_UNAVAILABLE, f"cannot reach {self._host}: {root}") from None

    def _refusal(self, response: requests.Response, logging_in: bool = False) -> Refusal:
        status, said = response.status_code, " ".join(response.text[:300].split())
        cause, problem = Cause.ARTIFACT_REFUSED, f"answered {status} {said}"
        # An upload that the registry has forgotten, or a blob it has dropped, is mended by pushing again.
        passing = status >= 500 or status in (404, 408, 429) or "BLOB_U" in said
        if status in (401, 403) or (logging_in and not passing):
            cause = Cause.STORE_DENIED
            problem = (
                f"refused access ({status} {said}); give it credentials that allow this and have not "
                "expired: a kubernetes.io/dockerconfigjson Secret in a cluster, `docker login` elsewhere. "
                "The chart's store.renewal renews a login that expires"
            )
        elif status == 404 and response.request.method == "GET" and not logging_in:
            cause, problem = Cause.ARTIFACT_NOT_FOUND, f"has lost a blob ({said})"
        elif status == 404 and "NAME_UNKNOWN" in said:
            cause = Cause.STORE_DENIED
            problem = f"does not exist, and a push does not make it ({said}); create {self._repository} there"
        elif passing:
            cause = Cause.STORE_UNAVAILABLE
        return Refusal(cause, f"{self.location} {problem}", status, response.headers.get("Retry-After", ""))


def _root(error: BaseException) -> str:
    """The innermost error, whose text has no URL and so no signed query."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__
