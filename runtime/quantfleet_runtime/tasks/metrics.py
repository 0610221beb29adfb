"""Scores in percent, each from per-sample rows so that the gate can resample them."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np

from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.tasks.base import Answer, Metric, Rows


def mean_percent(rows: Rows) -> float:
    return 100 * float(rows.mean())


def top_k(k: int) -> Metric:
    """For answers whose `detail` is every class's probability."""

    def rows(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
        hits = [
            np.isfinite(answer.detail).all() and label in np.argsort(-answer.detail, kind="stable")[:k]
            for answer, label in zip(answers, labels, strict=True)
        ]
        return np.array(hits, np.float64).reshape(-1, 1)

    def chance(labels: Sequence[Label]) -> float:
        # A set that holds only a few of the model's classes says nothing about guessing among them.
        counts = Counter(map(str, labels))
        if len(counts) <= k:
            return 0.0
        return 100 * sum(count for _, count in counts.most_common(k)) / len(labels)

    return Metric(rows, mean_percent, chance)


def _predictions(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
    predicted = [np.argmax(a.detail) if np.isfinite(a.detail).all() else -1 for a in answers]
    return np.array([predicted, labels], np.float64).T


def _class_counts(rows: Rows) -> tuple[Rows, Rows, Rows]:
    """By class, after one slot for answers that are not finite: correct, predicted and expected."""
    predicted, expected = rows.astype(np.int64).T + 1
    size = max(3, int(rows.max()) + 2)
    correct, guessed, wanted = (
        np.bincount(values, minlength=size).astype(np.float64)
        for values in (expected[predicted == expected], predicted, expected)
    )
    return correct, guessed, wanted


def binary_f1(rows: Rows) -> float:
    correct, predicted, expected = _class_counts(rows)
    return float(200 * correct[2] / max(predicted[2] + expected[2], 1))


def macro_f1(rows: Rows) -> float:
    correct, predicted, expected = (counts[1:] for counts in _class_counts(rows))
    seen = predicted + expected > 0
    return float(200 * np.mean(correct[seen] / (predicted + expected)[seen]))


def matthews(rows: Rows) -> float:
    correct, predicted, expected = _class_counts(rows)
    total = len(rows)
    spread = np.sqrt((total**2 - predicted @ predicted) * (total**2 - expected @ expected))
    return float(100 * (correct.sum() * total - predicted @ expected) / spread) if spread else 0.0


def of_predictions(score: Callable[[Rows], float]) -> Metric:
    def chance(labels: Sequence[Label]) -> float:
        # Guessing in proportion to the classes.
        expected = np.array(labels, np.float64)
        guessed = np.random.default_rng(0).permutation(expected)
        return max(score(np.stack([guessed, expected], axis=1)), 0.0) if len(set(expected)) > 1 else 0.0

    return Metric(_predictions, score, chance)


def of_classes(count: int, only: Collection[str] | None = None) -> dict[str, Metric]:
    """For a model that names one of `count` classes."""
    offered = {
        "accuracy": top_k(1),
        "top1": top_k(1),
        **({"top5": top_k(5)} if count > 5 else {}),
        "f1": of_predictions(binary_f1 if count == 2 else macro_f1),
        "macroF1": of_predictions(macro_f1),
        "matthews": of_predictions(matthews),
    }
    return {name: metric for name, metric in offered.items() if only is None or name in only}


def pearson(rows: Rows) -> float:
    if not np.isfinite(rows).all():
        return 0.0
    first, second = (rows - rows.mean(axis=0)).T
    spread = np.sqrt((first @ first) * (second @ second))
    return float(100 * (first @ second) / spread) if spread else 0.0


def spearman(rows: Rows) -> float:
    if not np.isfinite(rows).all():
        return 0.0
    return pearson(np.stack([_ranks(column) for column in rows.T], axis=1))


def _ranks(values: Rows) -> Rows:
    """Ties share their mean rank."""
    _, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Rows = (np.cumsum(counts) - (counts - 1) / 2)[positions]
    return ranks


def correlations(value: Callable[[Answer], float]) -> dict[str, Metric]:
    def rows(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
        return np.array([[value(answer) for answer in answers], labels], np.float64).T

    return {"spearman": Metric(rows, spearman), "pearson": Metric(rows, pearson)}
