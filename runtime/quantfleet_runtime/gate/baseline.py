"""Scores the serving revision on the gate's rows, as its own pods would answer them, and compares."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantfleet_api.failures import Failure
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.core import openvino_engine
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER, Execution, read_info
from quantfleet_runtime.core.engine import open_engine
from quantfleet_runtime.core.samples import Label, SampleFile
from quantfleet_runtime.gate.comparison import (
    Baseline,
    Comparison,
    Incomparable,
    allowed_drop,
    decide,
    not_compared,
)
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.old_index import judge_old_index
from quantfleet_runtime.gate.paired import Answered, Paired
from quantfleet_runtime.gate.part import ROUNDING
from quantfleet_runtime.gate.parts import judge_labelled_parts, judge_parts
from quantfleet_runtime.gate.scoring import Scored, score_rows
from quantfleet_runtime.tasks import create_task, load_task
from quantfleet_runtime.tasks.base import Answer, Task
from quantfleet_runtime.tasks.boxes import Boxes
from quantfleet_runtime.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_FEWEST_SHARED_ROWS = 20


@dataclass(frozen=True)
class _Serving:
    answers: list[Answer]
    """With their classes in the new model's order."""
    lacks: frozenset[int | str]
    """The new model's classes that it does not have, by index and by name."""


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
        serving = _ask(baseline, task, rows)
    except Incomparable as why:
        return not_compared(gate, baseline.digest, why)
    labels = [label for label in rows.labels if label is not None]
    both = Answered(task, serving.answers, candidate.answers, labels, rows.slices)
    found = _compare(gate, criterion, both, serving, reference, baseline)
    return found.model_copy(update={"index": judge_old_index(gate, criterion, both)})


def _compare(
    gate: Gate, criterion: Criterion, both: Answered, serving: _Serving, reference: Scored, baseline: Baseline
) -> Comparison:
    task, count = both.task, len(both.answers)
    try:
        if task.classes_need_labels or not criterion.metric:
            _require_same_shapes(task, serving.answers, both.answers)
        if criterion.metric:
            shared = both.of_rows(_shared_rows(serving, both.labels))
            found = _decide(gate, baseline, shared.scored_by(criterion), count)
            return _with_parts(gate, criterion, shared, found)
        if not baseline.same_float_model:
            return _bounded(gate, criterion, Answered(task, serving.answers, both.answers), baseline)
        old, new = (Answered(task, reference.answers, s.answers).agreement() for s in (serving, both))
        return _decide(gate, baseline, replace(new, before=old.after), count)
    except Incomparable as why:
        return not_compared(gate, baseline.digest, why)


def _decide(gate: Gate, baseline: Baseline, paired: Paired, rows: int) -> Comparison:
    if not paired.is_finite():
        raise Incomparable(f"{paired.name} is undefined on the rows that both can answer")
    old, new = paired.score(paired.before), paired.score(paired.after)
    return decide(
        gate,
        baseline.digest,
        metric=paired.name,
        serving=old,
        quantized=new,
        drop=old - new,
        interval=paired.interval(gate.confidence_percent),
        samples=len(paired),
        extent=f"{len(paired)} rows" + ("" if len(paired) == rows else " of the classes that both have"),
    )


def _with_parts(gate: Gate, criterion: Criterion, both: Answered, found: Comparison) -> Comparison:
    """A new float model can lose a rare class as well as quantization can."""
    limited = gate.model_copy(update={"max_drop_points": allowed_drop(gate)})
    # Two sound models share neither channels nor neighbors, so only what labels can judge counts.
    parts = judge_labelled_parts(limited, criterion, both)
    if not (reasons := parts.reasons("failed")):
        return found
    reason = f"the model is worse than the one before it: {'; '.join(reasons)}"
    reason += "" if gate.baseline else "; set gate.baseline to refuse such a model"
    passed = gate.baseline is None
    if found.worse and found.passed == passed:
        reason = found.reason  # The overall score says enough.
    update = {"worse": True, "passed": passed, "reason": reason, "lost": parts.failed_names()}
    return found.model_copy(update=update)


def _bounded(gate: Gate, criterion: Criterion, both: Answered, baseline: Baseline) -> Comparison:
    """Two different models with no labels. The new float model would side with its own quantization, so
    nothing can judge them, and each changed answer may be a loss. Few changes still prove the limit."""
    found = _decide(gate, baseline, both.agreement(), len(both.answers))
    if not found.passed or (found.drop_points or 0) > allowed_drop(gate) + ROUNDING:
        raise _undecided(both.task, f"their {found.metric} is {found.quantized:.2f}")
    if changed := judge_parts(gate, criterion, both).failed_names():
        raise _undecided(both.task, f"they differ in {changed[0]}")
    reason = f"{found.metric} with the serving revision is {found.quantized:.2f} on {found.samples} rows"
    return found.model_copy(update={"worse": False, "reason": reason})


