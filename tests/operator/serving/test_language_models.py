"""RNGD's pods, and their rollouts."""

import json

import pytest

from quantfleet_api import UNDO_ANNOTATION
from quantfleet_api.devices import LEGACY_RESOURCE, RNGD_RESOURCE
from quantfleet_api.failures import Cause
from quantfleet_api.jobs import CPUS_VARIABLE, StageResult
from quantfleet_api.llm_server import ENGINE_STARTS_METRIC, TOKEN_LATENCY_METRIC
from quantfleet_api.server import DURATION_METRIC, REQUESTS_METRIC
from quantfleet_api.spec.serving import Analysis
from quantfleet_operator.plan.builds.job import stage_job
from quantfleet_operator.plan.ledger import Build
from quantfleet_operator.plan.reconcile import Observed, reconcile
from quantfleet_operator.plan.rollouts import analysis
from quantfleet_operator.plan.rollouts.health import trouble_of
from quantfleet_operator.plan.rollouts.slim import slim_pod
from tests.operator.serving.parts import SETTINGS, WARBOY, parse_model
from tests.operator.serving.world import World

REAL = SETTINGS.model_copy(update={"allow_unconfined_seccomp": True})
SIMULATED = SETTINGS.model_copy(update={"simulate_npus": True})
BUILD = {"target": "RNGD", "model": {"uri": "hf://a/b"}, "gate": {"data": {"uri": "pvc://data/chats.jsonl"}}}


def fleet(nodes=2, devices=4, rngds=1, settings=REAL, **serving):
    world = World(nodes, devices, target="RNGD", **serving)
    world.settings = settings
    for name in world.nodes:
        world.change_node(name, resource=RNGD_RESOURCE)
    world.deliver("good-1", rngds=rngds).settle()
    return world


def test_a_drain_waits_an_hour_for_a_replica_without_room():
    world = fleet(devices=1, replicas=2)
    world.change_node(world.pods[0].node, cordoned=True)
    world.evict(world.pods[0])
    assert world.run(3500).object("PodDisruptionBudget")["spec"]["maxUnavailable"] == 1
    assert world.run(150).object("PodDisruptionBudget")["spec"]["maxUnavailable"] == 2


def test_an_undo_brings_back_no_unconfined_pod_that_the_installation_forbids():
    world = fleet()
    first = world.plan.serving.name
    world.deliver("good-2", rngds=1).settle()
    world.settings = SETTINGS
    world.metadata["annotations"][UNDO_ANNOTATION] = first
    assert world.run(60).ready() == {"good-2": 1}
    assert "rngd.allowUnconfinedSeccomp" in world.notices[-1].message


def pod_of(world):
    (workload,) = world.workloads()
    pod = workload["spec"]["template"]["spec"]
    return pod, {container["name"]: container for container in (*pod["initContainers"], *pod["containers"])}


def test_furiosa_llm_serves_offline_on_loopback_with_the_devices_that_its_kernels_take():
    world = fleet(rngds=4, server={"maxBatchSize": 32, "toolCallParser": "hermes"})
    _, containers = pod_of(world)
    engine = containers["engine"]
    assert (engine["image"], engine["command"]) == (REAL.images.furiosa_llm, ["furiosa-llm", "serve"])
    assert {"--host=127.0.0.1", "--max-concurrency=32", "--tool-call-parser=hermes"} <= set(engine["args"])
    assert {"name": "HF_HUB_OFFLINE", "value": "1"} in engine["env"]
    assert engine["resources"]["limits"] == {RNGD_RESOURCE: "4"}
    assert [port["name"] for port in world.object("Service")["spec"]["ports"]] == ["http"]


@pytest.mark.parametrize(("asked", "devices", "copies"), [({}, 4, 1), ({"perReplica": 8}, 8, 2)])
def test_pipeline_stages_take_devices_and_the_rest_hold_copies(asked, devices, copies):
    world = fleet(devices=8, rngds=2, server={"pipelineParallelSize": 2})
    world.spec["serving"]["devices"] = asked
    world.settle()
    engine = pod_of(world)[1]["engine"]
    assert engine["resources"]["limits"] == {RNGD_RESOURCE: str(devices)}
    assert {"--pipeline-parallel-size=2", f"--data-parallel-size={copies}"} <= set(engine["args"])
    world.spec["serving"]["devices"] = {"perReplica": 6}
    assert "set a multiple of 4" in world.run(60).plan.message
    assert world.ready() == {"good-1": 1}


