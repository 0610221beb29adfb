"""A mixture's experts as checkpoints and Furiosa's kernels hold them: three projections each.

transformers fuses them into two tensors a layer, which leaves no linear layer to convert or to simulate.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeMLP


class _Experts(torch.nn.ModuleList):  # type: ignore[misc]
    def forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` have a row for each token, with its experts and their shares."""
        total = torch.zeros_like(states)
        for number in chosen.unique().tolist():
            tokens, places = (chosen == number).nonzero(as_tuple=True)
            total.index_add_(0, tokens, self[number](states[tokens]) * weights[tokens, places, None])
        return total


def separate_experts(model: Any) -> None:
    config = model.config
    for layer in model.model.layers:
        layer.mlp.experts = _Experts(
            Qwen3MoeMLP(config, config.moe_intermediate_size) for _ in range(config.num_experts)
        )
