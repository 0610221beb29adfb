"""A language model's source: its small files at once, and its weights only when they are needed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from quantfleet_api.failures import Cause
from quantfleet_api.spec.data import Source
from quantfleet_runtime.data.table import listed
from quantfleet_runtime.sources.base import Request, common_folder
from quantfleet_runtime.sources.fetching import Files
from quantfleet_runtime.sources.trust import private_ca
from quantfleet_runtime.stages.context import Access
from quantfleet_runtime.stages.prepared import SourcePin
from quantfleet_runtime.targets.rngd.checkpoint import CONFIG, INDEX, Checkpoint, read_json

_WHOLE = "model.safetensors"
_KEPT = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
)
_TERMS = ("LICENSE", "NOTICE", "USE_POLICY")
_OTHER_WEIGHTS = {
    "adapter_config.json": "a LoRA adapter; merge it into its base model (merge_and_unload) and save that",
    ".gguf": "GGUF; name the safetensors that it was made from",
    ".bin": "a pickle, which can run code when it is read; save the weights as safetensors",
    ".pth": "a pickle, which can run code when it is read; save the weights as safetensors",
}


class ModelFiles:
    def __init__(self, source: Source, field: str, access: Access) -> None:
        self._request = Request(source, field, access)
        with self._reading():
            self._files = Files(self._request)
        # Archives usually wrap their content in one folder, which is no part of the model.
        wrapper = common_folder(self._files.sizes)
        self._names = {name[len(wrapper) + bool(wrapper) :]: name for name in self._files.sizes}
        self.folder = self._request.new_folder()
        """Links to what was fetched and no more: transformers acts on whatever it finds."""
        if CONFIG not in self._names or not self._names.keys() & {_WHOLE, INDEX}:
            known = (f"holds {why}" for end, why in _OTHER_WEIGHTS.items() if self._has_file_ending(end))
            problem = next(
                known,
                f"has no {CONFIG} beside safetensors (it holds: {listed(self._names, 8)}); "
                "name the folder that save_pretrained wrote",
            )
            raise self._request.failure(Cause.UNSUPPORTED_MODEL, f"{self._request.uri} {problem}")
        self._get([CONFIG])
        self.config = read_json(self.folder / CONFIG, field)

    @property
    def warnings(self) -> list[str]:
        if "adapter_config.json" not in self._names:
            return []
        return [
            f"{self._request.field}: the LoRA adapter beside its weights was not applied; "
            "unless they already include it, merge it (merge_and_unload) and save that"
        ]

    def _has_file_ending(self, end: str) -> bool:
        return any(name.endswith(end) and name != "training_args.bin" for name in self._names)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self._request.disk_errors(), private_ca(self._request):
            yield

    def _get(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        with self._reading():
            paths = self._files.get(self._names[name] for name in names)
        for name in names:
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).symlink_to(paths[self._names[name]].resolve())
        return names

    @cached_property
    def companions(self) -> dict[str, Path]:
        """The tokenizer, the chat templates, the generation settings and the licence."""
        kept = (
            name
            for name in self._names
            if name in _KEPT
            or (name.startswith(_TERMS) and "/" not in name)
            or Path(name).match("additional_chat_templates/*.jinja") & (name.count("/") == 1)
        )
        return {name: self.folder / name for name in self._get(kept)}

    @cached_property
    def checkpoint(self) -> Checkpoint:
        shards = [_WHOLE]
        if _WHOLE not in self._names:
            self._get([INDEX])
            places = read_json(self.folder / INDEX, self._request.field).get("weight_map")
            shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        missing = [s for s in shards if s not in self._names or "/" in s or not s.endswith(".safetensors")]
        if missing or not shards:
            problem = (
                f"names {listed(missing, 3)}, which is not beside it" if missing else "has no weight_map"
            )
            raise self._request.failure(Cause.INVALID_MODEL, f"{INDEX} {problem}; copy the whole model")
        self._get(shards)
        return Checkpoint(self.folder, self._request.field)

    @cached_property
    def pin(self) -> SourcePin:
        """Downloads the weights only if the source has no commit or digest that stands for them."""
        if not self._files.tree.version:
            _ = self.checkpoint
        return self._files.pin()

    @property
    def identity(self) -> list[str]:
        """For cache keys. A commit names a whole repository, whose folders may hold different models."""
        return [self.pin.content, self.pin.uri if self._files.tree.version else ""]
