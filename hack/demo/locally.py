"""The demo without a cluster: the same manifests, through `quantfleet build` and `quantfleet serve`."""

import socket
import subprocess
import sys
from pathlib import Path

from hack.demo import digits, examples
from hack.host import Problem, post, say, wait_for

_QUANTFLEET = (sys.executable, "-m", "quantfleet_cli")


def run_examples(folder: Path) -> None:
    for name, path in examples.manifests().items():
        say(f"quantfleet build examples/{path.name}")
        command = [*_QUANTFLEET, "build", str(path), "--simulate-npus", f"--output={folder / name}"]
        if name == "digits":
            command.append(f"--volume=digits={digits.trained()}")
        if subprocess.run(command).returncode:
            raise Problem(f"the build of {name} failed")
    for name in examples.manifests():
        _ask(name, folder / name)


def _ask(name: str, artifact: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    log = artifact.with_suffix(".log")
    command = [*_QUANTFLEET, "serve", str(artifact), "--simulate-npus", f"--port={port}"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            wait_for(f"{name} to listen", lambda: server.poll() is not None or _listens(port))
            if server.poll() is not None:
                raise Problem(f"the server of {name} stopped:\n{log.read_text()}")
            examples.show_predictions(name, f"http://127.0.0.1:{port}", post)
        finally:
            server.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
