"""Two models' statistics for the same rows, from which any subset of the rows can be scored."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantfleet_runtime.core.samples import Label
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

    @classmethod
    def by_labels(
        cls,
        name: str,
        metric: Metric,
        reference: Sequence[Answer],
        answers: Sequence[Answer],
        labels: Sequence[Label],
    ) -> "Paired":
        before, after = metric.rows(reference, labels), metric.rows(answers, labels)
        return cls(name, before, after, metric.score, True, metric.by_class)

    @classmethod
    def by_agreement(cls, task: Task, reference: Sequence[Answer], answers: Sequence[Answer]) -> "Paired":
        if metric := task.agreement_metric:
            labels = [task.as_label(answer) for answer in reference]
            return replace(
                cls.by_labels(task.agreement_name, metric, reference, answers, labels), labelled=False
            )
        agreed = np.array([task.agreement(a, b) for a, b in zip(reference, answers, strict=True)], np.float64)
        return cls(task.agreement_name, np.ones_like(agreed), agreed, mean_percent, False)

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
