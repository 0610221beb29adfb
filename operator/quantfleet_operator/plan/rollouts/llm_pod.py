"""Turns the serving pod into a language model's: a step that pulls, the engine, and a sidecar before it."""

from quantfleet_api import llm_server, server
from quantfleet_api.jobs import ArtifactSummary
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.spec.serving import Serving
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.containers import IDENTITY, container_security_context, literal_env
from quantfleet_operator.plan.rollouts.llm_release import engine_image
from quantfleet_operator.plan.rollouts.pods import (
    SCRATCH_VOLUME,
    UNROUTE_SECONDS,
    base_container,
    merged_env,
    probe,
    stop_after,
)
from quantfleet_operator.plan.rollouts.targets import devices_per_copy, devices_per_replica
from quantfleet_operator.settings import Settings

_START_SECONDS = 7200
"""Only the backstop for a hung start. A rollout's own deadline comes sooner."""
_ENGINE_WAITS_SECONDS = UNROUTE_SECONDS + server.LINGER_SECONDS + 2
"""The engine takes no request after SIGTERM, so it gets the signal once the sidecar takes none."""
_SOON = {"terminationGracePeriodSeconds": _ENGINE_WAITS_SECONDS + 20}
"""A hung engine never finishes its requests, so the pod's grace period would only delay its restart."""
_CPUS_PER_RNGD = 4
_MIB = 2**20
_ARTIFACT_MOUNT = {"name": SCRATCH_VOLUME, "mountPath": llm_server.ARTIFACT_FOLDER.rpartition("/")[0]}


def with_engine(pod: KubeObject, model: QuantizedModel, summary: ArtifactSummary, settings: Settings) -> None:
    """Before the user's options. The server that `pod` has only pulls now, and the engine takes its place."""
    options = model.spec.serving.server
    ours = pod["containers"][0]
    engine = _engine(model, summary, settings)
    pull = {
        **{key: ours[key] for key in ("image", "imagePullPolicy", "env", "terminationMessagePolicy")},
        "name": "pull",
        "command": list(llm_server.PULL_COMMAND),
        "resources": engine["resources"],
        "securityContext": ours["securityContext"],
        "volumeMounts": [
            dict(_ARTIFACT_MOUNT),
            *(mount for mount in ours["volumeMounts"] if mount["name"] != "server-token"),
        ],
    }
    pod["initContainers"] = [*pod.get("initContainers", ()), pull]
    pod["containers"] = [engine]
    pod["volumes"] += [
        {"name": "engine-tmp", "emptyDir": {}},
        {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
    ]
    pod["terminationGracePeriodSeconds"] = _ENGINE_WAITS_SECONDS + llm_server.drain_seconds(options) + 5
    if not settings.simulate_npus:
        # Furiosa's image keeps its own user, as in Furiosa's manifests. Ours keep theirs.
        identity = {key: pod["securityContext"].pop(key) for key in IDENTITY}
        for container in pod["initContainers"]:
            container["securityContext"] = identity | container["securityContext"]


def with_sidecar(pod: KubeObject, ours: KubeObject, serving: Serving) -> None:
    """After the user's options, whose resources are the engine's. `ours` is the server that it replaces."""
    pull = pod["initContainers"][-1]
    # Such as a proxy or a certificate authority on the way to the store.
    pull["env"] = merged_env(*serving.as_written().get("env", ()), *pull["env"])
    token = [mount for mount in ours["volumeMounts"] if mount["name"] == "server-token"]
    sidecar = {
        **ours,
        "name": "sidecar",
        "command": list(llm_server.SIDECAR_COMMAND),
        "ports": [port for port in ours["ports"] if port["name"] == "http"],
        "resources": _sidecar_resources(serving),
        "securityContext": IDENTITY | ours["securityContext"],
        "volumeMounts": [{**_ARTIFACT_MOUNT, "readOnly": True}, *token],
    }
    pod["containers"].append(sidecar)


def _engine(model: QuantizedModel, summary: ArtifactSummary, settings: Settings) -> KubeObject:
    options = model.spec.serving.server
    copies = devices_per_replica(model.spec, summary) // devices_per_copy(model.spec, summary)
    weights = summary.size_bytes // _MIB
    variables = {**llm_server.ENGINE_ENVIRONMENT, "TMPDIR": "/tmp", "XDG_CACHE_HOME": "/tmp/cache"}
    command: tuple[str, ...]
    if settings.simulate_npus:
        image, command = settings.images.rngd, llm_server.SIMULATOR_COMMAND
        security = container_security_context()
        variables["HOME"] = "/tmp"
        # The simulation computes in float32, which is four bytes for each of FP8.
        requests = {"cpu": "250m", "memory": f"{512 + 4 * weights}Mi"}
    else:
        image, command = engine_image(summary, settings), llm_server.ENGINE_COMMAND
        security = {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "Unconfined"},
        }
        requests = {
            "cpu": str(_CPUS_PER_RNGD * devices_per_replica(model.spec, summary)),
            "memory": f"{4096 + 2 * weights}Mi",
        }
        if not model.spec.serving.scratch:
            requests["ephemeral-storage"] = f"{2048 + weights}Mi"
    return base_container("engine", image, command, settings) | {
        "args": llm_server.engine_arguments(
            llm_server.ARTIFACT_FOLDER, model.metadata.name, summary, options, copies=copies
        ),
        "env": [literal_env(name, value) for name, value in variables.items()],
        "resources": {"requests": requests},
        # The kubelet cannot reach loopback, and the sidecar knows more than the engine's own route.
        "startupProbe": probe(llm_server.CHECKED_PATH, 2, _START_SECONDS // 2, server.HTTP_PORT) | _SOON,
        "livenessProbe": probe(llm_server.CHECKED_PATH, 10, 12, server.HTTP_PORT) | _SOON,
        "lifecycle": stop_after(_ENGINE_WAITS_SECONDS),
        "securityContext": security,
        "volumeMounts": [
            {**_ARTIFACT_MOUNT, "readOnly": True},
            {"name": "engine-tmp", "mountPath": "/tmp"},
            {"name": "shared-memory", "mountPath": "/dev/shm"},
        ],
    }


def _sidecar_resources(serving: Serving) -> KubeObject:
    """What the user limits is limited here too, as a quota and the Guaranteed class demand."""
    # Pending bodies may be eight times the largest, and one is copied while it is passed on.
    most = {"cpu": "1", "memory": f"{192 + 16 * serving.server.max_request_bytes // _MIB}Mi"}
    limits = {name: amount for name, amount in most.items() if name in serving.resources.limits}
    requests = {"cpu": "100m", "memory": "96Mi"} | limits
    return {"requests": requests, **({"limits": limits} if limits else {})}
