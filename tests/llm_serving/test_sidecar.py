import contextlib
import http.client
import json
import re
import socket
import time

import openai
import pytest
import requests

from quantfleet_api.failures import Failure
from quantfleet_api.llm_server import CHECKED_PATH
from quantfleet_api.server import LIVE_PATH
from quantfleet_runtime.llm_serving.sidecar import require_language_model
from tests.llm_serving.scripted import NEAR, RIGHT, WRONG, RunningSidecar, ScriptedEngine, write_artifact
from tests.serving.running import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def engine():
    engine = ScriptedEngine()
    yield engine
    engine.checking.set()
    engine.stop()


@pytest.fixture
def start(engine, tmp_path):
    started = []

    def start(self_check=None, unscored_task=None, **options):
        started.append(RunningSidecar(tmp_path, engine, self_check or {}, options, unscored_task))
        return started[-1]

    yield start
    for sidecar in started:
        sidecar.process.kill()
        sidecar.process.wait()


def test_no_request_reaches_an_engine_before_its_self_check_nor_after_a_restart(engine, start):
    engine.checking.clear()
    sidecar = start()
    for _ in range(2):
        assert [sidecar.wait(503).status(path) for path in (LIVE_PATH, CHECKED_PATH)] == [200, 503]
        with pytest.raises(openai.InternalServerError, match="has not passed its self-check"):
            sidecar.complete("hello")
        engine.checking.set()
        assert sidecar.wait().complete("hello").choices[0].text == "hello"
        engine.stop()
        sidecar.wait(503)
        engine.checking.clear()
        engine.start()


def test_a_slow_upload_does_not_reach_an_engine_that_restarted_meanwhile(engine, start):
    sidecar, body = start().wait(), b'{"prompt": "hello"}'
    with contextlib.closing(http.client.HTTPConnection(*sidecar.address, timeout=30)) as upload:
        upload.request("POST", "/v1/completions", body[:5], {"content-length": str(len(body))})
        eventually(lambda: re.search(r"pending_requests\S* 1", requests.get(f"{sidecar.url}/metrics").text))
        engine.checking.clear()
        engine.created = 2
        sidecar.wait(503)
        upload.send(body[5:])
        assert upload.getresponse().status == 503


def test_a_restart_between_two_looks_is_noticed_and_a_wrong_engine_ends_the_sidecar(engine, start):
    sidecar = start({"intervalSeconds": 3600}).wait()
    engine.says, engine.created = WRONG, 2
    result = sidecar.result()
    assert result["cause"] == "SelfCheckFailed"
    assert "prompt 1 of 1 is 1.000 away" in result["message"]


def test_the_tolerance_decides_on_a_near_tie(engine, start):
    engine.says = NEAR
    assert start().wait().status("/health") == 200
    assert "0.050 away" in start({"tolerance": 0.01}).result()["message"]


def test_a_device_that_goes_wrong_later_takes_no_traffic_until_it_recovers(engine, start):
    sidecar = start({"intervalSeconds": 1}).wait()
    engine.says = WRONG
    assert sidecar.wait(503).status(CHECKED_PATH) == 503
    engine.says = RIGHT
    assert sidecar.wait().outcomes() == {}


def test_a_busy_engine_stays_ready_and_a_hung_one_does_not(engine, start):
    sidecar = start({"intervalSeconds": 1, "timeoutSeconds": 1}).wait()
    engine.busy = True
    engine.checking.clear()
    seen = engine.generated
    while engine.generated < seen + 4:
        assert sidecar.status() == 200
        time.sleep(0.05)
    engine.busy = False
    sidecar.wait(503)


def test_a_busy_engine_that_is_slow_to_show_its_metrics_stays_ready(engine, start):
    sidecar = start({"intervalSeconds": 1, "timeoutSeconds": 2}).wait()
    engine.busy = True
    engine.checking.clear()
    eventually(lambda: engine.held)
    engine.metrics_seconds = 5.2
    until = time.monotonic() + 8
    while time.monotonic() < until:
        assert sidecar.status() == 200
        time.sleep(0.1)


def test_more_callers_than_the_soft_limit_of_open_files_leave_the_replica_ready(start):
    sidecar = start().wait()
    with contextlib.ExitStack() as callers:
        for _ in range(150):
            callers.enter_context(socket.create_connection(sidecar.address, timeout=30))
        assert sidecar.complete("hello", timeout=30).choices[0].text == "hello"
        assert sidecar.status() == 200


def test_a_redirect_leads_back_to_the_address_that_the_caller_used(start):
    url = start().wait().url
    answer = requests.post(f"{url}/v1/completions/", json={"prompt": "x"}, allow_redirects=False)
    assert (answer.status_code, answer.headers["location"]) == (307, "/v1/completions")


