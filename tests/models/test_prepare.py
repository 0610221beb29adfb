"""The prepare stage: what it fetches, how it shares rows out, and what it repeats."""

import json
import subprocess
import sys

import onnx
import pytest
from huggingface_hub import constants

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.models.files import select_files
from quantfleet_runtime.store import open_store
from quantfleet_runtime.store.cache import StoreCache
from tests.support.models import tiny_text_model, tiny_text_onnx
from tests.support.preparing import run_prepare

pytestmark = pytest.mark.slow

REPOSITORY = [
    *("README.md", "config.json", "flax_model.msgpack", "model.safetensors", "modeling.py", "tokenizer.json"),
    *(
        "onnx/model.onnx",
        "onnx/model.onnx_data",
        "onnx/model_O4.onnx",
        "pytorch_model.bin",
        "training_args.bin",
    ),
    *("1_Pooling/config.json", "checkpoint-500/config.json", "checkpoint-500/model.safetensors"),
]
DESCRIPTIONS = {"config.json", "tokenizer.json", "1_Pooling/config.json"}


@pytest.fixture
def model(tmp_path):
    return tiny_text_onnx(tmp_path / "model")


def table(path, rows, label=lambda row: row % 2, start=0):
    lines = (f"film {row},{label(row)}\n" for row in range(start, start + rows))
    path.write_text("text,label\n" + "".join(lines))
    return path


def texts(samples):
    return {sample.inputs["text"] for sample in samples}


def never_export(step, inputs, output, produce):
    pytest.fail("the export started")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"model.safetensors"}),
        ({"allowPickle": True}, {"model.safetensors"}),
        ({"trustRemoteCode": True}, {"model.safetensors", "modeling.py"}),
        ({"file": "onnx/model.onnx"}, {"onnx/model.onnx", "onnx/model.onnx_data"}),
    ],
    ids=str,
)
def test_only_the_files_that_are_needed_are_fetched(fields, expected):
    source = ModelSource.model_validate({"uri": "hf://a/b", **fields})

    assert set(select_files(REPOSITORY, source)) == DESCRIPTIONS | expected
    assert not any(name.endswith(".safetensors") for name in select_files(REPOSITORY, source, weights=False))


@pytest.mark.parametrize(
    ("rows", "gate", "tuning"), [(328, 200, 128), (400, 200, 200), (1000, 582, 290), (3000, 1000, 512)]
)
def test_the_gate_gets_rows_that_nothing_else_used_and_its_minimum_first(tmp_path, model, rows, gate, tuning):
    sizes = {"calibration": {"samples": 128}, "gate": {"minSamples": 200}}

    prepared = run_prepare(tmp_path, model, table(tmp_path / "t.csv", rows), **sizes)

    assert (len(prepared.calibration()), len(prepared.gate()), len(prepared.tuning())) == (128, gate, tuning)
    assert not texts(prepared.gate()) & (texts(prepared.calibration()) | texts(prepared.tuning()))


def test_copies_of_calibration_rows_never_reach_the_gate(tmp_path, model):
    data = tmp_path / "t.csv"
    data.write_text("text,label\n" + "".join(f"film {row % 40},{row % 2}\n" for row in range(120)))

    prepared = run_prepare(tmp_path, model, data, calibration={"samples": 20}, gate={"minSamples": 10})

    assert len(texts(prepared.gate())) == len(prepared.gate()) >= 10
    assert not texts(prepared.gate()) & (texts(prepared.calibration()) | texts(prepared.tuning()))
    with pytest.raises(Failure, match=r"40 distinct rows \(80 more repeat them\), .* leaves 20 for the gate"):
        run_prepare(tmp_path, model, data, calibration={"samples": 20}, gate={"minSamples": 21})


def test_tuning_avoids_the_gates_rows_where_two_sources_overlap(tmp_path, model):
    gate = {"data": {"uri": str(table(tmp_path / "gate.csv", 50, start=50))}}

    prepared = run_prepare(tmp_path, model, table(tmp_path / "t.csv", 100), gate=gate)

    assert len(prepared.gate()) == len(prepared.tuning()) == 50
    assert not texts(prepared.gate()) & texts(prepared.tuning())


def test_too_few_rows_stop_the_build_with_the_arithmetic(tmp_path, model):
    sizes = {"calibration": {"samples": 128}, "gate": {"minSamples": 200}}

    with pytest.raises(Failure) as caught:
        run_prepare(tmp_path, model, table(tmp_path / "t.csv", 300), cache=never_export, **sizes)

    assert caught.value.cause == Cause.TOO_FEW_SAMPLES
    assert (
        "300 rows, calibration takes 128, which leaves 172 for the gate, and gate.minSamples is 200"
        in str(caught.value)
    )


