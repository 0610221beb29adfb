"""gRPC on the wire: grpcio's client where it can be made to misbehave, and bare HTTP/2 where it cannot."""

import asyncio
import signal
import socket
import struct
from collections import Counter
from contextlib import asynccontextmanager
from urllib.parse import unquote

import grpc
import numpy as np
import pytest
from httpunk.asyncio import H2ClientProtocol

from benchmarks.server.family import kibibytes
from benchmarks.server.faults import callers, models
from quantfleet_runtime.serving.grpc.messages import MESSAGES, SERVICE
from tests.serving.running import eventually, running

MIB = 1 << 20
HELD = "quantfleet_request_memory_bytes"
SMALL = models.over_grpc(1, 1)
GRPC = {"content-type": "application/grpc", "te": "trailers"}
CODES = {code.value[0]: code.name for code in grpc.StatusCode}
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"memoryLimit": 256 * MIB, "maxRequestBytes": 8 * MIB, "requestTimeoutMilliseconds": 5000}
    with running(models.wide(tmp_path_factory.mktemp("w")), tmp_path_factory.mktemp("c"), **settings) as ours:
        yield ours
        assert "Traceback" not in ours.log()
        assert "Error" not in ours.log()


def port(server):
    return int(server.grpc.split(":")[1])


def channel(server, **more):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    return grpc.insecure_channel(server.grpc, [*options, ("grpc.use_local_subchannel_pool", 1)], **more)


def refusal(server, message, method=callers.MODEL_INFER, **more):
    with channel(server, **more) as opened, pytest.raises(grpc.RpcError) as refused:
        opened.unary_unary(method)(message, timeout=60)
    return refused.value.code().name, refused.value.details()


def framed(message, size=None, compressed=False):
    return struct.pack(">?I", compressed, len(message) if size is None else size) + message


@asynccontextmanager
async def bare(server):
    transport, protocol = await asyncio.get_running_loop().create_connection(
        lambda: H2ClientProtocol(authority=server.grpc, scheme="http"), "127.0.0.1", port(server)
    )
    try:
        yield await protocol.ready()
    finally:
        await protocol.aclose()
        transport.abort()


async def outcome(connection, body, headers=GRPC, method=callers.MODEL_INFER):
    response = await connection.request("POST", method, headers=headers, body=body)
    await response.read()
    status = response.trailers or response.headers
    return response.status, CODES[int(status["grpc-status"])], unquote(status.get("grpc-message", b""))


async def stalling(start):
    yield start
    await asyncio.Future()


def once(server, *arguments):
    async def ask():
        async with bare(server) as connection:
            return await outcome(connection, *arguments)

    return asyncio.run(ask())


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_message_is_answered_like_a_plain_one_and_bounded_as_it_unpacks(server, compression):
    message = models.over_grpc(1, 1) + MESSAGES["ModelInferRequest"](id="x" * 9000).SerializeToString()
    with channel(server) as opened:
        infer = opened.unary_unary(callers.MODEL_INFER)
        assert infer(message, compression=compression) == infer(message)
    query = MESSAGES["ModelReadyRequest"](name="x" * 9000).SerializeToString()
    assert refusal(server, query, f"/{SERVICE}/ModelReady", compression=compression)[0] == "NOT_FOUND"
    for method in (callers.MODEL_INFER, f"/{SERVICE}/ServerLive"):
        code, details = refusal(server, bytes(9 * MIB), method, compression=compression)
        assert (code, "send less at a time" in details) == ("INVALID_ARGUMENT", True)


def test_an_answer_of_many_pieces_arrives_whole(server):
    with channel(server) as opened:
        one, many = (
            MESSAGES["ModelInferResponse"].FromString(opened.unary_unary(callers.MODEL_INFER)(message))
            for message in (SMALL, models.over_grpc(33, 1))
        )
    assert many.raw_output_contents[0] == one.raw_output_contents[0] * 33
    assert len(many.raw_output_contents[0]) > 4 * MIB


