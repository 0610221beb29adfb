"""QuantFleet as a user gets it: from a wheel or a git URL, in a new environment, far from the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from hack import environments
from hack.host import ROOT, post, run, wait_for
from tests.support import models
from tests.support.cluster import Kube, running_cluster, tiny_model


class Installation:
    def __init__(self, folder, requirement):
        self.folder = folder
        self.command = folder / "venv/bin/quantfleet"
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.environment["QUANTFLEET_CACHE"] = str(folder / "cache")
        environments.uv("venv", "--python", sys.executable, folder / "venv")
        options = [*environments.source_options(), *environments.torch_options()]
        environments.uv(
            *("pip", "install", "--python", folder / "venv", *options),
            *("--constraints", ROOT / "locks/dev.txt", requirement),
        )

    def run(self, *arguments):
        return subprocess.run(
            [self.command, *arguments], cwd=self.folder, env=self.environment, capture_output=True, text=True
        )

    @contextmanager
    def running(self, *arguments, **environment):
        """Yields a function that returns the output so far, and fails if the command has ended."""
        log = self.folder / f"{arguments[0]}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [self.command, *arguments],
                cwd=self.folder,
                env=self.environment | environment,
                stdout=file,
                stderr=file,
            )

        def output():
            assert process.poll() is None, log.read_text()
            return log.read_text()

        try:
            yield output
        finally:
            process.terminate()
            process.wait(60)


@pytest.fixture(scope="module", params=["wheel", "git"])
def origin(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "wheel":
        # Through the source distribution, so a file that it lacks is missed too.
        environments.uv("build", *environments.source_options(), "--out-dir", folder)
        return next(folder.glob("*.whl")).as_uri()
    # A repository of the working tree, so that changes count before they are committed.
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in ("init", "add --all", "commit --message=test --no-verify"):
        run(*git, *command.split(), cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.fixture(scope="module")
def bare(origin, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("bare"), f"quantfleet @ {origin}")


@pytest.fixture(scope="module")
def advised(bare, tmp_path_factory):
    """Installs what the bare installation says that a command needs, and no more."""

    def install(*command):
        result = bare.run(*command)
        assert result.returncode != 0
        assert "Traceback" not in result.stderr
        advice = re.search(r"pip install (.+)", result.stderr)
        assert advice, result.stderr
        return Installation(tmp_path_factory.mktemp(command[0]), *shlex.split(advice[1]))

    return install


@pytest.fixture(scope="module")
def own_control_plane():
    with running_cluster(0) as instance:
        yield Kube(instance)


def test_the_examples_validate_with_no_extra(bare):
    result = bare.run("validate", *sorted(ROOT.glob("examples/*.yaml")))
    assert result.returncode == 0, result.stdout + result.stderr


def test_run_names_its_missing_extra_and_then_builds_and_serves(advised):
    installed = advised("run", "model.yaml")
    models.tiny_text_onnx(installed.folder / "text-model")
    models.write_text_data(installed.folder / "text.csv", 500)
    manifest = json.dumps(tiny_model("reviews")).replace("pvc://models/", "")
    (installed.folder / "model.yaml").write_text(manifest)

    with installed.running("run", "model.yaml", "--port=0") as output:
        url = wait_for("the server", lambda: re.search(r"http://127\.0\.0\.1:\d+", output()), timeout=240)[0]
        for text, label in models.sentences(5, seed=99):
            answer = json.loads(post(f"{url}/predict", json.dumps({"text": text})))
            assert answer["label"] == models.TEXT_LABELS[label]


def test_operator_names_its_missing_extra_and_then_starts_a_build(advised, own_control_plane):
    installed = advised("operator")
    kube = own_control_plane.new_namespace()
    kube.kubectl("apply", "--server-side", "-f", "-", stdin=installed.run("crd").stdout)
    wait_for("the CRD", lambda: kube.kubectl("get", "qm") == "")

    with (
        kube.network(),
        installed.running("operator", "--namespace", kube.namespace, **kube.instance.environment) as output,
    ):
        kube.apply(tiny_model("reviews"))
        jobs = wait_for("a Job", lambda: output() is not None and kube.items("jobs"), interval=1)

    assert [job["metadata"]["labels"]["quantfleet.dev/stage"] for job in jobs] == ["prepare"]
