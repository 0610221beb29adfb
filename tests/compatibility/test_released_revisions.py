"""With its images pinned, an upgrade rolls nothing. The names are those that the first release gave."""

import json

import pytest

from quantfleet_api.jobs import ArtifactSummary, GateFigures, LanguageModel
from quantfleet_operator.plan.rollouts.contract import GatedArtifact
from quantfleet_operator.plan.rollouts.revisions import _revision
from quantfleet_operator.settings import Images, Settings
from tests.operator.serving.parts import parse_model


@pytest.mark.parametrize(
    ("target", "device", "elements", "name"),
    [
        ("CPU", None, None, "9bd9d43fa0"),
        ("Warboy", "furiosa.ai/warboy", 1, "ca4a51c528"),
        ("Warboy", "furiosa.ai/warboy", 2, "ca4a51c528"),
        ("Warboy", "beta.furiosa.ai/npu", 2, "814f396de4"),
        ("RNGD", "furiosa.ai/rngd", None, "99ef139536"),
        ("RNGD", "beta.furiosa.ai/npu", None, "86bca9cbc1"),
    ],
)
def test_a_revision_keeps_its_name(target, device, elements, name):
    spec = {"target": target, "artifact": {"uri": f"r/m@sha256:{'0' * 64}"}}
    model = parse_model(json.dumps({"metadata": {"name": "m", "namespace": "n", "uid": "u"}, "spec": spec}))
    facts = LanguageModel(devices=1, tensor_parallel_size=8, max_model_length=4096)
    summary = ArtifactSummary(
        task="ImageClassification",
        recipe="static",
        gate=GateFigures(
            passed=True, metric="top1", float_score=90, quantized=90, samples=500, scored_on="Simulation"
        ),
        processing_elements=elements,
        language_model=facts if target == "RNGD" else None,
    )
    settings = Settings(images=Images(build="b", serve="s", warboy="w", rngd="r"), store_url="http://s:5")
    assert _revision(model, GatedArtifact("sha256:a", summary), settings, device).name == name
