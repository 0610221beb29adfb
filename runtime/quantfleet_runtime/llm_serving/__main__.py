"""The entry point of our two containers in a language model's pod: `pull` and `sidecar`."""

import signal
import sys
from pathlib import Path

from quantfleet_api.jobs import TERMINATION_LOG
from quantfleet_api.llm_server import ARTIFACT_FOLDER, ENGINE_PORT
from quantfleet_api.server import HTTP_PORT
from quantfleet_runtime.llm_serving.sidecar import require_language_model, run_sidecar
from quantfleet_runtime.serving.listening import bind, every_address
from quantfleet_runtime.serving.pod import pull, read_config, run_container


def _pull() -> None:
    # An init container that ends well starts the next, so half an artifact must not count as done.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    config, _ = read_config()
    pull(config, Path(ARTIFACT_FOLDER))
    require_language_model(Path(ARTIFACT_FOLDER), simulate=config.simulate)


def _sidecar() -> None:
    _, settings = read_config()
    with bind(every_address(), HTTP_PORT) as listener:
        run_sidecar(Path(ARTIFACT_FOLDER), settings, listener, ENGINE_PORT)


if __name__ == "__main__":
    sys.exit(run_container({"pull": _pull, "sidecar": _sidecar}[sys.argv[1]], TERMINATION_LOG))
