"""The hardware that models are built for."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantfleet_runtime.targets.base import Target

# Imported on demand: each target's environment lacks the others' libraries.
_TARGETS = {
    "CPU": "quantfleet_runtime.targets.cpu",
    "Warboy": "quantfleet_runtime.targets.warboy.target",
}


def load_target(name: str) -> "Target":
    target: Target = import_module(_TARGETS[name]).TARGET
    return target
