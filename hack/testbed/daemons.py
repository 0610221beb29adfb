"""Keeps the cluster's programs running, as an init system would."""

import os
import subprocess
import time
from pathlib import Path
from typing import NoReturn


class Daemons:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._running: dict[int, tuple[str, subprocess.Popen[bytes], tuple[str | Path, ...]]] = {}

    def start(self, name: str, *command: str | Path) -> None:
        with (self._logs / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._running[process.pid] = (name, process, command)

    def supervise(self) -> NoReturn:
        """Restarts what dies, so a test can kill the API server. Also reaps orphans, as PID 1 must."""
        while True:
            pid, _ = os.wait()
            if pid in self._running:
                name, _, command = self._running.pop(pid)
                time.sleep(1)
                self.start(name, *command)
