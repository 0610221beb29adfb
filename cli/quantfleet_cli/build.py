"""`quantfleet build` and `quantfleet run`: the Jobs' stages in turn, with a folder as the store."""

import logging
import os
import signal
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import BUILD_STAGES, ArtifactSummary, JobRequest, Stage, StageResult
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.spec import Spec
from quantfleet_cli import output_folder
from quantfleet_cli.serve import serve_folder, server_options
from quantfleet_cli.validate import read_model
from quantfleet_cli.vendor_python import run_stage_in, warboy_python
from quantfleet_runtime.artifact import REPORT_PAGE
from quantfleet_runtime.progress import show_progress
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store import CACHE_SECONDS
from quantfleet_runtime.store.layout import Layout

log = logging.getLogger(__name__)


def build(args: Namespace) -> None:
    _build(read_model(args.file, args.name), args, args.output)


def run(args: Namespace) -> None:
    model = read_model(args.file, args.name)
    options = server_options(args.server_options, model.spec.serving.as_written())
    with tempfile.TemporaryDirectory(prefix="quantfleet-") as scratch:
        folder = args.output or Path(scratch)
        _build(model, args, folder)
        serve_folder(folder, args, *options)


def _build(model: QuantizedModel, args: Namespace, folder: Path) -> None:
    show_progress()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so scratch is removed.
    output_folder.check_writable(folder)
    with tempfile.TemporaryDirectory(prefix="quantfleet-") as scratch:
        store = Layout(Path(scratch) if args.no_cache else _cache_folder())
        store.forget_unused(CACHE_SECONDS)
        result = _run_stages(model.spec, args.simulate_npus, store, local_root(args.file, model.spec))
        if result.digest and result.summary:
            output_folder.write(store, result.digest, folder, model.metadata.name)
            _print_summary(result.summary, folder, None if result.cause else result.digest)
    if result.cause:
        raise Failure(result.cause, result.message)


def _run_stages(spec: Spec, simulate: bool, store: Layout, root: Path) -> StageResult:
    stages: tuple[Stage, ...] = ("import",) if spec.artifact else BUILD_STAGES
    vendor = warboy_python() if spec.target == "Warboy" and not spec.artifact else None
    digests: dict[Stage, str] = {}
    for number, stage in enumerate(stages, 1):
        log.info("[%d/%d] %s", number, len(stages), stage)
        request = JobRequest(
            stage=stage,
            spec=spec.build_fields(),
            simulate=simulate,
            repository=store.location,
            inputs=digests,
        )
        if vendor and stage != "prepare":
            result = run_stage_in(vendor, request)
        else:
            result = run_stage(request, credentials=None, mounts=None, local_root=root)
        if result.cause or not result.digest:
            break
        digests[stage] = result.digest
    return result


def local_root(file: str, spec: Spec) -> Path:
    """The manifest's folder, unless its relative paths exist only from the working directory."""
    paths = [source.uri for source in spec.sources() if "://" not in source.uri]
    roots = (Path(file).absolute().parent, Path.cwd())
    return next((root for root in roots if all((root / path).exists() for path in paths)), roots[0])


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantfleet" / "builds"
    folder = Path(os.environ.get("QUANTFLEET_CACHE") or default).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Failure(
            Cause.INVALID_SPEC,
            f"cannot create the cache {folder}: {error.strerror}; set QUANTFLEET_CACHE or pass --no-cache",
        ) from error
    return folder


def _print_summary(summary: ArtifactSummary, folder: Path, digest: str | None) -> None:
    gate = summary.gate
    simulated = ", simulated" if gate.scored_on == "Simulation" else ""
    rows = {
        "Gate": f"{'passed' if gate.passed else 'FAILED'}: {gate.metric} {gate.float_score:.2f} float, "
        f"{gate.quantized:.2f} quantized ({gate.samples} samples{simulated})",
        "Recipe": summary.recipe,
        "Speedup": summary.speedup and f"{summary.speedup:.2f}x",
        "Artifact": digest and f"{folder} ({digest})",
        "Report": folder / REPORT_PAGE,
    }
    for label, text in [*rows.items(), *(("Warning", warning) for warning in summary.warnings)]:
        if text:
            print(f"{label + ':':<10}{text}", flush=True)
