"""What an expert gets from ONNX Runtime's own functions, scored and timed beside an artifact."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization as ort

from benchmarks.quantization.builds import Build, Case, float_artifact, read_rows
from benchmarks.quantization.timing import cpu_seconds
from quantfleet_runtime.core.artifact import MODEL, TASK_FOLDER, Execution, read_info
from quantfleet_runtime.core.engine import OnnxEngine, open_engine
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.evaluation import answer_all

Recipe = Callable[[Path, Path, Sequence[Tensors]], None]


class Reader:
    """ONNX Runtime's CalibrationDataReader, with the range that strided calibration needs."""

    def __init__(self, rows: Sequence[Tensors]) -> None:
        self._rows = rows
        self._left = iter(rows)

    def __len__(self) -> int:
        return len(self._rows)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._left = iter(self._rows[start_index:end_index])

    def get_next(self) -> Tensors | None:
        return next(self._left, None)


def _static(**options: Any) -> Recipe:
    return lambda source, result, rows: ort.quantize_static(
        source, result, Reader(rows), activation_type=ort.QuantType.QUInt8, **options
    )


def _dynamic(**options: Any) -> Recipe:
    return lambda source, result, rows: ort.quantize_dynamic(source, result, **options)


def _sparing_the_second_feed_forward_layer(source: Path, result: Path, rows: Sequence[Tensors]) -> None:
    graph = onnx.load(source).graph
    weights = {tensor.name for tensor in graph.initializer}
    nodes = [
        n.name for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights and "lin2" not in n.name
    ]
    _static(nodes_to_quantize=nodes, per_channel=True, reduce_range=True)(source, result, rows)


RECIPES: dict[str, tuple[int, dict[str, Recipe]]] = {
    "sst2": (
        100,
        {
            "static, MatMul": _static(op_types_to_quantize=["MatMul"]),
            "static, sparing the second feed-forward layer": _sparing_the_second_feed_forward_layer,
            "dynamic": _dynamic(),
            "dynamic, per channel, reduced range": _dynamic(per_channel=True, reduce_range=True),
        },
    ),
    "resnet": (
        48,
        {
            "static, per channel": _static(per_channel=True, extra_options={"CalibStridedMinMax": 4}),
            "static, per channel, reduced range, percentile": _static(
                per_channel=True,
                reduce_range=True,
                calibrate_method=ort.CalibrationMethod.Percentile,
                extra_options={"CalibStridedMinMax": 4},
            ),
        },
    ),
}
"""By case: how many rows they calibrate on, and the recipes."""


def compare(name: str, case: Case, auto: Build, scratch: Path) -> list[list[object]]:
    """A row for the artifact and for each recipe: its score, whether it passes, and its speedup."""
    assert case.gate
    logging.disable(logging.WARNING)
    original, gate = float_artifact(case, scratch), auto.report["gate"]
    task = load_task(original / TASK_FOLDER)
    count, recipes = RECIPES[name]
    calibration = [
        task.encode(row.inputs).tensors for row in read_rows(case.calibration, task, count, scratch)
    ]
    rows = read_rows(case.gate, task, gate["samples"], scratch)
    encoded, labels = (
        [task.encode(row.inputs) for row in rows],
        [r.label for r in rows if r.label is not None],
    )
    metric, scores, engines = task.metrics[gate["metric"]], {}, {}
    if gate["passed"]:
        scores["Auto"] = gate["quantized"]
        engines["Auto"] = open_engine(auto.folder / MODEL, read_info(auto.folder).execution, 1)
    for index, (title, recipe) in enumerate(recipes.items()):
        path, title = scratch / f"by-hand-{index}.onnx", f"By hand: {title}"
        recipe(original / MODEL, path, calibration)
        answers = answer_all(OnnxEngine(path), task, encoded, Execution(independent_rows=False))
        scores[title], engines[title] = (
            metric.score(metric.rows(answers, labels)),
            OnnxEngine(path, threads=1),
        )
    timed = [row.tensors for row in encoded[: 24 if task.pad_values else 3]]
    plain, *seconds = cpu_seconds([OnnxEngine(original / MODEL, threads=1), *engines.values()], timed)
    return [
        [
            name,
            title,
            f"{score:.2f}",
            "yes" if gate["float"] - score <= 1 + 1e-9 else "no",
            f"{plain / spent:.2f}",
        ]
        for (title, score), spent in zip(scores.items(), seconds, strict=True)
    ]
