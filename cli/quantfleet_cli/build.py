"""`quantfleet build` and `quantfleet run`."""

import signal
import sys
from argparse import Namespace
from pathlib import Path

import quantfleet
from quantfleet.manifest import Manifest, read_manifest
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import ArtifactSummary
from quantfleet_cli.serve import serve_folder, server_options
from quantfleet_runtime.core.artifact import REPORT_PAGE
from quantfleet_runtime.core.progress import show_progress
from quantfleet_runtime.core.scratch import scratch_folder
from quantfleet_runtime.gate.comparison import read_comparison


def build(args: Namespace) -> None:
    _build(read_manifest(args.file, args.name), args, args.output)


def run(args: Namespace) -> None:
    manifest = read_manifest(args.file, args.name)
    options = server_options(args.server_options, manifest.model.spec.serving.as_written())
    with scratch_folder() as scratch:
        folder = args.output or scratch / "artifact"  # Not `scratch` itself, which is locked already.
        _build(manifest, args, folder)
        serve_folder(folder, args, *options)


def _build(manifest: Manifest, args: Namespace, folder: Path) -> None:
    show_progress()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so scratch is removed.
    result = quantfleet.build(
        manifest,
        folder,
        baseline=args.baseline,
        simulate=args.simulate_npus,
        volumes={claim: path for claim, _, path in (text.partition("=") for text in args.volumes)},
        cache=not args.no_cache,
    )
    _print_summary(result.summary, result.folder, result.digest)
    if result.digest is None:
        raise Failure(Cause.GATE_FAILED, result.reason)


def _comparison(folder: Path) -> str | None:
    """A comparison that went well. Any other is among the warnings, or is why the gate failed."""
    found = read_comparison(folder)
    return found.reason if found and found.compared and not found.worse else None


def _print_summary(summary: ArtifactSummary, folder: Path, digest: str | None) -> None:
    gate, verdict = summary.gate, summary.unscored and summary.unscored.in_full()
    if gate:
        simulated = ", simulated" if gate.scored_on == "Simulation" else ""
        verdict = f"{gate.in_brief()} ({gate.extent()}{simulated})"
    rows = {
        "Gate": verdict,
        "Baseline": _comparison(folder) if digest and gate else None,
        "Recipe": summary.recipe,
        "Speedup": summary.speedup and f"{summary.speedup:.2f}x",
        "Artifact": digest and f"{folder} ({digest})",
        "Report": folder / REPORT_PAGE,
    }
    warnings = (("Warning", warning) for warning in summary.warnings)
    for label, text in [*rows.items(), *warnings, ("Advice", summary.advice)]:
        if text:
            print(f"{label + ':':<10}{text}", flush=True)
