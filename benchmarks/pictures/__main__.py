"""python -m benchmarks.pictures [--quick]

OpenCV and the servers take turns on one core, on the same files, and each round gives a ratio of CPU time.
"""

import argparse
import io
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import fmean, median, quantiles

import cv2
import numpy as np
import onnx
import onnx.parser
from PIL import Image

from benchmarks.quantization.builds import QUANTFLEET, Spec, build, source, table
from benchmarks.server.servers import CLIENT_CORE, ON_SERVER_CORE, SERVER_CORE, Server
from hack.host import Problem, command_line, wait_for
from quantfleet_runtime.report.document import describe_machine

_SIDE = 224
_CALLERS = 16
_OPENCV = "OpenCV's decode and bilinear resize alone"
_SERVERS = {
    "Fast, for a model that takes uint8": ("Fast", "uint8"),
    "Fast, for a model that takes float32": ("Fast", "float"),
    "Exact, for a model that takes float32": ("Exact", "float"),
}
_TARGETS = {"COCO photos": 0.85, "Enlarged to 1080p": 1.4, "Tiled to 1080p": 1.4}

_Seconds = Callable[[Sequence[bytes]], float]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pictures")
    parser.add_argument("--quick", action="store_true", help="prove that it runs; the figures are rough")
    rounds = 2 if parser.parse_args().quick else 7
    photos = [path.read_bytes() for path in sorted(Path(source("coco/images/val")["uri"]).glob("*.jpg"))]
    large = ([_at_1080p(photo, tiles) for photo in photos[:32]] for tiles in (1, 3))
    files = dict(zip(_TARGETS, (photos, *large), strict=True))
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        contenders: dict[str, _Seconds] = {_OPENCV: _in_opencv}
        for name, options in _SERVERS.items():
            artifact = build(_trivial(Path(scratch), *options), Path(scratch)).folder
            contenders[name] = partial(_in_server, stack.enter_context(_served(artifact)))
        columns = [_column(contenders, some, rounds) for some in files.values()]
    print(f"Pictures per CPU-second, and the ratio to OpenCV with its quartiles, on {describe_machine()}.\n")
    rows = [*zip(contenders, *columns, strict=True), ("Target for Fast", *map(str, _TARGETS.values()))]
    sizes = [f"{name} ({fmean(map(len, some)) / 1000:.0f} KB)" for name, some in files.items()]
    print(table(["From a JPEG to the answer", *sizes], rows))


def _column(contenders: dict[str, _Seconds], files: Sequence[bytes], rounds: int) -> list[str]:
    # The first round warms up.
    seconds = np.array([[each(files) for each in contenders.values()] for _ in range(rounds + 1)])[1:]
    cells = [f"{len(files) / median(seconds[:, 0]):.0f}"]
    for own in seconds.T[1:]:
        low, middle, high = quantiles(seconds[:, 0] / own, method="inclusive")
        cells.append(f"{len(files) / median(own):.0f}: **{middle:.2f}** ({low:.2f} to {high:.2f})")
    return cells


def _at_1080p(photo: bytes, tiles: int) -> bytes:
    """An enlarged photo is smooth. Three by three keep their detail, which a reduced scale cannot skip."""
    tile = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize((1920 // tiles, 1080 // tiles)))
    Image.fromarray(np.tile(tile, (tiles, tiles, 1))).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _trivial(folder: Path, preprocessing: str, dtype: str) -> Spec:
    """ResNet-50's preprocessing, before a model that reads three pixels."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 13]> trivial ({dtype}[N, 3, {_SIDE}, {_SIDE}] x)'
        " => (float[N, 3] logits) { first = Constant<value = int64[3] {0, 1, 2}>() flat = Flatten(x)"
        " three = Gather<axis=1>(flat, first) logits = Cast<to=1>(three) }"
    )
    onnx.save(model, file := folder / f"{dtype}.onnx")
    image: Spec = {"resizeShorterEdge": 256, "interpolation": "Bicubic"}
    if dtype == "float":
        image |= {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    return {
        "target": "CPU",
        "model": {"uri": str(file), "image": image, "imagePreprocessing": preprocessing},
        "calibration": {"data": source("coco/images/val") | {"ignoreLabels": True}, "samples": 16},
        "quantization": {"approach": "None"},
        "gate": {"minSamples": 64, "minAgreementPercent": 50.0, "maxClassDropPoints": 100.0},
    }


@contextmanager
def _served(artifact: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*ON_SERVER_CORE, *QUANTFLEET, "serve", str(artifact), f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            server = Server(process.pid, port, time.monotonic())
            wait_for("the server", lambda: server.ask("GET", "/v2/health/ready")[0] == 200)
            yield server
        finally:
            process.kill()


def _in_opencv(files: Sequence[bytes]) -> float:
    os.sched_setaffinity(0, [SERVER_CORE])
    began = time.thread_time()
    for file in files:
        picture = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)
        assert picture is not None
        cv2.resize(picture, (_SIDE, _SIDE))
    return time.thread_time() - began


def _in_server(server: Server, files: Sequence[bytes]) -> float:
    def call(connection: HTTPConnection, remaining: Iterator[bytes]) -> None:
        for file in remaining:
            connection.request("POST", "/predict", file, {"Content-Type": "image/jpeg"})
            response = connection.getresponse()
            if b'"label"' not in (answer := response.read()):
                raise Problem(f"a request got status {response.status}: {answer!r}")

    os.sched_setaffinity(0, [CLIENT_CORE])
    with ThreadPoolExecutor(_CALLERS) as pool, ExitStack() as stack:
        connections = [HTTPConnection("127.0.0.1", server.port, timeout=60) for _ in range(_CALLERS)]
        for connection in connections:
            stack.callback(connection.close)
        # The first pass connects, and a server that has been idle observes more of its requests for drift.
        for _ in range(2):
            began = server.cpu_seconds()
            list(pool.map(partial(call, remaining=iter(files)), connections))
        return server.cpu_seconds() - began


if __name__ == "__main__":
    command_line(main)
