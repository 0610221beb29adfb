import hashlib
import os
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from quantfleet_api.failures import Failure
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import DataSource, Source
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.samples import DataNeeds
from quantfleet_runtime.data import read_dataset
from quantfleet_runtime.sources import fetch, web
from tests.support.tls import server_context


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    """No developer's credentials or proxy, no waiting between retries, and no cloud's metadata server."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_", "HF_", "MLFLOW_")) or name.upper().endswith(
            "_PROXY"
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, "127.0.0.1:9")
    monkeypatch.setattr(web, "RETRY_SECONDS", (0, 0, 0))


class User:
    """Reads sources as a Job or the CLI does. `secret` is the content of the source's Secret."""

    def __init__(self, access):
        self.access = access

    def _source(self, kind, uri, secret, fields):
        if secret is not None:
            name = hashlib.sha256(repr(secret).encode()).hexdigest()[:8]
            self.write(f"secret/{name}", secret)
            fields["secretRef"] = {"name": name}
        return kind.model_validate({"uri": str(uri), **fields}, context=LOCAL)

    def write(self, folder, files):
        root = (self.access.mounts or self.access.local_root) / folder
        root.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return root

    def fetch(self, uri, select=None, secret=None, **fields):
        return fetch(self._source(Source, uri, secret, fields), "model", self.access, select)

    def contents(self, uri, **options):
        fetched = self.fetch(uri, **options)
        folder = fetched.path if fetched.path.is_dir() else fetched.path.parent
        return {name: (folder / name).read_text() for name in fetched.files}

    def read(self, uri, role="text", count=100, secret=None, **fields):
        needs = DataNeeds((role,), label="class", classes=("cat", "dog"))
        source = self._source(DataSource, uri, secret, fields)
        return read_dataset(source, "gate.data", needs, self.access, count=count, seed=0)

    def refusal(self, uri, **options):
        with pytest.raises(Failure) as caught:
            self.fetch(uri, **options)
        assert caught.value.message.startswith("model: ")
        return f"{caught.value.cause.value}: {caught.value.message}"


@pytest.fixture
def job(tmp_path):
    return User(Access(tmp_path / "scratch", mounts=tmp_path / "mnt"))


@pytest.fixture
def cli(tmp_path):
    return User(Access(tmp_path / "scratch", local_root=tmp_path))


@dataclass
class Seen:
    method: str
    target: str
    headers: object

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, seen = self.server, Seen(self.command, self.path, self.headers)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.seen.append(seen)
        status, headers, body = server.answer(seen) or self._file(seen)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            if server.drops and status in (200, 206):
                server.drops -= 1
                body = body[: len(body) // 2]
            self.wfile.write(body)

    do_HEAD = do_PUT = do_POST = do_GET  # noqa: N815

    def _file(self, seen):
        if (body := self.server.files.get(seen.path)) is None:
            return 404, {}, b""
        tag = f'"{hashlib.sha256(body).hexdigest()}"'
        headers = {"ETag": tag, "Last-Modified": "Tue, 01 Sep 2020 00:00:00 GMT", **self.server.headers}
        if "Range" not in seen.headers or seen.headers.get("If-Range", tag) != tag:
            return 200, headers, body
        start = int(seen.headers["Range"].removeprefix("bytes=").split("-")[0])
        return 206, {**headers, "Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}, body[start:]

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path):
    """Starts an HTTP server on loopback. It serves `files`, unless `answer(seen)` gives a status, headers
    and a body, and hangs up halfway through the next `drops` bodies."""
    servers = []

    def start(files=None, answer=lambda seen: None, tls=False):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.files, server.answer, server.seen, server.drops, server.headers = (
            files or {},
            answer,
            [],
            0,
            {},
        )
        server.url = f"http{'s' * tls}://127.0.0.1:{server.server_port}"
        if tls:
            server.authority = _secure(server, tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def _secure(server, folder):
    """Returns the private CA's certificate."""
    server.socket = server_context(folder).wrap_socket(server.socket, server_side=True)
    return (folder / "ca.crt").read_text()
