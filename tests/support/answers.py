"""Verdicts on answers that a test writes out, with no model."""

import numpy as np

from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.gate.scoring import Scored
from quantfleet_runtime.gate.verdict import doubts, judge
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.base import Encoded
from quantfleet_runtime.tasks.settings import TaskSettings


def classifier(*labels, **settings):
    settings = TaskSettings(task="ImageClassification", labels=labels, outputs=["y"], **settings)
    return create_task(settings, None)


def from_logits(task, rows):
    return [task.decode(Encoded({}), {"y": np.asarray(row, np.float32)}) for row in rows]


def naming(task, classes):
    return from_logits(task, 5 * np.eye(len(task.classes))[list(classes)])


def judged(task, before, after, labels=(), columns=(), **options):
    """The verdict and its warnings. `columns` are each row's slices."""
    gate, labels = Gate.model_validate(options), np.asarray(labels, object).tolist()
    criterion = check_gate(gate, task, labelled=bool(labels), example=next(iter(labels), None))
    verdict = judge(gate, criterion, task, Scored(before), Scored(after), labels, slices=columns)
    return verdict, doubts(gate, criterion, verdict)
