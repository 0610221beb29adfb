"""The gate on sets of labels, and on a regression with several outputs."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

from tests.support.answers import classifier, from_logits, judged

pytestmark = pytest.mark.slow

TOPICS = classifier(*"abcd", multi_label=True, activation="Sigmoid")


def sets_of(marks):
    return [np.flatnonzero(row).tolist() for row in marks]


def test_micro_and_macro_f1_equal_scikit_learns():
    random = np.random.default_rng(0)
    truth = random.random((300, 4)) < [0.5, 0.2, 0.05, 0]
    logits = np.where(truth, 1, -1) + random.normal(size=truth.shape) - [0, 0, 0, 9]
    labels, metrics = sets_of(truth), TOPICS.metrics_for([])
    for average in ("micro", "macro"):
        metric = metrics[f"{average}F1"]
        expected = f1_score(truth, logits > 0, average=average, zero_division=np.nan)
        assert metric.score(metric.rows(from_logits(TOPICS, logits), labels)) == pytest.approx(100 * expected)


def test_a_rare_label_that_is_lost_fails_although_micro_f1_holds():
    truth = np.ones((1000, 4), bool)
    truth[20:, 3] = False
    before = np.where(truth, 4, -4)
    after = np.where([1, 1, 1, 0], before, -4)
    verdict, _ = judged(TOPICS, from_logits(TOPICS, before), from_logits(TOPICS, after), sets_of(truth))
    assert (verdict.metric, verdict.failed_checks) == ("microF1", ["parts"])
    assert 'the class "d" fell from 100.0 to 0.0 on 20 rows' in verdict.reason
    assert verdict.other_metrics["macroF1"].quantized == 75


def test_a_regression_is_scored_on_every_output_and_one_that_is_ruined_fails_any_limit():
    task = classifier(quantities=["joy", "fear", "size"])
    truth = np.random.default_rng(0).normal(size=(60, 3)) * [1, 1, 100]
    before = from_logits(task, truth)
    sound, _ = judged(task, before, from_logits(task, 1.01 * truth), truth)
    assert (sound.passed, sound.metric, sound.quantized) == (True, "spearman", pytest.approx(100))
    ruined, _ = judged(task, before, from_logits(task, truth * [1, 0, 1]), truth, maxDropPoints=50)
    assert (ruined.failed_checks, ruined.quantized) == (["parts"], pytest.approx(200 / 3))
