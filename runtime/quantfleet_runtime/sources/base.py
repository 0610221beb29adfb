"""What every kind of source is given, and what it provides."""

import os
import posixpath
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import Source, public_uri
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.full_disk import is_full_disk

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "lost+found", "@eadir", "_success"}


@dataclass(frozen=True)
class Request:
    source: Source
    field: str
    access: Access
    wants_data: bool = False

    @property
    def uri(self) -> str:
        """Safe to show."""
        return public_uri(self.source.uri)

    @property
    def address(self) -> str:
        """What follows the scheme."""
        return self.source.uri.partition("://")[2]

    def pointing_at(self, uri: str) -> "Request":
        return replace(self, source=self.source.model_copy(update={"uri": uri}))

    def failure(self, cause: Cause, message: str) -> Failure:
        return Failure(cause, f"{self.field}: {message}")

    def new_folder(self) -> Path:
        self.access.scratch.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="source-", dir=self.access.scratch))

    @property
    def secret_folder(self) -> Path | None:
        """None without a cluster, where the same manifest takes its credentials from the environment."""
        if self.access.mounts is None or self.source.secret_ref is None:
            return None
        name = self.source.secret_ref.name
        folder = self.access.mounts / "secret" / name
        if not folder.is_dir():
            raise self.failure(Cause.SOURCE_DENIED, f'the Secret "{name}" is missing; create it')
        return folder

    def secret(self, *keys: str) -> str | None:
        """The first of these keys that the source's Secret has."""
        folder = self.secret_folder
        for key in keys:
            # `echo` and editors leave a newline at the end of a Secret's value.
            if folder and (folder / key).is_file() and (value := (folder / key).read_bytes().strip()):
                return value.decode(errors="replace")
        return None

    def setting(self, *keys: str) -> str | None:
        """From the Secret, or else from the environment variable of the same name."""
        return self.secret(*keys) or next((os.environ[key] for key in keys if os.environ.get(key)), None)

    def where_to_set(self, keys: str) -> str:
        if self.access.mounts is None:
            return f"set {keys} in the environment"
        if self.source.secret_ref is None:
            return f"set secretRef to a Secret with {keys}"
        return f'check {keys} in the Secret "{self.source.secret_ref.name}"'

    @contextmanager
    def disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_full_disk(error):
                message = f"the disk filled up while reading {self.uri}; give the build more scratch space"
                raise self.failure(Cause.DISK_FULL, message) from None
            if isinstance(error, PermissionError):
                message = f"{error.filename} is not accessible to user {os.getuid()}; change its permissions"
                raise self.failure(Cause.SOURCE_DENIED, message) from None
            message = f"cannot read {self.uri}: {error.strerror or type(error).__name__}"
            raise self.failure(Cause.SOURCE_UNAVAILABLE, message) from None


class Tree(ABC):
    """A folder somewhere. A URI that names one file opens the folder around it, so that a table can
    refer to the images beside it."""

    folder: Path
    """Where files are once they are downloaded."""
    file: str | None = None
    """The file that the URI names, if it names one."""
    version: str | None = None
    """A commit or digest that fixes every file, if the source has one."""
    pinned_uri: str | None = None
    """What a URI that can move, such as an alias, stood for."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Bytes by relative name, for every file of a URI that names a folder."""

    @abstractmethod
    def download(self, name: str) -> Path:
        """Safe to call from several threads. Raises `Failure`, with SourceNotFound for a missing file."""


@contextmanager
def ignoring(*causes: Cause) -> Iterator[None]:
    """As `contextlib.suppress`, for the failures that have one of these causes."""
    try:
        yield
    except Failure as failure:
        if failure.cause not in causes:
            raise


def is_litter(name: str) -> bool:
    """What operating systems, editors and Kubernetes volumes leave among a user's files."""
    return any(part.startswith((".", "~$")) or part.lower() in _LITTER for part in name.split("/"))


def common_folder(names: Iterable[str]) -> str:
    """The deepest folder that holds all of these files."""
    return posixpath.commonpath([posixpath.dirname(name) for name in names])


def inside(request: Request, folder: Path, name: str) -> Path:
    """The place for a file whose name came from elsewhere."""
    if name.startswith("/") or ".." in name.split("/") or "\0" in name:
        raise request.failure(Cause.SOURCE_NOT_FOUND, f"{name!r} lies outside {request.uri}")
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def without_urls(error: object) -> str:
    """A library's message, less the URLs in it, whose queries may be signatures."""
    return re.sub(r"\w+://\S+|\?\S+", "...", str(error).strip().split("\n")[0])[:300]
