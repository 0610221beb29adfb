"""What a CPU recipe quantizes: the float graph, or an equalized form of it, which is made on first use."""

from functools import cached_property
from itertools import islice
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx.external_data_helper import load_external_data_for_model

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.core.samples import SampleFile
from quantfleet_runtime.quantization.equalizer import Equalizer
from quantfleet_runtime.quantization.graph import FloatGraph
from quantfleet_runtime.quantization.learned_weights import MOST_ROWS, Learner, Weights
from quantfleet_runtime.quantization.recipe import Recipe
from quantfleet_runtime.tasks.base import Task

_LARGEST = 1 << 30


def fits_in_memory(graph: FloatGraph) -> bool:
    """Equalization and learned rounding work on copies of it."""
    weights = (weight.const_value for weight in graph.model.graph.initializers.values())
    return sum(weight.nbytes for weight in weights if weight is not None) <= _LARGEST


class Subjects:
    def __init__(
        self, graph: FloatGraph, statistics: Statistics, task: Task, samples: SampleFile, scratch: Path
    ) -> None:
        self._graph, self._statistics = graph, statistics
        self._task, self._samples, self._scratch = task, samples, scratch
        self._made = {"None": (graph, statistics)}
        self._learners: dict[FloatGraph, Learner] = {}

    def of(self, recipe: Recipe) -> tuple[FloatGraph, Statistics]:
        level = recipe.options.equalization or "None"
        if level not in self._made:
            equalized = self.equalizer.at(level)
            graph = FloatGraph(self._save(equalized.model, level))
            graph.infer_types()
            self._made[level] = (graph, equalized.statistics)
        return self._made[level]

    def learned(self, recipe: Recipe) -> Weights:
        """What takes the place of the weights of `of(recipe)`."""
        if not recipe.options.learned_rounding:
            return {}
        graph, _ = self.of(recipe)
        if graph not in self._learners:
            rows = (self._task.encode(sample.inputs).tensors for sample in islice(self._samples, MOST_ROWS))
            self._learners[graph] = Learner(graph, _in_memory(graph, "learnedRounding"), rows)
        return self._learners[graph].weights(reduce_range=bool(recipe.options.reduce_range))

    @cached_property
    def equalizer(self) -> Equalizer:
        model = _in_memory(self._graph, "equalization")
        return Equalizer(model, self._statistics, self._task, self._samples, self._save)

    def _save(self, model: onnx.ModelProto, name: str = "observed") -> Path:
        self._scratch.mkdir(parents=True, exist_ok=True)
        path = self._scratch / f"{name}.onnx"
        path.write_bytes(model.SerializeToString())
        return path


def _in_memory(graph: FloatGraph, field: str) -> onnx.ModelProto:
    if not fits_in_memory(graph):
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS, f"quantization.{field}: takes no model over 1 GiB; remove it"
        )
    model = ir.to_proto(graph.model)
    load_external_data_for_model(model, str(graph.path.parent))
    return model
