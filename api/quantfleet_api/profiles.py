"""Which stages a build has, and what each needs to run. The operator and a local build both go by this."""

from dataclasses import dataclass
from typing import Literal

from quantfleet_api.jobs import BUILD_STAGES, Stage
from quantfleet_api.spec.root import Spec, TargetName

Image = Literal["build", "warboy", "rngd"]
"""As the chart's `images` and the Dockerfile's targets name them."""


@dataclass(frozen=True)
class Profile:
    sdk_image: Image = "build"
    """Holds the vendor's tools."""
    sdk_stages: tuple[Stage, ...] = ()
    """The stages that use them."""


PROFILES: dict[TargetName, Profile] = {
    "CPU": Profile(),
    "Warboy": Profile("warboy", ("calibrate", "quantize")),
    "RNGD": Profile("rngd", BUILD_STAGES),
}


def stages_of(spec: Spec) -> tuple[Stage, ...]:
    return ("import",) if spec.artifact else BUILD_STAGES


def image_of(spec: Spec, stage: Stage) -> Image:
    profile = PROFILES[spec.target]
    return profile.sdk_image if stage in profile.sdk_stages else "build"
