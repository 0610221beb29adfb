"""Fetching the files that a model needs, and no others."""

import hashlib
import json
import re
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.models.graph import GraphHeader, check_external_file, read_header
from quantfleet_runtime.sources import Fetched, fetch
from quantfleet_runtime.stages.context import Access
from quantfleet_runtime.stages.prepared import SourcePin

_TOP = PurePosixPath()
_BESIDE_A_GRAPH = (
    "config.json",
    "labels.txt",
    "preprocessor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_DESCRIPTIONS = frozenset(
    {
        *("config.json", "labels.txt", "preprocessor_config.json", "processor_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
        *("vocab.txt", "vocab.json", "merges.txt"),
        *("spiece.model", "spm.model", "sentencepiece.bpe.model", "tokenizer.model"),
        *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    }
)


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    graph: Path | None = None
    """The ONNX file. None for PyTorch weights."""
    header: GraphHeader | None = None

    def find(self, name: str) -> Path | None:
        """Beside the ONNX file, or else at the top, where a repository with an onnx/ folder keeps it."""
        folders = (self.graph.parent, self.folder) if self.graph else (self.folder,)
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    def read(self, name: str, kind: type = dict) -> Any:
        """A JSON file, or an empty `kind` if there is none."""
        path = self.find(name)
        if path is None:
            return kind()
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise Failure(Cause.INVALID_MODEL, f"model: {name} is not valid JSON ({error})") from error
        if not isinstance(document, kind):
            raise Failure(
                Cause.INVALID_MODEL, f"model: {name} must hold a JSON {'object' if kind is dict else 'list'}"
            )
        return document


def fetch_model(source: ModelSource, access: Access, *, weights: bool = True) -> tuple[ModelFiles, SourcePin]:
    """Without `weights`, fetches enough to name the model's task."""
    external: set[str] = set()

    def select(names: list[str]) -> list[str]:
        return select_files(names, source, external, weights=weights)

    fetched = fetch(source, "model", access, select)
    if fetched.path.is_file():
        return _single_file(fetched, source, access)
    graph = next((name for name in fetched.files if name.lower().endswith(".onnx")), None)
    header = read_header(fetched.path / graph) if graph else None
    if weights and graph and header:
        external.update(str(PurePosixPath(graph).parent / name) for name in header.external_files)
        if not external <= set(fetched.files):  # Only the graph knows what its weights are called.
            fetched = fetch(source, "model", access, select)
        for name in header.external_files:
            listed = str(PurePosixPath(graph).parent / name) in fetched.files
            check_external_file(fetched.path / graph, name, fetched=listed)
    folder = _linked({name: fetched.path / name for name in fetched.files}, access)
    return ModelFiles(folder, folder / graph if graph else None, header), fetched.pin


def _single_file(fetched: Fetched, source: ModelSource, access: Access) -> tuple[ModelFiles, SourcePin]:
    path = fetched.path
    if path.suffix in (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json") or source.file:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model.uri: {path.name} is a single file; name an ONNX file (without model.file), or the folder "
            "that holds the model",
        )
    header = read_header(path)
    beside = _fetch_beside(source, path, [*_BESIDE_A_GRAPH, *header.external_files], access)
    for name in header.external_files:
        check_external_file(path, name, fetched=name in beside)
    folder = _linked({name: found.path for name, found in beside.items()} | {path.name: path}, access)
    pin = fetched.pin
    # They decide the result as much as the graph does, so the pin covers them.
    if others := sorted(
        f"{name} {f.pin.content}" for name, f in beside.items() if f.pin.content != pin.content
    ):
        digest = hashlib.sha256("\n".join([pin.content, *others]).encode()).hexdigest()
        pin = pin.model_copy(update={"content": f"sha256:{digest}"})
    return ModelFiles(folder, folder / path.name, header), pin


def _fetch_beside(source: ModelSource, graph: Path, names: list[str], access: Access) -> dict[str, Fetched]:
    """By name, because listing the folder around one file may mean listing a whole volume."""
    scheme = source.uri.partition("://")[0] if "://" in source.uri else "file"
    if scheme in ("file", "pvc", "configmap"):
        names = [name for name in names if (graph.parent / name).is_file()]
    elif scheme not in ("hf", "s3", "gs", "az"):
        return {}
    found = {}
    for name in names:
        folder, slash, _ = source.uri.rpartition("/")
        try:
            neighbour = source.model_copy(update={"uri": folder + slash + name, "sha256": None})
            found[name] = fetch(neighbour, "model", access, lambda _: [])
        except Failure as failure:
            # A bucket that may not be listed denies what it does not have.
            if failure.cause not in (Cause.SOURCE_NOT_FOUND, Cause.SOURCE_DENIED):
                raise
    return {name: fetched for name, fetched in found.items() if fetched.path.is_file()}


def _linked(files: dict[str, Path], access: Access) -> Path:
    """A folder of just the pinned files: transformers acts on whatever else it finds beside them."""
    access.scratch.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="model-", dir=access.scratch))
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path.resolve())
    return folder


