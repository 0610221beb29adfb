"""report.html: one file with no script, which loads nothing from anywhere."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from quantfleet_runtime.gate.part import Part
from quantfleet_runtime.quantization.outcome import Candidate
from quantfleet_runtime.report import plots
from quantfleet_runtime.report.document import BuildReport, GateReport
from quantfleet_runtime.report.latency import FLOAT, PYTORCH, QUANTIZED, Timing
from quantfleet_runtime.report.plots import Axis, Plot, Point, Series, plot, round_ticks
from quantfleet_runtime.report.templates import render

_STYLES = {PYTORCH: "original", FLOAT: "float", QUANTIZED: "quantized"}
_LAYERS = 15
_PARTS = 20
_ORDER = ("failed", "fell", "held", "untested")


def render_page(report: BuildReport) -> str:
    layers = sorted(report.search.sensitivity, key=lambda layer: -layer.distance)
    return render(
        "page.html",
        report=report,
        gate=report.gate,
        frame=plots,
        drop=_drop_scale(report.gate),
        classes=_worst(report.gate.classes),
        slices=_worst(report.gate.slices),
        candidate_plots=list(_candidate_plots(report)),
        latency_plots=list(_latency_plots(report.latency)),
        models=_STYLES,
        latency_rows=_latency_rows(report.latency),
        layers=layers[:_LAYERS] + [layer for layer in layers[_LAYERS:] if layer.kept_in_float],
    )


def _worst(parts: Sequence[Part]) -> list[Part]:
    with_rows = (part for part in parts if part.samples)
    return sorted(with_rows, key=lambda part: (_ORDER.index(part.result), -part.drop * part.samples))[:_PARTS]


def _drop_scale(gate: GateReport) -> dict[str, Any]:
    """Positions in percent of the strip's width."""
    marks = {
        "low": gate.interval.low,
        "high": gate.interval.high,
        "measured": gate.drop_points,
        "limit": gate.max_drop_points,
    }
    ticks = round_ticks(min(0, *marks.values()), max(marks.values()))

    def place(value: float) -> float:
        return round(6 + 88 * (value - ticks[0]) / (ticks[-1] - ticks[0]), 2)

    return {name: place(v) for name, v in marks.items()} | {"ticks": [(place(t), f"{t:g}") for t in ticks]}


def _candidate_plots(report: BuildReport) -> Iterator[Plot]:
    candidates = report.search.candidates
    most = max((c.samples or 0 for c in candidates), default=0)
    timed = any(c.relative_latency is not None for c in candidates)
    x = Axis("Latency, where the float model's is 1" if timed else "Distance from the float model", True)
    measures: dict[str, Callable[[Candidate], float | None]] = {
        report.gate.metric: lambda c: c.score,
        "agreement": lambda c: c.agreement,
    }
    for name, measure in measures.items():
        points: dict[bool, list[Point]] = {False: [], True: []}
        for number, candidate in enumerate(candidates, start=1):
            across, up = candidate.relative_latency if timed else candidate.distance, measure(candidate)
            comparable = candidate.chosen or (candidate.samples or 0) == most
            if comparable and across is not None and up is not None and math.isfinite(across + up):
                points[candidate.chosen].append(Point(across, up, candidate.name, str(number)))
        if any(points.values()):
            series = [Series("Tried", "float", points[False]), Series("Chosen", "quantized", points[True])]
            yield plot(f"Each recipe's {name}", x, Axis(f"{name}, %", ceiling=100), series)


def _latency_plots(timings: list[Timing]) -> Iterator[Plot]:
    if not timings:
        return
    sizes = sorted({timing.batch_size for timing in timings})
    lengths = sorted({timing.input_length or 0 for timing in timings})

    def lines(rows: list[Timing], point: Callable[[Timing], tuple[float, float]]) -> list[Series]:
        return [
            Series(
                model, style, [Point(*xy) for xy in sorted(point(t) for t in rows if t.model == model)], True
            )
            for model, style in _STYLES.items()
        ]

    alone = [timing for timing in timings if timing.batch_size == sizes[0]]
    if len(lengths) > 1:
        yield plot(
            f"Latency at batch size {sizes[0]}",
            Axis("Input length, tokens", ticks=lengths),
            Axis("Milliseconds", from_zero=True),
            lines(alone, lambda t: (t.input_length or 0, t.milliseconds)),
        )
    for length in lengths:
        rows = [timing for timing in timings if (timing.input_length or 0) == length]
        if len({timing.batch_size for timing in rows}) > 1:
            yield plot(
                f"Throughput at {length} tokens" if length else "Throughput",
                Axis("Batch size", ticks=sizes),
                Axis("Rows a second", from_zero=True),
                lines(rows, lambda t: (t.batch_size, t.rows_per_second)),
            )


def _latency_rows(timings: list[Timing]) -> list[tuple[int, int, dict[str, Timing]]]:
    rows: dict[tuple[int, int], dict[str, Timing]] = {}
    for timing in timings:
        rows.setdefault((timing.input_length or 0, timing.batch_size), {})[timing.model] = timing
    return [(length, size, rows[length, size]) for length, size in sorted(rows)]
