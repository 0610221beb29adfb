import random

import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from quantfleet_api.server import ABANDONED_METRIC, DURATION_METRIC, REQUESTS_METRIC
from quantfleet_api.spec.serving import Analysis
from quantfleet_operator.plan.rollouts.analysis import baseline, cautions, judge, parse


def counts(seconds=(), left=(), **outcomes):
    registry = CollectorRegistry()
    requests = Counter(REQUESTS_METRIC, "", ["model", "outcome"], registry=registry)
    duration = Histogram(DURATION_METRIC, "", registry=registry)
    for outcome, count in {"success": len(seconds), "abandoned": len(left), **outcomes}.items():
        requests.labels("m", outcome).inc(count)
    for value in seconds:
        duration.observe(value)
    waits = Histogram(ABANDONED_METRIC, "", registry=registry)
    for value in left:
        waits.observe(value)
    return parse(generate_latest(registry).decode())


def reason(new, old, **policy):
    return (judge(new, old, Analysis.model_validate(policy)) or [None])[0]


@pytest.mark.parametrize(
    ("new", "old", "worse"),
    [
        ({"error": 10}, {"success": 1000}, True),
        ({"error": 10}, {"success": 1}, True),
        ({"error": 10}, {}, True),
        ({"error": 9}, {"success": 1000}, False),
        ({"success": 19, "error": 1}, {"success": 1000}, False),
        ({"success": 950, "rejected": 50}, {"success": 1000}, True),
        ({"success": 99_500, "error": 500}, {"success": 100_000}, False),
        ({"success": 700, "error": 300}, {"success": 2100, "error": 900}, False),
        ({"success": 900, "invalid": 100}, {"success": 1000}, False),
        ({"invalid": 30}, {"success": 1000}, True),
    ],
)
def test_errors_condemn_a_revision_only_beyond_the_old_rate_and_chance(new, old, worse):
    assert reason(counts(**new), counts(**old)) == ("ErrorRateIncreased" if worse else None)


@pytest.mark.parametrize(
    ("new", "old", "worse"),
    [
        ([0.2] * 50, [0.02] * 50, True),
        ([0.02] * 300 + [2] * 100, [0.02] * 50, True),
        ([0.02] * 95 + [2] * 5, [0.02] * 50, False),
        ([0.026] * 50, [0.024] * 50, False),
        ([0.009] * 50, [0.001] * 50, False),
        ([2] * 50, [0.02] * 5, False),
        ([50] * 50, [20] * 50, False),
    ],
)
def test_latency_condemns_a_revision_only_when_it_is_clearly_slower(new, old, worse):
    assert reason(counts(new), counts(old)) == ("LatencyIncreased" if worse else None)


def test_the_thresholds_are_the_users():
    assert not reason(counts(error=50), counts(success=50), maxErrorIncreasePoints=100)
    assert not reason(counts(invalid=50), counts(success=50), maxInvalidIncreasePoints=100)
    assert not reason(counts([0.2] * 50), counts([0.02] * 50), maxLatencyRatio=20)
    assert reason(counts(error=3), counts(success=50), minRequests=3)


def test_an_equal_revision_is_hardly_ever_condemned_however_often_it_is_looked_at():
    chance, condemned = random.Random(0), 0
    for _ in range(300):
        new, old = {"success": 0, "error": 0}, {"success": 0, "error": 0}
        verdicts = []
        for _ in range(30):
            for side in (new, old) * 10:
                side["error" if chance.random() < 0.1 else "success"] += 1
            verdicts.append(judge(new, old, Analysis()))
        condemned += any(verdicts)
    assert condemned <= 3


def test_the_old_revision_is_measured_during_the_rollout_if_it_has_had_requests():
    marks = {"pod": {"success": 9000, "error": 0}}
    assert baseline({"pod": {"success": 9010, "error": 90}}, marks, Analysis()) == {
        "success": 10,
        "error": 90,
    }
    assert baseline({"pod": {"success": 20, "error": 0}}, marks, Analysis())["success"] == 20
    assert baseline({"pod": {"success": 9001, "error": 0}}, marks, Analysis())["success"] == 9001
    assert baseline({}, marks, Analysis())["success"] == 9000


@pytest.mark.parametrize(
    "page",
    ["", "<html>", f"{REQUESTS_METRIC} 1", f"{REQUESTS_METRIC}{{", f'{REQUESTS_METRIC}{{outcome="a"}} NaN'],
)
def test_a_page_that_makes_no_sense_counts_as_unread(page):
    assert parse(page) is None


def test_callers_without_a_token_are_no_fault_of_the_revision_but_are_pointed_out():
    new, old = counts([0.02] * 20, unauthenticated=500), counts([0.02] * 500)
    assert reason(new, old) is None
    (notice,) = cautions("r2", new, old, Analysis())
    assert (notice.reason, "500 of its 520" in notice.message) == ("CallersUnauthenticated", True)
    assert cautions("r2", new, new, Analysis()) == []
    assert reason(counts(error=20, unauthenticated=5000), old), "nor do they hide its failures"


@pytest.mark.parametrize(
    ("new", "old", "worse"),
    [
        ({"seconds": [0.2] * 20, "left": [0.001] * 200}, {"seconds": [0.2] * 200}, False),
        ({"seconds": [0.2] * 20, "left": [0.19] * 200}, {"seconds": [0.2] * 200}, False),
        ({"left": [2] * 20}, {"seconds": [0.2] * 200}, True),
        ({"seconds": [0.2] * 50, "left": [2] * 50}, {"seconds": [0.2] * 200, "left": [2] * 200}, False),
        ({"left": [2] * 20}, {}, False),
    ],
    ids=["a deadline that no revision meets", "a tight one", "a hang", "the old one hangs too", "no measure"],
)
def test_a_caller_that_gives_up_counts_only_if_the_old_revision_would_have_answered(new, old, worse):
    assert reason(counts(**new), counts(**old)) == ("ErrorRateIncreased" if worse else None)


@pytest.mark.parametrize("deadline", [0.12, 0.3, 0.45, 0.99, 3])
def test_a_hang_is_caught_however_close_the_callers_deadline_is_to_the_slowest_answers(deadline):
    old = counts([0.02] * 970 + [0.95 * deadline] * 25, left=[deadline] * 5)
    assert reason(counts(left=[deadline] * 20), old) == "ErrorRateIncreased"
    assert reason(counts(left=[deadline] * 20 + [0.001] * 500), old), "nor do impatient callers hide it"


@pytest.mark.parametrize("deadline", [0.012, 0.03, 0.06, 0.2])
@pytest.mark.parametrize("impatient", [(1, 1), (0.3, 0.3), (1, 0)], ids=["all", "some", "only the canary's"])
def test_no_deadline_condemns_an_equal_revision(deadline, impatient):
    chance = random.Random(0)

    def traffic(share):
        seconds, left = [], []
        for _ in range(1000):
            takes = 0.03 * chance.lognormvariate(0, 1)
            if takes > deadline and chance.random() < share:
                left.append(deadline)
            else:
                seconds.append(takes)
        return counts(seconds, left)

    assert reason(*map(traffic, impatient)) is None


def test_nor_does_an_old_server_that_counts_callers_who_left_as_invalid():
    old = {key: n for key, n in counts([0.02] * 900, invalid=100).items() if not key.startswith("left")}
    assert reason(counts([0.02] * 900, left=[0.06] * 100), old) is None
    assert reason(counts(left=[0.06] * 100), old) == "ErrorRateIncreased"
