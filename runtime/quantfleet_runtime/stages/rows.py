"""The rows of a build: read from its sources, shared out, and written for the later stages."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import DataSource
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.prepared import Prepared, SourcePin
from quantfleet_runtime.core.samples import Label, Sample, write_samples
from quantfleet_runtime.data import Dataset, read_dataset
from quantfleet_runtime.data.queries import with_whole_index
from quantfleet_runtime.data.query_rows import names_query_and_passage
from quantfleet_runtime.data.table import listed
from quantfleet_runtime.gate.criterion import AGREEMENT, check_gate, labels_are_a_guess
from quantfleet_runtime.stages.splits import Row, Splits, gate_limit, rows_to_read, split
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import ranking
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
    index: Mapping[str, str] | None = None
    """The passages that each of its queries is searched among, by ID."""
    could_search: bool = False
    """Whether its columns are named like a query and its passage, and were not read so."""

    def example(self, positions: Sequence[int]) -> Label | None:
        return self.samples[positions[0]].label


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
    warnings, rows, unscorable = list(dataset.warnings), [], False
    for position, sample in enumerate(dataset.samples):
        # An embedding's label is the similarity of two texts, and means nothing beside one.
        if task.name == "Embedding" and len(sample.inputs) == 1 and sample.label is not None:
            sample, unscorable = replace(sample, label=None), True
        rows.append(Row.of(position, sample, dataset.repeats[position]))
    could_search = bool(task.needs.passages) and _could_search(dataset)
    if _feeds_gate(context.spec, field):
        if could_search and not context.spec.gate.metric:
            warnings.append(
                f"{field}: to score how well its queries find their passages, set gate.metric: ndcg"
            )
        _require_slices(context.spec, field, dataset)
        if unscorable:
            warnings.append(
                f"{field}: its labels are not scored, because an embedding's label is the similarity of two "
                "texts; set columns.textPair, or ignoreLabels"
            )
    index = dataset.passages if task.needs.passages == "index" else None
    return Data(field, dataset.samples, dataset.pin, rows, warnings, index, could_search)


def _could_search(dataset: Dataset) -> bool:
    if dataset.passages or not names_query_and_passage(dataset.columns):
        return False
    # Relevance comes in whole grades. Fractions are similarities.
    return all(not isinstance(s.label, float) or s.label.is_integer() for s in dataset.samples)


def _feeds_gate(spec: BuildSpec, field: str) -> bool:
    return field == _GATE or not spec.gate.data


def _uses_labels(spec: BuildSpec, task: Task) -> bool:
    by_agreement = (spec.gate.metric or "").lower() in (AGREEMENT, task.agreement_name.lower())
    return bool(task.metrics) and not by_agreement


def _require_slices(spec: BuildSpec, field: str, dataset: Dataset) -> None:
    if missing := [name for name in spec.gate.slices or () if name not in dataset.samples[0].slices]:
        raise Failure(
            Cause.INVALID_DATA,
            f'gate.slices: {field} has no column "{missing[0]}" (it has: {listed(dataset.columns, 30)}); '
            "correct gate.slices, or add the column (for a folder of images, in a metadata.csv)",
        )


def _dataset(context: Context, task: Task, field: str, source: DataSource, count: int) -> Dataset:
    spec = context.spec
    scored = _feeds_gate(spec, field) and _uses_labels(spec, task)
    read = partial(
        read_dataset,
        field=field,
        needs=task.needs,
        access=context.access,
        count=count,
        seed=spec.calibration.seed,
        distinct=True,
        slices=spec.gate.slices or (),
        labelled_from=(0 if field == _GATE else spec.calibration.samples) if scored else None,
    )

    if task.needs.passages and (spec.gate.metric or "").lower() in ranking.NAMES:
        try:
            return read(source=source, queries=True)
        except Failure as failure:
            # Any texts will do to calibrate.
            if scored or failure.cause is not Cause.INVALID_DATA:
                raise

    def unlabelled(why: str) -> Dataset:
        dataset = read(source=source.model_copy(update={"ignore_labels": True}))
        return replace(
            dataset, warnings=[*dataset.warnings, f"{field}: its labels were left out, because {why}"]
        )

    guessed = labels_are_a_guess(spec, task, source)
    try:
        dataset = read(source=source)
    except Failure as failure:
        if failure.cause not in (Cause.INVALID_DATA, Cause.LABELS_MISMATCHED):
            raise
        # Labels that would never be scored need not be the model's.
        unscored = not _feeds_gate(spec, field)
        if task.needs.label and (unscored or guessed or task.name == "Embedding"):
            with suppress(Failure):
                dataset = unlabelled(f"they do not suit the model ({failure.message.partition(': ')[2]})")
                if unscored or "textPair" not in dataset.samples[0].inputs:
                    return dataset
        is_bare = task.needs.tensors and task.classes_need_labels
        if is_bare and not spec.model.task and failure.cause is Cause.INVALID_DATA:
            hint = "With no tokenizer or model.image, the model is taken to need bare tensors; see model.task"
            raise Failure(failure.cause, f"{failure}. {hint}") from failure
        raise
    if guessed and scored:
        indices = [sample.label for sample in dataset.samples if isinstance(sample.label, int)]
        if indices and (max(indices) + 1) * 2 < len(task.needs.classes):
            return unlabelled(
                f"they end at {max(indices)}, and the model's output has {len(task.needs.classes)} values, "
                "which may be no classes; if they are, set gate.metric: accuracy"
            )
    return dataset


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
    gate_rows = data[1].rows if len(data) > 1 else None
    splits = split(spec, data[0].rows, gate_rows, use_labels=_uses_labels(spec, task))
    example = data[-1].example(splits.gate) if splits.gate_labelled else None
    check_gate(spec.gate, task, labelled=splits.gate_labelled, example=example)
    # Two sources may have two kinds of label, and the gate's metric reads only the gate's.
    if example is not None and type(data[0].example(splits.tuning)) is not type(example):
        return replace(splits, tuning_labelled=False)
    return splits


def write_splits(prepared: Prepared, splits: Splits, data: Sequence[Data]) -> None:
    for purpose, part, positions, labelled in (
        ("calibration", data[0], splits.calibration, False),
        ("tuning", data[0], splits.tuning, splits.tuning_labelled),
        ("gate", data[-1], splits.gate, splits.gate_labelled),
    ):
        samples: Iterable[Sample] = (part.samples[position] for position in positions)
        if purpose == "gate" and part.index:
            samples = with_whole_index(list(samples), part.index)
        if purpose == "calibration":  # Or a change of gate.slices would repeat the calibration.
            samples = (replace(sample, slices={}) for sample in samples)
        write_samples(
            prepared.samples_file(purpose), (s if labelled else replace(s, label=None) for s in samples)
        )
    log.info(
        "Rows: %d to calibrate, %d to tune, %d for the gate (%s)",
        *map(len, (splits.calibration, splits.tuning, splits.gate)),
        "labelled" if splits.gate_labelled else "unlabelled",
    )
