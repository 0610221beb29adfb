"""The rows of a build: read from its sources, shared out, and written for the later stages."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import DataSource
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.data import Dataset, read_dataset
from quantfleet_runtime.gate.criterion import AGREEMENT, check_gate
from quantfleet_runtime.samples import Sample, write_samples
from quantfleet_runtime.stages.context import Context
from quantfleet_runtime.stages.prepared import Prepared, SourcePin
from quantfleet_runtime.stages.splits import Row, Splits, gate_limit, rows_to_read, split
from quantfleet_runtime.tasks.base import Task

log = logging.getLogger(__name__)

_CALIBRATION, _GATE = "calibration.data", "gate.data"
_MOST_REFUSED = 0.05
"""The share of rows that the model may refuse before the data is taken to be the wrong data."""


@dataclass
class Data:
    field: str
    samples: Sequence[Sample]
    pin: SourcePin
    rows: list[Row]
    warnings: list[str]


def read_data(context: Context, task: Task) -> list[Data]:
    """Calibration's source, then the gate's if it has its own."""
    spec = context.spec
    data = [read_rows(context, task, _CALIBRATION, spec.calibration.data, rows_to_read(spec))]
    if spec.gate.data:
        data.append(read_rows(context, task, _GATE, spec.gate.data, gate_limit(spec)))
    return data


def read_rows(context: Context, task: Task, field: str, source: DataSource, count: int) -> Data:
    log.info("Reading %s", field)
    dataset = _dataset(context, task, field, source, count)
    rows = []
    for position, sample in enumerate(dataset.samples):
        # An embedding's label is the similarity of two texts, and means nothing beside one.
        scorable = task.name != "Embedding" or "textPair" in sample.inputs
        rows.append(Row.of(position, sample if scorable else replace(sample, label=None)))
    return Data(field, dataset.samples, dataset.pin, rows, list(dataset.warnings))


def _dataset(context: Context, task: Task, field: str, source: DataSource, count: int) -> Dataset:
    spec = context.spec
    read = partial(
        read_dataset, source, field, access=context.access, count=count, seed=spec.calibration.seed
    )
    try:
        return read(needs=task.needs)
    except Failure as failure:
        if failure.cause not in (Cause.INVALID_DATA, Cause.LABELS_MISMATCHED):
            raise
        if task.needs.tensors and not spec.model.task:
            hint = "With no tokenizer or model.image, the model is taken to need bare tensors; see model.task"
            raise Failure(failure.cause, f"{failure}. {hint}") from failure
        # Labels that would never be scored need not be the model's.
        unscored = field == _CALIBRATION and spec.gate.data
        if task.needs.label and (unscored or task.name == "Embedding"):
            with suppress(Failure):
                dataset = read(needs=replace(task.needs, label=None))
                if unscored or "textPair" not in dataset.samples[0].inputs:
                    warning = f"{field}: its labels were left out, because they do not suit the model"
                    return replace(dataset, warnings=[*dataset.warnings, warning])
        raise


def drop_refused(data: Sequence[Data], task: Task) -> None:
    """Here, rather than in the middle of a later stage. Pictures were decoded when they were read."""
    for part in data:
        kept, problems = [], []
        for row in part.rows:
            sample = part.samples[row.position]
            try:
                task.encode(sample.inputs)
                kept.append(row)
            except Failure as failure:
                problems.append(f"{sample.origin}: {failure}")
        if problems:
            share = f"{len(problems)} of {len(part.rows)}"
            message = f"{part.field}: the model cannot take {share} rows ({problems[0]})"
            if len(problems) > _MOST_REFUSED * len(part.rows):
                raise Failure(Cause.INVALID_DATA, message)
            part.warnings.append(message)
        part.rows = kept


def split_rows(spec: BuildSpec, task: Task, data: Sequence[Data]) -> Splits:
    by_agreement = (spec.gate.metric or "").lower() in (AGREEMENT, task.agreement_name.lower())
    gate_rows = data[1].rows if len(data) > 1 else None
    splits = split(spec, data[0].rows, gate_rows, use_labels=bool(task.metrics) and not by_agreement)
    check_gate(spec.gate, task, labelled=splits.gate_labelled)
    return splits


def write_splits(prepared: Prepared, splits: Splits, data: Sequence[Data]) -> None:
    for purpose, part, positions, labelled in (
        ("calibration", data[0], splits.calibration, False),
        ("tuning", data[0], splits.tuning, splits.tuning_labelled),
        ("gate", data[-1], splits.gate, splits.gate_labelled),
    ):
        samples = (part.samples[position] for position in positions)
        write_samples(
            prepared.samples_file(purpose), (s if labelled else replace(s, label=None) for s in samples)
        )
    log.info(
        "Rows: %d to calibrate, %d to tune, %d for the gate (%s)",
        *map(len, (splits.calibration, splits.tuning, splits.gate)),
        "labelled" if splits.gate_labelled else "unlabelled",
    )