def test_a_refusal_says_why_in_any_script(server):
    message = MESSAGES["ModelInferRequest"](model_name="모델 100%41").SerializeToString()
    assert refusal(server, message) == ("NOT_FOUND", "there is no model '모델 100%41'; this is 'model'")
    code, details = refusal(server, b"", f"/{SERVICE}/RepositoryIndex")
    assert (code, "ModelInfer" in details) == ("UNIMPLEMENTED", True)
    code, details = refusal(server, bytes(9 * MIB))
    assert (code, "maxRequestBytes" in details) == ("RESOURCE_EXHAUSTED", True)


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (None, GRPC, (200, "INVALID_ARGUMENT", "no message")),
        (framed(SMALL)[:4], GRPC, (200, "INVALID_ARGUMENT", "no message")),
        (framed(SMALL)[:-1], GRPC, (200, "INVALID_ARGUMENT", "one whole message")),
        (framed(SMALL) * 2, GRPC, (200, "INVALID_ARGUMENT", "one whole message")),
        ([framed(SMALL)] * 2, GRPC, (200, "INVALID_ARGUMENT", "one whole message")),
        (framed(SMALL, compressed=True), GRPC, (200, "UNIMPLEMENTED", "gzip or deflate")),
        (
            framed(SMALL, compressed=True),
            GRPC | {"grpc-encoding": "gzip"},
            (200, "INVALID_ARGUMENT", "decomp"),
        ),
        (framed(SMALL), {"content-type": "application/json"}, (415, "INVALID_ARGUMENT", "send REST to")),
        (framed(SMALL), GRPC | {"grpc-timeout": "1n"}, (200, "DEADLINE_EXCEEDED", "deadline")),
        (framed(SMALL), GRPC | {"grpc-timeout": "99999999H", "grpc-encoding": "zstd"}, (200, "OK", "")),
        ([bytes([byte]) for byte in framed(SMALL)], GRPC, (200, "OK", "")),
    ],
)
def test_a_call_is_read_by_its_framing(server, body, headers, expected):
    status, code, details = once(server, body, headers)
    assert (status, code) == expected[:2]
    assert expected[2] in details
    eventually(lambda: server.metric(HELD) == 0)


def test_a_caller_that_gives_up_frees_its_place_with_no_deadline(start, tmp_path):
    server = start(models.wide(tmp_path), requestTimeoutMilliseconds=600_000)
    with server.engine("hang"):
        with channel(server) as opened:
            calls = [opened.unary_unary(callers.MODEL_INFER).future(SMALL) for _ in range(3)]
            server.wait_for_pending(3)
            calls[0].cancel()
            server.wait_for_pending(2)
        server.wait_for_pending(0)
    assert server.outcomes() == {"abandoned": 3}


def test_a_burst_of_refused_calls_spares_those_that_were_taken_on_its_connection(start, tmp_path):
    server = start(models.pictures(tmp_path), maxPendingRequests=16, requestTimeoutMilliseconds=120_000)
    message = models.over_grpc(1, *models.PIXELS)
    with channel(server) as opened:
        with server.engine("hang"):
            calls = [opened.unary_unary(callers.MODEL_INFER).future(message) for _ in range(400)]
            eventually(lambda: sum(call.done() for call in calls) >= 384)
        assert Counter(call.code().name for call in calls) == {"OK": 16, "RESOURCE_EXHAUSTED": 384}


def test_a_burst_of_cancelled_calls_spares_another_on_its_connection(start, tmp_path):
    server = start(models.wide(tmp_path), requestTimeoutMilliseconds=120_000)
    with channel(server) as opened:
        infer = opened.unary_unary(callers.MODEL_INFER)
        with server.engine("hang"):
            patient = infer.future(SMALL)
            server.wait_for_pending(1)
            server.process.send_signal(signal.SIGSTOP)  # As a CPU limit stops it, so that all arrive at once.
            ends = {call.code().name for call in [infer.future(SMALL, timeout=0.2) for _ in range(100)]}
            server.process.send_signal(signal.SIGCONT)
        assert (ends, patient.code().name) == ({"DEADLINE_EXCEEDED"}, "OK")


def test_a_cancelled_calls_message_is_freed_at_once(start, tmp_path):
    server = start(models.pictures(tmp_path), memoryLimit=1024 * MIB)
    message, before = models.over_grpc(12, *models.PIXELS), kibibytes(server.process.pid, "VmRSS")
    with channel(server) as opened:
        for count in range(1, 31):
            with server.engine("hang"):
                call = opened.unary_unary(callers.MODEL_INFER).future(message)
                eventually(lambda: server.metric("quantfleet_pending_request_bytes") == len(message))
                call.cancel()
                eventually(lambda count=count: server.outcomes() == {"abandoned": count})
    assert 1024 * (kibibytes(server.process.pid, "VmHWM") - before) < 15 * len(message)


