"""With no cluster: the engine as a child process, behind the same sidecar."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from quantfleet_api import llm_server
from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.llm_serving.sidecar import require_language_model, run_sidecar
from quantfleet_runtime.serving.listening import bind
from quantfleet_runtime.serving.settings import Settings

_STOP_SECONDS = 20


def serve(artifact: Path, settings: Settings, host: str, port: int, grpc_port: int | None) -> None:
    name, simulate, options = settings.name, settings.simulate, settings.options
    if grpc_port is not None or options.has("threads", "workers"):
        raise Failure(
            Cause.INVALID_SPEC,
            "--grpc-port, threads and workers do not apply to a language model; remove them",
        )
    require_language_model(artifact, simulate=simulate)
    summary = read_info(artifact).summary
    with bind(host, port) as listener:
        with bind(llm_server.ENGINE_HOST, 0) as spare:
            engine_port = spare.getsockname()[1]
        arguments = llm_server.engine_arguments(str(artifact.resolve()), name, summary, options, engine_port)
        # In a session of its own, or Ctrl-C would stop it under the requests that are being finished.
        engine = subprocess.Popen(
            [*_command(simulate), *arguments],
            env=os.environ | llm_server.ENGINE_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Nor does it see the terminal close, so that must unwind to here.
        signal.signal(signal.SIGHUP, lambda number, _: sys.exit(128 + number))
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

        async def supervise() -> None:
            while engine.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
            cause = Cause.INTERNAL_ERROR if simulate else Cause.DEVICE_UNAVAILABLE
            raise Failure(cause, f"the engine exited with code {engine.returncode}; its output is above")

        try:
            run_sidecar(artifact, settings, listener, engine_port, supervise)
        finally:
            engine.terminate()
            try:
                engine.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                engine.kill()


def _command(simulate: bool) -> list[str]:
    if simulate:
        return [sys.executable, *llm_server.SIMULATOR_COMMAND[1:]]
    if not shutil.which(llm_server.ENGINE_COMMAND[0]):
        raise Failure(
            Cause.TOOL_MISSING,
            "serving on an RNGD needs furiosa-llm on PATH; install it, or pass --simulate-npus",
        )
    return list(llm_server.ENGINE_COMMAND)
