"""`import quantfleet`, on tiny real models."""

import html
import json
import logging
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml

import quantfleet
from quantfleet import Cause, Failure, output_folder
from quantfleet_runtime.store.layout import Layout
from quantfleet_runtime.tasks import load_task, self_check
from tests.serving import artifacts
from tests.support import models

ROOT = Path(__file__).parents[2]
HARMFUL = {"approach": "Static", "minRealRange": 1000, "searchSeconds": 0}


def manifest(**sections):
    spec = {
        "target": "CPU",
        "model": {"uri": Path("model")},
        "calibration": {"data": {"uri": "reviews.csv"}},
        "quantization": {"approach": "Dynamic", "searchSeconds": 0},
    }
    head = {
        "apiVersion": "quantfleet.dev/v1alpha1",
        "kind": "QuantizedModel",
        "metadata": {"name": "reviews"},
    }
    return head | {"spec": spec | sections}


@pytest.fixture(scope="module", autouse=True)
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    models.tiny_text_onnx(folder / "model")
    models.write_text_data(folder / "reviews.csv", 400)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("QUANTFLEET_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def built(project):
    return quantfleet.build(manifest(), project / "out")


@pytest.fixture
def packed(tmp_path):
    """Makes a build's output of a hand-written artifact."""

    def pack(files):
        (files / "report.json").write_text("{}")
        (files / "report.html").write_text("")
        store = Layout(tmp_path / "store")
        output_folder.write(store, store.push(files, "m"), tmp_path / "packed", "m")
        return tmp_path / "packed"

    return pack


def refusal(function, *arguments, **options):
    with pytest.raises(Failure) as raised:
        function(*arguments, **options)
    return raised.value.cause, raised.value.message


def test_a_built_model_answers_one_text_or_many(built):
    assert built.passed
    assert built.report == json.loads((built.folder / "report.json").read_text())
    texts, labels = zip(*models.sentences(5, seed=99), strict=True)
    with quantfleet.load(built.folder) as model:
        assert (model.name, model.digest) == ("reviews", built.digest)
        assert model.predict(text="a terrible film")["label"] == "negative"
        answers = model.predict(text=texts)
        assert [answer["label"] for answer in answers] == [models.TEXT_LABELS[label] for label in labels]
        assert model.predict(text=np.array(texts)) == answers


def test_a_file_gives_what_its_dict_gives_and_progress_goes_to_the_callback(built, project, tmp_path):
    (project / "model.yaml").write_text(yaml.safe_dump(manifest(model={"uri": "model"})))
    logger, lines = logging.getLogger("quantfleet_runtime"), []
    before = (list(logger.handlers), logger.level, logger.propagate)
    assert quantfleet.build(project / "model.yaml", tmp_path, progress=lines.append).digest == built.digest
    assert {"[1/3] prepare", "[3/3] quantize", "quantize: found in the cache"} <= set(lines)
    assert (logger.handlers, logger.level, logger.propagate) == before


def test_a_notebook_shows_the_page_in_a_frame(built):
    for shown in (built, built.report):
        page = re.fullmatch(r'<iframe sandbox [^<>]*srcdoc="([^"]*)"></iframe>', shown._repr_html_())[1]
        assert html.unescape(page) == (built.folder / "report.html").read_text()


def test_a_failed_gate_returns_its_report_and_spares_the_baseline(built, tmp_path):
    serving = shutil.copytree(built.folder, tmp_path / "serving")
    result = quantfleet.build(manifest(quantization=HARMFUL), str(serving), baseline=str(serving))
    assert (result.passed, result.digest, result.folder) == (False, None, serving / "rejected")
    assert result.reason == result.report["gate"]["reason"]
    assert result.report["gate"]["baseline"]["digest"] == built.digest
    assert not (result.folder / "model.onnx").exists()
    assert refusal(quantfleet.load, result.folder)[0] is Cause.ARTIFACT_REFUSED
    assert quantfleet.load(serving).digest == built.digest


@pytest.mark.parametrize(
    ("sections", "cause", "words"),
    [
        ({"gate": {"maxDrop": 1}}, Cause.INVALID_SPEC, "spec.gate.maxDrop: unknown field; did you mean"),
        ({"gate": {"slices": {"a"}}}, Cause.INVALID_SPEC, "only JSON values"),
        ({"model": {"uri": "absent"}, "gate": {"maxDropPoints": 1e-05}}, Cause.SOURCE_NOT_FOUND, "absent"),
    ],
)
def test_any_other_failure_of_a_build_is_raised(sections, cause, words, tmp_path):
    found, message = refusal(quantfleet.build, manifest(**sections), tmp_path)
    assert found is cause, message
    assert words in message


def test_load_refuses_a_changed_file_and_a_folder_with_no_artifact(built, tmp_path):
    assert refusal(quantfleet.load, tmp_path)[0] is Cause.ARTIFACT_NOT_FOUND
    copy = shutil.copytree(built.folder, tmp_path / "copy")
    (copy / "model.onnx").unlink()
    (copy / "model.onnx").write_bytes(b"another model")
    assert refusal(quantfleet.load, copy)[0] is Cause.DIGEST_MISMATCH


def test_load_refuses_a_model_that_fails_its_self_check(packed, tmp_path):
    files = artifacts.colours(tmp_path / "files")
    blue = {"logits": np.array([[0, 0, 4]], np.float32)}
    self_check.record(files, load_task(files / "task"), lambda _: blue, self_check.recorded_samples(files))
    assert refusal(quantfleet.load, packed(files))[0] is Cause.SELF_CHECK_FAILED


def test_an_artifact_for_a_simulated_npu_loads_only_as_a_simulation(packed, tmp_path):
    files = artifacts.colours(tmp_path / "files", target="Warboy")
    info = json.loads((files / "artifact.json").read_text())
    info["summary"]["simulationOnly"] = True
    (files / "artifact.json").write_text(json.dumps(info))
    folder = packed(files)
    assert refusal(quantfleet.load, folder)[0] is Cause.ARTIFACT_REFUSED
    assert quantfleet.load(folder, simulate=True).predict(image=artifacts.picture("red"))["label"] == "red"


def test_released_artifacts_load_or_say_how_to_serve_them(tmp_path):
    for name in ("artifact", "language-model"):
        with tarfile.open(ROOT / f"tests/compatibility/v1/{name}.tar.gz") as archive:
            archive.extractall(tmp_path / name, filter="data")
    assert quantfleet.load(tmp_path / "artifact").predict(text="a terrible film")["label"] == "negative"
    assert "quantfleet serve" in refusal(quantfleet.load, tmp_path / "language-model", simulate=True)[1]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, "this model takes text"),
        ({"sentence": "good"}, "the request has sentence"),
        ({"text": 3}, "text must be a string"),
        ({"text": b"good"}, "not bytes"),
        ({"text": []}, "at least one"),
        ({"input_ids": [[10**6]], "attention_mask": [[1]]}, "cannot run on these tensors"),
        ({"input_ids": np.ones((1, 1)), "attention_mask": np.ones((1, 1))}, "must be INT64"),
    ],
)
def test_predict_refuses_what_a_server_refuses(inputs, words, packed, tmp_path):
    cause, message = refusal(quantfleet.load(packed(artifacts.words(tmp_path / "files"))).predict, **inputs)
    assert cause is Cause.INVALID_DATA
    assert words in message


