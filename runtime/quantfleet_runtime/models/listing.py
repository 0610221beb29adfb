"""A model's source, opened once, from which files are fetched as they turn out to be needed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import Source, scheme_of
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.models.mlflow_folder import DESCRIPTOR, rearranged
from quantfleet_runtime.sources.base import Request, common_folder, ignoring
from quantfleet_runtime.sources.fetching import Files, fetching_from

_BUCKETS = ("s3", "gs", "az")
_ROOT_PARTS = {"hf": 2, "pvc": 1, "configmap": 1, **dict.fromkeys(_BUCKETS, 1)}
"""For the remote sources that have folders: how many parts of an address name the top one."""


class Listing:
    def __init__(self, source: Source, field: str, access: Access) -> None:
        self.request = Request(source, field, access)
        self.scheme = scheme_of(source.uri)
        with fetching_from(self.request):
            self._files = Files(self.request)
        self.file = self._files.tree.file
        """The file that the URI names, if it names one. Its folder, maybe a whole volume, is not listed."""
        self.version = self._files.tree.version
        # Archives usually wrap their content in one folder, which is no part of the model.
        wrapper = common_folder(self._files.sizes)
        self._prefix = f"{wrapper}/" if wrapper else ""
        self.names = [name.removeprefix(self._prefix) for name in self._files.sizes]
        self._places: dict[str, str] = {}
        """By the name that it goes by here, where a file really is."""
        if DESCRIPTOR in self.names and not self.file:
            self._places = rearranged(self.get([DESCRIPTOR])[DESCRIPTOR], self.names, field)
            self.names = list(self._places)
        self.denied: list[str] = []
        """Files that a bucket would neither give nor say that it lacks."""

    def get(self, names: Iterable[str]) -> dict[str, Path]:
        """Those of these files that there are."""
        if not self.file:
            return self._download(name for name in names if name in self.names)
        found: dict[str, Path] = {}
        # A web server may answer any address, and a signed link is good for one.
        for name in (name for name in names if name == self.file or not self.scheme.startswith("http")):
            try:
                found |= self._download([name])
            except Failure as failure:
                # A bucket that may not be listed denies what it does not have.
                if failure.cause is Cause.SOURCE_DENIED and self.scheme in _BUCKETS:
                    self.denied.append(name)
                elif failure.cause is not Cause.SOURCE_NOT_FOUND:
                    raise
        return found

    def _download(self, names: Iterable[str]) -> dict[str, Path]:
        places = {name: self._prefix + self._places.get(name, name) for name in names}
        with fetching_from(self.request):
            paths = self._files.get(places.values())
        return {name: paths[place] for name, place in places.items()}

    def pin(self) -> SourcePin:
        """Covers what has been fetched so far."""
        return self._files.pin()

    @property
    def folder_uri(self) -> str:
        uri = self.request.source.uri.rstrip("/")
        return (uri.rpartition("/")[0] if "/" in uri else ".") if self.file else uri

    @property
    def folder_name(self) -> str:
        if self.scheme == "file":
            return self._files.tree.folder.absolute().name
        return self.folder_uri.rpartition("/")[2]

    def above(self, names: Iterable[str]) -> "Listing | None":
        """The folder around this one, if it holds one of these files."""
        parent = f"{self.folder_uri}/.." if self.scheme == "file" else self.folder_uri.rpartition("/")[0]
        if self.scheme != "file":
            parts = parent.partition("://")[2].split("/")
            if self.scheme not in _ROOT_PARTS or not all(parts) or len(parts) < _ROOT_PARTS[self.scheme]:
                return None
        request = self.request
        for name in names:
            source = request.source.model_copy(update={"uri": f"{parent}/{name}", "sha256": None})
            with ignoring(Cause.SOURCE_NOT_FOUND, Cause.SOURCE_DENIED):
                if (listing := Listing(source, request.field, request.access)).file:
                    return listing
        return None


def read_json(path: Path, field: str, kind: type = dict, name: str | None = None) -> Any:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        message = f"{field}: {name or path.name} is not valid JSON ({error})"
        raise Failure(Cause.INVALID_MODEL, message) from error
    if not isinstance(document, kind):
        message = f"{field}: {name or path.name} must hold a JSON {'object' if kind is dict else 'list'}"
        raise Failure(Cause.INVALID_MODEL, message)
    return document
