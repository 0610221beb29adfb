"""Scores for rows whose label is a set of classes, or a number for each of several outputs."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.tasks.base import Answer, Metric, Rows
from quantfleet_runtime.tasks.metrics import pearson, spearman

THRESHOLD = 0.5
"""Above it, a label of a multi-label model applies."""


def f1_of_sets(classes: int) -> dict[str, Metric]:
    """Macro F1 leaves out a class that no label and no answer names."""

    def marked(labels: Sequence[Label]) -> NDArray[np.bool_]:
        marks = np.zeros((len(labels), classes), bool)
        for row, label in zip(marks, labels, strict=True):
            row[np.array(label, int)] = True
        return marks

    def metric(by_class: bool) -> Metric:
        def counts(named: NDArray[Any], expected: NDArray[Any]) -> Rows:
            both = np.stack([named & expected, named ^ expected], axis=1).astype(np.float64)
            return both if by_class else np.sum(both, axis=2, keepdims=True)

        def rows(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
            # A serving revision's answers end with the classes that the new model has dropped.
            return counts(
                np.stack([answer.detail[:classes] > THRESHOLD for answer in answers]), marked(labels)
            )

        def chance(labels: Sequence[Label]) -> float:
            expected = marked(labels)
            return _f1(counts(np.random.default_rng(0).permutation(expected), expected))

        return Metric(rows, _f1, chance, needs="sets of labels")

    return {"microF1": metric(by_class=False), "macroF1": metric(by_class=True), "f1": metric(by_class=True)}


def _f1(rows: Rows) -> float:
    hits, errors = rows.sum(axis=0)
    seen = hits + errors > 0
    return float(np.mean(200 * hits[seen] / (2 * hits + errors)[seen])) if seen.any() else 0.0


def mean_correlations(outputs: int) -> dict[str, Metric]:
    def rows(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
        values = np.array([answer.detail[:outputs] for answer in answers], np.float64)
        return np.stack([values, np.array(labels, np.float64)], axis=2)

    def mean_of(correlation: Callable[[Rows], float]) -> Metric:
        return Metric(rows, lambda both: fmean(correlation(both[:, n]) for n in range(outputs)))

    return {"spearman": mean_of(spearman), "pearson": mean_of(pearson)}
