"""A recipe for Warboy, and the float weights and ranges that it gives furiosa-quantizer."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.calibration.wiring import Wiring
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.quantization import equalization
from quantfleet_runtime.quantization.equalization import Scaling
from quantfleet_runtime.quantization.equalizer import Equalized, Equalizer
from quantfleet_runtime.quantization.recipe import EQUALIZED
from quantfleet_runtime.quantization.tuning import Tuning
from quantfleet_runtime.targets.warboy.calibration import (
    Calibrated,
    calibration_rows,
    calibrator_of,
    optimized_task,
    read_ranges,
)
from quantfleet_runtime.targets.warboy.config import Range
from quantfleet_runtime.targets.warboy.fitting import fit
from quantfleet_runtime.targets.warboy.graph import activations
from quantfleet_runtime.targets.warboy.ranges import validated
from quantfleet_runtime.targets.warboy.sdk import PIXEL_RANGE
from quantfleet_runtime.targets.warboy.tuned_ranges import tune_ranges
from quantfleet_runtime.tasks.settings import TaskSettings

REMEDIES = ("equalization", "biasCorrection", "learnedRounding", "tunedRanges")
"""The fields of `quantization` that change what furiosa-quantizer gets, and so need no support from it."""
_TUNED_AMONG = (("Percentile", 99.99), ("Percentile", 99.999), ("MinMax", None), ("Percentile", 99.9))


@dataclass(frozen=True)
class Recipe:
    method: str
    percentile: float | None
    symmetric: bool
    equalization: str
    bias_correction: bool
    learned_rounding: bool
    tuned_ranges: bool

    @property
    def name(self) -> str:
        words = (
            "INT8",
            f"{self.method} {self.percentile:g}" if self.percentile else self.method,
            "symmetric" if self.symmetric else "asymmetric",
            EQUALIZED.get(self.equalization),
            self.bias_correction and "corrected biases",
            self.learned_rounding and "learned rounding",
            self.tuned_ranges and "tuned ranges",
        )
        return ", ".join(word for word in words if isinstance(word, str))

    def remedies(self) -> dict[str, Any]:
        """In the manifest's spelling."""
        values = (self.equalization, self.bias_correction, self.learned_rounding, self.tuned_ranges)
        return dict(zip(REMEDIES, values, strict=True))


@dataclass(frozen=True)
class Choice:
    recipe: Recipe
    model: onnx.ModelProto
    """The float head at batch size 1. The compiler and the simulation both get these weights."""
    ranges: dict[str, Range]
    scalings: list[Scaling]

    @property
    def added_nodes(self) -> int:
        return sum(len(scaling.group.gates) for scaling in self.scalings)

    def give_weights_to(self, other: onnx.ModelProto, batch_size: int) -> None:
        """`other` is what furiosa-optimizer made of the same head at `batch_size`."""
        theirs, ours = Wiring(other.graph), Wiring(self.model.graph)
        layers = {node.output[0]: node for node in self.model.graph.node if ours.is_layer(node)}
        groups = equalization.groups_of(other.graph)
        if (
            not self.ranges.keys() >= set(activations(other.graph))
            or len(layers) - self.added_nodes != sum(map(theirs.is_layer, other.graph.node))
            or any(scaling.group not in groups for scaling in self.scalings)
        ):
            raise _differs(batch_size)
        equalization.equalize(other.graph, self.scalings)
        theirs = Wiring(other.graph)
        for node in filter(theirs.is_layer, other.graph.node):
            own = layers.get(node.output[0])
            if own is None or ours.weights(own)[0].shape != theirs.weights(node)[0].shape:
                raise _differs(batch_size)
            if not all(map(np.array_equal, ours.weights(own), theirs.weights(node))):
                theirs.set_weights(node, *ours.weights(own))


def _differs(batch_size: int) -> Failure:
    return Failure(
        Cause.UNSUPPORTED_OPTIONS,
        f"warboy.batchSize: the graph at batch size {batch_size} differs from the one that was calibrated "
        "at 1; set warboy.batchSize to 1",
    )


class Recipes:
    """Applies recipes to one model, and keeps what they share. Never changes a model that it has returned."""

    def __init__(self, spec: BuildSpec, prepared: Prepared, calibrated: Calibrated, scratch: Path) -> None:
        self.model = onnx.load(str(calibrated.model))
        self.task = optimized_task(spec, prepared, scratch)
        self._prepared = prepared
        self._outputs = [value.name for value in self.model.graph.output]
        ours = calibrator_of(spec) == "QuantFleet"
        statistics = Statistics.load(calibrated.statistics) if ours else Statistics({})
        self._furiosas = None if ours else read_ranges(calibrated.ranges)
        self.save = partial(_save, calibrated, scratch)
        self.equalizer = Equalizer(self.model, statistics, self.task, prepared.calibration(), self.save)
        self._equalized = cache(self.equalizer.at)
        self._pinned: dict[str, Range] = {}
        if spec.warboy.uint8_input:
            raw_pixels = TaskSettings.load(prepared.task_folder).image is not None
            for name, extremes in read_ranges(calibrated.input_extremes).items():
                self._pinned[name] = (0.0, 255.0) if raw_pixels else _pixel_range(extremes)
        self._pinned |= dict.fromkeys(spec.warboy.as_pixels(self._outputs), PIXEL_RANGE)

    def apply(self, recipe: Recipe, deadline: float = math.inf) -> Choice:
        """Raises TimeoutError if tuning the ranges or fitting the layers goes past `deadline`."""
        source = self._equalized(recipe.equalization)
        model, ranges = source.model, self._ranges(source, recipe)
        if recipe.tuned_ranges:
            others = (replace(recipe, method=method, percentile=share) for method, share in _TUNED_AMONG)
            choices = [ranges, *(self._ranges(source, other) for other in others)]
            rows = Tuning(self.save(model), self.task, self._prepared.calibration(), None, seconds=0)
            ranges = tune_ranges(model, choices, rows, self.save, deadline)
        if recipe.bias_correction or recipe.learned_rounding:
            model = copy.deepcopy(model)
            rounding, biases = recipe.learned_rounding, recipe.bias_correction
            inputs = calibration_rows(self.task, self._prepared)
            fit(model, ranges, inputs, rounding=rounding, biases=biases, deadline=deadline)
        return Choice(recipe, model, ranges, source.scalings)

    def _ranges(self, source: Equalized, recipe: Recipe) -> dict[str, Range]:
        ranges, statistics = self._furiosas, source.statistics
        if ranges is None:
            ranges = statistics.ranges(recipe.method, recipe.symmetric, recipe.percentile or 99.99)
            # The rare extremes that a method clips are, in an output, the answers.
            ranges |= statistics.ranges("MinMax", recipe.symmetric, only=self._outputs)
            # As in Furiosa's symmetric methods, a tensor that is never negative keeps all 256 steps.
            for name, (low, _) in statistics.ranges("MinMax", False).items():
                if low >= 0:
                    ranges[name] = (0.0, ranges[name][1])
        return validated(ranges | self._pinned, activations(source.model.graph))


def _save(calibrated: Calibrated, folder: Path, head: onnx.ModelProto, name: str = "changed") -> Path:
    return calibrated.write_whole(head, folder / f"{name}.onnx")


def _pixel_range(extremes: Range) -> Range:
    """Inputs scaled to 1 or to 255 get exactly that range, so that the device's bytes are the pixels."""
    low, high = extremes
    return next(((0.0, top) for top in (1.0, 255.0) if low >= 0 and top / 2 < high <= top), extremes)
