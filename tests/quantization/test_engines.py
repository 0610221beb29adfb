"""The second engine: when the search takes it, what it refuses, and that it answers alike on every CPU."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import quantfleet
from quantfleet_api import GROUP, KIND, VERSION
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.server import Server
from quantfleet_runtime.core import openvino_engine
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.core.engine import OnnxEngine, open_engine
from quantfleet_runtime.core.openvino_engine import OpenVinoEngine
from quantfleet_runtime.core.saturation import EXACT_PRODUCTS
from quantfleet_runtime.quantization import for_openvino, trials
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.report.operators import profile_openvino
from quantfleet_runtime.serving.model import open_model
from quantfleet_runtime.tasks import self_check
from tests.support import graphs, small_builds

pytestmark = pytest.mark.skipif(not openvino_engine.is_installed(), reason="OpenVINO is not for this machine")

PINNED = {"engine": "OpenVINO", "searchSeconds": 0}


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return graphs.prepare(tmp_path_factory.mktemp("vision"), graphs.convnet(), graphs.images)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Of one length."""
    model = graphs.transformer()
    del model.graph.value_info[:]
    for value, axis in zip([*model.graph.input, *model.graph.output], (1, 2, 1), strict=True):
        value.type.tensor_type.shape.dim[axis].dim_value = 8

    def sentences(random):
        return {"ids": random.integers(50, size=(1, 8)), "mask": np.ones((1, 1, 8), np.int64)}

    return graphs.prepare(tmp_path_factory.mktemp("text"), model, sentences)


@pytest.fixture
def speed(monkeypatch):
    """Sets each engine's relative latency, and makes every model slow enough to be worth a second one."""
    by_engine = {OnnxEngine: 0.5, OpenVinoEngine: 0.25}
    monkeypatch.setattr(Tuning, "relative_latency", lambda self, engine: by_engine[type(engine)])
    monkeypatch.setattr(for_openvino, "_FEWEST_SECONDS", 0)
    return by_engine


def tried_openvino(built):
    return any("OpenVINO" in candidate.name for candidate in built.result.search.candidates)


@pytest.mark.parametrize(("latency", "engine"), [(0.25, "OpenVINO"), (0.8, "ONNXRuntime")])
def test_the_faster_engine_wins(vision, speed, latency, engine):
    speed[OpenVinoEngine] = latency
    built = graphs.build(vision)
    assert tried_openvino(built)
    assert built.result.execution.engine == engine
    assert built.error() < 0.05


@pytest.mark.parametrize("latency", [0.25, 0.8])
def test_a_reports_recipe_gives_the_same_model_whichever_engine_is_faster_now(vision, speed, latency):
    speed[OpenVinoEngine] = latency
    first = graphs.build(vision, approach="Static")
    speed[OpenVinoEngine] = 1.05 - latency
    again = graphs.build(vision, first.result.recipe["calibration"], **first.result.recipe["quantization"])
    assert again.result.execution == first.result.execution
    assert again.path.read_bytes() == first.path.read_bytes()


@pytest.mark.parametrize(
    "options", [{"engine": "ONNXRuntime"}, {"reduceRange": False}, {"approach": "Dynamic"}]
)
def test_a_manifest_can_rule_openvino_out(vision, speed, options):
    assert not tried_openvino(graphs.build(vision, **options))


def test_without_openvino_the_search_goes_on_and_a_pin_says_what_is_missing(vision, speed, monkeypatch):
    monkeypatch.setattr(openvino_engine, "is_installed", lambda: False)
    assert not tried_openvino(graphs.build(vision))
    with pytest.raises(Failure, match="engine: ONNXRuntime") as refused:
        graphs.build(vision, **PINNED)
    assert refused.value.cause is Cause.TOOL_MISSING