def _undecided(task: Task, difference: str) -> Incomparable:
    judge = "only labels in gate.data could" if task.metrics else "these outputs can have no labels to"
    return Incomparable(f"it is another model, {difference}, and {judge} tell which is right")


def _ask(baseline: Baseline, task: Task, rows: SampleFile) -> _Serving:
    if (folder := baseline.folder) is None:
        raise Incomparable(baseline.problem)
    try:
        info = read_info(folder)
        if info.summary.task not in (task.name, *task.replaces):
            raise Incomparable(f"its task is {info.summary.task}, not {task.name}")
        served = load_task(folder / TASK_FOLDER)
        if served.name != task.name and not served.needs.classes:
            settings = TaskSettings.load(folder / TASK_FOLDER).model_copy(update={"task": task.name})
            served = create_task(settings, folder / TASK_FOLDER)
        # A bare output's values have no names to match them by.
        old = task.needs.classes if task.classes_need_labels else served.needs.classes
        places = _places(old, task.needs.classes)
        if task.needs.label != served.needs.label and not task.classes_need_labels:
            raise Incomparable("one of them answers with a class, and the other with a number")
        if task.needs.label == "number" and set(range(len(task.needs.classes))) - set(places):
            raise Incomparable(f"its outputs are {', '.join(old)}")
        if (answers := baseline.answers.get(rows.path)) is None:
            engine = open_engine(folder / MODEL, _runnable(info.execution))
            answers = score_rows(engine, served, rows, info.execution, "serving revision").answers
            baseline.answers[rows.path] = answers
    except Failure as failure:
        raise Incomparable(f"it cannot answer the gate's rows ({failure})") from failure
    classes = task.needs.classes
    if task.needs.label == "tags":  # These are scored by name already.
        return _Serving(answers, frozenset(classes) - frozenset(served.needs.classes))
    if places != list(range(len(classes))):
        size = max(len(classes), max(places) + 1)
        answers = [_reordered(answer, places, size, len(classes)) for answer in answers]
    return _Serving(answers, frozenset(range(len(classes))) - frozenset(places))


def _runnable(execution: Execution) -> Execution:
    """Warboy's image has no OpenVINO, and a model must be able to move there from the CPU."""
    if execution.engine == "OpenVINO" and not openvino_engine.is_installed():
        log.warning("OpenVINO is not installed here, so ONNX Runtime runs the serving revision's graph")
        return execution.model_copy(update={"engine": "ONNXRuntime"})
    return execution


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


def _reordered(answer: Answer, places: list[int], size: int, known: int) -> Answer:
    if isinstance(boxes := answer.detail, Boxes):
        boxes = replace(boxes, classes=np.array(places)[boxes.classes])
        return replace(answer, detail=boxes[boxes.classes < known])
    scores = np.zeros(size, answer.detail.dtype)
    scores[places] = answer.detail
    return replace(answer, detail=scores)


def _shared_rows(serving: _Serving, labels: Sequence[Label]) -> list[int]:
    """Leaves out the rows of new classes, whose easy gains would hide a loss on the others."""
    shared = [
        row
        for row, label in enumerate(labels)
        if not serving.lacks or serving.lacks.isdisjoint(_classes_in(label))
    ]
    if len(shared) < min(_FEWEST_SHARED_ROWS, len(labels)):
        raise Incomparable(f"only {len(shared)} of the gate's rows are of classes that it has")
    return shared


def _classes_in(label: Label) -> list[object]:
    parts = label if isinstance(label, list) else [label]
    return [part.get("index") if isinstance(part, dict) else part for part in parts]


def _require_same_shapes(task: Task, serving: Sequence[Answer], candidate: Sequence[Answer]) -> None:
    """Answers are compared value by value where there are no labels."""
    old, new = serving[0].detail, candidate[0].detail
    if isinstance(new, dict) and old.keys() != new.keys():
        raise Incomparable(f"its outputs are {', '.join(old)}, not {', '.join(new)}")
    if task.classes_need_labels and task.classes:
        (name,) = new
        if old[name].shape != new[name].shape:
            raise Incomparable(f"its output has {old[name].size} values, not {new[name].size}")
    if isinstance(new, np.ndarray) and old.shape != new.shape:
        raise Incomparable(
            f"its answers have {old.shape[-1]} values and these have {new.shape[-1]}, so only labels in "
            "gate.data could tell which is better"
        )
