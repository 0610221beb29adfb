"""Compiles a model's kernels. A bundle holds no weights, so fine-tunes of one architecture share it."""

import json
import logging
import os
import re
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import CPUS_VARIABLE
from quantfleet_runtime.core.artifact import KERNELS
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.store.cache import Cache
from quantfleet_runtime.targets.rngd.bundle import read_bundle
from quantfleet_runtime.targets.rngd.config import SHAPE_KEYS
from quantfleet_runtime.targets.rngd.families import family_of
from quantfleet_runtime.targets.rngd.fxb import Fxb, require_fxb
from quantfleet_runtime.targets.rngd.preflight import Plan

log = logging.getLogger(__name__)

_KERNEL_KEYS = (
    *SHAPE_KEYS,
    "architectures",
    "head_dim",
    "rms_norm_eps",
    "rope_scaling",
    "tie_word_embeddings",
)
_QUIET_SECONDS = 300


def compile_kernels(plan: Plan, cache: Cache, scratch: Path, output: Path) -> None:
    fxb = require_fxb()
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        work, cached = Path(name), Path(name, "cached")
        inputs = {**architecture(plan), "fxb": fxb.version(work)}
        # The artifact names the release that the prepare stage saw.
        if inputs["fxb"] != plan.tools:
            raise Failure(
                Cause.COMPILE_FAILED,
                f"fxb changed from {plan.tools} to {inputs['fxb']} meanwhile; run `quantfleet rebuild`",
            )
        cache("kernels", inputs, cached, lambda: _compile(fxb, plan, work, cached / KERNELS))
        shutil.copyfile(cached / KERNELS, output)


def architecture(plan: Plan) -> dict[str, Any]:
    """What two models must have in common to share a bundle."""
    return {
        **{key: plan.config.get(key) for key in (*_KERNEL_KEYS, *family_of(plan.config).kernel_keys)},
        "format": plan.format if plan.bfloat16 else plan.config["quantization_config"].get("format"),
        "options": plan.build_options(),
    }


def _workers() -> int:
    """Each takes a core and gigabytes of memory, so a Job must not start one for every core of its node."""
    requested = os.environ.get(CPUS_VARIABLE, "")
    return max(1, min(cpu_limit(), int(requested))) if requested.isdecimal() else cpu_limit()


def _compile(fxb: Fxb, plan: Plan, work: Path, output: Path) -> None:
    workers = _workers()
    log.info(
        "Compiling kernels, %d at a time. This can take hours; fine-tunes will share the result", workers
    )
    (work / "config.json").write_text(json.dumps(plan.config))
    outcome = fxb.run(
        *("build", "./", KERNELS, *plan.build_options(), f"--concurrency={workers}"),
        # Its own cache also keeps failures, and it would report slow kernels every five seconds.
        *("--no-compiler-cache", "--slow-kernel-threshold=0", "--build-report"),
        folder=work,
        on_line=_Progress(),
    )
    if outcome.status:
        raise Failure(Cause.COMPILE_FAILED, f"`fxb build` failed: {outcome.error()}")
    try:
        read_bundle(work / KERNELS)
    except ValueError as error:
        raise Failure(Cause.COMPILE_FAILED, f"what `fxb build` wrote is not a bundle: {error}") from error
    output.parent.mkdir(exist_ok=True)
    shutil.copyfile(work / KERNELS, output)


class _Progress:
    """Logs fxb's output, but of the bar that it draws every five seconds only a change or a sign of life."""

    def __init__(self) -> None:
        self._done, self._logged_at = "", 0.0

    def __call__(self, line: str) -> None:
        bar = re.match(r"\[.*?\] (\d+)/(\d+) ", line)
        if bar is None:
            if line.strip(" ─"):
                log.info("fxb: %s", line)
        elif bar[1] != self._done or time.monotonic() - self._logged_at >= _QUIET_SECONDS:
            self._done, self._logged_at = bar[1], time.monotonic()
            log.info("Compiled %s of %s kernels", bar[1], bar[2])
