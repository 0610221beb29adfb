"""What a serving pod's programs share: their settings, and saying why they stopped."""

import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import STORE_CREDENTIALS, StageResult
from quantfleet_api.server import CONFIG_VARIABLE, VERIFY_OPTION, ServerConfig
from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.serving.logs import log_as_json
from quantfleet_runtime.serving.settings import Settings

_log = logging.getLogger("quantfleet_runtime.serving")


def run_container(work: Callable[[], None], result_file: str) -> int:
    # A container's first process ignores SIGTERM unless it handles it. The server takes over once it listens.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    log_as_json()
    try:
        work()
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


def read_config() -> tuple[ServerConfig, Settings]:
    try:
        config = ServerConfig.model_validate_json(os.environ.get(CONFIG_VARIABLE, ""))
        self_check, options = (
            SelfCheck.model_validate(config.self_check),
            Server.model_validate({k: v for k, v in config.server.items() if k != VERIFY_OPTION}),
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise Failure(
            Cause.UNKNOWN_FORMAT,
            f"{CONFIG_VARIABLE} {'.'.join(map(str, problem['loc']))}: {problem['msg']}; "
            "use a server image of the operator's release",
        ) from error
    log_as_json(model=config.name, revision=config.revision)
    return config, Settings(
        config.name, config.revision, config.simulate, self_check, options, config.devices
    )


def pull(config: ServerConfig, artifact: Path) -> None:
    from quantfleet_runtime.store import pull_artifact

    # The volume outlives a killed container, so a new name for each start would fill it.
    shutil.rmtree(artifact, ignore_errors=True)
    cache = Path(config.cache_dir) if config.cache_dir else None
    pull_artifact(
        config.repository, config.digest, artifact, Path(STORE_CREDENTIALS), cache, config.trusted_keys or ()
    )
