"""Against a stand-in for the Hub's API, since tests must not depend on someone else's data sets."""

import json
import os
import re
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from quantfleet_api.failures import Failure

COMMIT, OLDER = "a" * 40, "b" * 40
CARD = """---
configs:
- config_name: pets
  data_files:
  - {split: train, path: pets/train-*}
  - {split: validation, path: pets/held-*}
- config_name: farm
  data_files:
  - {split: test, path: farm/*.csv}
---
"""
REPOSITORIES = {
    "models/acme/bert": {"config.json": "{}", "model.safetensors": "weights", "onnx/model.onnx": "graph"},
    "models/acme/private": {"config.json": "{}"},
    "datasets/acme/animals": {
        "README.md": CARD,
        "pets/train-0.csv": "text,label\nfirst shard,cat\n",
        "pets/train-1.csv": "text,label\nsecond shard,dog\n",
        "pets/held-0.csv": "text,label\nheld out,dog\n",
        "farm/all.csv": "text,label\nfarm dog,dog\n",
    },
}


def answer(seen):
    if "private" in seen.path and seen.headers["Authorization"] != "Bearer hf_sesame":
        return 401, {"X-Error-Code": "RepoNotFound"}, b""
    if file := re.fullmatch(r"/(datasets/)?(acme/\w+)/resolve/(\w+)/(.+)", seen.path):
        content = REPOSITORIES[(file[1] or "models/") + file[2]][file[4]].encode()
        return 200, {"X-Repo-Commit": file[3], "ETag": f'"{content.hex()[-40:]}"'}, content
    call = re.fullmatch(r"/api/(\w+/acme/\w+)(?:/(revision|tree)/(.+))?", seen.path)
    if not call or call[1] not in REPOSITORIES:
        return 404, {"X-Error-Code": "RepoNotFound"}, b""
    if call[2] == "tree":
        files = REPOSITORIES[call[1]].items()
        entries = [{"type": "file", "path": name, "size": len(text), "oid": "0"} for name, text in files]
        if "page=2" in seen.target:
            return 200, {}, json.dumps(entries[1:]).encode()
        link = f'<{constants.ENDPOINT}{seen.path}?page=2>; rel="next"'
        return 200, {"Link": link}, json.dumps(entries[:1]).encode()
    # Like a mirror, whose answer for no revision can be older than its answer for the main branch.
    if commit := {None: OLDER, "main": COMMIT, "v1": OLDER, "refs/pr/1": OLDER}.get(call[3]):
        return 200, {}, json.dumps({"id": call[1], "sha": commit}).encode()
    return 404, {"X-Error-Code": "RevisionNotFound"}, b""


@pytest.fixture(autouse=True)
def hub(serve, monkeypatch, tmp_path):
    server = serve(answer=answer)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    # The client reads these once, on import.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return server


def downloaded(hub):
    return {
        seen.path.split("/", 5 + ("datasets" in seen.path))[-1]
        for seen in hub.seen
        if "/resolve/" in seen.path
    }


def test_only_the_selected_files_of_a_model_are_fetched(job, hub):
    assert job.contents("hf://acme/bert", select=lambda names: names[:2]) == {
        "config.json": "{}",
        "model.safetensors": "weights",
    }
    assert downloaded(hub) == {"config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("uri", "commit"),
    [
        ("hf://acme/bert/onnx", COMMIT),
        ("hf://acme/bert@v1/onnx/model.onnx", OLDER),
        ("hf://acme/bert@refs/pr/1/onnx", OLDER),
    ],
)
def test_a_revision_is_pinned_to_its_commit(cli, uri, commit):
    assert cli.contents(uri) == {"model.onnx": "graph"}
    assert cli.fetch(uri).pin.content == commit


@pytest.mark.parametrize(("kind", "name"), [("model", "acme/bert"), ("dataset", "acme/animals")])
def test_no_revision_means_the_commit_that_the_standard_client_takes(job, kind, name):
    standard = Path(snapshot_download(name, repo_type=kind, allow_patterns=[])).name
    assert job.fetch(f"hf://{kind}s/{name}").pin.content == standard == COMMIT


