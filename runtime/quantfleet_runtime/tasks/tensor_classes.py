"""Scores against labels for a model of bare tensors whose one output may be a score for each class."""

from collections.abc import Sequence
from dataclasses import replace

from quantfleet_runtime.core.samples import Label
from quantfleet_runtime.tasks import metrics
from quantfleet_runtime.tasks.base import Answer, Metric, Rows


def class_metrics(classes: int) -> dict[str, Metric]:
    """Empty without classes. They go by the order of the scores, so logits will do."""

    def of_output(metric: Metric) -> Metric:
        def rows(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
            scores = (next(iter(answer.detail.values())) for answer in answers)
            return metric.rows([Answer({}, row.reshape(-1).astype(float)) for row in scores], labels)

        return replace(metric, rows=rows)

    offered = {
        "accuracy": metrics.top_k(1),
        **({"top5": metrics.top_k(5)} if classes > 5 else {}),
        "macroF1": metrics.of_predictions(metrics.macro_f1),
    }
    return {name: of_output(metric) for name, metric in offered.items()} if classes else {}
