import json
import os
import subprocess
from itertools import count
from pathlib import Path

import pytest

from quantfleet_api.failures import Cause, Failure
from tests.support.small_builds import prepared_colours

ROOT = Path(__file__).parents[2]


class Sdk:
    """The real furiosa-optimizer and furiosa-quantizer, in their own Python."""

    def __init__(self, process, folder):
        self._process, self._folder, self._numbers = process, folder, count()
        self.warnings = []

    def call(self, function, **arguments):
        print(json.dumps([function, arguments], default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, (self._folder / "log").read_text()
        reply = json.loads(line)
        self.warnings = reply["warnings"]
        if "failure" in reply:
            raise Failure(Cause(reply["failure"][0]), reply["failure"][1])
        return reply["result"]

    def build(self, prepared, path="/nowhere", simulate=True, **options):
        """Calibrates and quantizes, with `path` as PATH, and returns the artifact's folder."""
        self.last = self._folder / str(next(self._numbers))
        options["simulate"] = simulate
        self.call("build", folder=self.last, prepared=prepared.folder, path=path, options=options)
        return self.last / "artifact"


@pytest.fixture(scope="session")
def sdk(tmp_path_factory):
    python = os.environ.get("QUANTFLEET_WARBOY_PYTHON")
    if not python:
        pytest.skip("QUANTFLEET_WARBOY_PYTHON does not name an interpreter with Furiosa's SDK")
    folder = tmp_path_factory.mktemp("warboy")
    paths = os.pathsep.join(str(ROOT / part) for part in ("api", "runtime", "."))
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [python, "-m", "tests.warboy.sdk_worker"],
            env={**os.environ, "PYTHONPATH": paths},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):
        yield Sdk(process, folder)


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return prepared_colours(tmp_path_factory.mktemp("colours"))
