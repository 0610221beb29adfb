import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from quantfleet_api.resource import QuantizedModel
from quantfleet_operator.plan.conditions import Standing, stalled, with_verdict
from tests.support.programs import program

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples/gitops"
SCRIPT = (EXAMPLES / "argocd/health.lua").read_text()


def kustomize(folder):
    built = subprocess.run([program("kustomize"), "build", folder], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return {document["kind"]: document for document in yaml.safe_load_all(built.stdout)}


def test_each_environment_of_the_application_set_builds_a_valid_model_and_only_staging_calibrates():
    spec = yaml.safe_load((EXAMPLES / "argocd/applicationset.yaml").read_text())["spec"]
    (choice,) = spec["generators"][0]["clusters"]["selector"]["matchExpressions"]
    calibrates = {}
    for environment in choice["values"]:
        text = json.dumps(spec["template"]["spec"]).replace("{{.metadata.labels.environment}}", environment)
        application = json.loads(text)
        model = QuantizedModel.model_validate(
            kustomize(ROOT / application["source"]["path"])["QuantizedModel"]
        )
        assert model.metadata.namespace == application["destination"]["namespace"]
        calibrates[environment] = model.spec.calibration is not None
    assert calibrates == {"staging": True, "production": False}


def test_the_component_adds_the_health_script_to_argo_cd(tmp_path):
    shutil.copytree(EXAMPLES / "argocd", tmp_path / "quantfleet")
    (tmp_path / "cm.yaml").write_text("{apiVersion: v1, kind: ConfigMap, metadata: {name: argocd-cm}}")
    (tmp_path / "kustomization.yaml").write_text("{resources: [cm.yaml], components: [quantfleet]}")
    built = kustomize(tmp_path)
    assert built["ConfigMap"]["metadata"]["name"] == "argocd-cm"
    assert built["ConfigMap"]["data"] == {
        "resource.customizations.health.quantfleet.dev_QuantizedModel": SCRIPT
    }
    assert "ApplicationSet" in built


def health(resource):
    """In Lua 5.1 and without the string library, as Argo CD runs it."""
    lua = LuaRuntime()
    lua.execute("getmetatable('').__index = nil; string = nil")
    lua.globals().obj = lua.table_from(resource, recursive=True)
    return dict(lua.execute(SCRIPT))


@pytest.mark.parametrize(
    ("verdict", "suspend", "expected"),
    [
        (Standing("Reconciling", "Calibrating", "Calibrating", "why"), False, "Progressing"),
        (Standing("Reconciling", "RollingOut", "NoEligibleNode", "why"), False, "Progressing"),
        (Standing("Ready", "Ready", "Serving", "why"), False, "Healthy"),
        (Standing("Reconciling", "AwaitingApproval", "AwaitingApproval", "why"), False, "Suspended"),
        (stalled("GateFailed", "why"), False, "Degraded"),
        (stalled("SelfCheckFailed", "why"), True, "Degraded"),
        (Standing("Ready", "Suspended", "Suspended", "why"), True, "Suspended"),
        (Standing(None, "Suspended", "Suspended", "why"), True, "Suspended"),
    ],
)
def test_argo_cd_reads_the_status_that_the_operator_writes(verdict, suspend, expected):
    resource = {"metadata": {"generation": 2}, "spec": {"suspend": suspend}, "status": {}}
    resource["status"] = with_verdict({"readyReplicas": 1}, verdict, resource, now=0)
    assert health(resource)["status"] == expected
    assert "why" in health(resource)["message"]
    resource["metadata"]["generation"] = 3
    assert health(resource)["status"] == "Progressing"


@pytest.mark.parametrize("status", [{}, {"status": {"observedGeneration": -1}}])
def test_a_resource_that_the_operator_has_not_seen_is_progressing(status):
    assert health({"metadata": {"generation": 1}, "spec": {}, **status})["status"] == "Progressing"
