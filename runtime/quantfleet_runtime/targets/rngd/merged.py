"""A checkpoint as it would be with a LoRA adapter merged, which is never written out.

peft merges each tensor as it is read, so memory holds the adapter and one tensor of the model.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantfleet_runtime.models.adapter import MERGE_IT, Adapter
from quantfleet_runtime.targets.rngd.checkpoint import EMBEDDING, HEAD, Checkpoint, row_step
from quantfleet_runtime.targets.rngd.families import QWEN3_MOE

_WHOLE_MODEL_OPTIONS = ("trainable_token_indices", "target_parameters", "lora_bias")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA, take a part out of the base weights first."""


def merged_config(config: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """config.json of the tuned model. Refuses an adapter that cannot be merged a tensor at a time."""
    if config.get("quantization_config"):
        raise adapter.refusal("cannot be merged into a quantized model; use the float base model")
    if config.get("model_type") == QWEN3_MOE.model_type:
        raise adapter.refusal(
            f"is for a mixture of experts, so it cannot be merged a tensor at a time; {MERGE_IT}"
        )
    options = [key for key in _WHOLE_MODEL_OPTIONS if adapter.config.get(key)]
    if adapter.config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        options.append("init_lora_weights")
    config = dict(config)
    if config.get("tie_word_embeddings") and _changed(adapter) & {EMBEDDING, HEAD}:
        config["tie_word_embeddings"] = False  # peft changes each of the two without the other.
        options += ["ensure_weight_tying"] if adapter.config.get("ensure_weight_tying") else []
    if options:
        raise adapter.refusal(f"sets {options[0]}, so it cannot be merged a tensor at a time; {MERGE_IT}")
    if shape := adapter.replaced.get(EMBEDDING):
        config["vocab_size"] = shape[0]
    return config


def _changed(adapter: Adapter) -> set[str]:
    return {
        *adapter.replaced,
        *(f"{n.partition('.lora_')[0]}.weight" for n in adapter.shapes if ".lora_" in n),
    }


def _with_stand_ins(skeleton: Any) -> Any:
    """peft moves an adapter to its layer's device, and on the meta device it would lose its values.

    The stand-ins take no memory, and are NaN so that one cannot pass for a weight.
    """
    for module in skeleton.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            stand_in = torch.tensor(torch.nan).expand(weight.shape)
            setattr(module, name, torch.nn.Parameter(stand_in, requires_grad=False))
    return skeleton


class MergedCheckpoint(Checkpoint):
    def __init__(self, folder: Path, field: str, adapter: Adapter) -> None:
        from quantfleet_runtime.models.merging import attached  # peft is slow to import.

        super().__init__(folder, field)
        self._base, self._adapter = Checkpoint(folder, field), adapter
        self.config = merged_config(self._base.config, adapter)
        self._model = attached(_with_stand_ins(self.skeleton()), adapter, empty=True).get_base_model()
        self._changed = _changed(adapter)
        if self.head != self._base.head and EMBEDDING in self.entries:
            self.entries.setdefault(HEAD, self.entries[EMBEDDING])
            self._changed.add(HEAD)
        for name in self._changed & self.entries.keys():
            entry = self.entries[name]
            if entry.dtype and entry.dtype.itemsize > 1:  # Any other type is left for `check` to refuse.
                shape = adapter.replaced.get(name, entry.shape)
                self.entries[name] = replace(entry, stored_as="F32", shape=shape)

    def read(self, name: str) -> Tensor:
        if name not in self._changed:
            return super().read(name)
        from quantfleet_runtime.models.merging import merged_layer

        layer = copy.deepcopy(self._model.get_submodule(name.removesuffix(".weight")))
        if name not in self._adapter.replaced:
            inner = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
            stored = self._base.read(self._base.head if name == HEAD else name)
            inner.weight = torch.nn.Parameter(stored.float(), requires_grad=False)
        return merged_layer(layer.float(), self._adapter).weight.detach()

    def rows(self, name: str, step: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        if name not in self._changed:
            yield from super().rows(name, step)
            return
        tensor = self.read(name)
        step = step or row_step(tensor.shape[1])
        for start in range(0, len(tensor), step):
            yield slice(start, min(start + step, len(tensor))), tensor[start : start + step]
