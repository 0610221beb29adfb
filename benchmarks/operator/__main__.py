"""What a fleet of models costs the operator: `python -m benchmarks.operator [--quick] [--models N]...`."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.operator.api import Api
from benchmarks.operator.copies import Original, add_copies
from benchmarks.operator.direct import direct_seconds
from benchmarks.operator.kubelet import Kubelet
from benchmarks.operator.process import Operator, install_chart
from hack.host import Problem, command_line, wait_for
from hack.testbed.instance import Instance, obstacle
from quantfleet_operator.kube.kinds import MODEL, NODE, Kind
from quantfleet_operator.kube.naming import Key
from quantfleet_operator.main import load_settings

_NAMESPACE = Kind("v1", "Namespace", "namespaces", namespaced=False)
_PER_NAMESPACE = 100
_PATIENCE = 4 * 3600
_SCRAPE_SECONDS = 30
_PEER_ROUNDS = 3
_SPEC = {
    "target": "CPU",
    "model": {"uri": "hf://acme/model"},
    "calibration": {"data": {"uri": "https://data.test/rows.csv"}},
}
# The control plane shares the cores. None of this changes what the operator sees, but for more pods.
_CONTROLLER_OPTIONS = (
    "--controllers=*,-endpoints-controller,-endpointslice-controller,-endpointslice-mirroring-controller",
    "--node-monitor-grace-period=24h",
    "--terminated-pod-gc-threshold=0",
)
_TUNING = {
    "GOGC": "80",
    "GOMEMLIMIT": "10GiB",
    "ETCD_UNSAFE_NO_FSYNC": "true",
    "ETCD_QUOTA_BACKEND_BYTES": str(8 << 30),
}

Figures = dict[str, str]


@dataclass(frozen=True)
class Bench:
    instance: Instance
    api: Api
    kubelet: Kubelet
    operator: Operator


@contextmanager
def running_bench(nodes: int) -> Iterator[Bench]:
    os.environ.update(_TUNING)
    with tempfile.TemporaryDirectory(prefix="quantfleet-bench-") as folder:
        instance = Instance(Path(folder) / "cluster")
        try:
            instance.up(0, outlive_caller=False, controller_options=_CONTROLLER_OPTIONS)
            install_chart(instance, "jobs.maxConcurrent=32")
            api, operator = Api(instance), Operator(instance, Path(folder) / "operator")
            with Kubelet(api, leases=False) as kubelet, ThreadPoolExecutor(4) as pool:
                list(pool.map(kubelet.add_node, (f"node-{number}" for number in range(nodes))))
                wait_for(
                    "the nodes", lambda: not any(n["spec"].get("taints") for n in api.items(NODE)), 900, 5
                )
                try:
                    operator.start()
                    yield Bench(instance, api, kubelet, operator)
                finally:
                    operator.stop()
        finally:
            instance.down()


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def say(news: str) -> None:
    print(time.strftime("%X"), news, file=sys.stderr)


def rest(operator: Operator) -> None:
    counts: list[int] = []

    def resting() -> bool:
        counts.append(operator.reconciles())
        return len(counts) > 1 and counts[-1] == counts[-2] > 0

    wait_for("the operator to rest", resting, _PATIENCE, 5)


@contextmanager
def empty_kopf(bench: Bench) -> Iterator[int]:
    """Its process ID, once it has listed what exists. It gets the very events that the operator does."""
    peer = Operator(bench.instance, bench.operator.log.parent.with_name("kopf"))
    process, spent = peer.launch("benchmarks.operator.empty_kopf"), []

    def resting() -> bool:
        spent.append(cpu_seconds(process.pid))
        return len(spent) > 1 and spent[-1] - spent[-2] < 0.1

    try:
        wait_for("kopf to rest", resting, _PATIENCE, 5)
        yield process.pid
        if process.poll() is not None:
            raise Problem(f"kopf with empty handlers stopped:\n{peer.log.read_text()[-3000:]}")
    finally:
        peer.stop()


def keys_for(api: Api, numbers: range) -> list[Key]:
    """Makes the namespaces too. Names are of one length, so that none is part of another."""
    keys = [Key(f"team-{number // _PER_NAMESPACE:04}", f"model-{number:06}") for number in numbers]
    missing = {key.namespace for key in keys} - {obj["metadata"]["name"] for obj in api.items(_NAMESPACE)}
    for name in missing:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.create(_NAMESPACE, {"metadata": {"name": name, "labels": labels}})
    return keys


def converge(bench: Bench, numbers: range) -> Figures:
    """Creates these models all at once."""
    operator, models, keys = bench.operator, len(numbers), keys_for(bench.api, numbers)

    def create(key: Key) -> None:
        bench.api.create(MODEL, {"metadata": {"namespace": key.namespace, "name": key.label}, "spec": _SPEC})

    def finished() -> bool:
        done = operator.metric("quantfleet_operator_rollouts_total", outcome="completed") - earlier
        say(f"{done:.0f} of {models} are serving")
        return done >= models

    earlier = operator.metric("quantfleet_operator_rollouts_total", outcome="completed")
    written, reconciled = operator.writes(), operator.reconciles()
    with empty_kopf(bench) as peer:
        started, before, peer_before = time.monotonic(), cpu_seconds(operator.pid), cpu_seconds(peer)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(create, keys))
        # Each look costs the operator a metrics page, which counts against it as a real scrape would.
        wait_for("every model", finished, _PATIENCE, min(_SCRAPE_SECONDS, 2 + models / 20))
        rest(operator)
        spent, watching = cpu_seconds(operator.pid) - before, cpu_seconds(peer) - peer_before
        elapsed = time.monotonic() - started
    if (ready := operator.metric("quantfleet_model_status", phase="Ready")) != numbers.stop:
        raise Problem(f"{ready:.0f} of {numbers.stop} models are Ready")
    writes = {kind: count - written.get(kind, 0) for kind, count in operator.writes().items()}
    direct = median(direct_seconds(bench.instance, keys[-1].namespace, writes) for _ in range(_PEER_ROUNDS))
    return {
        "Models created and timed": f"{models:,}, in {elapsed:.0f} s",
        "Writes per model": f"{sum(writes.values()) / models:.1f}",
        "Reconciles per model": f"{(operator.reconciles() - reconciled) / models:.1f}",
        "Operator CPU per model, from creation to Ready": f"{1000 * spent / models:.1f} ms",
        "kopf with empty handlers": f"{1000 * watching / models:.1f} ms",
        "The same writes sent directly": f"{1000 * direct / models:.1f} ms",
        "Ratio to these two together": f"{spent / (watching + direct):.2f}",
    }


def grow_by_copies(bench: Bench, numbers: range) -> None:
    operator, keys = bench.operator, keys_for(bench.api, numbers)
    original = Original(bench.api, keys_for(bench.api, range(1))[0], load_settings(operator.settings))
    operator.stop()
    say(f"copying {len(numbers)} models")
    add_copies(bench.instance, bench.api, original, keys)
    say("starting the operator")

    def started() -> bool:
        operator.start(_PATIENCE)
        return True

    # The controllers' own lists may leave the API server too busy to answer. A kubelet would try again too.
    wait_for("the operator", started, 600, 5)
    rest(operator)
    if writes := operator.writes():
        raise Problem(f"the copies are not what the operator would have made: it wrote {writes}")


def idle(operator: Operator, scrapes: int) -> Figures:
    writes, before = sum(operator.writes().values()), cpu_seconds(operator.pid)
    for _ in range(scrapes):
        time.sleep(_SCRAPE_SECONDS)
        written = sum(operator.writes().values()) - writes
    share = (cpu_seconds(operator.pid) - before) / (scrapes * _SCRAPE_SECONDS)
    return {
        "Writes when idle (Lease aside)": str(written),
        f"Idle CPU, scraped every {_SCRAPE_SECONDS} s": f"{100 * share:.2f}% of a core",
    }


def restart(operator: Operator) -> Figures:
    peak = peak_megabytes(operator.pid)
    operator.stop()
    operator.start(_PATIENCE)
    rest(operator)
    return {
        "CPU to restart": f"{cpu_seconds(operator.pid):.1f} s",
        "Writes after a restart (Lease aside)": str(sum(operator.writes().values())),
        "Peak memory": f"{max(peak, peak_megabytes(operator.pid)):.0f} MB",
    }


def heartbeats(bench: Bench) -> Figures:
    # A model that waits for an NPU is reconciled by any change of a node that could matter.
    # On every node it has no Pending pod, which would bring it back on a timer too.
    api, operator, nodes = bench.api, bench.operator, bench.kubelet.nodes
    metadata = {"namespace": "default", "name": "waits-for-a-node"}
    spec = {**_SPEC, "target": "Warboy", "serving": {"placement": "EveryNode"}}
    api.create(MODEL, {"metadata": metadata, "spec": spec})
    wait_for(
        "it to wait", lambda: operator.metric("quantfleet_model_status", reason="NoEligibleNode"), 600, 2
    )
    rest(operator)
    before = operator.reconciles()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(bench.kubelet.report_node, nodes))
    time.sleep(2)
    reconciles = operator.reconciles() - before
    api.patch(NODE, None, nodes[0], {"metadata": {"labels": {"changed": str(time.time_ns())}}})
    wait_for("a real change to be reconciled", lambda: operator.reconciles() > before + reconciles, 60, 1)
    api.delete(MODEL, **metadata)
    return {f"Reconciles from a heartbeat of each of {len(nodes):,} nodes": str(reconciles)}


def measure(bench: Bench, size: int, wanted: int, most_created: int, scrapes: int) -> Figures:
    """Grows the fleet from `size` to `wanted`."""
    created = range(max(size, wanted - most_created), wanted)
    if created.start and not size:
        converge(bench, range(size := 1))
    if created.start > size:
        grow_by_copies(bench, range(size, created.start))
    figures = converge(bench, created)
    say(str(figures))
    figures |= idle(bench.operator, scrapes)
    say(str(figures))
    figures |= restart(bench.operator)
    say(str(figures))
    return figures | heartbeats(bench)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small fleets, to see that this works")
    parser.add_argument("--models", type=int, action="append", help="a fleet's size; default: 1000, 10000")
    parser.add_argument("--created", type=int, help="how many of a fleet are timed; default: the smallest")
    parser.add_argument("--nodes", type=int, help="default: 1000")
    arguments = parser.parse_args()
    if reason := obstacle(0):
        print(f"The operator's benchmark was skipped: {reason}.")
        return
    sizes = sorted(set(arguments.models or ((50, 200) if arguments.quick else (1000, 10_000))))
    columns, created = [], arguments.created or sizes[0]
    with running_bench(arguments.nodes or (20 if arguments.quick else 1000)) as bench:
        for size, wanted in zip([0, *sizes], sizes, strict=False):
            columns.append(measure(bench, size, wanted, created, 1 if arguments.quick else 4))
    print(
        "The real operator, API server, controllers and scheduler. The harness fills in each pod's result.\n"
        f"A larger fleet grows by copies written into etcd, and its last {created:,} models are created.\n"
    )
    print(f"| | {' | '.join(f'{models:,} models' for models in sizes)} |\n|---{'|---' * len(sizes)}|")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")


if __name__ == "__main__":
    command_line(main)