def test_a_private_model_needs_its_token(job, cli, monkeypatch):
    assert "set secretRef to a Secret with HF_TOKEN" in job.refusal("hf://acme/private")
    assert "hunter2" not in job.refusal("hf://acme/private", secret={"HF_TOKEN": "hf_hunter2"})
    assert job.contents("hf://acme/private", secret={"HF_TOKEN": "hf_sesame\n"}) == {"config.json": "{}"}
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    assert cli.contents("hf://acme/private") == {"config.json": "{}"}


def test_a_wrong_name_says_which_part_is_wrong(job):
    assert "the model acme/bret was not found" in job.refusal("hf://acme/bret")
    assert 'has no revision "v9"' in job.refusal("hf://acme/bert@v9")
    assert "(it has: config.json, model.safetensors, onnx)" in job.refusal("hf://acme/bert/onyx")
    assert "OWNER/NAME[@REVISION][/PATH]" in job.refusal("hf://acme/bert/onnx@v1")
    assert job.refusal("hf://acme/my model").startswith(("InvalidSpec", "SourceNotFound"))


def test_a_listing_is_tried_again_when_the_hub_is_busy(job, hub):
    hub.answer = lambda seen: (503, {}, b"") if len(hub.seen) < 3 else answer(seen)
    assert job.fetch("hf://acme/bert").pin.content == COMMIT


def test_a_model_that_was_fetched_before_is_found_offline(cli, hub, monkeypatch):
    cli.fetch("hf://acme/bert", select=lambda names: names[:2])
    hub.seen.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert cli.contents("hf://acme/bert") == {"config.json": "{}", "model.safetensors": "weights"}
    assert not hub.seen


def test_a_config_and_a_split_choose_the_files(job, hub):
    data = job.read("hf://datasets/acme/animals", config="pets", split="train")
    assert {sample.inputs["text"] for sample in data.samples} == {"first shard", "second shard"}
    assert downloaded(hub) == {"README.md", "pets/train-0.csv", "pets/train-1.csv"}
    assert data.pin.content == COMMIT
    assert job.read("hf://acme/animals", config="pets").samples[0].inputs == {"text": "held out"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, r"several configs \(pets, farm\); set config"),
        ({"config": "zoo"}, r'no config "zoo" \(it has: pets, farm\)'),
        ({"config": "farm", "split": "train"}, r'no split "train" \(it has: test\)'),
    ],
)
def test_an_unclear_choice_lists_what_there_is(job, fields, message):
    with pytest.raises(Failure, match=message):
        job.read("hf://datasets/acme/animals", **fields)


def test_a_secrets_ca_is_trusted_for_its_own_source_alone(job, serve, monkeypatch):
    mirror = serve(answer=answer, tls=True)
    monkeypatch.setattr(constants, "ENDPOINT", mirror.url)
    template = mirror.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    secret, before = {"HF_ENDPOINT": mirror.url, "ca.crt": mirror.authority}, dict(os.environ)
    assert job.contents("hf://acme/bert/onnx", secret=secret) == {"model.onnx": "graph"}
    assert job.read("hf://datasets/acme/animals", config="farm", secret=secret).pin.rows == 1
    assert dict(os.environ) == before
    assert "not trusted; check ca.crt" in job.refusal("hf://acme/bert", secret={"HF_ENDPOINT": mirror.url})
    assert "not a PEM certificate" in job.refusal("hf://acme/bert", secret={**secret, "ca.crt": "oops"})


@pytest.mark.parametrize(
    "uri", ["hf://me:hunter2@acme/bert", f"hf://hf_{'hunter2' * 5}@acme/bert", "hf://acme/bert?token=hunter2"]
)
def test_a_token_in_the_uri_is_refused_and_not_shown(job, caplog, uri):
    caplog.set_level("INFO")
    refusal = job.refusal(uri)
    assert "set secretRef to a Secret with HF_TOKEN" in refusal
    assert "hunter2" not in refusal + caplog.text
