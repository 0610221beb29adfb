import json
import re
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from hack.host import ROOT
from quantfleet_api.crd import crd
from quantfleet_api.server import EXPECTED_METRIC, OBSERVED_METRIC
from quantfleet_operator.control.metrics_page import MetricsPage
from quantfleet_operator.main import load_settings
from tests.support.build_world import BuildWorld
from tests.support.programs import program

CHART = ROOT / "charts/quantfleet"
EVERYTHING = {
    "operator": {"replicas": 2},
    "watchNamespaces": ["team-a", "123"],
    "networkPolicy": {"enabled": True},
    "monitoring": {name: {"enabled": True} for name in ("podMonitor", "rules", "dashboard")},
}


def template(values, *options, release="quantfleet"):
    command = [program("helm"), "template", release, CHART, "--namespace=system", "--values=-", *options]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def rendered(values, *options):
    result = template(values, *options)
    assert result.returncode == 0, result.stderr
    return [document for document in yaml.load_all(result.stdout, yaml.CSafeLoader) if document]


def one(objects, kind, name=None):
    (found,) = (obj for obj in objects if obj["kind"] == kind and name in (None, obj["metadata"]["name"]))
    return found


def settings_in(objects, folder):
    (folder / "settings.yaml").write_text(
        one(objects, "ConfigMap", "quantfleet-operator")["data"]["settings.yaml"]
    )
    return load_settings(folder / "settings.yaml")


def test_rendering_twice_gives_the_same_bytes():
    first = template(EVERYTHING).stdout
    assert "PrometheusRule" in first
    assert template(EVERYTHING).stdout == first


def test_the_charts_crd_is_the_generated_one():
    assert one(rendered({}), "CustomResourceDefinition")["spec"] == crd()["spec"], "run `make generate`"


def test_no_probe_that_restarts_the_operator_depends_on_the_api_server():
    (container,) = one(rendered({}), "Deployment", "quantfleet-operator")["spec"]["template"]["spec"][
        "containers"
    ]
    paths = [container[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")]
    assert paths == ["/healthz", "/healthz", "/readyz"]


@pytest.mark.parametrize("group", [None, 0, 995, 1_000_680_000])
def test_the_devices_group_reaches_the_operator(tmp_path, group):
    assert settings_in(rendered({"serving": {"deviceGroupId": group}}), tmp_path).device_group_id == group


@pytest.mark.parametrize(
    ("value", "offered", "assigned"),
    [(None, False, False), (None, True, True), (True, False, True), (False, True, False)],
)
def test_on_openshift_no_pod_names_its_user_or_groups(tmp_path, value, offered, assigned):
    objects = rendered({"openShift": value}, *["--api-versions=security.openshift.io/v1"] * offered)
    assert settings_in(objects, tmp_path).assigned_user_ids is assigned
    pods = [obj["spec"]["template"]["spec"] for obj in objects if obj["kind"] == "Deployment"]
    assert [str(pod).count("65532") for pod in pods] == ([0, 0] if assigned else [2, 3])
    assert all(pod["securityContext"]["runAsNonRoot"] for pod in pods)


def test_a_private_registry_supplies_every_image(tmp_path):
    objects = rendered(
        {"image": {"registry": "corp.test/ml/", "tag": "1"}, "imagePullSecrets": [{"name": "pull"}]}
    )
    pods = [obj["spec"]["template"]["spec"] for obj in objects if obj["kind"] == "Deployment"]
    images = settings_in(objects, tmp_path).images
    found = {pod["containers"][0]["image"] for pod in pods} | {images.build, images.serve, images.warboy}
    found.add(images.rngd)
    assert found == {
        f"corp.test/ml/quantfleet-{n}:1" for n in ("operator", "store", "build", "serve", "warboy", "rngd")
    }
    assert [pod["imagePullSecrets"] for pod in pods] == [[{"name": "pull"}]] * 2
    assert images.pull_secrets == ["pull"]


def test_furiosas_image_is_pinned_and_runs_unconfined_only_when_asked(tmp_path):
    usual = settings_in(rendered({}), tmp_path)
    assert usual.images.furiosa_llm == type(usual.images).model_fields["furiosa_llm"].default
    assert not usual.allow_unconfined_seccomp

    rngd = {"allowUnconfinedSeccomp": True, "jobResources": {"requests": {"memory": "64Gi"}}}
    chosen = settings_in(rendered({"images": {"furiosaLLM": "corp.test/llm:1"}, "rngd": rngd}), tmp_path)
    assert (chosen.images.furiosa_llm, chosen.allow_unconfined_seccomp) == ("corp.test/llm:1", True)
    assert chosen.rngd_job_resources["requests"]["memory"] == "64Gi"


def test_values_reach_the_operator_and_restart_it(tmp_path):
    values = {
        "simulateNPUs": True,
        "images": {"warboy": "corp.test/w@sha256:abc"},
        "store": {"url": "oci://corp.test/models", "secretName": "push"},
        "jobs": {"maxConcurrent": 9, "env": [{"name": "HF_ENDPOINT", "value": "http://hub"}]},
        "serving": {"nodeCachePath": "/var/cache/qf", "priorityClass": {"create": False}},
    }
    objects = rendered(values)
    settings = settings_in(objects, tmp_path)
    assert (settings.simulate_npus, settings.images.warboy) == (True, values["images"]["warboy"])
    assert (settings.repository("a"), settings.store_secret) == ("oci://corp.test/models/a", "push")
    assert (settings.max_concurrent_builds, settings.job_env) == (9, values["jobs"]["env"])
    assert (settings.node_cache_path, settings.serving_priority_class) == ("/var/cache/qf", None)
    assert not settings.store_bundled

    def annotations(of):
        return one(of, "Deployment", "quantfleet-operator")["spec"]["template"]["metadata"]["annotations"]

    assert annotations(objects) != annotations(rendered({}))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"simulateNpus": True}, "simulateNpus"),
        ({"jobs": {"maxConcurrent": 0}}, "maxConcurrent"),
        ({"store": {"url": "corp.test/models"}}, "url"),
        ({"store": {"secretName": "push"}}, "applies only with store.url"),
        ({"store": {"renewal": {"namespaces": ["a"]}}}, "applies only with store.url and store.secretName"),
        (
            {"store": {"url": "oci://corp.test/ml", "secretName": "push", "renewal": {"namespaces": ["a"]}}},
            "set store.renewal.image",
        ),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, words):
    result = template(values)
    assert result.returncode
    assert words in result.stderr


