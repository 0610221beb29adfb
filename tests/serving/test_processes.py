"""A server of several processes: one engine, one set of metrics, one budget, and one way to stop."""

import asyncio
import json
import os
import re
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

import pytest

from benchmarks.server.family import children_of, kibibytes
from benchmarks.server.faults import models
from benchmarks.server.faults.stopping import stop_under_load
from quantfleet_api.failures import Failure
from quantfleet_api.server import LIVE_PATH, PROCESSES_VARIABLE
from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.serving.processes.count import count_processes, wanted_processes
from quantfleet_runtime.serving.processes.turns import Turns
from quantfleet_runtime.serving.server import serve
from quantfleet_runtime.serving.settings import Settings
from tests.serving import artifacts
from tests.serving.mounted_secret import write_secret
from tests.serving.running import INFER, eventually, running, tokens
from tests.serving.test_memory import BUDGET, MIB, started
from tests.serving.test_tls import EXPIRY, Issued

TWO = {"env": {PROCESSES_VARIABLE: "2"}}
GOOD = {"text": "good"}


def front_of(server, starts=1):
    eventually(lambda: server.log().count("Process 1 is serving") == starts)
    eventually(lambda: server.metric("quantfleet_processes") == 2)
    [front] = children_of(server.process.pid)
    return front


def sockets_of(pid):
    """The local and the remote port of each. A listener's remote port is 0."""
    files = set()
    for file in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            files.add(str(file.readlink()))
    rows = [
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    ]
    return [(int(row[1][-4:], 16), int(row[2][-4:], 16)) for row in rows if f"socket:[{row[9]}]" in files]


def exists(pid):
    return Path(f"/proc/{pid}").exists()


@contextmanager
def connected_to(pid, server, connect=None):
    """A connection that the kernel gave to this process. Yields a function for requests on it."""

    def ask(path, body=None, **headers):
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()

    for _ in range(100):
        with closing(connect() if connect else HTTPConnection(server.http, timeout=60)) as connection:
            ask(LIVE_PATH)
            if (connection.port, connection.sock.getsockname()[1]) in sockets_of(pid):
                yield ask
                return
    pytest.fail("the process gets no connections")


@pytest.fixture(scope="module")
def two(words_artifact, tmp_path_factory):
    settings = {"workers": 1, "memoryLimit": 1024 * MIB, "maxPendingRequests": 4, "accessLog": True}
    with running(words_artifact, tmp_path_factory.mktemp("controls"), **settings, **TWO) as server:
        front_of(server)
        yield server


@pytest.fixture
def both(two):
    with (
        connected_to(two.process.pid, two) as owner,
        connected_to(front_of(two), two) as front,
    ):
        yield owner, front


def test_both_answer_through_one_engine_and_show_the_same_counts(two, both):
    before = two.outcomes().get("success", 0)
    two.take_runs()
    for ask in both:
        assert json.loads(ask("/predict", GOOD)[1])["label"] == "positive"
        status, text = ask(INFER, tokens(987654321))
        assert (status, "cannot run on these tensors" in text) == (400, True)
    assert two.take_runs().count([1, 2]) == 2, "only the owner's engine is watched"
    for ask in both:
        text = ask("/metrics")[1]
        assert float(re.search(r'requests_total{.*outcome="success".*} (.*)', text)[1]) == before + 2
        assert re.findall(r"engine_healthy{.*} (.*)", text) == ["1.0"]
    lines = [json.loads(line) for line in two.log().splitlines()]
    assert sum(line.get("status") == 400 and line["model"] == "model" for line in lines) == 2


def test_both_answer_over_grpc(two):
    assert {two.over_grpc() for _ in range(8)} == {"positive"}
    assert (started(two).grpc_port, 0) in sockets_of(front_of(two))


def test_the_budget_leaves_out_what_both_take_when_idle(two):
    free = 1024 * MIB - 1024 * (kibibytes(two.process.pid, "VmRSS") + kibibytes(front_of(two), "RssAnon"))
    assert two.metric(BUDGET) == pytest.approx(0.7 * free, abs=20 * MIB)


def test_no_more_batches_run_at_once_than_there_are_workers_and_the_queue_is_shared_out(two, both):
    two.take_runs()
    with ThreadPoolExecutor() as pool, connected_to(front_of(two), two) as second:
        with two.engine("hang"), connected_to(front_of(two), two) as third:
            asked = [pool.submit(ask, "/predict", GOOD) for ask in (*both, second)]
            two.wait_for_pending(3)
            assert third("/predict", GOOD)[0] == 429
            assert len(eventually(two.take_runs) + two.take_runs()) == 1
        assert [answer.result()[0] for answer in asked] == [200] * 3


def test_an_engine_that_fails_a_front_is_checked_and_fails_every_probe(two, both):
    with two.engine("fail"):
        assert both[1]("/predict", GOOD)[0] == 500
        eventually(lambda: [ask(LIVE_PATH)[0] for ask in both] == [503, 503])
        assert both[1]("/predict", GOOD)[0] == 503
    eventually(lambda: [ask(LIVE_PATH)[0] for ask in both] == [200, 200])


@pytest.mark.parametrize("taken", ["port", "grpc_port"])
def test_another_server_cannot_join_the_ports(two, words_artifact, monkeypatch, taken):
    monkeypatch.setenv(PROCESSES_VARIABLE, "2")
    ports = {"port": 0, "grpc_port": 0, taken: getattr(started(two), taken)}
    with pytest.raises(Failure, match="choose another"):
        serve(words_artifact, Settings("model", "r1", False, SelfCheck(), Server()), "127.0.0.1", **ports)


