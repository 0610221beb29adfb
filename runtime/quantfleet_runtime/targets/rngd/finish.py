"""A language model's last stage: the gate, then the kernels, then the artifact or only its report."""

import logging
from pathlib import Path

from quantfleet_api.jobs import ArtifactSummary, GateFigures, LanguageModel, Origin
from quantfleet_api.spec.root import RngdSpec
from quantfleet_runtime.core.artifact import CHECKPOINT_FOLDER, KERNELS, ArtifactInfo, publish
from quantfleet_runtime.report.summary import brief_warnings
from quantfleet_runtime.targets.rngd.advice import advise
from quantfleet_runtime.targets.rngd.baseline import compare, score_serving
from quantfleet_runtime.targets.rngd.checkpoint import Checkpoint, load_tokenizer
from quantfleet_runtime.targets.rngd.kernels import compile_kernels
from quantfleet_runtime.targets.rngd.preflight import Plan
from quantfleet_runtime.targets.rngd.prepared import CALIBRATION, GATE, REFERENCE_FOLDER, Prepared
from quantfleet_runtime.targets.rngd.prompts import choose_prompts
from quantfleet_runtime.targets.rngd.report import Report, report_of
from quantfleet_runtime.targets.rngd.scoring import Scores, score
from quantfleet_runtime.targets.rngd.self_check import write_prompts
from quantfleet_runtime.targets.rngd.sequences import read_passages
from quantfleet_runtime.targets.rngd.verdict import judge
from quantfleet_runtime.targets.run import Run

log = logging.getLogger(__name__)


def finish(run: Run, output: Path) -> ArtifactInfo:
    """A failed gate returns normally, and leaves only artifact.json and the report in `output`."""
    spec, prepared = run.spec(RngdSpec), Prepared(run)
    plan, passages = prepared.facts.plan, read_passages(prepared.pull(GATE))
    serving = score_serving(run, prepared, passages)
    run.cache.store.pull(run.request.inputs["calibrate"], prepared.checkpoint())
    checkpoint = Checkpoint(prepared.checkpoint())
    checkpoint.check(plan.format)
    checkpoint.write_index()

    # Kept apart from the verdict, so that neither a new limit nor a retried compile runs the model again.
    scored = run.folder / "scores" / "scores.safetensors"
    inputs = {
        **prepared.digests(CHECKPOINT_FOLDER, REFERENCE_FOLDER, GATE),
        "": run.request.inputs["calibrate"],
    }
    log.info("Scoring the simulation")
    run.cache(
        "score",
        inputs,
        scored.parent,
        lambda: score(checkpoint, prepared.pull(REFERENCE_FOLDER), passages, scored),
    )
    scores = Scores.read(scored)
    lengths = [len(passage.scored) for passage in passages]
    verdict = judge(spec.gate, scores, lengths, plan.config["vocab_size"])
    if serving:
        verdict = verdict.against(compare(spec.gate, serving, scores.loss, lengths))
    log.info("The gate %s: %s", "passed" if verdict.passed else "failed", verdict.reason)
    calibrated = len(read_passages(prepared.pull(CALIBRATION)))
    advice = advise(spec, prepared.facts, verdict)
    report = report_of(prepared.facts, verdict, advice, checkpoint.size_bytes, calibrated)

    staged = run.new_folder("artifact")
    if verdict.passed:
        if not run.request.simulate and prepared.digests(KERNELS):
            prepared.pull(KERNELS).rename(staged / KERNELS)
        elif not run.request.simulate:
            compile_kernels(plan, run.cache, run.new_folder("kernels"), staged / KERNELS)
        tokenizer = load_tokenizer(checkpoint.folder)
        write_prompts(
            staged,
            choose_prompts(passages, scores, {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}),
        )
    checkpoint.folder.rename(staged / CHECKPOINT_FOLDER)
    report.write(staged)
    info = ArtifactInfo(
        target=spec.target, summary=_summary(report, plan, run.request.simulate), verdict=verdict.reason
    )
    publish(info, staged, output)
    return info


def _summary(report: Report, plan: Plan, simulate: bool) -> ArtifactSummary:
    gate = report.gate
    return ArtifactSummary(
        task=report.task,
        recipe=report.recipe["name"],
        gate=GateFigures(
            passed=gate.passed,
            metric="perplexity",
            float_score=round(gate.original_perplexity, 2),
            quantized=round(gate.perplexity, 2),
            samples=gate.samples,
            scored_on="Simulation",
            tokens=gate.tokens,
            kl_divergence=round(gate.kl_divergence.value, 4),
            top1_agreement_percent=round(gate.top1_agreement.value, 2),
        ),
        size_bytes=report.size.quantized_bytes,
        simulation_only=simulate,
        origin=Origin.of(report.sources["model"].uri, report.sources["model"].content),
        language_model=LanguageModel(
            devices=plan.devices,
            tensor_parallel_size=plan.tensor_parallel_size,
            max_model_length=plan.max_model_length,
            release=None if simulate else plan.release,
        ),
        warnings=brief_warnings(report.warnings),
        advice=report.advice[0].text if report.advice else None,
    )
