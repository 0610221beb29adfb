"""Compares a new revision's requests with the old one's, from the pods' own metrics.

A revision is condemned only when it is worse beyond what chance explains. The test is repeated
every few seconds, so the bar is three standard deviations.

A language model's latency is the time between tokens. A request's duration depends on how much it
asks for, and the time to its first token on a prefix cache, which is empty in a new pod.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from prometheus_client.parser import text_string_to_metric_families

from quantfleet_api.llm_server import ENGINE_STARTS_METRIC, TOKEN_LATENCY_METRIC
from quantfleet_api.server import (
    ABANDONED_METRIC,
    CLASS_SIGNAL,
    DURATION_METRIC,
    EXPECTED_METRIC,
    JUDGED_OUTCOMES,
    OBSERVED_METRIC,
    REQUESTS_METRIC,
)
from quantfleet_api.spec.serving import Analysis
from quantfleet_operator.plan.reasons import Event, Reason
from quantfleet_operator.plan.rollouts import answer_shift
from quantfleet_operator.plan.rollouts.contract import Notice

Counts = Mapping[str, float]
"""Requests by outcome, and the rest under these prefixes."""

_BUCKET = "le:"
"""Successful requests, as the histogram counts them."""
_TOKEN_BUCKET = "token-le:"
_WHOLE_BUCKET = "whole-le:"
"""A language model has its tokens and its requests apart, so it is never timed against another kind."""
_LEFT_BUCKET = "left-le:"
"""Requests that their callers gave up on."""
_CLASS = "class:"
_GATE_CLASS = "gate:"
"""Not a counter: the artifact's own distribution."""

_MOST_COUNTS = 512
"""A pod is a tenant's, and its counts go into the ledger."""
_SHIFT_FIELD = "serving.rollout.analysis.maxAnswerShiftPoints"
_Z = 3.0
_QUANTILE = 0.9
_NOISE_SECONDS = 0.005
"""Two nodes differ by this much for the same work."""


def parse(page: str) -> Counts | None:
    counts: dict[str, float] = {}
    by_token = f"\n{ENGINE_STARTS_METRIC}" in f"\n{page}"
    histograms = {
        f"{DURATION_METRIC}_bucket": _WHOLE_BUCKET if by_token else _BUCKET,
        f"{TOKEN_LATENCY_METRIC}_bucket": _TOKEN_BUCKET,
        f"{ABANDONED_METRIC}_bucket": _LEFT_BUCKET,
    }
    classes = {OBSERVED_METRIC: _CLASS, EXPECTED_METRIC: _GATE_CLASS}
    lines = "\n".join(
        line
        for line in page.split("\n")
        if line.startswith((REQUESTS_METRIC, *histograms))
        or (line.startswith((*classes,)) and f'signal="{CLASS_SIGNAL}"' in line)
    )
    try:
        for sample in (s for family in text_string_to_metric_families(lines) for s in family.samples):
            if sample.name == REQUESTS_METRIC:
                key = sample.labels["outcome"]
            elif sample.name in histograms:
                key = f"{histograms[sample.name]}{float(sample.labels['le'])}"
            elif sample.name in classes:
                key = classes[sample.name] + sample.labels["bin"]
            else:
                continue
            if not abs(sample.value) < 2**53:
                return None
            counts[key[:64]] = counts.get(key[:64], 0) + max(round(sample.value, 3), 0)
    except (ValueError, KeyError, IndexError, OverflowError):
        return None
    return counts if 0 < len(counts) <= _MOST_COUNTS else None


def total(pods: Iterable[Counts]) -> Counts:
    summed: Counter[str] = Counter()
    for counts in pods:
        summed.update(counts)
    return summed


def baseline(current: Mapping[str, Counts], marks: Mapping[str, Counts], policy: Analysis) -> Counts:
    """The old pods' requests since the rollout began; if those are few, all that they ever answered."""
    recent = total(_since(counts, marks.get(pod, counts)) for pod, counts in current.items())
    return recent if _requests(recent) >= policy.min_requests else total({**marks, **current}.values())


