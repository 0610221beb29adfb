"""The registry's process and its files. Only this module knows how the registry lays them out."""

import asyncio
import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROGRAM = "docker-registry"


class RegistryDisk:
    def __init__(self, data: Path, config_file: Path, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self._root = data / "docker/registry/v2"
        self._config_file = config_file
        # No descriptor cache: it would go on listing blobs that clean-up has removed.
        storage = {
            "filesystem": {"rootdirectory": str(data)},
            "delete": {"enabled": True},
            "maintenance": {
                "uploadpurging": {"enabled": True, "age": "6h", "interval": "1h", "dryrun": False}
            },
        }
        config = {
            "version": 0.1,
            "log": {"level": "error", "formatter": "json", "accesslog": {"disabled": True}},
            "storage": storage,
            "http": {"addr": f"127.0.0.1:{port}", "relativeurls": True},
        }
        config_file.write_text(json.dumps(config))

    async def start(self) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(_PROGRAM, "serve", self._config_file)

    def repositories(self) -> list[str]:
        return sorted(path.name for path in self._root.glob("repositories/*"))

    def manifests(self, repository: str) -> Iterator[tuple[str, float]]:
        """Each manifest's digest, tagged or not, and when it was last needed."""
        for link in self._revisions(repository).glob("*/link"):
            yield f"sha256:{link.parent.name}", link.stat().st_mtime

    def bytes_of(self, repository: str) -> int:
        """Its blobs, whether or not another repository shares them, and its unfinished uploads."""
        folder, total = self._root / "repositories" / repository, 0
        links = (*folder.glob("_layers/sha256/*"), *self._revisions(repository).glob("*"))
        for file in (*(self._blob(link.name) / "data" for link in links), *folder.glob("_uploads/*/data")):
            with suppress(FileNotFoundError):
                total += file.stat().st_size
        return total

    def mark_needed(self, repository: str, digest: str) -> None:
        link = self._revisions(repository) / digest.removeprefix("sha256:") / "link"
        if link.exists():
            with suppress(OSError):
                link.touch()

    def tagged(self, repository: str, tag: str) -> str | None:
        link = self._root / "repositories" / repository / "_manifests/tags" / tag / "current/link"
        try:
            return link.read_text()
        except OSError:
            return None

    def discard_blob(self, digest: str) -> None:
        """The registry never overwrites a blob, so a corrupt one must go before a push can mend it."""
        shutil.rmtree(self._blob(digest.removeprefix("sha256:")), ignore_errors=True)

    async def sweep(self) -> None:
        """Removes the blobs that no manifest names. Must not run during a push."""
        process = await asyncio.create_subprocess_exec(
            _PROGRAM, "garbage-collect", self._config_file, stdout=asyncio.subprocess.DEVNULL
        )
        if code := await process.wait():
            raise OSError(f"{_PROGRAM} garbage-collect exited with {code}")

    def _blob(self, name: str) -> Path:
        return self._root / "blobs/sha256" / name[:2] / name

    def _revisions(self, repository: str) -> Path:
        return self._root / "repositories" / repository / "_manifests/revisions/sha256"
