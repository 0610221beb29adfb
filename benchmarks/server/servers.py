"""Starting each server on one core, and reading what it uses."""

import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.server.environments import PEERS, python_of
from benchmarks.server.models import QUANTFLEET
from hack.host import Problem, wait_for
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.core.saturation import for_this_cpu

OURS = "QuantFleet"
INFER = "/v2/models/model/infer"

_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = _CORES[-1], _CORES[0]
ON_SERVER_CORE = ("taskset", "--cpu-list", str(SERVER_CORE))

# Every port is free, in a network namespace of our own.
_PORTS = itertools.count(20_000, 3)


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    started: float

    @property
    def grpc_port(self) -> int:
        return self.port + 1

    def cpu_seconds(self) -> float:
        """Of all its threads, in user and kernel mode. The clock's ID is what clock_getcpuclockid gives."""
        return time.clock_gettime((~self.pid << 3) | 2)

    def megabytes(self) -> float:
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    def ask(self, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, response.read()
        except ConnectionError:
            return 0, b""
        finally:
            connection.close()


def session_config(artifact: Path) -> str:
    """As JSON, the options that our engine gives ONNX Runtime on this CPU."""
    return json.dumps(for_this_cpu(read_info(artifact).execution.session_config))


@contextmanager
def started(name: str, artifact: Path) -> Iterator[Server]:
    port = next(_PORTS)
    command: list[str | Path]
    if name == OURS:
        command = [*QUANTFLEET, "serve", artifact, f"--port={port}", f"--grpc-port={port + 1}"]
    else:
        peer = name.lower()
        command = [python_of(peer), PEERS / f"on_{peer}.py", artifact, str(port), str(port + 1)]
        command.append(session_config(artifact))
    # MLServer makes folders where it is started.
    with tempfile.TemporaryDirectory() as home, (Path(home) / "log").open("w+") as log:
        now = time.monotonic()
        process = subprocess.Popen([*ON_SERVER_CORE, *command], stdout=log, stderr=log, cwd=home)
        server = Server(process.pid, port, now)
        try:
            wait_for(
                name,
                lambda: process.poll() is not None or server.ask("GET", "/v2/models/model/ready")[0] == 200,
                interval=0.01,
            )
            if process.poll() is not None:
                raise Problem(f"{name} did not start:\n{Path(log.name).read_text()[-3000:]}")
            yield server
        finally:
            process.kill()
            process.wait()
