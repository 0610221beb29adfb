"""A server in a process of its own, and what tests ask of it."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import requests
import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from quantfleet_api.server import CALLERS_OUTCOMES, JUDGED_OUTCOMES

ROOT = Path(__file__).parents[2]
INFER = "/v2/models/model/infer"


def environment(**more):
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("api", "runtime", "."))
    return os.environ | {"PYTHONPATH": paths, **more}


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def tensor(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


def tokens(*ids):
    shape = [1, len(ids)]
    return {
        "inputs": [
            tensor("input_ids", "INT64", shape, ids),
            tensor("attention_mask", "INT64", shape, [1] * len(ids)),
        ]
    }


class Running:
    def __init__(self, process, controls):
        self.process = process
        self.controls = controls
        self._runs_taken = 0
        self.addresses = eventually(self._addresses)
        self.http, self.grpc = self.addresses.get("http"), self.addresses.get("grpc")

    def _addresses(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r"Serving .* on (http.*)\n", self.log())
        return found and dict(re.findall(r"(\w+)://([\d.:]+)", found[1]))

    def log(self):
        return (self.controls / "log").read_text()

    def request(self, method, path, **arguments):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, f"http://{self.http}{path}", timeout=60, **arguments)

    def get(self, path, **arguments):
        return self.request("GET", path, **arguments)

    def post(self, path=INFER, **arguments):
        return self.request("POST", path, **arguments)

    def over_grpc(self, **options):
        """The label, or the name of the status."""
        text = triton.InferInput("text", [1], "BYTES").set_data_from_numpy(np.array(["good"], object))
        with triton.InferenceServerClient(self.grpc) as client:
            try:
                return client.infer("model", [text], **options).as_numpy("label")[0].decode()
            except InferenceServerException as error:
                return error.status().removeprefix("StatusCode.")

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        wanted = {"model": "model", "revision": "r1", **labels}
        [value] = [s.value for f in families for s in f.samples if s.name == name and s.labels == wanted]
        return value

    def outcomes(self):
        outcomes = (*JUDGED_OUTCOMES, *CALLERS_OUTCOMES)
        counts = {outcome: self.metric("quantfleet_requests_total", outcome=outcome) for outcome in outcomes}
        return {outcome: count for outcome, count in counts.items() if count}

    def wait_for_pending(self, count):
        eventually(lambda: self.metric("quantfleet_pending_requests") == count)

    def take_runs(self):
        """The shape of the first input of each run since the last call."""
        # The server may be appending: emptying the file would lose a run, and the last line may be half.
        *whole, _ = (self.controls / "runs").read_text().split("\n")
        new, self._runs_taken = whole[self._runs_taken :], len(whole)
        return [json.loads(line) for line in new]

    @contextmanager
    def engine(self, fault):
        """Makes the engine hang, fail or lie."""
        (self.controls / fault).touch()
        try:
            yield
        finally:
            (self.controls / fault).unlink()


@contextmanager
def running(artifact, controls, *, python=sys.executable, module="launch", env=None, **settings):
    controls.mkdir(parents=True, exist_ok=True)
    with (controls / "log").open("w") as log:
        command = [python, "-m", f"tests.serving.{module}", artifact, controls, json.dumps(settings)]
        process = subprocess.Popen(command, stderr=log, env=environment(**env or {}), cwd=ROOT)
    try:
        yield Running(process, controls)
    finally:
        process.kill()
        process.wait()
