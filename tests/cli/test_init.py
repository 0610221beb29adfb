"""`quantfleet init` refuses what `quantfleet build` refuses, in the same words."""

import json

import numpy as np
import onnx
import pytest
import yaml
from onnx import helper

from quantfleet_cli.main import main
from tests.support import language_models, models
from tests.support.preparing import run_prepare, write_graph

pytestmark = pytest.mark.slow


@pytest.fixture
def quantfleet(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("quantfleet_cli.build.show_progress", lambda: None)
    monkeypatch.setattr("quantfleet_cli.build.signal.signal", lambda *_: None)
    monkeypatch.setattr("quantfleet.building.warboy_python", lambda: "not reached")

    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


def amend(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def text(folder, onnx=True, rows=400):
    model = (models.tiny_text_onnx if onnx else models.tiny_text_model)(folder / "model")
    return {"model": model, "data": models.write_text_data(folder / "rows.csv", rows)}


def table(folder, header, row, onnx=True):
    case = text(folder, onnx)
    case["data"].write_text("\n".join([header, *map(row, range(400))]))
    return case


def tensors(folder, operator="MatMul", dtype=np.float32, width=4):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node(operator, ["floats", "w"], ["y"]),
    ]
    weights = {"w": np.eye(4, dtype=np.float32)}
    write_graph(folder / "model.onnx", nodes, {"x": (element, ["n", 4])}, {"y": ["n", 4]}, weights, opset=13)
    np.savez(folder / "rows.npz", x=np.arange(400 * width).reshape(400, width).astype(dtype))
    return {"model": folder / "model.onnx", "data": folder / "rows.npz"}


def configured(folder, **values):
    case = text(folder, onnx=False)
    amend(case["model"] / "config.json", **values)
    return case


def without(case, *patterns):
    for pattern in patterns:
        for file in case["model"].glob(pattern):
            file.unlink()
    return case


def cut_short(folder):
    case = text(folder, onnx=False)
    weights = case["model"] / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    return case


def unknown_module(folder):
    case = text(folder, onnx=False)
    (case["model"] / "modules.json").write_text(json.dumps([{"path": "1_LSTM", "type": "models.LSTM"}]))
    return case | {"task": "Embedding"}


def pictures(folder):
    return {
        "model": models.tiny_image_model(folder / "model"),
        "data": models.write_image_data(folder / "pictures", 340),
    }


REFUSED = {
    "few distinct rows": (lambda f: table(f, "text,label", lambda n: f"film {n % 10},positive"), "distinct"),
    "unknown labels": (lambda f: table(f, "text,label", lambda n: f"film {n},{'ab'[n % 2]}"), "labelMap"),
    "no such column": (lambda f: table(f, "a,b,c", lambda n: f"x {n},y {n},z {n}"), "columns.text"),
    "few rows for the gate": (
        lambda f: text(f) | {"gate": models.write_text_data(f / "gate.csv", 50, seed=1)},
        "gate.minSamples",
    ),
    "text on Warboy": (lambda f: text(f) | {"target": "Warboy"}, "Warboy runs vision models"),
    "integers on Warboy": (lambda f: tensors(f, dtype=np.int64) | {"target": "Warboy"}, "float32 inputs"),
    "arrays of another shape": (lambda f: tensors(f, width=5), "shape"),
    "an unknown operator": (lambda f: tensors(f, operator="Frobnicate"), "Frobnicate"),
    "no tokenizer": (lambda f: without(text(f, onnx=False), "tok*", "vocab*"), "needs a tokenizer"),
    "no preprocessing": (lambda f: without(pictures(f), "preprocessor*"), "model.image"),
    "an unknown architecture": (lambda f: configured(f, model_type="frobnet"), "frobnet"),
    "quantized already": (lambda f: configured(f, quantization_config={"bits": 4}), "quantized already"),
    "weights that are missing": (lambda f: configured(f, num_hidden_layers=5), "would be random"),
    "weights cut short": (cut_short, "cannot load"),
    "an unknown pooling module": (unknown_module, "LSTM"),
}


@pytest.mark.parametrize(("make", "words"), REFUSED.values(), ids=REFUSED)
def test_init_refuses_as_a_build_does(quantfleet, tmp_path, make, words):
    case = {name: str(value) for name, value in make(tmp_path).items()}
    target, task, gate = case.get("target", "CPU"), case.get("task"), case.get("gate")
    spec = {
        "target": target,
        "model": {"uri": case["model"], **({"task": task} if task else {})},
        "calibration": {"data": {"uri": case["data"]}},
        "gate": {"data": {"uri": gate}} if gate else {},
    }
    manifest = {"apiVersion": "quantfleet.dev/v1alpha1", "kind": "QuantizedModel", "metadata": {"name": "m"}}
    (tmp_path / "m.yaml").write_text(yaml.safe_dump(manifest | {"spec": spec}))
    options = [*(["--task", task] if task else []), *(["--gate-data", gate] if gate else [])]

    code, written, said = quantfleet(
        "init", case["model"], "--data", case["data"], "--target", target, *options
    )
    built = quantfleet("build", "m.yaml", "--no-cache", "--simulate-npus", "-o", "out")

    assert (code, written, built[0]) == (2, "", 2)
    assert words in said
    assert words in built[2]


def test_init_refuses_a_language_model_that_lacks_a_shard(quantfleet, tmp_path):
    language_models.tiny_model(tmp_path / "model", shard_size="100KB")
    language_models.write_text(tmp_path / "text.jsonl")
    next((tmp_path / "model").glob("model-*.safetensors")).unlink()
    code, _, said = quantfleet("init", "model", "--data", "text.jsonl", "--target", "RNGD")
    assert code == 2
    assert "copy the whole model" in said


BASELINE = {"baseline": {"maxDropPoints": 1}}
CLASSES = BASELINE | {"maxClassDropPoints": 10}
ACCEPTED = {
    "labelled text": (lambda f: text(f, onnx=False, rows=260), CLASSES | {"maxDropPoints": 1}),
    "text with no labels": (
        lambda f: table(f, "text", lambda n: f"film {n}"),
        CLASSES | {"minAgreementPercent": 95},
    ),
    "tensors": (tensors, BASELINE | {"minAgreementPercent": 95}),
}


@pytest.mark.parametrize(("make", "gate"), ACCEPTED.values(), ids=ACCEPTED)
def test_init_sets_the_limits_that_apply_and_the_prepare_stage_takes_them(quantfleet, tmp_path, make, gate):
    case = make(tmp_path)
    code, written, said = quantfleet("init", case["model"], "--data", case["data"])
    assert code == 0, said
    spec = yaml.safe_load(written)["spec"]
    assert spec["gate"] == gate
    sections = {
        "gate": gate | {"minSamples": 200},
        "calibration": {"samples": spec["calibration"]["samples"]},
    }
    assert len(run_prepare(tmp_path, spec["model"], case["data"], **sections).gate()) >= 200


def test_init_sets_the_limits_for_sources_that_it_cannot_see(quantfleet):
    _, written, said = quantfleet(
        "init", "pvc://a/model", "--data", "pvc://a/b", "--task", "TextClassification"
    )
    assert "nothing was checked" in said
    assert yaml.safe_load(written)["spec"]["gate"] == CLASSES
