"""Runs a stage in Warboy's own interpreter, as its image would in a cluster."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import quantfleet_api
import quantfleet_runtime
from quantfleet.extras import requirement
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import JOB_COMMAND, REQUEST_VARIABLE, JobRequest, StageResult
from quantfleet_runtime.core.scratch import scratch_folder

VARIABLE = "QUANTFLEET_WARBOY_PYTHON"

_HAS_SDK = "import importlib.util as u, sys; sys.exit(u.find_spec('furiosa.quantizer') is None)"


def warboy_python() -> str:
    named = os.environ.get(VARIABLE)
    python = shutil.which(named or Path(sys.prefix).with_name(".venv-warboy") / "bin/python")
    if python and subprocess.run([python, "-c", _HAS_SDK], capture_output=True).returncode == 0:
        return str(python)
    problem = (
        f"{VARIABLE}={named} is not a Python with furiosa-quantizer" if named else f"{VARIABLE} is not set"
    )
    raise Failure(
        Cause.TOOL_MISSING,
        f"Warboy's SDK needs its own Python 3.10 environment, and {problem}. Make one with:\n"
        "  python3.10 -m venv .venv-warboy\n"
        f"  .venv-warboy/bin/pip install {requirement('warboy')}\n"
        f"  export {VARIABLE}=$PWD/.venv-warboy/bin/python",
    )


def run_stage_in(python: str, request: JobRequest) -> StageResult:
    with scratch_folder() as scratch:
        # This installation's code, whatever release the other environment holds, and none of its libraries.
        for package in (quantfleet_api, quantfleet_runtime):
            Path(scratch, package.__name__).symlink_to(Path(package.__path__[0]).resolve())
        result = Path(scratch, "result.json")
        environment = {**os.environ, REQUEST_VARIABLE: request.as_json(), "PYTHONPATH": str(scratch)}
        environment["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(python).parent)])
        finished = subprocess.run([python, *JOB_COMMAND[1:], result], env=environment)
        if not result.exists():
            message = f"{request.stage} stopped with exit code {finished.returncode} in {python}; see above"
            return StageResult(cause=Cause.INTERNAL_ERROR, message=message)
        return StageResult.model_validate_json(result.read_bytes())