def test_an_input_whose_name_openvino_would_lose_is_refused(tmp_path):
    model = graphs.convnet()
    model.graph.node[0].input[0] = "dropped"
    model.graph.node.insert(0, onnx.helper.make_node("Dropout", ["image"], ["dropped"]))
    prepared = graphs.prepare(tmp_path, model, graphs.images)
    assert OpenVinoEngine(prepared.model).inputs[0].name != "image", "OpenVINO is mended: drop the refusal"
    with pytest.raises(Failure, match='input "image", which a Dropout reads'):
        graphs.build(prepared, **PINNED)


def test_a_graph_that_openvino_cannot_load_leaves_the_other_engine(vision, speed, monkeypatch):
    quantize = trials.quantize

    def spoiled(graph, recipe, statistics, path, learned):
        warnings = quantize(graph, recipe, statistics, path, learned)
        if recipe.on_openvino:
            model = onnx.load(path)
            model.graph.node[-1].op_type = "Unheard"
            onnx.save(model, path)
        return warnings

    monkeypatch.setattr(trials, "quantize", spoiled)
    assert graphs.build(vision).result.execution.engine == "ONNXRuntime"


def test_64_bit_inputs_are_not_narrowed_unasked(text, speed):
    assert not tried_openvino(graphs.build(text))


def test_a_model_of_any_length_stays_on_onnx_runtime(tmp_path, speed):
    model = graphs.convnet()
    del model.graph.value_info[:]
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    assert not tried_openvino(graphs.build(graphs.prepare(tmp_path, model, graphs.images)))
    any_length = graphs.prepare(tmp_path, graphs.transformer(), graphs.sentences)
    assert not tried_openvino(graphs.build(any_length))
    with pytest.raises(Failure, match='"ids" may have any size; use engine: ONNXRuntime'):
        graphs.build(any_length, **PINNED)


@pytest.mark.parametrize("engine", ["ONNXRuntime", "OpenVINO"])
def test_pinning_an_engine_still_allows_the_float_model(vision, speed, engine):
    speed.update({OnnxEngine: 1.5, OpenVinoEngine: 1.5})
    for options in ({}, {"approach": "None"}):
        built = graphs.build(vision, engine=engine, **options)
        assert built.result.recipe == {"quantization": {"approach": "None", "engine": engine}}
        assert built.result.execution.engine == engine
        assert built.error() < 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"approach": "Dynamic"},
        {"reduceRange": False},
        {"activationType": "Int8"},
        {"weightType": "Int4"},
        {"format": "QOperator"},
        {"overrides": [{"tensor": "relu1", "type": "Int16"}]},
    ],
    ids=str,
)
def test_options_that_would_answer_differently_on_another_cpu_are_refused(vision, options):
    with pytest.raises(
        Failure, match=f"quantization.{next(iter(options))}: .*engine: ONNXRuntime"
    ) as refused:
        graphs.build(vision, **PINNED, **options)
    assert refused.value.cause is Cause.UNSUPPORTED_OPTIONS


def test_a_product_of_two_rounded_activations_is_refused(tmp_path):
    b = graphs.Builder()
    query, key = (b.conv(name, "image", 3, 8) for name in ("query", "key"))
    scores = b.node("MatMul", "scores", query, b.node("Transpose", "keys", key, perm=[0, 1, 3, 2]))
    prepared = graphs.prepare(tmp_path, b.model({"image": (1, ["batch", 3, 8, 8])}, scores), graphs.images)
    with pytest.raises(Failure, match='both inputs of "scores"'):
        graphs.build(prepared, **PINNED, includeNodes=["query", "key"])
    assert graphs.build(prepared, **PINNED, includeNodes=["query"]).error() < 0.05


def test_a_model_that_came_quantized_is_refused(tmp_path, vision):
    model = graphs.build(vision, approach="Static", searchSeconds=0).model
    with pytest.raises(Failure, match=r"quantized already.*engine: ONNXRuntime"):
        graphs.build(graphs.prepare(tmp_path, model, graphs.images), engine="OpenVINO", approach="None")


