"""Kubernetes timestamps, as seconds since the epoch and back."""

from datetime import datetime, timezone


def seconds_of(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()


def timestamp_of(seconds: float, timespec: str = "seconds") -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec=timespec).replace("+00:00", "Z")
