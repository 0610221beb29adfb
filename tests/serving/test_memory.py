"""Large, slow and stalled callers. The limit is read from a stand-in for the cgroup, and not enforced."""

import asyncio
import socket
import struct
import zlib
from collections import Counter
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton

from benchmarks.server.faults import callers, models
from benchmarks.server.faults.stopping import Started, stop_under_load
from tests.serving.artifacts import colours, picture
from tests.serving.running import eventually, running

MIB = 1 << 20
HELD = "quantfleet_request_memory_bytes"
BUDGET = "quantfleet_request_memory_budget_bytes"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return models.wide(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def limited(wide, tmp_path_factory):
    settings = {"memoryLimit": 256 * MIB, "maxRequestBytes": 8 * MIB, "maxPendingRequests": 16, "workers": 1}
    with running(wide, tmp_path_factory.mktemp("controls"), **settings) as server:
        yield server


def started(server):
    return Started(server.process, *(int(address.split(":")[1]) for address in (server.http, server.grpc)))


def sent(stack, server, request):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", started(server).port), 60))
    connection.sendall(request)
    return connection


def status(connection):
    return int(connection.recv(12)[9:])


def ask(server, request):
    with ExitStack() as stack:
        return status(sent(stack, server, request))


def call(server, message):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.grpc, options) as channel:
        try:
            channel.unary_unary(callers.MODEL_INFER)(message, timeout=60)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_a_picture_that_would_pass_the_limit_is_refused_from_its_header_and_a_smaller_one_is_not(
    start, tmp_path
):
    server = start(colours(tmp_path), memoryLimit=512 * MIB)
    huge = bytearray(models.picture("RGBA", 8))
    huge[16:24] = struct.pack(">II", 8900, 8900)
    huge[29:33] = struct.pack(">I", zlib.crc32(huge[12:29]))
    refused = server.post("/predict", data=bytes(huge))
    assert refused.status_code == 413
    assert "8900 x 8900" in refused.json()["error"]
    assert "scale it down, or raise serving.resources.limits.memory" in refused.json()["error"]
    assert server.post("/predict", data=picture("blue", "JPEG", (4000, 3000))).json()["label"] == "blue"
    assert server.post("/predict", data=b"no picture").status_code == 400
    assert (server.outcomes(), server.metric(HELD)) == ({"success": 1, "invalid": 2}, 0)


def test_an_answer_that_could_never_fit_is_refused_before_the_model_runs(limited):
    limited.take_runs()
    assert ask(limited, models.over_rest(4096, 1)) == 413
    assert call(limited, models.over_grpc(4096, 1)) == "INVALID_ARGUMENT"
    assert limited.take_runs() == []


def test_grpc_refuses_under_a_limit_what_it_does_without(limited):
    before = limited.outcomes()
    assert call(limited, bytes(9 * MIB)) == "RESOURCE_EXHAUSTED"
    assert limited.outcomes() == before
    assert [call(limited, message) for message in (b"\xff", b"")] == ["INVALID_ARGUMENT", "NOT_FOUND"]
    assert call(limited, b"\x2a\x00" * (3 * MIB)) == "INVALID_ARGUMENT", "three million empty inputs"
    assert started(limited).peak_mib() < 256


def test_a_large_raw_grpc_message_is_answered_like_a_small_one(start, tmp_path):
    server, pixels = start(colours(tmp_path)), np.random.default_rng(0).random((2000, 3, 8, 8), np.float32)
    given = triton.InferInput("pixels", pixels.shape, "FP32").set_data_from_numpy(pixels)
    with triton.InferenceServerClient(server.grpc) as client:
        logits = client.infer("model", [given]).as_numpy("logits")
    np.testing.assert_allclose(logits, pixels.mean(axis=(2, 3)), rtol=1e-5)


@pytest.mark.slow
def test_unread_answers_stay_within_the_limit_and_make_way(limited):
    request = models.over_rest(64, 1)
    with ExitStack() as stack:
        statuses = Counter(status(sent(stack, limited, request)) for _ in range(40))
        assert statuses.keys() <= {200, 429}
        assert 8 * MIB <= limited.metric(HELD) <= limited.metric(BUDGET)
        assert ask(limited, models.over_rest(1, 1)) == 200
        eventually(lambda: call(limited, models.over_grpc(64, 1)) == "OK")
    eventually(lambda: limited.metric(HELD) == 0)
    assert started(limited).peak_mib() < 256


@pytest.mark.slow
def test_stalled_and_large_grpc_calls_stay_within_the_limit_and_block_nobody(limited):
    port, large = started(limited).grpc_port, models.over_grpc(1, 2 * MIB - 100)

    async def scenario():
        outcomes = Counter()
        bad = [callers.silent_grpc(port, None) for _ in range(24)]
        bad += [callers.silent_grpc(port, models.over_grpc(16, 1)) for _ in range(4)]
        bad += [callers.unary([port], large, outcomes, pause=60) for _ in range(24)]
        tasks = [asyncio.create_task(caller) for caller in bad]
        await asyncio.to_thread(eventually, lambda: outcomes.total() == 24)
        await asyncio.to_thread(eventually, lambda: call(limited, models.over_grpc(1, 1)) == "OK")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return outcomes

    assert asyncio.run(scenario()).keys() <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
    eventually(lambda: limited.metric(HELD) == 0)
    assert started(limited).peak_mib() < 256


def test_stalled_bodies_take_no_place_in_the_queue_and_lose_their_bytes_to_others(start, wide):
    server = start(wide, maxPendingRequests=2, maxRequestBytes=1024)
    with ExitStack() as stack:
        stalled = [sent(stack, server, models.post(bytes(1024))[:-1]) for _ in range(7)]
        server.wait_for_pending(7)
        assert ask(server, models.over_rest(1, 1)) == 200
        stalled.append(sent(stack, server, models.post(bytes(1024))[:-1]))
        eventually(lambda: server.metric("quantfleet_pending_request_bytes") == 8 * 1023)
        eventually(lambda: ask(server, models.over_rest(1, 1)) == 200)
        assert server.outcomes()["abandoned"] == 1, "one made enough room"
    assert "error" not in server.outcomes(), "a rollout would blame the revision"
    assert server.metric("quantfleet_abandoned_wait_seconds_count") == 0


@pytest.mark.slow
def test_with_room_to_spare_a_caller_that_moves_nothing_is_dropped_in_the_end(start, wide):
    server = start(wide, requestTimeoutMilliseconds=5000)
    with ExitStack() as stack:
        half_head = sent(stack, server, b"POST /predict HTTP/1.1\r\nHost: mod")
        unread = sent(stack, server, models.over_rest(64, 1))
        refused = sent(stack, server, b"POST /nowhere HTTP/1.1\r\nContent-Length: 9\r\n\r\n1")
        assert (status(unread), status(refused)) == (200, 404)
        assert server.metric(HELD) > 8 * MIB
        assert status(half_head) == 408
        eventually(lambda: server.metric(HELD) == 0)
        assert len(refused.makefile("rb").read()) < 1000, "it was closed"


@pytest.mark.slow
def test_sigterm_fails_no_call_by_either_protocol(start, wide, limited):
    first = start(wide)
    outcomes = asyncio.run(stop_under_load(started(first), started(limited), 4))
    assert [set(counts) for counts in outcomes.values()] == [{"OK"}] * 3
    assert (first.process.returncode, "Traceback" in first.log()) == (0, False)
