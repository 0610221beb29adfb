"""Unpacks tar, zip and compressed files, within limits. It writes regular files only, so no later
entry can pass through a link."""

import bz2
import gzip
import lzma
import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.sources.base import Request, is_litter

MAX_BYTES = 100 * 10**9
"""For an archive, and for its content."""
MAX_ENTRIES = 500_000
MAX_EXPANSION = 200
EXPANSION_FLOOR_BYTES = 256 * 10**6
"""Small files may compress as well as they like."""

_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
COMPRESSIONS = (".gz", ".bz2", ".xz")
_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def has_archive_name(name: str) -> bool:
    return name.lower().endswith(_ARCHIVES)


def is_archive(path: Path) -> bool:
    """Goes by content only where a name says nothing, since .npz and .pt files are zips as well."""
    if path.suffix:
        return has_archive_name(path.name)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return not all(name.endswith(".npy") for name in archive.namelist()) and not is_workbook(path)
    return path.stat().st_size > 0 and tarfile.is_tarfile(path)


def is_workbook(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "xl/workbook.xml" in archive.namelist()
    return False


def unpack(request: Request, path: Path) -> Path:
    output = _Output(request, path)
    with output.reading():
        if tarfile.is_tarfile(path):
            _untar(path, output)
        else:
            _unzip(path, output)
        output.copy_links()
    return output.folder


def decompressed(request: Request, path: Path) -> Path:
    """The file itself, unless it is compressed. Some servers decompress a .gz on the way."""
    with path.open("rb") as file:
        start = file.read(6)
    opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
    if start.startswith(b"BZh") and path.suffix.lower() == ".bz2":
        opener = bz2.open
    if opener is None:
        return path
    output = _Output(request, path)
    with output.reading(), opener(path) as stream:
        output.write("content", stream)
    return output.folder / "content"


class _Output:
    def __init__(self, request: Request, archive: Path) -> None:
        self._request, self._name = request, archive.name
        self.folder = request.new_folder()
        size = archive.stat().st_size
        self._allowed = min(MAX_BYTES, max(EXPANSION_FLOOR_BYTES, size * MAX_EXPANSION))
        self._written = 0
        self._links: dict[str, str] = {}
        self.admit(0, size)

    def refusal(self, problem: str, cause: Cause = Cause.INVALID_DATA) -> Failure:
        return self._request.failure(cause, f"{self._name} {problem}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise self.refusal("uses one name for a file and a folder; pack it again") from None
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise self.refusal(f"is damaged or cut short ({error}); upload it again") from None
        except RuntimeError:
            problem = "is encrypted or uses an unusual compression; pack it again as a plain zip or tar"
            raise self.refusal(problem) from None

    def admit(self, entries: int, size: int) -> None:
        if entries > MAX_ENTRIES:
            problem = f"has more than {MAX_ENTRIES:,} entries; pack a sample, or use a folder"
            raise self.refusal(problem, Cause.LIMIT_EXCEEDED)
        if size > self._allowed:
            raise self.refusal(
                f"unpacks to more than {self._allowed // 10**6:,} MB (the limits are {MAX_EXPANSION} times "
                f"its size and {MAX_BYTES // 10**9} GB); store it unpacked",
                Cause.LIMIT_EXCEEDED,
            )

    def checked(self, name: str) -> str:
        clean = posixpath.normpath(name.replace("\\", "/"))
        if clean.startswith("/") or clean.split("/")[0] == "..":
            problem = f"has an entry that leads outside it ({name}); pack it again with relative paths"
            raise self.refusal(problem)
        return clean

    def write(self, name: str, stream: IO[bytes]) -> None:
        name = self.checked(name)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            while chunk := stream.read(1 << 20):
                self._written += len(chunk)
                self.admit(0, self._written)
                file.write(chunk)

    def link(self, name: str, target: str, *, symbolic: bool) -> None:
        name = self.checked(name)
        if not is_litter(name):
            start = posixpath.dirname(name) if symbolic else ""
            self._links[name] = self.checked(posixpath.join(start, target))

    def copy_links(self) -> None:
        for name, target in self._links.items():
            for _ in range(8):
                target = self._links.get(target, target)
            if target in self._links or not (self.folder / target).is_file():
                problem = f"has a link ({name}) to something other than a file in it; pack it with tar -h"
                raise self.refusal(problem)
            with (self.folder / target).open("rb") as stream:
                self.write(name, stream)


def _untar(path: Path, output: _Output) -> None:
    size = 0
    with tarfile.open(path) as archive:
        # Headers first, so that nothing is written of an archive that will be refused.
        for count, entry in enumerate(archive, 1):
            size += entry.size
            output.admit(count, size)
        # tarfile takes any end of the data for the end of the archive.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it has no end marker")
        for entry in archive.getmembers():
            if entry.issym() or entry.islnk():
                output.link(entry.name, entry.linkname, symbolic=entry.issym())
            elif entry.isfile() and (stream := archive.extractfile(entry)):
                output.write(entry.name, stream)


def _unzip(path: Path, output: _Output) -> None:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        output.admit(len(entries), sum(entry.file_size for entry in entries))
        for entry in entries:
            name = _zip_name(entry)
            if name.endswith(("/", "\\")):
                continue
            with archive.open(entry) as stream:
                if stat.S_ISLNK(entry.external_attr >> 16):
                    output.link(name, stream.read(4096).decode(errors="replace"), symbolic=True)
                else:
                    output.write(name, stream)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without the flag that says so, and Python then reads them as CP437."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename
