"""`quantfleet serve --simulate-npus` on a language model's folder."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager

from tests.serving.running import eventually


@contextmanager
def simulated(folder, name, *options):
    """Gives its URL once it has passed its self-check."""
    log = folder.parent / "log"
    command = [
        sys.executable,
        "-m",
        "quantfleet_cli",
        "serve",
        folder,
        "--port=0",
        "--simulate-npus",
        *options,
    ]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:

        def announced():
            assert process.poll() is None, log.read_text()
            return re.search(rf"Serving {name} \(furiosa_rngd_simulated\) on (\S+)/v1", log.read_text())

        try:
            yield eventually(announced, 180)[1]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0, log.read_text()
