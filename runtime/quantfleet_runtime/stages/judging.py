"""The gate of one build: what it tells the search, its verdict, and why it failed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from quantfleet_api.failures import Failure
from quantfleet_runtime.core.artifact import TASK_FOLDER, Execution
from quantfleet_runtime.core.engine import Engine
from quantfleet_runtime.core.samples import Label, Sample, SampleFile
from quantfleet_runtime.gate.baseline import compare
from quantfleet_runtime.gate.comparison import Comparison, allowed_drop
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.gate.scoring import Scored, score_rows
from quantfleet_runtime.gate.verdict import Verdict, judge
from quantfleet_runtime.quantization.outcome import LayerSensitivity, Quantized
from quantfleet_runtime.report import changed_rows
from quantfleet_runtime.report.advice import Advice, paste
from quantfleet_runtime.report.changed_rows import ChangedRow
from quantfleet_runtime.report.document import BuildReport
from quantfleet_runtime.report.next_steps import advise
from quantfleet_runtime.stages.pictures import FIELD
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import is_fast, load_task, with_exact_pixels
from quantfleet_runtime.tasks.base import Task

log = logging.getLogger(__name__)

_BLAMED_ROWS = 6


@dataclass(frozen=True)
class Judged:
    task: Task
    """The artifact's own."""
    candidate: Scored
    verdict: Verdict
    warnings: Sequence[str] = ()
    advice: Sequence[Advice] = ()


@dataclass(frozen=True)
class Judging:
    context: Context
    criterion: Criterion
    task: Task
    rows: SampleFile
    labels: Sequence[Label]
    reference: Scored

    @cached_property
    def headroom(self) -> float | None:
        """How many points the float model scores above `gate.minScore` and the baseline's floor."""
        gate, margins = self.context.spec.gate, []
        if gate.min_score is not None:
            own = self._answered(self.reference).scored_by(self.criterion).scores().float_score
            margins.append(own - gate.min_score)
        if gate.baseline and (found := self._compare(self.reference)) and found.drop_points is not None:
            margins.append(allowed_drop(gate) - found.drop_points)
        return min(margins, default=None)

    def verdict(self, candidate: Scored, *, same_model: bool) -> Verdict:
        return judge(
            *(self.context.spec.gate, self.criterion, self.task, self.reference, candidate, self.labels),
            same_model=same_model,
            slices=self.rows.slices,
            baseline=self._compare(candidate),
        )

    def try_artifact(self, staged: Path, engine: Engine, execution: Execution, *, same_graph: bool) -> Judged:
        """Where only the fast pixels fail it and nobody asked for them, the artifact gets the exact ones."""

        def attempt(task: Task, what: str) -> Judged:
            candidate = score_rows(engine, task, self.rows, execution, what)
            return Judged(
                task, candidate, self.verdict(candidate, same_model=same_graph and not is_fast(task))
            )

        first = attempt(load_task(staged / TASK_FOLDER), "quantized model")
        if first.verdict.passed or not is_fast(first.task):
            return first
        exact = attempt(with_exact_pixels(first.task), "quantized model with exact pixels")
        if self.context.spec.model.image_preprocessing:
            hint = f"the model passes the gate with exact pixels; set {FIELD}: Exact"
            advice = paste("Use the exact pixels, on which it passes.", model={"imagePreprocessing": "Exact"})
            return replace(first, warnings=[hint], advice=[advice]) if exact.verdict.passed else first
        exact.task.settings.save(staged / TASK_FOLDER)
        note = (
            f"pictures are preprocessed exactly, which is slower, because the fast way failed the gate "
            f"({first.verdict.reason}); set {FIELD}: Exact to skip that try"
        )
        return replace(exact, warnings=[note] if exact.verdict.passed else [])

    def explain(
        self,
        report: BuildReport,
        judged: Judged,
        quantized: Quantized,
        blame: Callable[[Sequence[Sample]], list[LayerSensitivity]],
    ) -> BuildReport:
        """Adds to the report of a failed gate the rows that changed, the layers to blame, and advice."""
        samples, shown = self.most_changed(report.gate, judged.candidate)
        try:
            layers = blame(samples[:_BLAMED_ROWS]) if samples else []
        except Failure as failure:  # Not worth the verdict.
            log.warning("The layers cannot be probed: %s", failure)
            layers = []
        if layers:
            quantized = replace(quantized, search=quantized.search.model_copy(update={"sensitivity": layers}))
        advice = advise(self.context.spec, self.criterion, report.gate, quantized, self.headroom)
        explanation = {
            "search": quantized.search,
            "changed_rows": shown,
            "advice": [*judged.advice, *advice],
        }
        return report.model_copy(update=explanation)

    def most_changed(self, verdict: Verdict, candidate: Scored) -> tuple[list[Sample], list[ChangedRow]]:
        """The rows, and what the report may show of them."""
        answered = self._answered(candidate)
        distances = changed_rows.most_changed(answered, verdict)
        by_row = {row: sample for row, sample in enumerate(self.rows) if row in distances}
        samples = [by_row[row] for row in distances]
        allowed = self.context.spec.report.show_rows
        return samples, changed_rows.show(answered, distances, samples) if allowed else []

    def _answered(self, candidate: Scored) -> Answered:
        return Answered(self.task, self.reference.answers, candidate.answers, self.labels, self.rows.slices)

    def _compare(self, candidate: Scored) -> Comparison | None:
        if (baseline := self.context.baseline) is None:
            return None
        gate = self.context.spec.gate
        return compare(gate, self.criterion, self.task, self.rows, self.reference, candidate, baseline)
