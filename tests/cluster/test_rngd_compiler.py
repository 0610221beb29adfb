"""Furiosa's compiler in the rngd image, under the restrictions of a Job."""

import json

import pytest

from hack import images
from hack.host import wait_for
from tests.support.llm_configs import QWEN3

pytestmark = [pytest.mark.rngd, pytest.mark.timeout(3600)]

TINY = {
    **QWEN3,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
}
SCRIPT = """
import json, os, sys
from pathlib import Path
from quantfleet_api.failures import Failure
from quantfleet_api.spec.rngd import Rngd
from quantfleet_runtime.core.progress import show_progress
from quantfleet_runtime.store.cache import StoreCache
from quantfleet_runtime.store import open_store
from quantfleet_runtime.targets.rngd.bundle import take_bundle
from quantfleet_runtime.targets.rngd.kernels import compile_kernels
from quantfleet_runtime.targets.rngd.preflight import Plan, preflight

show_progress()
config, tmp = json.loads(sys.argv[1]), Path("/tmp")
options = Rngd.model_validate({"allowNearestEntry": True, "optimizationLevel": "O0", "maxModelLength": 1024})
plan = preflight(config, options, False, tmp)

# One kernel of each kind. Even the fewest that could serve take several times as long.
usual = Plan.build_options
fewer = ["--tokenwise-buckets=1", "--attention-buckets=(1,1024,1)", "--skip-bucket-validation"]
Plan.build_options = lambda self: usual(self) + fewer
compile_kernels(plan, StoreCache(open_store("/tmp/store")), tmp, tmp / "kernels.fxb")

def offer(**changes):
    other = plan.model_copy(update={"config": plan.config | changes})
    try:
        take_bundle(tmp / "kernels.fxb", other, tmp, tmp / "taken.fxb")
    except Failure as failure:
        return failure.message
    return "taken"

offers = [offer(eos_token_id=5, pad_token_id=6), offer(vocab_size=1026)]
print(json.dumps({"user": os.getuid(), "offers": offers}))
"""


def test_the_image_compiles_a_bundle_that_a_fine_tune_can_name(cluster):
    image = images.build_rngd_with_tools()
    cluster.instance.load_images(images.LAYOUT, [image])
    container = {
        "name": "compile",
        "image": image,
        "imagePullPolicy": "Never",
        "command": ["python", "-c", SCRIPT, json.dumps(TINY)],
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    spec = {"restartPolicy": "Never", "containers": [container], "volumes": [{"name": "tmp", "emptyDir": {}}]}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "compile"}, "spec": spec})

    def phase():
        return cluster.get("pod", "compile")["status"]["phase"]

    wait_for("the compilation", lambda: phase() in ("Succeeded", "Failed"), timeout=3000, interval=5)
    log = cluster.kubectl("logs", "compile")
    assert phase() == "Succeeded", log
    assert "4 succeeded, 0 failed" in log
    result = json.loads(log.splitlines()[-1])
    assert result["user"] == 65532
    assert result["offers"][0] == "taken"
    assert "its vocab_size is 1024, and the model's is 1026" in result["offers"][1]