def test_an_image_is_a_path_or_bytes(packed, tmp_path):
    model = quantfleet.load(packed(artifacts.colours(tmp_path / "files", fixed_batch_size=2)))
    (tmp_path / "blue.png").write_bytes(artifacts.picture("blue"))
    answers = model.predict(image=[tmp_path / "blue.png", artifacts.picture("red"), f"{tmp_path}/blue.png"])
    assert [answer["label"] for answer in answers] == ["blue", "red", "blue"]
    assert refusal(model.predict, image=[artifacts.picture("red"), b"\0"])[1].startswith("element 1: ")
    assert "cannot read absent.png" in refusal(model.predict, image="absent.png")[1]


@pytest.mark.parametrize("kind", [list, lambda rows: np.array(rows, np.float32)], ids=["lists", "arrays"])
def test_tensors_run_row_by_row_where_the_gate_ran_them_so(kind, packed, tmp_path):
    model = quantfleet.load(packed(artifacts.centred(tmp_path / "files", independent_rows=False)))
    assert model.predict(x=kind([[1, 3], [20, 40]]))["y"].tolist() == [[-1, 1], [-10, 10]]


def test_importing_is_cheap_and_load_needs_no_build_extra(built):
    script = """
import sys
sys.modules.update(dict.fromkeys(["jinja2", "onnx", "pyarrow", "torch", "transformers"]))
import quantfleet
assert not {"numpy", "pydantic"} & set(sys.modules)
print(quantfleet.load("out").predict(text="a terrible film")["label"])
try:
    quantfleet.build("model.yaml", "other")
except quantfleet.Failure as failure:
    print(failure)
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.stdout.startswith("negative\n`quantfleet.build` needs the build extra"), finished.stderr
