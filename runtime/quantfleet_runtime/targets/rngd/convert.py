"""Writes a checkpoint's weights in FP8. Memory holds one shard of the output, and a few rows of the input."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.targets.rngd import fp8
from quantfleet_runtime.targets.rngd.checkpoint import EMBEDDING, HEAD, Checkpoint, shard_name, write_shard
from quantfleet_runtime.targets.rngd.families import Format
from quantfleet_runtime.targets.rngd.fp8 import BLOCK
from quantfleet_runtime.tasks.evaluation import packed

log = logging.getLogger(__name__)

_LARGEST_SHARD_BYTES = 5 * 10**9
"""transformers 4's limit. Version 5 saves up to 50 GB in one shard, which is more than a Job's memory."""
_SCHEMES: dict[Format, QuantizationArgs] = {
    "block": QuantizationArgs(num_bits=8, type="float", strategy="block", block_structure=[BLOCK, BLOCK]),
    "channel": QuantizationArgs(num_bits=8, type="float", strategy="channel"),
    "static": QuantizationArgs(num_bits=8, type="float", strategy="tensor"),
}


def convert(source: Checkpoint, kind: Format, output: Path, *, already_quantized: bool = False) -> None:
    """Static activation scales come later, in a last shard of their own, so that these never change."""
    source.check(kind if already_quantized else None)
    if kind == "block":
        _require_whole_blocks(source)
    output.mkdir(parents=True, exist_ok=True)
    weights = {f"{linear}.weight" for linear in source.linears if kind != "bfloat16"}
    parts = list(_parts(source, weights))
    count = len(parts) + (kind == "static" and not already_quantized)
    for number, (shard, names) in enumerate(parts, 1):
        log.info("%s shard %d of %d", "Checking" if already_quantized else "Quantizing", number, len(parts))
        tensors: dict[str, Tensor] = {}
        for name in names:
            if name in weights and not already_quantized:
                scale = name.removesuffix("weight") + fp8.WEIGHT_SCALE[kind]
                tensors[name], tensors[scale] = _quantized(source, name, kind)
            else:
                other = torch.bfloat16 if name.endswith(".weight") else fp8.SCALE_TYPE[kind]
                given = source.head if name == HEAD else name
                tensors[name] = _as_type(source, given, fp8.E4M3 if name in weights else other)
        stored = {name: entry.dtype for name, entry in source.entries.items() if entry.shard == shard}
        if stored == {name: tensor.dtype for name, tensor in tensors.items()}:
            (output / shard_name(number, count)).symlink_to(shard.resolve())
        else:
            write_shard(tensors, output / shard_name(number, count))


def _parts(source: Checkpoint, weights: set[str]) -> Iterator[tuple[Path, list[str]]]:
    """The tensors of each shard to write, and the shard that they come from."""
    # Furiosa's kernels read a head of its own, even where the model's is its embeddings.
    entries = {
        name: entry for name, entry in source.entries.items() if name == HEAD or not source.is_redundant(name)
    }
    entries.setdefault(HEAD, source.entries[EMBEDDING])

    def written_bytes(name: str) -> int:
        return math.prod(entries[name].shape) * (1 if name in weights else 2)

    for shard in source.shards:
        held = (name for name, entry in entries.items() if entry.shard == shard)
        yield from ((shard, names) for names in packed(held, written_bytes, _LARGEST_SHARD_BYTES))


def weight_scale(kind: Format, weight: Tensor) -> Tensor:
    """In the type that the kernels read, so that the weight is divided by what will multiply it."""
    sizes = weight.abs()
    if kind == "block":
        largest = sizes.view(-1, BLOCK, weight.shape[1] // BLOCK, BLOCK).amax((1, 3))
    else:
        largest = sizes.amax(1, keepdim=True) if kind == "channel" else sizes.amax()
    scale, _ = calculate_qparams(-largest.float(), largest.float(), _SCHEMES[kind])
    return scale.reshape(largest.shape).to(fp8.SCALE_TYPE[kind]).clamp(min=torch.finfo(torch.float32).tiny)


def quantize_weight(kind: Format, weight: Tensor, scale: Tensor) -> Tensor:
    return quantize(weight.float(), scale.float(), None, _SCHEMES[kind], dtype=fp8.E4M3)


def _quantized(source: Checkpoint, name: str, kind: Format) -> tuple[Tensor, Tensor]:
    weight, scales = torch.empty(source.entries[name].shape, dtype=fp8.E4M3), []
    if kind == "static":
        scales.append(weight_scale(kind, torch.stack([rows.abs().amax() for _, rows in source.rows(name)])))
    for place, rows in source.rows(name):
        _require_finite(source, name, rows)
        if kind != "static":
            scales.append(weight_scale(kind, rows))
        weight[place] = quantize_weight(kind, rows, scales[-1])
    return weight, scales[0] if kind == "static" else torch.cat(scales)


def _as_type(source: Checkpoint, name: str, dtype: torch.dtype) -> Tensor:
    shape = source.entries[name].shape
    tensor = torch.empty(shape, dtype=dtype)
    for place, rows in source.rows(name) if len(shape) == 2 else [(..., source.read(name))]:
        _require_finite(source, name, rows)
        tensor[place] = rows
    return tensor


def _require_finite(source: Checkpoint, name: str, values: Tensor) -> None:
    # The gate would miss one in the embedding of a token that its text lacks.
    if not values.float().isfinite().all():
        raise source.invalid(
            f"{name} holds NaN or infinity, so the checkpoint is damaged; use an earlier one"
        )


def _require_whole_blocks(source: Checkpoint) -> None:
    for linear in source.linears:
        if any(size % BLOCK for size in source.shapes[f"{linear}.weight"]):
            message = f"model: {linear} does not divide into blocks of {BLOCK} by {BLOCK}, as its family must"
            raise Failure(Cause.UNSUPPORTED_MODEL, message)