def test_a_residual_sum_runs_inside_its_convolution(tmp_path):
    b = graphs.Builder()
    x = b.node("Relu", "relu1", b.conv("conv1", "image", 3, 16))
    branch = b.conv("conv3", b.node("Relu", "relu2", b.conv("conv2", x, 16, 16)), 16, 16)
    last = b.conv("conv4", b.node("Relu", "relu3", b.node("Add", "residual", x, branch)), 16, 16)
    prepared = graphs.prepare(tmp_path, b.model({"image": (1, ["batch", 3, 8, 8])}, last), graphs.images)
    built = graphs.build(prepared, **PINNED, approach="Static")
    assert "conv3" in built.nodes["residual"].input
    assert built.error() < 0.05
    uses = profile_openvino(built.path, next(iter(prepared.gate())).inputs)
    assert [(use.count, use.arithmetic) for use in uses if use.op_type == "Convolution"] == [(4, "integer")]
    assert "Add" not in [use.op_type for use in uses]


def test_a_relu_before_a_sum_still_cuts_off(tmp_path):
    b = graphs.Builder()
    left, right = (b.node("Relu", f"{name}.relu", b.conv(name, "image", 3, 8)) for name in ("left", "right"))
    last = b.conv("last", b.node("Add", "sum", left, right), 8, 8)
    prepared = graphs.prepare(tmp_path, b.model({"image": (1, ["batch", 3, 8, 8])}, last), graphs.images)
    assert graphs.build(prepared, **PINNED, approach="Static").error() < 0.05


def test_both_engines_show_one_signature_and_take_calls_from_many_threads(text):
    built = graphs.build(text, **PINNED, approach="Static")
    engine, other = open_engine(built.path, built.result.execution, 1, workers=2), OnnxEngine(text.model)
    assert (engine.inputs, engine.outputs) == (other.inputs, other.outputs)
    rows = [sample.inputs for sample in text.gate()][:40]
    with ThreadPoolExecutor(4) as pool:
        for row, outputs in zip(rows, pool.map(engine.run, rows), strict=True):
            np.testing.assert_array_equal(outputs["residual2"], engine.run(row)["residual2"])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_batch_that_the_graph_cannot_take_raises_and_harms_no_later_call(tmp_path, threads):
    b = graphs.Builder()
    total = b.node("Add", "sum", "x", b.constant("rows", np.ones((2, 4))))
    onnx.save(b.model({"x": (1, ["batch", 4])}, total), tmp_path / "model.onnx")
    engine = OpenVinoEngine(tmp_path / "model.onnx", threads)
    for _ in range(3):
        with pytest.raises(RuntimeError):
            engine.run({"x": np.ones((3, 4), np.float32)})
        assert engine.run({"x": np.ones((2, 4), np.float32)})["sum"].tolist() == [[2] * 4] * 2


