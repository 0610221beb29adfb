"""What a fleet of models costs the operator: `python -m benchmarks.operator [--quick] [--models N]...`."""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.operator.api import Api
from benchmarks.operator.direct import direct_seconds
from benchmarks.operator.kubelet import Kubelet
from benchmarks.operator.process import Operator, install_chart
from hack.client import Client
from hack.host import command_line, wait_for
from hack.testbed.instance import Instance, obstacle
from quantfleet_operator.cluster.kinds import MODEL, NODE

_NAMESPACES = 10
_PATIENCE = 4 * 3600
_IDLE_SECONDS = 300
"""One whole round of the operator's periodic lists."""
_SPEC = {
    "target": "CPU",
    "model": {"uri": "hf://acme/model"},
    "calibration": {"data": {"uri": "https://data.test/rows.csv"}},
}


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def rest(operator: Operator) -> None:
    counts: list[int] = []

    def resting() -> bool:
        counts.append(operator.reconciles())
        return len(counts) > 1 and counts[-1] == counts[-2] > 0

    wait_for("the operator to rest", resting, _PATIENCE, 5)


def converge(instance: Instance, api: Api, operator: Operator, models: int) -> dict[str, str]:
    def create(number: int) -> None:
        metadata = {"namespace": f"team-{number % _NAMESPACES}", "name": f"model-{number}"}
        api.create(MODEL, {"metadata": metadata, "spec": _SPEC})

    def finished() -> bool:
        done = operator.metric("quantfleet_operator_rollouts_total", outcome="completed")
        print(f"{done:.0f} of {models} are serving", file=sys.stderr)
        return done >= models

    for number in range(_NAMESPACES):
        Client(instance, f"team-{number}").create_namespace()
    started, before = time.monotonic(), cpu_seconds(operator.pid)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, range(models)))
    # Each look costs the operator a metrics page, which counts against it as a real scrape would.
    wait_for("every model", finished, _PATIENCE, min(30, 2 + models / 50))
    rest(operator)
    spent, elapsed = cpu_seconds(operator.pid) - before, time.monotonic() - started
    assert operator.metric("quantfleet_model_status", phase="Ready") == models
    writes = operator.writes()
    direct = direct_seconds(instance, writes)
    return {
        "Time until all are Ready": f"{elapsed:.0f} s",
        "Writes per model": f"{sum(writes.values()) / models:.1f}",
        "Reconciles per model": f"{operator.reconciles() / models:.1f}",
        "Operator CPU per model, from creation to Ready": f"{1000 * spent / models:.1f} ms",
        "CPU to send the same writes directly": f"{1000 * direct / models:.1f} ms",
        "Ratio": f"{spent / direct:.1f}",
    }


def idle(operator: Operator, seconds: float) -> dict[str, str]:
    writes, before = sum(operator.writes().values()), cpu_seconds(operator.pid)
    time.sleep(seconds)
    spent = cpu_seconds(operator.pid) - before
    return {
        f"Idle CPU over {seconds:.0f} s, unscraped": f"{100 * spent / seconds:.2f}% of a core",
        "Writes when idle (Lease aside)": str(sum(operator.writes().values()) - writes),
        "Peak memory": f"{peak_megabytes(operator.pid):.0f} MB",
    }


def restart(operator: Operator) -> dict[str, str]:
    operator.stop()
    operator.start(_PATIENCE)
    rest(operator)
    return {
        "CPU to restart": f"{cpu_seconds(operator.pid):.1f} s",
        "Writes after a restart (Lease aside)": str(sum(operator.writes().values())),
        "Peak memory after a restart": f"{peak_megabytes(operator.pid):.0f} MB",
    }


def heartbeats(api: Api, kubelet: Kubelet, operator: Operator, nodes: int) -> dict[str, str]:
    # A model that waits for an NPU is reconciled by any change of a node that could matter.
    metadata = {"namespace": "team-0", "name": "waits-for-a-node"}
    api.create(MODEL, {"metadata": metadata, "spec": {**_SPEC, "target": "Warboy"}})
    wait_for(
        "it to wait", lambda: operator.metric("quantfleet_model_status", reason="NoEligibleNode"), 600, 2
    )
    names = [f"spare-{number}" for number in range(nodes)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(kubelet.add_node, names))
        wait_for("the nodes", lambda: not any(n["spec"].get("taints") for n in api.items(NODE)), 600, 3)
        rest(operator)
        before = operator.reconciles()
        list(pool.map(kubelet.report_node, names))
    time.sleep(2)
    return {f"Reconciles from a heartbeat of each of {nodes:,} nodes": str(operator.reconciles() - before)}


def measure(models: int, quick: bool) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix="quantfleet-bench-") as folder:
        instance = Instance(Path(folder) / "cluster")
        try:
            instance.up(0, outlive_caller=False)
            install_chart(instance, "jobs.maxConcurrent=32")
            api, operator = Api(instance), Operator(instance, Path(folder) / "operator")
            with Kubelet(api) as kubelet:
                kubelet.add_node("node")
                try:
                    operator.start()
                    figures = converge(instance, api, operator, models)
                    figures |= idle(operator, 20 if quick else _IDLE_SECONDS)
                    figures |= restart(operator)
                    return figures | heartbeats(api, kubelet, operator, 20 if quick else 1000)
                finally:
                    operator.stop()
        finally:
            instance.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a small fleet, to see that this works")
    parser.add_argument("--models", type=int, action="append", help="a fleet's size; 1000 by default")
    arguments = parser.parse_args()
    if reason := obstacle(0):
        print(f"The operator's benchmark was skipped: {reason}.")
        return
    sizes = arguments.models or [50 if arguments.quick else 1000]
    columns = [measure(models, arguments.quick) for models in sizes]
    print(
        "The real operator, API server, controllers and scheduler. The harness fills in each pod's result.\n"
    )
    print(f"| | {' | '.join(f'{models:,} models' for models in sizes)} |\n|---{'|---' * len(sizes)}|")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")


if __name__ == "__main__":
    command_line(main)
