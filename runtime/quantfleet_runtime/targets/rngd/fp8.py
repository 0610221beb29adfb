"""The three FP8 formats: which tensors they hold, and the arithmetic of a linear layer in each.

block    a weight scale for each 128 by 128; activations scaled on the fly, by token and group of 128
channel  a weight scale for each output; activations scaled on the fly, by token
static   one weight scale, and one activation scale from calibration
"""

import torch
from torch import Tensor

from quantfleet_runtime.targets.rngd.families import Format

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
BLOCK = 128

INPUT_SCALE = "input_scale"
WEIGHT_SCALE: dict[Format, str] = {
    "block": "weight_scale_inv",
    "channel": "weight_scale",
    "static": "weight_scale",
}
SCALE_TYPE: dict[Format, torch.dtype] = {
    "block": torch.bfloat16,
    "channel": torch.bfloat16,
    "static": torch.float32,
}
RECIPES: dict[Format, str] = {
    "block": "FP8, blocks of 128 by 128, dynamic activations",
    "channel": "FP8, per-channel weights, dynamic activations",
    "static": "FP8, per-tensor weights, static activations",
    "bfloat16": "bfloat16, not quantized",
}

_SCALE_FLOOR: dict[Format, float] = {"block": 1e-6, "channel": 1e-12}
"""What the kernels add to a dynamic scale. Qwen3 32B's, Qwen3 MoE's and EXAONE's add less, which
loses less; Llama's add nothing."""
_SHARED_INPUTS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def input_owner(linear: str) -> str:
    """The layer whose static scale this one runs with: the kernels quantize a shared input once."""
    parent, _, name = linear.rpartition(".")
    return f"{parent}.{_SHARED_INPUTS.get(name, name)}"


def scale_shape(kind: Format, rows: int, columns: int) -> tuple[int, ...]:
    return {"block": (rows // BLOCK, columns // BLOCK), "channel": (rows, 1), "static": ()}[kind]


def dequantize(kind: Format, weight: Tensor, scale: Tensor) -> Tensor:
    values = weight.float()
    if kind == "block":
        blocks = values.view(scale.shape[0], BLOCK, scale.shape[1], BLOCK)
        blocks.mul_(scale.float()[:, None, :, None])
        return values
    return values.mul_(scale.float().reshape(-1, 1))


def rounded(values: Tensor) -> Tensor:
    """To the nearest FP8 value. Torch's own cast turns what is too large into NaN."""
    return values.clamp(-LARGEST, LARGEST).to(E4M3).float()


def rounded_activations(kind: Format, inputs: Tensor, input_scale: Tensor | None = None) -> Tensor:
    if kind == "bfloat16":
        return inputs
    if input_scale is not None:
        return rounded(inputs / input_scale) * input_scale
    groups = inputs.unflatten(-1, (-1, BLOCK)) if kind == "block" else inputs
    scale = groups.abs().amax(-1, keepdim=True) / LARGEST + _SCALE_FLOOR[kind]
    return (rounded(groups / scale) * scale).reshape(inputs.shape)


def simulated_linear(
    kind: Format, inputs: Tensor, weight: Tensor, input_scale: Tensor | None = None
) -> Tensor:
    """`weight` is dequantized. As on the device: bfloat16 in and out, and sums in float32."""
    activations = rounded_activations(kind, inputs.bfloat16().float(), input_scale)
    return torch.nn.functional.linear(activations, weight).bfloat16().float()
