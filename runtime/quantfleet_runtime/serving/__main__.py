"""A serving pod's entry point: pull the artifact by digest and serve it, or say why not."""

import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

from pydantic import ValidationError

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import STORE_CREDENTIALS, TERMINATION_LOG, StageResult
from quantfleet_api.server import CONFIG_VARIABLE, GRPC_PORT, HTTP_PORT, ServerConfig
from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.serving.logs import log_as_json

_log = logging.getLogger("quantfleet_runtime.serving")


def main(result_file: str = TERMINATION_LOG) -> int:
    # A container's first process ignores SIGTERM unless it handles it. The server takes over once it listens.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    log_as_json()
    try:
        _pull_and_serve()
    except Failure as error:
        failure = error
    except Exception as error:
        _log.exception("The server stopped")
        failure = Failure(Cause.INTERNAL_ERROR, f"the server stopped with {type(error).__name__}: {error}")
    else:
        return 0
    _log.error("%s: %s", failure.cause.value, failure.message)
    Path(result_file).write_text(StageResult.of(failure).as_termination_message(), encoding="utf-8")
    return 1


def _pull_and_serve() -> None:
    try:
        config = ServerConfig.model_validate_json(os.environ.get(CONFIG_VARIABLE, ""))
        self_check, options = (
            SelfCheck.model_validate(config.self_check),
            Server.model_validate(config.server),
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise Failure(
            Cause.UNKNOWN_FORMAT,
            f"{CONFIG_VARIABLE} {'.'.join(map(str, problem['loc']))}: {problem['msg']}; "
            "use a server image of the operator's release",
        ) from error
    log_as_json(model=config.name, revision=config.revision)

    # Before they are imported: these libraries would start a thread for each of the node's cores.
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    from quantfleet_runtime.serving.server import serve
    from quantfleet_runtime.store import pull_artifact

    # The volume outlives a killed container, so a new name for each start would fill it.
    artifact = Path(tempfile.gettempdir()) / "artifact"
    shutil.rmtree(artifact, ignore_errors=True)
    cache = Path(config.cache_dir) if config.cache_dir else None
    pull_artifact(config.repository, config.digest, artifact, Path(STORE_CREDENTIALS), cache)
    serve(
        artifact,
        name=config.name,
        revision=config.revision,
        host="::" if socket.has_dualstack_ipv6() else "0.0.0.0",
        port=HTTP_PORT,
        grpc_port=GRPC_PORT,
        simulate=config.simulate,
        self_check=self_check,
        options=options,
        devices=config.devices,
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
