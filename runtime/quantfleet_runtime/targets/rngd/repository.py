"""A model as Furiosa publishes it: a Hugging Face folder with its kernels, which nothing here changes."""

import logging
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import Source
from quantfleet_api.spec.rngd import Rngd
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.data.table import listed
from quantfleet_runtime.models.adapter import has_adapter
from quantfleet_runtime.models.listing import Listing, read_json
from quantfleet_runtime.sources import fetch
from quantfleet_runtime.targets.rngd.bundle import Bundle, bundle_names, mismatch, read_bundle
from quantfleet_runtime.targets.rngd.checkpoint import CONFIG, INDEX, Checkpoint
from quantfleet_runtime.targets.rngd.fxb import Fxb

log = logging.getLogger(__name__)

Task = Literal["TextGeneration", "Embedding", "Reranking"]

_WEIGHTS = ".safetensors"
_MODULES, _KIND = "modules.json", "config_sentence_transformers.json"
_TEXT = (".json", ".jinja", ".txt", ".model")
_TERMS = ("LICENSE", "NOTICE", "USE_POLICY")
_FOR_OTHER_ENGINES = ("original/", "metal/", "onnx/", "openvino/", "consolidated")


@dataclass(frozen=True)
class Kernels:
    file: Path
    bundle: Bundle
    pin: SourcePin | None
    """None where they are the repository's own."""


