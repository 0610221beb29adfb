"""Exact tests of whether a fall is more than chance, and the correction for making many of them."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantfleet_runtime.tasks.base import Rows

LEVEL = 0.005
"""How often chance alone may fail a family of tests, such as all classes together."""

_ENOUGH_AS_BAD = 20
"""This many shuffles that fall as far settle the p-value well enough to stop (Besag and Clifford, 1991)."""


@dataclass(frozen=True)
class Evidence:
    p_value: float
    floor: float
    """The least p-value that these rows could have given."""


NONE = Evidence(1.0, 1.0)


def binomial_test(hits: int, trials: int, rate: float) -> Evidence:
    """Against the claim that each trial hits with a chance of at most `rate`."""
    if trials == 0 or rate >= 1:
        return NONE
    if hits <= 0 or rate <= 0:
        return Evidence(float(hits <= 0), rate**trials)
    log_terms = (
        math.lgamma(trials + 1)
        - math.lgamma(count + 1)
        - math.lgamma(trials - count + 1)
        + count * math.log(rate)
        + (trials - count) * math.log1p(-rate)
        for count in range(hits, trials + 1)
    )
    return Evidence(min(1.0, sum(map(math.exp, log_terms))), rate**trials)


def sign_test(lost: int, gained: int, margin: float = 0) -> Evidence:
    """McNemar's exact test: a harmless change breaks a row as readily as it mends one. It may break `margin`
    rows more."""
    return binomial_test(math.ceil(lost - margin / 2), lost + gained, 0.5)


def permutation_test(
    before: Rows, after: Rows, score: Callable[[Rows], float], most: int, margin: float
) -> Evidence:
    """The sign test for any score: how often it falls as far when each row's two answers swap at random.

    `most` bounds the shuffles, and so how small the p-value can get. `margin` is the fall that is allowed."""
    differ = (before != after).reshape(len(before), -1).any(axis=1)
    fall, random = score(before) - score(after) - margin, np.random.default_rng(0)
    shuffles = as_bad = 0
    while shuffles < most and as_bad < _ENOUGH_AS_BAD:
        swapped = (random.random(len(before)) < 0.5).reshape(-1, *[1] * (before.ndim - 1))
        shuffled = score(np.where(swapped, after, before)) - score(np.where(swapped, before, after))
        shuffles, as_bad = shuffles + 1, as_bad + (not shuffled < fall - 1e-9)
    return Evidence((as_bad + 1) / (shuffles + 1), 0.5 ** int(differ.sum()))


def corrected(level: float, family: Sequence[Evidence]) -> float:
    """The p-value that proves one test of a family.

    This is Bonferroni's correction in Tarone's (1990) form: a test with too few rows ever to succeed cannot
    raise a false alarm either, so a thousand tiny classes do not weaken the test of a larger one.
    """
    floors = sorted(evidence.floor for evidence in family)
    count = 1
    while bisect_right(floors, level / count) > count:
        count += 1
    return level / count
