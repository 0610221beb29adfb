"""Each value of a column in gate.slices is judged by itself."""

import numpy as np
import pytest

from tests.support.answers import classifier, from_logits, judged, naming

pytestmark = pytest.mark.slow

TASK = classifier("no", "yes")
ROWS = 3000


def languages(small):
    return [{"language": "ko" if row < small else "en", "year": str(row % 3)} for row in range(ROWS)]


def verdict_with(lost, small=60, labelled=True, **options):
    truth = np.arange(ROWS) % 2
    after = truth ^ (np.arange(ROWS) < lost)
    labels = truth if labelled else ()
    return judged(TASK, naming(TASK, truth), naming(TASK, after), labels, languages(small), **options)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_slice_that_fell_fails_although_the_whole_holds(labelled):
    verdict, _ = verdict_with(24, labelled=labelled)
    assert verdict.failed_checks == ["parts"]
    assert 'the slice "language=ko" fell from 100.0 to 60.0 on 60 rows' in verdict.reason
    assert {s.name: s.samples for s in verdict.slices if s.result == "failed"} == {"language=ko": 60}
    assert len(verdict.slices) == 5
    assert verdict_with(24, labelled=labelled, maxClassDropPoints=40)[0].passed


@pytest.mark.parametrize("labelled", [True, False])
def test_a_few_unlucky_rows_do_not_fail_a_small_slice(labelled):
    assert verdict_with(2, small=20, labelled=labelled)[0].passed


def test_a_large_slice_just_over_the_overall_limit_fails_only_a_limit_of_its_own():
    assert verdict_with(12, small=1000)[0].passed
    assert not verdict_with(12, small=1000, maxClassDropPoints=1)[0].passed


def test_a_slice_too_small_to_judge_is_named():
    verdict, warnings = verdict_with(3, small=3)
    assert verdict.passed
    assert 'gate.slices: too few rows to judge "language=ko"' in warnings


@pytest.mark.parametrize(("labelled", "metric"), [(True, "spearman"), (False, "agreement")])
def test_slices_of_a_regression_are_judged_too(labelled, metric):
    task, random = classifier(), np.random.default_rng(0)
    truth = random.uniform(1, 5, (ROWS, 1))
    before = truth + random.normal(0, 0.2, truth.shape)
    sound = before + random.normal(0, 0.02, truth.shape)
    ruined = np.vstack([random.uniform(2, 4, (25, 1)), sound[25:]])
    labels = truth[:, 0] if labelled else ()
    good, bad = (
        judged(task, from_logits(task, before), from_logits(task, after), labels, languages(25))[0]
        for after in (sound, ruined)
    )
    assert (good.passed, bad.failed_checks) == (True, ["parts"])
    assert f'the {metric} of the slice "language=ko"' in bad.reason