def _since(counts: Counts, mark: Counts) -> Counts:
    restarted = any(value < mark.get(key, 0) for key, value in counts.items())
    if restarted:
        return counts
    return {k: value if k.startswith(_GATE_CLASS) else value - mark.get(k, 0) for k, value in counts.items()}


def _requests(counts: Counts) -> float:
    return sum(counts.get(outcome, 0) for outcome in JUDGED_OUTCOMES)


def judge(new: Counts, old: Counts, policy: Analysis) -> tuple[str, str] | None:
    """The reason and the message, if the new revision is worse than the policy allows."""
    if worse := _judge_waits(new, old, policy):
        return worse
    asked, asked_before = _requests(new), _requests(old)
    if asked < policy.min_requests:
        return None
    for verb, outcomes, allowed, field in (
        ("failed", ("error", "rejected"), policy.max_error_increase_points, "maxErrorIncreasePoints"),
        ("refused", ("invalid",), policy.max_invalid_increase_points, "maxInvalidIncreasePoints"),
    ):
        bad, bad_before = (sum(counts.get(outcome, 0) for outcome in outcomes) for counts in (new, old))
        if 100 * _least_increase(bad, asked, bad_before, asked_before) > allowed:
            return Reason.ERROR_RATE_INCREASED, (
                f"it {verb} {bad:.0f} of {asked:.0f} requests, against {bad_before:.0f} of "
                f"{asked_before:.0f} before; serving.rollout.analysis.{field} is {allowed:g}"
            )
    limit, shift = policy.max_answer_shift_points, _shift(new, old)
    if limit is not None and shift and shift.unexplained > limit:
        return Reason.ANSWERS_SHIFTED, f"{shift}; {_SHIFT_FIELD} is {limit:g}"
    return _judge_latency(new, old, _BUCKET, policy) or _judge_latency(new, old, _TOKEN_BUCKET, policy)


def cautions(revision: str, new: Counts, old: Counts, policy: Analysis) -> list[Notice]:
    """What does not stop a rollout, and yet someone should know of."""
    found = []
    shift, asked = _shift(new, old), _requests(new)
    if shift and shift.unexplained > 0 and asked >= policy.min_requests:
        message = f"Revision {revision} goes on, but {shift}. {_SHIFT_FIELD} sets a limit"
        found.append(Notice(Event.ANSWERS_DIFFER, message, warning=True))
    elif shift is None and policy.max_answer_shift_points is not None:
        message = (
            f"Revision {revision} goes on without {_SHIFT_FIELD}: it or the old one has named no class, "
            "for want of requests, of classes, or of a server that counts them"
        )
        found.append(Notice(Event.ANSWERS_NOT_COMPARED, message, warning=True))
    if (refused := new.get("unauthenticated", 0)) and not old.get("unauthenticated"):
        message = (
            f"Revision {revision} goes on, but {refused:.0f} of its {refused + asked:.0f} requests lacked "
            "the token of serving.server.tokenSecretRef, and were refused"
        )
        found.append(Notice(Event.CALLERS_UNAUTHENTICATED, message, warning=True))
    return found


def _shift(new: Counts, old: Counts) -> answer_shift.Shift | None:
    return answer_shift.measure(*(_under(c, prefix) for prefix in (_CLASS, _GATE_CLASS) for c in (new, old)))


