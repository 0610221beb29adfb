"""Runs the real server, on an engine that a test can watch and break through files in a folder."""

import json
import sys
import time
from functools import partial
from pathlib import Path

from quantfleet_api.spec.server import SelfCheck, Server
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.serving import budget
from quantfleet_runtime.serving.logs import log_as_json
from quantfleet_runtime.serving.server import serve
from quantfleet_runtime.serving.settings import Settings


def watched(run, controls):
    def watched_run(engine, inputs):
        with (controls / "runs").open("a") as runs:
            print(json.dumps(next(iter(inputs.values())).shape), file=runs)
        while (controls / "hang").exists():
            time.sleep(0.005)
        if (controls / "fail").exists():
            raise RuntimeError("the device fell off the bus")
        outputs = run(engine, inputs)
        return {name: -tensor for name, tensor in outputs.items()} if (controls / "lie").exists() else outputs

    return watched_run


def main(artifact, controls, settings):
    settings = json.loads(settings)
    OnnxEngine.run = watched(OnnxEngine.run, Path(controls))
    # A stand-in for the cgroup, which no kernel enforces.
    (Path(controls) / "memory.max").write_text(str(settings.pop("memoryLimit", "max")))
    budget.memory_limit = partial(budget.memory_limit, Path(controls))
    log_as_json(model="model", revision="r1")
    given = Settings(
        name="model",
        revision="r1",
        simulate=settings.pop("simulate", False),
        devices=settings.pop("devices", 1),
        self_check=SelfCheck.model_validate(settings.pop("selfCheck", {"intervalSeconds": 3600})),
        options=Server.model_validate(settings),
    )
    serve(Path(artifact), given, "127.0.0.1", 0, 0, plain_ports=(0, 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
