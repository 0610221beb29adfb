"""A Hugging Face folder, read a tensor or a few rows at a time."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.data.table import listed
from quantfleet_runtime.models.listing import read_json
from quantfleet_runtime.targets.rngd import fp8
from quantfleet_runtime.targets.rngd.experts import separate_experts
from quantfleet_runtime.targets.rngd.families import QWEN3_MOE, Format

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_TYPES = {**_FLOATS, "F8_E4M3": fp8.E4M3}
_CHUNK_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Entry:
    shard: Path
    stored_as: str
    shape: tuple[int, ...]
    offset: int
    """Of its first byte in the shard."""

    @property
    def dtype(self) -> torch.dtype | None:
        return _TYPES.get(self.stored_as)


def _entries(shard: Path) -> dict[str, Entry]:
    """safetensors checks the header, but does not tell where a tensor lies."""
    with safe_open(shard, "pt", backend="pread") as checked, shard.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        described = {name: header[name] for name in checked.keys()}  # noqa: SIM118
    return {
        name: Entry(shard, tensor["dtype"], tuple(tensor["shape"]), 8 + length + tensor["data_offsets"][0])
        for name, tensor in described.items()
    }


class Checkpoint:
    """Never maps a shard: Linux refuses to map one that is larger than the machine's memory, and every page
    that was read would count as the process's own."""

    def __init__(self, folder: Path, field: str = "model") -> None:
        self.folder, self.field = folder, field
        self.shards = sorted(folder.glob("*.safetensors"))
        self.entries: dict[str, Entry] = {}
        for shard in self.shards:
            try:
                found = _entries(shard)
            except SafetensorError as error:
                with shard.open("rb") as start:
                    is_pointer = start.read(23) == b"version https://git-lfs"
                fix = "run `git lfs pull`" if is_pointer else "copy it again"
                raise self.invalid(f"{shard.name} is not a whole safetensors file ({error}); {fix}") from None
            if twice := found.keys() & self.entries.keys():
                raise self.invalid(f"{min(twice)} is in two shards; save the model again")
            self.entries |= found

    def invalid(self, message: str) -> Failure:
        return Failure(Cause.INVALID_MODEL, f"{self.field}: {message}")

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(read_json(self.folder / CONFIG, self.field))

    @property
    def head(self) -> str:
        return EMBEDDING if self.config.get("tie_word_embeddings") else HEAD

    @property
    def size_bytes(self) -> int:
        return sum(shard.stat().st_size for shard in self.shards)

    def read(self, name: str) -> Tensor:
        with safe_open(self.entries[name].shard, "pt", backend="pread") as file:
            return file.get_tensor(name)

    def rows(self, name: str, step: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """A matrix in pieces, each with its place. The default pieces are small, and cut no block."""
        entry = self.entries[name]
        count, width = entry.shape
        step = step or row_step(width)
        # safetensors itself would read the whole tensor for each piece.
        with entry.shard.open("rb") as file:
            file.seek(entry.offset)
            for start in range(0, count, step):
                piece = torch.empty(min(step, count - start), width, dtype=_TYPES[entry.stored_as])
                if file.readinto(piece.view(torch.uint8).numpy()) != piece.nbytes:
                    raise self.invalid(f"{entry.shard.name} changed while it was read; build again")
                yield slice(start, start + len(piece)), piece

    def skeleton(self, attention: str = "sdpa") -> Any:
        """transformers' model for this config, with no weights in it."""
        settings = copy.deepcopy(self.config)
        for key in ("quantization_config", "auto_map", "torch_dtype", "dtype"):
            settings.pop(key, None)
        try:
            config = transformers.AutoConfig.for_model(**settings)
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
                if config.model_type == QWEN3_MOE.model_type:
                    separate_experts(model)
            model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config)
        except Exception as error:  # A wrong value surfaces as whatever it breaks first.
            raise self.invalid(
                f"{CONFIG} describes no model that can be built ({error}); correct it"
            ) from error
        return model.eval().requires_grad_(False)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights that the config calls for."""
        weights = self.skeleton().state_dict().items()
        return {name: tuple(weight.shape) for name, weight in weights if name != HEAD or self.head == HEAD}

    @property
    def linears(self) -> list[str]:
        """The layers that run in FP8."""
        return [name.removesuffix(".weight") for name in self.shapes if name.endswith("_proj.weight")]

    def check(self, kind: Format | None) -> None:
        """That the tensors are those of the config: in float, or else in the format `kind`."""
        expected, in_fp8 = dict(self.shapes), set()
        for linear in self.linears if kind in fp8.WEIGHT_SCALE else ():
            assert kind
            in_fp8.add(f"{linear}.weight")
            expected[f"{linear}.{fp8.WEIGHT_SCALE[kind]}"] = fp8.scale_shape(
                kind, *expected[f"{linear}.weight"]
            )
            if kind == "static":
                expected[f"{linear}.{fp8.INPUT_SCALE}"] = ()
        if missing := sorted(expected.keys() - self.entries.keys()):
            raise self.invalid(
                f"its shards lack {listed(missing, 3)}, which {CONFIG} calls for; save it again"
            )
        if unknown := sorted(n for n in self.entries.keys() - expected.keys() if not self.is_redundant(n)):
            raise self.invalid(
                f"RNGD has no place for its tensors {listed(unknown, 3)}; save it without them"
            )
        for name, shape in expected.items():
            entry = self.entries[name]
            if entry.shape != shape and (entry.shape, shape) != ((1,), ()):
                raise self.invalid(
                    f"{name} has the shape {list(entry.shape)}, where {CONFIG} calls for {list(shape)}; "
                    "save the two together"
                )
            if entry.stored_as not in (("F8_E4M3",) if name in in_fp8 else _FLOATS):
                raise Failure(
                    Cause.UNSUPPORTED_MODEL,
                    f"{self.field}: {name} is stored as {entry.stored_as}, which {CONFIG} does not declare; "
                    "name the model in bfloat16, float16 or float32",
                )
        self._check_tie()

    def is_redundant(self, name: str) -> bool:
        return name == HEAD != self.head or name.endswith("rotary_emb.inv_freq")

    def _check_tie(self) -> None:
        if self.head == HEAD or HEAD not in self.entries:
            return
        pieces = zip(self.rows(HEAD), self.rows(EMBEDDING), strict=True)
        alike = self.entries[HEAD].shape == self.entries[EMBEDDING].shape and self.entries[HEAD].dtype
        if not alike or not all(torch.equal(a.float(), b.float()) for (_, a), (_, b) in pieces):
            raise self.invalid(
                f"{HEAD} differs from the embeddings; set tie_word_embeddings to false in {CONFIG}"
            )

    def write_index(self) -> None:
        if len(self.shards) > 1:
            sizes = (
                torch.Size(e.shape).numel() * _TYPES[e.stored_as].itemsize for e in self.entries.values()
            )
            places = {name: entry.shard.name for name, entry in sorted(self.entries.items())}
            index = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
            (self.folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def row_step(width: int) -> int:
    return max(1, _CHUNK_ELEMENTS // (width * fp8.BLOCK)) * fp8.BLOCK


def shard_name(number: int, count: int) -> str:
    return "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def write_shard(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})


def load_tokenizer(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # tokenizers raises a bare Exception.
        raise Failure(
            Cause.INVALID_MODEL,
            f"model: its tokenizer cannot be loaded ({str(error).strip().splitlines()[0][:300]}); "
            "save it beside the weights with save_pretrained",
        ) from error
