"""A language model's source: its small files at once, and its weights only when they are needed."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from quantfleet_api.failures import Cause
from quantfleet_api.spec.data import Source
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.data.table import listed
from quantfleet_runtime.models import adapter as lora
from quantfleet_runtime.models.left_out import unused_adapters
from quantfleet_runtime.models.listing import Listing, read_json
from quantfleet_runtime.targets.rngd.checkpoint import CONFIG, INDEX, Checkpoint
from quantfleet_runtime.targets.rngd.merged import MergedCheckpoint, merged_config

_WHOLE = "model.safetensors"
_KEPT = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model"),
)
_TERMS = ("LICENSE", "NOTICE", "USE_POLICY")
_OTHER_WEIGHTS = {
    lora.CONFIG: f"the configuration of a LoRA adapter without its {lora.WEIGHTS}; copy that too",
    ".gguf": "GGUF; name the safetensors that it was made from",
    ".bin": "a pickle, which can run code when it is read; save the weights as safetensors",
    ".pth": "a pickle, which can run code when it is read; save the weights as safetensors",
}


class ModelFiles:
    def __init__(self, source: Source, field: str, access: Access) -> None:
        own = Listing(source, field, access)
        self.warnings = list(unused_adapters(field, own.names))
        self._adapter = lora.fetch_adapter(own, allow_pickle=None) if lora.has_adapter(own.names) else None
        self._listings = [own]
        self._names = dict.fromkeys(own.names, own)
        if self._adapter and not self._names.keys() & {_WHOLE, INDEX}:
            base = lora.open_base(own, self._adapter)
            self._listings.append(base)
            self._names |= dict.fromkeys(lora.inherited(base.names, own.names), base)
        self._request = self._listings[-1].request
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
        if self._adapter:
            self.config = merged_config(self.config, self._adapter)

    def _has_file_ending(self, end: str) -> bool:
        return any(name.endswith(end) and name != "training_args.bin" for name in self._listings[-1].names)

    def _get(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        for listing in self._listings:
            for name, path in listing.get(name for name in names if self._names[name] is listing).items():
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.folder / name).symlink_to(path.resolve())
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
    def shards(self) -> list[str]:
        """The names of the weights' files, none of which is fetched yet."""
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
        return shards

    @cached_property
    def checkpoint(self) -> Checkpoint:
        self._get(self.shards)
        if self._adapter:
            return MergedCheckpoint(self.folder, self._request.field, self._adapter)
        return Checkpoint(self.folder, self._request.field)

    @cached_property
    def pins(self) -> dict[str, SourcePin]:
        """By field. Downloads the weights only if their source has no commit or digest to stand for them."""
        if not self._listings[-1].version:
            _ = self.checkpoint
        return {listing.request.field: listing.pin() for listing in self._listings}

    @property
    def identity(self) -> list[str]:
        """For cache keys. A commit names a whole repository, whose folders may hold different models."""
        both = zip(self.pins.values(), self._listings, strict=True)
        return [part for pin, listing in both for part in (pin.content, pin.uri if listing.version else "")]
