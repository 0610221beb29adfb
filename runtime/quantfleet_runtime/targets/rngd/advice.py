"""What to try after a language model has failed its gate, best first."""

import math
from collections.abc import Iterator

from quantfleet_api.spec.root import RngdSpec
from quantfleet_runtime.gate.comparison import Comparison
from quantfleet_runtime.report.advice import Advice, paste
from quantfleet_runtime.targets.rngd.prepared import Facts
from quantfleet_runtime.targets.rngd.verdict import Check, LanguageModelGate


def advise(spec: RngdSpec, facts: Facts, verdict: LanguageModelGate) -> list[Advice]:
    if not verdict.finite:
        return [Advice(text="Copy the model's weights again, or name a sound checkpoint in model.uri.")]
    if verdict.original_perplexity > verdict.max_perplexity:
        return [_hard_text(verdict)]
    found = list(_own_limits(spec, facts, verdict))
    if verdict.baseline and not verdict.baseline.passed:
        found.append(_baseline(verdict, verdict.baseline))
    return [advice for place, advice in enumerate(found) if advice not in found[:place]]


def _own_limits(spec: RngdSpec, facts: Facts, verdict: LanguageModelGate) -> Iterator[Advice]:
    missed = [check for check in verdict.checks if not check.within(check.value)]
    if missed and facts.plan.calibrates and spec.calibration:
        yield paste(
            "Calibrate on more text of the kind that the gate scores, because the activation scales come "
            "from it.",
            calibration={"samples": min(4 * spec.calibration.samples, 100_000)},
        )
    if missed:
        yield paste(
            "RNGD has one FP8 format for this family, so if its loss is acceptable, set "
            f"{' and '.join(check.field for check in missed)} to what the model reaches.",
            gate={check.field.removeprefix("gate."): _reached(check) for check in missed},
        )
    elif not all(check.passed for check in verdict.checks):
        yield _more_tokens(verdict)
    elif verdict.perplexity > verdict.max_perplexity:
        yield _hard_text(verdict)


def _baseline(verdict: LanguageModelGate, baseline: Comparison) -> Advice:
    rise, limit, interval = baseline.drop_points, baseline.max_drop_points, baseline.interval
    if rise is None or limit is None or interval is None:
        text = "Remove gate.baseline for one build, to replace a revision that cannot be compared."
        return paste(text, gate={"baseline": None})
    if rise <= limit:
        return _more_tokens(verdict)
    text = "Check that model.uri names the checkpoint that you meant; to accept a worse model,"
    if interval.high > 100:
        return paste(f"{text} remove gate.baseline.", gate={"baseline": None})
    return paste(
        f"{text} raise gate.baseline.maxDropPoints.",
        gate={"baseline": {"maxDropPoints": math.ceil(interval.high)}},
    )


def _hard_text(verdict: LanguageModelGate) -> Advice:
    return paste(
        "Check that the weights and the tokenizer belong together; if the text is just this hard, raise "
        "gate.maxPerplexity.",
        gate={"maxPerplexity": math.ceil(1.1 * max(verdict.original_perplexity, verdict.perplexity))},
    )


def _more_tokens(verdict: LanguageModelGate) -> Advice:
    return paste(
        "Score more tokens, so that the whole interval can lie within the limit.",
        gate={"maxTokens": min(4 * verdict.tokens, 10_000_000)},
    )


def _reached(check: Check) -> float:
    """The worse end of the interval, rounded outward, as far as the field goes."""
    return math.floor(check.low) if check.is_floor else min(math.ceil(check.high * 1000) / 1000, 1000)
