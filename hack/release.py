"""Installs this checkout's chart and images on the test cluster."""

import json
from pathlib import Path

from hack import images
from hack.client import Client, KubeObject, Reachable
from hack.host import ROOT, say
from hack.testbed.instance import Instance

RELEASE = "quantfleet"
NAMESPACE = "quantfleet-system"
CHART = ROOT / "charts/quantfleet"

_SPARE_VOLUMES = 8


def prepare_nodes(instance: Instance, tag: str) -> None:
    """Gives the nodes the images and a default storage class."""
    say("Loading the images into the nodes")
    instance.load_images(images.LAYOUT, images.image_names(tag).values())
    _provide_storage(instance)


def install_chart(
    cluster: Reachable, tag: str, values: KubeObject | None = None, chart: Path = CHART
) -> None:
    say("Installing the chart")
    system = Client(cluster, NAMESPACE)
    system.create_namespace()
    chosen = {"image": {"registry": images.REGISTRY, "tag": tag}, "simulateNPUs": True, **(values or {})}
    system.helm(
        *(
            "upgrade",
            "--install",
            RELEASE,
            chart,
            "--values=-",
            "--force-conflicts",
            "--wait",
            "--timeout=4m",
        ),
        stdin=json.dumps(chosen),
    )


def _provide_storage(instance: Instance) -> None:
    """There is no provisioner, so claims bind to folders made in advance. Each serves once."""
    client = Client(instance)
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    objects: list[KubeObject] = [
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": "local", "annotations": default},
            "provisioner": "kubernetes.io/no-provisioner",
        }
    ]
    volumes = [v for v in client.items("persistentvolumes") if v["spec"].get("storageClassName") == "local"]
    used = sum("claimRef" in volume["spec"] for volume in volumes)
    objects += [
        _volume(instance.state / f"volumes/local-{n}") for n in range(len(volumes), used + _SPARE_VOLUMES)
    ]
    client.apply(*objects)


def _volume(folder: Path) -> KubeObject:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o777)  # fsGroup does not apply to a hostPath.
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": folder.name},
        "spec": {
            "storageClassName": "local",
            "accessModes": ["ReadWriteOnce", "ReadWriteMany", "ReadOnlyMany"],
            "capacity": {"storage": "1Ti"},
            "hostPath": {"path": str(folder)},
        },
    }
