import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc as triton

from tests.serving.mounted_secret import write_secret
from tests.serving.running import INFER, eventually, tokens

SHOP = {"headers": {"authorization": "Bearer hunter2"}}


def entries(server, count):
    def found():
        lines = [json.loads(line) for line in server.log().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["logger"].endswith(".access")]

    eventually(lambda: len(found()) >= count)
    return found()


def summary(entry):
    return entry["caller"], entry["method"], entry["route"], entry["status"]


@pytest.mark.parametrize("limit", [{}, {"memoryLimit": 1 << 30}])
def test_each_request_is_logged_by_its_callers_name_and_with_none_of_its_words(
    start, words_artifact, tmp_path, limit
):
    env = {"QUANTFLEET_TOKEN_FILE": str(write_secret(tmp_path, {"shop": "hunter2", "batch": "hunter3"}))}
    secret = {"name": "callers", "allKeys": True}
    server = start(words_artifact, env=env, tokenSecretRef=secret, accessLog=True, **limit)
    server.get("/metrics")
    server.get("/v2/health/ready")
    with triton.InferenceServerClient(server.grpc) as client:
        client.is_server_ready()
    server.post("/predict?key=hunter4", json={"text": "hunter5"}, **SHOP)
    server.post(json=tokens(3), headers={"authorization": "Bearer hunter6"})
    server.post("/v2/models/model/versions/hunter7/infer", json=tokens(3), **SHOP)
    server.get("/v2/models/hunter8", **SHOP)
    server.over_grpc(headers={"authorization": "Bearer hunter3"})
    server.over_grpc(headers={"authorization": "Bearer hunter9"})
    with server.engine("hang"):
        server.over_grpc(client_timeout=1, **SHOP)
        *logged, given_up = entries(server, 7)
    assert [summary(entry) for entry in logged] == [
        ("shop", "POST", "/predict", 200),
        (None, "POST", INFER, 401),
        ("shop", "POST", INFER, 404),
        ("shop", "GET", None, 404),
        ("batch", "gRPC", "ModelInfer", "OK"),
        (None, "gRPC", "ModelInfer", "UNAUTHENTICATED"),
    ]
    assert (given_up["caller"], given_up["status"]) in {("shop", "CANCELLED"), ("shop", "DEADLINE_EXCEEDED")}
    assert {(entry["peer"], entry["revision"]) for entry in logged} == {("127.0.0.1", "r1")}
    assert "hunter" not in server.log()


def test_a_request_that_a_full_queue_refuses_is_logged(start, words_artifact):
    server = start(words_artifact, accessLog=True, maxPendingRequests=1)
    with ThreadPoolExecutor(1) as pool, server.engine("hang"):
        pool.submit(server.post, json=tokens(3))
        eventually(lambda: server.metric("quantfleet_pending_requests") == 1 and server.take_runs())
        assert server.post().status_code == 429
    assert [summary(entry) for entry in entries(server, 2)] == [(None, "POST", INFER, s) for s in (429, 200)]


def test_no_request_is_logged_unless_that_is_asked_for(words):
    assert words.post(json=tokens(3)).ok
    assert words.over_grpc() == "positive"
    assert entries(words, 0) == []
