"""Opens any source, downloads what is asked for, and pins what was read."""

import importlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import MLFLOW, Source, scheme_of
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.sources import archives
from quantfleet_runtime.sources.base import Request, Tree, common_folder, is_litter
from quantfleet_runtime.sources.local import LocalTree
from quantfleet_runtime.sources.trust import private_ca
from quantfleet_runtime.store.manifest import digest_of, file_digest

log = logging.getLogger(__name__)

# By name, so that a build imports only the client libraries that it uses.
_OPENERS = {
    "file": "local.open_path",
    "pvc": "local.open_volume",
    "configmap": "local.open_volume",
    "http": "web.WebTree",
    "https": "web.WebTree",
    "hf": "hub.HubTree",
    "s3": "buckets.open_s3",
    "gs": "buckets.open_gcs",
    "az": "buckets.open_azure",
    "oci": "registry.open_artifact",
    "models": "mlflow.open_model",
}
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Fetched:
    path: Path
    """A file, or a folder. A local or cached folder may hold links, and more files than were selected."""
    pin: SourcePin
    files: tuple[str, ...] = ()
    """The selected files, which the pin covers."""


class Files:
    """A source's files, with an archive standing for its content. Remembers which were read."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._read: dict[str, Path] = {}
        self._digests: dict[str, str] = {}
        self._list(open_tree(request))
        self._uri = self.tree.pinned_uri or request.uri
        if (only := self._only_file()) is None:
            if request.source.sha256:
                message = f"sha256 needs a single file or archive, but {request.uri} is a folder; remove it"
                raise request.failure(Cause.INVALID_SPEC, message)
            return
        path = self.get([only])[only]
        self._verify(only)
        if archives.is_archive(path):
            version = self.tree.version or f"sha256:{self._digest(only)}"
            folder = archives.unpack(request, path)
            self._read.clear()
            self._list(LocalTree(request, folder, folder, version))

    def _list(self, tree: Tree) -> None:
        self.tree = tree
        listed = {tree.file: 0} if tree.file else tree.sizes()
        self.sizes = {name: listed[name] for name in sorted(listed) if tree.file or not is_litter(name)}
        if not self.sizes:
            raise self.request.failure(Cause.SOURCE_NOT_FOUND, f"{self.request.uri} holds no files")

    def _only_file(self) -> str | None:
        names = [name for name in self.sizes if name != "README.md"]
        if len(names) == 1 and (archives.has_archive_name(names[0]) or self.request.source.sha256):
            return names[0]
        return self.tree.file

    def _verify(self, name: str) -> None:
        expected = self.request.source.sha256
        if expected and self._digest(name) != expected:
            raise self.request.failure(
                Cause.DIGEST_MISMATCH,
                f"{self.request.uri} has the sha256 {self._digest(name)}, not {expected}; "
                "if the file was meant to change, update sha256",
            )

    def get(self, names: Iterable[str], *, missing_ok: bool = False) -> dict[str, Path]:
        def download(name: str) -> Path | None:
            try:
                return self._read.get(name) or self.tree.download(name)
            except Failure as failure:
                if missing_ok and failure.cause is Cause.SOURCE_NOT_FOUND:
                    return None
                raise

        wanted = list(dict.fromkeys(names))
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            paths = {
                name: path for name, path in zip(wanted, pool.map(download, wanted), strict=True) if path
            }
        self._read.update(paths)
        return paths

    def _digest(self, name: str) -> str:
        if name not in self._digests:
            self._digests[name] = file_digest(self._read[name]).removeprefix("sha256:")
        return self._digests[name]

    def pin(self) -> SourcePin:
        """Depends on names and bytes alone, so a copy elsewhere has the same content."""
        if self.tree.version:
            content = self.tree.version
        elif self.tree.file and len(self._read) == 1:
            content = f"sha256:{self._digest(self.tree.file)}"
        else:
            listing = "".join(f"{self._digest(name)}  {name}\n" for name in sorted(self._read))
            content = digest_of(os.fsencode(listing))
        return SourcePin(uri=self._uri, content=content)


@contextmanager
def fetching_from(request: Request) -> Iterator[None]:
    """Trusts the source's CA, and explains the disk's errors."""
    with request.disk_errors(), private_ca(request):
        yield


def open_tree(request: Request) -> Tree:
    scheme = scheme_of(request.source.uri)
    opener = _OPENERS.get(scheme)
    if opener is None:
        known = ", ".join(MLFLOW if name == "models" else f"{name}://" for name in _OPENERS)
        raise request.failure(Cause.INVALID_SPEC, f"{scheme}:// is not a kind of source; use one of {known}")
    log.info("Reading %s from %s", request.field, request.uri)
    module, _, name = opener.partition(".")
    tree: Tree = getattr(importlib.import_module(f"{__package__}.{module}"), name)(request)
    return tree


def fetch(
    source: Source, field: str, access: Access, select: Callable[[list[str]], list[str]] | None = None
) -> Fetched:
    """`select` picks from a folder's or an archive's relative file names; a single file is just fetched."""
    request = Request(source, field, access)
    with fetching_from(request):
        files = Files(request)
        tree = files.tree
        if tree.file:
            return Fetched(tree.folder / tree.file, files.pin(), (tree.file,))
        # Archives usually wrap their content in one folder, which is no part of the model.
        wrapper = common_folder(files.sizes)
        prefix = f"{wrapper}/" if wrapper else ""
        names = [name[len(prefix) :] for name in files.sizes]
        chosen = select(names) if select else names
        files.get(prefix + name for name in chosen)
        return Fetched(tree.folder / wrapper, files.pin(), tuple(chosen))
