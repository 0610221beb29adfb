"""RNGD with the image that has Furiosa's fxb, a real model, and the pod that real devices get."""

import json
import shutil
from contextlib import contextmanager

import pytest
from huggingface_hub import snapshot_download

from hack import hub_mirror, images, release
from hack.client import WARBOY, condition
from hack.host import wait_for
from hack.testbed.network import GATEWAY
from quantfleet_api.devices import RNGD_RESOURCE
from quantfleet_cli.cluster.check.command import ONLY_SIMULATED
from quantfleet_cli.cluster.check.subjects import rngd
from quantfleet_runtime.core.artifact import INFO, KERNELS
from quantfleet_runtime.store import open_store
from quantfleet_runtime.targets.rngd.self_check import read_prompts, write_prompts
from tests.support.chat import language_model, openai_client, steady_streams
from tests.support.cluster import quantfleet
from tests.support.language_models import damage, tiny_artifact
from tests.support.registry import running_registry

pytestmark = [pytest.mark.rngd, pytest.mark.timeout(3600)]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVERS = "app.kubernetes.io/component=server"


@pytest.fixture(scope="module")
def install(installed_cluster):
    """Upgrades the chart with the given values."""
    instance, tag, with_tools = (
        installed_cluster.instance,
        images.build_images(),
        images.build_rngd_with_tools(),
    )
    instance.load_images(images.LAYOUT, [with_tools])
    hub_mirror.start(instance)
    variables = [{"name": name, "value": value} for name, value in hub_mirror.JOB_ENVIRONMENT.items()]
    usual = {"images": {"rngd": with_tools}, "jobs": {"env": variables}}
    yield lambda **values: release.install_chart(instance, tag, usual | values)
    release.install_chart(instance, tag)


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return tiny_artifact(tmp_path_factory.mktemp("tiny"))[0]


@contextmanager
def registry_for(kube, folder):
    """Yields a function that pushes an artifact's folder, and returns a manifest that serves it."""

    def promoted(artifact, **serving):
        digest = open_store(f"http://{host}/fables").push(artifact, None)
        source = {"uri": f"{host}/fables@{digest}", "plainHttp": True}
        return language_model("fables", "") | {
            "spec": {"target": "RNGD", "artifact": source, "serving": serving}
        }

    with kube.network(), running_registry(folder, address=GATEWAY) as host:
        yield promoted


def test_a_real_model_serves_and_its_damaged_successor_never_does(cluster, install, models_folder):
    install()
    text = rngd("", simulated=True, model=None, data=None, kernels=None).files["text.jsonl"]
    (models_folder / "prose.jsonl").write_bytes(text)
    original = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "merges.txt"])
    damage(shutil.copytree(original, models_folder / "damaged"))
    cluster.run("chmod", "-R", "a+rX", models_folder)
    cluster.set_npus("node1", {RNGD_RESOURCE: 2})

    cluster.apply(language_model("smol", f"hf://{SMOL}", "pvc://models/prose.jsonl"))
    serving = cluster.wait_ready("smol", timeout=1500)["status"]["servingRevision"]["name"]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with openai_client(cluster, "smol") as client:
        answer = client.chat.completions.create(model="smol", messages=question, max_tokens=12, temperature=0)
    assert "Paris" in answer.choices[0].message.content
    (pod,) = cluster.items("pods", SERVERS)
    assert (pod["spec"]["nodeName"], pod["spec"]["containers"][0]["resources"]["limits"]) == (
        "node1",
        {RNGD_RESOURCE: "1"},
    )

    cluster.apply(language_model("smol", "pvc://models/damaged", "pvc://models/prose.jsonl"))
    model = cluster.wait_stalled("smol", timeout=1500)
    assert condition(model, "Stalled")["reason"] == "GateFailed"
    assert (model["status"]["servingRevision"]["name"], model["status"]["readyReplicas"]) == (serving, 1)
    assert [p["metadata"]["uid"] for p in cluster.items("pods", SERVERS)] == [pod["metadata"]["uid"]]
    with openai_client(cluster, "smol") as client:
        again = client.chat.completions.create(model="smol", messages=question, max_tokens=12, temperature=0)
    assert again.choices[0].message.content == answer.choices[0].message.content