def _judge_waits(new: Counts, old: Counts, policy: Analysis) -> tuple[str, str] | None:
    """Whether more callers gave up after some wait than the old revision keeps waiting for as long.

    A deadline that neither meets is the caller's own affair. Every wait is tried, because deadlines tend to
    lie among the old revision's slowest answers. Without this a revision that hangs would have no failures.
    """
    answered = _buckets(old, _BUCKET) or _buckets(old, _WHOLE_BUCKET)
    if not answered or answered[-1][1] < policy.min_requests:
        return None
    left, left_before = _buckets(new, _LEFT_BUCKET), _buckets(old, _LEFT_BUCKET)
    # An older server counts a caller that gave up as one of these.
    failed_before = old.get("error", 0) + (0 if left_before else old.get("invalid", 0))
    for wait in (bound for bound, _ in reversed(left) if bound > _NOISE_SECONDS):
        late, late_before = _beyond(wait, left), _beyond(wait, left_before)
        asked, asked_before = _requests(new) + late, _requests(old) + late_before
        if not late or asked < policy.min_requests:
            continue
        slow_before = late_before + _beyond(wait, answered) + failed_before
        if 100 * _least_increase(late, asked, slow_before, asked_before) > policy.max_error_increase_points:
            return Reason.ERROR_RATE_INCREASED, (
                f"{late:.0f} of its {asked:.0f} callers gave up after over {1000 * wait:g} ms, "
                f"where {slow_before:.0f} of {asked_before:.0f} took as long or failed before; "
                f"serving.rollout.analysis.maxErrorIncreasePoints is {policy.max_error_increase_points:g}"
            )
    return None


def _beyond(seconds: float, buckets: list[tuple[float, float]]) -> float:
    within = max((count for bound, count in buckets if bound <= seconds), default=0)
    return max(buckets[-1][1] - within, 0) if buckets else 0


def _interval(hits: float, trials: float) -> tuple[float, float, float]:
    """The share, between the bounds of Wilson's interval."""
    share, spread = min(hits / trials, 1), _Z**2 / trials
    middle = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return middle - half, share, middle + half


def _least_increase(hits: float, trials: float, hits_before: float, trials_before: float) -> float:
    """The lower end of Newcombe's interval for a difference of shares."""
    low, share, _ = _interval(hits, trials)
    _, before, high = _interval(hits_before, trials_before) if trials_before else (0, 0, 0)
    # A handful of old requests says little, and must not excuse a revision that fails them all.
    doubt = min(high - before, 0.25)
    return share - before - math.hypot(share - low, doubt)


def _buckets(counts: Counts, bucket: str) -> list[tuple[float, float]]:
    return sorted((float(bound), count) for bound, count in _under(counts, bucket).items())


def _under(counts: Counts, prefix: str) -> Counts:
    return {key.removeprefix(prefix): count for key, count in counts.items() if key.startswith(prefix)}


def _bound_of(quantile: float, buckets: list[tuple[float, float]]) -> float:
    return next(bound for bound, count in buckets if count >= quantile * buckets[-1][1])


def _judge_latency(after: Counts, before: Counts, bucket: str, policy: Analysis) -> tuple[str, str] | None:
    """Rounds to bucket bounds in the new revision's favour, so it never guesses inside a bucket."""
    new, old = _buckets(after, bucket), _buckets(before, bucket)
    if not (new and old):
        return None
    # The tokens of one answer are slow or fast together, so the evidence is counted in answers.
    trials, trials_before = (
        min(b[-1][1], counts.get("success", 0)) if bucket == _TOKEN_BUCKET else b[-1][1]
        for b, counts in ((new, after), (old, before))
    )
    if min(trials, trials_before) < policy.min_requests:
        return None
    usual = _bound_of(_QUANTILE, old)
    allowed = max(usual * policy.max_latency_ratio, usual + _NOISE_SECONDS)
    limit, within = next(((bound, count) for bound, count in new if bound >= allowed), new[-1])
    answered = new[-1][1]
    if _interval(max(answered - within, 0) * trials / answered, trials)[0] <= 1 - _QUANTILE:
        return None
    what = "tokens" if bucket == _TOKEN_BUCKET else "answers"
    return Reason.LATENCY_INCREASED, (
        f"{answered - within:.0f} of its {answered:.0f} {what} took over {1000 * limit:g} ms, where 90% "
        f"took at most {1000 * usual:g} ms before; serving.rollout.analysis.maxLatencyRatio is "
        f"{policy.max_latency_ratio:g}"
    )
