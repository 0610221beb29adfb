"""Bare tensors whose meaning the graph tells: the classifiers and regressors of scikit-learn and the like."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks import metrics
from quantfleet_runtime.tasks.bare_tensors import TensorsTask
from quantfleet_runtime.tasks.base import Answer, Encoded, Findings, Rows
from quantfleet_runtime.tasks.scores import bounded, probabilities, variation
from quantfleet_runtime.tasks.settings import TaskSettings


class ClassifierTask(TensorsTask):
    classes_need_labels = False

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        self.needs = replace(self.needs, labels_are_names=True)
        self._indices = {name: index for index, name in enumerate(settings.labels)}
        self.metrics = metrics.of_classes(len(self.classes), only=("accuracy", "f1", "macroF1", "matthews"))

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        label, *scores = (outputs[name].reshape(-1) for name in self.settings.outputs)
        shares = np.zeros(len(self.classes))
        # A support vector machine may have a score for each pair of classes.
        if scores and len(own := scores[0].astype(np.float64)) == len(shares):
            are_shares = own.min() >= 0 and np.isclose(own.sum(), 1, atol=0.05)
            shares = own if are_shares else probabilities(own, "Softmax").astype(np.float64)
        # Callers get the label, which need not be the class with the best score.
        if (index := self._indices.get(str(label[0]))) is None:
            return Answer({}, np.full_like(shares, np.nan))
        shares[index] = np.nextafter(shares.max(), np.inf) if shares.any() else 1
        return Answer({}, shares)

    def agreement(self, reference: Answer, answer: Answer) -> float:
        is_finite = np.isfinite(reference.detail).all() and np.isfinite(answer.detail).all()
        is_same = is_finite and reference.detail.argmax() == answer.detail.argmax()
        return 1 - self.distance(reference, answer) if is_same else 0.0

    def distance(self, reference: Answer, answer: Answer) -> float:
        return bounded(variation(reference.detail, answer.detail))

    def tensors(self, answer: Answer) -> Tensors:
        # Callers rank and threshold by the scores, which can be ruined while every label stays.
        return dict.fromkeys(self.settings.outputs[1:], answer.detail[None])

    def findings(self, answer: Answer) -> Findings:
        return frozenset({(int(answer.detail.argmax()), None)})

    def describe(self, answer: Answer) -> str:
        return f"{self.classes[answer.detail.argmax()]} ({answer.detail.max():.2f})"


class RegressorTask(TensorsTask):
    classes_need_labels = False

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        self.needs = replace(self.needs, label="number")
        correlations = metrics.correlations(_prediction)
        # First, because a correlation overlooks predictions that are all too high.
        self.metrics = {"r2": replace(correlations["pearson"], score=_r2), **correlations}

    def describe(self, answer: Answer) -> str:
        return f"{_prediction(answer):.3g}"


def _prediction(answer: Answer) -> float:
    return float(next(iter(answer.detail.values())).item())


def _r2(rows: Rows) -> float:
    predicted, expected = rows.T
    spread = np.square(expected - expected.mean()).sum()
    return float(100 * (1 - np.square(expected - predicted).sum() / spread)) if spread else 0.0
