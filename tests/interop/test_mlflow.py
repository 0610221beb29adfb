"""Models that MLflow saved, from folders and from its own tracking server."""

import json
import shutil

import pytest
import requests
import yaml

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.models.files import fetch_model
from tests.support.preparing import ask, float_scores, run_prepare


@pytest.fixture
def in_a_job(server, tmp_path):
    """Fetches a model with its server's address in a Secret."""

    def fetch(uri, **secret):
        (folder := tmp_path / "mounts/secret/mlflow").mkdir(parents=True, exist_ok=True)
        for key, value in ({"MLFLOW_TRACKING_URI": server} | secret).items():
            (folder / key).write_text(value)
        source = ModelSource.model_validate({"uri": uri, "secretRef": {"name": "mlflow"}})
        return fetch_model(source, Access(tmp_path / "scratch", mounts=tmp_path / "mounts"))

    return fetch


def test_a_pipeline_builds_from_its_alias_and_is_pinned_to_its_version(
    written, server, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    prepared = run_prepare(tmp_path, "models:/reviews@champion", written / "train.csv")
    assert float_scores(prepared)["accuracy"] > 95
    pin = json.loads(prepared.provenance_file.read_text())["sources"]["model"]
    assert pin["uri"] == "models:/reviews/1"
    folder = ModelSource.model_construct(uri=str(written / "mlflow/transformers"))
    assert pin["content"] == fetch_model(folder, Access(tmp_path / "scratch", tmp_path))[1].content


def test_a_sentence_transformer_gives_the_vector_that_it_gave_before_it_was_saved(written, tmp_path):
    prepared = run_prepare(tmp_path, written / "mlflow/sentences", {"uri": written / "train.csv"})
    (answer,) = ask(prepared, {"text": "a wonderful film"})
    expected = json.loads((written / "vector.json").read_text())
    assert answer.outputs["embedding"] == pytest.approx(expected, abs=1e-4)


def test_the_onnx_flavour_builds_from_the_registry(written, server, init, build, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    manifest, notes = init("models:/flowers/1", "--data", written / "logistic/train.csv")
    assert manifest["metadata"]["name"] == "flowers"
    assert "models:/flowers/1 is a local path" not in notes
    assert build(manifest)["gate"]["metric"] == "accuracy"


def test_an_alias_is_followed_when_it_moves(written, server, in_a_job):
    found = []
    for version in "12":
        alias = {"name": "flowers", "alias": "challenger", "version": version}
        requests.post(f"{server}/api/2.0/mlflow/registered-models/alias", json=alias).raise_for_status()
        files, pin = in_a_job("models:/flowers@challenger")
        found.append((pin.uri, files.estimator.classes[0]))
    assert found == [("models:/flowers/1", "setosa"), ("models:/flowers/2", "-1")]


@pytest.mark.parametrize(
    ("uri", "cause", "message"),
    [
        ("models:/flowers@nobody", Cause.SOURCE_NOT_FOUND, "alias nobody not found"),
        ("models:/flowers/9", Cause.SOURCE_NOT_FOUND, "version=9) not found"),
        ("models:/weeds@champion", Cause.SOURCE_NOT_FOUND, "name=weeds not found"),
        ("models:/flowers/Production", Cause.INVALID_SPEC, "models:/NAME@ALIAS or models:/NAME/VERSION"),
    ],
)
def test_what_the_registry_lacks_is_named(written, in_a_job, uri, cause, message):
    with pytest.raises(Failure) as caught:
        in_a_job(uri)
    assert caught.value.cause is cause
    assert message in caught.value.message


@pytest.mark.parametrize(
    ("address", "message"), [("{}/other", "does not answer as an MLflow"), ("databricks", "http")]
)
def test_a_wrong_address_names_the_secrets_key(written, server, in_a_job, address, message):
    with pytest.raises(Failure, match=f'{message}.*check MLFLOW_TRACKING_URI in the Secret "mlflow"'):
        in_a_job("models:/flowers/1", MLFLOW_TRACKING_URI=address.format(server))


def test_a_pickled_flavour_and_a_mere_reference_are_refused_with_the_way_out(written, tmp_path):
    with pytest.raises(Failure, match=r"flavour sklearn cannot be read without running its code.*skl2onnx"):
        run_prepare(tmp_path, written / "mlflow/pickled", written / "train.csv")
    descriptor = shutil.copytree(written / "mlflow/transformers", tmp_path / "reference") / "MLmodel"
    saved = yaml.safe_load(descriptor.read_text())
    saved["flavors"]["transformers"] |= {"source_model_name": "ada/bert", "source_model_revision": "abc"}
    del saved["flavors"]["transformers"]["model_binary"]
    descriptor.write_text(yaml.safe_dump(saved))
    with pytest.raises(Failure, match="set uri to hf://ada/bert@abc"):
        run_prepare(tmp_path, descriptor.parent, written / "train.csv")
