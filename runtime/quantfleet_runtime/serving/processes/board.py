"""The few numbers that a server's processes read too often to ask each other for, in shared memory.

Each number has one writer and is one aligned word, so there is no lock for a process to die with.
"""

import mmap
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from quantfleet_runtime.serving.processes.group import Activity

_PID, _HEALTHY_UNTIL, _LAST_ARRIVAL, _LISTENING = _COLUMNS = range(4)
OWNER = 0


def board_bytes(processes: int) -> int:
    return processes * len(_COLUMNS) * 8


class Board:
    """A row for each process. `place` is this one's."""

    def __init__(self, file: int, place: int) -> None:
        self._rows = np.frombuffer(mmap.mmap(file, 0), np.float64).reshape(-1, len(_COLUMNS))
        self._place = place

    def enter(self, place: int, pid: int) -> None:
        self._rows[place, _PID] = pid

    def clear(self, place: int) -> None:
        """For a process that has ended."""
        self._rows[place] = 0

    def vouch(self, seconds: float) -> None:
        """The owner's word that the engine is healthy. It runs out, as the owner itself may hang."""
        self._rows[OWNER, _HEALTHY_UNTIL] = time.monotonic() + seconds

    def is_healthy(self) -> bool:
        return bool(time.monotonic() < self._rows[OWNER, _HEALTHY_UNTIL])

    def activity(self, own: Activity) -> Activity:
        self._rows[self._place, _LAST_ARRIVAL:] = own
        last_arrival, listening = self._rows[:, _LAST_ARRIVAL:].max(axis=0)
        return Activity(float(last_arrival), bool(listening))

    def resident_bytes(self) -> int:
        """Of all the processes. A front's libraries are pages that the owner has too."""
        pages = 0
        for place, pid in enumerate(self._rows[:, _PID].tolist()):
            with suppress(OSError):  # It has ended.
                _, resident, shared, *_ = map(int, Path(f"/proc/{pid:.0f}/statm").read_bytes().split())
                pages += resident if place == OWNER else resident - shared
        return pages * mmap.PAGESIZE
