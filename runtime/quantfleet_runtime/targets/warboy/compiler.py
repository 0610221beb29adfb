"""furiosa-compiler, which comes from Furiosa's apt repository."""

import logging
import shutil
import subprocess
from pathlib import Path

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.targets.warboy.config import COMPILED, COMPILER_INPUT, read_config

log = logging.getLogger(__name__)

_QUOTED_CHARACTERS = 1500


def find_compiler() -> str:
    if program := shutil.which("furiosa-compiler"):
        return program
    raise Failure(
        Cause.TOOL_MISSING,
        "furiosa-compiler is not installed. It is the apt package furiosa-compiler in FuriosaAI's "
        "repository, which `make images` puts into the warboy image (see docs/warboy.md). To try the build "
        "without an NPU, simulate one: --simulate-npus, or the chart's simulateNPUs=true",
    )


def compile_model(artifact: Path, scratch: Path) -> None:
    settings, compiled = read_config(artifact).compiler, (artifact / COMPILED).resolve()
    log.info("Compiling for %s at batch size %d", settings.target_npu, settings.batch_size)
    command = [find_compiler(), str((artifact / COMPILER_INPUT).resolve()), "-o", str(compiled)]
    command += ["--target-npu", settings.target_npu, "-b", str(settings.batch_size)]
    try:
        # In scratch space, because a Job's working folder is read-only.
        result = subprocess.run(
            command,
            cwd=scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise Failure(Cause.TOOL_MISSING, f"furiosa-compiler cannot be started: {error}") from error
    log.info("furiosa-compiler: %s", result.stdout.strip())
    if result.returncode or not compiled.is_file() or not compiled.stat().st_size:
        outcome = f"exited with {result.returncode}" if result.returncode else "wrote no model"
        raise Failure(
            Cause.COMPILE_FAILED, f"furiosa-compiler {outcome}: {result.stdout.strip()[-_QUOTED_CHARACTERS:]}"
        )
