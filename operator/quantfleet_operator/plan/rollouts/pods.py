"""Parts of our pod templates, and how a user's pod options are laid over one."""

from collections.abc import Sequence

from quantfleet_api import GROUP
from quantfleet_api.spec.pods import PodOptions, Resources, Scratch, Volume
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.containers import USER_ID, container_security_context, pod_security_context
from quantfleet_operator.plan.store_access import STORE_MOUNT, store_volume
from quantfleet_operator.settings import Settings

SCRATCH_VOLUME = "tmp"
UNROUTE_SECONDS = 5
"""How long a stopping pod works as usual, while every node learns to send it nothing more."""

_SET_BY_CONTROLLERS = (
    f"{GROUP}/",
    "batch.kubernetes.io/",
    "controller-revision-hash",
    "controller-uid",
    "job-name",
    "pod-template-generation",
    "pod-template-hash",
)
_REPLACED = ("affinity", "priorityClassName", "serviceAccountName")
_APPENDED = ("tolerations", "imagePullSecrets")


def base_container(name: str, image: str, command: Sequence[str], settings: Settings) -> KubeObject:
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": settings.images.pull_policy,
        "command": list(command),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": container_security_context(),
        "volumeMounts": [{"name": SCRATCH_VOLUME, "mountPath": "/tmp"}, dict(STORE_MOUNT)],
    }


def base_pod(container: KubeObject, settings: Settings, *, writes_store: bool) -> KubeObject:
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": pod_security_context(),
        "containers": [container],
        "volumes": [{"name": SCRATCH_VOLUME, "emptyDir": {}}, store_volume(settings, write=writes_store)],
    }


def probe(path: str, period: int, failures: int, port: int | str = "http") -> KubeObject:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period,
        "failureThreshold": failures,
        "timeoutSeconds": 5,
    }


def stop_after(seconds: int) -> KubeObject:
    # The built-in sleep action needs Kubernetes 1.30.
    return {"preStop": {"exec": {"command": ["sleep", str(seconds)]}}}


def apply_pod_options(template: KubeObject, options: PodOptions) -> KubeObject:
    """The template's labels, annotations and variables win. Its resources and priority are defaults."""
    metadata, spec = dict(template.get("metadata", {})), dict(template["spec"])
    written = options.as_written()

    labels = {k: v for k, v in options.labels.items() if not k.startswith(_SET_BY_CONTROLLERS)}
    _merge(metadata, "labels", labels)
    _merge(metadata, "annotations", options.annotations)
    _merge(spec, "nodeSelector", options.node_selector)
    spec.update({name: written[name] for name in _REPLACED if name in written})
    for name in _APPENDED:
        for entry in written.get(name, ()):
            if entry not in spec.get(name, ()):
                spec[name] = [*spec.get(name, ()), entry]
    if options.scratch:
        _claim_scratch(spec, options.scratch)

    for kind in spec.keys() & {"initContainers", "containers"}:
        spec[kind] = [
            {**container, "resources": _resources(container.get("resources", {}), options.resources)}
            for container in spec[kind]
        ]
    container = spec["containers"][0]
    if variables := merged_env(*written.get("env", ()), *container.get("env", ())):
        container["env"] = variables
    return {**template, "metadata": metadata, "spec": spec}


def merged_env(*variables: KubeObject) -> list[KubeObject]:
    """Of two with one name, the later wins. Server-side apply refuses a name that appears twice."""
    return list({variable["name"]: variable for variable in variables}.values())


def mount_volumes(pod: KubeObject, container: KubeObject, volumes: Sequence[Volume]) -> None:
    for volume in volumes:
        names = {"pvc": volume.claim_name, "secret": volume.secret_name, "configmap": volume.config_map_name}
        source = next(volume_source(kind, name) for kind, name in names.items() if name)
        # The kubelet may wait for ever for a claim that a pod names twice.
        name = next((known["name"] for known in pod["volumes"] if source.items() <= known.items()), None)
        if name is None:
            name = f"own-{len(pod['volumes'])}"
            pod["volumes"] = [*pod["volumes"], {"name": name, **source}]
        mount = {"name": name, "mountPath": volume.mount_path, "readOnly": True}
        container["volumeMounts"] = [*container["volumeMounts"], mount]


def volume_source(kind: str, name: str) -> KubeObject:
    if kind == "pvc":
        return {"persistentVolumeClaim": {"claimName": name, "readOnly": True}}
    return {"configMap": {"name": name}} if kind == "configmap" else {"secret": {"secretName": name}}


def _claim_scratch(pod: KubeObject, scratch: Scratch) -> None:
    claim: KubeObject = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": str(scratch.size)}},
    }
    if scratch.storage_class_name:
        claim["storageClassName"] = scratch.storage_class_name
    volume = {"name": SCRATCH_VOLUME, "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}
    pod["volumes"] = [volume if v["name"] == SCRATCH_VOLUME else v for v in pod["volumes"]]
    # A new volume belongs to root. Read-only claims, which hold the sources, are left as they are.
    pod["securityContext"] = {**pod["securityContext"], "fsGroup": USER_ID}


def _merge(parent: KubeObject, key: str, theirs: dict[str, str]) -> None:
    if theirs:
        parent[key] = {**theirs, **parent.get(key, {})}


def _resources(defaults: KubeObject, chosen: Resources) -> KubeObject:
    """Naming a resource drops both of its defaults, or a default request could exceed the user's limit."""
    named = chosen.requests.keys() | chosen.limits.keys()
    merged = {
        kind: {k: v for k, v in defaults.get(kind, {}).items() if k not in named}
        | {k: str(v) for k, v in values.items()}
        for kind, values in (("requests", chosen.requests), ("limits", chosen.limits))
    }
    return {kind: values for kind, values in merged.items() if values}
