"""A `requests` session that is fit for registries: no cookies, no logins of its own, and private CAs."""

import os
import ssl
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import STORE_CA_VARIABLE
from quantfleet_runtime.store.credentials import docker_folder

_DOCKER_DAEMON = Path("/etc/docker")


class Session(requests.Session):
    def __init__(self) -> None:
        super().__init__()
        # Without one, requests replaces each Authorization header with a login from ~/.netrc.
        self.auth = lambda request: request

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """As in requests, but without its look into ~/.netrc after a redirect."""
        if self.should_strip_auth(response.request.url, prepared_request.url):  # type: ignore[no-untyped-call]
            prepared_request.headers.pop("Authorization", None)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        # Harbor takes a client that returns its cookie for a browser, and demands a CSRF token of it.
        request.headers.pop("Cookie", None)
        return super().send(request, **options)

    def trust_authorities_of(self, host: str, mounted: Path | None) -> None:
        """In addition to the public ones, or to those of REQUESTS_CA_BUNDLE."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not os.environ.get("REQUESTS_CA_BUNDLE"):
            context.load_default_certs()  # The system's, or SSL_CERT_FILE.
        for origin, text in _authorities(host, mounted).items():
            try:
                context.load_verify_locations(cadata=text)
            except (ssl.SSLError, ValueError):
                message = f"{origin} is not a PEM certificate; give that of the CA that signed {host}'s"
                raise Failure(Cause.STORE_DENIED, message) from None
        # With a path here, every release of requests adds that bundle to our context.
        self.verify = requests.utils.DEFAULT_CA_BUNDLE_PATH
        self.mount("https://", _Trusting(context))


def _authorities(host: str, mounted: Path | None) -> dict[str, str]:
    docker = (folder / "certs.d" / host for folder in (_DOCKER_DAEMON, docker_folder()))
    files = [mounted / "ca.crt"] if mounted else [file for folder in docker for file in _listed(folder)]
    found = {str(file): file.read_text("ascii", "ignore") for file in files if os.access(file, os.R_OK)}
    if chosen := os.environ.get(STORE_CA_VARIABLE):
        found["the chart's store.caBundle"] = chosen
    return found


def _listed(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.crt")) if os.access(folder, os.R_OK) else []


class _Trusting(HTTPAdapter):
    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, ssl_context=self._context, **options)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        return super().proxy_manager_for(proxy, ssl_context=self._context, **options)
