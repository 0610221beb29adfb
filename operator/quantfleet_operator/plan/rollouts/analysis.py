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
from quantfleet_api.server import DURATION_METRIC, REQUESTS_METRIC
from quantfleet_api.spec.serving import Analysis
from quantfleet_operator.plan.reasons import Reason

Counts = Mapping[str, float]
"""Requests by outcome, and successful ones by `le:BOUND`, as the histogram counts them.
A language model has its tokens by `token-le:BOUND` instead, so it is never timed against another kind."""

_OUTCOMES = ("success", "invalid", "rejected", "error")
_BUCKET = "le:"
_TOKEN_BUCKET = "token-le:"
_Z = 3.0
_QUANTILE = 0.9
_NOISE_SECONDS = 0.005
"""Two nodes differ by this much for the same work."""


def parse(page: str) -> Counts | None:
    counts: dict[str, float] = {}
    by_token = ENGINE_STARTS_METRIC in page
    latency, bucket = (TOKEN_LATENCY_METRIC, _TOKEN_BUCKET) if by_token else (DURATION_METRIC, _BUCKET)
    lines = "\n".join(line for line in page.splitlines() if line.startswith((REQUESTS_METRIC, latency)))
    try:
        for sample in (s for family in text_string_to_metric_families(lines) for s in family.samples):
            if sample.name == REQUESTS_METRIC:
                key = sample.labels["outcome"]
            elif sample.name == f"{latency}_bucket":
                key = f"{bucket}{float(sample.labels['le'])}"
            else:
                continue
            counts[key] = counts.get(key, 0) + max(int(sample.value), 0)
    except (ValueError, KeyError, IndexError, OverflowError):
        return None
    return counts or None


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
    return counts if restarted else {key: value - mark.get(key, 0) for key, value in counts.items()}


def _requests(counts: Counts) -> float:
    return sum(counts.get(outcome, 0) for outcome in _OUTCOMES)


def judge(new: Counts, old: Counts, policy: Analysis) -> tuple[str, str] | None:
    """The reason and the message, if the new revision is worse than the policy allows."""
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
    return _judge_latency(new, old, _BUCKET, policy) or _judge_latency(new, old, _TOKEN_BUCKET, policy)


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
    return sorted((float(k.removeprefix(bucket)), v) for k, v in counts.items() if k.startswith(bucket))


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
    usual = next(bound for bound, count in old if count >= _QUANTILE * old[-1][1])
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
