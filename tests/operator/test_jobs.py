import re

import pytest

from benchmarks.operator.kubelet import digest_of, exited, request_of
from quantfleet_api.failures import Cause
from quantfleet_api.jobs import StageResult
from quantfleet_api.resource import QuantizedModel
from quantfleet_operator.kube.naming import model_label, service_name
from quantfleet_operator.plan.builds.job import build_id
from quantfleet_operator.plan.builds.runs import slim_job_pod, uneventful
from tests.support.build_world import BuildWorld


def pod_of(job):
    return job["spec"]["template"]["spec"]


def mounts_of(job):
    paths = [mount["mountPath"] for mount in pod_of(job)["containers"][0]["volumeMounts"]]
    return [path.removeprefix("/mnt/quantfleet/") for path in paths if path.startswith("/mnt")]


def test_only_the_first_stage_gets_sources_and_their_secrets():
    secret = {"secretRef": {"name": "s3"}}
    world = BuildWorld(
        model={"uri": "pvc://models/bert"},
        calibration={"data": {"uri": "configmap://rows/a.txt"}},
        gate={"data": {"uri": "s3://bucket/b", **secret}},
    )
    assert mounts_of(world.job) == ["configmap/rows", "pvc/models", "secret/s3"]
    world.succeed()
    assert mounts_of(world.job) == []
    assert pod_of(world.job)["automountServiceAccountToken"] is False


def test_warboy_calibrates_and_quantizes_in_its_own_image_and_holds_no_npu():
    world = BuildWorld(target="Warboy")
    world.succeed()
    world.succeed()
    images = [pod_of(job)["containers"][0]["image"].partition(":")[0] for job in world.created]
    assert images == ["quantfleet-build", "quantfleet-warboy", "quantfleet-warboy"]
    assert "furiosa.ai" not in str(world.created)


def test_a_job_has_a_deadline_and_expires():
    spec = BuildWorld(jobs={"activeDeadlineSeconds": 900, "ttlSecondsAfterFinished": 600}).job["spec"]
    assert (spec["activeDeadlineSeconds"], spec["ttlSecondsAfterFinished"]) == (900, 600)


def test_an_artifact_from_elsewhere_takes_one_job():
    world = BuildWorld()
    artifact = {"uri": f"oci://registry.test/a@sha256:{'0' * 64}", "secretRef": {"name": "pull"}}
    world.resource["spec"] = {"target": "CPU", "artifact": artifact}
    assert world.step().phase == "Importing"
    assert mounts_of(world.job) == ["secret/pull"]
    world.succeed()
    assert world.serves()


def test_options_override_the_charts_but_never_the_request_or_the_labels():
    def env(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    world = BuildWorld(
        settings={"job_env": env(HF_ENDPOINT="chart", HTTPS_PROXY="proxy", QUANTFLEET_REQUEST="{}")},
        jobs={
            "env": env(HF_ENDPOINT="mine", QUANTFLEET_REQUEST="{}"),
            "labels": {"app.kubernetes.io/component": "server", "cost": "ml"},
        },
    )
    template = world.job["spec"]["template"]
    variables = template["spec"]["containers"][0]["env"]
    assert all(variable in variables for variable in env(HF_ENDPOINT="mine", HTTPS_PROXY="proxy"))
    assert [variable["name"] for variable in variables].count("QUANTFLEET_REQUEST") == 1
    assert request_of(template)["repository"].endswith("/team")
    assert {"app.kubernetes.io/component": "build", "cost": "ml"}.items() <= template["metadata"][
        "labels"
    ].items()


def test_the_kubelet_finds_nothing_to_expand_in_a_users_text():
    world = BuildWorld(model={"uri": "https://data.test/$(HOME)/$$"})
    assert request_of(world.job["spec"]["template"])["spec"]["model"]["uri"].endswith("/$$(HOME)/$$$$")


@pytest.mark.parametrize("name", ["a", "llama-3.1", "7b", "a" * 63, "a" * 253, "a" * 35 + ".b" * 100])
def test_any_name_gives_valid_and_distinct_children(name):
    def names(of):
        world = BuildWorld(of)
        service = service_name(QuantizedModel.model_validate(world.resource))
        return [service, world.job["metadata"]["name"], world.desired.ledger["metadata"]["name"]]

    assert all(re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", child) for child in names(name))
    assert len(model_label(name)) <= 63
    assert not set(names(name)) & set(names(name[:-1] + "z"))


def test_this_release_gives_a_manifest_the_build_id_that_every_earlier_one_did():
    world = BuildWorld(gate={"maxDropPoints": 1})
    assert build_id(QuantizedModel.model_validate(world.resource), world.settings) == "9a4a7c900f4223c4"


def with_sidecar(world):
    pod_of(world.job)["containers"].insert(0, {"name": "istio-proxy"})
    return world


def test_a_stage_that_a_sidecar_outlives_counts_and_its_job_is_stopped():
    world = with_sidecar(BuildWorld())
    first = world.job["metadata"]["name"]
    world.set_pod({"running": {}})
    assert (world.step().phase, list(world.jobs)) == ("Preparing", [first])
    world.set_pod(exited(StageResult(digest=digest_of(1))))
    assert not uneventful(slim_job_pod(world.pods["job-0"])), "nothing else would wake the build"
    assert world.step().phase == "Calibrating"
    assert list(world.jobs) == [world.job["metadata"]["name"]] != [first]


def test_a_stage_that_fails_beside_a_sidecar_says_why():
    world = with_sidecar(BuildWorld())
    world.set_pod(exited(StageResult(cause=Cause.INVALID_SPEC, message="no such column")))
    assert (world.step().message, world.jobs) == ("no such column", {})
    assert world.step().holds == "Stalled"


def test_a_job_waits_in_the_queue_that_its_label_names_and_a_wrong_name_can_be_mended():
    queue = "kueue.x-k8s.io/queue-name"
    world = BuildWorld(jobs={"labels": {queue: "wrong", "quantfleet.dev/stage": "mine"}})
    assert (world.job["metadata"]["labels"][queue], world.stages) == ("wrong", ["prepare"])
    world.job["spec"]["suspend"] = True
    verdict = world.step(60)
    assert (verdict.reason, verdict.troubled, world.desired.build.wants_slot) == ("Queued", False, False)
    world.spec["jobs"]["labels"][queue] = "right"
    world.step()
    assert [job["metadata"]["labels"][queue] for job in world.jobs.values()] == ["right"]


@pytest.mark.parametrize("assigned", [False, True])
def test_a_job_names_no_user_or_group_where_the_cluster_assigns_them(assigned):
    pod = pod_of(BuildWorld(settings={"assigned_user_ids": assigned}, jobs={"scratch": {"size": "1Gi"}}).job)
    assert pod["securityContext"]["runAsNonRoot"]
    named = pod["securityContext"].keys() & {"runAsUser", "runAsGroup", "fsGroup"}
    assert len(named) == (0 if assigned else 3)
