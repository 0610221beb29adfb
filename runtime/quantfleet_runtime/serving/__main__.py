"""A serving pod's entry point: pull the artifact by digest and serve it, or say why not."""

import os
import sys
import tempfile
from pathlib import Path

from quantfleet_api.jobs import TERMINATION_LOG
from quantfleet_api.server import GRPC_PORT, GRPCS_PORT, HTTP_PORT, HTTPS_PORT
from quantfleet_runtime.serving.pod import pull, read_config, run_container


def main(result_file: str = TERMINATION_LOG) -> int:
    return run_container(_pull_and_serve, result_file)


def _pull_and_serve() -> None:
    config, settings = read_config()

    # Before they are imported: these libraries would start a thread for each of the node's cores.
    for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    from quantfleet_runtime.serving.listening import every_address
    from quantfleet_runtime.serving.server import serve

    artifact = Path(tempfile.gettempdir()) / "artifact"
    pull(config, artifact)
    if settings.options.tls:
        serve(artifact, settings, every_address(), HTTPS_PORT, GRPCS_PORT, (HTTP_PORT, GRPC_PORT))
    else:
        serve(artifact, settings, every_address(), HTTP_PORT, GRPC_PORT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