def select_files(
    names: list[str], source: ModelSource, external: Collection[str] = (), *, weights: bool = True
) -> list[str]:
    graph = _graph(names, source)
    folders = {_TOP, PurePosixPath(graph or "").parent}
    suffix = None if graph else _weights_suffix(names, source)
    own = {graph, *external, *((f"{graph}.data", f"{graph}_data") if graph and weights else ())}

    def wanted(path: PurePosixPath) -> bool:
        # sentence-transformers keeps pooling and dense layers in folders such as 1_Pooling.
        if len(path.parts) == 2 and re.match(r"\d+_", path.parts[0]):
            return path.name in ("config.json", "model.safetensors")
        return path.parent in folders and (
            path.name in _DESCRIPTIONS
            or (source.trust_remote_code and path.suffix == ".py")
            or (weights and suffix is not None and _is_weights(path, suffix))
        )

    return [name for name in names if name in own or wanted(PurePosixPath(name))]


def _graph(names: list[str], source: ModelSource) -> str | None:
    """The ONNX file to use, or None for PyTorch weights."""
    graphs = [name for name in names if name.lower().endswith(".onnx")]
    if source.file:
        path = PurePosixPath(source.file)
        # Names come without the folder that wraps all of them, if there is one.
        for candidate in (str(path), "/".join(path.parts[1:])):
            if candidate in graphs:
                return candidate
        raise Failure(
            Cause.SOURCE_NOT_FOUND,
            f"model.file: the source has no {source.file} (its ONNX files: {_some(graphs)})",
        )
    if "config.json" in names and (
        _has_weights(names, ".safetensors")
        or (_has_weights(names, ".bin") and (source.allow_pickle or not graphs))
    ):
        return None
    usual = [name for name in ("model.onnx", "onnx/model.onnx") if name in graphs]
    if usual or len(graphs) == 1:
        return (usual or graphs)[0]
    if graphs:
        raise Failure(
            Cause.INVALID_SPEC, f"model: there are several ONNX files ({_some(graphs)}); set model.file"
        )
    raise Failure(
        Cause.UNSUPPORTED_MODEL,
        "model.uri: found neither an ONNX file nor config.json beside model.safetensors "
        f"(it holds: {_some(names)}); name the folder that save_pretrained wrote, or an ONNX file",
    )


def _has_weights(names: list[str], suffix: str) -> bool:
    return any(path.parent == _TOP and _is_weights(path, suffix) for path in map(PurePosixPath, names))


def _weights_suffix(names: list[str], source: ModelSource) -> str:
    if _has_weights(names, ".safetensors"):
        return ".safetensors"
    if not source.allow_pickle:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            "model: its weights are a pickle (pytorch_model.bin), which can run code when it is read; save "
            "them as safetensors, or set model.allowPickle: true if you trust them",
        )
    return ".bin"


def _is_weights(path: PurePosixPath, suffix: str) -> bool:
    stem = "model" if suffix == ".safetensors" else "pytorch_model"
    whole = stem + suffix
    return path.name in (whole, f"{whole}.index.json") or path.match(f"{stem}*-of-*{suffix}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "") or "none"
