"""Starting each server on one core, and reading what it uses."""

import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.server.environments import PEERS, python_of
from benchmarks.server.family import children_of
from benchmarks.server.models import QUANTFLEET
from hack.host import Problem, wait_for
from quantfleet_api.server import PROCESSES_VARIABLE
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.core.saturation import for_this_cpu

OURS = "QuantFleet"
GRPC_ALONE = "grpc.aio alone"
INFER = "/v2/models/model/infer"

CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = CORES[-1], CORES[0]
ON_SERVER_CORE = ("taskset", "--cpu-list", str(SERVER_CORE))

# Every port is free, in a network namespace of our own.
_PORTS = itertools.count(20_000, 3)


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    started: float
    children: tuple[int, ...] = ()

    @property
    def grpc_port(self) -> int:
        return self.port + 1

    def cpu_seconds(self) -> float:
        """Of all its threads, in user and kernel mode. The clock's ID is what clock_getcpuclockid gives."""
        return sum(time.clock_gettime((~pid << 3) | 2) for pid in (self.pid, *self.children))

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

    def takes_grpc(self) -> bool:
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.grpc_port)) == 0


def session_config(artifact: Path) -> str:
    """As JSON, the options that our engine gives ONNX Runtime on this CPU."""
    return json.dumps(for_this_cpu(read_info(artifact).execution.session_config))


@contextmanager
def started(name: str, artifact: Path, processes: int | None = None) -> Iterator[Server]:
    """With a number of `processes`, ours gets every core."""
    port = next(_PORTS)
    command: list[str | Path]
    if name == OURS:
        command = [*QUANTFLEET, "serve", artifact, f"--port={port}", f"--grpc-port={port + 1}"]
    elif name == GRPC_ALONE:
        command = [sys.executable, PEERS / "on_grpc.py", str(port + 1)]
    else:
        peer = name.lower()
        command = [python_of(peer), PEERS / f"on_{peer}.py", artifact, str(port), str(port + 1)]
        command.append(session_config(artifact))
    # MLServer makes folders where it is started.
    with tempfile.TemporaryDirectory() as home, (Path(home) / "log").open("w+") as log:
        now = time.monotonic()
        cores = ("taskset", "--cpu-list", ",".join(map(str, CORES))) if processes else ON_SERVER_CORE
        environment = os.environ | {PROCESSES_VARIABLE: str(processes or 1)}
        process = subprocess.Popen([*cores, *command], stdout=log, stderr=log, cwd=home, env=environment)
        server = Server(process.pid, port, now)

        def is_ready() -> bool:
            if name == GRPC_ALONE:
                return server.takes_grpc()
            if processes and Path(log.name).read_text().count(" is serving") < processes - 1:
                return False
            return server.ask("GET", "/v2/models/model/ready")[0] == 200

        try:
            wait_for(name, lambda: process.poll() is not None or is_ready(), interval=0.01)
            if process.poll() is not None:
                raise Problem(f"{name} did not start:\n{Path(log.name).read_text()[-3000:]}")
            yield replace(server, children=tuple(children_of(process.pid))) if processes else server
        finally:
            process.kill()
            process.wait()