RUN = """
import json, pathlib, sys, numpy
from quantfleet_runtime.core.openvino_engine import OpenVinoEngine
for model, rows in json.loads(sys.argv[1]):
    [output] = OpenVinoEngine(pathlib.Path(model), 1).run(dict(numpy.load(rows))).values()
    print(json.dumps(output.tolist()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("instructions", ["AVX2", "AVX512_CORE", "AVX512_CORE_VNNI", "ALL"])
def test_every_instruction_set_gives_the_exact_answers(tmp_path, vision, text, instructions):
    """A cap above what this CPU has leaves it as it is."""
    runs, expected = [], []
    dense = graphs.prepare(tmp_path, graphs.perceptron(layers=2), graphs.vectors)
    full_range = graphs.build(dense, approach="Static", reduceRange=False, searchSeconds=0)
    built = [
        graphs.build(prepared, {"symmetric": symmetric}, **PINNED)
        for prepared in (vision, text, dense)
        for symmetric in (False, True)
    ]
    for number, each in enumerate([*built, full_range]):
        inputs = next(iter(each.prepared.gate())).inputs
        np.savez(tmp_path / f"{number}.npz", **inputs)
        runs.append((str(each.path), str(tmp_path / f"{number}.npz")))
        expected += (
            OnnxEngine(each.path, {**EXACT_PRODUCTS, "session.disable_quant_qdq": "1"}).run(inputs).values()
        )
    capped = {**os.environ, "ONEDNN_MAX_CPU_ISA": instructions}
    printed = subprocess.check_output([sys.executable, "-c", RUN, json.dumps(runs)], env=capped, text=True)
    *distances, saturated = (
        np.linalg.norm(exact - json.loads(line)) / np.linalg.norm(exact)
        for exact, line in zip(expected, printed.splitlines(), strict=True)
    )
    assert distances == pytest.approx([0] * 6, abs=0.005)
    assert instructions != "AVX2" or saturated > 0.01


@pytest.mark.slow
def test_neither_engine_starts_its_telemetry(tmp_path, vision):
    """Each would leave an identifier in the home folder. Both keep quiet by themselves where CI is set."""
    script = (
        "import pathlib, sys; from quantfleet_runtime.core import artifact, engine\n"
        "for name in ('ONNXRuntime', 'OpenVINO'):\n"
        "    engine.open_engine(pathlib.Path(sys.argv[1]), artifact.Execution(engine=name))\n"
        "print([name for name in sys.modules if name.startswith('openvino_telemetry')])"
    )
    bare = {"HOME": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    # With no network, in case they do.
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", script, vision.model]
    assert subprocess.check_output(command, env=bare, text=True).strip() == "[]"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_gate_the_baseline_and_the_server_all_run_the_artifacts_engine(tmp_path, monkeypatch):
    onnx.save(small_builds.colour_model(), tmp_path / "model.onnx")
    np.savez(
        tmp_path / "rows.npz", pixels=np.random.default_rng(0).normal(size=(300, 3, 8, 8)).astype("float32")
    )
    spec = {
        "target": "CPU",
        "model": {"uri": str(tmp_path / "model.onnx")},
        "calibration": {"data": {"uri": str(tmp_path / "rows.npz")}, "samples": 32},
        "quantization": {**PINNED, "approach": "Static"},
        "gate": {"minAgreementPercent": 80.0},
    }
    manifest = {
        "apiVersion": f"{GROUP}/{VERSION}",
        "kind": KIND,
        "metadata": {"name": "colours"},
        "spec": spec,
    }
    rows, run = [], OpenVinoEngine.run
    monkeypatch.setattr(OpenVinoEngine, "run", lambda self, x: rows.append(len(x["pixels"])) or run(self, x))

    first = quantfleet.build(manifest, tmp_path / "first", cache=False)
    assert first.passed
    assert read_info(first.folder).execution.engine == "OpenVINO"
    assert sum(rows) >= first.summary.gate.samples
    report = json.loads((first.folder / "report.json").read_text())
    assert report["recipe"]["quantization"]["engine"] == "OpenVINO"
    assert "Convolution" in [use["opType"] for use in report["operators"]]

    served = open_model(first.folder, simulate=False, options=Server())
    assert (served.platform, type(served.engine)) == ("openvino_onnx", OpenVinoEngine)
    self_check.verify(first.folder, served.task, served.run, 1e-4)

    rows.clear()
    spec["quantization"]["engine"], spec["gate"]["baseline"] = "ONNXRuntime", {"maxDropPoints": 20.0}
    second = quantfleet.build(manifest, tmp_path / "second", baseline=first.folder, cache=False)
    assert read_info(second.folder).execution.engine == "ONNXRuntime"
    assert sum(rows) == second.summary.gate.samples

    rows.clear()
    monkeypatch.setattr(openvino_engine, "is_installed", lambda: False)  # As in Warboy's image.
    assert quantfleet.build(manifest, tmp_path / "third", baseline=first.folder, cache=False).passed
    assert not rows
