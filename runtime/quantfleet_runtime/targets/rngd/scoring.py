"""Compares two models' predictions of each token, without ever holding a whole row of logits."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file
from safetensors.torch import save_file
from torch import Tensor

from quantfleet_runtime.targets.rngd.checkpoint import HEAD, Checkpoint
from quantfleet_runtime.targets.rngd.sequences import Passage
from quantfleet_runtime.targets.rngd.simulation import Precision
from quantfleet_runtime.targets.rngd.streaming import final_states

_STATES = "states"
_TOKENS_AT_ONCE, _WORDS_AT_ONCE = 4096, 4096
_CHOICES = 5


@dataclass(frozen=True)
class Scores:
    """One row for each scored token. Losses and the divergence are in nats."""

    original_loss: NDArray[Any]
    loss: NDArray[Any]
    divergence: NDArray[Any]
    original_choice: NDArray[Any]
    choices: NDArray[Any]
    """The quantized model's likeliest tokens, best first."""
    probabilities: NDArray[Any]

    @classmethod
    def read(cls, path: Path) -> "Scores":
        return cls(**load_file(path))


def record_reference(
    model: Checkpoint, precision: Precision, passages: Sequence[Passage], output: Path
) -> None:
    """The last hidden states and the output head: all that the gate needs of the original, and far smaller
    than its weights or its logits."""
    output.mkdir(parents=True, exist_ok=True)
    save_file({_STATES: final_states(model, precision, passages)}, output / "states.safetensors")
    save_file({HEAD: model.read(model.head)}, output / "head.safetensors")


def score(quantized: Checkpoint, reference: Path, passages: Sequence[Passage], output: Path) -> None:
    original, states = Checkpoint(reference), final_states(quantized, "fp8", passages)
    targets = _targets(passages)
    parts = [
        _compare(original, before, quantized, states[place], targets[place])
        for place, before in original.rows(_STATES, _TOKENS_AT_ONCE)
    ]
    columns = zip(fields(Scores), zip(*parts, strict=True), strict=True)
    save_file({column.name: torch.cat(pieces) for column, pieces in columns}, output)


def token_losses(model: Checkpoint, passages: Sequence[Passage]) -> NDArray[Any]:
    """Of one model in FP8, in nats."""
    states, targets = final_states(model, "fp8", passages), _targets(passages)
    losses = []
    for part, wanted in zip(states.split(_TOKENS_AT_ONCE), targets.split(_TOKENS_AT_ONCE), strict=True):
        totals, chosen = [], torch.empty(len(wanted))
        for place, head in model.rows(model.head, _WORDS_AT_ONCE):
            logits = part @ head.float().T
            here = (wanted >= place.start) & (wanted < place.stop)
            chosen[here] = logits[here, wanted[here] - place.start]
            totals.append(logits.logsumexp(1))
        losses.append(torch.stack(totals, 1).double().logsumexp(1) - chosen)
    result: NDArray[Any] = torch.cat(losses).numpy()
    return result


def _targets(passages: Sequence[Passage]) -> Tensor:
    return torch.tensor([passage.tokens[at + 1] for passage in passages for at in passage.scored])


def _compare(
    original: Checkpoint, before: Tensor, quantized: Checkpoint, after: Tensor, targets: Tensor
) -> tuple[Tensor, ...]:
    """With logits a and b, the divergence is E[a - b] - logsumexp(a) + logsumexp(b). Each term is found for
    a slice of the vocabulary, and the slices are then weighed by their share of the probability."""
    totals_a, totals_b, gaps = [], [], []
    best_a: list[tuple[Tensor, Tensor]] = []
    best_b: list[tuple[Tensor, Tensor]] = []
    target_a, target_b = torch.empty(len(targets)), torch.empty(len(targets))
    heads = zip(
        original.rows(HEAD, _WORDS_AT_ONCE), quantized.rows(quantized.head, _WORDS_AT_ONCE), strict=True
    )
    for (place, head_a), (_, head_b) in heads:
        a, b = before @ head_a.float().T, after @ head_b.float().T
        here = (targets >= place.start) & (targets < place.stop)
        columns = targets[here] - place.start
        target_a[here], target_b[here] = a[here, columns], b[here, columns]
        totals_a.append(a.logsumexp(1))
        totals_b.append(b.logsumexp(1))
        for best, logits, count in ((best_a, a, 1), (best_b, b, min(_CHOICES, b.shape[1]))):
            values, indices = logits.topk(count)
            best.append((values, indices + place.start))
        gaps.append(a.softmax(1).mul_(b.neg_().add_(a)).sum(1))
    slices = torch.stack(totals_a, 1).double()
    total_a, total_b = slices.logsumexp(1), torch.stack(totals_b, 1).double().logsumexp(1)
    divergence = (slices.softmax(1) * torch.stack(gaps, 1)).sum(1) - total_a + total_b
    logits, choices = _likeliest(best_b, _CHOICES)
    return (
        total_a - target_a,
        total_b - target_b,
        divergence.clamp(min=0),
        _likeliest(best_a, 1)[1][:, 0],
        choices,
        (logits - total_b[:, None]).exp(),
    )


def _likeliest(slices: list[tuple[Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    logits, tokens = (torch.cat(column, 1) for column in zip(*slices, strict=True))
    values, places = logits.topk(count)
    return values, tokens.gather(1, places)
