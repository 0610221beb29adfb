"""Offers Hugging Face's public files, read-only, to the test cluster's pods, which have no route out.

It listens on the cluster's network and downloads from the host's, through the host's own cache.
It ends when the cluster does.
"""

import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from huggingface_hub import constants, errors, hf_hub_download

from hack.host import ROOT
from hack.testbed.instance import Instance
from hack.testbed.network import GATEWAY

_PORT = 8088
ENDPOINT = f"http://{GATEWAY}:{_PORT}"
JOB_ENVIRONMENT = {
    "HF_ENDPOINT": ENDPOINT,
    "HF_HUB_DISABLE_XET": "1",
    # The mirror answers only once it has the whole file.
    "HF_HUB_ETAG_TIMEOUT": "900",
}


def start(instance: Instance) -> None:
    """Does nothing if the mirror is running."""
    with instance.network(), socket.socket() as probe:
        if probe.connect_ex((GATEWAY, _PORT)) == 0:
            return
    with (instance.state / "log/hub-mirror.log").open("ab") as log:
        command = [sys.executable, "-m", __name__, str(instance.state)]
        subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        try:
            if self.path.startswith(("/api/models/", "/api/datasets/")):
                answer = requests.get(constants.ENDPOINT + self.path, timeout=60)
                headers = {
                    name: answer.headers[name] for name in ("X-Error-Code", "Link") if name in answer.headers
                }
                headers = {
                    name: value.replace(constants.ENDPOINT, ENDPOINT) for name, value in headers.items()
                }
                self._head(answer.status_code, len(answer.content), headers)
                if self.command == "GET":
                    self.wfile.write(answer.content)
            else:
                self._send_file()
        except errors.HfHubHTTPError as error:
            self.send_error(error.response.status_code)
        except (OSError, ValueError) as error:
            self.send_error(502, explain=str(error))

    def do_HEAD(self) -> None:
        self.do_GET()

    def _send_file(self) -> None:
        repository, _, rest = unquote(urlsplit(self.path).path)[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        kind = "dataset" if repository.startswith("datasets/") else "model"
        path = Path(
            hf_hub_download(
                repository.removeprefix("datasets/"), name, repo_type=kind, revision=revision, token=False
            )
        )
        # The cache names a file's folder after its commit, and the file behind the link after its hash.
        commit = path.parents[name.count("/")].name
        self._head(200, path.stat().st_size, {"X-Repo-Commit": commit, "ETag": f'"{path.resolve().name}"'})
        if self.command == "GET":
            with path.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def _head(self, status: int, size: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(size)}.items():
            self.send_header(name, value)
        self.end_headers()


def main(instance: Instance) -> None:
    with instance.network():
        server = ThreadingHTTPServer((GATEWAY, _PORT), _Handler, bind_and_activate=False)
    # Not HTTPServer's own binding, which looks the address up in DNS.
    server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.socket.bind((GATEWAY, _PORT))
    server.server_activate()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while instance.running:
        time.sleep(0.5)


if __name__ == "__main__":
    main(Instance(Path(sys.argv[1])))
