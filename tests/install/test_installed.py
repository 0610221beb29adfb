"""QuantFleet as a user gets it: from a wheel or a git URL, in a new environment, far from the checkout.

No lock applies. The wheel gets the newest versions that pyproject.toml admits and the git URL the oldest,
so a failure here with no change of ours means that a range is no longer true.
"""

import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from hack import environments
from hack.host import ROOT, post, run, wait_for
from hack.programs import program
from tests.support import models
from tests.support.cluster import Kube, running_cluster, tiny_model


class Installation:
    def __init__(self, folder, requirement, python=sys.executable):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.command = folder / "venv/bin/quantfleet"
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.environment["QUANTFLEET_CACHE"] = str(folder / "cache")
        environments.uv("venv", "--python", python, folder / "venv")
        options = [*environments.source_options(), *environments.torch_options()]
        if not environments.torch_options():
            # A machine's own sources have the CPU build of this version alone. Any other takes gigabytes.
            (folder / "torch.txt").write_text(f"torch=={metadata.version('torch')}")
            options += ["--constraints", folder / "torch.txt"]
        wanted = Requirement(requirement)
        if wanted.url.startswith("git+"):
            extras = [f"--extra={extra}" for extra in wanted.extras]
            options += ["--resolution=lowest-direct", "--requirements", ROOT / "pyproject.toml", *extras]
        environments.uv("pip", "install", "--python", self.python, *options, requirement)

    def run(self, *arguments, **environment):
        return subprocess.run(
            [self.command, *arguments],
            cwd=self.folder,
            env=self.environment | environment,
            capture_output=True,
            text=True,
        )

    def write_manifest(self, manifest):
        (self.folder / "model.yaml").write_text(json.dumps(manifest).replace("pvc://models/", ""))

    def labels(self, requests, *command):
        """Starts a server with the command, and asks it."""
        with self.running(*command, "--port=0") as output:
            url = wait_for(
                "the server", lambda: re.search(r"http://127\.0\.0\.1:\d+", output()), timeout=400
            )[0]
            return [json.loads(post(f"{url}/predict", json.dumps(request)))["label"] for request in requests]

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


@pytest.fixture(scope="module", params=["wheel", "git"], ids=["wheel-newest", "git-oldest"])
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
def builder(advised):
    return advised("run", "model.yaml")


@pytest.fixture(scope="module")
def own_control_plane():
    with running_cluster(0) as instance:
        yield Kube(instance)


def test_the_examples_validate_with_no_extra(bare):
    result = bare.run("validate", *sorted(ROOT.glob("examples/*.yaml")))
    assert result.returncode == 0, result.stdout + result.stderr


def test_run_and_serve_name_their_missing_extras_and_then_a_text_model_answers(builder, advised):
    models.tiny_text_model(builder.folder / "text-model")
    models.write_text_data(builder.folder / "text.csv", 500)
    builder.write_manifest(tiny_model("reviews"))
    sentences = list(models.sentences(5, seed=99))
    requests = [{"text": text} for text, _ in sentences]
    expected = [models.TEXT_LABELS[label] for _, label in sentences]
    artifact = builder.folder / "reviews"

    assert builder.labels(requests, "run", "model.yaml", "--output", artifact) == expected
    server = advised("serve", artifact)
    assert server.labels(requests, "serve", artifact) == expected
    script = "import quantfleet, sys; print(quantfleet.load(sys.argv[1]).predict(text=sys.argv[2])['label'])"
    assert run(server.python, "-I", "-c", script, artifact, sentences[0][0]).strip() == expected[0]


@pytest.mark.parametrize("origin", ["wheel"], indirect=True)  # The SDK leaves few versions to choose from.
def test_the_warboy_extra_quantizes_and_serves(builder, origin, tmp_path):
    if reason := environments.warboy_obstacle():
        pytest.skip(reason)
    warboy = Installation(tmp_path, f"quantfleet[warboy] @ {origin}", program("python3.10"))
    models.tiny_image_onnx(builder.folder / "image-model")
    models.write_image_data(builder.folder / "images", 300)
    builder.write_manifest(tiny_model("shapes", "image", "Warboy"))
    artifact = tmp_path / "shapes"

    built = builder.run(
        *("build", "model.yaml", "--simulate-npus", "--output", artifact),
        QUANTFLEET_WARBOY_PYTHON=str(warboy.python),
    )

    assert built.returncode == 0, built.stderr
    samples = models.samples("image", 3, seed=99)
    requests = [{"image": base64.b64encode(sample.inputs["image"]).decode()} for sample in samples]
    answers = warboy.labels(requests, "serve", artifact, "--simulate-npus")
    assert answers == [models.IMAGE_LABELS[sample.label] for sample in samples]


def test_the_timm_extra_resolves_with_torchvision():
    """The other tests run on this extra, at its locked versions."""
    pins = environments.uv(
        *("pip", "compile", "pyproject.toml", "--extra=timm", "--no-annotate", *environments.index_options())
    )
    assert {"timm", "torchvision", "onnxscript"} <= set(re.findall(r"^([\w-]+)==", pins, re.MULTILINE))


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
