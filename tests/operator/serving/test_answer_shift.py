"""A canary's answers against the old revision's: what is caught, and that chance is not."""

import numpy as np
import pytest

from quantfleet_api.spec.serving import Analysis
from quantfleet_operator.plan.rollouts.analysis import baseline, cautions, judge, parse
from quantfleet_operator.plan.rollouts.answer_shift import measure
from tests.operator.serving.world import serving

LIMIT = Analysis.model_validate({"maxAnswerShiftPoints": 10})


def counts(live, gate=()):
    lines = [f'quantfleet_requests_total{{outcome="success"}} {sum(live)}']
    for metric, values in (("observed_total", live), ("expected_rows", gate)):
        lines += [f'quantfleet_{metric}{{bin="c{i}",signal="class"}} {n}' for i, n in enumerate(values)]
        lines.append(f'quantfleet_{metric}{{bin="c0",signal="confidence"}} 99999')
    return parse("\n".join(lines))


def outcome(new, old, policy=LIMIT):
    verdict = judge(new, old, policy)
    return verdict[0] if verdict else next((n.reason for n in cautions("r2", new, old, policy)), None)


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        (counts([300, 0], [50, 50]), counts([150, 150], [50, 50]), "AnswersShifted"),
        (counts([300, 0], [50, 50]), counts([150, 150]), "AnswersShifted"),
        (counts([300, 0], [95, 5]), counts([150, 150], [50, 50]), None),
        (counts([300, 0], [50, 50]), counts([300, 0], [50, 50]), None),
        (counts([12, 0], [50, 50]), counts([5000, 5000], [50, 50]), None),
        (counts([5800, 4200], [50, 50]), counts([5000, 5000], [50, 50]), "AnswersDiffer"),
        (counts([300, 0]), {"success": 300}, "AnswersNotCompared"),
    ],
    ids=[
        "one class",
        "an old artifact with no distribution",
        "the gate saw it",
        "the traffic is of one class",
        "few requests",
        "within the limit",
        "an old server",
    ],
)
def test_the_verdict(new, old, expected):
    assert outcome(new, old) == expected


def test_without_a_limit_a_shift_is_a_warning_and_an_old_server_is_none():
    assert outcome(counts([300, 0]), counts([150, 150]), Analysis()) == "AnswersDiffer"
    assert outcome(counts([300, 0]), {"success": 300}, Analysis()) is None


def test_the_old_revisions_answers_count_from_the_rollouts_start_and_its_gate_counts_whole():
    marks, now = {"p": counts([9000, 0], [95, 5])}, {"p": counts([9150, 150], [95, 5])}
    old = baseline(now, marks, LIMIT)
    assert outcome(counts([300, 0], [95, 5]), old) == "AnswersShifted"
    assert outcome(counts([300, 0], [50, 50]), old) is None


def test_a_page_with_endless_classes_counts_as_unread():
    assert counts([1] * 1000) is None


def looks(chance, new, old, per_look, times):
    """What an operator finds at each look, as answers drawn from `new` and from `old` add up."""
    sides = [
        chance.multinomial(n, p, times).cumsum(0).tolist() for n, p in zip(per_look, (new, old), strict=True)
    ]
    for tallies in zip(*sides, strict=True):
        yield measure(*({str(i): n for i, n in enumerate(tally)} for tally in tallies), {}, {})


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize("per_look", [(1, 1), (1, 50), (50, 50)])
def test_chance_never_parts_two_equal_revisions_even_at_a_limit_of_zero(classes, per_look):
    chance, even = np.random.default_rng(0), np.full(classes, 1 / classes)
    rollouts = [list(looks(chance, even, even, per_look, 20)) for _ in range(4000 // (classes + 10))]
    assert max(shift.live for shifts in rollouts for shift in shifts) > 20, "the plain distance would have"
    assert not any(shift.unexplained > 0 for shifts in rollouts for shift in shifts)


@pytest.mark.parametrize(("classes", "answers"), [(2, 200), (10, 50), (100, 50)])
def test_a_collapse_to_one_class_is_caught_soon(classes, answers):
    chance, even, one = np.random.default_rng(0), np.full(classes, 1 / classes), np.eye(classes)[0]
    shifts = [next(looks(chance, one, even, (answers, answers), 1)) for _ in range(100)]
    assert all(shift.unexplained > 10 for shift in shifts)


@pytest.mark.parametrize(
    ("analysis", "ends_with"), [({"maxAnswerShiftPoints": 20}, "good-1"), ({}, "biased-2")]
)
def test_a_rollout_stops_for_a_biased_revision_only_with_a_limit(analysis, ends_with):
    world = serving(nodes=6, rollout={"analysis": analysis})
    world.deliver("biased-2").settle()
    assert world.ready() == {ends_with: 4}
    if analysis:
        assert (world.plan.reason, '"a" is 100% of' in world.plan.message) == ("AnswersShifted", True)
    else:
        assert "AnswersDiffer" in [notice.reason for notice in world.notices if notice.warning]
