"""What a manifest's gate asks of a model, given its task and whether the rows have labels."""

from dataclasses import dataclass, replace

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.data import DataSource
from quantfleet_api.spec.gate import Gate
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.tasks.base import Metric, Task

AGREEMENT = "agreement"


@dataclass(frozen=True)
class Criterion:
    name: str
    metric: Metric | None
    """None where agreement with the float model is the score."""
    max_drop_points: float
    """The float model agrees with itself on 100%, so a minimum agreement is a largest drop as well."""
    min_agreement_percent: float | None = None
    """A second limit, beside a metric."""

    def within(self, headroom: float | None) -> "Criterion":
        """For the search, where a floor under the score leaves less room than the limit on the drop."""
        if headroom is None or headroom < 0:
            return self
        return replace(self, max_drop_points=min(self.max_drop_points, headroom))


def check_gate(gate: Gate, task: Task, *, labelled: bool, example: Label | None = None) -> Criterion:
    """Refuses a setting that could not be honoured. Cheap: call it before anything slow.

    `example` is any row's label, whose kind decides which metrics there are.
    """
    if gate.has("min_neighbors_percent") and task.name not in ("Embedding", "ImageEmbedding"):
        raise Failure(
            Cause.INVALID_SPEC,
            f"gate.minNeighborsPercent: a {task.name} model has no neighbors; remove it",
        )
    agreement_names = dict.fromkeys((AGREEMENT, task.agreement_name))
    metrics = task.metrics_for(example)
    offered = {n: m for kind in (task.metrics, *task.metrics_by_label.values()) for n, m in kind.items()}
    wanted = _known_metric(gate, task, [*offered, *agreement_names])
    if wanted in offered and not labelled:
        raise Failure(
            Cause.INVALID_SPEC,
            f"gate.metric: {wanted} needs labels, and the gate's rows have none; point gate.data at labelled "
            "rows (columns.label names their column), or remove gate.metric to score agreement",
        )
    if wanted in offered and wanted not in metrics:
        raise Failure(
            Cause.INVALID_SPEC,
            f"gate.metric: {wanted} cannot score {next(iter(metrics.values())).needs}, which the gate's rows "
            f"hold; choose one of {', '.join(metrics)}",
        )
    if labelled and metrics and wanted not in agreement_names:
        name = wanted or next(iter(metrics))
        # A manifest with both limits offers one for labelled rows and one for unlabelled rows.
        both_hold = gate.has("min_agreement_percent") and not gate.has("max_drop_points")
        # A multi-label model's metrics may see only its best label, and the others are answers too.
        both_hold = both_hold or task.multi_label
        return Criterion(
            name, metrics[name], gate.max_drop_points, gate.min_agreement_percent if both_hold else None
        )
    if gate.has("max_drop_points") and (wanted or not gate.has("min_agreement_percent")):
        why = f"gate.metric is {wanted}" if wanted else "the gate's rows have no labels"
        searched = "; gate.metric: ndcg for queries with their passages" if task.needs.passages else ""
        raise Failure(
            Cause.INVALID_SPEC,
            f"gate.maxDropPoints limits a score against labels, but {why}; score labelled rows "
            f"(gate.data, columns.label{searched}), or set gate.minAgreementPercent in its place",
        )
    return Criterion(task.agreement_name, None, 100 - least_agreement(gate, task))


def least_agreement(gate: Gate, task: Task) -> float:
    usual = None if gate.has("min_agreement_percent") else task.usual_agreement_percent
    return usual or gate.min_agreement_percent


def labels_are_a_guess(spec: BuildSpec, task: Task, source: DataSource | None = None) -> bool:
    """A bare graph does not say that its output is a classifier's, so its labels are a guess until asked for.
    `source` is the gate's unless given."""
    own = spec.gate.data or spec.calibration.data
    source = source or own
    asked = source is own and spec.gate.has("metric", "max_drop_points")
    asked = asked or bool(source.columns.label) or source.has("label_map", "first_class_index")
    return task.classes_need_labels and not asked


def _known_metric(gate: Gate, task: Task, names: list[str]) -> str | None:
    if gate.metric is None:
        return None
    for name in names:
        if name.lower() == gate.metric.lower():
            return name
    raise Failure(
        Cause.INVALID_SPEC,
        f'gate.metric: {task.name} has no metric "{gate.metric}"; choose one of {", ".join(names)}',
    )
