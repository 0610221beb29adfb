"""The store as a cache of build steps, keyed by their resolved inputs and the tools that ran."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import quantfleet_api
import quantfleet_runtime
from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.store import Store
from quantfleet_runtime.store.base import TagTaken
from quantfleet_runtime.store.manifest import Manifest, file_digest

log = logging.getLogger(__name__)

_TOOLS = (
    "compressed-tensors",
    "cykooz-resizer",
    "furiosa-optimizer",
    "furiosa-quantizer",
    "furiosa-quantizer-impl",
    "numpy",
    "onnx",
    "onnx-ir",
    "onnxruntime",
    "onnxscript",
    "openvino",
    "peft",
    "pillow",
    "safetensors",
    "simplejpeg",
    "timm",
    "tokenizers",
    "torch",
    "transformers",
)
_PACKAGES = (Path(quantfleet_api.__file__).parent, Path(quantfleet_runtime.__file__).parent)
"""The API holds the defaults of the manifest's fields, so it decides results too."""
_SERVERS = ("serving", "llm_serving")
"""No stage imports these."""
_FOREIGN = ("kernels",)
"""Steps whose result is another program's alone. Their inputs name its version, and they outlive ours."""


def tool_versions(*more: str) -> dict[str, str]:
    versions = {}
    for tool in (*more, *_TOOLS):
        with suppress(metadata.PackageNotFoundError):
            versions[tool] = metadata.version(tool)
    if compiler := shutil.which("furiosa-compiler"):  # A system package, so it has no metadata.
        versions["furiosa-compiler"] = file_digest(Path(compiler))
    return versions


def cache_tag(step: str, inputs: Mapping[str, Any]) -> str:
    key = inputs if step in _FOREIGN else [inputs, tool_versions(), _code_digest()]
    return f"{step}-{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()}"


@cache
def _code_digest() -> str:
    """The code and its templates, rather than a version number, which an install from git does not change.

    Read once, so that an upgrade under a running build does not file old code's results as the new code's.
    """
    hasher = hashlib.sha256()
    for package in _PACKAGES:
        for file in sorted(package.rglob("*")):
            path = file.relative_to(package)
            if file.is_file() and path.parts[0] not in _SERVERS and "__pycache__" not in path.parts:
                hasher.update(f"{path}\0{file_digest(file)}".encode())
    return hasher.hexdigest()


class Cache(Protocol):
    def __call__(
        self, step: str, inputs: Mapping[str, Any], output: Path, produce: Callable[[], object]
    ) -> object:
        """Fills the folder `output`: from the store if `step` ran on these JSON `inputs` with the same
        tools before, and otherwise by calling `produce`."""


class StoreCache:
    def __init__(self, store: Store) -> None:
        self.store = store
        store.expect_writes()
        self._damaged = False

    def __call__(
        self, step: str, inputs: Mapping[str, Any], output: Path, produce: Callable[[], object]
    ) -> str:
        tag = cache_tag(step, inputs)
        if digest := self.restore(tag, output):
            return digest
        produce()
        return self.save(tag, output)

    def restore(self, tag: str, output: Path) -> str | None:
        """Leaves `output` filled, or empty if the entry is missing or damaged."""
        output.mkdir(parents=True, exist_ok=True)
        digest = self.store.resolve(tag)
        if digest is None:
            return None
        try:
            self.store.pull(digest, output)
        except Failure as failure:
            if failure.cause not in (Cause.DIGEST_MISMATCH, Cause.ARTIFACT_NOT_FOUND, Cause.ARTIFACT_REFUSED):
                raise
            log.warning("Ignoring the cache: %s", failure)
            self._damaged = True
            shutil.rmtree(output)
            output.mkdir()
            return None
        log.info("%s: found in the cache", tag.partition("-")[0])
        return digest

    def save(self, tag: str, output: Path, *, overwrite: bool = False) -> str:
        manifest = self.store.upload_files(output, overwrite=overwrite or self._damaged)
        self._tag(manifest, "content", tag)
        return manifest.digest

    def keep_artifact(self, tag: str, digest: str) -> None:
        """Also under a prefix by which a registry's retention rule can tell it from the cache."""
        self._tag(self.store.manifest(digest), "artifact", tag)

    def _tag(self, manifest: Manifest, kind: str, tag: str) -> None:
        # `tag` may move later, or be immutable and taken, and registries delete what has no tag.
        self.store.write_manifest(manifest, f"{kind}-{manifest.digest.removeprefix('sha256:')}")
        try:
            self.store.write_manifest(manifest, tag)
        except TagTaken:
            log.info("%s: the store keeps an earlier result under this tag", tag.partition("-")[0])
