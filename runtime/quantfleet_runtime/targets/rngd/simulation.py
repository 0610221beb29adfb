"""transformers' own model for a checkpoint, with its linear layers computed as the device computes them."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from torch import Tensor

from quantfleet_runtime.targets.rngd import fp8
from quantfleet_runtime.targets.rngd.checkpoint import Checkpoint
from quantfleet_runtime.targets.rngd.families import LLAMA_BFLOAT16, Format, family_of

Precision = Literal["float", "fp8 weights", "fp8"]
"""A float checkpoint as it is; an FP8 one with float activations; an FP8 one as the device runs it."""

_FP8_CACHE = "sdpa_with_fp8_cache"


def _attend_with_fp8_cache(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **more: Any
) -> Any:
    attend = transformers.AttentionInterface()["sdpa"]
    return attend(module, query, fp8.rounded(key), fp8.rounded(value), *rest, **more)


transformers.AttentionInterface.register(_FP8_CACHE, _attend_with_fp8_cache)
transformers.AttentionMaskInterface.register(_FP8_CACHE, transformers.AttentionMaskInterface()["sdpa"])


class _Fp8Linear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, kind: Format, weight: Tensor, input_scale: Tensor | None) -> None:
        super().__init__()
        self.kind, self.weight, self.input_scale = kind, weight, input_scale

    def forward(self, inputs: Tensor) -> Tensor:
        return fp8.simulated_linear(self.kind, inputs, self.weight, self.input_scale)


class Loader:
    """Fills the parts of an empty model, in float32, which every CPU computes quickly."""

    def __init__(self, checkpoint: Checkpoint, precision: Precision) -> None:
        self.checkpoint, self._precision = checkpoint, precision
        bfloat16 = "quantization_config" not in checkpoint.config
        self._family = None if precision == "float" else family_of(checkpoint.config, bfloat16)
        fp8_cache = precision == "fp8" and self._family and self._family.fp8_kv_cache
        self.model = checkpoint.skeleton(_FP8_CACHE if fp8_cache else "sdpa")

    def fill(self, part: Any, prefix: str) -> Any:
        """`prefix` is the part's name in the checkpoint, such as model.layers.3."""
        read = self.checkpoint.read
        for name, module in list(part.named_modules(prefix=prefix)):
            for kind_of_tensor, _ in list(module.named_parameters(recurse=False)):
                tensor = read(f"{name}.{kind_of_tensor}")
                if self._family is LLAMA_BFLOAT16 and name.endswith("_proj"):
                    part.set_submodule(
                        name.removeprefix(f"{prefix}."), _Fp8Linear("bfloat16", tensor.float(), None)
                    )
                    continue
                if self._family is None or tensor.dtype != fp8.E4M3:
                    setattr(module, kind_of_tensor, _frozen(tensor.float()))
                    continue
                kind = self._family.format
                weight = fp8.dequantize(kind, tensor, read(f"{name}.{fp8.WEIGHT_SCALE[kind]}"))
                if self._precision == "fp8":
                    scale = read(f"{fp8.input_owner(name)}.{fp8.INPUT_SCALE}") if kind == "static" else None
                    part.set_submodule(name.removeprefix(f"{prefix}."), _Fp8Linear(kind, weight, scale))
                else:
                    module.weight = _frozen(weight)
        return part


def _frozen(tensor: Tensor) -> Tensor:
    return torch.nn.Parameter(tensor, requires_grad=False)


def load_simulation(folder: Path) -> Any:
    """The whole model in memory, at four bytes a weight, ready to generate."""
    checkpoint = Checkpoint(folder)
    loader = Loader(checkpoint, "fp8")
    model = loader.model
    loader.fill(model.model, "model")
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    else:
        loader.fill(model.lm_head, "lm_head")
    with suppress(OSError):  # It need not have one.
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model