def test_the_kubelet_finds_nothing_to_expand_in_the_chat_templates_arguments():
    given = {"enable_thinking": False, "note": "$(HOME) $$"}
    flag, _, text = pod_of(fleet(server={"chatTemplateKwargs": given}))[1]["engine"]["args"][-1].partition(
        "="
    )
    assert (flag, json.loads(text)) == ("--default-chat-template-kwargs", given)
    assert "$" not in text


def test_only_the_engine_is_unconfined_and_it_gets_no_credential():
    settings = REAL.model_copy(update={"node_cache_path": "/cache"})
    pod, containers = pod_of(fleet(settings=settings, server={"tokenSecretRef": {"name": "key"}}))
    security = {name: pod["securityContext"] | c["securityContext"] for name, c in containers.items()}
    assert [name for name, s in security.items() if s["seccompProfile"]["type"] == "Unconfined"] == ["engine"]
    assert security["pull"]["runAsUser"] == security["sidecar"]["runAsUser"] == 65532

    def mounting(volume):
        return [name for name, c in containers.items() if volume in (m["name"] for m in c["volumeMounts"])]

    assert (mounting("server-token"), mounting("store-credentials")) == (["sidecar"], ["pull"])
    assert mounting("node-cache") == ["own-cache", "pull"]


def test_a_simulation_needs_no_opt_in_and_differs_only_in_its_engine():
    pod, containers = pod_of(fleet(settings=SIMULATED))
    assert containers["engine"]["image"] == "rngd:1"
    assert containers["engine"]["args"] == pod_of(fleet())[1]["engine"]["args"]
    assert "Unconfined" not in json.dumps(pod)


def test_the_users_resources_are_the_engines_and_a_limit_reaches_every_container():
    resources = {"requests": {"cpu": 10, "memory": "100Gi"}, "limits": {"cpu": 10, "memory": "100Gi"}}
    proxy = {"name": "HTTPS_PROXY", "value": "http://proxy"}
    _, containers = pod_of(fleet(resources=resources, env=[proxy]))
    assert containers["engine"]["resources"]["limits"]["memory"] == "100Gi"
    sidecar = containers["sidecar"]["resources"]
    assert sidecar["requests"] == sidecar["limits"] == {"cpu": "1", "memory": "704Mi"}
    assert proxy in containers["pull"]["env"]
    assert proxy in containers["engine"]["env"]


@pytest.mark.parametrize(("server", "seconds"), [({}, 600), ({"requestTimeoutMilliseconds": 90_000}, 90)])
def test_a_stopping_pod_has_time_for_the_longest_request(server, seconds):
    pod, containers = pod_of(fleet(server=server))
    waits = {
        name: int(containers[name]["lifecycle"]["preStop"]["exec"]["command"][1])
        for name in ("engine", "sidecar")
    }
    assert waits["sidecar"] < waits["engine"] < pod["terminationGracePeriodSeconds"] - seconds < 30


def test_a_hung_engine_is_restarted_without_that_time():
    engine = pod_of(fleet())[1]["engine"]
    assert engine["livenessProbe"]["terminationGracePeriodSeconds"] < 60


def test_a_scratch_volume_takes_the_weights_off_the_nodes_disk():
    assert "ephemeral-storage" in pod_of(fleet())[1]["engine"]["resources"]["requests"]
    pod, containers = pod_of(fleet(scratch={"size": "200Gi", "storageClassName": "fast"}))
    (volume,) = (volume for volume in pod["volumes"] if "ephemeral" in volume)
    assert volume["ephemeral"]["volumeClaimTemplate"]["spec"]["storageClassName"] == "fast"
    (mount,) = (mount for mount in containers["engine"]["volumeMounts"] if mount["name"] == volume["name"])
    assert containers["engine"]["args"][0].startswith(mount["mountPath"])
    assert "ephemeral-storage" not in containers["engine"]["resources"]["requests"]


