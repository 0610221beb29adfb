import asyncio
import os
import re
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import requests
import tritonclient.grpc as triton
import uvloop
from tritonclient.utils import InferenceServerException

from quantfleet_api.failures import Failure
from quantfleet_cli.cluster.predict import Served
from quantfleet_runtime.serving import listening
from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.certificate import FOR_GRPC, Certificate
from quantfleet_runtime.serving.grpc.connections import GrpcServer
from tests.serving.mounted_secret import write_secret
from tests.serving.running import eventually, tokens
from tests.support.tls import server_context

EXPIRY = "quantfleet_certificate_expiry_timestamp_seconds"
HELD, BUDGET = "quantfleet_request_memory_bytes", "quantfleet_request_memory_budget_bytes"


class Issued:
    """A certificate for loopback, from a CA of its own."""

    def __init__(self, folder):
        server_context(folder)
        self.folder, self.ca = folder, str(folder / "ca.crt")
        self.keys = {name: (folder / name).read_text() for name in ("tls.crt", "tls.key")}
        self.keys["tls.crt"] += (folder / "ca.crt").read_text()

    def openssl(self, command):
        run = subprocess.run(["openssl", *command.split()], cwd=self.folder, check=True, capture_output=True)
        return run.stdout.decode()

    def expired(self):
        (self.folder / "index").touch()
        settings = "database=index\nnew_certs_dir=.\nserial=serial\npolicy=any\n[any]\ncommonName=supplied"
        (self.folder / "config").write_text(f"[own]\n{settings}\n")
        self.openssl("req -new -key tls.key -subj /CN=server -out request")
        return self.openssl(
            "ca -batch -notext -config config -name own -create_serial -md sha256 -cert ca.crt "
            "-keyfile ca.key -in request -startdate 20000101000000Z -enddate 20010101000000Z"
        )

    def session(self):
        session = requests.Session()
        session.trust_env, session.verify = False, self.ca
        return session

    def rest(self, server, session=None):
        """The label, or None if the server's certificate is not from this CA."""
        url = f"https://{server.addresses['https']}/predict"
        with self.session() as fresh:
            try:
                return (session or fresh).post(url, json={"text": "good"}, timeout=60).json()["label"]
            except requests.exceptions.SSLError:
                return None

    def grpc(self, server):
        text = triton.InferInput("text", [1], "BYTES").set_data_from_numpy(np.array(["good"], object))
        address = server.addresses["grpcs"]
        with triton.InferenceServerClient(address, ssl=True, root_certificates=self.ca) as client:
            try:
                return client.infer("model", [text]).as_numpy("label")[0].decode()
            except InferenceServerException as error:
                return error.status().removeprefix("StatusCode.")

    def answers(self, server):
        return self.rest(server), self.grpc(server)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Issued(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return Issued(tmp_path_factory.mktemp("new"))


@pytest.fixture
def secret(tmp_path, old, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_TLS_FOLDER", str(tmp_path / "secret"))
    return write_secret(tmp_path / "secret", old.keys)


@pytest.fixture
def secure(start, words_artifact, secret):
    return lambda python=sys.executable, **tls: start(
        words_artifact, python=python, tls={"secretRef": {"name": "tls"}, **tls}
    )


def test_the_plain_port_has_only_probes_and_metrics(secure, old):
    server = secure()
    assert server.addresses.keys() == {"https", "grpcs", "http"}
    assert old.answers(server) == ("positive", "positive")
    assert all(server.get(path).ok for path in ("/v2/health/live", "/v2/health/ready"))
    for refused in (
        server.post(json=tokens(3)),
        server.post(json=tokens(3), headers={"X-Forwarded-Proto": "https"}),
        server.get("/v2/models/model"),
    ):
        assert (refused.status_code, "use HTTPS" in refused.text) == (403, True)
    assert server.outcomes() == {"success": 2}
    expires = old.openssl("x509 -in tls.crt -noout -enddate").strip().removeprefix("notAfter=")
    assert server.metric(EXPIRY) == ssl.cert_time_to_seconds(expires)
    # As `quantfleet predict` asks, through its tunnel.
    tunnel = Served("model", f"https://{server.addresses['https']}", {})
    assert tunnel.ask("/predict", b'{"text": "good"}')["label"] == "positive"


def test_plaintext_may_be_served_beside_tls(secure, old):
    server = secure(allowPlaintext=True)
    assert old.answers(server) == ("positive", "positive")
    assert (server.post(json=tokens(3)).status_code, server.over_grpc()) == (200, "positive")


@pytest.mark.parametrize("python", ["this", pytest.param("Warboy's", marks=pytest.mark.slow)])
def test_a_new_pair_takes_over_once_it_is_whole(secure, secret, old, new, python):
    python = sys.executable if python == "this" else os.environ.get("QUANTFLEET_WARBOY_PYTHON")
    if not python:
        pytest.skip("needs Furiosa's SDK: set QUANTFLEET_WARBOY_PYTHON")
    server = secure(python)
    with old.session() as connected:
        assert old.rest(server, connected) == "positive"
        write_secret(secret, old.keys | {"tls.crt": new.keys["tls.crt"]})
        eventually(lambda: "The last certificate stays in use" in server.log())
        assert old.answers(server) == ("positive", "positive")

        write_secret(secret, new.keys)
        eventually(lambda: new.rest(server))
        assert new.answers(server) == ("positive", "positive")
        assert old.answers(server) == (None, "UNAVAILABLE")
        assert old.rest(server, connected) == "positive"


@pytest.mark.slow
def test_stopping_finishes_what_is_pending(secure, old):
    server = secure()
    with ThreadPoolExecutor(2) as callers:
        with server.engine("hang"):
            rest, grpc = callers.submit(old.rest, server), callers.submit(old.grpc, server)
            server.wait_for_pending(2)
            server.process.terminate()
            eventually(lambda: "Stopping" in server.log())
        assert (rest.result(), grpc.result()) == ("positive", "positive")
    assert (server.process.wait(30), "Traceback" in server.log()) == (0, False)


def test_grpc_stops_only_after_a_handshake_that_had_begun(secret, old, monkeypatch):
    monkeypatch.setattr(listening, "_LONGEST_PAUSE_SECONDS", 3600)

    async def scenario():
        server, listener = GrpcServer(None, Budget(60)), listening.bind("127.0.0.1", 0)
        await server.listen(listener, Certificate().context(FOR_GRPC))
        early = socket.create_connection(listener.getsockname())
        await asyncio.sleep(0.1)
        stopping = asyncio.create_task(server.stop(60))
        await asyncio.sleep(0.1)
        assert not stopping.done()
        trusting = ssl.create_default_context(cafile=old.ca)
        _, writer = await asyncio.open_connection(sock=early, ssl=trusting, server_hostname="127.0.0.1")
        writer.close()
        await asyncio.wait_for(stopping, 30)

    uvloop.run(scenario())


@pytest.mark.slow
def test_the_buffers_of_idle_connections_stay_within_the_budget(start, words_artifact, secret, old):
    server = start(words_artifact, tls={"secretRef": {"name": "tls"}}, memoryLimit=256 << 20)
    url, body = f"https://{server.addresses['https']}/predict", b'{"text": "good"%s}' % (b" " * (1 << 20))
    with ExitStack() as sessions:
        answers = [sessions.enter_context(old.session()).post(url, body, timeout=60) for _ in range(120)]
        assert {answer.status_code for answer in answers} == {200}
        assert answers[0].headers.get("Connection") is None
        eventually(lambda: 0 < server.metric(HELD) <= server.metric(BUDGET) / 4)
        del answers  # They keep their connections open.
    eventually(lambda: server.metric(HELD) == 0)


BAD_PAIRS = {
    "key values mismatch": lambda c: {"tls.key": c.openssl("pkey -in ca.key")},
    "no whole certificate": lambda c: {"tls.crt": c.keys["tls.crt"][:300]},
    "cannot be used": lambda c: {"tls.crt": c.keys["tls.crt"][:-100]},
    "in .* cannot be used": lambda c: {"tls.key": ""},
    "the key is encrypted": lambda c: {"tls.key": c.openssl("pkey -in tls.key -aes128 -passout pass:word")},
    "has expired": lambda c: {"tls.crt": c.expired()},
    "No such file": lambda c: {"tls.key": None},
}


@pytest.mark.parametrize("problem", BAD_PAIRS)
def test_a_bad_pair_replaces_no_good_one_and_starts_no_server(secret, old, new, problem, caplog):
    certificate = Certificate()
    bad = new.keys | BAD_PAIRS[problem](new)
    write_secret(secret, {key: value for key, value in bad.items() if value is not None})
    certificate.refresh()
    certificate.refresh()
    assert certificate.pair.chain.decode() == old.keys["tls.crt"]
    assert [bool(re.search(problem, message)) for message in caplog.messages] == [True]
    with pytest.raises(Failure, match=f"serving.server.tls: .*{problem}.*kubectl create secret tls"):
        Certificate()
    write_secret(secret, new.keys)
    certificate.refresh()
    assert certificate.pair.chain.decode() == new.keys["tls.crt"]
