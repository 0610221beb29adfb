"""Kubernetes timestamps, as seconds since the epoch and back, and the beat that work is gathered by."""

import time
from datetime import datetime, timezone

_BEAT_SECONDS = 0.25


def until_beat() -> float:
    """Changes come in bursts. Taken together they need fewer reconciles, and each finds the CPU warm."""
    return _BEAT_SECONDS - time.monotonic() % _BEAT_SECONDS


def seconds_of(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def timestamp_of(seconds: float, timespec: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec=timespec).replace("+00:00", "Z")
