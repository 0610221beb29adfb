from itertools import product
from math import comb

import numpy as np
import pytest

from quantfleet_runtime.gate.interval import paired_interval


def percent(rows):
    return 100 * rows.mean()


def counted(rows, lost, gained):
    before, after = np.ones(rows), np.ones(rows)
    after[:lost], before[lost : lost + gained] = 0, 0
    return paired_interval(before, after, percent, 95)


def test_with_no_gains_the_upper_limit_is_wilsons_and_the_lower_allows_for_unseen_gains():
    interval = counted(100, lost=10, gained=0)  # Wilson's corrected interval is 5.16 to 18.04.
    assert interval.high == pytest.approx(18.04, abs=0.01)
    assert 4.5 < interval.low <= 5.16


def test_equal_answers_on_few_rows_still_leave_room_for_a_drop():
    assert counted(200, 0, 0).high == pytest.approx(2.35, abs=0.01)
    partial = np.full(200, 0.5)
    assert paired_interval(partial, partial, percent, 95).high == pytest.approx(2.35, abs=0.01)


@pytest.mark.parametrize(("lost", "gained"), [(0.01, 0), (0.02, 0.01), (0.1, 0.05)])
def test_the_interval_holds_the_true_drop_as_often_as_it_claims(lost, gained):
    coverage = 0
    for a, b in product(range(70), range(45)):
        chance = comb(300, a) * comb(300 - a, b) * lost**a * gained**b * (1 - lost - gained) ** (300 - a - b)
        if chance > 1e-7:
            interval = counted(300, a, b)
            coverage += chance * (interval.low <= 100 * (lost - gained) <= interval.high)
    assert 0.95 <= coverage <= 0.995


def test_pairing_cancels_what_both_models_share():
    random = np.random.default_rng(0)
    before = random.uniform(0.2, 0.9, 400)
    change = random.normal(0.01, 0.02, 400)
    interval = paired_interval(before, before - change, percent, 95)
    margin = 1.96 * change.std() / 20
    assert interval.method == "paired bootstrap"
    assert [interval.low, interval.high] == pytest.approx(
        100 * (change.mean() + np.array([-margin, margin])), abs=0.02
    )