def test_network_policies_select_their_pods_and_shut_the_jobs_of_each_namespace():
    assert "NetworkPolicy" not in {obj["kind"] for obj in rendered({})}
    objects = rendered(EVERYTHING)
    for name in ("quantfleet-operator", "quantfleet-store"):
        policy, pod = (
            one(objects, "NetworkPolicy", name)["spec"],
            one(objects, "Deployment", name)["spec"]["template"],
        )
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        (opened,) = policy["ingress"][0]["ports"]
        assert any(
            opened["port"] in port.values() for c in pod["spec"]["containers"] for port in c.get("ports", ())
        )

    job_labels = BuildWorld().job["spec"]["template"]["metadata"]["labels"]
    for namespace in EVERYTHING["watchNamespaces"]:
        policy = one([o for o in objects if o["metadata"].get("namespace") == namespace], "NetworkPolicy")[
            "spec"
        ]
        assert policy["podSelector"]["matchLabels"].items() <= job_labels.items()
        assert (policy["policyTypes"], policy.get("ingress")) == (["Ingress"], None)


def test_with_watched_namespaces_only_nodes_and_slices_are_read_across_the_cluster():
    def rights(role):
        return {resource: rule["verbs"] for rule in role["rules"] for resource in rule["resources"]}

    objects, name = rendered(EVERYTHING), "quantfleet-operator-system"
    everywhere = rights(one(objects, "ClusterRole", name))
    assert everywhere == {"nodes": ["get", "list", "watch"], "resourceslices": ["list"]}
    role = one([o for o in objects if o["metadata"].get("namespace") == "team-a"], "Role", name)
    assert rights(role)["resourceclaimtemplates"] == ["get", "create", "patch", "delete"]


def test_the_longest_release_name_gives_names_that_fit():
    objects = [obj for obj in yaml.load_all(template({}, release="r" * 53).stdout, yaml.CSafeLoader) if obj]
    assert (
        max(len(obj["metadata"]["name"]) for obj in objects if obj["kind"] in ("Service", "Deployment")) <= 63
    )


def test_alerts_use_only_metrics_that_exist():
    metrics_in_rules = set(
        re.findall(r"quantfleet_\w+", json.dumps(one(rendered(EVERYTHING), "PrometheusRule")))
    )
    families = text_string_to_metric_families(MetricsPage().render([]).decode())
    metrics_in_rules -= {OBSERVED_METRIC, EXPECTED_METRIC}  # A server's.
    assert {name.removesuffix("_total") for name in metrics_in_rules} <= {family.name for family in families}


