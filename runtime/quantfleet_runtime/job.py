"""A Job's entry point: the request comes from the environment, the result goes to the termination message."""

import logging
import os
import signal
import sys
from pathlib import Path

from quantfleet_api.jobs import MOUNT_ROOT, REQUEST_VARIABLE, STORE_CREDENTIALS, TERMINATION_LOG, JobRequest
from quantfleet_runtime.core.progress import show_progress
from quantfleet_runtime.stages.pipeline import run_stage

log = logging.getLogger("quantfleet_runtime.job")


def main(result_file: str = TERMINATION_LOG) -> int:
    # A container's first process ignores SIGTERM unless it handles it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    show_progress()
    request = JobRequest.model_validate_json(os.environ[REQUEST_VARIABLE])
    result = run_stage(request, credentials=Path(STORE_CREDENTIALS), mounts=Path(MOUNT_ROOT))
    Path(result_file).write_text(result.as_termination_message(), encoding="utf-8")
    if result.cause and result_file == TERMINATION_LOG:
        log.error("%s: %s", result.cause.value, result.message)
    return 1 if result.cause else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