@pytest.mark.parametrize(
    ("node", "serves"),
    [
        ({"resource": LEGACY_RESOURCE, "labels": {"furiosa.ai/npu.family": "rngd"}}, True),
        ({"resource": LEGACY_RESOURCE, "labels": {"beta.furiosa.ai/npu.family": "Rngd"}}, True),
        ({"resource": LEGACY_RESOURCE, "labels": {"beta.furiosa.ai/npu.family": "renegade"}}, True),
        ({"resource": LEGACY_RESOURCE, "labels": {"beta.furiosa.ai/npu.family": "Warboy"}}, False),
        ({"resource": LEGACY_RESOURCE}, False),
        ({"resource": "furiosa.ai/rngd-4core.24gb"}, False),
        ({"resource": WARBOY}, False),
    ],
)
def test_only_a_whole_rngd_counts(node, serves):
    world = World(1, target="RNGD", placement="EveryNode")
    world.settings = REAL
    world.change_node("n0", **node)
    assert world.deliver("good-1", rngds=1).run(60).plan.reason == ("Serving" if serves else "NoEligibleNode")


def test_without_the_opt_in_status_says_what_to_set_while_the_build_goes_on():
    resource = parse_model(
        json.dumps({"metadata": {"name": "m", "namespace": "a", "uid": "1"}, "spec": BUILD})
    )
    observed = Observed(resource.model_dump(mode="json", by_alias=True, exclude_unset=True), now=0)
    desired = reconcile(observed, SETTINGS)
    assert (desired.verdict.holds, desired.verdict.reason) == ("Stalled", "SeccompNotAllowed")
    assert "rngd.allowUnconfinedSeccomp=true" in desired.verdict.message
    assert desired.build.state == "Building"
    assert reconcile(observed, REAL).verdict.holds == "Reconciling"


@pytest.mark.parametrize("seconds", [5, 20, 40])
def test_an_opt_in_withdrawn_during_a_rollout_leaves_the_stable_revision_serving(seconds):
    world = fleet(2, 8, rngds=4, replicas=4)
    world.deliver("good-2", rngds=4).run(seconds)
    world.settings = SETTINGS
    world.run(300)
    assert (world.plan.reason, world.ready()) == ("SeccompNotAllowed", {"good-1": 4})
    assert world.fewest_ready >= 3


def test_a_change_of_target_keeps_serving_through_every_obstacle_and_back():
    world = World(2, replicas=2).deliver("good-1")
    world.settle()
    world.spec["target"] = "RNGD"
    assert world.deliver("good-2", rngds=1).run(100).plan.reason == "SeccompNotAllowed"
    assert len(world.workloads()) == 1
    world.settings = REAL
    assert world.run(5000).plan.reason == "NoEligibleNode"
    assert [port["name"] for port in world.object("Service")["spec"]["ports"]] == ["http", "grpc"]
    world.change_node("big", resource=RNGD_RESOURCE, devices=2)
    assert (world.settle(), world.ready()) == (2, {"good-2": 2})

    world.spec["target"] = "Warboy"
    assert (world.deliver("wrong-3").settle(), world.ready()) == (2, {"good-2": 2})
    assert (world.deliver("good-4").settle(), world.ready()) == (2, {"good-4": 2})


def test_devices_per_replica_must_hold_whole_copies():
    world = fleet(1, 8, rngds=2)
    world.serving["devices"] = {"perReplica": 3}
    assert (world.settle(), world.plan.reason) == (1, "InvalidSpec")
    assert "a multiple of 2" in world.plan.message
    world.serving["devices"] = {"perReplica": 4}
    world.settle()
    assert pod_of(world)[1]["engine"]["resources"]["limits"] == {RNGD_RESOURCE: "4"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "outcome"), [("good-2", "good-2"), ("wrong-2", "good-1"), ("erring-2", "good-1")]
)
def test_a_full_fleet_of_four_device_replicas_loses_one_at_most(name, outcome, seed):
    world = fleet(2, 8, rngds=4, replicas=4, seed=seed, lag=2)
    assert (world.deliver(name, rngds=4).settle(), world.ready()) == (3, {outcome: 4})


def test_a_smaller_model_replaces_a_larger_on_a_full_fleet():
    world = fleet(2, 4, rngds=4, replicas=2)
    assert (world.deliver("good-2", rngds=1).settle(), world.ready()) == (1, {"good-2": 2})


def test_no_replica_is_stopped_for_a_pod_that_would_still_not_fit():
    world = fleet(2, 4, rngds=1, replicas=8)
    assert (world.deliver("good-2", rngds=4).settle(5000), world.ready()) == (8, {"good-1": 8})
    assert world.plan.reason == "DeadlineExceeded"
    assert "has no room" in world.plan.message


