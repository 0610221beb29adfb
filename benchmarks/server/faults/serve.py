"""The server with its default options, on free ports of loopback."""

import sys
from pathlib import Path

from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.serving.logs import log_as_json
from quantfleet_runtime.serving.server import serve
from quantfleet_runtime.serving.settings import Settings

if __name__ == "__main__":
    log_as_json()
    serve(Path(sys.argv[1]), Settings("model", "r1", False, SelfCheck(), Server()), "127.0.0.1", 0, 0)
