"""Each output and channel of a tensor model on its own scale, so that large values cannot hide small ones."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from quantfleet_api.schema import Record
from quantfleet_runtime.gate.channels import Channels, Indices, channels_of
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.part import ROUNDING, Part, Result
from quantfleet_runtime.gate.values import judge_values
from quantfleet_runtime.tasks.base import Answer, Task

_DESTROYED_POINTS = 80.0
_NOTABLE_POINTS = 20.0
_NAMED_RUNS = 8
_SEVERITY: tuple[Result, ...] = ("failed", "fell", "held")


class ChannelGroup(Record):
    axis: int
    channels: str
    """Their indices, as in "4-6, 9"."""
    low: float
    high: float
    """The range of their float values."""
    similarity: float
    """In percent: 100 less their median error, where 100 is the error of always answering the mean."""
    result: Result


class OutputScores(Part):
    """`quantized` is the similarity of its worst channels, or for integers the recall of its worst value."""

    channels: list[ChannelGroup] = Field(default_factory=list)


def judge_outputs(rows: Answered, limit: float | None, allowed: float) -> list[OutputScores]:
    """With no `limit`, only destroyed channels fail. `allowed` is the drop that the whole may have."""
    task, found = rows.task, []
    for name in task.tensors(rows.reference[0]):
        pairs = [(task.tensors(a)[name], task.tensors(b)[name]) for a, b in rows.pairs()]
        # Rows whose shapes differ have no channels to pair. The overall score counts them as lost.
        pairs = [(a, b) for a, b in pairs if a.shape == b.shape and a.size]
        if pairs and pairs[0][0].dtype.kind != "f":
            found.append(OutputScores(**dict(judge_values(name, pairs, limit))))
            continue
        groups = [
            group
            for channels in (channels_of([a for a, _ in pairs]) if pairs else ())
            for group in _judge(channels, [b for _, b in pairs], limit, max(_NOTABLE_POINTS, 2 * allowed))
        ]
        if not groups:
            found.append(OutputScores(name=name, samples=len(pairs), result="untested"))
            continue
        worst = min(groups, key=lambda group: (_SEVERITY.index(group.result), group.similarity))
        found.append(
            OutputScores(
                name=name,
                samples=len(pairs),
                float_score=100,
                quantized=worst.similarity,
                result=worst.result,
                reason=None if worst.result == "held" else _reason(name, worst, limit),
                channels=groups,
            )
        )
    return found


def _judge(
    channels: Channels, answers: Sequence[NDArray[Any]], limit: float | None, notable: float
) -> Iterator[ChannelGroup]:
    errors, lost = channels.compare(answers)
    most = _DESTROYED_POINTS if limit is None else limit

    def judged(members: Indices, drop: float, *, may_fail: bool) -> ChannelGroup:
        drop = min(drop, 100.0)
        return ChannelGroup(
            axis=channels.axis,
            channels=_runs(members),
            low=float(channels.low[members].min()),
            high=float(channels.high[members].max()),
            similarity=100 - drop,
            result="failed" if may_fail and drop > most + ROUNDING else "fell" if drop > notable else "held",
        )

    for group in channels.groups:
        strong = channels.strong(group)
        # The median, because a sound model has a few noisy channels too.
        whole = judged(
            group, 100 * float(np.median(errors[strong])), may_fail=not channels.may_be_noise(group)
        )
        yield whole
        if whole.result != "failed" and lost[group].any() and len(group) > 1:
            dead = strong[lost[strong]]
            proven = bool(len(dead)) and not channels.may_be_noise(dead)
            yield judged(dead if proven else group[lost[group]], 100, may_fail=proven)


def _runs(indices: Indices) -> str:
    runs = [[i for _, i in run] for _, run in groupby(enumerate(indices.tolist()), lambda p: p[1] - p[0])]
    named = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_NAMED_RUNS]]
    return ", ".join(named) + (f", ... ({len(indices)} in all)" if len(runs) > _NAMED_RUNS else "")


def _reason(name: str, group: ChannelGroup, limit: float | None) -> str:
    noun = "channel" if group.channels.isdigit() else "channels"
    reason = (
        f'in the output "{name}", the similarity of {noun} {group.channels} of axis {group.axis} (values '
        f"from {group.low:.3g} to {group.high:.3g}) is {group.similarity:.1f} on that scale"
    )
    if group.result == "failed" and limit is not None:
        return f"{reason}, and gate.maxClassDropPoints allows a drop of {limit:g}"
    return reason


class Scales:
    """How far one answer moved, on the scale of each group of channels: for blaming layers."""

    def __init__(self, task: Task, reference: Sequence[Answer]) -> None:
        self._task, self._reference = task, reference
        self._channels = {
            name: channels_of([task.tensors(answer)[name] for answer in reference])
            for name in task.tensors(reference[0])
        }

    def distance(self, row: int, answer: Answer) -> float:
        # The task's own distance stands for the group of the largest scale.
        worst = self._task.distance(self._reference[row], answer)
        for name, axes in self._channels.items():
            actual = self._task.tensors(answer)[name]
            if actual.shape != self._task.tensors(self._reference[row])[name].shape:
                return 1.0
            for channels in axes:
                errors = channels.errors(row, actual)
                worst = max([worst, *(float(errors[channels.strong(g)].mean()) for g in channels.groups[1:])])
        return min(worst, 1.0)
