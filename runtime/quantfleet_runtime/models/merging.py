"""Putting a LoRA adapter into a PyTorch model, with peft."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.models.adapter import Adapter
from quantfleet_runtime.models.loading import brief

_NAME = "default"
_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
"""peft saves some tensors of a replaced module again under these names, and never reads them."""
_OTHER_BASE = "check that it was trained on this base model, for this task"


def merged(model: Any, adapter: Adapter) -> Any:
    """`model` with the adapter's changes in its own weights."""
    _grow_vocabulary(model, adapter)
    tuned = attached(model, adapter)
    with _through_peft(adapter):
        return tuned.merge_and_unload(safe_merge=True)


def attached(model: Any, adapter: Adapter, *, empty: bool = False) -> Any:
    """peft's wrapper around `model`, whose own weights only stand in for real ones if it is `empty`."""
    with _through_peft(adapter):
        config = peft.LoraConfig.from_pretrained(str(adapter.folder))
        config.inference_mode = True
        tuned = peft.PeftModel(model, config, _NAME, low_cpu_mem_usage=empty)
        loaded = tuned.load_adapter(str(adapter.folder), _NAME, torch_device="cpu", low_cpu_mem_usage=empty)
    # peft goes on after both, and would give the base model, or one with random changes.
    if unplaced := [key for key in loaded.unexpected_keys if not _COPY.search(key)]:
        name = min(unplaced).removeprefix("base_model.model.")
        why = f"has {name}, for which the model has no place; {_OTHER_BASE}"
        raise adapter.refusal(why, Cause.INVALID_MODEL)
    for name in sorted({key.partition(".lora_")[0] for key in loaded.missing_keys}):
        layer = tuned.get_submodule(name)
        if any(f"{name}.{k}" not in loaded.missing_keys for k in layer.state_dict() if "lora_" in k):
            why = f"lacks some of its weights for {name.removeprefix('base_model.model.')}; save it again"
            raise adapter.refusal(why, Cause.INVALID_MODEL)
        layer.delete_adapter(_NAME)  # A layer that it names and has no weights for stays as it was.
    return tuned


def merged_layer(layer: Any, adapter: Adapter) -> Any:
    """One module of a model from `attached`, once it has its own weights."""
    with _through_peft(adapter):
        if isinstance(layer, peft.utils.ModulesToSaveWrapper):
            return layer.modules_to_save[_NAME]
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
            return layer.get_base_layer()
        return layer


@contextmanager
def _through_peft(adapter: Adapter) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (Failure, MemoryError):
        raise
    except Exception as error:  # peft and torch raise every kind.
        what = f"it has no {error}" if isinstance(error, KeyError) else brief(error)
        raise adapter.refusal(f"cannot be merged ({what}); {_OTHER_BASE}", Cause.INVALID_MODEL) from error


def _grow_vocabulary(model: Any, adapter: Adapter) -> None:
    """An adapter that was trained with new tokens holds the whole table of embeddings."""
    if not hasattr(getattr(model, "config", None), "vocab_size"):
        return
    table = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is table)
    if (shape := adapter.replaced.get(f"{name}.weight")) and shape[0] != len(table.weight):
        model.resize_token_embeddings(shape[0], mean_resizing=False)
