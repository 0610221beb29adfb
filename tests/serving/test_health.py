import json
import subprocess
import sys

import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import StageResult
from quantfleet_api.server import CONFIG_VARIABLE, LIVE_PATH, READY_PATH, ServerConfig
from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.serving.server import serve
from quantfleet_runtime.serving.settings import Settings
from quantfleet_runtime.store import open_store
from tests.serving import artifacts
from tests.serving.running import environment, eventually, running, tokens

pytestmark = pytest.mark.slow


def probes(server):
    return [server.get(path).status_code for path in (LIVE_PATH, READY_PATH)]


@pytest.fixture(scope="module")
def checked_often(words_artifact, tmp_path_factory):
    check = {"intervalSeconds": 1, "timeoutSeconds": 1}
    with running(words_artifact, tmp_path_factory.mktemp("controls"), selfCheck=check) as server:
        yield server


@pytest.mark.parametrize("fault", ["hang", "fail", "lie"])
def test_a_broken_engine_fails_the_probes_without_traffic_until_it_recovers(checked_often, fault):
    with checked_often.engine(fault):
        eventually(lambda: probes(checked_often) == [503, 503])
        assert checked_often.metric("quantfleet_engine_healthy") == 0
        assert checked_often.post(json=tokens(3)).status_code == 503
    eventually(lambda: probes(checked_often) == [200, 200])


def test_a_failing_request_is_an_error_brings_the_check_forward_and_is_not_logged(start, words_artifact):
    server = start(words_artifact)
    assert server.post(json=tokens(987654321)).status_code == 400
    with server.engine("fail"):
        assert server.post(json={"text": "a secret"}).status_code == 500
        eventually(lambda: probes(server) == [503, 503])
    assert server.outcomes() == {"invalid": 1, "error": 1}
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert {(line["model"], line["revision"]) for line in lines} == {("model", "r1")}
    assert "error" in {line["level"] for line in lines}
    assert "secret" not in server.log()
    assert "987654321" not in server.log()


def refusal(artifact, port=0, options=None):
    settings = Settings("model", "r1", False, SelfCheck(), options or Server())
    with pytest.raises(Failure) as refused:
        serve(artifact, settings, "127.0.0.1", port, None)
    return refused.value


def test_a_model_that_failed_its_gate_is_never_served(tmp_path):
    assert refusal(artifacts.words(tmp_path, passed=False)).cause is Cause.ARTIFACT_REFUSED


def test_a_warboy_artifact_never_falls_back_to_the_cpu(tmp_path):
    failure = refusal(artifacts.colours(tmp_path, target="Warboy"))
    assert (failure.cause, "simulate" in failure.message) == (Cause.TOOL_MISSING, True)


def test_a_port_in_use_is_reported(words, words_artifact):
    assert "choose another" in refusal(words_artifact, port=int(words.http.split(":")[1])).message


def test_a_missing_token_stops_the_server_rather_than_opening_it(words_artifact, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_TOKEN_FILE", str(tmp_path / "absent"))
    options = Server.model_validate({"tokenSecretRef": {"name": "token"}})
    assert "tokenSecretRef" in refusal(words_artifact, options=options).message


def test_a_pod_with_wrong_answers_exits_and_says_why(tmp_path):
    # A pod's server binds fixed ports on every address.
    isolated = ["unshare", "--map-root-user", "--net"]
    if sys.platform != "linux" or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("needs a network namespace")
    artifact = artifacts.words(tmp_path / "built")
    tokenizer = artifact / "task" / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"good"', '"fine"'))
    digest = open_store(str(tmp_path / "store")).push(artifact, "model")
    config = ServerConfig(name="model", revision="r1", repository=str(tmp_path / "store"), digest=digest)
    pod = subprocess.run(
        [*isolated, sys.executable, "-m", "quantfleet_runtime.serving", tmp_path / "message"],
        env=environment(TMPDIR=str(tmp_path), **{CONFIG_VARIABLE: config.as_json()}),
        capture_output=True,
        text=True,
        check=False,
    )
    result = StageResult.model_validate_json((tmp_path / "message").read_text())
    assert (pod.returncode, result.cause) == (1, Cause.SELF_CHECK_FAILED)
    assert json.loads(pod.stderr.splitlines()[-1])["level"] == "error"
