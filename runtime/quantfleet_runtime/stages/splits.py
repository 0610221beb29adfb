"""Sharing rows between calibration, tuning and the gate."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.samples import Sample

TUNING_ROWS = 512
_FEW_TUNING_ROWS = 256
"""Below this, a recipe's score is too noisy to choose by, and calibration's rows are used as well."""
_SPARE_GATE_ROWS, _OWN_GATE_ROWS = 1000, 10_000


@dataclass(frozen=True)
class Splits:
    """Positions in the rows that were split, so that no picture need be held in memory."""

    calibration: list[int]
    tuning: list[int]
    gate: list[int]
    """In the gate's own rows, if it has any."""
    gate_labelled: bool
    tuning_labelled: bool
    warnings: list[str]


@dataclass(frozen=True)
class Row:
    position: int
    labelled: bool
    content: bytes
    repeats: int = 0
    """How many more rows of the source hold the same input. They count for nothing."""

    @classmethod
    def of(cls, position: int, sample: Sample, repeats: int = 0) -> "Row":
        return cls(position, sample.label is not None, sample.fingerprint(), repeats)


def gate_limit(spec: BuildSpec) -> int:
    gate = spec.gate
    return gate.max_samples or max(_OWN_GATE_ROWS if gate.data else _SPARE_GATE_ROWS, gate.min_samples)


def rows_to_read(spec: BuildSpec) -> int:
    """From the calibration source."""
    return spec.calibration.samples + TUNING_ROWS + (0 if spec.gate.data else gate_limit(spec))


def split(
    spec: BuildSpec, rows: Sequence[Row], gate_rows: Sequence[Row] | None, *, use_labels: bool
) -> Splits:
    """Each source's rows are distinct.

    Calibration takes the first rows whatever the gate says, so a change of gate does not repeat it.
    """
    wanted, warnings = spec.calibration.samples, []
    calibration, rest = rows[:wanted], rows[wanted:]
    if not calibration:
        raise Failure(Cause.TOO_FEW_SAMPLES, "calibration.data: it has no rows")
    if len(calibration) < wanted:
        warnings.append(f"calibration.samples is {wanted}, but calibration.data has only {_counted(rows)}")

    offered = rest if gate_rows is None else gate_rows
    labelled = use_labels and any(row.labelled for row in offered)
    usable = [row for row in offered if row.labelled or not labelled]
    unlabelled = len(offered) - len(usable)
    if len(usable) < spec.gate.min_samples:
        raise _too_few(spec, rows if gate_rows is None else gate_rows, len(usable), unlabelled)
    if unlabelled:
        warnings.append(f"the gate left out {unlabelled} of {len(offered)} rows, which have no label")
    if use_labels and gate_rows is None and not labelled and any(row.labelled for row in calibration):
        warnings.append("the gate has no labels, because calibration took the few rows that have one")
    size = len(usable)
    if gate_rows is None:
        # The gate's minimum comes first; of what is left, tuning takes up to a third of all.
        size = max(spec.gate.min_samples, size - max(min(TUNING_ROWS, len(rest) // 3) - unlabelled, 0))
    # Pictures are sampled by name. This way not even their names decide a batch or a bootstrap's draws.
    gate = sorted(usable[: min(size, gate_limit(spec))], key=lambda row: row.content)

    # By content, because the two sources may be one file.
    scored = {row.content for row in gate}
    tuning = [row for row in rest if row.content not in scored][:TUNING_ROWS]
    if len(tuning) < _FEW_TUNING_ROWS:
        tuning += [row for row in calibration if row.content not in scored][: TUNING_ROWS - len(tuning)]
    tuning = tuning or list(calibration[:TUNING_ROWS])
    to_calibrate, to_tune, to_score = ([row.position for row in part] for part in (calibration, tuning, gate))
    return Splits(to_calibrate, to_tune, to_score, labelled, all(row.labelled for row in tuning), warnings)


def _counted(rows: Sequence[Row]) -> str:
    repeats = sum(row.repeats for row in rows)
    return f"{len(rows)} distinct rows ({repeats} more repeat them)" if repeats else f"{len(rows)} rows"


def _too_few(spec: BuildSpec, rows: Sequence[Row], usable: int, unlabelled: int) -> Failure:
    without = f", {unlabelled} have no label" if unlabelled else ""
    needs = f"which leaves {usable} for the gate, and gate.minSamples is {spec.gate.min_samples}"
    if spec.gate.data:
        message = f"gate.data: it has {_counted(rows)}{without}, {needs}; add rows, or lower gate.minSamples"
    else:
        taken = min(len(rows), spec.calibration.samples)
        message = (
            f"calibration.data: it has {_counted(rows)}, calibration takes {taken}{without}, {needs}; "
            "add rows, set gate.data, or lower calibration.samples or gate.minSamples"
        )
    if usable + unlabelled >= spec.gate.min_samples:
        message += "; or set gate.metric to agreement, which needs no labels"
    return Failure(Cause.TOO_FEW_SAMPLES, message)
