"""Runs in Warboy's environment: both calibrators on one Relu, whose input is a real activation."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from furiosa.quantizer import CalibrationMethod, Calibrator
from numpy.typing import NDArray
from onnx import TensorProto, helper

from quantfleet_runtime.calibration.histogram import Histogram
from quantfleet_runtime.calibration.statistics import TensorStatistics


def _error(values: NDArray[Any], low: float, high: float) -> float:
    """The mean squared error of 8-bit quantization, on the raw values."""
    low, high = min(low, 0), max(high, 0)
    step = (high - low) / 255
    first = round(low / step)
    return float(
        np.mean((np.clip(np.round(values / step), first, first + 255) * step - values) ** 2, dtype=float)
    )


def main(activation: str, method: str) -> None:
    rows = np.load(Path(activation))
    tensors = {"x": rows, "y": np.maximum(rows, 0)}
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, rows[0].shape)] for name in tensors]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", ends[0], ends[1])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)

    calibrator = Calibrator(model, CalibrationMethod[f"{method.upper()}_ASYM"])
    began = time.process_time()
    calibrator.collect_data([row] for row in rows)
    theirs = calibrator.compute_range()
    between = time.process_time()
    ours = {}
    for name, tensor in tensors.items():
        histogram = Histogram()
        for row in tensor:
            histogram.add(row)
        ours[name] = TensorStatistics.of(histogram).range(method, False)
    seconds = [(between - began) / len(tensors), (time.process_time() - between) / len(tensors)]
    ratios = [_error(tensor, *ours[name]) / _error(tensor, *theirs[name]) for name, tensor in tensors.items()]
    print(json.dumps([*seconds, *ratios]))


if __name__ == "__main__":
    main(*sys.argv[1:])