def test_large_metadata_hides_no_token_after_it(start, tmp_path):
    (tmp_path / "token").write_text("sesame")
    files = {"QUANTFLEET_TOKEN_FILE": str(tmp_path / "token")}
    server = start(models.wide(tmp_path / "model"), env=files, tokenSecretRef={"name": "token"})
    for size in range(17_000, 60_000, 2_000):
        metadata = [("baggage", "x" * size), ("authorization", "Bearer sesame")]
        with channel(server) as opened:
            assert opened.unary_unary(callers.MODEL_INFER).future(SMALL, 60, metadata).code().name == "OK"


@pytest.mark.slow
def test_answers_that_queue_on_a_slow_link_outlast_the_renewal_and_the_deadline(server):
    class Slow(callers.Service):
        async def copy(self, source, sink):
            while data := await source.read(1 << 16):
                sink.write(data)
                await asyncio.sleep(len(data) / MIB)

    async def scenario():
        wide = (("grpc.http2.lookahead_bytes", 8 * MIB),)
        async with Slow(port(server)).listening() as front, callers.channel(front, options=wide) as opened:
            return await asyncio.gather(*(opened.unary_unary(callers.MODEL_INFER)(SMALL) for _ in range(120)))

    assert {len(answer) >> 10 for answer in asyncio.run(scenario())} == {128}


@pytest.mark.slow
def test_a_stalled_call_is_still_timed_while_the_server_stops(start, tmp_path):
    server = start(models.wide(tmp_path), requestTimeoutMilliseconds=5000)

    async def scenario():
        async with bare(server) as connection:
            stalled = asyncio.create_task(outcome(connection, stalling(b"\0")))
            assert await outcome(connection, framed(SMALL)) == (200, "OK", "")
            server.process.terminate()
            return await stalled

    assert asyncio.run(scenario())[1] == "DEADLINE_EXCEEDED"
    assert server.process.wait(30) == 0


@pytest.mark.slow
def test_stalled_calls_hold_up_nothing_on_their_own_connection_and_end_with_a_reason(server):
    async def scenario():
        async with bare(server) as connection:
            starts = [b"\0", framed(bytes(MIB - 1), MIB), framed(b"", 7 * MIB)]
            stalled = [asyncio.create_task(outcome(connection, stalling(start))) for start in starts * 4]
            await asyncio.to_thread(eventually, lambda: server.metric(HELD) > 4 * MIB)
            assert await outcome(connection, framed(SMALL)) == (200, "OK", "")
            return await asyncio.gather(*stalled)

    ends = asyncio.run(scenario())
    assert {code for _, code, _ in ends} <= {"DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
    assert "too slow to arrive" in ends[0][2]
    eventually(lambda: server.metric(HELD) == 0)
    assert "error" not in server.outcomes(), "a rollout would blame the revision"


@pytest.mark.slow
def test_connections_are_renewed_without_a_failed_call(server):
    class Counting(callers.Service):
        connections = 0

        async def _connect(self, reader, writer):
            self.connections += 1
            await super()._connect(reader, writer)

    async def scenario():
        outcomes, service = Counter(), Counting(port(server))
        async with service.listening() as front, callers.channel(front) as opened:

            async def call(message):
                while service.connections < 3:
                    await opened.unary_unary(callers.MODEL_INFER)(message, timeout=60)
                    outcomes[len(message)] += 1

            await asyncio.gather(*(call(message) for message in [SMALL, models.over_grpc(8, 1)] * 2))
        return outcomes

    assert len(asyncio.run(scenario())) == 2


@pytest.mark.slow
def test_a_connection_that_is_silent_or_speaks_another_protocol_is_closed(server):
    noise = np.random.default_rng(0).bytes(1 << 16)
    sent = [b"", PREFACE, b"GET / HTTP/1.1\r\nHost: model\r\n\r\n", PREFACE + noise]
    connections = [socket.create_connection(("127.0.0.1", port(server)), 60) for _ in sent]
    for connection, data in zip(connections, sent, strict=True):
        connection.sendall(data)
    for connection in connections:
        with connection:
            assert len(connection.makefile("rb").read()) < 200
    eventually(lambda: server.metric(HELD) == 0)
