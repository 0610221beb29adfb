import pytest

from benchmarks.operator.kubelet import summary
from quantfleet_api.failures import Cause, Failure
from quantfleet_api.jobs import JobRequest, StageResult
from quantfleet_runtime.stages.pipeline import run_stage


@pytest.mark.parametrize("filler", ["a", "한", '"\x01'])
def test_a_long_cause_keeps_its_beginning_within_a_termination_message(filler):
    message = StageResult.of(
        Failure(Cause.INVALID_DATA, "train.csv: " + filler * 9000)
    ).as_termination_message()
    assert len(message.encode()) < 4096
    assert StageResult.model_validate_json(message).message.startswith("train.csv: " + filler * 100)


def test_a_request_of_an_unknown_format_is_refused(tmp_path):
    request = JobRequest(format_version=99, stage="prepare", spec={}, repository=str(tmp_path))
    result = run_stage(request)
    assert result.cause is Cause.UNKNOWN_FORMAT
    assert "99" in result.message


def test_long_advice_shares_a_termination_message_with_the_cause():
    long = summary(passed=False).model_copy(
        update={"advice": "Try " + "한" * 9000, "warnings": ["w" * 200] * 5}
    )
    result = StageResult(cause=Cause.GATE_FAILED, message="fell " * 2000, summary=long)
    assert len(result.as_termination_message().encode()) < 4096
    read = StageResult.model_validate_json(result.as_termination_message())
    assert read.summary.advice.startswith("Try " + "한" * 100)
    assert read.message.startswith("fell " * 50)


@pytest.mark.parametrize("stage", ["prepare", "calibrate", "quantize"])
def test_an_unknown_target_is_refused(stage, tmp_path):
    result = run_stage(JobRequest(stage=stage, spec={"target": "TPU"}, repository=str(tmp_path)))
    assert result.cause is Cause.INVALID_SPEC
    assert result.message.startswith("spec.target: ")
