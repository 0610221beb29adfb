"""What the gate records of one part of the answers: a class, a slice, an output or the neighbors."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from quantfleet_api.schema import Record

Result = Literal["held", "fell", "failed", "untested"]
"""`fell` warns, and `untested` means that the gate has too few rows of it."""

ROUNDING = 1e-9
"""A drop of exactly the limit passes, however its subtraction rounds."""
SUSPICIOUS = 0.05
"""The p-value that is worth a warning, with no correction for the number of tests."""

_NAMED = 5


class Scores(Record):
    float_score: float = Field(alias="float")
    quantized: float

    @property
    def drop(self) -> float:
        return self.float_score - self.quantized


class Part(Record):
    name: str
    samples: int
    float_score: float | None = Field(default=None, alias="float")
    quantized: float | None = None
    result: Result
    reason: str | None = None
    """Why it fell or failed, as a clause."""

    @property
    def drop(self) -> float:
        return (self.float_score or 0) - (self.quantized or 0)


def worst_first(parts: Sequence[Part], result: Result) -> list[Part]:
    return sorted((part for part in parts if part.result == result), key=lambda part: -part.drop)


def explain(parts: Sequence[Part], result: Result) -> str | None:
    """The worst part with this result in full, and the others by name."""
    found = worst_first(parts, result)
    if len(found) < 2:
        return found[0].reason if found else None
    return f"{found[0].reason} (likewise {listed([part.name for part in found[1:]])})"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(f'"{name}"' for name in names[:_NAMED]) + more