@pytest.mark.slow
def test_alerts_fire_for_a_model_that_went_down_and_not_for_one_that_is_starting(tmp_path):
    def series(name, model, values):
        return {"series": f'quantfleet_model_{name}{{namespace="a",model="{model}"}}', "values": values}

    inputs = [
        {"series": "quantfleet_operator_leader", "values": "1x5 0x30"},
        *(series("replicas", model, "1x30") for model in ("down", "starting", "fine")),
        series("ready_replicas", "down", "1x5 0x25"),
        series("ready_replicas", "starting", "0x30"),
        series("ready_replicas", "fine", "1x30"),
        series("replicas", "scaled-to-zero", "1x5 0x25"),
        series("ready_replicas", "scaled-to-zero", "1x5 0x25"),
        *(series(name, "no-npu", "1x5 0x25") for name in ("replicas", "ready_replicas")),
        {
            "series": 'quantfleet_model_status{namespace="a",model="no-npu",reason="NoEligibleNode"}',
            "values": "_x5 1x25",
        },
    ]
    firing = 'count by (alertname, model) (ALERTS{alertstate="firing"})'
    expected = [
        '{alertname="QuantFleetModelUnavailable",model="down"}',
        '{alertname="QuantFleetModelUnavailable",model="no-npu"}',
        '{alertname="QuantFleetNoLeader"}',
    ]
    checks = [
        {"expr": firing, "eval_time": "5m", "exp_samples": []},
        {
            "expr": firing,
            "eval_time": "20m",
            "exp_samples": [{"labels": labels, "value": 1} for labels in expected],
        },
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(
        json.dumps({"rule_files": [str(CHART / "files/alerts.yaml")], "tests": [test]})
    )
    command = [program("promtool"), "test", "rules", tmp_path / "test.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_drift_alerts_fire_for_a_lasting_shift_and_not_for_chance(tmp_path):
    def signal(model, of, each_minute, rows):
        labels = f'namespace="a",model="{model}",revision="r",of="{of}",signal="s"'
        return [
            {"series": f'quantfleet_{name}{{{labels},bin="{index}",pod="{pod}"}}', "values": values}
            for index, (rate, count) in enumerate(zip(each_minute, rows, strict=True))
            for name, values in (("observed_total", f"0+{rate}x40"), ("expected_rows", f"{count}x40"))
            for pod in "pq"
            if count is not None or name == "observed_total"
        ]

    inputs = [
        {"series": "quantfleet_operator_leader", "values": "1x40"},
        *signal("dark", "inputs", (90, 5, 5), (0, 100, 100)),
        *signal("one-class", "answers", (100, 0), (250, 250)),
        *signal("alike", "inputs", (45, 55), (100, 100)),
        *signal("quiet", "inputs", (0.5, 0), (0, 200)),
        *signal("idle", "inputs", (0, 0), (100, 100)),
        *signal("few-rows", "inputs", (90, 10), (4, 4)),
        *signal("old-artifact", "answers", (100, 0), (None, None)),
    ]
    firing = 'count by (alertname, model) (ALERTS{alertstate="firing"})'
    expected = [
        {"labels": '{alertname="QuantFleetInputDrift",model="dark"}', "value": 1},
        {"labels": '{alertname="QuantFleetAnswerDrift",model="one-class"}', "value": 1},
    ]
    checks = [
        {"expr": firing, "eval_time": "10m", "exp_samples": []},
        {"expr": firing, "eval_time": "35m", "exp_samples": expected},
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    rules = CHART / "files/alerts.yaml"
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(rules)], "tests": [test]}))
    for arguments in (("check", "rules", rules), ("test", "rules", tmp_path / "test.yaml")):
        result = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


PUBLIC_KEY = "-----BEGIN PUBLIC KEY-----\nMFkwEwYH\nKoZI+j0/==\n-----END PUBLIC KEY-----"


def test_a_trusted_key_is_the_same_however_it_was_saved(tmp_path):
    saved = [
        PUBLIC_KEY + "\n",
        PUBLIC_KEY.replace("\n", "\r\n"),
        "\ufeff" + PUBLIC_KEY.replace("\n", " \n  "),
    ]
    settings = settings_in(rendered({"signing": {"secretName": "key", "trustedKeys": saved}}), tmp_path)
    assert (settings.signing_secret, settings.trusted_keys) == ("key", [PUBLIC_KEY] * 3)
    # As after `helm upgrade --reuse-values` from a release that had no such section.
    assert settings_in(rendered({"signing": None}), tmp_path).trusted_keys == []


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"signing": {"trustedKeys": [PUBLIC_KEY, "cosign.pub"]}}, "trustedKeys[1] is not one public key"),
        ({"signing": {"trustedKeys": [PUBLIC_KEY.replace("PUBLIC", "PRIVATE")]}}, "not one public key"),
        ({"signing": {"secretName": "s"}, "store": {"url": "oci://r/m", "secretName": "s"}}, "must differ"),
    ],
)
def test_signing_values_that_cannot_work_are_refused(values, complaint):
    assert complaint in template(values).stderr
