"""Queries with their passages, for a gate on retrieval: what every layout of them is read into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from quantfleet_runtime.core.samples import PASSAGES, Sample, Value
from quantfleet_runtime.data.scan import Skipped
from quantfleet_runtime.data.word_search import WordSearch

_CANDIDATES = 16
"""More than the ten that are scored, so that a reranker can lose the relevant one."""


@dataclass
class Query:
    text: str
    origin: str
    slices: Mapping[str, str]
    grades: dict[str, float] = field(default_factory=dict)
    """By the ID of each passage that was judged for it."""


@dataclass(frozen=True)
class Queries:
    sampled: list[Query]
    passages: dict[str, str]
    """By ID: those of the sampled queries, and a sample of the source's others."""
    all_passages: bool
    rows: int
    skipped: Skipped
    columns: Sequence[str]


def as_samples(queries: Queries, *, with_candidates: bool) -> list[Sample]:
    """A query that nothing answers has no label, because it would score 0 whatever the model did."""
    search = WordSearch(queries.passages) if with_candidates else None
    samples = []
    for query in queries.sampled:
        grades = dict(sorted(query.grades.items(), key=lambda entry: (-entry[1], entry[0])))
        answered = any(grade > 0 for grade in grades.values())
        if search and min(grades.values()) > 0:
            others = search.nearest(query.text, max(_CANDIDATES - len(grades), _CANDIDATES // 2), but=grades)
            grades |= dict.fromkeys(others, 0.0)
        inputs: dict[str, Value] = {"text": query.text, PASSAGES: [queries.passages[name] for name in grades]}
        samples.append(Sample(inputs, grades if answered else None, query.origin, query.slices))
    return samples


def with_whole_index(samples: Sequence[Sample], passages: Mapping[str, str]) -> list[Sample]:
    """Deals out the passages that none of these rows has. A query is searched among those of all rows."""
    held = {name for sample in samples if isinstance(sample.label, dict) for name in sample.label}
    others, dealt = sorted(passages.keys() - held), []
    for row, sample in enumerate(samples):
        if isinstance(sample.label, dict):
            grades = sample.label | dict.fromkeys(others[row :: len(samples)], 0.0)
            inputs = {**sample.inputs, PASSAGES: [passages[name] for name in grades]}
            sample = replace(sample, inputs=inputs, label=grades)
        dealt.append(sample)
    return dealt
