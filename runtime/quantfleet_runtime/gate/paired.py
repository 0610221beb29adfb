"""Two models' answers to the same rows, and their statistics, from which any subset can be scored."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.interval import Interval, paired_interval
from quantfleet_runtime.gate.part import Scores
from quantfleet_runtime.tasks.base import Answer, Metric, Rows, Task
from quantfleet_runtime.tasks.metrics import mean_percent


@dataclass(frozen=True)
class Paired:
    name: str
    before: Rows
    after: Rows
    score: Callable[[Rows], float]
    labelled: bool
    by_class: Callable[[Rows], Rows] | None = None

    def __len__(self) -> int:
        return len(self.after)

    def of_rows(self, rows: Sequence[int]) -> "Paired":
        return replace(self, before=self.before[list(rows)], after=self.after[list(rows)])

    def is_finite(self) -> bool:
        return math.isfinite(self.score(self.before) + self.score(self.after))

    def interval(self, percent: float) -> Interval:
        return paired_interval(self.before, self.after, self.score, percent)

    def scores(self) -> Scores:
        """Zero where a score is undefined, because JSON has no NaN."""
        before, after = (float(self.score(rows)) for rows in (self.before, self.after))
        return Scores(
            float_score=before if math.isfinite(before) else 0.0,
            quantized=after if math.isfinite(after) else 0.0,
        )


@dataclass(frozen=True)
class Answered:
    """Both models' answers to the same rows."""

    task: Task
    reference: Sequence[Answer]
    answers: Sequence[Answer]
    labels: Sequence[Label] = ()
    slices: Sequence[Mapping[str, str]] = ()

    def of_rows(self, rows: Sequence[int]) -> "Answered":
        columns: list[Sequence[Any]] = [self.reference, self.answers, self.labels, self.slices]
        return Answered(self.task, *([column[row] for row in rows] if column else () for column in columns))

    def pairs(self) -> Iterator[tuple[Answer, Answer]]:
        return zip(self.reference, self.answers, strict=True)

    def by_labels(self, name: str, metric: Metric) -> Paired:
        before, after = metric.rows(self.reference, self.labels), metric.rows(self.answers, self.labels)
        return Paired(name, before, after, metric.score, True, metric.by_class)

    def agreement(self) -> Paired:
        task = self.task
        if metric := task.agreement_metric:
            rows = replace(self, labels=[task.as_label(answer) for answer in self.reference])
            return replace(rows.by_labels(task.agreement_name, metric), labelled=False)
        agreed = np.array([task.agreement(*pair) for pair in self.pairs()], np.float64)
        return Paired(task.agreement_name, np.ones_like(agreed), agreed, mean_percent, False)

    def scored_by(self, criterion: Criterion) -> Paired:
        if criterion.metric is None or not self.labels:
            return self.agreement()
        return self.by_labels(criterion.name, criterion.metric)
