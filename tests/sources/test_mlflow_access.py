"""Where the credentials of models:/ go, on a stand-in. tests/interop has the real server."""

import json

import pytest

LOCATION = "/api/2.0/mlflow/model-versions/get-download-uri"
ARTIFACTS = "/api/2.0/mlflow-artifacts/artifacts"


def registry(location):
    return {
        LOCATION: json.dumps({"artifact_uri": location}).encode(),
        ARTIFACTS: b'{"files": [{"path": "config.json", "file_size": 2}]}',
        f"{ARTIFACTS}/1/model/config.json": b"{}",
    }


@pytest.mark.parametrize(
    ("keys", "header"),
    [
        ({"MLFLOW_TRACKING_TOKEN": "sesame\n"}, "Bearer sesame"),
        ({"MLFLOW_TRACKING_USERNAME": "a", "MLFLOW_TRACKING_PASSWORD": "b"}, "Basic YTpi"),
        ({}, None),
    ],
)
def test_only_the_secrets_credentials_go_to_only_its_server(job, serve, monkeypatch, keys, header):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "for another server")
    other = serve()
    server = serve(registry(f"{other.url}{ARTIFACTS}/1/model"))
    assert job.contents("models:/a/1", secret={"MLFLOW_TRACKING_URI": server.url, **keys}) == {
        "config.json": "{}"
    }
    assert {seen.headers["Authorization"] for seen in server.seen} == {header}
    assert other.seen == []


def test_a_refusal_names_the_keys(job, serve):
    server = serve(answer=lambda _: (401, {}, b""))
    refusal = job.refusal("models:/a@b", secret={"MLFLOW_TRACKING_URI": server.url})
    assert refusal.startswith("SourceDenied")
    assert "check MLFLOW_TRACKING_TOKEN" in refusal


def test_files_on_the_servers_own_disk_are_read_only_without_a_cluster(job, cli, serve, monkeypatch):
    server = serve(registry(str(cli.write("mlruns/model", {"config.json": "{}"}))))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
    assert cli.contents("models:/a/1") == {"config.json": "{}"}
    assert "--serve-artifacts" in job.refusal("models:/a/1")
