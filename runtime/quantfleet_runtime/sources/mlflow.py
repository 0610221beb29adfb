"""models:/NAME@ALIAS and models:/NAME/VERSION, through the REST API of an MLflow tracking server."""

import json
import logging
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

import requests

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.sources.base import Request, Tree, inside, without_urls
from quantfleet_runtime.sources.fetching import open_tree
from quantfleet_runtime.sources.web import WebTree

log = logging.getLogger(__name__)

_ADDRESS = re.compile(r"models:/(?P<name>[^/]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))/?")
_PROXY = "/api/2.0/mlflow-artifacts/artifacts"
_AZURE = re.compile(r"(?:wasbs|abfss)://([^@/]+)@[^/]+")


def open_model(request: Request) -> Tree:
    """The alias is followed once, so every file is of one version even if it moves meanwhile."""
    address = _ADDRESS.fullmatch(request.source.uri)
    if address is None:
        message = f"{request.uri} is not of the form models:/NAME@ALIAS or models:/NAME/VERSION"
        raise request.failure(Cause.INVALID_SPEC, message)
    server, name, version = _Server(request), unquote(address["name"]), address["version"]
    try:
        if version is None:
            found = server.ask("mlflow/registered-models/alias", name=name, alias=address["alias"])
            version = str(int(found["model_version"]["version"]))
            log.info("%s is version %s", request.uri, version)
        location = server.ask("mlflow/model-versions/get-download-uri", name=name, version=version)
        tree = server.files_at(location["artifact_uri"])
    except (KeyError, TypeError, ValueError):
        raise server.not_mlflow() from None
    tree.pinned_uri = f"models:/{address['name']}/{version}"
    return tree


class _Server(WebTree):
    """Also the files that the server hands out itself."""

    def __init__(self, request: Request) -> None:
        self._model = request
        # A Secret that names its own server does not get the environment's credentials.
        self._setting = request.secret if request.secret("MLFLOW_TRACKING_URI") else os.environ.get
        self._base = (self._setting("MLFLOW_TRACKING_URI") or "").rstrip("/")
        if not self._base.startswith(("http://", "https://")):
            fix = request.where_to_set("MLFLOW_TRACKING_URI")
            message = f"{request.uri} needs the http:// or https:// address of a tracking server; {fix}"
            raise request.failure(Cause.INVALID_SPEC, message)
        super().__init__(request.pointing_at(self._base))
        self.file = None
        self._root, self._sizes = "", dict[str, int]()

    def _new_session(self) -> requests.Session:
        session = super()._new_session()
        token, user, password = (
            self._model.secret(key) or self._setting(key) or ""
            for key in ("MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
        )
        if user:
            session.auth = (user.encode(), password.encode())  # type: ignore[assignment]
        elif token:
            session.headers["Authorization"] = f"Bearer {token}"
        return session

    def ask(self, route: str, **query: str) -> Any:
        url, answer = f"{self._base}/api/2.0/{route}?{urlencode(query)}", self._model.new_folder() / "answer"
        return json.loads(
            self._fetch(url, f"{self._model.uri} from {self._request.uri}", answer).read_bytes()
        )

    def files_at(self, location: str) -> Tree:
        url = urlsplit(location)
        if url.scheme == "mlflow-artifacts" or (url.scheme.startswith("http") and f"{_PROXY}/" in url.path):
            # Always through the server that was named, so that its credentials go to no other.
            self._root = unquote(url.path.split(_PROXY)[-1]).strip("/")
            self._sizes = dict(self._walk(""))
            return self
        location = _AZURE.sub(r"az://\1", location)
        is_local = url.scheme in ("", "file") and self._model.access.local_root is not None
        if not is_local and not location.startswith(("s3://", "gs://", "az://")):
            raise self._model.failure(
                Cause.SOURCE_UNAVAILABLE,
                f"the files of {self._model.uri} lie in a store that cannot be reached from here "
                f"({url.scheme or 'file'}:); log it to a bucket, or to a server with --serve-artifacts",
            )
        return open_tree(self._model.pointing_at(location))

    def _walk(self, folder: str) -> Iterator[tuple[str, int]]:
        listing = self.ask("mlflow-artifacts/artifacts", path=posixpath.join(self._root, folder).rstrip("/"))
        for entry in listing.get("files", ()):
            name = posixpath.join(folder, posixpath.basename(entry["path"].rstrip("/")))
            if entry.get("is_dir"):
                yield from self._walk(name)
            else:
                yield name, int(entry.get("file_size", 0))

    def sizes(self) -> dict[str, int]:
        return self._sizes

    def download(self, name: str) -> Path:
        url = f"{self._base}{_PROXY}/{quote(f'{self._root}/{name}')}"
        return self._fetch(url, f"{name} of {self._model.uri}", inside(self._model, self.folder, name))

    def _check(self, response: requests.Response, shown: str) -> None:
        status = response.status_code
        if status in (401, 403, 407):
            fix = self._model.where_to_set("MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and _PASSWORD")
            raise self._model.failure(Cause.SOURCE_DENIED, f"{shown} was refused ({status}); {fix}")
        if status not in (200, 206):
            with suppress(KeyError, TypeError, ValueError):
                reason = without_urls(response.json()["message"]).rstrip(".")
                raise self._model.failure(Cause.SOURCE_NOT_FOUND, f"{shown}: {reason}; correct uri")
            raise self.not_mlflow()

    def not_mlflow(self) -> Failure:
        fix = self._model.where_to_set("MLFLOW_TRACKING_URI")
        message = f"{self._request.uri} does not answer as an MLflow tracking server; {fix}"
        return self._model.failure(Cause.SOURCE_NOT_FOUND, message)
