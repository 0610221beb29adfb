"""Times engines side by side, in CPU time."""

import time
from collections.abc import Sequence

import numpy as np

from quantfleet_runtime.core.engine import Engine
from quantfleet_runtime.core.tensors import Tensors


def cpu_seconds(engines: Sequence[Engine], rows: Sequence[Tensors], rounds: int = 25) -> list[float]:
    """The engines take turns, and each row's best time counts."""
    seconds = np.empty((rounds, len(engines), len(rows)))
    for turn, engine, row in np.ndindex(seconds.shape):
        began = time.process_time()
        engines[engine].run(rows[row])
        seconds[turn, engine, row] = time.process_time() - began
    return [float(total) for total in seconds.min(axis=0).sum(axis=1)]
