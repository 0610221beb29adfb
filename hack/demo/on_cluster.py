"""The demo on Kubernetes."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

from hack import environments, hub_mirror, images, release
from hack.client import WARBOY, Client, condition
from hack.demo import digits, examples
from hack.host import Problem, say, wait_for
from hack.kind import Kind
from hack.programs import programs
from hack.testbed.instance import CONTROL_PLANE_PROGRAMS, NODE_PROGRAMS, Instance


def set_up(cluster: Instance | Kind, *, outlive_caller: bool) -> None:
    """Starts the cluster unless it runs, and installs this checkout on it."""
    with ThreadPoolExecutor() as pool:
        training = pool.submit(digits.trained)
        if isinstance(cluster, Kind):
            _set_up_kind(cluster)
        else:
            installing = pool.submit(programs, *CONTROL_PLANE_PROGRAMS, *NODE_PROGRAMS)
            tag = images.build_images()
            installing.result()
            if not cluster.running:
                say("Starting Kubernetes, with two nodes")
                cluster.up(2, outlive_caller=outlive_caller)
            hub_mirror.start(cluster)
            release.prepare_nodes(cluster, tag)
            variables = [{"name": name, "value": value} for name, value in hub_mirror.JOB_ENVIRONMENT.items()]
            release.install_chart(cluster, tag, {"jobs": {"env": variables}})
        folder = shutil.copytree(training.result(), cluster.state / "volumes/digits", dirs_exist_ok=True)
    client = Client(cluster)
    client.create_namespace()
    client.create_volume("digits", folder)
    client.kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "pvc/digits", "--timeout=2m")
    if not environments.warboy_obstacle():
        client.set_npus(cluster.nodes[-1], {WARBOY: 2})
        say(f"{cluster.nodes[-1]} advertises {WARBOY}. Its pods simulate the NPU on the CPU")


def _set_up_kind(cluster: Kind) -> None:
    if not cluster.running:
        say("Starting Kubernetes with kind")
        cluster.up()
    tag = images.content_tag()
    cluster.build_and_load(images.image_names(tag))
    release.install_chart(cluster, tag)


def run_examples(cluster: Instance | Kind) -> None:
    client = Client(cluster)
    for path in examples.manifests().values():
        say(f"kubectl apply -f examples/{path.name}")
        client.kubectl("apply", "-f", path)
    _follow(client)
    for command in ("get quantizedmodels", "get pods -o wide -l app.kubernetes.io/component=server"):
        print(f"\n$ kubectl {command}\n{client.kubectl(*command.split())}", end="")
    for name in examples.manifests():
        service = client.get("service", name)["spec"]
        port = next(port["port"] for port in service["ports"] if port["name"] == "http")
        examples.show_predictions(name, f"http://{service['clusterIP']}:{port}", cluster.post)


def _follow(client: Client) -> None:
    """Shows each change of status until every model is Ready."""
    shown: dict[str, str] = {}

    def settled() -> bool:
        models = client.items("quantizedmodels")
        for model in models:
            name, status = model["metadata"]["name"], model.get("status", {})
            message = next((c["message"] for c in status.get("conditions", []) if c["type"] == "Ready"), "")
            line = f"{name}: {status.get('phase', 'Pending')}. {message}"
            if shown.get(name) != line:
                say(line)
                shown[name] = line
        return any(condition(m, "Stalled") for m in models) or all(condition(m, "Ready") for m in models)

    wait_for("the models to be Ready", settled, timeout=1800, interval=2)
    for model in client.items("quantizedmodels"):
        if stalled := condition(model, "Stalled"):
            name = model["metadata"]["name"]
            print(
                client.kubectl("logs", "--prefix", "--tail=20", f"-lquantfleet.dev/model={name}"),
                file=sys.stderr,
            )
            raise Problem(f"{name} failed with {stalled['reason']}: {stalled['message']}")
