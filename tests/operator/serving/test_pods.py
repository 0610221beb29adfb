import copy
import json

import pytest
from pydantic import ValidationError

from quantfleet_api.server import CONFIG_VARIABLE, DRAIN_SECONDS, TOKEN_FILE
from quantfleet_api.spec.pods import PodOptions
from quantfleet_api.spec.serving import Serving
from quantfleet_operator.plan.rollouts import template as serving_template
from quantfleet_operator.plan.rollouts.health import trouble_of
from quantfleet_operator.plan.rollouts.pods import apply_pod_options
from quantfleet_operator.plan.rollouts.slim import slim_node, slim_pod
from tests.operator.serving.parts import SETTINGS, Node
from tests.operator.serving.world import World


def planned(settings=None, **options):
    world = World(**options)
    world.settings = SETTINGS.model_copy(update=settings or {})
    return world.deliver("good-1").run(2)


def pod_of(settings=None, **options):
    return planned(settings, **options).object("Deployment")["spec"]["template"]["spec"]


def config_of(pod):
    (entry,) = (entry for entry in pod["containers"][0]["env"] if entry["name"] == CONFIG_VARIABLE)
    return json.loads(entry["value"])


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(("target", "image"), [("CPU", "serve:1"), ("Warboy", "warboy:1")])
def test_each_target_has_its_image_and_only_npus_are_simulated_or_given_priority(target, image, simulate):
    pod = pod_of({"simulate_npus": simulate}, target=target)
    assert pod["containers"][0]["image"] == image
    assert config_of(pod)["simulate"] == (simulate and target == "Warboy")
    assert ("priorityClassName" in pod) == (target == "Warboy")


def test_a_pod_has_no_api_token_and_time_to_finish_its_requests():
    pod = pod_of()
    assert pod["automountServiceAccountToken"] is False
    _, sleep = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(sleep) + DRAIN_SECONDS


def test_pod_options_reach_the_pod():
    same = {
        "nodeSelector": {"pool": "a"},
        "tolerations": [{"key": "npu", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": []}},
        "priorityClassName": "mine",
        "serviceAccountName": "reader",
        "imagePullSecrets": [{"name": "registry"}],
    }
    pod = pod_of(**same, resources={"limits": {"cpu": "100m"}}, topologySpreadConstraints=[])
    assert {key: pod[key] for key in same} == same
    assert "topologySpreadConstraints" not in pod
    # The default request for CPU is above this limit, and would make the pod invalid.
    assert pod["containers"][0]["resources"]["requests"].keys() == {"memory", "furiosa.ai/warboy"}


def test_labels_and_variables_cannot_replace_ours():
    labels = {"quantfleet.dev/stage": "x", "app.kubernetes.io/component": "x", "pod-template-hash": "x"}
    world = planned(
        labels={**labels, "team": "vision"},
        env=[
            {"name": CONFIG_VARIABLE, "value": "{}"},
            {"name": "A", "value": "1"},
            {"name": "A", "value": "2"},
        ],
        service={"labels": {"app.kubernetes.io/managed-by": "x", "team": "vision"}},
    )
    deployment, service = world.object("Deployment")["spec"], world.object("Service")
    assert deployment["template"]["metadata"]["labels"] == {
        **deployment["selector"]["matchLabels"],
        "team": "vision",
    }
    assert service["metadata"]["labels"] == {**service["spec"]["selector"], "team": "vision"}
    pod = deployment["template"]["spec"]
    assert config_of(pod)["digest"] == "sha256:good-1"
    assert [entry["value"] for entry in pod["containers"][0]["env"] if entry["name"] == "A"] == ["2"]


def test_options_leave_the_given_template_alone():
    template = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"env": []}], "tolerations": []}}
    before = copy.deepcopy(template)
    options = {"labels": {"c": "d"}, "env": [{"name": "E"}], "tolerations": [{"key": "f"}]}
    assert apply_pod_options(template, PodOptions.model_validate(options)) != before == template


def test_the_node_cache_is_per_namespace_and_a_model_can_do_without():
    pod = pod_of({"node_cache_path": "/var/cache/models"})
    assert [v["hostPath"]["path"] for v in pod["volumes"] if "hostPath" in v] == ["/var/cache/models/team"]
    assert config_of(pod)["cacheDir"] in [
        mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]
    ]
    assert pod_of({"node_cache_path": "/var/cache/models"}, nodeCache=False) == pod_of()


def test_npu_pods_join_the_devices_group_and_a_resource_may_name_another():
    def groups(*arguments, **options):
        return pod_of(*arguments, **options)["securityContext"].get("supplementalGroups")

    assert groups() is None
    assert groups({"device_group_id": 995}) == [995]
    assert groups({"device_group_id": 995}, target="CPU") is None
    world = World()
    world.serving["devices"] = {"groupId": 0}
    world.settings = SETTINGS.model_copy(update={"device_group_id": 995})
    pod = world.deliver("good-1").run(2).object("Deployment")["spec"]["template"]["spec"]
    assert pod["securityContext"]["supplementalGroups"] == [0]