def test_no_stream_is_lost_to_a_failed_self_check_or_to_a_rollout(cluster, install, artifact, tmp_path):
    install()
    cluster.set_npus("node1", {RNGD_RESOURCE: 2})
    wrong = shutil.copytree(artifact, tmp_path / "wrong")
    prompts = read_prompts(wrong)
    write_prompts(wrong, [prompt.model_copy(update={"steps": prompt.steps[::-1]}) for prompt in prompts])
    # Two busy cores time tokens too unevenly to compare.
    rollout = {"pauseSeconds": 10, "analysis": {"maxLatencyRatio": 100}}
    with registry_for(cluster, tmp_path / "registry") as promoted:
        cluster.apply(promoted(artifact, rollout=rollout))
        old = cluster.wait_ready("fables", timeout=400)["status"]["servingRevision"]["name"]
        with steady_streams(cluster, "fables", 100) as outcomes:
            cluster.apply(promoted(wrong, rollout=rollout))
            stalled = condition(cluster.wait_stalled("fables", timeout=400), "Stalled")
            assert (stalled["reason"], set(outcomes)) == ("SelfCheckFailed", {old})

            cluster.apply(promoted(artifact, rollout=rollout, scratch={"size": "1Gi"}))
            new = cluster.wait_ready("fables", timeout=400)["status"]["servingRevision"]["name"]
            wait_for("the old pod to go", lambda: len(cluster.items("pods", SERVERS)) == 1, interval=1)
        assert set(outcomes) == {old, new}
    assert "MetricsUnreachable" not in cluster.kubectl("events")

    (pod,) = cluster.items("pods", SERVERS)
    cluster.kubectl(
        "exec", pod["metadata"]["name"], "-c", "engine", "--", "python", "-c", "import os; os.kill(1, 15)"
    )
    page = f"http://{pod['status']['podIP']}:8080/metrics"

    def checked_again():
        lines = cluster.request("GET", page).text.splitlines()
        return any(
            line.startswith("quantfleet_engine_starts_total") and line.endswith(" 2.0") for line in lines
        )

    wait_for("the restarted engine to be checked", checked_again, timeout=200, interval=1)


def test_furiosas_pod_needs_the_opt_in_and_a_namespace_that_admits_it(cluster, install, artifact, tmp_path):
    """The bundle is a placeholder, and the test ends where Furiosa's image would be pulled."""
    compiled = shutil.copytree(artifact, tmp_path / "compiled")
    info = json.loads((compiled / INFO).read_text())
    info["summary"]["simulationOnly"] = False
    (compiled / INFO).write_text(json.dumps(info))
    (compiled / KERNELS).write_text("no kernels")
    cluster.set_npus("node1", {RNGD_RESOURCE: 1})
    absent = {"furiosaLLM": "localhost/absent:1"}
    offline = {"registry": images.REGISTRY, "tag": images.build_images(), "pullPolicy": "Never"}

    def ready_says(reason):
        def check():
            conditions = cluster.get("qm", "fables").get("status", {}).get("conditions", ())
            return next(
                (c["message"] for c in conditions if (c["type"], c["reason"]) == ("Ready", reason)), None
            )

        return wait_for(reason, check, timeout=300, interval=1)

    install(simulateNPUs=False, image=offline, images=absent)
    with registry_for(cluster, tmp_path / "registry") as promoted:
        cluster.apply(promoted(compiled, resources={"requests": {"cpu": "100m", "memory": "256Mi"}}))
        assert "rngd.allowUnconfinedSeccomp=true" in ready_says("SeccompNotAllowed")
        assert cluster.items("deployments") == []

        install(simulateNPUs=False, image=offline, images=absent, rngd={"allowUnconfinedSeccomp": True})
        assert "pod-security.kubernetes.io/enforce=privileged" in ready_says("PodSecurityRefused")
    assert condition(cluster.get("qm", "fables"), "Stalled")

    level = "pod-security.kubernetes.io/enforce=privileged"
    cluster.kubectl("label", "--overwrite", "namespace", cluster.namespace, level)
    assert "localhost/absent:1" in ready_says("ImageUnavailable")
    (pod,) = cluster.items("pods", SERVERS)
    assert pod["spec"]["containers"][0]["command"] == ["furiosa-llm", "serve"]
    assert pod["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 0


def test_the_check_covers_both_npus_says_that_it_only_simulated_and_cleans_up(cluster, install):
    install()
    assert "no node advertises" in quantfleet(cluster, "check", expect=1)
    cluster.set_npus("node1", {RNGD_RESOURCE: 1})
    cluster.set_npus("node2", {WARBOY: 1})

    said = quantfleet(cluster, "check", "--minutes=25", expect=ONLY_SIMULATED, timeout=3000)

    print(said)
    assert "were called red, green, blue" in said
    assert "'The capital of France is' went on" in said
    assert f"Nodes: 1 with {WARBOY}=1" in said.partition("```text")[2]
    assert said.splitlines()[-1].startswith("SIMULATION ONLY")
    assert cluster.items("qm,jobs,deployments,services") == []

    said = quantfleet(cluster, "check", "--target=RNGD", "--model=pvc://models/absent", expect=1)
    assert "FAILED  Failed (SourceNotFound)" in said
    assert cluster.items("qm") == []