def test_unlabelled_rows_are_left_out_of_a_labelled_gate_and_counted(tmp_path, model):
    gate = {"data": {"uri": str(table(tmp_path / "gate.csv", 30, lambda row: row % 3 - 1, start=100))}}

    prepared = run_prepare(tmp_path, model, table(tmp_path / "t.csv", 5), gate=gate)

    assert sorted(prepared.gate().labels) == [0] * 10 + [1] * 10
    assert prepared.provenance().warnings == [
        "calibration.samples is 8, but calibration.data has only 5 rows",
        "the gate left out 10 of 30 rows, which have no label",
    ]


def test_calibration_rows_may_have_other_labels_when_the_gate_has_its_own(tmp_path, model):
    data = table(tmp_path / "t.csv", 30, lambda row: "sport")
    with pytest.raises(Failure) as caught:
        run_prepare(tmp_path, model, data)
    assert caught.value.cause == Cause.LABELS_MISMATCHED

    prepared = run_prepare(
        tmp_path, model, data, gate={"data": {"uri": str(table(tmp_path / "g.csv", 9, start=50))}}
    )

    assert set(prepared.tuning().labels) == {None}
    assert set(prepared.gate().labels) == {0, 1}


@pytest.mark.parametrize(
    ("data", "sections", "message"),
    [
        ({"uri": "missing.csv"}, {}, r"calibration\.data: missing\.csv does not exist"),
        ({"uri": "t.csv", "columns": {"text": "review"}}, {}, "review"),
        ({"uri": "t.csv"}, {"gate": {"data": {"uri": "missing.csv"}}}, r"gate\.data"),
        ({"uri": "t.csv"}, {"gate": {"metric": "bleu"}}, r"gate\.metric"),
        ({"uri": "t.csv"}, {"target": "Warboy"}, "Warboy"),
    ],
)
def test_mistakes_are_found_before_the_export(tmp_path, data, sections, message):
    table(tmp_path / "t.csv", 30)

    with pytest.raises(Failure, match=message):
        run_prepare(tmp_path, tiny_text_model(tmp_path / "model"), data, cache=never_export, **sections)


def test_a_change_of_gate_changes_neither_the_model_nor_the_calibration_rows(tmp_path, model):
    data = table(tmp_path / "t.csv", 2000)
    gates = ({}, {"maxSamples": 20}, {"data": {"uri": str(table(tmp_path / "g.csv", 20))}})

    results = [run_prepare(tmp_path, model, data, gate=gate) for gate in gates]

    assert len({result.samples_file("calibration").read_bytes() for result in results}) == 1
    assert len({result.model.read_bytes() for result in results}) == 1


def test_a_changed_model_or_option_is_exported_again(tmp_path, model):
    data, keys = table(tmp_path / "t.csv", 30), []

    def record(step, inputs, output, produce):
        keys.append(json.dumps(inputs, sort_keys=True))
        produce()

    run_prepare(tmp_path, model, data, cache=record)
    run_prepare(tmp_path, tiny_text_onnx(tmp_path / "elsewhere"), data, cache=record, calibration={"seed": 1})
    assert keys[0] == keys[1]

    run_prepare(tmp_path, {"uri": model, "maxLength": 16}, data, cache=record)
    run_prepare(tmp_path, model, data, cache=record, optimization={"rewrite": False})
    (model / "tokenizer_config.json").write_text("{}")
    run_prepare(tmp_path, model, data, cache=record)
    assert len(set(keys)) == 4


_AGAIN = """
import sys
from pathlib import Path
from quantfleet_runtime.store.cache import StoreCache
from quantfleet_runtime.store import open_store
from tests.support.preparing import run_prepare

folder = Path(sys.argv[1])
print(run_prepare(folder, "model", "t.csv", cache=StoreCache(open_store(str(folder / "store")))).folder)
print(sorted({"torch", "transformers", "onnxscript"} & set(sys.modules)))
"""


def test_preparing_again_gives_the_same_bytes_without_importing_torch(tmp_path, pytestconfig):
    tiny_text_model(tmp_path / "model")
    table(tmp_path / "t.csv", 30)
    first = run_prepare(tmp_path, "model", "t.csv", cache=StoreCache(open_store(str(tmp_path / "store"))))

    command = [sys.executable, "-c", _AGAIN, tmp_path]
    second, imported = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath).splitlines()

    assert imported == "[]"
    for file in first.folder.rglob("*.*"):
        assert file.read_bytes() == (tmp_path / second / file.relative_to(first.folder)).read_bytes()


def test_two_models_of_one_hub_commit_do_not_share_an_export(tmp_path, monkeypatch):
    commit = "a" * 40
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cache, data = StoreCache(open_store(str(tmp_path / "store"))), table(tmp_path / "t.csv", 20)

    def exported(name):
        graph = tiny_text_onnx(tmp_path / "hub/models--acme--zoo/snapshots" / commit / name) / "model.onnx"
        changed = onnx.load(graph)
        changed.doc_string = name
        onnx.save(changed, graph)
        prepared = run_prepare(tmp_path, f"hf://acme/zoo@{commit}/{name}", data, cache=cache)
        return onnx.load(prepared.model).doc_string

    assert [exported("first"), exported("second")] == ["first", "second"]
