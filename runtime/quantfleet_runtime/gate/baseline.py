"""Scores the serving revision on the gate's rows, as its own pods would answer them, and compares."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantfleet_api.failures import Failure
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.artifact import MODEL, TASK_FOLDER, read_info
from quantfleet_runtime.engine import OnnxEngine
from quantfleet_runtime.gate.comparison import (
    Baseline,
    Comparison,
    Incomparable,
    decide,
    not_compared,
    within_limit,
)
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.interval import paired_interval
from quantfleet_runtime.gate.scoring import Scored, score_rows
from quantfleet_runtime.samples import Label, SampleFile
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.base import Answer, Metric, Rows, Task
from quantfleet_runtime.tasks.metrics import mean_percent

__all__ = ["Baseline", "Comparison", "compare"]

_FEWEST_SHARED_ROWS = 20


@dataclass(frozen=True)
class _Serving:
    answers: list[Answer]
    """With their classes in the new model's order."""
    lacks: frozenset[int | str]
    """The new model's classes that it does not have, by index and by name."""


@dataclass(frozen=True)
class _Paired:
    before: Rows
    after: Rows
    score: Callable[[Rows], float]
    extent: str


def compare(
    gate: Gate,
    criterion: Criterion,
    task: Task,
    rows: SampleFile,
    reference: Scored,
    candidate: Scored,
    baseline: Baseline,
) -> Comparison:
    try:
        if baseline.folder is None:
            raise Incomparable(baseline.problem)
        serving = _ask(baseline.folder, task, rows)
        if criterion.metric:
            labels = [label for label in rows.labels if label is not None]
            paired = _against_labels(criterion.metric, serving, candidate, labels)
        else:
            _require_same_shapes(serving.answers, candidate.answers)
            # Another float model would side with its own quantization, however wrong both are.
            judge = reference.answers if baseline.same_float_model else serving.answers
            before, after = (_agreement(task, judge, side) for side in (serving.answers, candidate.answers))
            paired = _Paired(before, after, mean_percent, f"{len(after)} rows")
        old, new = paired.score(paired.before), paired.score(paired.after)
        if not math.isfinite(old - new):
            raise Incomparable(f"{criterion.name} is undefined on the rows that both can answer")
        interval = paired_interval(paired.before, paired.after, paired.score, gate.confidence_percent)
        # Without a judge, each changed answer may be a loss. Few enough changes still prove the limit.
        unjudged = not (criterion.metric or baseline.same_float_model)
        if unjudged and not within_limit(gate, old - new, interval):
            raise Incomparable(
                f"it is another model, their {criterion.name} is {new:.2f}, and only labels in gate.data "
                "could tell which is right"
            )
    except Incomparable as why:
        return not_compared(gate, baseline.digest, why)
    comparison = decide(
        gate,
        baseline.digest,
        metric=criterion.name,
        serving=old,
        quantized=new,
        drop=old - new,
        interval=interval,
        samples=len(paired.after),
        extent=paired.extent,
    )
    if not unjudged:
        return comparison
    reason = f"{criterion.name} with the serving revision is {new:.2f} on {paired.extent}"
    return comparison.model_copy(update={"worse": False, "reason": reason})


def _ask(folder: Path, task: Task, rows: SampleFile) -> _Serving:
    try:
        info = read_info(folder)
        if info.summary.task != task.name:
            raise Incomparable(f"its task is {info.summary.task}, not {task.name}")
        served = load_task(folder / TASK_FOLDER)
        places = _places(served.needs.classes, task.needs.classes)
        engine = OnnxEngine(folder / MODEL, info.execution.session_config)
        answers = score_rows(engine, served, rows, info.execution, "serving revision").answers
    except Failure as failure:
        raise Incomparable(f"it cannot answer the gate's rows ({failure})") from failure
    classes = task.needs.classes
    if task.needs.label == "tags":  # These are scored by name already.
        return _Serving(answers, frozenset(classes) - frozenset(served.needs.classes))
    if places != list(range(len(classes))):
        size = max(len(classes), max(places) + 1)
        answers = [_reordered(answer, places, size) for answer in answers]
    return _Serving(answers, frozenset(range(len(classes))) - frozenset(places))


def _places(old: Sequence[str], new: Sequence[str]) -> list[int]:
    """By class of the serving revision: its index in the new model, or one past them all."""
    if bool(old) != bool(new):
        raise Incomparable("one of them answers with a class, and the other with a number")
    if len(old) == len(new) and (_unnamed(old) != _unnamed(new) or old == new):
        return list(range(len(old)))
    index = {key: place for place, key in enumerate(_keys(new))}
    if not index.keys() & set(_keys(old)):
        raise Incomparable(f"they have no class in common (it has {', '.join(old[:3])})")
    return [index.setdefault(key, len(index)) for key in _keys(old)]


def _unnamed(classes: Sequence[str]) -> bool:
    return all(name in (f"LABEL_{index}", str(index)) for index, name in enumerate(classes))


def _keys(classes: Sequence[str]) -> list[tuple[str, int]]:
    """Repeats of a name are told apart by their order. ImageNet has two classes called crane."""
    if _unnamed(classes):
        return [(str(index), 1) for index in range(len(classes))]
    # Case counts only where it tells two classes apart, as with letters.
    spellings = Counter(name.casefold() for name in set(classes))
    seen: Counter[str] = Counter()
    keys = []
    for name in classes:
        key = name.casefold() if spellings[name.casefold()] == 1 else name
        seen[key] += 1
        keys.append((key, seen[key]))
    return keys


def _reordered(answer: Answer, places: list[int], size: int) -> Answer:
    scores = np.zeros(size, answer.detail.dtype)
    scores[places] = answer.detail
    return replace(answer, detail=scores)


def _against_labels(metric: Metric, serving: _Serving, candidate: Scored, labels: Sequence[Label]) -> _Paired:
    """Leaves out the rows of new classes, whose easy gains would hide a loss on the others."""
    shared = [
        row
        for row, label in enumerate(labels)
        if serving.lacks.isdisjoint(label if isinstance(label, list) else [label])
    ]
    if len(shared) < min(_FEWEST_SHARED_ROWS, len(labels)):
        raise Incomparable(f"only {len(shared)} of the gate's rows are of classes that it has")
    before, after = (
        metric.rows([answers[row] for row in shared], [labels[row] for row in shared])
        for answers in (serving.answers, candidate.answers)
    )
    whose = "" if len(shared) == len(labels) else " of the classes that both have"
    return _Paired(before, after, metric.score, f"{len(shared)} rows{whose}")


def _require_same_shapes(serving: Sequence[Answer], candidate: Sequence[Answer]) -> None:
    """Answers are compared value by value where there are no labels."""
    old, new = serving[0].detail, candidate[0].detail
    if isinstance(new, dict) and old.keys() != new.keys():
        raise Incomparable(f"its outputs are {', '.join(old)}, not {', '.join(new)}")
    if isinstance(new, np.ndarray) and old.shape != new.shape:
        raise Incomparable(
            f"its answers have {old.shape[-1]} values and these have {new.shape[-1]}, so only labels in "
            "gate.data could tell which is better"
        )


def _agreement(task: Task, judge: Sequence[Answer], answers: Sequence[Answer]) -> Rows:
    return np.array([task.agreement(a, b) for a, b in zip(judge, answers, strict=True)], np.float64)
