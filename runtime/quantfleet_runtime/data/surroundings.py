"""A source's files and those around them, since annotations and their pictures lie in different folders."""

import copy
import os
import posixpath
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from quantfleet_api.failures import Cause
from quantfleet_api.spec.data import scheme_of
from quantfleet_runtime.sources.base import Request, Tree, ignoring, is_litter
from quantfleet_runtime.sources.fetching import Files, open_tree
from quantfleet_runtime.sources.local import LocalTree

_WEB = ("http", "https")


class Surroundings(Files):
    """Lists no folder that it is not asked for, and never leaves a volume, bucket, repository or archive."""

    def __init__(self, request: Request) -> None:
        self._seen: dict[str, Path] = {}
        super().__init__(request)
        self.named_file = self.tree.file
        self.is_listed = not self.named_file
        """Whether `sizes` has every file."""
        self._scheme = scheme_of(request.source.uri)
        self.can_list = self.is_listed or self._scheme not in _WEB
        self._origin, self.folders = self._place()
        """Those that lead to the top folder, as far as they can be climbed."""

    def _place(self) -> tuple[str, list[str]]:
        uri, tree = self.request.source.uri, self.tree
        if isinstance(tree, LocalTree) and tree.version:  # Unpacked, so there is nothing around it.
            return uri, []
        if self._scheme == "file":
            return "", list(Path(os.path.abspath(tree.folder)).parts[1:])  # noqa: PTH100 (keeps links)
        if self._scheme in _WEB:
            return "", urlsplit(uri).path.split("/")[1:-1]
        parts = uri.rstrip("/").split("/")[: -1 if tree.file else None]
        top = 3
        if self._scheme == "hf":  # The number of parts in a repository's name and revision varies.
            top = len(parts) - tree.folder.parts[::-1].index(tree.version)
        return "/".join(parts[:top]), parts[top:]

    def _open(self, folders: list[str]) -> Tree:
        if self._scheme in _WEB:  # It must name a file, which is never asked for.
            uri = urlsplit(self.request.source.uri)._replace(path="/".join(["", *folders, "-"])).geturl()
        else:
            uri = "/".join([self._origin, *folders, ""])
        return open_tree(self.request.pointing_at(uri))

    def copy(self) -> "Surroundings":
        """To climb with, on trial."""
        return copy.copy(self)

    def relative(self, path: str) -> str:
        """From the top folder. An absolute path means something only in a local build."""
        is_local = self._scheme == "file" and not self._origin and path.startswith("/")
        return posixpath.relpath(path, "/".join(["", *self.folders, ""])) if is_local else path

    def climb(self, levels: int) -> str:
        """Makes a higher folder the top one, and returns what that puts before every name."""
        kept = max(0, len(self.folders) - levels)
        prefix = "".join(f"{folder}/" for folder in self.folders[kept:])
        if prefix:
            self.folders = self.folders[:kept]
            self.tree, self.is_listed = self._open(self.folders), False
            self.sizes = {prefix + name: size for name, size in self.sizes.items()}
            self._read = {prefix + name: path for name, path in self._read.items()}
            self._digests, self._seen = {}, {}
        return prefix

    def under(self, folder: str) -> list[str]:
        """The files in a folder, at any depth. Empty where it is missing, or on a web server."""
        prefix = "" if folder in ("", ".") else f"{folder}/"
        if not self.is_listed and self.can_list and not leads_out(folder):
            with ignoring(Cause.SOURCE_NOT_FOUND):
                tree = self._open([*self.folders, *prefix.split("/")[:-1]])
                found = {} if tree.file else tree.sizes()
                self.sizes |= {prefix + name: size for name, size in found.items() if not is_litter(name)}
        return sorted(name for name in self.sizes if name.startswith(prefix))

    def peek(self, name: str) -> Path:
        """Unlike `get`, leaves the pin as it is."""
        self._seen[name] = self._read.get(name) or self._seen.get(name) or self.tree.download(name)
        return self._seen[name]

    def get(self, names: Iterable[str], *, missing_ok: bool = False) -> dict[str, Path]:
        wanted = list(names)
        self._read.update({name: self._seen[name] for name in wanted if name in self._seen})
        return super().get(wanted, missing_ok=missing_ok)

    def has(self, name: str) -> bool:
        if self.is_listed or name in self.sizes or leads_out(name):
            return name in self.sizes
        # Without the right to list, buckets and web servers deny what does not exist.
        with ignoring(Cause.SOURCE_NOT_FOUND, Cause.SOURCE_DENIED):
            self.peek(name)
            return True
        return False


def leads_out(name: str) -> bool:
    return name.startswith("/") or ".." in name.split("/")


def joined(*parts: str) -> str:
    """A normal path, also from parts that were written on Windows."""
    return posixpath.normpath(posixpath.join(*(part.replace("\\", "/") for part in parts)))


def tails(path: str) -> list[str]:
    """What a path from another machine may be here, longest first."""
    parts = [part for part in joined(path).split("/") if part not in ("", "..")]
    return ["/".join(parts[start:]) for start in range(len(parts))]
