from typing import get_args

import pytest

from quantfleet_api.profiles import PROFILES, image_of, stages_of
from quantfleet_api.spec.root import Spec, TargetName
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.targets.base import GraphTarget, Stages

BUILT = {"model": {"uri": "pvc://models/m"}, "calibration": {"data": {"uri": "pvc://models/rows.csv"}}}
IMPORTED = {"artifact": {"uri": f"oci://host/models@sha256:{'0' * 64}"}}


def images(**written):
    spec = Spec.model_validate(written)
    return [image_of(spec, stage) for stage in stages_of(spec)]


@pytest.mark.parametrize("target", get_args(TargetName))
def test_every_target_has_a_profile_and_a_line_in_the_runtimes_table(target):
    assert target in PROFILES
    assert isinstance(load_target(target), GraphTarget | Stages)


@pytest.mark.parametrize(
    ("target", "expected"),
    [("CPU", ["build"] * 3), ("Warboy", ["build", "warboy", "warboy"]), ("RNGD", ["rngd"] * 3)],
)
def test_only_the_stages_that_use_an_sdk_get_its_image(target, expected):
    assert images(target=target, **BUILT) == expected
    assert images(target=target, **IMPORTED) == ["build"]
