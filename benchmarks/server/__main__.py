"""python -m benchmarks.server [--quick] [--models DIR] [CASE...]"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.server import models, rows
from benchmarks.server.environments import python_of
from benchmarks.server.faults import run as faults
from benchmarks.server.servers import CLIENT_CORE
from hack.host import Problem, command_line, run
from hack.programs import programs

_CASES = {
    "json": (rows.small_json, "small"),
    "binary": (rows.binary_tensor, "large"),
    "json-cores": (rows.json_on_two_cores, "small"),
    "grpc-cores": (rows.grpc_on_two_cores, "large"),
    "load": (rows.under_load, "distilbert"),
    "overload": (rows.overload, "distilbert"),
    "start": (rows.start_to_ready, "distilbert"),
}
_FAULTS = {"memory": faults.memory, "sigterm": faults.sigterm}
"""These have no peers, and print tables of their own."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server")
    known = [*_CASES, *_FAULTS]
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(known)}; all by default")
    parser.add_argument("--quick", action="store_true", help="prove that it runs; the figures are rough")
    parser.add_argument(
        "--models", type=Path, metavar="DIR", help="keep the built models here, and reuse them"
    )
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    cases = args.cases or known
    if unknown := set(cases) - set(known):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if beside_peers := [case for case in cases if case in _CASES]:
        _compare(beside_peers, args)
    if not args.isolated:
        with tempfile.TemporaryDirectory() as scratch:
            for case in (case for case in cases if case in _FAULTS):
                _FAULTS[case](Path(scratch), args.quick)


def _compare(cases: list[str], args: argparse.Namespace) -> None:
    tools = programs("ip", "wrk", "h2load")
    if args.isolated:
        run(tools["ip"], "link", "set", "lo", "up")
        _measure(cases, args.models, args.quick)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.models or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for peer in ("kserve", "mlserver", "starlette"):
            python_of(peer)
        for case in cases:
            models.build(_CASES[case][1], folder)
        # The images hold bytecode. Without it, a start would mostly measure Python's compiler.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
        # KServe listens on every address, so the measuring goes on in a network of its own.
        command = [
            sys.executable,
            "-m",
            "benchmarks.server",
            *sys.argv[1:],
            "--isolated",
            f"--models={folder}",
        ]
        if subprocess.run(["unshare", "--map-root-user", "--net", *command], check=False).returncode:
            raise Problem("the measurements did not finish")


def _measure(cases: list[str], folder: Path, quick: bool) -> None:
    os.sched_setaffinity(0, [CLIENT_CORE])
    print(
        "Requests per CPU-second (and per second), with each server on one core and 16 callers on another.\n"
    )
    print("| Case | QuantFleet | Beside | Result | Target | Met |\n|---|---|---|---|---|---|")
    for case in cases:
        measure, model = _CASES[case]
        for row in measure(folder / model, quick):
            cells = (row.case, row.ours, row.others, row.result, row.target, "yes" if row.met else "**no**")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    command_line(main)