@pytest.mark.parametrize(
    ("target", "arrives_as"), [("/v1/a%2Fb?c=d%26e", "/v1/a%2Fb?c=d%26e"), ("*x", "/*x"), ("//x", "//x")]
)
def test_the_engine_gets_the_callers_request_and_nothing_of_an_earlier_one(engine, start, target, arrives_as):
    sidecar, body = start({"intervalSeconds": 3600}).wait(), json.dumps({"prompt": "x" * (2 << 20)})
    with contextlib.closing(http.client.HTTPConnection(*sidecar.address, timeout=30)) as caller:
        caller.request("POST", target, body, {"X-Name": b"caf\xe9", "Accept-Encoding": "br"})
        assert len(json.load(caller.getresponse())["choices"][0]["text"]) == 2 << 20
    assert engine.requestline.split()[1] == arrives_as
    names = {name.lower() for name in engine.headers}
    assert names == {"accept-encoding", "connection", "content-length", "host", "x-name"}
    assert engine.headers["accept-encoding"] == "br"


def test_failures_are_counted_wherever_the_engine_hides_them(start):
    sidecar = start().wait()
    forged = 'x\ndata: {"error"'
    assert [event.choices[0].text for event in sidecar.complete(forged, stream=True, max_tokens=2)] == [
        forged
    ] * 2
    for prompt in ("too long", "fault"):
        with pytest.raises(openai.BadRequestError):
            sidecar.complete(prompt)
    for prompt, message in (("fails", "internal server error"), ("breaks off", "engine has stopped")):
        with pytest.raises(openai.APIError, match=message):
            list(sidecar.complete(prompt, stream=True, max_tokens=1))
    eventually(lambda: sidecar.outcomes() == {"success": 1, "invalid": 1, "error": 3}, 10)


def test_the_limits_hold_and_a_caller_that_leaves_stops_its_generation(engine, start):
    sidecar = start(maxPendingRequests=1, maxRequestBytes=1024, requestTimeoutMilliseconds=3000).wait()
    with pytest.raises(openai.APIStatusError, match="maxRequestBytes"):
        sidecar.complete("x" * 2000)
    with sidecar.complete("on", stream=True, max_tokens=10**6) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            sidecar.complete("hello")
    eventually(lambda: engine.streams_ended == 1)
    with pytest.raises(openai.APIError, match="deadline of 3000 ms"):
        list(sidecar.complete("on", stream=True, max_tokens=10**6))
    assert sidecar.outcomes() == {"invalid": 1, "abandoned": 1, "rejected": 1, "error": 1}


def test_the_token_guards_every_route_and_follows_its_secret(engine, start, tmp_path):
    (tmp_path / "token").write_text("first\n")
    sidecar = start(tokenSecretRef={"name": "key"}).wait()
    with pytest.raises(openai.AuthenticationError):
        sidecar.complete("hello")
    assert requests.post(f"{sidecar.url}/tokenize", json={"prompt": "x"}).status_code == 401
    assert (sidecar.status("/v1/models"), sidecar.status("/metrics")) == (401, 200)
    sidecar.client.api_key = "first"
    assert sidecar.complete("hello").choices[0].text == "hello"
    assert "authorization" not in engine.headers

    (tmp_path / "token").write_text("second")
    eventually(
        lambda: requests.get(f"{sidecar.url}/v1/models", headers={"Authorization": "Bearer second"}).ok
    )


def test_a_stream_is_finished_after_sigterm_though_the_engine_has_stopped_listening(engine, start):
    sidecar = start().wait()
    stream = sidecar.complete("on", stream=True, max_tokens=60)
    next(stream)
    sidecar.process.terminate()
    sidecar.wait(503)
    engine.stop()
    assert len(list(stream)) == 59
    assert sidecar.process.wait(30) == 0


@pytest.mark.parametrize(
    ("artifact", "message"),
    [({"passed": False}, "failed its gate"), ({"target": "CPU"}, "not for CPU"), ({}, "no kernels.fxb")],
)
def test_an_artifact_that_must_not_be_served_is_refused(tmp_path, artifact, message):
    write_artifact(tmp_path, **artifact)
    with pytest.raises(Failure, match=message):
        require_language_model(tmp_path, simulate=False)


@pytest.mark.parametrize(
    ("task", "path", "body"),
    [
        ("Embedding", "/v1/embeddings", {"input": ["a"]}),
        ("Reranking", "/v1/score", {"text_1": "a", "text_2": ["b"]}),
    ],
)
def test_an_unscored_model_takes_traffic_only_while_its_probe_passes(engine, start, task, path, body):
    sidecar = start({"intervalSeconds": 1}, task).wait()
    assert len(requests.post(sidecar.url + path, json=body, timeout=30).json()["data"]) == 1
    engine.hears = 0
    sidecar.wait(503)
    assert requests.post(sidecar.url + path, json=body, timeout=30).status_code == 503
