"""A graph whose batch is not its first axis: finding the axis, and serving in the graph's own layout."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx.helper import make_node

from quantfleet_api.failures import Failure
from quantfleet_cli.main import main
from quantfleet_runtime.models.batch_axis import batch_axes
from quantfleet_runtime.tasks.settings import TaskSettings
from tests.serving.running import running, tensor
from tests.support.preparing import ask, run_prepare, write_graph

RANDOM = np.random.default_rng(0)


def draw(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def recurrent(path, batch="batch", last=None, more=()):
    """ONNX's own layout: x is [steps, batch, 4], and the states are [directions, batch, 6]."""
    node = make_node(
        "GRU", ["x", "w", "r", "", "", "h"], ["all", "last"], hidden_size=6, direction="bidirectional"
    )
    outputs = {"all": [5, 2, batch, 6], "last": last or [2, batch, 6]}
    outputs |= {extra.output[0]: [2, batch, 6] for extra in more}
    weights = {"w": draw(2, 18, 4), "r": draw(2, 18, 6)}
    return write_graph(path, [node, *more], {"x": [5, batch, 4], "h": [2, batch, 6]}, outputs, weights)


def run(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(
        zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True)
    )


@pytest.fixture
def rows(tmp_path):
    np.savez(tmp_path / "rows.npz", x=draw(60, 5, 4), h=draw(60, 2, 6))
    return tmp_path / "rows.npz"


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ({"x": ["batch", 5], "h": [1, "batch", 8]}, {"y": [2, "batch"]}, {"h": 1, "y": 1}),
        ({"x": ["steps", "batch_size", 8]}, {}, {"x": 1}),
        ({"x": ["T", "N", 8]}, {}, {"x": 1}),
        ({"x": ["rows", 5], "h": [1, "rows", 8]}, {}, {"h": 1}),
        ({"x": [5, "rows", 8]}, {"y": ["rows", 2]}, {"x": 1}),
        ({"x": ["", 5], "h": [2, "", 8]}, {}, {"h": 1}),
        ({"x": [1, 5], "h": [2, 1, 8]}, {}, {"h": 1}),
        ({"x": [1, "N", 3]}, {"y": ["N", 3]}, {}),
        ({"x": [4, "length"]}, {"y": [4, "length"]}, {}),
        ({"x": [4, 1, 28, 28]}, {}, {}),
        ({"x": ["rows", "width"], "shift": [1, "width"]}, {}, {}),
    ],
    ids=str,
)
def test_the_batch_axis_is_read_from_the_declared_shapes(inputs, outputs, expected):
    assert batch_axes(inputs, outputs) == expected


@pytest.mark.parametrize(
    "last", [None, [2, None, 6], ["batch", None, 6]], ids=["named", "unnamed", "misnamed"]
)
def test_each_row_of_a_batch_gets_what_the_graph_gives_it_alone(tmp_path, rows, last):
    path = recurrent(tmp_path / "m.onnx", last=last)

    prepared = run_prepare(tmp_path, path, rows)

    settings = TaskSettings.load(prepared.task_folder)
    assert (settings.batch_axes, settings.fixed_batch_size) == ({"x": 1, "h": 1, "all": 2, "last": 1}, None)
    samples = [sample.inputs for sample in prepared.calibration()]
    for sample, answer in zip(samples, ask(prepared, *samples), strict=True):
        expected = run(path, {name: row[0][:, None] for name, row in sample.items()})
        np.testing.assert_allclose(answer.detail["last"][0], expected["last"][:, 0], atol=1e-5)


def test_a_graph_that_mixes_rows_on_another_axis_runs_one_at_a_time(tmp_path, rows):
    path = recurrent(tmp_path / "m.onnx", more=[make_node("Softmax", ["last"], ["mixed"], axis=1)])

    prepared = run_prepare(tmp_path, path, rows)

    assert TaskSettings.load(prepared.task_folder).fixed_batch_size == 1
    for answer in ask(prepared, *(sample.inputs for sample in prepared.calibration())):
        np.testing.assert_allclose(answer.detail["mixed"], np.ones((1, 2, 6)))


def test_data_in_the_graphs_layout_gets_the_layout_to_use(tmp_path):
    np.savez(tmp_path / "rows.npz", x=draw(5, 60, 4), h=draw(2, 60, 6))

    with pytest.raises(Failure, match=r"rows on the first axis.*h as \[-1, 2, 6\]"):
        run_prepare(tmp_path, recurrent(tmp_path / "m.onnx"), tmp_path / "rows.npz")


def test_callers_send_and_get_the_graphs_own_layout_while_they_share_batches(tmp_path, rows):
    path = recurrent(tmp_path / "m.onnx")
    spec = {
        "target": "CPU",
        "model": {"uri": str(path)},
        "calibration": {"data": {"uri": str(rows)}, "samples": 8},
        "quantization": {"approach": "None"},
        "gate": {"minSamples": 8},
        "report": {"batchSizes": [1]},
    }
    manifest = {"apiVersion": "quantfleet.dev/v1alpha1", "kind": "QuantizedModel", "metadata": {"name": "m"}}
    (tmp_path / "m.yaml").write_text(json.dumps(manifest | {"spec": spec}))
    assert not main(["build", str(tmp_path / "m.yaml"), "-o", str(tmp_path / "out"), "--no-cache"])
    requests = [{"x": draw(5, count, 4), "h": draw(2, count, 6)} for count in (1, 2, 1, 3, 1, 11)]

    with running(tmp_path / "out", tmp_path / "controls", workers=1, maxBatchSize=8) as server:

        def infer(inputs):
            body = [tensor(name, "FP32", t.shape, t.ravel().tolist()) for name, t in inputs.items()]
            return server.post(json={"inputs": body})

        described = server.get("/v2/models/model").json()
        server.take_runs()
        with ThreadPoolExecutor(len(requests)) as pool, server.engine("hang"):
            replies = pool.map(infer, requests)
            server.wait_for_pending(len(requests))
        batches = server.take_runs()
        refused = infer({"x": draw(1, 5, 4), "h": draw(1, 2, 6)})

    assert [part["shape"] for part in described["inputs"]] == [[5, -1, 4], [2, -1, 6]]
    assert [part["shape"] for part in described["outputs"]] == [[5, 2, -1, 6], [2, -1, 6]]
    assert len(batches) <= len(requests)
    for inputs, reply in zip(requests, replies, strict=True):
        got = {part["name"]: np.reshape(part["data"], part["shape"]) for part in reply.json()["outputs"]}
        for name, expected in run(path, inputs).items():
            np.testing.assert_allclose(got[name], expected, atol=1e-5)
    assert "must have shape [5, -1, 4]" in refused.text
