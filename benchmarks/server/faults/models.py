"""Two trivial artifacts, and requests for them."""

import io
import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from quantfleet_api.jobs import ArtifactSummary, GateFigures
from quantfleet_runtime.core.artifact import INFO, MODEL, TASK_FOLDER, ArtifactInfo, Execution
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.serving.grpc.messages import MESSAGES
from quantfleet_runtime.tasks import load_task, self_check
from quantfleet_runtime.tasks.settings import ImageSettings, TaskSettings

PIXELS = (3, 224, 224)
"""A row of the `pictures` model: 602 KB."""
WIDTH = 1 << 15
"""The `wide` model answers each number with this many: 128 KiB."""


def pictures(folder: Path) -> Path:
    """Names the brightest channel."""
    image = ImageSettings(input="x", height=224, width=224, resize=256, scale=[1 / 64] * 3, offset=[0] * 3)
    settings = TaskSettings(
        task="ImageClassification", labels=["red", "green", "blue"], outputs=["y"], image=image
    )
    node = helper.make_node("ReduceMean", ["x"], ["y"], axes=[2, 3], keepdims=0)
    return _write(folder, node, PIXELS, 3, settings, Sample({"image": picture("RGB", 64)}))


def wide(folder: Path) -> Path:
    settings = TaskSettings(task="Tensors", tensors=[TensorSpec(name="x", dtype="float32", shape=[-1, 1])])
    node = helper.make_node("Mul", ["x", "ones"], ["y"])
    return _write(folder, node, (1,), WIDTH, settings, Sample({"x": np.ones((1, 1), np.float32)}))


def _write(
    folder: Path, node: onnx.NodeProto, row: tuple[int, ...], width: int, task: TaskSettings, sample: Sample
) -> Path:
    graph = helper.make_graph(
        [node],
        "trivial",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", *row])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", width])],
        [numpy_helper.from_array(np.ones(width, np.float32), name) for name in node.input[1:]],
    )
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)]), folder / MODEL
    )
    task.save(folder / TASK_FOLDER)
    gate = GateFigures(
        passed=True, metric="agreement", float_score=100, quantized=100, samples=1, scored_on="Artifact"
    )
    summary = ArtifactSummary(task=task.task, recipe="float", gate=gate)
    (folder / INFO).write_text(ArtifactInfo(target="CPU", summary=summary, execution=Execution()).as_json())
    engine = OnnxEngine(folder / MODEL, threads=1)
    self_check.record(folder, load_task(folder / TASK_FOLDER), engine.run, [sample])
    return folder


def picture(mode: str, side: int) -> bytes:
    file = io.BytesIO()
    Image.new(mode, (side, side), "red").save(file, "PNG", compress_level=3)
    return file.getvalue()


def post(body: bytes, headers: bytes = b"") -> bytes:
    return b"POST /predict HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s" % (headers, len(body), body)


def over_rest(*shape: int, binary_answer: bool = True) -> bytes:
    """A whole HTTP request, with a binary tensor."""
    data = np.full(shape, 0.1, np.float32).tobytes()
    tensor = {"name": "x", "datatype": "FP32", "shape": shape, "parameters": {"binary_data_size": len(data)}}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": binary_answer}}).encode()
    return post(text + data, b"Inference-Header-Content-Length: %d\r\n" % len(text))


def as_json(*shape: int) -> bytes:
    """A whole HTTP request, with four bytes of JSON for each value."""
    values = (b"0.1," * int(np.prod(shape)))[:-1]
    return post(b'{"inputs":[{"name":"x","datatype":"FP32","shape":%a,"data":[%s]}]}' % (list(shape), values))


def over_grpc(*shape: int) -> bytes:
    data = np.full(shape, 0.1, np.float32).tobytes()
    message = MESSAGES["ModelInferRequest"](model_name="model", raw_input_contents=[data])
    message.inputs.add(name="x", datatype="FP32", shape=shape)
    serialized: bytes = message.SerializeToString()
    return serialized
