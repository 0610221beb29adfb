import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
import requests

from tests.serving.running import INFER, eventually, tokens

pytestmark = pytest.mark.slow


def test_a_full_queue_refuses_at_once_and_loses_nothing_that_it_took(start, words_artifact):
    server = start(words_artifact, maxPendingRequests=3)
    assert server.outcomes() == {}, "a self-check is no request"
    with ThreadPoolExecutor(3) as callers:
        with server.engine("hang"):
            taken = [callers.submit(server.post, json=tokens(3)) for _ in range(3)]
            server.wait_for_pending(3)
            refused = server.post(json=tokens(3))
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert server.over_grpc() == "RESOURCE_EXHAUSTED"
            assert server.get("/v2/health/ready").ok
        assert [response.result().status_code for response in taken] == [200] * 3
    assert server.outcomes() == {"success": 3, "rejected": 2}
    assert server.metric("quantfleet_request_duration_seconds_count") == 3
    assert server.metric("quantfleet_queue_duration_seconds_count") == 3
    assert server.metric("quantfleet_batch_size_sum") == 3
    assert server.metric("quantfleet_compute_duration_seconds_sum") > 0


def test_a_refused_callers_connection_stays_usable(start, words_artifact):
    server = start(words_artifact, maxPendingRequests=1)

    def ask(path, text):
        connection.request("POST", path, json.dumps({"text": text}))
        response = connection.getresponse()
        headers = {name: value for name, value in response.getheaders() if name != "date"}
        return response.status, headers, json.load(response)

    with closing(HTTPConnection(server.http, timeout=60)) as connection, ThreadPoolExecutor(1) as callers:
        for _ in range(2):
            with server.engine("hang"):
                taken = callers.submit(server.post, json=tokens(3))
                server.wait_for_pending(1)
                paths = (INFER, "/predict", "/v2/models/model/versions/1/infer")
                first, *others = (ask(path, "bad " * 100_000) for path in paths)
                assert (first[0], others) == (429, [first, first])
            assert taken.result().ok
            assert ask(INFER, "good")[2]["label"] == "positive"
    assert server.outcomes() == {"success": 4, "rejected": 6}


def test_pending_bodies_are_bounded_in_bytes_too(start, words_artifact):
    server = start(words_artifact, maxRequestBytes=1024)
    request = {"text": "x" * 1000}
    with ThreadPoolExecutor(8) as callers:
        with server.engine("hang"):
            taken = [callers.submit(server.post, json=request) for _ in range(8)]
            eventually(lambda: server.metric("quantfleet_pending_request_bytes") > 8000)
            assert server.post(json=request).status_code == 429
        assert all(response.result().ok for response in taken)
    assert server.post(json=request).ok


def test_a_request_past_its_deadline_is_an_error_and_is_not_run(start, words_artifact):
    server = start(words_artifact, requestTimeoutMilliseconds=500, workers=1)
    server.take_runs()
    with server.engine("hang"):
        late = server.post(json=tokens(3))
        assert (late.status_code, "500 ms" in late.json()["error"]) == (504, True)
        impatient = server.post(json=tokens(3) | {"parameters": {"timeout": 20_000}})
        assert (impatient.status_code, "20 ms" in impatient.json()["error"]) == (504, True)
        assert server.over_grpc() == "DEADLINE_EXCEEDED"
    assert server.outcomes() == {"error": 2, "abandoned": 1}, "the caller's own deadline is not the server's"
    eventually(lambda: server.post(json=tokens(3, 3)).ok)
    assert {tuple(shape) for shape in server.take_runs()[1:]} == {(1, 2)}


def test_a_grpc_callers_own_deadline_frees_its_place(words):
    with words.engine("hang"):
        assert words.over_grpc(client_timeout=0.3) == "DEADLINE_EXCEEDED"
        words.wait_for_pending(0)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_stopping_finishes_what_is_pending(start, words_artifact, stop):
    server = start(words_artifact)
    with ThreadPoolExecutor(2) as callers:
        with server.engine("hang"):
            rest, grpc = callers.submit(server.post, json=tokens(3)), callers.submit(server.over_grpc)
            server.wait_for_pending(2)
            server.process.send_signal(stop)
            eventually(lambda: "Stopping" in server.log())
            time.sleep(0.3)
        assert (rest.result().status_code, grpc.result()) == (200, "positive")
    assert server.process.wait(30) == 0
    assert "Traceback" not in server.log()


def test_after_sigterm_late_requests_are_answered_and_sent_elsewhere(start, words_artifact):
    server = start(words_artifact)
    server.process.terminate()
    eventually(lambda: server.get("/v2/health/ready").status_code == 503)
    response = server.post(json=tokens(3))
    assert (response.status_code, response.headers["Connection"]) == (200, "close")
    assert server.process.wait(30) == 0
    with pytest.raises(requests.ConnectionError):
        server.get("/v2/health/live")


def test_a_grpc_callers_own_deadline_is_not_the_servers_error(start, words_artifact):
    server = start(words_artifact, workers=1)
    with server.engine("hang"):
        # On a busy machine a call may expire before it arrives.
        eventually(lambda: server.over_grpc(client_timeout=0.3) == "DEADLINE_EXCEEDED" and server.outcomes())
        server.wait_for_pending(0)
    assert server.outcomes().keys() == {"abandoned"}
    assert server.metric("quantfleet_abandoned_wait_seconds_count") == server.outcomes()["abandoned"]
