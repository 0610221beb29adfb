"""Fetching the files that a model needs, and no others."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.models import adapter as lora
from quantfleet_runtime.models import left_out
from quantfleet_runtime.models.estimator import Estimator, take_estimator
from quantfleet_runtime.models.graph import GraphHeader, check_external_file, read_header
from quantfleet_runtime.models.listing import Listing, read_json
from quantfleet_runtime.store.manifest import digest_of

SENTENCE_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""Early releases of sentence-transformers named this file after the model's family."""

_TOP = PurePosixPath()
_MODULES = "modules.json"
_MODULE_FILES = ("config.json", "model.safetensors")
SENTENCEPIECE = (
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "tokenizer.model",
)
_DESCRIPTIONS = (
    *("config.json", "labels.txt", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt"),
    *SENTENCEPIECE,
    *(_MODULES, "config_sentence_transformers.json", *SENTENCE_CONFIGS),
)
_SIGNS_OF_A_MODEL = ("config.json", _MODULES, "tokenizer.json", "preprocessor_config.json", "labels.txt")
_EXPORT_FOLDER = re.compile(r"onnx([-_]\w+)?|\d+_Transformer", re.IGNORECASE)
"""Where exporters put a graph or an encoder, below the files that describe its model."""


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    graph: Path | None = None
    """The ONNX file. None for PyTorch weights."""
    header: GraphHeader | None = None
    adapter: lora.Adapter | None = None
    base: SourcePin | None = None
    """Where the weights came from, for an adapter that had none beside it."""
    warnings: list[str] = field(default_factory=list)
    estimator: Estimator | None = None

    def find(self, name: str) -> Path | None:
        """Beside the ONNX file, or else above it, where a repository with an onnx/ folder keeps it."""
        folders = self.graph.relative_to(self.folder).parents if self.graph else (_TOP,)
        return next((path for folder in folders if (path := self.folder / folder / name).is_file()), None)

    def read(self, name: str, kind: type = dict) -> Any:
        """A JSON file, or an empty `kind` if there is none."""
        path = self.find(name)
        return read_json(path, "model", kind, name) if path else kind()

    @property
    def processor_file(self) -> Path | None:
        return self.find("preprocessor_config.json") or self.find("processor_config.json")

    @property
    def sentence_config(self) -> Any:
        return self.read(next(filter(self.find, SENTENCE_CONFIGS), SENTENCE_CONFIGS[0]))


def fetch_model(source: ModelSource, access: Access) -> tuple[ModelFiles, SourcePin]:
    listing = Listing(source, "model", access)
    if listing.file:
        _require_graph(listing.file, source)
    if graph := listing.file or _graph(listing.names, source):
        return _fetch_graph(listing, graph, source)
    return _fetch_pytorch(listing, source)


def _require_graph(name: str, source: ModelSource) -> None:
    if source.file or name.endswith((".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json")):
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"model.uri: {name} is a single file; name an ONNX file (without model.file), or the folder "
            "that holds the model",
        )


def _fetch_graph(listing: Listing, graph: str, source: ModelSource) -> tuple[ModelFiles, SourcePin]:
    paths = listing.get([graph])
    usable, estimator = take_estimator(paths[graph], listing.request.new_folder)
    header = read_header(usable)
    external = {str(PurePosixPath(graph).parent / name): name for name in header.external_files}
    paths |= listing.get(external)
    for place, name in external.items():
        check_external_file(paths[graph], name, fetched=place in paths or place in listing.names)
    paths |= _fetch_files(listing, source) | {graph: usable}
    names, warnings = [*listing.names, *paths], []
    if above := _model_above(listing):
        outer = _fetch_files(above, source, weights=False)
        paths = outer | {f"onnx/{name}": path for name, path in paths.items()}
        names, graph = [*outer, *(f"onnx/{name}" for name in names)], f"onnx/{graph}"
    elif "tokenizer.json" in paths:
        warnings += _modules_above(listing, paths)
    warnings += left_out.unused_adapters("model", names, graph)
    if denied := [*listing.denied, *(above.denied if above else ())]:
        warnings.append(
            f"model: its bucket denied {', '.join(denied[:3])} and similar files, which may only mean that "
            "there are none; if the model has any, grant access to them"
        )
    folder = _linked(paths, listing)
    files = ModelFiles(folder, folder / graph, header, warnings=warnings, estimator=estimator)
    return files, _pin(listing, above)


def _fetch_pytorch(listing: Listing, source: ModelSource) -> tuple[ModelFiles, SourcePin]:
    names, adapter, base = listing.names, None, None
    paths = _fetch_files(listing, source)
    warnings = [*left_out.unused_adapters("model", names), *left_out.unused_weights(names)]
    if lora.has_adapter(names):
        adapter = lora.fetch_adapter(listing, allow_pickle=source.allow_pickle)
        # Below the top, where transformers would load it by itself.
        paths |= {f"adapter/{path.name}": path for path in adapter.folder.iterdir()}
        if not _weights_suffix(names):
            base = lora.open_base(listing, adapter)
            if not _weights_suffix(base.names):
                raise adapter.refusal(f"needs the PyTorch weights of {base.request.uri}, which has none")
            found = _fetch_files(base, source.model_copy(update={"file": None}), graph=False)
            paths |= {name: found[name] for name in lora.inherited(found, paths)}
            warnings += left_out.unused_weights(base.names)
        paths["config.json"] = _tuned_config(paths["config.json"], adapter, listing)
    if above := _model_above(listing):
        paths = _fetch_files(above, source, weights=False) | paths
    elif source.task == "Embedding":
        warnings += _modules_above(listing, paths)
    folder = _linked(paths, listing)
    base_pin = base.pin() if base else None
    return ModelFiles(folder, adapter=adapter, base=base_pin, warnings=warnings), _pin(listing, above)


