"""A real OCI registry, on loopback or on a test cluster's private network."""

import base64
import json
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.support.programs import program

USER, PASSWORD = "promoter", "correct horse"
_HTPASSWD = f"{USER}:$2b$04$c/R.Qvq2xzlt66DBXhLelenPu5b9b5yNrhK0EpLmeMoGF33lCG/B6\n"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process, address="127.0.0.1"):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        assert process.poll() is None, f"{process.args} exited with {process.returncode}"
        with socket.socket() as probe:
            if probe.connect_ex((address, port)) == 0:
                return
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens on port {port}")


def write_registry_config(folder, address, htpasswd=False):
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "version": 0.1,
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": address},
    }
    if htpasswd:
        (folder / "htpasswd").write_text(_HTPASSWD)
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    (folder / "config.yml").write_text(json.dumps(config))
    return folder / "config.yml"


def docker_config(host, password=PASSWORD):
    return json.dumps({"auths": {host: {"auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}}})


@contextmanager
def running_registry(folder, htpasswd=False, address="127.0.0.1"):
    """Yields "ADDRESS:PORT". With `htpasswd` it demands USER and PASSWORD."""
    port = free_port()
    config = write_registry_config(folder, f"{address}:{port}", htpasswd)
    process = subprocess.Popen([program("docker-registry"), "serve", config], stderr=subprocess.DEVNULL)
    try:
        wait_for_port(port, process, address)
        yield f"{address}:{port}"
    finally:
        process.kill()
        process.wait()
