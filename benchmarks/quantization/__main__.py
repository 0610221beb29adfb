"""python -m benchmarks.quantization [--quick] [NAME...]. Builds log to standard error."""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.quantization import by_hand, large, with_nncf
from benchmarks.quantization.builds import CASES, Build, Spec, build, table
from hack.host import Problem
from quantfleet_runtime.report.document import describe_machine

_NAMES = (*CASES, "rebuild", "large")
_QUICK_NAMES = ("embedding", "rebuild", "large")
_RESULTS = (
    "Case",
    "Recipe",
    "Metric",
    "Rows",
    "Float",
    "Quantized",
    "Drop",
    "Gate",
    "Speedup",
    "Recipes tried",
)


def _spec(name: str, arguments: argparse.Namespace) -> Spec:
    spec = CASES[name].spec()
    if arguments.quick:
        spec["calibration"]["samples"] = 16
        spec["gate"]["maxSamples"] = 200
    if arguments.quick or arguments.search_seconds is not None:
        spec["quantization"] = {"searchSeconds": arguments.search_seconds or 0}
    return spec


def _result(name: str, built: Build) -> list[object]:
    report, gate, searched = built.report, built.report["gate"], built.search_seconds()
    return [
        *(name, report["recipe"]["name"], gate["metric"], gate["samples"]),
        *(f"{score:.2f}" for score in (gate["float"], gate["quantized"], gate["float"] - gate["quantized"])),
        "passed" if gate["passed"] else "failed",
        f"{report['speedup']:.2f}" if report["speedup"] else "-",
        len(report["search"]["candidates"]),
        "-" if searched is None else f"{searched:.0f}",
        f"{built.seconds:.0f}",
    ]


def _rebuilds(spec: Spec, scratch: Path) -> str:
    other_gate = spec | {"gate": spec["gate"] | {"maxDropPoints": 1.5}}
    builds = {"First": build(spec, scratch), "The same": build(spec, scratch)}
    builds["Another gate"] = build(other_gate, scratch)
    rows = [
        [
            title,
            f"{built.seconds:.0f}",
            *(
                "yes" if built.says(text) else "no"
                for text in ("Exporting", "Calibrated ", "The search took")
            ),
            re.findall("sha256:[0-9a-f]{12}", "".join(built.log))[-1],
        ]
        for title, built in builds.items()
    ]
    return table(("Manifest", "Seconds", "Exported", "Calibrated", "Searched", "Digest"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(_NAMES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="the smallest model, few rows and no search")
    parser.add_argument("--search-seconds", type=int, help="in place of the default")
    parser.add_argument("--no-hand", action="store_true", help="leave out the recipes tuned by hand")
    parser.add_argument("--cache", help="a build cache to keep; by default each name starts with none")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(_NAMES):
        parser.error(f"there is no {', '.join(unknown)}; choose from {', '.join(_NAMES)}")
    results, comparisons, peers, sections, failed = [], [], [], [], []
    for name in arguments.names or (_QUICK_NAMES if arguments.quick else _NAMES):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            scratch = Path(folder)
            os.environ["QUANTFLEET_CACHE"] = arguments.cache or str(scratch / "cache")
            try:
                if name == "rebuild":
                    sections.append(_rebuilds(_spec("embedding", arguments), scratch))
                elif name == "large":
                    sections.append(large.build_and_serve(scratch, 512 if arguments.quick else 8192))
                else:
                    built = build(_spec(name, arguments), scratch)
                    results.append(_result(name, built))
                    if CASES[name].target == "CPU" and built.report["gate"]["passed"]:
                        peers.append(with_nncf.compare(name, CASES[name], built, scratch))
                    if name in by_hand.RECIPES and not arguments.no_hand:
                        comparisons += by_hand.compare(name, CASES[name], built, scratch)
            except (Problem, RuntimeError) as error:
                failed.append(f"{name}: {error}")
    tables = (
        results and table((*_RESULTS, "Search (CPU-s)", "Build (s)"), results),
        peers and with_nncf.summary(peers, describe_machine()),
        comparisons and table(("Case", "Recipe", "Score", "Within 1 point", "Speedup"), comparisons),
    )
    print(*filter(None, tables), *sections, sep="\n")
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
