"""A stand-in for hosted registries: a proxy that adds their quirks to the real docker-registry.

A quirk takes a call, and either answers it or returns None to pass it on. Harbor's and Quay's follow
their source, Azure's its documentation, and the others the errors that their users have published.
"""

import base64
import http.client
import json
import select
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.registry import PASSWORD, USER

DROP = (0, {}, b"")
"""Closes the connection without an answer."""
REFRESH_TOKEN = "refresh-me"


@dataclass
class Call:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes
    upstream: str
    added: dict = field(default_factory=dict)
    """Headers for the answer, whoever gives it."""

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def uploads(self):
        return "/blobs/uploads/" in self.path and bool(self.body)

    @property
    def login(self):
        scheme, _, value = self.headers.get("Authorization", "").partition(" ")
        return tuple(base64.b64decode(value).decode().split(":", 1)) if scheme == "Basic" else None

    def connect(self):
        return http.client.HTTPConnection(self.upstream, timeout=60)

    def forward(self, method=None, body=None):
        headers = {name: value for name, value in self.headers.items() if name != "Content-Length"}
        connection = self.connect()
        connection.request(method or self.method, self.target, self.body if body is None else body, headers)
        with connection.getresponse() as answer:
            result = answer.status, dict(answer.getheaders()), answer.read()
        connection.close()
        return result


