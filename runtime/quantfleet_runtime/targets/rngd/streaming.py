"""Runs a model over many sequences with one layer in memory at a time."""

import copy
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.targets.rngd import fp8
from quantfleet_runtime.targets.rngd.checkpoint import EMBEDDING, Checkpoint
from quantfleet_runtime.targets.rngd.sequences import Passage
from quantfleet_runtime.targets.rngd.simulation import Loader, Precision
from quantfleet_runtime.tasks.evaluation import packed

log = logging.getLogger(__name__)

_TOKENS_AT_ONCE = 32_768
"""More go through the layers in another pass, which reads the weights again."""
_PROGRESS_SECONDS = 30


class _Skip(torch.nn.Module):  # type: ignore[misc]
    def forward(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        return states


def final_states(
    checkpoint: Checkpoint,
    precision: Precision,
    passages: Sequence[Passage],
    watch: Callable[[str, Any], None] | None = None,
) -> Tensor:
    """What the output head reads at each scored position. `watch` sees each layer before it runs."""
    # Torch counts the node's cores, not the container's.
    torch.set_num_threads(min(torch.get_num_threads(), cpu_limit()))
    loader = Loader(checkpoint, precision)
    body = loader.model.model
    # The model's own forward makes the masks and positions; all of it but one layer is skipped.
    layers, norm = list(body.layers), loader.fill(body.norm, "model.norm")
    body.layers, body.norm = torch.nn.ModuleList(_Skip() for _ in layers), _Skip()
    final = torch.empty(sum(len(p.scored) for p in passages), body.config.hidden_size)
    groups = list(packed(passages, lambda passage: len(passage.tokens), _TOKENS_AT_ONCE))
    done, reported = 0, time.monotonic()
    with torch.no_grad():
        for turn, group in enumerate(groups, 1):
            states = _embedded(checkpoint, group)
            for number, empty in enumerate(layers):
                body.layers[number] = loader.fill(copy.deepcopy(empty), f"model.layers.{number}")
                if watch:
                    watch(f"model.layers.{number}", body.layers[number])
                for state in states:
                    state.copy_(body(inputs_embeds=state[None], use_cache=False).last_hidden_state[0])
                body.layers[number] = _Skip()
                if time.monotonic() - reported > _PROGRESS_SECONDS:
                    log.info("Pass %d of %d, layer %d of %d", turn, len(groups), number + 1, len(layers))
                    reported = time.monotonic()
            for passage, state in zip(group, states, strict=True):
                final[done : done + len(passage.scored)] = norm(state[passage.scored])
                done += len(passage.scored)
    return final


def _embedded(checkpoint: Checkpoint, passages: Sequence[Passage]) -> Sequence[Tensor]:
    tokens = torch.tensor([token for passage in passages for token in passage.tokens])
    states = torch.empty(len(tokens), checkpoint.entries[EMBEDDING].shape[1])
    for place, rows in checkpoint.rows(EMBEDDING):
        here = (tokens >= place.start) & (tokens < place.stop)
        states[here] = rows[tokens[here] - place.start].float()
    return list(states.split([len(passage.tokens) for passage in passages]))


def input_scales(checkpoint: Checkpoint, passages: Sequence[Passage]) -> dict[str, Tensor]:
    """Static scales, from the largest value that reaches each layer once the weights are in FP8."""
    largest = {linear: torch.tensor(1e-12) for linear in checkpoint.linears}

    def watch(prefix: str, layer: Any) -> None:
        for name, module in layer.named_modules(prefix=prefix):
            if name in largest:
                module.register_forward_pre_hook(lambda _, inputs, name=name: note(name, inputs[0]))

    def note(name: str, inputs: Tensor) -> None:
        largest[name] = torch.maximum(largest[name], inputs.abs().amax())

    final_states(checkpoint, "fp8 weights", [Passage(tokens=p.tokens, scored=[]) for p in passages], watch)
    return {f"{name}.{fp8.INPUT_SCALE}": value / fp8.LARGEST for name, value in largest.items()}
