"""The hardware that models are built for."""

from importlib import import_module
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from quantfleet_runtime.targets.base import GraphTarget, Stages

# Imported on demand: each target's environment lacks the others' libraries.
_TARGETS = {
    "CPU": "quantfleet_runtime.targets.cpu",
    "Warboy": "quantfleet_runtime.targets.warboy.target",
    "RNGD": "quantfleet_runtime.targets.rngd.target",
}


def load_target(name: str) -> "GraphTarget | Stages":
    target: GraphTarget | Stages = import_module(_TARGETS[name]).TARGET
    return target


def load_graph_target(name: str) -> "GraphTarget":
    """For the stages of ONNX graphs, which run for no other kind of target."""
    return cast("GraphTarget", load_target(name))
