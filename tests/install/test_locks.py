import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from hack.host import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def pins(lock):
    """Those for Linux and the images' Python."""
    lines = (ROOT / f"locks/{lock}.txt").read_text().splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    machine = {"sys_platform": "linux", "python_full_version": "3.11.0", "platform_machine": "x86_64"}
    return {
        r.name: next(iter(r.specifier)).version
        for r in requirements
        if not r.marker or r.marker.evaluate(machine)
    }


def declared(lines):
    for requirement in map(Requirement, lines):
        if requirement.name != "quantfleet":
            yield requirement
            continue
        for extra in requirement.extras:
            yield from declared(PYPROJECT["project"]["optional-dependencies"][extra])


@pytest.mark.parametrize("lock", ["dev", "operator", "serve", "build", "warboy"])
def test_a_lock_satisfies_pyproject(lock):
    own = (
        ["quantfleet[all]", *PYPROJECT["dependency-groups"]["dev"]]
        if lock == "dev"
        else [f"quantfleet[{lock}]"]
    )
    locked, python = pins(lock), "3.10" if lock == "warboy" else "3.11"
    machine = {"sys_platform": "linux", "python_version": python, "platform_machine": "x86_64"}
    for requirement in declared([*PYPROJECT["project"]["dependencies"], *own]):
        if requirement.marker and not requirement.marker.evaluate(machine):
            continue
        version = locked.get(canonicalize_name(requirement.name))
        assert version, f"{requirement} is missing: run `make lock`"
        assert version in requirement.specifier, f"{requirement} is locked at {version}: run `make lock`"


@pytest.mark.parametrize(
    ("group", "lock"),
    [("interop", "interop"), ("rngd", "rngd"), ("rngd-bare", "rngd"), ("rngd-reference", "rngd-reference")],
)
def test_the_lock_of_another_environment_satisfies_its_group(group, lock):
    locked = pins(lock)
    for requirement in declared(PYPROJECT["dependency-groups"][group]):
        assert locked[requirement.name] in requirement.specifier, f"{requirement}: run `make lock`"


@pytest.mark.parametrize("lock", ["operator", "serve", "build"])
def test_an_image_gets_the_versions_that_the_tests_run_on(lock):
    assert pins(lock).items() <= pins("dev").items()


def test_the_small_images_hold_no_library_for_building():
    assert not pins("serve").keys() & {"onnx", "pyarrow", "torch", "transformers"}
    assert not pins("operator").keys() & {"numpy", "onnxruntime", "torch"}
