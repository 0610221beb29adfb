"""Local paths, and the volumes that the operator mounts for pvc:// and configmap://."""

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from quantfleet_api.failures import Cause
from quantfleet_api.spec.data import mounted
from quantfleet_runtime.sources.base import Request, Tree, is_litter


class LocalTree(Tree):
    def __init__(
        self, request: Request, path: Path, boundary: Path | None, version: str | None = None
    ) -> None:
        """Links may lead anywhere within `boundary`, as those of ConfigMaps and model caches do."""
        self._request, self.version = request, version
        self._boundary = boundary and boundary.resolve()
        self._confine(path)
        if not path.exists():
            raise request.failure(Cause.SOURCE_NOT_FOUND, f"{request.uri} does not exist{self._near(path)}")
        self.folder, self.file = (path, None) if path.is_dir() else (path.parent, path.name)

    def sizes(self) -> dict[str, int]:
        return dict(self._walk(self.folder, "", frozenset()))

    def download(self, name: str) -> Path:
        path = self.folder / name
        if "\0" not in name:
            self._confine(path)
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            raise self._request.failure(Cause.SOURCE_NOT_FOUND, f"there is no file {name}")
        return path

    def _walk(self, folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[tuple[str, int]]:
        real = folder.resolve()
        if real in above:
            return
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not is_litter(entry.name)]
        for entry in entries:
            path = Path(entry.path)
            if entry.is_symlink():
                self._confine(path)
            if path.is_dir():
                yield from self._walk(path, f"{prefix}{entry.name}/", above | {real})
            elif path.is_file():
                yield prefix + entry.name, entry.stat().st_size

    def _allows(self, path: Path) -> bool:
        return self._boundary is None or Path(os.path.realpath(path)).is_relative_to(self._boundary)

    def _confine(self, path: Path) -> None:
        if not self._allows(path):
            raise self._request.failure(
                Cause.SOURCE_DENIED,
                f"{path.name} in {self._request.uri} leads outside its volume or archive; "
                "copy the file in, or link to it by a relative path that stays inside",
            )

    def _near(self, path: Path) -> str:
        parent = next((p for p in path.parents if p.is_dir()), None)
        if parent is None or not self._allows(parent) or not os.access(parent, os.R_OK):
            return ""
        names = sorted(child.name for child in parent.iterdir() if not is_litter(child.name))
        listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        return f" ({parent.name or parent}/ has: {listed or 'nothing'})"


def open_path(request: Request) -> Tree:
    root = request.access.local_root
    if root is None:
        raise request.failure(
            Cause.INVALID_SPEC,
            f"{request.uri} is a local path, which a Job cannot read; put the files on a volume (pvc://) "
            "or in a bucket",
        )
    uri = request.source.uri
    path = unquote(request.address) if uri.startswith("file://") else uri
    return LocalTree(request, root / os.path.expanduser(path), None)  # noqa: PTH111 (keeps an unknown ~name)


def open_volume(request: Request) -> Tree:
    volume, access = mounted(request.source), request.access
    if volume is None:
        raise request.failure(Cause.INVALID_SPEC, f"{request.uri} names no claim or ConfigMap; correct uri")
    kind, name = volume
    volumes = access.volumes or access.mounts
    if volumes and (root := volumes / kind / name).is_dir():
        return LocalTree(request, root / request.address.partition("/")[2].lstrip("/"), root)
    if access.mounts:
        raise request.failure(Cause.SOURCE_NOT_FOUND, f'{kind} "{name}" is not mounted; check that it exists')
    fix = f"pass --volume {name}=DIR" if kind == "pvc" else "put the ConfigMap in the same file"
    raise request.failure(Cause.INVALID_SPEC, f"{request.uri} exists only in a cluster; to build here, {fix}")