@pytest.mark.parametrize("seed", range(4))
def test_room_for_a_larger_model_is_made_on_one_node(seed):
    world = fleet(3, 4, rngds=1, replicas=3, seed=seed, rollout={"maxUnavailable": 2})
    for pod, node in zip(world.pods, world.nodes, strict=True):
        pod.set(node=node)
    assert world.deliver("good-2", rngds=4).settle() >= 1
    assert world.ready() == {"good-2": 3}


def test_small_replicas_give_way_together_where_the_budget_allows():
    world = fleet(2, 2, rngds=1, replicas=4, rollout={"maxUnavailable": 2})
    world.deliver("good-2", rngds=2).run_until(lambda: world.ready()["good-2"], 300)
    assert world.fewest_ready == 2


@pytest.mark.parametrize(("rollout", "seconds"), [({}, 3600), ({"deadlineSeconds": 600}, 600)])
def test_a_large_model_has_an_hour_to_start(rollout, seconds):
    world = fleet(step=10, rollout=rollout).deliver("hanging-2", rngds=1)
    assert world.run(seconds - 50).plan.reason == "RollingOut"
    assert world.run(100).plan.reason == "DeadlineExceeded"


def test_a_failed_self_check_is_reported_though_the_engine_was_killed_for_it():
    def crashed(message):
        return {
            "restartCount": 3,
            "state": {"waiting": {"reason": "CrashLoopBackOff"}},
            "lastState": {"terminated": {"exitCode": 1, "message": message}},
        }

    failed = StageResult(cause=Cause.SELF_CHECK_FAILED, message="prompt 1 differs").as_json()
    status = {"containerStatuses": [crashed("Shutting down"), crashed(failed)]}
    trouble = trouble_of(slim_pod({"metadata": {"name": "p"}, "spec": {"nodeName": "n"}, "status": status}))
    assert (trouble.reason, trouble.fatal) == ("SelfCheckFailed", True)


def page(requests, tokens_each=100, token_seconds=0.02, failed=0):
    lines = [
        f"{ENGINE_STARTS_METRIC} 1",
        f'{REQUESTS_METRIC}{{outcome="success"}} {requests}',
        f'{REQUESTS_METRIC}{{outcome="error"}} {failed}',
    ]
    for bound in (0.025, 0.05, 0.1, 1, 10, 100, float("inf")):
        whole = requests * (tokens_each * token_seconds <= bound)
        lines.append(f'{DURATION_METRIC}_bucket{{le="{bound}"}} {whole}')
        for engine in "01":
            tokens = requests * tokens_each // 2 * (token_seconds <= bound)
            lines.append(
                f'{TOKEN_LATENCY_METRIC}_bucket{{model_name="m",engine="{engine}",le="{bound}"}} {tokens}'
            )
    return analysis.parse("\n".join(lines))


@pytest.mark.parametrize(
    ("canary", "reason"),
    [
        (page(50, tokens_each=4000), None),
        (page(50, token_seconds=0.09), "LatencyIncreased"),
        (page(40, failed=10), "ErrorRateIncreased"),
        (analysis.total([page(17), page(3, token_seconds=0.09)]), None),
    ],
    ids=["longer answers", "slower tokens", "failures", "three slow answers prove little"],
)
def test_the_canary_is_judged_by_its_tokens_and_its_failures(canary, reason):
    assert (analysis.judge(canary, page(500), Analysis()) or [None])[0] == reason


def test_jobs_have_the_tools_the_time_and_the_named_bundle():
    spec = BUILD | {"rngd": {"kernels": {"uri": "s3://k/a.fxb", "secretRef": {"name": "s3"}}}}
    model = parse_model(json.dumps({"metadata": {"name": "m", "namespace": "a", "uid": "1"}, "spec": spec}))
    large = {"requests": {"memory": "16Gi"}}

    def job(stage, settings=REAL):
        settings = settings.model_copy(update={"rngd_job_resources": large})
        return stage_job(model, Build(id="b"), stage, settings)["spec"]

    prepare, quantize = (job(stage)["template"]["spec"]["containers"][0] for stage in ("prepare", "quantize"))
    assert prepare["image"] == quantize["image"] == "rngd:1"
    assert "/mnt/quantfleet/secret/s3" in [mount["mountPath"] for mount in prepare["volumeMounts"]]
    assert prepare["resources"] == quantize["resources"] == large
    assert job("quantize", SIMULATED)["template"]["spec"]["containers"][0]["resources"] == {}
    cpus = {"name": CPUS_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}
    assert cpus in quantize["env"]
    assert job("quantize")["activeDeadlineSeconds"] == 2 * 24 * 3600
