"""The commands that need no cluster, run as a user runs them, on a tiny real model."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import requests
import yaml

from tests.support import models
from tests.support.preparing import run_prepare

pytestmark = pytest.mark.slow

QUICK = {"quantization": {"approach": "Dynamic", "searchSeconds": 0}}


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.environment = {**os.environ, "QUANTFLEET_CACHE": str(folder / "cache")}

    def __call__(self, *arguments, expect=0, **environment):
        finished = subprocess.run(
            [sys.executable, "-m", "quantfleet_cli", *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | environment,
            capture_output=True,
            text=True,
        )
        assert finished.returncode == expect, finished.stderr
        assert "Traceback" not in finished.stderr
        return finished

    def manifest(self, file, *others, **sections):
        spec = {"target": "CPU", "model": {"uri": "model"}, "calibration": {"data": {"uri": "reviews.csv"}}}
        model = {
            "apiVersion": "quantfleet.dev/v1alpha1",
            "kind": "QuantizedModel",
            "metadata": {"name": "reviews"},
        }
        (self.folder / file).write_text(
            yaml.safe_dump_all([*others, model | {"spec": spec | QUICK | sections}])
        )
        return file

    @contextmanager
    def serving(self, *arguments):
        command = [sys.executable, "-m", "quantfleet_cli", *arguments, "--port=0"]
        options = {"cwd": self.folder, "env": self.environment, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **options) as process:
            try:
                addresses = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in process.stderr)
                yield next(filter(None, addresses))[0]
            finally:
                process.terminate()
        assert process.returncode == 0


@pytest.fixture(scope="module")
def quantfleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a project")
    models.tiny_text_onnx(folder / "model")
    models.write_text_data(folder / "reviews.csv", 500)
    return Workspace(folder)


@pytest.fixture(scope="module")
def built(quantfleet):
    return quantfleet("build", quantfleet.manifest("reviews.yaml"), "--output", "out")


@pytest.fixture
def artifact(quantfleet, built, tmp_path):
    return shutil.copytree(quantfleet.folder / "out", tmp_path / "out")


def digest_in(finished):
    return re.search(r"sha256:\w+", finished.stdout)[0]


def test_a_built_model_is_served_under_the_manifests_name(quantfleet, built):
    gate = json.loads((quantfleet.folder / "out/report.json").read_text())["gate"]
    assert gate["passed"]
    assert f"{gate['quantized']:.2f} quantized" in built.stdout
    with quantfleet.serving("serve", "out", "--set", "maxRequestBytes=2048") as url:
        assert requests.get(f"{url}/v2/models/reviews/ready").ok
        assert requests.post(f"{url}/predict", json={"text": "a terrible film"}).json()["label"] == "negative"
        assert requests.post(f"{url}/predict", json={"text": "long " * 1000}).status_code == 413


def test_serve_names_an_option_that_is_for_language_models(quantfleet, built, artifact):
    refused = quantfleet("serve", artifact, "--set", "pipelineParallelSize=2", expect=2)
    assert "pipelineParallelSize applies only to RNGD; remove it" in refused.stderr


def test_building_again_gives_the_same_digest_from_the_cache(quantfleet, built, artifact):
    again = quantfleet("build", "reviews.yaml", "--output", artifact)
    assert digest_in(again) == digest_in(built)
    assert "quantize: found in the cache" in again.stderr


def test_a_new_gate_repeats_neither_export_nor_calibration(quantfleet, built, artifact):
    again = quantfleet("build", quantfleet.manifest("gate.yaml", gate={"maxDropPoints": 2}), "-o", artifact)
    assert re.findall(r"(\w+): found in the cache", again.stderr) == ["export", "calibrate"]


def test_a_failed_gate_leaves_a_report_and_no_model(quantfleet, artifact):
    (artifact / "notes.txt").write_text("mine")
    every_weight_is_zero = {"approach": "Static", "minRealRange": 1000, "searchSeconds": 0}
    file = quantfleet.manifest("harmful.yaml", quantization=every_weight_is_zero)
    assert "FAILED" in quantfleet("build", file, "--output", artifact, expect=1).stdout
    assert not json.loads((artifact / "report.json").read_text())["gate"]["passed"]
    assert not (artifact / "model.onnx").exists()
    assert (artifact / "notes.txt").read_text() == "mine"
    assert "failed its gate" in quantfleet("serve", artifact, "--port=0", expect=2).stderr


def test_an_altered_model_is_not_served(quantfleet, artifact):
    with (artifact / "model.onnx").open("ab") as model:
        model.write(b"\0")
    assert "model.onnx does not match its digest" in quantfleet("serve", artifact, expect=2).stderr


def test_a_users_own_model_is_never_overwritten(quantfleet, built):
    before = (quantfleet.folder / "model/model.onnx").read_bytes()
    assert "model.onnx" in quantfleet("build", "reviews.yaml", "--output", "model", expect=2).stderr
    assert (quantfleet.folder / "model/model.onnx").read_bytes() == before


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"gate": {"maxDrop": 1}}, r"bad.yaml:\d+: spec.gate.maxDrop: unknown field"),
        ({"model": {"uri": "absent"}}, "model: absent does not exist"),
        ({"calibration": {"data": {"uri": "reviews.csv", "columns": {"text": "body"}}}}, 'no column "body"'),
        ({"gate": {"minSamples": 1000}}, "gate.minSamples"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(quantfleet, artifact, sections, expected):
    finished = quantfleet("build", quantfleet.manifest("bad.yaml", **sections), "-o", artifact, expect=2)
    assert re.search(expected, finished.stderr)
    assert (artifact / "model.onnx").exists()


def test_warboy_without_its_interpreter_says_how_to_make_one(quantfleet, tmp_path):
    file = quantfleet.manifest("warboy.yaml", target="Warboy", quantization={})
    finished = quantfleet("build", file, "-o", tmp_path, expect=2, QUANTFLEET_WARBOY_PYTHON=sys.executable)
    assert "python3.10 -m venv" in finished.stderr


def test_a_clusters_manifest_runs_locally(quantfleet, built):
    data = {"reviews.csv": (quantfleet.folder / "reviews.csv").read_text()}
    file = quantfleet.manifest(
        "cluster.yaml",
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "rows"}, "data": data},
        model={"uri": "pvc://models/model"},
        calibration={"data": {"uri": "configmap://rows/reviews.csv"}},
    )
    assert "reviews is valid" in quantfleet("validate", file).stdout
    with quantfleet.serving("run", file, "--volume", "models=.") as url:
        assert (
            requests.post(f"{url}/predict", json={"text": "a wonderful film"}).json()["label"] == "positive"
        )


def test_validate_checks_every_file_before_it_fails(quantfleet, built):
    finished = quantfleet("validate", "absent.yaml", "reviews.yaml", expect=2)
    assert "absent.yaml: cannot read" in finished.stderr
    assert re.search(r"reviews.yaml:\d+: spec.model.uri: must start with", finished.stderr)
    quantfleet("validate", "--local", "reviews.yaml")


def test_init_writes_a_manifest_that_builds(quantfleet, built, tmp_path):
    models.write_text_data(quantfleet.folder / "few.csv", 260)
    quantfleet("init", "model", "--data", "few.csv", "-o", tmp_path / "new.yaml")
    spec = yaml.safe_load((tmp_path / "new.yaml").read_text())["spec"]
    assert (spec["model"]["task"], spec["calibration"]["samples"]) == ("TextClassification", 60)
    quantfleet("build", tmp_path / "new.yaml", "-o", tmp_path / "out")


def test_init_refuses_data_that_cannot_give_a_verdict(quantfleet):
    models.write_text_data(quantfleet.folder / "tiny.csv", 50)
    finished = quantfleet("init", "model", "--data", "tiny.csv", expect=2)
    assert "gate.minSamples is 200" in finished.stderr
    assert finished.stdout == ""


@pytest.mark.parametrize("labels", [("0", "1"), ("sports", "news")])
def test_init_gates_an_embedding_of_single_texts_on_agreement(quantfleet, tmp_path, labels):
    rows = "".join(f"film {row},{labels[row % 2]}\n" for row in range(300))
    (tmp_path / "topics.csv").write_text("text,label\n" + rows)
    finished = quantfleet("init", "model", "--task", "Embedding", "--data", tmp_path / "topics.csv")
    assert yaml.safe_load(finished.stdout)["spec"]["gate"] == {
        "minAgreementPercent": 95,
        "baseline": {"maxDropPoints": 1},
    }


def test_a_reader_that_leaves_early_does_not_turn_a_failure_into_success(quantfleet):
    reader, writer = os.pipe()
    os.close(reader)
    good = quantfleet.manifest("good.yaml")
    command = [sys.executable, "-u", "-m", "quantfleet_cli", "validate", "--local", good, "absent.yaml"]
    with os.fdopen(writer, "w") as stdout:
        assert subprocess.run(command, cwd=quantfleet.folder, stdout=stdout).returncode == 141


@pytest.mark.parametrize("flag", ["--context", "--kubeconfig", "--namespace"])
def test_a_kubectl_flag_is_refused_where_it_would_be_ignored(quantfleet, flag):
    assert f"{flag} does not apply" in quantfleet(flag, "staging", "crd", expect=2).stderr


def test_a_mistyped_path_is_blamed_and_not_its_neighbour(quantfleet, tmp_path):
    file = quantfleet.manifest(tmp_path / "far.yaml", calibration={"data": {"uri": "reveiws.csv"}})
    finished = quantfleet("build", file, "-o", tmp_path / "out", expect=2)
    assert "calibration.data: reveiws.csv does not exist" in finished.stderr


def test_a_damaged_cache_is_named_before_any_work(quantfleet, tmp_path):
    (tmp_path / "index.json").touch()
    file = quantfleet.manifest("good.yaml")
    finished = quantfleet("build", file, "-o", tmp_path / "out", expect=2, QUANTFLEET_CACHE=str(tmp_path))
    assert re.fullmatch(r"error: the cache is damaged: .*index.json.*--no-cache\n", finished.stderr)


def test_init_gives_a_bare_image_classifier_preprocessing_and_says_that_it_guessed(quantfleet, tmp_path):
    shutil.copy(models.tiny_image_onnx(tmp_path / "whole") / "model.onnx", tmp_path / "bare.onnx")
    pictures, file = models.write_image_data(tmp_path / "pictures", 240), tmp_path / "new.yaml"
    task = ("--task", "ImageClassification")
    finished = quantfleet("init", tmp_path / "bare.onnx", *task, "--data", pictures, "-o", file)
    assert "model.image is a guess" in finished.stderr
    spec = yaml.safe_load(file.read_text())["spec"]
    prepared = run_prepare(tmp_path, spec["model"], pictures)
    assert len(prepared.gate()) > 0


def test_init_refuses_a_text_model_without_its_tokenizer(quantfleet, tmp_path):
    bare = shutil.copy(quantfleet.folder / "model/model.onnx", tmp_path / "bare.onnx")
    finished = quantfleet("init", bare, "--task", "TextClassification", "--data", "reviews.csv", expect=2)
    assert "needs a tokenizer" in finished.stderr
