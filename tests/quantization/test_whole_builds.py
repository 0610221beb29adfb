"""Tasks whose answers grow with their input, through every stage and the self-check that a pod runs."""

import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.stages.quantize import quantize
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.tasks import load_task, self_check
from tests.models.test_pytorch_models import TEXTS, one_layer, saved, write_lines
from tests.support.preparing import run_prepare
from tests.support.small_builds import context

pytestmark = pytest.mark.slow

ROWS = {
    "BertForTokenClassification": lambda text: {"tokens": text.split()},
    "BertForQuestionAnswering": lambda text: {"question": "it was", "context": text},
}


@pytest.mark.parametrize("architecture", ROWS)
def test_rows_of_differing_lengths_give_an_artifact_that_checks_itself(tmp_path, architecture):
    saved(tmp_path / "model", architecture, one_layer(["O", "B-PER"]))
    data = write_lines(tmp_path / "rows.jsonl", map(ROWS[architecture], TEXTS))
    prepared, artifact = run_prepare(tmp_path, tmp_path / "model", data), tmp_path / "artifact"
    build = context(
        tmp_path / "scratch",
        quantization={"approach": "Dynamic", "searchSeconds": 0},
        gate={"minSamples": 8, "minAgreementPercent": 70.0},
        report={"batchSizes": [1]},
    )
    load_target("CPU").calibrate(build, prepared, tmp_path / "calibrated")

    info = quantize(build, prepared, tmp_path / "calibrated", artifact)

    assert info.summary.gate.passed
    task, engine = (
        load_task(artifact / TASK_FOLDER),
        OnnxEngine(artifact / MODEL, info.execution.session_config),
    )
    self_check.verify(artifact, task, engine.run, 1e-3)
    with pytest.raises(Failure) as refused:
        self_check.verify(artifact, task, lambda row: {n: -t for n, t in engine.run(row).items()}, 0.1)
    assert refused.value.cause is Cause.SELF_CHECK_FAILED
