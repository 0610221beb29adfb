"""nDCG, recall and MRR at 10, by query, as trec_eval computes them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.samples import Label, Relevance
from quantfleet_runtime.tasks.base import Answer, Metric, Rows
from quantfleet_runtime.tasks.metrics import mean_percent

DEPTH = 10

_DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)
_GUESSES = 2000

Search = Callable[[Sequence[Answer], Sequence[Relevance]], Iterable[Sequence[str]]]
"""By query: the IDs of the best passages, the best first."""


def best(ids: Sequence[str], scores: NDArray[Any]) -> list[str]:
    """A tie goes to the larger ID, as in trec_eval. The passages' order must not decide, or a model that
    scores all alike would find the relevant ones wherever the data lists them first."""
    scores = np.nan_to_num(scores, nan=-np.inf)
    last = np.partition(scores, -DEPTH)[-DEPTH] if len(scores) > DEPTH else scores.min()
    found = sorted(
        ((scores[place], ids[place]) for place in np.flatnonzero(scores >= last).tolist()), reverse=True
    )
    return [name for _, name in found[:DEPTH]]


def _ndcg(found: Rows, relevant: Rows) -> float:
    ideal = np.sort(relevant)[::-1][:DEPTH]
    return float(found @ _DISCOUNTS[: len(found)] / (ideal @ _DISCOUNTS[: len(ideal)]))


def _recall(found: Rows, relevant: Rows) -> float:
    return np.count_nonzero(found) / len(relevant)


def _reciprocal_rank(found: Rows, relevant: Rows) -> float:
    return 1 / (int(np.flatnonzero(found)[0]) + 1) if found.any() else 0.0


_MEASURES = {"ndcg": _ndcg, "recall": _recall, "mrr": _reciprocal_rank}
NAMES = tuple(_MEASURES)


def ranking_metrics(search: Search, *, one_index: bool) -> dict[str, Metric]:
    """With `one_index`, each query is searched among the passages of all rows."""

    def metric(measure: Callable[[Rows, Rows], float]) -> Metric:
        def measured(rankings: Iterable[Sequence[str]], labels: Sequence[Relevance]) -> Rows:
            grades = (
                ([label.get(name, 0) for name in ranking], [grade for grade in label.values() if grade > 0])
                for ranking, label in zip(rankings, labels, strict=True)
            )
            return np.array([[measure(np.array(found), np.array(relevant))] for found, relevant in grades])

        def rows(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
            judged = cast(Sequence[Relevance], labels)
            return measured(search(answers, judged), judged)

        def chance(labels: Sequence[Label]) -> float:
            judged = list(cast(Sequence[Relevance], labels)) * max(1, _GUESSES // len(labels))
            return mean_percent(measured(_guesses(judged, one_index), judged))

        return Metric(rows, mean_percent, chance, needs="queries with their passages", searches=True)

    return {name: metric(measure) for name, measure in _MEASURES.items()}


def _guesses(labels: Sequence[Relevance], one_index: bool) -> Iterator[list[str]]:
    random, index = np.random.default_rng(0), sorted({name for label in labels for name in label})
    for label in labels:
        ids = index if one_index else list(label)
        yield [ids[place] for place in random.choice(len(ids), min(DEPTH, len(ids)), replace=False)]
