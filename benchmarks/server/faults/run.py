"""Each load against a fresh server, beside one well-behaved caller for each protocol.

The server reads its limit from a stand-in for the cgroup, in a mount namespace of its own. No kernel enforces
it, so the peak is measured, and shows by how much a server would have passed the limit.
"""

import asyncio
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.server.faults import callers, models
from benchmarks.server.faults.callers import GOOD, Outcomes
from benchmarks.server.faults.models import PIXELS
from benchmarks.server.faults.stopping import Started, stop_under_load
from hack.host import ROOT, wait_for

LIMIT_MIB = 512

_Caller = Callable[[Started, Outcomes], Coroutine[Any, Any, None]]
_SMALL = {"pictures": (1, *PIXELS), "wide": (1, 1)}


def _rest(request: Callable[[], bytes]) -> _Caller:
    made = cache(request)
    return lambda server, outcomes: callers.rest(lambda: server.port, made(), outcomes, pause=1)


def _grpc(message: Callable[[], bytes]) -> _Caller:
    made = cache(message)
    return lambda server, outcomes: callers.unary([server.grpc_port], made(), outcomes, pause=1)


def _silent(sent: bytes) -> _Caller:
    return lambda server, _: callers.silent_rest(server.port, sent)


def _silent_grpc(message: bytes | None) -> _Caller:
    return lambda server, _: callers.silent_grpc(server.grpc_port, message)


LOADS: dict[str, tuple[str, int, _Caller]] = {
    "RGBA PNG of 8900 x 8900": ("pictures", 1, _rest(lambda: models.post(models.picture("RGBA", 8900)))),
    "RGBA PNGs of 4000 x 4000": ("pictures", 4, _rest(lambda: models.post(models.picture("RGBA", 4000)))),
    "30 MB by REST": ("pictures", 64, _rest(lambda: models.over_rest(50, *PIXELS))),
    "30 MB of JSON": ("pictures", 64, _rest(lambda: models.as_json(50, *PIXELS))),
    "30 MB by gRPC": ("pictures", 64, _grpc(lambda: models.over_grpc(50, *PIXELS))),
    "Unread 8 MB answers, REST": ("wide", 150, _silent(models.over_rest(64, 1))),
    "Unread 8 MB answers, as JSON": ("wide", 150, _silent(models.over_rest(64, 1, binary_answer=False))),
    "Unread 8 MB answers, gRPC": ("wide", 150, _silent_grpc(models.over_grpc(64, 1))),
    "Half-sent heads": ("wide", 500, _silent(b"POST /predict HTTP/1.1\r\nX: " + b"x" * 60_000)),
    "Stalled bodies": ("wide", 256, _silent(models.post(bytes(1 << 20))[:-1])),
    "Stalled gRPC calls": ("wide", 256, _silent_grpc(None)),
}
"""The model, how many callers there are, and what each does."""


def _mixed(model: str) -> tuple[str, int, _Caller]:
    each = cycle([caller for its_model, _, caller in LOADS.values() if its_model == model])
    return model, 60, lambda server, outcomes: next(each)(server, outcomes)


LOADS |= {"Pictures and large requests at once": _mixed("pictures"), "All that stall at once": _mixed("wide")}


def memory(folder: Path, quick: bool) -> None:
    print(f"\n| Load, under {LIMIT_MIB} MiB | Callers | Peak, MiB | They got | Good REST | Good gRPC | Met |")
    print("|---|---|---|---|---|---|---|")
    for name in LOADS:
        print(memory_row(name, folder, 3 if quick else 10), flush=True)


def memory_row(name: str, folder: Path, seconds: float) -> str:
    model, count, caller = LOADS[name]
    # The good callers have a process of their own, so that only the server can hold them up.
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as other,
        _started(getattr(models, model)(folder / model)) as server,
    ):
        behave = partial(_behave, server.port, server.grpc_port, _SMALL[model])
        other.submit(behave, 0).result()

        async def apply() -> list[Outcomes]:
            bad = Counter[str]()
            calls = [caller(server, bad) for _ in range(count)]
            behaving = other.submit(behave, seconds)
            await _for_a_while(calls, seconds + 1)
            return [bad, *await asyncio.wrap_future(behaving)]

        bad, *good = asyncio.run(apply())
        peak = server.peak_mib()
    met = peak < LIMIT_MIB and all(outcomes[GOOD] for outcomes in good)
    cells = (name, count, peak, *map(_listed, (bad, *good)), "yes" if met else "**no**")
    return f"| {' | '.join(map(str, cells))} |"


def _behave(port: int, grpc_port: int, shape: tuple[int, ...], seconds: float) -> list[Outcomes]:
    """Up to twenty calls a second by each protocol, once the load has had a second to build up."""
    over_rest, over_grpc = Counter[str](), Counter[str]()

    async def call() -> None:
        calls = [
            callers.rest(lambda: port, models.over_rest(*shape), over_rest, 0.05),
            callers.unary([grpc_port], models.over_grpc(*shape), over_grpc, 0.05),
        ]
        await _for_a_while(calls, seconds)

    if seconds:
        time.sleep(1)
        asyncio.run(call())
    return [over_rest, over_grpc]


async def _for_a_while(calls: list[Coroutine[Any, Any, None]], seconds: float) -> None:
    tasks = [asyncio.create_task(call) for call in calls]
    await asyncio.sleep(seconds)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def sigterm(folder: Path, quick: bool, runs: int = 20) -> None:
    artifact, runs = models.wide(folder / "wide"), 1 if quick else runs
    totals: dict[str, Outcomes] = {}
    with _started(artifact) as second:
        for _ in range(runs):
            with _started(artifact) as first:
                for kind, outcomes in asyncio.run(stop_under_load(first, second, 16)).items():
                    totals.setdefault(kind, Counter()).update(outcomes)
    print(f"\n| SIGTERM in {runs} runs, 16 callers of | They got | Met |\n|---|---|---|")
    for kind, outcomes in totals.items():
        print(f"| {kind} | {_listed(outcomes)} | {'yes' if outcomes.keys() == {GOOD} else '**no**'} |")


def _listed(outcomes: Outcomes) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()) or "nothing"


@contextmanager
def _started(artifact: Path) -> Iterator[Started]:
    with tempfile.TemporaryDirectory() as cgroup, (Path(cgroup) / "log").open("w") as log:
        (Path(cgroup) / "memory.max").write_text(str(LIMIT_MIB << 20))
        limited = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
        limited += ['mount --bind "$0" /sys/fs/cgroup && exec "$@"', cgroup]
        serve = [sys.executable, "-m", "benchmarks.server.faults.serve", str(artifact)]
        process = subprocess.Popen([*limited, *serve], stdout=log, stderr=log, cwd=ROOT)
        try:
            ports = wait_for(
                "the server",
                lambda: re.search(r"http://\S+:(\d+) and grpc://\S+:(\d+)", Path(log.name).read_text()),
                interval=0.05,
            )
            yield Started(process, int(ports[1]), int(ports[2]))
        finally:
            process.kill()
            process.wait()
            if "Traceback" in (printed := Path(log.name).read_text()):
                print(printed[-3000:], file=sys.stderr)
