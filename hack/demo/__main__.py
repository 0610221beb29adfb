"""python -m hack.demo run|up.

QUANTFLEET_DEMO=cluster|kind|local says where to run. By default it is the first that works.
"""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub.utils.tqdm import disable_progress_bars

from hack import environments
from hack.demo import examples, locally, on_cluster
from hack.host import CACHE, Problem, command_line, say
from hack.kind import Kind, docker_answers
from hack.testbed.instance import Instance, default_state, obstacle


def _choose(state: Path) -> Instance | Kind | None:
    choices: dict[str, Instance | Kind | None] = {
        "cluster": Instance(state),
        "kind": Kind(state),
        "local": None,
    }
    if chosen := os.environ.get("QUANTFLEET_DEMO"):
        if chosen not in choices:
            raise Problem(f"QUANTFLEET_DEMO must be one of {', '.join(choices)}")
    elif not (reason := obstacle(2)):
        chosen = "cluster"
    else:
        chosen = "kind" if docker_answers() else "local"
        say(f"Here {reason}. {'A' if chosen == 'kind' else 'No'} Docker engine answers")
    return choices[chosen]


def run() -> None:
    disable_progress_bars()
    if reason := environments.warboy_obstacle():
        say(f"Leaving out the Warboy example: {reason}")
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="demo-", dir=CACHE) as folder:
        cluster = _choose(Path(folder, "cluster"))
        if not cluster:
            say("Running the same manifests without a cluster")
            locally.run_examples(Path(folder))
            print("\nThis ran without Kubernetes: the same stages and server, but no operator.")
            return
        try:
            with ThreadPoolExecutor() as pool:
                downloading = pool.submit(examples.download_sentiment_model)
                on_cluster.set_up(cluster, outlive_caller=False)
                downloading.result()
            on_cluster.run_examples(cluster)
        finally:
            cluster.down()
    print("\nThe cluster has been removed. `make up` starts one that stays.")


def up() -> None:
    cluster = _choose(default_state())
    if not cluster:
        raise Problem("no cluster can run here; try: .venv/bin/quantfleet run examples/sentiment.yaml")
    on_cluster.set_up(cluster, outlive_caller=True)
    print(
        "\nThe operator is running. `make down` removes the cluster. Try:\n"
        "  hack/cluster exec kubectl apply -f examples/sentiment.yaml\n"
        "  hack/cluster exec kubectl get qm --watch"
    )


if __name__ == "__main__":
    command_line(up if sys.argv[1:] == ["up"] else run)
