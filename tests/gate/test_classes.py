"""A class that quantization ruins fails the gate, and one that chance has moved does not."""

import math

import numpy as np
import pytest

from benchmarks import gate as simulation
from quantfleet_runtime.gate.significance import Evidence, binomial_test, corrected, sign_test
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.base import Answer
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tasks.token_classification import Tagging
from tests.support.answers import classifier, from_logits, judged, naming

pytestmark = pytest.mark.slow

SCREEN = classifier("healthy", "ill", "unseen")


def screening(*groups, labelled=True, **options):
    """Each group is a count of rows, their class, the float model's answer and the quantized model's."""
    truth, before, after = np.repeat([g[1:] for g in groups], [g[0] for g in groups], axis=0).T
    return judged(SCREEN, naming(SCREEN, before), naming(SCREEN, after), truth if labelled else (), **options)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_lost_class_fails_although_the_false_alarms_that_it_spares_keep_the_accuracy(labelled):
    verdict, _ = screening((2940, 0, 0, 0), (25, 0, 1, 0), (27, 1, 1, 0), (8, 1, 0, 0), labelled=labelled)
    assert verdict.drop_points < verdict.max_drop_points
    assert (verdict.passed, verdict.failed_checks) == (False, ["parts"])
    assert 'recall of the class "ill" fell from' in verdict.reason
    ill = verdict.classes[1]
    assert (ill.result, ill.samples, ill.quantized) == ("failed", 35 if labelled else 52, 0)
    assert ill.f1.float_score == pytest.approx(200 * 27 / 87 if labelled else 100)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_class_that_drowns_in_false_alarms_fails(labelled):
    verdict, _ = screening((4950, 0, 0, 0), (40, 0, 0, 1), (10, 1, 1, 1), labelled=labelled)
    assert not verdict.passed
    assert 'precision of the class "ill" fell from 100.0 to 20.0' in verdict.reason


@pytest.mark.parametrize("labelled", [True, False])
def test_a_lesser_fall_warns_until_a_limit_is_set(labelled):
    rows = (2940, 0, 0, 0), (42, 1, 1, 1), (18, 1, 1, 0)
    verdict, warnings = screening(*rows, labelled=labelled)
    assert (verdict.passed, verdict.classes[1].result) == (True, "fell")
    assert '"ill" fell from 100.0 to 70.0' in warnings[0]
    verdict, _ = screening(*rows, labelled=labelled, maxClassDropPoints=10)
    assert not verdict.passed
    assert "gate.maxClassDropPoints allows 10" in verdict.reason
    assert screening(*rows, labelled=labelled, maxClassDropPoints=30)[0].passed


def test_a_limit_of_100_excuses_a_lost_class():
    assert screening((2980, 0, 0, 0), (20, 1, 1, 0), maxClassDropPoints=100)[0].passed


@pytest.mark.parametrize("rows", [2, 4, 6])
def test_a_class_lost_on_too_few_rows_to_be_sure_is_a_warning(rows):
    verdict, warnings = screening((3000, 0, 0, 0), (rows, 1, 1, 0), (50, 2, 2, 2))
    assert (verdict.passed, verdict.conclusive) == (True, False)
    assert "too few to rule out chance" in warnings[0]


def test_a_gate_with_no_row_of_a_class_says_so_and_is_not_conclusive():
    verdict, warnings = screening((2000, 0, 0, 0), (2000, 1, 1, 1))
    assert (verdict.passed, verdict.conclusive, verdict.classes[2].result) == (True, False, "untested")
    assert len(warnings) == 1
    assert warnings[0].startswith("the gate has no row of 1 of the 3 classes")
    assert warnings[0].endswith('"unseen"')
    assert screening((2000, 0, 0, 0), (2000, 1, 1, 1), (1, 2, 2, 2))[0].conclusive


def test_a_lost_type_of_entity_fails():
    tags = ["O", "B-PER", "I-PER", "B-DRUG", "I-DRUG"]
    task = create_task(TaskSettings(task="TokenClassification", labels=tags), None)
    truth = [["B-PER", "I-PER", "O"]] * 1985 + [["B-DRUG", "I-DRUG", "O"]] * 15

    def tagged(rows):
        return [Answer({}, Tagging(row, np.eye(5)[[tags.index(tag) for tag in row]])) for row in rows]

    verdict, _ = judged(task, tagged(truth), tagged(truth[:1985] + [["O"] * 3] * 15), truth)
    assert verdict.failed_checks == ["parts"]
    assert [(part.name, part.result) for part in verdict.classes] == [("DRUG", "failed"), ("PER", "held")]


def tagging(changed, rows=400, **options):
    """The best label is always right. On `changed` rows, a second one no longer applies."""
    task = classifier("news", "sport", "local", multi_label=True, activation="Sigmoid")
    before = np.array([[4, -4, 1], [-4, 4, 1]] * (rows // 2))
    after = before.copy()
    after[:changed, 2] = -1
    return judged(task, from_logits(task, before), from_logits(task, after), np.arange(rows) % 2, **options)


def test_a_multi_label_model_is_judged_on_all_its_labels():
    verdict, _ = tagging(76)
    assert (verdict.quantized, verdict.agreement, verdict.failed_checks) == (100, 81, ["agreement"])
    assert not tagging(76, maxDropPoints=1)[0].passed
    assert tagging(76, minAgreementPercent=80)[0].passed


def test_a_label_that_no_longer_applies_is_lost_although_it_stays_the_best():
    task = classifier("news", "local", multi_label=True, activation="Sigmoid")
    before, after = ([[4, -4]] * 970 + [[-6, logit]] * 30 for logit in (3, -3))
    assert 'class "local"' in judged(task, from_logits(task, before), from_logits(task, after))[0].reason


def test_labels_that_change_about_as_often_as_allowed_only_warn_unless_the_limit_is_set():
    verdict, warnings = tagging(24)
    assert verdict.passed
    assert "the set of labels changed on 6.0% of the rows" in warnings[-1]
    assert not tagging(24, minAgreementPercent=95)[0].passed


def test_the_minimum_score_holds_whatever_the_float_model_scores():
    rows = (690, 0, 0, 0), (310, 1, 0, 0)
    assert screening(*rows, minScore=69)[0].passed
    verdict, _ = screening(*rows, minScore=69.1)
    assert verdict.failed_checks == ["minScore"]
    assert "accuracy is 69.00" in verdict.reason


def test_the_tests_are_exact():
    assert sign_test(9, 1) == Evidence(pytest.approx(11 / 1024), 1 / 1024)
    tail = sum(math.comb(40, k) * 0.1**k * 0.9 ** (40 - k) for k in range(9, 41))
    assert binomial_test(9, 40, 0.1).p_value == pytest.approx(tail)


def test_only_tests_that_could_succeed_count_towards_the_correction():
    assert corrected(0.01, [sign_test(1, 0)] * 1000 + [sign_test(20, 0)]) == 0.01
    assert corrected(0.01, [sign_test(10, 10)] * 50) == 0.01 / 50


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("scenario", [simulation.Scenario(1000, 400), simulation.Scenario(50, 1000, True)])
def test_a_sound_model_fails_at_most_one_build_in_100_and_a_lost_class_passes_as_rarely(scenario, labelled):
    assert simulation.failures(scenario, 100, labelled=labelled, lose_a_class=False) <= 1
    assert simulation.failures(scenario, 100, labelled=labelled, lose_a_class=True) >= 99
