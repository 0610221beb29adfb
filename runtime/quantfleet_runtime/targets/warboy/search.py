"""Chooses the ranges. Every method compiles to the same speed, so Auto keeps the most faithful one."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import onnx

from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.gate.criterion import check_gate
from quantfleet_runtime.quantization.outcome import Candidate, Search
from quantfleet_runtime.quantization.outlook import Outlook
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.targets.warboy.calibration import (
    Calibrated,
    calibrator_of,
    optimized_task,
    read_ranges,
)
from quantfleet_runtime.targets.warboy.config import Range
from quantfleet_runtime.targets.warboy.graph import activations
from quantfleet_runtime.targets.warboy.ranges import validated
from quantfleet_runtime.targets.warboy.sdk import PIXEL_RANGE
from quantfleet_runtime.targets.warboy.simulation import simulate
from quantfleet_runtime.tasks.settings import TaskSettings

log = logging.getLogger(__name__)

_FEWEST_ROWS = 128
_REFERENCE_SHARE = 0.02
"""Of the search's time, for the float model's answers. A quick model gets more rows, and so rare classes."""

# Most often best first, in case the time runs out. SQNR is left out: it ranks ranges much as MSE does.
_AUTO: tuple[tuple[str, float | None], ...] = (
    ("Percentile", 99.99),
    ("MSE", None),
    ("Percentile", 99.999),
    ("MinMax", None),
    ("Entropy", None),
    ("Percentile", 99.9),
)


@dataclass(frozen=True)
class Choice:
    method: str
    symmetric: bool
    percentile: float | None
    ranges: dict[str, Range]

    @property
    def name(self) -> str:
        method = f"{self.method} {self.percentile:g}" if self.percentile else self.method
        return f"INT8, {method}, {'symmetric' if self.symmetric else 'asymmetric'}"


class _Ranges:
    def __init__(
        self, spec: BuildSpec, calibrated: Calibrated, graph: onnx.GraphProto, raw_pixels: bool
    ) -> None:
        self._symmetric = bool(spec.calibration.symmetric)
        self._tensors = activations(graph)
        self._outputs = [value.name for value in graph.output]
        self._calibrated = calibrated
        ours = calibrator_of(spec) == "QuantFleet"
        self._statistics = Statistics.load(calibrated.statistics) if ours else None
        self._pinned: dict[str, Range] = {}
        if spec.warboy.uint8_input:
            for name, extremes in read_ranges(calibrated.input_extremes).items():
                self._pinned[name] = (0.0, 255.0) if raw_pixels else _pixel_range(extremes)
        self._pinned |= dict.fromkeys(spec.warboy.as_pixels(self._outputs), PIXEL_RANGE)

    def choice(self, method: str, percentile: float | None) -> Choice:
        if self._statistics is None:
            ranges = read_ranges(self._calibrated.ranges)
        else:
            ranges = self._statistics.ranges(method, self._symmetric, percentile or 99.99)
            # The rare extremes that a method clips are, in an output, the answers.
            ranges |= self._statistics.ranges("MinMax", self._symmetric, only=self._outputs)
            # As in Furiosa's symmetric methods, a tensor that is never negative keeps all 256 steps.
            for name, (low, _) in self._statistics.ranges("MinMax", False).items():
                if low >= 0:
                    ranges[name] = (0.0, ranges[name][1])
        return Choice(method, self._symmetric, percentile, validated(ranges | self._pinned, self._tensors))


def _pixel_range(extremes: Range) -> Range:
    """Inputs scaled to 1 or to 255 get exactly that range, so that the device's bytes are the pixels."""
    low, high = extremes
    return next(((0.0, top) for top in (1.0, 255.0) if low >= 0 and top / 2 < high <= top), extremes)


def choose_ranges(
    spec: BuildSpec, prepared: Prepared, calibrated: Calibrated, model: onnx.ModelProto, scratch: Path
) -> tuple[Choice, Search]:
    deadline = time.monotonic() + spec.quantization.search_seconds
    is_image = TaskSettings.load(prepared.task_folder).image is not None
    source, options = _Ranges(spec, calibrated, model.graph, is_image), spec.calibration
    if options.method != "Auto":
        percentile = options.percentile if options.method == "Percentile" else None
        return source.choice(options.method, percentile), Search()

    task, labels = optimized_task(spec, prepared, scratch), prepared.gate().labels
    criterion = check_gate(spec.gate, task, labelled=None not in labels, example=labels[0])
    seconds = spec.quantization.search_seconds * _REFERENCE_SHARE
    reference = calibrated.write_whole(model, scratch / "reference.onnx")
    tuning = Tuning(reference, task, prepared.tuning(), criterion.metric, seconds, _FEWEST_ROWS)
    outlook, file = Outlook(spec.gate, criterion, len(labels)), scratch / "candidate.onnx"
    tried: list[tuple[Choice, Candidate]] = []
    longest = 0.0
    for method, percentile in _AUTO:
        start = time.monotonic()
        if tried and start + longest > deadline:
            log.info("quantization.searchSeconds ends the search after %d methods", len(tried))
            break
        choice = source.choice(method, percentile)
        calibrated.write_whole(simulate(model, choice.ranges), file)
        candidate = _score(choice.name, OnnxEngine(file, threads=1), tuning, outlook)
        log.info("%s: agreement %.2f, distance %.4f", choice.name, candidate.agreement, candidate.distance)
        tried.append((choice, candidate))
        longest = max(longest, time.monotonic() - start)
    # By distance: a hundred rows' accuracy is mostly noise, and how far each answer moved is not.
    best, _ = min(tried, key=lambda entry: (entry[1].harms is not None, entry[1].distance))
    return best, Search(candidates=[c.model_copy(update={"chosen": choice is best}) for choice, c in tried])


def _score(name: str, simulation: OnnxEngine, tuning: Tuning, outlook: Outlook) -> Candidate:
    answers = tuning.answers(simulation, 0, len(tuning))
    return Candidate(
        name=name,
        agreement=100 * fmean(tuning.agreements(answers)),
        score=tuning.score(answers),
        distance=fmean(tuning.distances(answers)),
        samples=len(answers),
        harms=outlook.harm(tuning.answered(answers)),
    )
