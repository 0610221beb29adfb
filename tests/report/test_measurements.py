from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from quantfleet_api.spec.report import Report
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.report.latency import measure, typical_workload, workloads
from quantfleet_runtime.report.operators import profile_operators
from quantfleet_runtime.targets.warboy.simulation import simulate
from quantfleet_runtime.tasks.base import Encoded
from tests.support.small_builds import graph, node

TEXT = SimpleNamespace(pad_values={"ids": 0}, encode=lambda inputs: Encoded(dict(inputs)))
TYPICAL = typical_workload(TEXT, [Sample({"ids": np.ones((1, n), np.int64)}) for n in (90, 3, 7)])
X = {"x": np.ones((1, 16), np.float32)}


def test_by_default_one_row_of_the_median_length_is_timed():
    assert [load.tensors()["ids"].shape for load in workloads(Report(), TEXT, TYPICAL)] == [(1, 7)]


def test_every_batch_size_is_timed_at_every_length_that_the_model_takes():
    def model(tensors):
        seen.add(tensors["ids"].shape)
        if tensors["ids"].shape[1] > 512:
            raise IndexError("position 512 is out of bounds")

    seen = set()
    options = Report.model_validate({"batchSizes": [8, 1], "inputLengths": [4, 64, 600]})
    timings, warnings = measure({"m": model}, workloads(options, TEXT, TYPICAL))
    assert seen == {(size, length) for size in (1, 8) for length in (4, 64, 600)}
    assert [(t.batch_size, t.input_length) for t in timings] == [(1, 4), (8, 4), (1, 64), (8, 64)]
    assert (
        warnings[0]
        == "report: the model does not run at batch size 1, length 600: position 512 is out of bounds"
    )


def test_the_warm_up_runs_and_the_duration_are_obeyed(monkeypatch):
    def runs(**options):
        calls = []
        monkeypatch.setattr("quantfleet_runtime.report.latency.time.process_time", lambda: len(calls) / 64)
        measure(dict.fromkeys("ab", calls.append), workloads(Report.model_validate(options), TEXT, TYPICAL))
        return len(calls) // 2

    assert runs(warmupRuns=11) - runs(warmupRuns=0) == 11
    assert runs(warmupRuns=0, durationSeconds=4) == 4 * 64 + 1


@pytest.fixture
def model():
    nodes = [node("MatMul", ["x", "w"], ["product"]), node("Sin", ["product"], ["y"])]
    return graph(nodes, {"x": [1, 16]}, {"y": [1, 16]}, {"w": np.eye(16)})


def arithmetic(path, session_config=None):
    uses = profile_operators(path, session_config or {}, X, path.parent)
    return {use.op_type: (use.arithmetic, use.count) for use in uses}


def test_an_operator_between_quantize_nodes_is_float_unless_a_kernel_takes_it(model, tmp_path):
    onnx.save(simulate(model, dict.fromkeys(("x", "product", "y"), (-1, 1))), tmp_path / "m.onnx")
    assert arithmetic(tmp_path / "m.onnx") == {
        "QLinearMatMul": ("integer", 1),
        "Sin": ("float", 1),
        "QuantizeLinear": ("conversion", 2),
        "DequantizeLinear": ("conversion", 2),
    }
    unfused = arithmetic(tmp_path / "m.onnx", {"session.disable_quant_qdq": "1"})
    assert "integer" not in {kind for kind, _ in unfused.values()}


def test_a_dynamic_matrix_product_is_integer_although_it_takes_and_gives_floats(model, tmp_path):
    onnx.save(model, tmp_path / "float.onnx")
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "m.onnx")
    assert arithmetic(tmp_path / "m.onnx") == {"DynamicQuantizeMatMul": ("integer", 1), "Sin": ("float", 1)}
