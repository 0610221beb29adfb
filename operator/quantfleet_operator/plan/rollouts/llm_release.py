"""Kernels run only in the furiosa-llm that compiled them, and that needs a driver at least as new."""

import re

from quantfleet_api.devices import DRIVER_LABEL
from quantfleet_api.jobs import ArtifactSummary
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.rollouts.nodes import requiring_one_of
from quantfleet_operator.settings import Settings

_FIRST_RELEASE = "2026.4.0"
"""Artifacts that name no release were compiled by this one, or by a patch of it."""
_TAGGED = re.compile(r"(?P<name>[^@]+):(?P<release>\d{4}\.\d+\.\d+)[\w.-]*(@.+)?")


def _release(summary: ArtifactSummary) -> str | None:
    return summary.language_model.release if summary.language_model else None


def engine_image(summary: ArtifactSummary, settings: Settings) -> str:
    """The chart's image, at the artifact's release. One whose tag names no release is taken on trust."""
    image, release = settings.images.furiosa_llm, _release(summary)
    tagged = _TAGGED.fullmatch(image)
    if tagged is None or tagged["release"] == release:
        return image
    if release is None and _series(tagged["release"]) == _series(_FIRST_RELEASE):
        return image
    return f"{tagged['name']}:{release or _FIRST_RELEASE}"


def _series(release: str) -> tuple[int, int]:
    major, minor, _ = map(int, release.split("."))
    return major, minor


def least_driver(summary: ArtifactSummary, settings: Settings) -> tuple[int, int] | None:
    release = _release(summary)
    return _series(release) if release and not settings.simulate_npus else None


def avoid_old_drivers(pod: KubeObject, summary: ArtifactSummary, settings: Settings) -> KubeObject:
    """A node without Furiosa's feature discovery has no labels, and is given the benefit of the doubt."""
    if not (least := least_driver(summary, settings)):
        return pod
    major, minor = f"{DRIVER_LABEL}.major", f"{DRIVER_LABEL}.minor"
    this_year = {"key": major, "operator": "In", "values": [str(least[0])]}
    late_enough = {"key": minor, "operator": "Gt", "values": [str(least[1] - 1)]}
    ways: list[list[KubeObject]] = [
        [{"key": major, "operator": "DoesNotExist"}],
        [{"key": major, "operator": "Gt", "values": [str(least[0])]}],
        [this_year, late_enough] if least[1] else [this_year],
    ]
    return requiring_one_of(pod, ways)
