"""The last stage: quantize, gate, and write an artifact or only the report of its failure."""

import filecmp
import logging
import shutil
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import ArtifactSummary, GateFigures, Origin
from quantfleet_runtime.core.artifact import MODEL, REPORT_PAGE, TASK_FOLDER, ArtifactInfo, Execution, publish
from quantfleet_runtime.core.engine import OnnxEngine, open_engine
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.gate.criterion import AGREEMENT, check_gate, labels_are_a_guess
from quantfleet_runtime.gate.scoring import score_rows
from quantfleet_runtime.gate.validity import (
    count_overlap,
    require_enough,
    require_findings,
    require_sound_reference,
)
from quantfleet_runtime.gate.verdict import doubts
from quantfleet_runtime.quantization.outcome import Quantized
from quantfleet_runtime.report.document import BuildReport, GateReport, Size, describe_machine, versions
from quantfleet_runtime.report.latency import Timing, check_report
from quantfleet_runtime.report.page import render_page
from quantfleet_runtime.report.performance import measure_artifact, measure_simulated
from quantfleet_runtime.report.summary import brief_advice, brief_recipe, brief_warnings
from quantfleet_runtime.stages.judging import Judging
from quantfleet_runtime.stages.pictures import recipe_of_pixels
from quantfleet_runtime.targets import load_graph_target
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import distribution, load_task, self_check, with_exact_pixels
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.evaluation import run_rows

log = logging.getLogger(__name__)


def quantize(context: Context, prepared: Prepared, calibrated: Path, output: Path) -> ArtifactInfo:
    """A failed gate returns normally, and leaves only artifact.json and the report in `output`."""
    spec, rows = context.spec, prepared.gate()
    target, task = load_graph_target(spec.target), with_exact_pixels(load_task(prepared.task_folder))
    labels = [label for label in rows.labels if label is not None]
    require_enough(spec.gate, len(rows))
    criterion = check_gate(spec.gate, task, labelled=bool(labels), example=next(iter(labels), None))
    check_report(spec.report, task)

    # Before the search, which would spend minutes on labels that turn out to be wrong.
    reference = score_rows(OnnxEngine(prepared.model), task, rows, Execution(), "float model")
    warnings = []
    try:
        require_sound_reference(criterion, reference, labels)
    except Failure as failure:
        if failure.cause is not Cause.LABELS_MISMATCHED or not labels_are_a_guess(spec, task):
            raise
        warnings.append("the labels are not scored, because the model's output does not predict them")
        spec = spec.model_copy(update={"gate": spec.gate.model_copy(update={"metric": AGREEMENT})})
        context, labels = replace(context, spec=spec), []
        criterion = check_gate(spec.gate, task, labelled=False)
    require_findings(task, reference)

    staged = context.scratch / "artifact"
    shutil.copytree(prepared.task_folder, staged / TASK_FOLDER)
    judging = Judging(context, criterion, task, rows, labels, reference)
    aimed = replace(context, headroom=judging.headroom)
    search = partial(target.quantize, aimed, prepared, calibrated, staged)
    # A kept search did not aim at the floor that this baseline sets.
    narrowed = spec.gate.baseline and criterion.within(judging.headroom) != criterion
    quantized = search() if narrowed else context.search(staged, search)
    # From here on, only what the artifact holds: a target may have moved preprocessing into the graph.
    execution = quantized.execution
    engine = open_engine(staged / MODEL, execution)
    same_graph = execution.engine == "ONNXRuntime" and filecmp.cmp(
        prepared.model, staged / MODEL, shallow=False
    )
    judged = judging.try_artifact(staged, engine, execution, same_graph=same_graph)
    served_task, candidate, verdict = judged.task, judged.candidate, judged.verdict
    log.info("The gate %s: %s", "passed" if verdict.passed else "failed", verdict.reason)

    if verdict.passed:
        chosen = self_check.choose(served_task, reference.answers, candidate.answers)
        samples = [sample for row, sample in enumerate(rows) if row in chosen]
        self_check.record(staged, served_task, partial(run_rows, engine, execution=execution), samples)
        distribution.record(staged, served_task, candidate.answers, prepared.calibration())
        target.compile(context, staged)
    del engine

    overlap = count_overlap(rows, chain(prepared.calibration(), prepared.tuning()))
    warnings = [*doubts(spec.gate, criterion, verdict), *judged.warnings, *warnings]
    if overlap:
        fix = "keep gate.data apart from" if spec.gate.data else "add rows to"
        warnings.append(
            f"{overlap} of the gate's {len(rows)} rows also served to calibrate or tune the model, which "
            f"flatters its score; {fix} calibration.data"
        )
    gate = GateReport(**dict(verdict), scored_on=target.scored_on, overlapping_samples=overlap)
    report = _report(context, task, prepared, quantized, staged, gate, warnings)
    if not verdict.passed:
        blame = partial(target.blame, context, prepared, calibrated, staged)
        report = judging.explain(report, judged, quantized, blame)
    elif task.settings.detection:  # A point of mAP says little about what the boxes look like.
        report = report.model_copy(update={"changed_rows": judging.most_changed(verdict, candidate)[1]})
    for warning in report.warnings:
        log.warning("%s", warning)

    report.write(staged)
    (staged / REPORT_PAGE).write_text(render_page(report), encoding="utf-8", errors="replace")
    info = ArtifactInfo(
        target=spec.target,
        summary=_summary(report, quantized, simulate=context.simulate),
        execution=execution,
        verdict=verdict.reason,
    )
    publish(info, staged, output)
    return info


