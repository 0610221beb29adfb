"""What a stage is given besides its input folders."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.gate.comparison import Baseline

if TYPE_CHECKING:
    from quantfleet_runtime.targets.base import Quantized


class Cache(Protocol):
    def __call__(
        self, step: str, inputs: Mapping[str, Any], output: Path, produce: Callable[[], object]
    ) -> object:
        """Fills the folder `output`: from the store if `step` ran on these JSON `inputs` with the same
        tools before, and otherwise by calling `produce`."""


@dataclass(frozen=True)
class Access:
    """What sources may reach."""

    scratch: Path
    """For downloads and unpacked archives."""
    local_root: Path | None = None
    """What relative paths start from. None in a Job, where local paths are refused."""
    mounts: Path | None = None
    """`MOUNT_ROOT` in a Job. None in the CLI, where credentials come from the environment."""
    volumes: Path | None = None
    """What the CLI has in place of a Job's pvc/NAME and configmap/NAME."""


@dataclass(frozen=True)
class Context:
    spec: BuildSpec
    simulate: bool
    scratch: Path
    """Empty at the start of each stage, and removed after it."""
    access: Access
    cache: Cache
    baseline: Baseline | None = None
    """For the quantize stage. None where nothing is serving."""
    search: Callable[[Path, Callable[[], "Quantized"]], "Quantized"] = lambda output, search: search()
    """Runs a search that writes into a folder, or restores its result if only the baseline has changed."""
    headroom: float | None = None
    """For the search: how many points the float model scores above the floors that the gate sets."""
