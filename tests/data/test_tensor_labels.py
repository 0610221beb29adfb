"""A label array beside the inputs of a model of bare tensors."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.stages.rows import read_rows
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.base import Answer
from quantfleet_runtime.tasks.settings import TaskSettings
from tests.support.preparing import float_scores, run_prepare, write_graph
from tests.support.small_builds import context

X = np.random.default_rng(0).normal(size=(30, 6)).astype(np.float32)


@pytest.fixture
def task(tmp_path):
    tensors = [TensorSpec(name="x", dtype="float32", shape=[-1, 6])]
    return create_task(TaskSettings(task="Tensors", tensors=tensors, labels=list("012345")), tmp_path)


@pytest.fixture
def read(tmp_path, task):
    def rows(labels, **gate):
        np.savez(tmp_path / "rows.npz", x=X, label=labels)
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        built = context(folder, calibration={"data": {"uri": str(tmp_path / "rows.npz")}}, gate=gate)
        built = replace(built, access=replace(built.access, local_root=tmp_path))
        return read_rows(built, task, "calibration.data", built.spec.calibration.data, 100)

    return rows


def test_accuracy_goes_by_the_largest_value(read, task):
    labels = X.argmax(axis=1)
    labels[:6] = X[:6].argmin(axis=1)
    data = read(labels)
    answers = [Answer({}, {"y": sample.inputs["x"]}) for sample in data.samples]

    scores = {n: m.score(m.rows(answers, [s.label for s in data.samples])) for n, m in task.metrics.items()}

    assert (scores["accuracy"], scores["top5"], data.warnings) == (80, 80, [])


@pytest.mark.parametrize("labels", [X[:, 0], np.arange(30), X], ids=["numbers", "too many", "vectors"])
def test_labels_that_are_no_classes_leave_a_warning_unless_a_score_was_asked_for(read, labels):
    data = read(labels)

    assert not any(row.labelled for row in data.rows)
    assert "its labels were left out, because they do not suit the model" in data.warnings[0]
    with pytest.raises(Failure) as caught:
        read(labels, maxDropPoints=1)
    assert caught.value.cause in (Cause.LABELS_MISMATCHED, Cause.INVALID_DATA)


def test_a_few_classes_beside_a_wide_output_are_scored_only_when_asked_for(read):
    labels = np.arange(30) % 2

    assert "set gate.metric: accuracy" in read(labels).warnings[0]
    assert not any(row.labelled for row in read(labels).rows)
    assert all(row.labelled for row in read(labels, metric="accuracy").rows)


@pytest.mark.parametrize("outputs", [["y"], ["y", "z"]])
def test_a_graph_is_scored_by_a_label_array_if_it_has_one_output_of_scores(tmp_path, outputs):
    nodes = [make_node("Neg", ["x"], [name]) for name in outputs]
    model = write_graph(tmp_path / "m.onnx", nodes, {"x": ["n", 6]}, {name: ["n", 6] for name in outputs})
    np.savez(tmp_path / "rows.npz", x=X, label=X.argmin(axis=1))

    prepared = run_prepare(tmp_path, model, tmp_path / "rows.npz")

    if len(outputs) == 1:
        assert float_scores(prepared)["accuracy"] == 100
    else:
        assert 'the array "label" is not scored' in prepared.provenance().warnings[0]
