"""What stands in front of uvicorn, with the bytes of a connection cut at every place."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.connection import MAX_HEAD_BYTES, Connection, Connections
from tests.serving.running import tokens

OFFER = b"Connection: Upgrade\r\nUpgrade: h2c\r\nX-Empty: \r\nupgrade: other\r\n"
DECLINED = b"Connection: Upgrade\r\nX-Empty: \r\n"


def post(body, more=b""):
    return b"POST /predict HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s" % (more, len(body), body)


class Ends(asyncio.Protocol):
    """Both ends of a `Connection`: what it passes on, and what it writes itself."""

    def __init__(self, *reads, refusal=None, budget=None):
        self.passed, self.written, self.closed = b"", b"", False
        connection = Connection(Connections(lambda **_: self, refusal, budget or Budget(20)))
        connection.connection_made(self)
        for data in reads:
            connection.data_received(data)

    def data_received(self, data):
        self.passed += data

    def write(self, data):
        self.written += data

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed


def test_only_the_offer_of_an_upgrade_is_left_out_wherever_the_bytes_are_cut():
    like_a_head = b"x\r\nUpgrade: h2c\r\n\r\ny"
    sent, wanted = (post(like_a_head) + post(like_a_head, more) * 2 for more in (OFFER, DECLINED))
    for cut in range(1, len(sent)):
        assert Ends(sent[:cut], sent[cut:]).passed == wanted, cut
    assert Ends(*(bytes([byte]) for byte in sent)).passed == wanted


def test_trailers_that_never_end_are_refused():
    start = b"POST /predict HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nX-Filler: "
    assert not Ends(start, b"x" * MAX_HEAD_BYTES).closed
    ends = Ends(start, b"x" * MAX_HEAD_BYTES, b"x")
    assert (ends.written[:12], ends.closed) == (b"HTTP/1.1 431", True)


def test_a_tunnel_is_refused():
    ends = Ends(b"CONNECT localhost:1 HTTP/1.1\r\n\r\n")
    assert (ends.passed, ends.written[:12], ends.closed) == (b"", b"HTTP/1.1 400", True)


@pytest.mark.parametrize(
    "reads",
    [
        [post(b"{}") * 2],
        [post(b"{}")[:-1], b"}"],
        [post(b"{}")[:-1], b"}", post(b"{}")],
        [post(b"{}", b"Connection: close\r\n")],
        [post(b"{}") + b"\0"],
    ],
    ids=["pipelined", "in parts", "after one that is unanswered", "the last", "malformed"],
)
def test_only_a_whole_request_on_an_idle_connection_is_refused_early(reads):
    early = Ends(post(b"{}"), post(b"{}"), refusal=lambda _: b"no")
    assert (early.passed, early.written) == (b"", b"nono")
    ends = Ends(*reads, refusal=lambda _: b"no")
    assert (ends.passed, ends.written) == (b"".join(reads), b"")


def test_a_connection_that_was_answered_is_refused_early_and_stays_usable(start, words_artifact):
    server = start(words_artifact, maxPendingRequests=1)

    def ask():
        connection.sendall(post(b'{"text": "good"}'))
        reply = b""
        while not reply.endswith(b"}"):
            reply += connection.recv(4096)
        head, _, body = reply.partition(b"\r\n\r\n")
        return int(head.split()[1]), next(iter(json.loads(body))), b"\r\ndate: " in head

    host, port = server.http.split(":")
    with socket.create_connection((host, int(port)), 60) as connection, ThreadPoolExecutor(1) as callers:
        assert ask() == (200, "label", True)
        with server.engine("hang"):
            taken = callers.submit(server.post, json=tokens(3))
            server.wait_for_pending(1)
            assert ask() == (429, "error", False), "uvicorn would have added a date"
        assert taken.result().ok
        assert ask() == (200, "label", True)
    assert server.outcomes() == {"success": 3, "rejected": 1}


def test_half_sent_heads_are_in_the_budget_and_make_way_for_others():
    budget, half = Budget(20, 32 << 20, lambda: 0), b"POST /predict HTTP/1.1\r\nX: " + b"x" * 60_000
    all_ends = [Ends(half, budget=budget) for _ in range(200)]
    assert (all_ends[0].written, all_ends[-1].written[:12]) == (b"", b"HTTP/1.1 429")
    assert budget.total / 2 < budget.held <= budget.total
    budget.tick(2)
    assert Ends(half, b"\r\n\r\n", budget=budget).passed == half + b"\r\n\r\n"
    assert [ends.written[:12] for ends in all_ends].count(b"HTTP/1.1 408") == 1
