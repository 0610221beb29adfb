"""What to try after a graph has failed its gate: first what could mend the model, last a looser limit."""

import math
from collections.abc import Iterator
from typing import Any

from quantfleet_api.spec.gate import Gate
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.gate.criterion import Criterion
from quantfleet_runtime.gate.verdict import Verdict
from quantfleet_runtime.quantization.options import asks_for_quantization
from quantfleet_runtime.quantization.outcome import Quantized
from quantfleet_runtime.report.advice import Advice, paste

_MOST_SAMPLES = 1_000_000
_CULPRIT_SHARE = 0.25
"""Of the worst layer's distance."""
_MOST_CULPRITS = 8


def advise(
    spec: BuildSpec, criterion: Criterion, verdict: Verdict, quantized: Quantized, headroom: float | None
) -> list[Advice]:
    """`headroom` is how far the float model scores above the gate's floors."""
    failed = set(verdict.failed_checks)
    floors = failed & {"minScore", "baseline"}
    found: list[Advice] = []
    if verdict.baseline and "baseline" in failed and not verdict.baseline.compared:
        text = "Remove gate.baseline for one build, to replace a revision that cannot be compared."
        found.append(paste(text, gate={"baseline": None}))
        failed.remove("baseline")
    elif floors and headroom is not None and headroom < 0:
        found.append(
            Advice(
                text=f"The float model itself scores only {verdict.float_score:.2f}, so no recipe can help; "
                "check that model.uri names the model that you meant, and that gate.data suits it."
            )
        )
        failed -= floors
    elif verdict.baseline and verdict.baseline.lost and failed == {"baseline"}:
        text = (
            f"Check that model.uri names the model that you meant: it is worse at {verdict.baseline.lost[0]}."
        )
        found.append(Advice(text=text))
        failed.clear()
    if failed == {"confidence"}:
        found.append(_more_rows(spec, verdict))
    if failed and quantized.recipe.get("quantization", {}).get("approach") != "None":
        found += _on_warboy(spec, verdict, quantized) if spec.target == "Warboy" else _on_cpu(spec, quantized)
    return found + list(_looser_limits(spec.gate, criterion, verdict))


def _more_rows(spec: BuildSpec, verdict: Verdict) -> Advice:
    # The interval narrows with the square root of the rows.
    margin = max(verdict.max_drop_points - verdict.drop_points, 1e-3)
    wanted = 1.1 * verdict.samples * ((verdict.interval.high - verdict.drop_points) / margin) ** 2
    rows = min(100 * math.ceil(wanted / 100), _MOST_SAMPLES)
    field = "gate.data" if spec.gate.data else "calibration.data"
    text = (
        f"Give the gate about {rows} distinct rows in {field}, so that its interval can lie within the limit."
    )
    return paste(text, gate={"maxSamples": rows})


def _on_cpu(spec: BuildSpec, quantized: Quantized) -> Iterator[Advice]:
    if asks_for_quantization(spec):
        yield paste(
            "Remove the options under quantization and calibration.method, so that the search can look for "
            "a recipe that passes.",
            **_unpinned(spec, "Auto"),
        )
    if culprits := _culprits(quantized):
        sections = {name: dict(fields) for name, fields in quantized.recipe.items()}
        options = sections.setdefault("quantization", {})
        options["excludeNodes"] = [*options.get("excludeNodes", ()), *culprits]
        yield paste(f"Keep the most sensitive layers in float: {', '.join(culprits)}.", **sections)
    exact = {"model": {"imagePreprocessing": "Exact"}} if spec.model.image_preprocessing == "Fast" else {}
    yield paste(
        "Serve the float model, which is slower but loses nothing.", **_unpinned(spec, "None"), **exact
    )


def _unpinned(spec: BuildSpec, approach: str) -> dict[str, Any]:
    sections = {"quantization": {"approach": approach, **dict.fromkeys(spec.quantization.cpu_options())}}
    return sections | _open_method(spec)


def _open_method(spec: BuildSpec) -> dict[str, Any]:
    written = spec.calibration.as_written()
    named = [name for name in ("method", "symmetric", "percentile") if written.get(name, "Auto") != "Auto"]
    return {"calibration": dict.fromkeys(named)} if named else {}


def _culprits(quantized: Quantized) -> list[str]:
    layers = sorted(
        (x for x in quantized.search.sensitivity if not x.kept_in_float), key=lambda x: -x.distance
    )
    worst = [layer.name for layer in layers if layer.distance > _CULPRIT_SHARE * layers[0].distance]
    # Something must be left to quantize.
    return worst[: min(_MOST_CULPRITS, len(layers) // 2)]


def _on_warboy(spec: BuildSpec, verdict: Verdict, quantized: Quantized) -> Iterator[Advice]:
    culprit = next(iter(_culprits(quantized)), None)
    where = f", and {culprit} does the most harm" if culprit else ""
    for output in verdict.outputs:
        groups = [group for group in output.channels if group.result == "failed"]
        if groups and any(g.axis == groups[0].axis and g.result != "failed" for g in output.channels):
            yield Advice(
                text=f'Export channels {groups[0].channels} of "{output.name}" as an output of their own, or '
                "name the tensors before their join in warboy.cutAt: Warboy rounds a whole tensor to one "
                f"scale{where}."
            )
    if spec.warboy.cut_at is not None:
        text = "Remove warboy.cutAt, so that the build finds where the graph should leave the NPU."
        yield paste(text, warboy={"cutAt": None})
    if method := _open_method(spec):
        calibrator = {"warboy": {"calibrator": None}} if spec.warboy.calibrator else {}
        text = "Remove calibration.method, so that the search can compare the methods."
        yield paste(text, **method, **calibrator)
    # Without gate.data, more calibration rows would be taken from the gate's.
    if spec.gate.data and any(part.result == "failed" for part in (*verdict.classes, *verdict.slices)):
        yield paste(
            f"Calibrate on more rows, with some of {verdict.failed_names()[0]} among them.",
            calibration={"samples": min(4 * spec.calibration.samples, 100_000)},
        )
    yield paste(
        f"Serve it on CPUs, where sensitive layers can stay in float; on Warboy none can{where}.",
        target="CPU",
        warboy=None,
        serving={"devices": None},
        **method,
    )


def _looser_limits(gate: Gate, criterion: Criterion, verdict: Verdict) -> Iterator[Advice]:
    """Never for a ruined class, which no limit should excuse."""
    failed, baseline = verdict.failed_checks, verdict.baseline
    if ruined := [output.name for output in verdict.outputs if output.result == "failed"]:
        text = f'Only if nobody reads that part of "{ruined[0]}", stop judging channels by themselves.'
        yield paste(text, gate={"maxClassDropPoints": 100})
    if "finite" in failed or "parts" in failed:
        return
    limits: dict[str, Any] = {}
    if "drop" in failed and criterion.metric:
        limits["maxDropPoints"] = min(math.ceil(verdict.interval.high), 100)
    if "agreement" in failed or ("drop" in failed and not criterion.metric):
        proved = verdict.agreement_at_worst if gate.require_confidence else verdict.agreement
        limits["minAgreementPercent"] = max(math.floor(proved), 0)
    if "minScore" in failed:
        limits["minScore"] = max(math.floor(verdict.quantized), 0)
    if baseline and baseline.interval and "baseline" in failed:
        points = min(math.ceil(baseline.interval.high), 100)
        limits["baseline"] = None if baseline.lost else {"maxDropPoints": points}
    if limits:
        yield paste("If you know this loss to be acceptable, allow it.", gate=limits)
