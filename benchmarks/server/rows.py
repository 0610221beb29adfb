"""The measurements. Contenders take turns in short rounds, so that a busy machine slows them alike."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.server import load, models
from benchmarks.server.servers import (
    CLIENT_CORE,
    CORES,
    GRPC_ALONE,
    ON_SERVER_CORE,
    OURS,
    SERVER_CORE,
    Server,
    session_config,
    started,
)
from hack.host import run
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER, read_info
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.serving.grpc.messages import MESSAGES
from quantfleet_runtime.tasks import load_task

_PEERS = ("KServe", "MLServer")

_ONLY_LOAD = """
import json, os, sys, time, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for entry in json.loads(sys.argv[2]).items():
    options.add_session_config_entry(*entry)
onnxruntime.InferenceSession(sys.argv[1], options)
print(time.process_time(), flush=True)
os._exit(0)
"""


@dataclass(frozen=True)
class Row:
    case: str
    ours: str
    others: str
    result: str
    target: str
    met: bool


@dataclass(frozen=True)
class Rate:
    per_cpu_second: float
    per_second: float

    def __str__(self) -> str:
        return f"{self.per_cpu_second:,.0f} ({self.per_second:,.0f}/s)"


def _timed(work: Callable[[], int], cpu_clock: Callable[[], float]) -> Rate:
    cpu, wall = cpu_clock(), time.monotonic()
    count = work()
    return Rate(count / (cpu_clock() - cpu), count / (time.monotonic() - wall))


def _once(work: Callable[[Server], int], server: Server) -> Rate:
    return _timed(partial(work, server), server.cpu_seconds)


def _steady(work: Callable[[Server], int], server: Server) -> Rate:
    """For short rounds. After a pause ours observes each of the next 250 requests, and then 25 a second."""
    work(server)
    return _once(work, server)


@contextmanager
def _contenders(
    artifact: Path, names: Sequence[str], work: Callable[[Server], int], *, steady: bool = False
) -> Iterator[dict[str, Callable[[], Rate]]]:
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(name, artifact)) for name in (OURS, *names)}
        yield {name: partial(_steady if steady else _once, work, s) for name, s in servers.items()}


def _in_turns(contenders: Mapping[str, Callable[[], Rate]], rounds: int) -> dict[str, Rate]:
    """Medians, after a round of warming up."""
    taken = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds + 1)][1:]
    return {
        name: Rate(median(r[name].per_cpu_second for r in taken), median(r[name].per_second for r in taken))
        for name in contenders
    }


def _compared(case: str, rates: Mapping[str, Rate], others: Sequence[str], target: float) -> Row:
    ratio = rates[OURS].per_cpu_second / max(rates[name].per_cpu_second for name in others)
    shown = ", ".join(f"{name} {rates[name]}" for name in others)
    return Row(case, str(rates[OURS]), shown, f"{ratio:.2f}x", f"at least {target:g}x", ratio >= target)


def _throughput(case: str, rates: Mapping[str, Rate], others: Sequence[str], target: float) -> Row:
    """By the clock too, because a server that leaves its core idle loses nothing per CPU-second."""
    row = _compared(case, rates, others, target)
    ratio = rates[OURS].per_second / max(rates[name].per_second for name in others)
    return replace(row, result=f"{row.result} ({ratio:.2f}x by the clock)", met=row.met and ratio >= target)


def _request(name: str, datatype: str, shape: Sequence[int], **contents: object) -> bytes:
    return json.dumps({"inputs": [{"name": name, "datatype": datatype, "shape": shape, **contents}]}).encode()


def _text_requests(texts: Sequence[str]) -> list[bytes]:
    return [_request("text", "BYTES", [1], data=[text]) for text in texts]


def _repeat_json(server: Server) -> int:
    body = _request("x", "FP32", [1, 128], data=models.VALUES[0].tolist())
    return load.repeat_http(server, body, {"Content-Type": "application/json"}, seconds=1)


def _repeat_grpc(server: Server, quick: bool, connections: int = 1) -> int:
    pixels = models.PIXELS[:1]
    message = MESSAGES["ModelInferRequest"](model_name="model", raw_input_contents=[pixels.tobytes()])
    message.inputs.add(name="x", datatype="UINT8", shape=pixels.shape)
    return load.repeat_grpc(server, message.SerializeToString(), 128 if quick else 512, connections)


def small_json(artifact: Path, quick: bool) -> Iterator[Row]:
    with _contenders(artifact, _PEERS, _repeat_json) as contenders:
        yield _compared(
            "Trivial model, 128 values as JSON", _in_turns(contenders, 1 if quick else 7), _PEERS, 3
        )


def binary_tensor(artifact: Path, quick: bool) -> Iterator[Row]:
    pixels, rounds = models.PIXELS[:1], 1 if quick else 7
    header = _request("x", "UINT8", pixels.shape, parameters={"binary_data_size": pixels.nbytes})
    headers = {
        "Content-Type": "application/octet-stream",
        "Inference-Header-Content-Length": str(len(header)),
    }
    work = partial(load.repeat_http, body=header + pixels.tobytes(), headers=headers, seconds=1)
    with _contenders(artifact, ["Starlette"], work) as contenders:
        yield _compared("Trivial model, 150 KB over REST", _in_turns(contenders, rounds), ["Starlette"], 0.7)

    calls = partial(_repeat_grpc, quick=quick)
    with _contenders(artifact, [*_PEERS, GRPC_ALONE], calls, steady=True) as contenders:
        rates = _in_turns(contenders, rounds)
    row = _compared("Trivial model, 150 KB over gRPC", rates, _PEERS, 2)
    yield replace(row, others=f"{row.others}, {GRPC_ALONE} {rates[GRPC_ALONE]}")


def json_on_two_cores(artifact: Path, quick: bool) -> Iterator[Row]:
    yield _scaling("128 values as JSON", artifact, _repeat_json, quick)


def grpc_on_two_cores(artifact: Path, quick: bool) -> Iterator[Row]:
    work = partial(_repeat_grpc, quick=quick, connections=load.CONNECTIONS)
    yield _scaling("150 KB over gRPC", artifact, work, quick)


def _scaling(case: str, artifact: Path, work: Callable[[Server], int], quick: bool) -> Row:
    """By the clock. Both servers may use every core, and the callers take their part of them."""
    with ExitStack() as stack:
        servers = {str(count): stack.enter_context(started(OURS, artifact, count)) for count in (1, 2)}
        stack.callback(os.sched_setaffinity, 0, [CLIENT_CORE])
        os.sched_setaffinity(0, CORES)
        contenders = {name: partial(_steady, work, server) for name, server in servers.items()}
        one, two = _in_turns(contenders, 1 if quick else 9).values()
    ratio = two.per_second / one.per_second
    return Row(
        f"Two processes, {case}, on {len(CORES)} cores shared with the callers",
        str(two),
        f"one process {one}",
        f"{ratio:.2f}x by the clock",
        "over 1x",
        ratio > 1,
    )


def under_load(artifact: Path, quick: bool) -> Iterator[Row]:
    """The servers are sent text. The in-process session is spared even the tokenizer."""
    texts = models.sentences()[:64]
    task = load_task(artifact / TASK_FOLDER)
    tensors = [task.encode({"text": text}).tensors for text in texts]
    engine = OnnxEngine(artifact / MODEL, read_info(artifact).execution.session_config, threads=1)

    def in_process() -> int:
        os.sched_setaffinity(0, [SERVER_CORE])
        outputs = [engine.run(sample) for sample in tensors]
        os.sched_setaffinity(0, [CLIENT_CORE])
        return len(outputs)

    with _contenders(artifact, _PEERS, partial(load.send_each, bodies=_text_requests(texts))) as contenders:
        contenders["in-process"] = partial(_timed, in_process, time.thread_time)
        rates = _in_turns(contenders, 1 if quick else 15)
    yield _throughput("Quantized DistilBERT under load", rates, ["in-process"], 0.9)
    yield _throughput("Quantized DistilBERT under load", rates, _PEERS, 1)


def overload(artifact: Path, quick: bool) -> Iterator[Row]:
    bodies, seconds = _text_requests(models.sentences()[:64]), 6 if quick else 60
    with started(OURS, artifact) as server:
        work = partial(_timed, partial(load.send_each, server, bodies * 2), server.cpu_seconds)
        peak = _in_turns({OURS: work}, 1 if quick else 5)[OURS]
        cpu, wall = server.cpu_seconds(), time.monotonic()
        statuses, megabytes = load.send_at_rate(server, bodies, 10 * peak.per_cpu_second, seconds)
        served = Rate(statuses[200] / (server.cpu_seconds() - cpu), statuses[200] / (time.monotonic() - wall))
    times = round(statuses.total() / seconds / peak.per_cpu_second, 1)
    case = f"{times:.1f} times its capacity for {seconds} s"
    # A server that is slow to refuse holds the callers back, and so would get an easier test.
    sent = f"{statuses.total():,} requests"
    yield Row(f"{case}: load", sent, "", f"{times:.1f}x", "at least 10x", times >= 10)
    yield _throughput(f"{case}: throughput", {OURS: served, "peak": peak}, ["peak"], 0.8)
    # The first sixth fills the queue.
    filled, most = megabytes[len(megabytes) // 6], max(megabytes)
    growth = (f"{most / filled:.2f}x", "at most 1.05x", most <= filled * 1.05)
    yield Row(f"{case}: memory", f"{most:.0f} MB at most", f"{filled:.0f} MB with the queue full", *growth)
    others = statuses.total() - statuses[200] - statuses[429]
    counts = f"{statuses[200]:,} successes, {statuses[429]:,} 429s"
    yield Row(f"{case}: statuses", counts, "", f"{others} others", "no others", not others)


def start_to_ready(artifact: Path, quick: bool) -> Iterator[Row]:
    """`quantfleet serve` with both protocols. It checks the files' digests and runs the self-check, too."""
    config = session_config(artifact)
    ours, bare = [], []
    for _ in range(2 if quick else 7):
        with started(OURS, artifact) as server:
            ours.append((server.cpu_seconds(), time.monotonic() - server.started))
        start = time.monotonic()
        cpu = float(run(*ON_SERVER_CORE, sys.executable, "-c", _ONLY_LOAD, artifact / MODEL, config))
        bare.append((cpu, time.monotonic() - start))
    (our_cpu, our_wall), (bare_cpu, bare_wall) = (map(median, zip(*t[1:], strict=True)) for t in (ours, bare))
    ratio = our_wall / bare_wall
    yield Row(
        "Start to Ready, quantized DistilBERT",
        f"{our_wall:.2f} s ({our_cpu:.2f} of CPU)",
        f"importing ONNX Runtime and loading the session {bare_wall:.2f} s ({bare_cpu:.2f} of CPU)",
        f"{ratio:.2f}x",
        "at most 3x",
        ratio <= 3,
    )
