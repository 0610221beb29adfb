"""`quantfleet build` and `quantfleet run`: the Jobs' stages in turn, with a folder as the store."""

import logging
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from quantfleet import output_folder
from quantfleet.local_sources import local_root, stand_in_volumes
from quantfleet.vendor_python import run_stage_in, warboy_python
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import ArtifactSummary, JobRequest, Stage, StageResult
from quantfleet_api.profiles import image_of, stages_of
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.spec.root import Spec
from quantfleet_cli.serve import serve_folder, server_options
from quantfleet_cli.validate import read_model
from quantfleet_runtime.core.artifact import REPORT_PAGE, read_info
from quantfleet_runtime.core.progress import show_progress
from quantfleet_runtime.core.scratch import scratch_folder
from quantfleet_runtime.gate.comparison import read_comparison
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store import CACHE_SECONDS
from quantfleet_runtime.store.layout import Layout

log = logging.getLogger(__name__)

_REJECTED = "rejected"


def build(args: Namespace) -> None:
    _build(*read_model(args.file, args.name), args, args.output)


def run(args: Namespace) -> None:
    model, others = read_model(args.file, args.name)
    options = server_options(args.server_options, model.spec.serving.as_written())
    with scratch_folder() as scratch:
        folder = args.output or scratch
        _build(model, others, args, folder)
        serve_folder(folder, args, *options)


def _build(model: QuantizedModel, others: list[dict[str, Any]], args: Namespace, folder: Path) -> None:
    show_progress()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so scratch is removed.
    output_folder.check_writable(folder)
    baseline = _baseline(args.baseline, model.spec)
    with scratch_folder() as scratch:
        store = Layout(scratch / "store" if args.no_cache else _cache_folder())
        store.forget_unused(CACHE_SECONDS)
        volumes = stand_in_volumes(scratch / "volumes", args.volumes, others)
        run_here = partial(run_stage, local_root=local_root(args.file, model.spec), volumes=volumes)
        result = _run_stages(model.spec, args.simulate_npus, store, baseline, run_here)
        if result.digest and result.summary:
            output_folder.remove_report(folder / _REJECTED)
            if result.cause and baseline and folder.samefile(args.baseline):
                folder /= _REJECTED  # The baseline stands for what is serving, which a failed change spares.
            output_folder.write(store, result.digest, folder, model.metadata.name)
            _print_summary(result.summary, folder, None if result.cause else result.digest)
    if result.cause:
        raise Failure(result.cause, result.message)


def _baseline(folder: Path | None, spec: Spec) -> tuple[str, str] | None:
    """The folder as a store's location, and the digest of its artifact."""
    if folder is None:
        if spec.gate.baseline:
            log.warning(
                "gate.baseline does not apply, because no --baseline names an artifact to compare with"
            )
        return None
    if spec.artifact:
        message = "--baseline: spec.artifact is imported as it is, with no rows to compare on; leave it out"
        raise Failure(Cause.INVALID_SPEC, message)
    try:
        _, digest = output_folder.verify(folder)
        passed = read_info(folder).summary.gate.passed
    except Failure as failure:
        raise Failure(failure.cause, f"--baseline: {failure}") from failure
    if not passed:
        raise Failure(
            Cause.ARTIFACT_REFUSED,
            f"--baseline: {folder} holds only the report of a model that failed its gate; name the output "
            "of a build that passed",
        )
    return str(folder.absolute()), digest


def _run_stages(
    spec: Spec,
    simulate: bool,
    store: Layout,
    baseline: tuple[str, str] | None,
    run_here: Callable[[JobRequest], StageResult],
) -> StageResult:
    location, serving = baseline or (None, None)
    stages = stages_of(spec)
    # RNGD's image only adds programs, which its stages look for. Warboy's is another Python.
    vendors = [stage for stage in stages if image_of(spec, stage) == "warboy"]
    run_there = partial(run_stage_in, warboy_python()) if vendors else run_here
    digests: dict[Stage, str] = {}
    for number, stage in enumerate(stages, 1):
        log.info("[%d/%d] %s", number, len(stages), stage)
        request = JobRequest(
            stage=stage,
            spec=spec.build_fields(),
            simulate=simulate,
            repository=store.location,
            inputs=digests,
            baseline=serving,
            baseline_repository=location,
        )
        result = run_there(request) if stage in vendors else run_here(request)
        if result.cause or not result.digest:
            break
        digests[stage] = result.digest
    return result


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantfleet" / "builds"
    folder = Path(os.environ.get("QUANTFLEET_CACHE") or default).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        Layout(folder).tags()
    except Failure as failure:
        raise Failure(
            failure.cause, f"the cache is damaged: {failure}; remove that file, or pass --no-cache"
        ) from failure
    except OSError as error:
        raise Failure(
            Cause.INVALID_SPEC,
            f"cannot create the cache {folder}: {error.strerror}; set QUANTFLEET_CACHE or pass --no-cache",
        ) from error
    return folder


def _comparison(folder: Path) -> str | None:
    """A comparison that went well. Any other is among the warnings, or is why the gate failed."""
    found = read_comparison(folder)
    return found.reason if found and found.compared and not found.worse else None


def _print_summary(summary: ArtifactSummary, folder: Path, digest: str | None) -> None:
    gate = summary.gate
    simulated = ", simulated" if gate.scored_on == "Simulation" else ""
    rows = {
        "Gate": f"{gate.in_brief()} ({gate.extent()}{simulated})",
        "Baseline": _comparison(folder) if digest else None,
        "Recipe": summary.recipe,
        "Speedup": summary.speedup and f"{summary.speedup:.2f}x",
        "Artifact": digest and f"{folder} ({digest})",
        "Report": folder / REPORT_PAGE,
    }
    warnings = (("Warning", warning) for warning in summary.warnings)
    for label, text in [*rows.items(), *warnings, ("Advice", summary.advice)]:
        if text:
            print(f"{label + ':':<10}{text}", flush=True)