def error(status, code, message, **headers):
    body = json.dumps({"errors": [{"code": code, "message": message}]}).encode()
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, body


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        front = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.headers["X-Forwarded-Proto"] = front.scheme
        call = Call(self.command, self.path, self.headers, body, front.upstream)
        front.calls.append(call)
        answers = (quirk(call) for quirk in front.quirks)
        status, headers, content = next(filter(None, answers), None) or call.forward()
        headers = {"Content-Length": str(len(content)), **headers, **call.added}
        headers.pop("Transfer-Encoding", None)
        if status:
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)
        cut_short = self.command != "HEAD" and len(content) < int(headers["Content-Length"])
        self.close_connection = self.close_connection or not status or cut_short

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = answer  # noqa: N815

    def do_CONNECT(self):
        """As a company's proxy would, but to the upstream alone."""
        self.server.calls.append(Call(self.command, self.path, self.headers, b"", self.server.upstream))
        self.close_connection = True
        with socket.create_connection(self.server.upstream.split(":")) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, (), ())[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def handle(self):
        with suppress(OSError):
            super().handle()


@contextmanager
def with_quirks(upstream, *quirks, tls=None):
    """Yields the server, with its `host`, its `url`, the `calls` that it got, and `quirks` to change."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as front:
        if tls:
            front.socket = tls.wrap_socket(front.socket, server_side=True)
        front.upstream, front.quirks, front.calls = upstream, list(quirks), []
        front.scheme, front.host = "https" if tls else "http", f"127.0.0.1:{front.server_port}"
        front.url = f"{front.scheme}://{front.host}"
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()


def harbor_cookies(call):
    """Whoever returns the session cookie is a browser, and may change nothing without a CSRF token."""
    if "sid=" not in call.headers.get("Cookie", ""):
        call.added["Set-Cookie"] = "sid=0123456789abcdef; Path=/; HttpOnly"
    elif call.method not in ("GET", "HEAD") and "X-Harbor-CSRF-Token" not in call.headers:
        return error(403, "FORBIDDEN", "CSRF token invalid")
    return None


class Tokens:
    """A token service. Each token is the list of the actions that it allows."""

    def __init__(self):
        self.scopes = []

    def knows(self, call, form):
        return call.method == "GET" and call.login == (USER, PASSWORD)

    def grant(self, actions):
        return actions

    def __call__(self, call):
        if call.path == "/token":
            form = parse_qs(call.body.decode() or urlsplit(call.target).query)
            if form["service"] != ["registry"] or not self.knows(call, form):
                return error(401, "UNAUTHORIZED", "invalid login")
            self.scopes += form["scope"]
            actions = self.grant(form["scope"][0].rpartition(":")[2].split(","))
            name = "access_token" if call.method == "POST" else "token"
            return 200, {}, json.dumps({name: ",".join([f"n{len(self.scopes)}", *actions])}).encode()
        reads = call.method in ("GET", "HEAD")
        if ("pull" if reads else "push") in call.headers.get("Authorization", "").split(","):
            return None
        scope = f"repository:{call.path.split('/')[2]}:{'pull' if reads else 'pull,push'}"
        realm = f"{call.headers['X-Forwarded-Proto']}://{call.headers['Host']}/token"
        challenge = f'Bearer realm="{realm}",service="registry",scope="{scope}"'
        return error(401, "UNAUTHORIZED", "authentication required", WWW_Authenticate=challenge)


class AzureTokens(Tokens):
    def knows(self, call, form):
        grant = (call.method, form.get("grant_type"), form.get("refresh_token"))
        return grant == ("POST", ["refresh_token"], [REFRESH_TOKEN])


class QuayTokens(Tokens):
    """Nobody may pull from a repository that does not exist. Asking to push makes it."""

    exists = False

    def grant(self, actions):
        granted = [action for action in actions if self.exists or action == "push"]
        self.exists = self.exists or "push" in actions
        return granted


class EcrPassword:
    current = PASSWORD

    def __call__(self, call):
        if not call.login:
            return 401, {"WWW-Authenticate": 'Basic realm="ecr",service="ecr"'}, b"Not Authorized"
        return None if call.login[1] == self.current else error(403, "DENIED", "the token has expired")


def ecr_without_the_repository(call):
    return error(404, "NAME_UNKNOWN", "no repository of this name")


def ecr_stuck_range(call):
    if call.method != "PATCH":
        return None
    status, headers, body = call.forward()
    return 201 if status == 202 else status, headers | {"Range": f"0-{len(call.body) - 1}"}, body


def immutable_tags(status, code):
    """Refuses a tag that exists, even for the manifest that it names. Harbor says 412, and ECR 400."""

    def quirk(call):
        tagging = call.method == "PUT" and "/manifests/" in call.path and ":" not in call.path
        call.headers["Accept"] = "application/vnd.oci.image.manifest.v1+json"
        taken = tagging and call.forward("HEAD", b"")[0] == 200
        return error(status, code, "the tag is immutable") if taken else None

    return quirk


def size_cap(limit, answer=(413, {}, b"<html>Request Entity Too Large</html>")):
    return lambda call: answer if len(call.body) > limit else None


def no_pieces(call):
    return error(405, "UNSUPPORTED", "no chunked uploads") if call.method == "PATCH" else None


def at(chosen, numbers, quirk):
    """Applies `quirk`, or gives it as the answer, to those of the `chosen` calls with these numbers."""
    seen = []

    def counted(call):
        if chosen(call):
            seen.append(call)
            if len(seen) in numbers:
                return quirk(call) if callable(quirk) else quirk
        return None

    return counted


def cut_upload(call):
    """Half of the body reaches the registry, and then both connections break."""
    connection = call.connect()
    connection.request(call.method, call.target, call.body[: len(call.body) // 2], dict(call.headers))
    connection.sock.shutdown(socket.SHUT_WR)
    connection.sock.recv(1)  # The registry is done with it.
    connection.close()
    return DROP


def cut_download(call):
    status, headers, body = call.forward()
    return status, headers, body[: len(body) // 2]


class KeepsHalfAPiece:
    """A registry that tells how much of a broken piece it has, as the OCI specification asks."""

    def __init__(self):
        self._kept = {}

    def cut(self, call):
        self._kept[call.target] = call.forward(body=call.body[: len(call.body) // 2])[1]
        return DROP

    def __call__(self, call):
        return (204, self._kept[call.target], b"") if call.target in self._kept else None
