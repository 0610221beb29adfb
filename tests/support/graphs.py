"""Small ONNX graphs with known node names, and the CPU target run on them without an export."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.engine import OnnxEngine, open_engine
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.core.samples import Sample, write_samples
from quantfleet_runtime.quantization.outcome import Quantized
from quantfleet_runtime.targets import load_target
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.evaluation import answer_all
from quantfleet_runtime.tasks.settings import TaskSettings


class Builder:
    """Every node's output has the node's name."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.nodes, self.weights = [], []

    def constant(self, name, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def node(self, op_type, name, *inputs, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def dense(self, name, source, inputs, outputs, scale=1.0):
        weight = self.random.normal(size=(inputs, outputs)) / inputs**0.5 * scale
        return self.node("MatMul", name, source, self.constant(f"{name}.weight", weight))

    def conv(self, name, source, inputs, outputs, scale=1.0):
        weight = self.random.normal(size=(outputs, inputs, 3, 3)) / (3 * inputs**0.5) * scale
        bias = self.random.normal(size=outputs) / 10
        weights = self.constant(f"{name}.weight", weight), self.constant(f"{name}.bias", bias)
        return self.node("Conv", name, source, *weights, pads=[1] * 4)

    def model(self, inputs, output, opset=17):
        declared = [helper.make_tensor_value_info(name, *rest) for name, rest in inputs.items()]
        result = helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "test", declared, [result], self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
        return onnx.shape_inference.infer_shapes(model)


def transformer(width=32):
    """One block. Its first layer norm is spelled out, and its second is one node."""
    b = Builder()
    x = b.node("Gather", "embed", b.constant("table", b.random.normal(size=(50, width))), "ids")
    centred = b.node("Sub", "norm1.sub", x, b.node("ReduceMean", "norm1.mean", x, axes=[-1]))
    squares = b.node("Pow", "norm1.pow", centred, b.constant("two", 2))
    variance = b.node("ReduceMean", "norm1.variance", squares, axes=[-1])
    deviation = b.node(
        "Sqrt", "norm1.sqrt", b.node("Add", "norm1.epsilon", variance, b.constant("tiny", 1e-5))
    )
    x = b.node("Div", "norm1.div", centred, deviation)
    x = b.node("Mul", "norm1.mul", x, b.constant("gain1", b.random.uniform(0.8, 1.2, width)))
    x = b.node("Add", "norm1.add", x, b.constant("shift1", b.random.normal(size=width) / 10))
    query, key, value = (b.dense(name, x, width, width, 0.5) for name in ("query", "key", "value"))
    scores = b.node("MatMul", "scores", query, b.node("Transpose", "keys", key, perm=[0, 2, 1]))
    hidden = b.node("Sub", "hidden", b.constant("one", 1), b.node("Cast", "visible", "mask", to=1))
    penalty = b.node("Mul", "penalty", hidden, b.constant("lowest", np.finfo(np.float32).min))
    weights = b.node("Softmax", "softmax", b.node("Add", "masked", scores, penalty))
    x = b.node("Add", "residual1", x, b.node("MatMul", "context", weights, value))
    normed = b.node("LayerNormalization", "norm2", x, "gain1", "shift1")
    up = b.node(
        "Add", "up.add", b.dense("up", normed, width, 4 * width), b.constant("up.bias", [0.1] * 4 * width)
    )
    erf = b.node("Erf", "gelu.erf", b.node("Div", "gelu.div", up, b.constant("root", 2**0.5)))
    gated = b.node("Mul", "gelu.mul", up, b.node("Add", "gelu.add", erf, "one"))
    down = b.dense("down", b.node("Mul", "gelu.half", gated, b.constant("half", 0.5)), 4 * width, width)
    inputs = {"ids": (7, ["batch", "length"]), "mask": (7, ["batch", 1, "length"])}
    return b.model(inputs, b.node("Add", "residual2", x, down))


def sentences(random):
    length = random.integers(4, 12)
    return {"ids": random.integers(50, size=(1, length)), "mask": np.ones((1, 1, length), np.int64)}


def convnet(first_scale=1.0, opset=17):
    b = Builder()
    x = b.node("Relu", "relu1", b.conv("conv1", "image", 3, 16, first_scale))
    x = b.node("Relu", "relu2", b.node("Add", "residual", x, b.conv("conv2", x, 16, 16)))
    x = b.node("Flatten", "flat", b.node("GlobalAveragePool", "pool", x))
    head = b.constant("head.weight", b.random.normal(size=(10, 16))), b.constant("head.bias", [0.1] * 10)
    return b.model({"image": (1, ["batch", 3, 8, 8])}, b.node("Gemm", "head", x, *head, transB=1), opset)


def images(random):
    return {"image": random.normal(size=(1, 3, 8, 8)).astype(np.float32)}


def perceptron(outliers_at=(), layers=6, width=32):
    """Each layer in `outliers_at` has an input channel 300 times as large, with weights as much smaller."""
    b, x = Builder(), "x"
    for index in range(layers):
        gains = np.ones(width)
        gains[3] = 300 if index in outliers_at else 1
        x = b.node("Mul", f"gain{index}", x, b.constant(f"gains{index}", gains))
        x = b.node("Tanh", f"tanh{index}", b.dense(f"layer{index}", x, width, width, 1 / gains[:, None]))
    return b.model({"x": (1, ["batch", 4, width])}, x)


def vectors(random):
    return {"x": random.normal(size=(1, 4, 32)).astype(np.float32)}


def prepare(folder, model, draw, rows=(16, 32, 200), external=False):
    """What the prepare stage would write for a model of bare tensors."""
    prepared, random = Prepared(Path(tempfile.mkdtemp(dir=folder))), np.random.default_rng(1)
    prepared.model_folder.mkdir()
    onnx.save(model, prepared.model, save_as_external_data=external, location="model.onnx.data")
    TaskSettings(task="Tensors", tensors=OnnxEngine(prepared.model).inputs).save(prepared.task_folder)
    for purpose, count in zip(("calibration", "tuning", "gate"), rows, strict=True):
        write_samples(prepared.samples_file(purpose), [Sample(draw(random)) for _ in range(count)])
    return prepared


@dataclass
class Built:
    prepared: Prepared
    path: Path
    result: Quantized

    def __post_init__(self):
        self.model = onnx.load(self.path)
        self.nodes = {node.name: node for node in self.model.graph.node}
        self.operators = Counter(node.op_type for node in self.model.graph.node)
        self.constants = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.producer = {name: node for node in self.model.graph.node for name in node.output}

    def array(self, name):
        return numpy_helper.to_array(self.constants[name])

    def dequantizer(self, node, index=0):
        """The DequantizeLinear that feeds a node of a QDQ graph, if one does."""
        source = self.producer.get(self.nodes[node].input[index])
        return source if source and source.op_type == "DequantizeLinear" else None

    def scale_and_zero(self, node, index=0):
        return tuple(self.array(name) for name in self.dequantizer(node, index).input[1:])

    def error(self):
        """The mean relative error on the gate's rows."""
        task, execution = load_task(self.prepared.task_folder), self.result.execution
        rows = [task.encode(sample.inputs) for sample in self.prepared.gate()]
        expected = answer_all(OnnxEngine(self.prepared.model), task, rows, execution)
        actual = answer_all(open_engine(self.path, execution), task, rows, execution)
        return np.mean([task.distance(*pair) for pair in zip(expected, actual, strict=True)])


def context_for(folder, calibration=None, gate=None, **quantization):
    written = {
        "target": "CPU",
        "model": {"uri": "model.onnx"},
        "calibration": {"data": {"uri": "rows.npz"}, **(calibration or {})},
        "quantization": quantization,
        "gate": gate or {},
    }
    return Context(BuildSpec.model_validate(written, context=LOCAL), False, folder, Access(folder), None)


def build(prepared, calibration=None, gate=None, **quantization):
    folder = Path(tempfile.mkdtemp(dir=prepared.folder.parent))
    context, target = context_for(folder, calibration, gate, **quantization), load_target("CPU")
    target.check_build(context, "Tensors")
    target.check_model(context, prepared.model)
    target.calibrate(context, prepared, folder / "calibrated")
    result = target.quantize(context, prepared, folder / "calibrated", folder / "artifact")
    return Built(prepared, folder / "artifact" / "model.onnx", result)