class Repository:
    """Fetches only small files at first. Code and pickles are never fetched."""

    def __init__(self, source: Source, access: Access, release: str | None) -> None:
        self._access, self._listing = access, _open(source, access, release)
        self._names = [name for name in self._listing.names if _is_served(name)]
        self._require_whole_model()
        self.folder = self._listing.request.new_folder()
        """Links to what was fetched."""
        self._link([name for name in self._names if not name.endswith(_WEIGHTS)])
        self.config = self._json(CONFIG)
        self.task = self._task()
        self._require_loadable()

    def _refusal(self, problem: str, cause: Cause = Cause.UNSUPPORTED_MODEL) -> Failure:
        return self._listing.request.failure(cause, f"{self._listing.request.uri} {problem}")

    def _require_whole_model(self) -> None:
        names = self._listing.names
        if has_adapter(names):
            raise self._refusal("holds a LoRA adapter, which furiosa-llm would not apply; build it instead")
        for needed in ({CONFIG}, {"tokenizer.json"}, {"model.safetensors", INDEX}):
            if needed.isdisjoint(names):
                raise self._refusal(
                    f"has no {min(needed)} (it holds: {listed(names, 8)}); name a whole copy of a "
                    "furiosa-ai repository whose weights are safetensors"
                )

    def _link(self, names: list[str]) -> None:
        for name, path in self._listing.get(names).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).symlink_to(path.resolve())

    def _json(self, name: str) -> dict[str, Any]:
        return dict(read_json(self.folder / name, "model")) if name in self._names else {}

    def _task(self) -> Task:
        """As furiosa-llm decides it. Qwen3's embedders and rerankers have a generator's config.json."""
        if _MODULES in self._names:
            return "Reranking" if self._json(_KIND).get("model_type") == "CrossEncoder" else "Embedding"
        labels = self.config.get("id2label")
        count = len(labels) if isinstance(labels, dict) else self.config.get("num_labels")
        classifies = "ForSequenceClassification" in str(self.config.get("architectures"))
        return "Reranking" if classifies and count == 1 else "TextGeneration"

    def _require_loadable(self) -> None:
        if not self.positions:
            raise self._refusal(f"has no max_position_embeddings in {CONFIG} that is a whole number")
        template = "chat_template.jinja" in self._names or self._json("tokenizer_config.json").get(
            "chat_template"
        )
        if self.task == "TextGeneration" and not template:
            raise self._refusal(
                f"has no chat template, nor an embedder's {_MODULES}, so furiosa-llm would not start; "
                "copy the whole repository"
            )
        if missing := sorted(set(self._places.values()) - set(self._names)):
            raise self._refusal(
                f"lacks {listed(missing, 3)}, which {INDEX} names; copy the whole repository",
                Cause.INVALID_MODEL,
            )

    @property
    def positions(self) -> int:
        """A model that also reads pictures keeps its language model's settings apart."""
        parts = (part for part in (self.config, self.config.get("text_config")) if isinstance(part, dict))
        found = (part.get("max_position_embeddings") for part in parts)
        return next((count for count in found if isinstance(count, int) and count > 0), 0)

    @cached_property
    def _places(self) -> dict[str, str]:
        """Each tensor's shard, where there is an index."""
        places = self._json(INDEX).get("weight_map")
        if isinstance(places, dict) and places:
            return {name: str(shard) for name, shard in places.items()}
        if INDEX in self._names:
            raise self._refusal(f"has no weight_map in {INDEX}; copy it again", Cause.INVALID_MODEL)
        return {}

    def kernels(self, options: Rngd, fxb: Fxb | None) -> Kernels:
        """The newest that fit, by their names, as furiosa-llm takes them."""
        if options.kernels:
            named = fetch(options.kernels, "rngd.kernels", self._access, bundle_names)
            files = [named.path / name for name in named.files] if named.path.is_dir() else [named.path]
            field, pin = "rngd.kernels", named.pin
        else:
            own = (name for name in bundle_names(self._listing.names) if "/" not in name)
            files, field, pin = list(self._listing.get(own).values()), "model", None
        refusals = []
        for file in sorted(files, reverse=True):
            try:
                bundle = read_bundle(file)
            except ValueError as error:
                refusals.append(f"{file.name} is not a bundle: {error}")
                continue
            objection = self._objection(bundle, options) or (
                fxb and mismatch(fxb, file, self._description(), self._access.scratch)
            )
            if not objection:
                log.info("Taking the kernels from %s", file.name)
                return Kernels(file, bundle, pin)
            refusals.append(f"{file.name} {objection}")
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"{field}: {'. '.join(refusals[:3]) or 'it holds no .fxb file'}. Nothing is compiled for a model "
            "that is served as published: name a furiosa-ai repository at the tag of fxb's release, or a "
            "bundle that fits in rngd.kernels",
        )

    def _description(self) -> dict[str, bytes]:
        names = (name for name in (CONFIG, _MODULES, _KIND) if name in self._names)
        return {name: (self.folder / name).read_bytes() for name in names}

    def _objection(self, bundle: Bundle, options: Rngd) -> str | None:
        if min(bundle.tensor_parallel_size, bundle.pipeline_parallel_size) < 1:
            return "is not a bundle: it names no processing elements"
        if options.tensor_parallel_size not in (None, bundle.tensor_parallel_size):
            return (
                f"has a tensor-parallel size of {bundle.tensor_parallel_size}; remove rngd.tensorParallelSize"
            )
        longest = min(self.positions, bundle.longest_context or self.positions)
        if (options.max_model_length or 0) > longest:
            return f"takes {longest} tokens of this model; lower rngd.maxModelLength"
        return None

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Fetches the weights, and reads only their headers."""
        self._link([name for name in self._names if name.endswith(_WEIGHTS)])
        checkpoint = Checkpoint(self.folder)
        if missing := sorted(self._places.keys() - checkpoint.entries.keys()):
            raise checkpoint.invalid(
                f"its shards lack {listed(missing, 3)}, which {INDEX} names; copy them again"
            )
        return checkpoint

    def pin(self) -> SourcePin:
        _ = self.checkpoint
        return self._listing.pin()


def _is_served(name: str) -> bool:
    wanted = PurePosixPath(name).suffix in (*_TEXT, _WEIGHTS) or name.startswith(_TERMS)
    return wanted and not name.startswith(_FOR_OTHER_ENGINES)


def _open(source: Source, access: Access, release: str | None) -> Listing:
    """With no revision, furiosa-llm reads Furiosa's repositories at its release's tag, or else at main."""
    if release and re.fullmatch(r"hf://furiosa-ai/[^/@]+/?", source.uri):
        tagged = f"{source.uri.rstrip('/')}@v{release.rpartition('.')[0]}"
        try:
            return Listing(source.model_copy(update={"uri": tagged}), "model", access)
        except Failure as failure:
            if failure.cause is not Cause.SOURCE_NOT_FOUND:
                raise
            log.info("Reading the main branch instead: %s", failure)
    return Listing(source, "model", access)
