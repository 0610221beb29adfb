"""Fetching the files that a model needs, and no others."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.models.graph import GraphHeader, read_header
from quantfleet_runtime.stages.context import Access
from quantfleet_runtime.stages.prepared import SourcePin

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

    @cached_property
    def header(self) -> GraphHeader | None:
        return read_header(self.graph) if self.graph else None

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
    from quantfleet_runtime.sources import fetch

    listed: list[str] = []
    external: set[str] = set()

    def select(names: list[str]) -> list[str]:
        listed[:] = names
        return select_files(names, source, external, weights=weights)

    fetched = fetch(source, "model", access, select)
    if fetched.path.is_file():
        return _single_file(fetched.path, source, fetched.pin)
    root, graph = _locate(listed, source)
    files = ModelFiles(fetched.path / root, fetched.path / graph if graph else None)
    if weights and graph and files.header and files.header.external_files:
        # Only the graph knows what its weights are called.
        external.update(str(PurePosixPath(graph).parent / name) for name in files.header.external_files)
        fetched = fetch(source, "model", access, select)
        files = ModelFiles(fetched.path / root, fetched.path / graph)
    return files, fetched.pin


def _single_file(path: Path, source: ModelSource, pin: SourcePin) -> tuple[ModelFiles, SourcePin]:
    if path.suffix in (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json") or source.file:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model.uri: {path.name} is a single file; name an ONNX file (without model.file), or the folder "
            "that holds the model",
        )
    files = ModelFiles(path.parent, path)
    external = files.header.external_files if files.header else ()
    beside = [name for name in sorted({*_DESCRIPTIONS, *external}) if files.find(name)]
    beside += sorted(str(file.relative_to(path.parent)) for file in path.parent.glob("[0-9]_*/config.json"))
    if not beside:
        return files, pin
    # They decide the result as much as the graph does, so the pin covers them.
    hasher = hashlib.sha256(pin.content.encode())
    for name in beside:
        hasher.update(f"\0{name}\0".encode())
        with (path.parent / name).open("rb") as stream:
            while block := stream.read(1 << 20):
                hasher.update(block)
    return files, pin.model_copy(update={"content": f"sha256:{hasher.hexdigest()}"})


def select_files(
    names: list[str], source: ModelSource, external: Collection[str] = (), *, weights: bool = True
) -> list[str]:
    root, graph = _locate(names, source)
    folders = {root, PurePosixPath(graph).parent} if graph else {root}
    suffix = None if graph else _weights_suffix(names, root, source)
    chosen = []
    for name in names:
        path = PurePosixPath(name)
        # sentence-transformers keeps pooling and dense layers in folders such as 1_Pooling.
        in_module = path.parent.parent == root and path.parent.name.partition("_")[0].isdigit()
        if path.parent in folders or in_module:
            wanted = (
                path.name in _DESCRIPTIONS
                or (in_module and path.name == "model.safetensors")
                or (source.trust_remote_code and not graph and path.suffix == ".py")
                or (weights and not in_module and suffix is not None and _is_weights(path, suffix))
            )
        else:
            wanted = False
        if wanted or name == graph or name in external:
            chosen.append(name)
    return chosen


def _locate(names: list[str], source: ModelSource) -> tuple[PurePosixPath, str | None]:
    """The folder that the model starts from (an archive often wraps it in one), and its ONNX file."""
    paths = [PurePosixPath(name) for name in names if not name.startswith((".", "__MACOSX/"))]
    tops = {path.parts[0] for path in paths}
    wrapped = len(tops) == 1 and all(len(path.parts) > 1 for path in paths)
    root = PurePosixPath(*tops) if wrapped else PurePosixPath()
    graphs = sorted(str(path) for path in paths if path.suffix.lower() == ".onnx" and path.name[0] != ".")
    if source.file:
        for candidate in (PurePosixPath(source.file), root / source.file):
            if str(candidate) in graphs:
                return root, str(candidate)
        raise Failure(
            Cause.SOURCE_NOT_FOUND,
            f"model.file: the source has no {source.file} (its ONNX files: {_some(graphs)})",
        )
    if root / "config.json" in paths:
        suffixes = [
            s for s in (".safetensors", ".bin") if any(p.parent == root and _is_weights(p, s) for p in paths)
        ]
        if ".safetensors" in suffixes or (suffixes and (source.allow_pickle or not graphs)):
            return root, None
    usual = [name for name in (str(root / "model.onnx"), str(root / "onnx/model.onnx")) if name in graphs]
    if usual or len(graphs) == 1:
        return root, (usual or graphs)[0]
    if graphs:
        raise Failure(
            Cause.INVALID_SPEC, f"model: there are several ONNX files ({_some(graphs)}); set model.file"
        )
    raise Failure(
        Cause.UNSUPPORTED_MODEL,
        "model.uri: found neither an ONNX file nor config.json beside model.safetensors "
        f"(it holds: {_some(sorted(names))}); name the folder that save_pretrained wrote, or an ONNX file",
    )


def _weights_suffix(names: list[str], root: PurePosixPath, source: ModelSource) -> str:
    if any(path.parent == root and _is_weights(path, ".safetensors") for path in map(PurePosixPath, names)):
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
