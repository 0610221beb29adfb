"""The serving pod. Any change to what this builds is a new revision, with its own canary."""

from pathlib import PurePosixPath

from quantfleet_api import server
from quantfleet_api.devices import REVISION_LABEL, RNGD_FAMILY
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.spec.server import Server
from quantfleet_operator.kube.naming import serving_labels
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.containers import (
    USER_ID,
    container_security_context,
    literal_env,
    without_our_ids,
)
from quantfleet_operator.plan.rollouts.claims import add_claim, claim_of
from quantfleet_operator.plan.rollouts.contract import GatedArtifact
from quantfleet_operator.plan.rollouts.llm_pod import with_engine, with_sidecar
from quantfleet_operator.plan.rollouts.llm_release import avoid_old_drivers
from quantfleet_operator.plan.rollouts.pods import (
    UNROUTE_SECONDS,
    apply_pod_options,
    base_container,
    base_pod,
    mount_volumes,
    probe,
    stop_after,
)
from quantfleet_operator.plan.rollouts.targets import (
    TARGETS,
    avoid_other_families,
    devices_per_replica,
    usable_devices,
)
from quantfleet_operator.plan.store_access import store_env
from quantfleet_operator.settings import Settings

_START_SECONDS = 1800
_CACHE_MOUNT = {"name": "node-cache", "mountPath": "/var/cache/quantfleet"}
_FIRST_RNGD_FAMILY = ("rngd", "Rngd", "RNGD")
_HOSTNAME = "kubernetes.io/hostname"
_SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
_LOCAL_VOLUMES = {"emptyDir", "hostPath"}
_ZONE = "topology.kubernetes.io/zone"


def revision_labels(model: QuantizedModel, revision: str) -> dict[str, str]:
    return {**serving_labels(model), REVISION_LABEL: revision}


def pod_template(
    model: QuantizedModel,
    artifact: GatedArtifact,
    settings: Settings,
    device: str | None,
    revision: str,
    *,
    for_name: bool = False,
) -> KubeObject:
    """`for_name` leaves out what later releases refined, so that an upgrade alone renames no revision."""
    serving = model.spec.serving
    devices = devices_per_replica(model.spec, artifact.summary)
    usable = devices if for_name else usable_devices(model.spec, artifact.summary, device)
    container = _container(model, artifact, settings, device, revision, usable)
    pod = base_pod(container, settings, writes_store=False)
    pod["terminationGracePeriodSeconds"] = UNROUTE_SECONDS + server.DRAIN_SECONDS + 5
    if settings.images.pull_secrets:
        pod["imagePullSecrets"] = [{"name": name} for name in settings.images.pull_secrets]
    if device and settings.serving_priority_class:
        pod["priorityClassName"] = settings.serving_priority_class
    group = settings.device_group_id if serving.devices.group_id is None else serving.devices.group_id
    if device and group is not None:
        pod["securityContext"]["supplementalGroups"] = [group]
    _mount_credentials(pod, serving.server)
    if folder := _cache_folder(model, settings):
        _mount_cache(pod, folder)
    language_model = model.spec.target == "RNGD"
    if language_model:
        with_engine(pod, model, artifact.summary, settings)

    labels = revision_labels(model, revision)
    template = apply_pod_options({"metadata": {"labels": labels}, "spec": pod}, serving)
    volumes = serving.volumes
    if language_model:
        with_sidecar(template["spec"], container, serving)
        template["spec"] = avoid_old_drivers(template["spec"], artifact.summary, settings)
        mount_volumes(template["spec"], template["spec"]["initContainers"][-1], volumes)
        # The engine runs unconfined, so it holds no credential.
        volumes = [volume for volume in volumes if not volume.secret_name]
    mount_volumes(template["spec"], template["spec"]["containers"][0], volumes)
    if claim := pod_claim(model, artifact):
        add_claim(template["spec"], model, claim)
    elif device:
        for amounts in ("requests", "limits"):
            resources = template["spec"]["containers"][0]["resources"].setdefault(amounts, {})
            resources[device] = str(devices)
    if serving.placement == "Replicas":
        _spread(template["spec"], serving.topology_spread_constraints, {"matchLabels": labels})
    family = _FIRST_RNGD_FAMILY if for_name else RNGD_FAMILY
    pod = avoid_other_families(template["spec"], device, model.spec.target, family)
    template = {**template, "spec": without_our_ids(pod) if settings.assigned_user_ids else pod}
    return template if for_name else _evictable(template)


def pod_claim(model: QuantizedModel, artifact: GatedArtifact) -> KubeObject | None:
    if not model.spec.serving.devices.device_class_name:
        return None
    return claim_of(model, devices_per_replica(model.spec, artifact.summary))


def _evictable(template: KubeObject) -> KubeObject:
    """Cluster Autoscaler keeps a node for a pod's local volumes, unless it is told that they may go."""
    local = [volume["name"] for volume in template["spec"]["volumes"] if volume.keys() & _LOCAL_VOLUMES]
    if not local:
        return template
    annotations = {_SAFE_TO_EVICT: ",".join(local), **template["metadata"].get("annotations", {})}
    return {**template, "metadata": {**template["metadata"], "annotations": annotations}}


def trusted_keys_of(template: KubeObject) -> list[str]:
    """What the pods of a template that was made earlier verify their artifact with."""
    variables = {entry["name"]: entry for entry in template["spec"]["containers"][-1]["env"]}
    return (
        server.ServerConfig.model_validate_json(variables[server.CONFIG_VARIABLE]["value"]).trusted_keys or []
    )


