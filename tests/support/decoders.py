"""Tiny networks with random weights that end as vision models do. Each takes pictures of 8 by 8 as "x"."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIDE = 8
CLASSES = 3
BINS = 16


class Network:
    """A tensor is named for its operator and its place, unless it is given a name."""

    def __init__(self, batch="batch", opset=13):
        self._random, self._opset = np.random.default_rng(0), opset
        self.nodes, self._weights = [], []
        self.inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 3, SIDE, SIDE])]
        self.features = self("Relu", self.layer("x", 8, inputs=3), name="features")

    def __call__(self, op_type, *sources, name=None, results=1, **attributes):
        name = name or f"{op_type}{len(self.nodes)}"
        names = [name] if results == 1 else [f"{name}.{index}" for index in range(results)]
        sources = [source if isinstance(source, str) else self._constant(source) for source in sources]
        self.nodes.append(helper.make_node(op_type, sources, names, f"/{name}", **attributes))
        return name if results == 1 else names

    def _constant(self, values):
        values = np.asarray(values)
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        self._weights.append(numpy_helper.from_array(values, f"constant{len(self._weights)}"))
        return self._weights[-1].name

    def layer(self, source, channels, name=None, inputs=8, stride=1):
        weight, bias = (self._random.normal(0, 0.5, shape) for shape in ((channels, inputs, 1, 1), channels))
        return self("Conv", source, weight, bias, name=name, strides=[stride] * 2)

    def model(self, *outputs):
        graph = helper.make_graph(self.nodes, "test", self.inputs, [], self._weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self._opset)], ir_version=8)
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        for name in outputs:
            model.graph.output.append(next(value for value in inferred if value.name == name))
        return model


def _cells(side):
    """Of shape [side, side, 2]."""
    return np.stack(np.meshgrid(np.arange(side), np.arange(side)), -1).astype(float)


def with_anchors():
    """As YOLOv5: two levels, each with a grid, two anchors and objectness."""
    net, levels, width = Network(), [], 5 + CLASSES
    for stride in (1, 2):
        side = SIDE // stride
        raw = net.layer(net.features, 2 * width, f"level{stride}", stride=stride)
        rows = net("Transpose", net("Reshape", raw, [-1, 2, width, side, side]), perm=[0, 1, 3, 4, 2])
        centre, size, scores = net("Split", net("Sigmoid", rows), [2, 2, width - 4], axis=4, results=3)
        centre = net("Mul", net("Add", net("Mul", centre, 2.0), _cells(side) - 0.5), 80.0 * stride)
        size = net("Mul", net("Pow", size, 2.0), np.reshape([40.0, 52.0, 64.0, 120.0], (2, 1, 1, 2)))
        levels.append(net("Reshape", net("Concat", centre, size, scores, axis=4), [0, 2 * side**2, width]))
    return net.model(net("Concat", *levels, axis=1, name="found"))


def _distributions(net):
    """As YOLOv8: boxes and scores, each of shape [batch, channels, cells]."""
    both = net(
        "Concat", net.layer("features", 4 * BINS, "sides"), net.layer("features", CLASSES, "kinds"), axis=1
    )
    rows = net("Reshape", both, [0, 4 * BINS + CLASSES, SIDE**2], name="rows")
    sides, logits = net("Split", rows, [4 * BINS, CLASSES], axis=1, results=2)
    bins = net("Transpose", net("Reshape", sides, [0, 4, BINS, SIDE**2]), perm=[0, 2, 1, 3])
    mean = net("Conv", net("Softmax", bins, axis=1), np.arange(float(BINS)).reshape(1, BINS, 1, 1))
    before, after = net("Split", net("Reshape", mean, [0, 4, SIDE**2]), [2, 2], axis=1, results=2)
    cells = _cells(SIDE).reshape(-1, 2).T + 0.5
    corners = net("Concat", net("Sub", cells, before), net("Add", cells, after), axis=1)
    return net("Mul", corners, 32.0), net("Sigmoid", logits)


def with_distributions():
    net = Network()
    return net.model(net("Concat", *_distributions(net), axis=1, name="found"))


def with_keypoints():
    net = Network()
    points = net("Reshape", net.layer("features", 6, "points"), [0, 2, 3, SIDE**2])
    place, seen = net("Split", points, [2, 1], axis=2, results=2)
    place = net("Mul", net("Add", place, _cells(SIDE).reshape(-1, 2).T), 32.0)
    points = net("Reshape", net("Concat", place, net("Sigmoid", seen), axis=2), [0, 6, SIDE**2])
    return net.model(net("Concat", *_distributions(net), points, axis=1, name="found"))


def with_masks():
    net = Network()
    weights = net("Reshape", net.layer("features", 4, "weights"), [0, 4, SIDE**2])
    raw = net.layer("features", 4)
    prototypes = net("Mul", raw, net("Sigmoid", raw), name="prototypes")
    return net.model(net("Concat", *_distributions(net), weights, axis=1, name="found"), prototypes)


def with_suppression():
    """Its outputs have as many rows as it finds, and one is of integers."""
    net = Network(batch=1)
    boxes, scores = _distributions(net)
    boxes = net("Transpose", boxes, perm=[0, 2, 1])
    kept = net("NonMaxSuppression", boxes, scores, [4], [0.5], [0.1], name="kept")
    return net.model(net("Gather", boxes, net("Gather", kept, 2, axis=1), axis=1, name="boxes"), kept)


def with_best_cells():
    """As CenterNet: the highest of the cells that are higher than their neighbours."""
    net = Network()
    heat = net("Sigmoid", net.layer("features", 1, "heat"))
    peaks = net("Equal", heat, net("MaxPool", heat, kernel_shape=[3, 3], pads=[1] * 4))
    scores = net("Flatten", net("Where", peaks, heat, 0.0))
    return net.model(*net("TopK", scores, [5], name="best", results=2))


def with_a_branch():
    """The branches read a tensor and a constant from outside themselves."""
    net = Network(batch=1)
    raw = net.layer("features", 2, "raw")
    factor = net("Identity", 3.0)

    def branch(op_type):
        result = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, [1, 2, SIDE, SIDE])
        return helper.make_graph([helper.make_node(op_type, [raw, factor], [op_type])], op_type, [], [result])

    any_found = net("Greater", net("ReduceMax", raw, keepdims=0), 0.0)
    return net.model(net("If", any_found, then_branch=branch("Mul"), else_branch=branch("Add"), name="y"))


def with_a_computed_grid():
    """No join, and a grid that follows the shape of a tensor that stays on the NPU."""
    net = Network()
    width = net("Cast", net("Gather", net("Shape", "features"), 3), to=TensorProto.FLOAT)
    grid = net("Range", 0.0, width, 1.0)
    centres = net("Add", net("Sigmoid", net.layer("features", 2, "offsets")), grid, name="centres")
    return net.model(centres, net("Sigmoid", net.layer("features", CLASSES), name="scores"))


def with_the_pictures_size():
    """A second input, of integers, that only the decoder reads."""
    net = Network()
    net.inputs.append(helper.make_tensor_value_info("size", TensorProto.INT64, ["batch", 2]))
    size = net("Reshape", net("Cast", "size", to=TensorProto.FLOAT), [0, 2, 1, 1])
    return net.model(net("Mul", net("Sigmoid", net.layer("features", 2, "raw")), size, name="centres"))


def at_opset_11():
    """Softmax flattens the later axes there, and no longer does in 13."""
    net = Network(opset=11)
    scores = net("Softmax", net.layer("features", CLASSES, "kinds"), axis=1)
    return net.model(net("Concat", net.layer("features", 4, "sides"), scores, axis=1, name="found"))


def classifier():
    net = Network()
    branches = net("Concat", net.layer("features", 4), net.layer("features", 4), axis=1)
    pooled = net("Flatten", net("GlobalAveragePool", branches))
    logits = net("Add", net("MatMul", pooled, np.linspace(-1, 1, 48).reshape(8, 6)), np.arange(6.0))
    return net.model(net("Softmax", logits))


def encoder():
    net = Network()
    branches = net("Concat", net.layer("features", 4), net.layer("features", 4), axis=1)
    pooled = net("Flatten", net("GlobalAveragePool", branches))
    return net.model(net("Div", pooled, net("ReduceL2", pooled, axes=[1])))


def upscaler():
    net = Network()
    larger = net("DepthToSpace", net("Concat", "features", net.layer("features", 4), axis=1), blocksize=2)
    return net.model(
        net("Add", net("Mul", net("Tanh", larger), 127.0), np.reshape([104.0, 117, 123], (3, 1, 1)))
    )


def denoiser():
    net = Network()
    return net.model(net("Clip", net("Sub", "x", net.layer("features", 3)), 0.0, 1.0))


def two_stages():
    """A learned layer follows the choice of cells."""
    net = Network(batch=1)
    chosen = net("NonZero", net("Relu", net.layer("features", 1), name="heat"))
    places = net("Cast", net("Transpose", chosen), to=TensorProto.FLOAT)
    return net.model(
        net("ReduceSum", net("MatMul", places, np.linspace(0, 1, 8).reshape(4, 2)), [0], name="y")
    )