@pytest.mark.parametrize(
    ("resource", "elements", "copies"),
    [
        ("furiosa.ai/warboy", 2, 3),
        ("furiosa.ai/warboy", 1, 6),
        ("beta.furiosa.ai/npu", 1, 6),
        ("furiosa.ai/warboy-1core.8gb", 1, 3),
        ("example.test/unknown", 1, 3),
    ],
)
def test_a_model_for_one_element_gets_a_copy_on_each(resource, elements, copies):
    world = World(0)
    world.serving["devices"] = {"perReplica": 3, "resourceName": resource}
    world.change_node("n0", resource=resource, devices=3)
    workload = world.deliver("good-1", processing_elements=elements).run(2).object("Deployment")
    pod = workload["spec"]["template"]["spec"]
    assert (config_of(pod)["devices"], pod["containers"][0]["resources"]["limits"]) == (
        copies,
        {resource: "3"},
    )


@pytest.mark.parametrize(("target", "rngds"), [("CPU", None), ("Warboy", None), ("RNGD", 1)])
def test_no_container_names_a_user_or_group_where_the_cluster_assigns_them(target, rngds):
    def template(assigned):
        world = World(target=target, scratch={"size": "1Gi"})
        chosen = {"assigned_user_ids": assigned, "allow_unconfined_seccomp": True}
        world.settings = SETTINGS.model_copy(update=chosen)
        return str(world.deliver("good-1", rngds=rngds).run(2).object("Deployment")["spec"]["template"])

    for field in ("runAsUser", "runAsGroup", "fsGroup"):
        assert field in template(False)
        assert field not in template(True)
    assert "'runAsNonRoot': True" in template(True)


def annotations_of(world):
    return world.object("Deployment")["spec"]["template"]["metadata"].get("annotations", {})


def test_the_autoscaler_may_take_a_servers_node_unless_the_user_says_otherwise():
    key = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
    assert annotations_of(planned({"node_cache_path": "/var/cache/models"}))[key] == "tmp,node-cache"
    assert annotations_of(planned(annotations={key: "none"}))[key] == "none"


def test_a_revision_from_before_that_annotation_keeps_its_pods(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(serving_template, "_evictable", lambda template: template)
        world = World().deliver("good-1").run(60)
    created = world.created
    world.serving["replicas"] = 2
    assert (world.run(60).created, annotations_of(world)) == (created + 1, {})


@pytest.mark.parametrize(
    ("option", "items", "folder"),
    [
        ({}, {"items": [{"key": "token", "path": "token"}]}, "/var/run/quantfleet/server"),
        ({"allKeys": True}, {}, TOKEN_FILE),
    ],
)
def test_the_token_secrets_other_keys_are_mounted_only_when_asked_for(option, items, folder):
    pod = pod_of(server={"tokenSecretRef": {"name": "callers", **option}})
    secrets = [volume for volume in pod["volumes"] if "secret" in volume]
    assert secrets == [{"name": "server-token", "secret": {"secretName": "callers", **items}}]
    mount = {"name": "server-token", "mountPath": folder, "readOnly": True}
    assert mount in pod["containers"][0]["volumeMounts"]


@pytest.mark.parametrize(
    ("serving", "says"),
    [
        ({"resources": {"limits": {"furiosa.ai/warboy": 1}}}, "serving.devices"),
        ({"resources": {"limits": {"memory": "4GB"}}}, "a quantity"),
        ({"rollout": {"maxUnavailable": 0}}, "at least 1"),
        ({"rollout": {"maxSurge": "25"}}, "percentage"),
        ({"service": {"port": 8081}}, "must differ"),
        ({"env": [{"name": "A", "value": "1", "valueFrom": {}}]}, "together with value"),
    ],
)
def test_a_wrong_option_is_refused(serving, says):
    with pytest.raises(ValidationError, match=says):
        Serving.model_validate(serving)


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        ({"state": {"waiting": {"reason": "ContainerCreating"}}}, None),
        ({"state": {"waiting": {"reason": "ImagePullBackOff"}}}, ("ImageUnavailable", False)),
        ({"state": {"waiting": {"reason": "InvalidImageName"}}}, ("ImageUnavailable", True)),
        ({"state": {"waiting": {"reason": "CreateContainerConfigError"}}}, ("ContainerNotStarted", False)),
        ({"state": {"terminated": {"exitCode": 0, "reason": "Completed"}}}, None),
        ({"state": {"terminated": {"exitCode": 255, "message": "[1]"}}}, ("CrashLoop", False)),
        ({"state": {"terminated": {"reason": "OOMKilled"}}, "restartCount": 1}, ("OutOfMemory", True)),
    ],
)
def test_only_what_cannot_pass_by_itself_is_fatal(container, expected):
    pod = {"metadata": {"name": "p"}, "spec": {"nodeName": "n"}, "status": {"containerStatuses": [container]}}
    trouble = trouble_of(slim_pod(pod))
    assert (trouble and (trouble.reason, trouble.fatal)) == expected


def test_a_heartbeat_changes_nothing_that_plans_read():
    node = Node("n", 1).as_object()
    later = copy.deepcopy(node)
    later["metadata"]["resourceVersion"] = "2"
    later["status"]["conditions"] = [{"type": "Ready", "status": "True", "lastHeartbeatTime": "now"}]
    assert slim_node(node) == slim_node(later)
