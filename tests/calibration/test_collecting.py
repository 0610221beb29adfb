"""One pass over real sessions: which values are counted, and what is kept."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.calibration import collect
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.base import Encoded
from tests.support import graphs


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return graphs.prepare(tmp_path_factory.mktemp("vision"), graphs.convnet(), graphs.images)


def collected(prepared, samples=None, tensors=None):
    rows = prepared.calibration() if samples is None else samples
    return collect(prepared.model, load_task(prepared.task_folder), rows, tensors)


def test_every_float_tensor_gets_a_range_at_any_length(tmp_path):
    prepared = graphs.prepare(tmp_path, graphs.transformer(), graphs.sentences, external=True)
    statistics = collected(prepared)
    assert set(statistics.tensors) == {node.name for node in onnx.load(prepared.model).graph.node}
    tokens = sum(sample.inputs["ids"].size for sample in prepared.calibration())
    assert statistics.tensors["up"].counts.sum() == tokens * 128
    assert statistics.tensors["norm2"].channels.shape == (2, 32)


def test_a_relu_derived_from_its_input_equals_one_that_was_counted(vision):
    derived, counted = (collected(vision, tensors=t).tensors["relu1"] for t in (None, ["relu1"]))
    for method in ("MinMax", "MovingAverage", "Percentile", "MSE"):
        assert derived.range(method, False) == counted.range(method, False)


@pytest.mark.parametrize("length", ["any", 6])
def test_padding_is_left_out(tmp_path, length):
    builder = graphs.Builder()
    builder.node("Gather", "embedded", builder.constant("table", [[999, 999], [-1, 2], [3, -4]]), "ids")
    shape = (onnx.TensorProto.INT64, ["batch", length])
    onnx.save(builder.model({"ids": shape, "mask": shape}, "embedded"), tmp_path / "model.onnx")
    ids = np.array([[1, 2, 1, 2, 0, 0], [2, 0, 0, 0, 0, 0]])
    task = SimpleNamespace(mask_input="mask", pad_values={"ids": 0, "mask": 0}, encode=Encoded)
    statistics = collect(tmp_path / "model.onnx", task, [Sample({"ids": ids, "mask": np.sign(ids)})])
    assert statistics.ranges("MinMax", False) == {"embedded": (-4, 3)}
    assert statistics.tensors["embedded"].counts.sum() == 10


def test_memory_does_not_grow_with_the_rows(vision):
    def peak(rows):
        random = np.random.default_rng(0)
        tracemalloc.start()
        collected(vision, (Sample(graphs.images(random)) for _ in range(rows)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(300) < 1.2 * peak(30)


def test_a_row_with_nan_is_named(vision):
    task = SimpleNamespace(mask_input=None, encode=Encoded)
    row = Sample({"image": np.full((1, 3, 8, 8), np.nan, np.float32)}, origin="rows.npz row 7")
    with pytest.raises(Failure, match=r"calibration\.data: rows\.npz row 7: .*NaN") as failure:
        collect(vision.model, task, [row])
    assert failure.value.cause == Cause.CALIBRATION_FAILED


def test_no_rows_are_refused(vision):
    with pytest.raises(Failure, match="no rows"):
        collected(vision, [])
