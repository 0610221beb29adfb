"""What a comparison with the serving revision is made from, and what follows from it, for every target."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from quantfleet_api.schema import Record
from quantfleet_api.spec import gate as spec
from quantfleet_runtime.core.artifact import REPORT
from quantfleet_runtime.gate.interval import Interval
from quantfleet_runtime.gate.part import ROUNDING
from quantfleet_runtime.tasks.base import Answer


@dataclass(frozen=True)
class Baseline:
    """The serving revision's artifact."""

    digest: str
    folder: Path | None = None
    problem: str = ""
    """Why there is no folder."""
    same_float_model: bool = False
    """Whether it was quantized from the float model that is being built, with the same preprocessing."""
    answers: dict[Path, list[Answer]] = field(default_factory=dict, compare=False, repr=False)
    """By file of rows, so that several comparisons run the artifact once."""


class OldIndex(Record):
    """How the new model's queries fare in an index of the serving revision's vectors."""

    rebuild: bool
    reason: str
    metric: str | None = None
    serving: float | None = None
    mixed: float | None = None
    """The new queries' score."""
    interval: Interval | None = None


class Comparison(Record):
    """`gate.baseline` in report.json. The figures are unset where `compared` is false."""

    digest: str
    compared: bool
    passed: bool
    worse: bool = False
    reason: str
    metric: str | None = None
    serving: float | None = None
    quantized: float | None = None
    drop_points: float | None = None
    """For perplexity: by how many percent it rose."""
    max_drop_points: float | None = None
    interval: Interval | None = None
    samples: int | None = None
    lost: list[str] | None = None
    """The classes and slices that fell, where the overall score may have held."""
    index: OldIndex | None = None


class Incomparable(Exception):
    """Says why the two models cannot be scored alike, as a clause."""


def read_comparison(artifact: Path) -> Comparison | None:
    found = json.loads((artifact / REPORT).read_bytes())["gate"].get("baseline")
    return Comparison.model_validate(found) if found else None


def allowed_drop(gate: spec.Gate) -> float:
    return (gate.baseline or spec.Baseline()).max_drop_points


def not_compared(gate: spec.Gate, digest: str, why: object) -> Comparison:
    """A limit that cannot be checked is not met, or any change of the model's kind would get round it."""
    reason = f"not compared with the serving revision: {why}"
    if gate.baseline:
        reason = (
            f"gate.baseline is set, but the model cannot be compared with the serving revision: {why}; "
            "remove gate.baseline to replace it anyway"
        )
    return Comparison(digest=digest, compared=False, passed=gate.baseline is None, reason=reason)


def decide(
    gate: spec.Gate,
    digest: str,
    *,
    metric: str,
    serving: float,
    quantized: float,
    drop: float,
    interval: Interval,
    samples: int,
    extent: str,
    unit: str = " points",
) -> Comparison:
    """`extent` says what was scored, as in "400 rows"."""
    limit = allowed_drop(gate)
    # A drop that the rows prove is worth a warning, even where the limit allows it.
    worse = drop > limit + ROUNDING or interval.low > ROUNDING
    worst = max(drop, interval.high) if gate.require_confidence else drop
    passed = gate.baseline is None or worst <= limit + ROUNDING
    reason = f"{metric} is {quantized:.2f} against the serving revision's {serving:.2f} on {extent}"
    if worse:
        reason = f"the model is worse than the one before it: {reason}"
    if not passed and drop <= limit + ROUNDING:
        reason += (
            f", but at {interval.confidence_percent:g}% confidence it may be {interval.high:.2f}{unit} "
            f"worse, and gate.baseline.maxDropPoints is {limit:g}; gate.requireConfidence needs more rows"
        )
    elif gate.baseline:
        reason += f", and gate.baseline.maxDropPoints is {limit:g}"
    elif worse:
        reason += "; set gate.baseline to refuse such a model"
    return Comparison(
        digest=digest,
        compared=True,
        passed=passed,
        worse=worse,
        reason=reason,
        metric=metric,
        serving=serving,
        quantized=quantized,
        drop_points=drop,
        max_drop_points=limit,
        interval=interval,
        samples=samples,
    )
