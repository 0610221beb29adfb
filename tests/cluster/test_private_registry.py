"""Registries that demand a login: the kubelet pulls images from one, and a CronJob renews the store's."""

import base64
import json

import pytest

from hack import images, release
from hack.client import condition
from hack.host import wait_for
from hack.testbed.network import GATEWAY
from tests.support import models
from tests.support.cluster import tiny_model
from tests.support.programs import program
from tests.support.registry import PASSWORD, USER, running_registry


def log_in(kube, name, host, password=PASSWORD):
    login = (f"--docker-server={host}", f"--docker-username={USER}", f"--docker-password={password}")
    secret = kube.kubectl("create", "secret", "docker-registry", name, *login, "--dry-run=client", "-ojson")
    kube.apply(json.loads(secret))


def wait_for_words(kube, model, words):
    def said():
        conditions = kube.get("quantizedmodel", model).get("status", {}).get("conditions", [])
        return any(words in entry["message"] for entry in conditions)

    wait_for(f"{model}'s status to say {words}", said, interval=1)


@pytest.fixture
def private_images(cluster, tmp_path):
    """The host of a registry that holds the images of a CPU model under `ml/`, and their tag."""
    tag, skopeo = images.build_images(), program("skopeo")
    with cluster.network(), running_registry(tmp_path, htpasswd=True, address=GATEWAY) as host:
        cluster.instance.allow_plain_http(host)
        options = ("--preserve-digests", "--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}")
        for target, name in images.image_names(tag, ("operator", "store", "serve", "build")).items():
            copy = (f"oci:{images.LAYOUT}:{name}", f"docker://{host}/ml/quantfleet-{target}:{tag}")
            cluster.run(skopeo, "copy", *options, *copy)
        yield host, tag
    cluster.run("rm", "-rf", tmp_path / "data")  # Gigabytes, which pytest would keep.


@pytest.mark.faults
def test_every_pod_pulls_with_the_secret_and_a_revoked_one_stops_no_server(cluster, private_images):
    (host, tag), system = private_images, cluster.within(release.NAMESPACE)
    # With Always, no pod gets by on an image that another has pulled.
    values = {
        "image": {"registry": f"{host}/ml", "tag": tag, "pullPolicy": "Always"},
        "imagePullSecrets": [{"name": "pull"}],
    }
    ((text, label),) = models.sentences(1, seed=99)
    try:
        log_in(system, "pull", host)
        release.install_chart(cluster.instance, tag, values)
        cluster.apply(tiny_model("reviews"))
        wait_for_words(cluster, "reviews", "imagePullSecrets in this namespace")
        log_in(cluster, "pull", host)
        cluster.wait_ready("reviews")
        assert cluster.predict("reviews", text) == models.TEXT_LABELS[label]
        pods = [*system.items("pods"), *cluster.items("pods")]
        used = {p["spec"]["containers"][0]["image"] for p in pods if "deletionTimestamp" not in p["metadata"]}
        assert used == {f"{host}/ml/quantfleet-{n}:{tag}" for n in ("operator", "store", "serve", "build")}

        log_in(cluster, "pull", host, "revoked")
        with cluster.traffic("reviews", text) as traffic:
            cluster.patch("qm", "reviews", {"spec": {"serving": {"annotations": {"change": "1"}}}})
            wait_for_words(cluster, "reviews", "imagePullSecrets")
        assert traffic.failures == []
        assert condition(cluster.get("qm", "reviews"), "Available")
    finally:
        release.install_chart(cluster.instance, tag)
        system.kubectl("delete", "secret", "pull", "--ignore-not-found")


def test_the_cronjob_renews_the_stores_secret_from_a_restricted_pod(cluster):
    tag = images.build_images()
    # The operator's image stands in for that of a registry's own tool.
    renewal = {
        "namespaces": [cluster.namespace],
        "image": images.image_names(tag)["operator"],
        "command": ["printenv", "PASSWORD"],
        "env": [{"name": "PASSWORD", "value": "fresh"}],
    }
    values = {
        "image": {"registry": images.REGISTRY, "tag": tag},
        "store": {"url": "oci://corp.test/ml", "secretName": "registry", "renewal": renewal},
    }
    log_in(cluster, "registry", "corp.test", "stale")
    only = ("--values=-", "--show-only=templates/store-renewal.yaml")
    objects = cluster.helm("template", "qf", release.CHART, *only, stdin=json.dumps(values))
    cluster.kubectl("apply", "-f", "-", stdin=objects)
    cluster.kubectl("create", "job", "now", "--from=cronjob/qf-login")
    cluster.kubectl("wait", "--for=condition=Complete", "job/now", "--timeout=2m")
    config = base64.b64decode(cluster.get("secret", "registry")["data"][".dockerconfigjson"])
    assert json.loads(config)["auths"]["corp.test"]["password"] == "fresh"
