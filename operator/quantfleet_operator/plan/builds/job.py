"""The Job that runs one stage of a build."""

from quantfleet_api import GROUP, REBUILD_ANNOTATION
from quantfleet_api.jobs import CPUS_VARIABLE, JOB_COMMAND, MOUNT_ROOT, REQUEST_VARIABLE, JobRequest, Stage
from quantfleet_api.profiles import image_of
from quantfleet_api.resource import QuantizedModel
from quantfleet_api.spec.data import mounted
from quantfleet_api.spec.root import Spec
from quantfleet_operator.kube.kinds import JOB
from quantfleet_operator.kube.naming import (
    BUILD_LABEL,
    COMPONENT_LABEL,
    STAGE_LABEL,
    child_name,
    owned_labels,
    short_hash,
)
from quantfleet_operator.kube.objects import KubeObject, child
from quantfleet_operator.plan.builds.baseline import Served
from quantfleet_operator.plan.containers import literal_env, without_our_ids
from quantfleet_operator.plan.ledger import Build
from quantfleet_operator.plan.memo import remembered
from quantfleet_operator.plan.rollouts.pods import (
    apply_pod_options,
    base_container,
    base_pod,
    merged_env,
    mount_volumes,
    volume_source,
)
from quantfleet_operator.plan.store_access import store_env
from quantfleet_operator.settings import Settings

OPTIONS_ANNOTATION = f"{GROUP}/options"
"""A hash of the `spec.jobs` that a Job was made from."""
TEMPLATE_ANNOTATION = f"{GROUP}/template"
"""A hash of its whole spec, which the installation's settings shape too."""
BASELINE_ANNOTATION = f"{GROUP}/baseline"
"""On a quantize Job: the artifact that it compares with, or empty where nothing was serving."""

_RNGD_DEADLINE_SECONDS = 2 * 24 * 3600


def simulated(spec: Spec, settings: Settings) -> bool:
    return settings.simulate_npus and spec.target != "CPU"


@remembered
def build_id(model: QuantizedModel, settings: Settings) -> str:
    """Holds no image and no default, so that an upgrade rebuilds nothing."""
    token = model.metadata.annotations.get(REBUILD_ANNOTATION, "")
    return short_hash([model.spec.build_fields(), simulated(model.spec, settings), token], 16)


def job_name(model: QuantizedModel, build: Build, stage: Stage) -> str:
    """Follows from the ledger alone, so a restarted operator finds the Job instead of making another."""
    return child_name(model, stage, short_hash([build.id, build.attempt], 8))


@remembered
def options_hash(spec: Spec) -> str:
    return short_hash(spec.jobs.as_written())


def stage_job(
    model: QuantizedModel, build: Build, stage: Stage, settings: Settings, served: Served | None = None
) -> KubeObject:
    judges = stage == "quantize"
    against = served if served and judges else Served()
    labels = {**owned_labels(model), COMPONENT_LABEL: "build", BUILD_LABEL: build.id, STAGE_LABEL: stage}
    template = apply_pod_options(_template(model.spec, stage, settings), model.spec.jobs)
    request = JobRequest(
        stage=stage,
        spec=model.spec.build_fields(),
        simulate=simulated(model.spec, settings),
        repository=settings.repository(model.metadata.namespace),
        inputs={"quantize": build.digest} if stage == "sign" and build.digest else build.stages,
        signing_secret=settings.signing_secret if stage == "sign" else None,
        trusted_keys=settings.trusted_keys or None if stage == "import" else None,
        baseline=against.now or None,
        served_before=[digest for digest in against.before if digest != against.now] or None,
    )
    # These come after the user's options, which must change neither the request nor who watches the pod.
    template["metadata"]["labels"] = {**template["metadata"].get("labels", {}), **labels}
    container = template["spec"]["containers"][0]
    container["env"] = _environment(settings, container.get("env", []), request)
    if stage != "sign":
        mount_volumes(template["spec"], container, model.spec.jobs.volumes)
    if settings.assigned_user_ids:
        template["spec"] = without_our_ids(template["spec"])
    spec = {
        # Only the operator can tell a transient error from bad input, so it does the retrying.
        "backoffLimit": 0,
        "activeDeadlineSeconds": _deadline(model.spec),
        "ttlSecondsAfterFinished": model.spec.jobs.ttl_seconds_after_finished,
        "template": template,
    }
    annotations = {OPTIONS_ANNOTATION: options_hash(model.spec), TEMPLATE_ANNOTATION: short_hash(spec)}
    if judges:
        annotations[BASELINE_ANNOTATION] = against.now
    # A queue, such as Kueue's, reads its label from the Job.
    labels = template["metadata"]["labels"]
    return child(model, JOB, job_name(model, build, stage), labels, annotations, spec=spec)


def _deadline(spec: Spec) -> int:
    usual = spec.target != "RNGD" or spec.jobs.has("active_deadline_seconds")
    return spec.jobs.active_deadline_seconds if usual else _RNGD_DEADLINE_SECONDS


def _resources(spec: Spec, stage: Stage, settings: Settings) -> KubeObject:
    """A simulated build compiles nothing, and must fit the small clusters that people try it on."""
    heavy = image_of(spec, stage) == "rngd" and not settings.simulate_npus
    return settings.rngd_job_resources if heavy and settings.rngd_job_resources else settings.job_resources


def _environment(settings: Settings, chosen: list[KubeObject], request: JobRequest) -> list[KubeObject]:
    scratch = [{"name": name, "value": "/tmp"} for name in ("HOME", "TMPDIR")]
    ours = (*store_env(settings), literal_env(REQUEST_VARIABLE, request.as_json()))
    return merged_env(*scratch, *settings.job_env, *chosen, *ours)


def _template(spec: Spec, stage: Stage, settings: Settings) -> KubeObject:
    container = base_container(stage, getattr(settings.images, image_of(spec, stage)), JOB_COMMAND, settings)
    container["resources"] = _resources(spec, stage, settings)
    if (spec.target, stage) == ("RNGD", "quantize"):
        requested = {"resourceFieldRef": {"resource": "requests.cpu"}}
        container["env"] = [{"name": CPUS_VARIABLE, "valueFrom": requested}]
    pod = base_pod(container, settings, writes_store=True)
    pod["restartPolicy"] = "Never"
    pod["imagePullSecrets"] = [{"name": name} for name in settings.images.pull_secrets]
    signing = [("secret", settings.signing_secret)] if stage == "sign" and settings.signing_secret else []
    for index, (kind, name) in enumerate(signing or mounted_objects(spec, stage)):
        volume, folder = f"{kind}-{index}", f"{MOUNT_ROOT}/{kind}/{name}"
        pod["volumes"].append({"name": volume, **volume_source(kind, name)})
        container["volumeMounts"].append({"name": volume, "mountPath": folder, "readOnly": True})
    return {"metadata": {}, "spec": pod}


def mounted_objects(spec: Spec, stage: Stage) -> list[tuple[str, str]]:
    """Only a build's first stage reads sources, so the others get neither data nor credentials."""
    if spec.artifact:
        return [("secret", spec.artifact.secret_ref.name)] if spec.artifact.secret_ref else []
    sources = spec.sources() if stage == "prepare" else []
    found: set[tuple[str, str]] = {volume for source in sources if (volume := mounted(source))}
    return sorted(found | {("secret", source.secret_ref.name) for source in sources if source.secret_ref})
