import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import quantfleet
from hack.environments import INTEROP
from quantfleet_cli.main import main
from tests.support import models

OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
    "PYTHONDONTWRITEBYTECODE": "",
}


@pytest.fixture(scope="package")
def environment():
    if not (INTEROP / "installed").exists():
        pytest.skip("run `make .venv-interop/installed`")
    own = {
        name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "PYTHONPATH"))
    }
    return own | OFFLINE | {"PATH": f"{INTEROP / 'bin'}{os.pathsep}{own['PATH']}"}


@pytest.fixture(scope="package")
def server(environment, tmp_path_factory):
    """The address of a real MLflow tracking server, which may still be starting."""
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/db", f"--artifacts-destination={folder}/artifacts"]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=sys.stderr, start_new_session=True
    ) as process:
        yield f"http://127.0.0.1:{port}"
        os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="package")
def written(environment, server, tmp_path_factory):
    """The folder that writer.py has filled."""
    folder = tmp_path_factory.mktemp("written")
    models.tiny_text_model(folder / "bert")
    models.tiny_text_onnx(folder / "onnx")
    for seed, split in enumerate(("train", "validation")):
        models.write_text_data(folder / f"{split}.csv", seed=seed)
    command = ["python", Path(__file__).with_name("writer.py"), folder, server]
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=600)
    return folder


@pytest.fixture
def init(tmp_path, capsys):
    """Runs `quantfleet init`, and returns its manifest and its notes."""

    def run(*arguments):
        capsys.readouterr()
        status = main(["init", *map(str, arguments)])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return yaml.safe_load(printed.out), printed.err

    return run


@pytest.fixture
def build(tmp_path):
    """Builds a manifest into tmp_path/out with the first recipe that it allows, and returns the report."""

    def run(manifest):
        manifest["spec"].setdefault("quantization", {})["searchSeconds"] = 0
        result = quantfleet.build(manifest, tmp_path / "out", cache=False)
        assert result.passed, result.report["gate"]
        return result.report

    return run