def _container(
    model: QuantizedModel,
    artifact: GatedArtifact,
    settings: Settings,
    device: str | None,
    revision: str,
    devices: int,
) -> KubeObject:
    serving = model.spec.serving
    config = server.ServerConfig(
        name=model.metadata.name,
        revision=revision,
        repository=settings.repository(model.metadata.namespace),
        digest=artifact.digest,
        simulate=bool(device) and settings.simulate_npus,
        devices=devices,
        cache_dir=_CACHE_MOUNT["mountPath"] if _cache_folder(model, settings) else None,
        trusted_keys=settings.trusted_keys or None,
        self_check=serving.self_check.as_written(),
        server=serving.server.as_written() | ({server.VERIFY_OPTION: True} if settings.trusted_keys else {}),
    )
    # Under another name, the plain port is behind no Service.
    plain = "metrics" if serving.server.only_tls else "http"
    ports = {plain: server.HTTP_PORT}
    if not serving.server.only_tls:
        ports["grpc"] = server.GRPC_PORT
    if serving.server.tls:
        ports |= {"https": server.HTTPS_PORT, "grpcs": server.GRPCS_PORT}
    # The interpreter and its libraries, and the weights twice: loading holds the file and the copy.
    memory_mib = 192 + 2 * artifact.summary.size_bytes // 2**20
    image = TARGETS[model.spec.target].image(settings.images)
    return base_container("server", image, server.SERVER_COMMAND, settings) | {
        "env": [
            literal_env(server.CONFIG_VARIABLE, config.as_json()),
            literal_env("HOME", "/tmp"),
            literal_env("TMPDIR", "/tmp"),
            *store_env(settings),
        ],
        "ports": [{"name": name, "containerPort": port, "protocol": "TCP"} for name, port in ports.items()],
        "resources": {"requests": {"cpu": "250m", "memory": f"{memory_mib}Mi"}},
        "startupProbe": probe(server.LIVE_PATH, period=1, failures=_START_SECONDS, port=plain),
        "readinessProbe": probe(server.READY_PATH, period=3, failures=3, port=plain),
        "livenessProbe": probe(server.LIVE_PATH, period=10, failures=6, port=plain),
        "lifecycle": stop_after(UNROUTE_SECONDS),
    }


def _mount_credentials(pod: KubeObject, options: Server) -> None:
    secret = options.token_secret_ref
    if secret and secret.all_keys:
        _mount_secret(pod, "server-token", secret.name, server.TOKEN_FILE)
    elif secret:
        folder = str(PurePosixPath(server.TOKEN_FILE).parent)
        _mount_secret(pod, "server-token", secret.name, folder, server.TOKEN_KEY)
    if options.tls:
        _mount_secret(pod, "server-tls", options.tls.secret_ref.name, server.TLS_FOLDER, *server.TLS_KEYS)


def _mount_secret(pod: KubeObject, volume: str, secret: str, folder: str, *only_keys: str) -> None:
    source: KubeObject = {"secretName": secret}
    if only_keys:
        source["items"] = [{"key": key, "path": key} for key in only_keys]
    pod["volumes"].append({"name": volume, "secret": source})
    pod["containers"][0]["volumeMounts"].append({"name": volume, "mountPath": folder, "readOnly": True})


def _cache_folder(model: QuantizedModel, settings: Settings) -> str | None:
    """One per namespace, as in the store, so that no team reads another's models."""
    if settings.node_cache_path and model.spec.serving.node_cache:
        return str(PurePosixPath(settings.node_cache_path, model.metadata.namespace))
    return None


def _mount_cache(pod: KubeObject, folder: str) -> None:
    """The kubelet makes the folder as root, and fsGroup does not apply to a hostPath."""
    container = pod["containers"][0]
    container["volumeMounts"].append(dict(_CACHE_MOUNT))
    source = {"path": folder, "type": "DirectoryOrCreate"}
    pod["volumes"].append({"name": _CACHE_MOUNT["name"], "hostPath": source})
    as_root = {"runAsNonRoot": False, "runAsUser": 0, "capabilities": {"drop": ["ALL"], "add": ["CHOWN"]}}
    pod["initContainers"] = [
        {
            **{key: container[key] for key in ("image", "imagePullPolicy", "terminationMessagePolicy")},
            "name": "own-cache",
            "command": ["chown", f"{USER_ID}:{USER_ID}", _CACHE_MOUNT["mountPath"]],
            "resources": container["resources"],
            "securityContext": container_security_context() | as_root,
            "volumeMounts": [dict(_CACHE_MOUNT)],
        }
    ]


def _spread(pod: KubeObject, chosen: list[KubeObject] | None, selector: KubeObject) -> None:
    if chosen is None:
        chosen = [
            {"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
            for key in (_HOSTNAME, _ZONE)
        ]
        # The scheduler scores no spreading at all on nodes that lack a zone, as bare metal often does.
        apart = {"weight": 50, "podAffinityTerm": {"topologyKey": _HOSTNAME, "labelSelector": selector}}
        pod.setdefault("affinity", {}).setdefault(
            "podAntiAffinity", {"preferredDuringSchedulingIgnoredDuringExecution": [apart]}
        )
    if chosen:
        pod["topologySpreadConstraints"] = [{"labelSelector": selector, **entry} for entry in chosen]
