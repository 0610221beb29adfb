"""Verdicts from answers that are written out, so every count is known."""

import math

import numpy as np
import pytest
from pydantic import ValidationError

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.gate.scoring import Scored
from quantfleet_runtime.gate.validity import require_sound_reference
from quantfleet_runtime.gate.verdict import judge
from quantfleet_runtime.tasks.base import Encoded
from tests.support.answers import classifier, judged, naming

TASK = classifier("no", "yes")


def scored(classes, task=TASK):
    return Scored(naming(task, classes))


def verdict(rows, lost, gained=0, labelled=True, wrong=0, **options):
    """The quantized model loses `lost` rows and gains `gained`; both miss `wrong` more."""
    labels = np.arange(rows) % 2
    before, after = labels.copy(), labels.copy()
    after[:lost] ^= 1
    before[lost : lost + gained + wrong] ^= 1
    after[lost + gained : lost + gained + wrong] ^= 1
    return judged(TASK, naming(TASK, before), naming(TASK, after), labels if labelled else (), **options)


def test_a_drop_of_exactly_the_limit_passes_and_one_more_row_fails():
    exact = [verdict(300, lost=3, wrong=wrong)[0] for wrong in range(40)]
    assert any(v.drop_points > 1 for v in exact), "no subtraction rounded up, so this shows nothing"
    assert all(v.passed for v in exact)
    failed, _ = verdict(300, lost=4)
    assert not failed.passed
    assert "98.67 against the float model's 100.00" in failed.reason


def test_without_labels_the_score_is_agreement():
    passed, _ = verdict(200, lost=5, gained=5, labelled=False)
    assert (passed.passed, passed.metric, passed.float_score) == (True, "agreement", 100)
    assert passed.quantized == pytest.approx(95)
    assert not verdict(200, lost=5, gained=6, labelled=False)[0].passed


def test_agreement_can_be_chosen_although_there_are_labels():
    assert verdict(200, lost=20, gained=20)[0].passed
    assert not verdict(200, lost=20, gained=20, metric="agreement")[0].passed


def test_a_minimum_agreement_set_alone_holds_for_labelled_rows_too():
    result, _ = verdict(200, lost=3, gained=3, minAgreementPercent=99)
    assert not result.passed
    assert "minAgreementPercent" in result.reason


def test_with_both_limits_the_one_that_fits_the_rows_applies_and_the_other_is_mentioned():
    both = {"minAgreementPercent": 99, "maxDropPoints": 1}
    labelled, warnings = verdict(200, lost=3, gained=3, **both)
    assert labelled.passed
    assert "below gate.minAgreementPercent" in warnings[-1]
    unlabelled, warnings = verdict(200, lost=3, gained=3, labelled=False, **both)
    assert not unlabelled.passed
    assert "maxDropPoints did not apply" in warnings[-1]


def test_a_sample_too_small_to_tell_is_a_warning_or_on_demand_a_failure():
    result, warnings = verdict(200, lost=0)
    assert (result.passed, result.conclusive) == (True, False)
    assert "200 rows are too few to tell" in warnings[0]
    assert not verdict(200, lost=0, requireConfidence=True)[0].passed
    assert verdict(200, lost=0, requireConfidence=True, confidencePercent=60)[0].passed
    result, warnings = verdict(2000, lost=4, gained=2, requireConfidence=True)
    assert (result.passed, result.conclusive, warnings) == (True, True, [])


def test_the_chosen_metric_decides_and_the_others_are_reported():
    assert verdict(400, lost=3)[0].passed
    result, _ = verdict(400, lost=3, metric="Matthews")
    assert (result.passed, result.metric) == (False, "matthews")
    assert result.other_metrics["accuracy"].quantized == pytest.approx(99.25)


def test_a_score_that_is_not_a_number_never_passes():
    task, gate = classifier(), Gate.model_validate({"maxDropPoints": 100, "metric": "pearson"})
    labels = [float(n) for n in range(20)]
    before, after = (
        Scored([task.decode(Encoded({}), {"y": np.array([v])}) for v in values])
        for values in (labels, [*labels[1:], math.nan])
    )
    criterion = check_gate(gate, task, labelled=True)
    broken = type(criterion.metric)(criterion.metric.rows, lambda rows: 100 + 0 * rows.sum(), None)
    result = judge(gate, type(criterion)("pearson", broken, 100), task, before, after, labels)
    assert not result.passed
    assert "NaN" in result.reason


@pytest.mark.parametrize(
    ("options", "labelled", "message"),
    [
        ({"metric": "bleu"}, True, 'no metric "bleu"; choose one of accuracy, .*agreement'),
        ({"metric": "f1"}, False, "f1 needs labels"),
        ({"maxDropPoints": 0.5}, False, "maxDropPoints .* no labels"),
        ({"maxDropPoints": 0.5, "metric": "agreement"}, True, "gate.metric is agreement"),
    ],
)
def test_a_setting_that_could_not_be_honoured_is_refused(options, labelled, message):
    with pytest.raises(Failure, match=message) as caught:
        check_gate(Gate.model_validate(options), TASK, labelled=labelled)
    assert caught.value.cause is Cause.INVALID_SPEC


def test_a_cap_below_the_minimum_is_refused():
    with pytest.raises(ValidationError, match="at least minSamples"):
        Gate.model_validate({"minSamples": 60, "maxSamples": 50})


def check_reference(predicted, labels, task=TASK):
    criterion = check_gate(Gate(), task, labelled=True)
    require_sound_reference(criterion, scored(predicted, task), list(map(int, labels)))


THREE = np.arange(300) % 3


@pytest.mark.parametrize(
    ("predicted", "labels", "names"),
    [
        (THREE % 2, 1 - THREE % 2, "ab"),
        (THREE, 2 - THREE, "abc"),
        (np.arange(300) % 2, np.random.default_rng(0).integers(2, size=300), "ab"),
        (np.zeros(300, int), np.arange(300) < 15, "ab"),
    ],
    ids=["swapped", "two of three swapped", "unrelated", "always the common class"],
)
def test_a_float_model_near_chance_means_that_the_labels_are_mapped_wrongly(predicted, labels, names):
    with pytest.raises(Failure, match=r"columns\.label") as caught:
        check_reference(predicted, labels, classifier(*names))
    assert caught.value.cause is Cause.LABELS_MISMATCHED


def test_a_model_that_finds_a_rare_class_is_not_taken_for_guessing():
    # 94% accurate, where always naming the common class gives 95%.
    rows = np.arange(1000)
    assert check_reference((rows < 110).astype(int), rows < 50) is None
