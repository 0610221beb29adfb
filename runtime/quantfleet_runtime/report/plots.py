"""Where a plot's marks go. The page's template draws them, so no text passes through here unescaped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 460, 280
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 16, 14, HEIGHT - 44


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    title: str = ""
    label: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    style: str
    """A class in the page's style sheet."""
    points: Sequence[Point]
    joined: bool = False


@dataclass(frozen=True)
class Plot:
    """In pixels."""

    title: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


@dataclass(frozen=True)
class Axis:
    label: str
    from_zero: bool = False
    ticks: Sequence[float] | None = None
    """Sizes that were measured, which get even spacing. Round numbers when unset."""
    ceiling: float = math.inf


def plot(title: str, x: Axis, y: Axis, series: Sequence[Series]) -> Plot:
    points = [point for each in series for point in each.points]
    across, x_ticks = _scale(x, [point.x for point in points], LEFT, RIGHT)
    up, y_ticks = _scale(y, [point.y for point in points], BOTTOM, TOP)
    placed = [
        Series(s.name, s.style, [Point(across(p.x), up(p.y), p.title, p.label) for p in s.points], s.joined)
        for s in series
        if s.points
    ]
    return Plot(title, x.label, y.label, x_ticks, y_ticks, placed)


def _scale(
    axis: Axis, values: Sequence[float], start: float, end: float
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    ticks = list(axis.ticks or round_ticks(0 if axis.from_zero else min(values), max(values), axis.ceiling))

    def place(value: float) -> float:
        if axis.ticks:
            share = (ticks.index(value) + 0.5) / len(ticks)
        else:
            share = (value - ticks[0]) / (ticks[-1] - ticks[0])
        return round(start + share * (end - start), 1)

    return place, [(place(tick), f"{tick:,g}") for tick in ticks]


def round_ticks(low: float, high: float, ceiling: float = math.inf) -> list[float]:
    """At least two, and they enclose both ends."""
    if high - low < 1e-9:
        margin = abs(high) / 50 or 1
        low, high = low - margin, min(high + margin, max(high, ceiling))
    rough = (high - low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