def test_a_front_asks_for_tls_and_the_token_too(start, words_artifact, tmp_path):
    issued = Issued(tmp_path)
    (tmp_path / "token").write_text("sesame")
    files = {
        "QUANTFLEET_TLS_FOLDER": str(write_secret(tmp_path / "secret", issued.keys)),
        "QUANTFLEET_TOKEN_FILE": str(tmp_path / "token"),
    }
    secrets = {"tls": {"secretRef": {"name": "tls"}}, "tokenSecretRef": {"name": "token"}}
    server = start(words_artifact, env=TWO["env"] | files, **secrets)
    front, trusting = front_of(server), ssl.create_default_context(cafile=issued.ca)
    with connected_to(front, server) as ask:
        assert ask("/predict", GOOD, Authorization="Bearer sesame")[0] == 403
    secure = partial(HTTPSConnection, server.addresses["https"], timeout=60, context=trusting)
    with connected_to(front, server, secure) as ask:
        statuses = [
            ask("/predict", GOOD, Authorization=f"Bearer {token}")[0] for token in ("sesame", "barley")
        ]
    assert statuses == [200, 401]
    assert server.metric(EXPIRY) == ssl.cert_time_to_seconds(
        issued.openssl("x509 -in tls.crt -noout -enddate")[9:-1]
    )


@pytest.mark.slow
def test_a_front_that_dies_is_replaced_only_by_one_that_passes_the_self_check_and_none_outlives_the_owner(
    start, tmp_path
):
    server = start(artifacts.words(tmp_path), **TWO)
    front = front_of(server)
    with connected_to(front, server) as ask:
        assert ask("/predict", GOOD)[0] == 200
    assert server.outcomes() == {"success": 1}

    tokenizer = tmp_path / "task" / "tokenizer.json"
    right = tokenizer.read_text()
    tokenizer.write_text(right.replace('"good"', '"fine"'))
    os.kill(front, signal.SIGKILL)
    eventually(lambda: "Replacing process 1 (self-check sample 1" in server.log())
    assert [server.post("/predict", json=GOOD).json()["label"] for _ in range(4)] == ["positive"] * 4
    assert server.metric("quantfleet_processes") == 1

    tokenizer.write_text(right)
    front = front_of(server, starts=2)
    with connected_to(front, server) as ask:
        assert ask("/predict", GOOD)[0] == 200
    assert server.outcomes() == {"success": 6}
    assert server.metric("quantfleet_process_restarts_total") >= 2

    server.process.kill()
    eventually(lambda: not _is_listening(server))


def _is_listening(server):
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", started(server).port), 60):
        return True
    return False


@pytest.mark.slow
def test_a_front_that_hangs_is_replaced(start, words_artifact):
    server = start(words_artifact, selfCheck={"timeoutSeconds": 5}, **TWO)
    front = front_of(server)
    os.kill(front, signal.SIGSTOP)
    try:
        eventually(lambda: "Replacing process 1 (timed out" in server.log())
        assert not exists(front)
    finally:
        if exists(front):
            os.kill(front, signal.SIGKILL)


@pytest.mark.slow
def test_sigterm_fails_no_call_in_any_process(start, tmp_path):
    wide = models.wide(tmp_path)
    first, second = start(wide, **TWO), start(wide)
    front = front_of(first)
    outcomes = asyncio.run(stop_under_load(started(first), started(second), 8))
    assert [set(counts) for counts in outcomes.values()] == [{"OK"}] * 3
    assert (first.process.returncode, exists(front)) == (0, False)
    assert first.log().count("Stopping, after") == 2
    assert '"error"' not in first.log()


def test_the_owner_stays_until_a_front_has_answered_what_it_holds(start, words_artifact):
    server = start(words_artifact, **TWO)
    with connected_to(front_of(server), server) as ask, ThreadPoolExecutor() as pool:
        with server.engine("hang"):
            asked = pool.submit(ask, "/predict", GOOD)
            server.wait_for_pending(1)
            server.process.terminate()
            eventually(lambda: not _is_listening(server))
        assert asked.result()[0] == 200
    assert server.process.wait(60) == 0


def test_auto_takes_a_process_for_each_cpu_that_memory_has_room_for():
    def count(cpus, mib):
        return count_processes("auto", cpus, mib and mib * MIB, 100 * MIB, 32 * MIB)

    assert [count(1, None), count(8, None), count(8, 256), count(8, 1024), count(8, 8192)] == [1, 8, 1, 2, 8]


def test_more_processes_than_memory_has_room_for_are_refused_with_a_limit_that_has():
    with pytest.raises(Failure, match="has room for 2") as refused:
        count_processes(4, 8, 1024 * MIB, 100 * MIB, 32 * MIB)
    advised = int(re.search(r"(\d+)Mi", refused.value.message)[1])
    assert count_processes(4, 8, advised * MIB, 100 * MIB, 32 * MIB) == 4


@pytest.mark.parametrize("text", ["0", "many", "2.5", "1000"])
def test_a_count_that_is_none_is_refused(monkeypatch, text):
    monkeypatch.setenv(PROCESSES_VARIABLE, text)
    with pytest.raises(Failure, match="set it to auto, or from 1 to"):
        wanted_processes()


def test_a_worker_that_asks_again_at_once_goes_after_one_that_was_waiting():
    turns, order = Turns(1), []

    def wait():
        with turns.take():
            order.append("waiting")

    with turns.take():
        threading.Thread(target=wait).start()
        eventually(lambda: turns._waiting)
    with turns.take():
        order.append("again")
    assert order == ["waiting", "again"]