def _report(
    context: Context,
    task: Task,
    prepared: Prepared,
    quantized: Quantized,
    staged: Path,
    gate: GateReport,
    warnings: list[str],
) -> BuildReport:
    options = context.spec.report
    if gate.scored_on == "Simulation":
        performance = measure_simulated(options, task, prepared, quantized)
    else:
        performance = measure_artifact(options, task, prepared, quantized, staged / MODEL, context.scratch)
    provenance = prepared.provenance()
    export = dict(provenance.export)
    original = [Timing.model_validate(timing) for timing in export.pop("latency", [])]
    return BuildReport(
        target=context.spec.target,
        task=task.name,
        recipe={"name": quantized.name, **quantized.recipe, **recipe_of_pixels(staged)},
        speedup=performance.speedup,
        speedup_note=performance.note,
        gate=gate,
        size=Size(float_bytes=_graph_bytes(prepared.model), quantized_bytes=_graph_bytes(staged / MODEL)),
        execution=quantized.execution,
        search=quantized.search,
        operators=performance.operators,
        latency=[*original, *performance.latency],
        warnings=[*warnings, *quantized.warnings, *provenance.warnings, *performance.warnings],
        sources=provenance.sources,
        samples={
            "calibration": len(prepared.calibration()),
            "tuning": len(prepared.tuning()),
            "gate": gate.samples,
        },
        export=export,
        versions=versions(),
        machine=describe_machine(),
    )


def _graph_bytes(model: Path) -> int:
    """With the external weights that lie beside it."""
    files = (path for path in model.parent.iterdir() if path.is_file())
    return sum(p.stat().st_size for p in files if p.name.startswith(model.name) or p.suffix == ".data")


def _summary(report: BuildReport, quantized: Quantized, *, simulate: bool) -> ArtifactSummary:
    gate = report.gate
    return ArtifactSummary(
        task=report.task,
        recipe=brief_recipe(quantized.name),
        gate=GateFigures(
            passed=gate.passed,
            metric=gate.metric,
            float_score=round(gate.float_score, 2),
            quantized=round(gate.quantized, 2),
            samples=gate.samples,
            scored_on=gate.scored_on,
        ),
        speedup=report.speedup,
        origin=Origin.of(report.sources["model"].uri, report.sources["model"].content),
        size_bytes=report.size.quantized_bytes,
        simulation_only=simulate and gate.scored_on == "Simulation",
        processing_elements=quantized.processing_elements,
        warnings=brief_warnings(report.warnings),
        advice=brief_advice(report.advice[0].text) if report.advice else None,
    )
