"""What a stage is given besides its input folders."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.gate.comparison import Baseline
from quantfleet_runtime.quantization.outcome import Quantized
from quantfleet_runtime.store.cache import Cache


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
    search: Callable[[Path, Callable[[], Quantized]], Quantized] = lambda output, search: search()
    """Runs a search that writes into a folder, or restores its result if only the baseline has changed."""
    headroom: float | None = None
    """For the search: how many points the float model scores above the floors that the gate sets."""