def _model_above(listing: Listing) -> Listing | None:
    return listing.above(_SIGNS_OF_A_MODEL) if _EXPORT_FOLDER.fullmatch(listing.folder_name) else None


def _pin(listing: Listing, above: Listing | None) -> SourcePin:
    """The files above a model decide its answers too."""
    pin = listing.pin()
    if above is None or above.pin().content == pin.content:
        return pin
    return pin.model_copy(update={"content": digest_of(f"{pin.content} {above.pin().content}".encode())})


def _tuned_config(given: Path, adapter: lora.Adapter, listing: Listing) -> Path:
    path = listing.request.new_folder() / given.name
    try:
        path.write_text(json.dumps(lora.tuned_config(read_json(given, "model"), adapter)))
    except (TypeError, AttributeError, LookupError) as error:
        message = f"model: config.json or {lora.CONFIG} holds a value of the wrong kind ({error})"
        raise Failure(Cause.INVALID_MODEL, message) from error
    return path


def _fetch_files(
    listing: Listing, source: ModelSource, *, weights: bool = True, graph: bool = True
) -> dict[str, Path]:
    """With the modules of sentence-transformers, which only modules.json can name."""
    if listing.file:
        paths = listing.get([*_DESCRIPTIONS, lora.CONFIG])
    else:
        names = [name for name in listing.names if graph or not name.lower().endswith(".onnx")]
        paths = listing.get(select_files(names, source, weights=weights))
    for name in [name for name in paths if PurePosixPath(name).name == _MODULES]:
        for module in read_json(paths[name], "model", list):
            if folder := module_folder(module):
                paths |= listing.get(str(PurePosixPath(name).parent / folder / f) for f in _MODULE_FILES)
    return paths


def module_folder(module: Any) -> str:
    """Where an entry of modules.json keeps its files. Empty for the encoder, which the source itself is."""
    path = module.get("path", "") if isinstance(module, dict) else None
    if not isinstance(path, str) or path.startswith("/") or ".." in path.split("/"):
        raise Failure(
            Cause.INVALID_MODEL, f"model: each entry of {_MODULES} needs a path inside the model's folder"
        )
    return "" if str(module.get("type")).endswith(".Transformer") else path


def _modules_above(listing: Listing, paths: dict[str, Path]) -> list[str]:
    """A folder of any other name may be a model of its own, so what lies above it is not taken."""
    if any(PurePosixPath(name).name == _MODULES for name in paths) or not listing.above([_MODULES]):
        return []
    return [
        f"model: the pooling and layers of the {_MODULES} in the folder above it were not applied; if they "
        "belong to it, point model.uri at that folder, and name an ONNX file in model.file"
    ]


def _linked(files: dict[str, Path], listing: Listing) -> Path:
    """A folder of just the pinned files: transformers acts on whatever else it finds beside them."""
    folder = listing.request.new_folder()
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path.resolve())
    return folder


def select_files(names: list[str], source: ModelSource, *, weights: bool = True) -> list[str]:
    """Those that their names alone call for."""
    graph = _graph(names, source)
    folders = {_TOP, *PurePosixPath(graph or "").parents}
    suffix = None if graph else _weights_suffix(names)
    if suffix == ".bin" and not source.allow_pickle:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            "model: its weights are a pickle (pytorch_model.bin), which can run code when it is read; save "
            "them as safetensors, or set model.allowPickle: true if you trust them",
        )
    own = {graph, *((f"{graph}.data", f"{graph}_data") if graph and weights else ())}

    def wanted(path: PurePosixPath) -> bool:
        # sentence-transformers keeps pooling and dense layers in folders such as 1_Pooling.
        if len(path.parts) == 2 and re.match(r"\d+_", path.parts[0]):
            return path.name in _MODULE_FILES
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
    suffix = _weights_suffix(names)
    if suffix == ".safetensors" or (suffix and (source.allow_pickle or not graphs)):
        return None
    usual = [name for name in ("model.onnx", "onnx/model.onnx") if name in graphs]
    if usual or len(graphs) == 1:
        return (usual or graphs)[0]
    if lora.has_adapter(names) and not graphs:
        return None
    if graphs:
        raise Failure(
            Cause.INVALID_SPEC, f"model: there are several ONNX files ({_some(graphs)}); set model.file"
        )
    raise Failure(
        Cause.UNSUPPORTED_MODEL,
        "model.uri: found neither an ONNX file nor config.json beside model.safetensors "
        f"(it holds: {_some(names)}); name the folder that save_pretrained wrote, or an ONNX file",
    )


def _weights_suffix(names: list[str]) -> str | None:
    """Of the PyTorch weights beside config.json, if there are any. Safetensors come before a pickle."""
    top = [path for path in map(PurePosixPath, names) if path.parent == _TOP]
    found = (suffix for suffix in (".safetensors", ".bin") if any(_is_weights(path, suffix) for path in top))
    return next(found, None) if "config.json" in names else None


def _is_weights(path: PurePosixPath, suffix: str) -> bool:
    stem = "model" if suffix == ".safetensors" else "pytorch_model"
    whole = stem + suffix
    return path.name in (whole, f"{whole}.index.json") or path.match(f"{stem}*-of-*{suffix}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (", ..." if len(names) > 8 else "") or "none"
