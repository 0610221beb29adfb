"""Sharing rows between calibration, tuning and the gate."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.samples import Sample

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

    @classmethod
    def of(cls, position: int, sample: Sample) -> "Row":
        return cls(position, sample.label is not None, sample.fingerprint())


def gate_limit(spec: BuildSpec) -> int:
    gate = spec.gate
    return gate.max_samples or max(_OWN_GATE_ROWS if gate.data else _SPARE_GATE_ROWS, gate.min_samples)


def rows_to_read(spec: BuildSpec) -> int:
    """From the calibration source."""
    return spec.calibration.samples + TUNING_ROWS + (0 if spec.gate.data else gate_limit(spec))


def split(
    spec: BuildSpec, rows: Sequence[Row], gate_rows: Sequence[Row] | None, *, use_labels: bool
) -> Splits:
    """Calibration takes the first rows whatever the gate says, so a change of gate does not repeat it."""
    wanted, warnings = spec.calibration.samples, []
    calibration, rest = rows[:wanted], rows[wanted:]
    if not calibration:
        raise Failure(Cause.TOO_FEW_SAMPLES, "calibration.data: it has no rows")
    if len(calibration) < wanted:
        warnings.append(f"calibration.samples is {wanted}, but calibration.data has only {len(rows)} rows")

    offered = rest if gate_rows is None else gate_rows
    labelled = use_labels and any(row.labelled for row in offered)
    usable = [row for row in offered if row.labelled or not labelled]
    unlabelled = len(offered) - len(usable)
    if len(usable) < spec.gate.min_samples:
        raise _too_few(spec, len(rows if gate_rows is None else gate_rows), len(usable), unlabelled)
    if unlabelled:
        warnings.append(f"the gate left out {unlabelled} of {len(offered)} rows, which have no label")
    size = len(usable)
    if gate_rows is None:
        # A file may repeat its rows. Copies of calibration's serve only to reach the gate's minimum.
        calibrated = {row.content for row in calibration}
        usable.sort(key=lambda row: row.content in calibrated)
        size = sum(row.content not in calibrated for row in usable)
        # The gate's minimum comes first; of what is left, tuning takes up to a third of all.
        size = max(spec.gate.min_samples, size - max(min(TUNING_ROWS, len(rest) // 3) - unlabelled, 0))
    gate = usable[: min(size, gate_limit(spec))]

    # By content, because the two sources may be one file, and a file may repeat its rows.
    scored = {row.content for row in gate}
    tuning = [row for row in rest if row.content not in scored][:TUNING_ROWS]
    if len(tuning) < _FEW_TUNING_ROWS:
        tuning += [row for row in calibration if row.content not in scored][: TUNING_ROWS - len(tuning)]
    tuning = tuning or list(calibration[:TUNING_ROWS])
    positions = ([row.position for row in part] for part in (calibration, tuning, gate))
    return Splits(
        next(positions),
        next(positions),
        next(positions),
        labelled,
        all(row.labelled for row in tuning),
        warnings,
    )


def _too_few(spec: BuildSpec, total: int, usable: int, unlabelled: int) -> Failure:
    without = f", {unlabelled} have no label" if unlabelled else ""
    needs = f"which leaves {usable} for the gate, and gate.minSamples is {spec.gate.min_samples}"
    if spec.gate.data:
        message = f"gate.data: it has {total} rows{without}, {needs}; add rows, or lower gate.minSamples"
    else:
        taken = min(total, spec.calibration.samples)
        message = (
            f"calibration.data: it has {total} rows, calibration takes {taken}{without}, {needs}; add rows, "
            "set gate.data, or lower calibration.samples or gate.minSamples"
        )
    return Failure(Cause.TOO_FEW_SAMPLES, message)
