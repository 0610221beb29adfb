"""Moves a picture's normalization into the graph, so that the device takes raw pixels."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quantfleet_runtime.calibration.wiring import nested
from quantfleet_runtime.tasks.settings import ImageSettings, TaskSettings


def take_pixels(model: onnx.ModelProto, image: ImageSettings) -> int:
    """Afterwards the input holds 0 to 255, still as floats: furiosa-quantizer calibrates no other type.

    Returns how many nodes it has put before the others.
    """
    graph, name = model.graph, image.input
    normalized, scale, offset = (f"{name}/{part}" for part in ("normalized", "scale", "offset"))
    for node in nested(graph.node):
        node.input[:] = [normalized if source == name else source for source in node.input]
    channels = 1 if image.colors == "Greyscale" else 3
    scales, offsets = (
        np.broadcast_to(np.array(v, np.float32), channels) for v in (image.scale, image.offset)
    )
    if image.layout == "NCHW":
        # One depthwise convolution rounds once, where Mul and Add would round twice.
        scales = scales.reshape(-1, 1, 1, 1)
        steps = [
            helper.make_node("Conv", [name, scale, offset], [normalized], group=channels, kernel_shape=[1, 1])
        ]
    else:
        steps = [
            helper.make_node("Mul", [name, scale], [f"{name}/scaled"]),
            helper.make_node("Add", [f"{name}/scaled", offset], [normalized]),
        ]
    graph.initializer.extend(
        [numpy_helper.from_array(scales, scale), numpy_helper.from_array(offsets, offset)]
    )
    for index, step in enumerate(steps):
        graph.node.insert(index, step)
    return len(steps)


def emit_pixels(settings: TaskSettings, folder: Path, dtype: str) -> None:
    """Saves the task that feeds a graph which went through `take_pixels`."""
    assert settings.image is not None
    count = len(settings.image.scale)
    image = settings.image.model_copy(
        update={"dtype": dtype, "scale": [1.0] * count, "offset": [0.0] * count}
    )
    settings.model_copy(update={"image": image}).save(folder)
