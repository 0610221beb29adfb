"""A small network in the manner of EfficientNet, whose channels differ a hundredfold in size."""

import numpy as np

from tests.support.small_builds import graph, node

WIDTH = 12


def activation(kind, source, result):
    if kind in ("Relu", "Tanh"):
        return [node(kind, [source], [result])]
    return [node(kind, [source], [f"{result}/gate"]), node("Mul", [source, f"{result}/gate"], [result])]


def uneven_network(kind="Sigmoid"):
    """`kind` is the activation, or the gate that a tensor is multiplied by: Sigmoid gives SiLU."""
    random = np.random.default_rng(0)
    sizes = np.array([100.0] + [1.0] * (WIDTH - 1)).reshape(-1, 1, 1, 1)
    weights = {
        "stem.w": random.normal(0, 0.2, (WIDTH, 3, 3, 3)) * sizes,
        "stem.b": random.normal(0, 0.3, WIDTH),
        "depthwise.w": random.normal(0, 0.4, (WIDTH, 1, 3, 3)) / sizes,
        "excite.w": random.normal(0, 0.3, (WIDTH, WIDTH, 1, 1)),
        "project.w": random.normal(0, 0.4, (WIDTH, WIDTH, 1, 1)),
        "branch.w": random.normal(0, 0.3, (WIDTH, WIDTH // 3, 1, 1)),
        "head.w": random.normal(0, 1, (WIDTH, 16)),
    }
    nodes = [
        node("Conv", ["x", "stem.w", "stem.b"], ["stem"], pads=[1] * 4),
        *activation(kind, "stem", "first"),
        node("Conv", ["first", "depthwise.w"], ["depthwise"], group=WIDTH, pads=[1] * 4),
        *activation(kind, "depthwise", "second"),
        node("GlobalAveragePool", ["second"], ["squeezed"]),
        node("Conv", ["squeezed", "excite.w"], ["excite"]),
        node("Sigmoid", ["excite"], ["weights"]),
        node("Mul", ["weights", "second"], ["excited"]),
        node("Conv", ["excited", "project.w"], ["project"]),
        node("Conv", ["project", "branch.w"], ["branch"], group=3),
        node("Add", ["project", "branch"], ["sum"]),
        node("GlobalAveragePool", ["sum"], ["pooled"]),
        node("Flatten", ["pooled"], ["features"]),
        node("Gemm", ["features", "head.w"], ["y"]),
    ]
    return graph(nodes, {"x": ["batch", 3, 8, 8]}, {"y": ["batch", 16]}, weights)


def draw(random, shape=(1, 3, 8, 8)):
    return (random.normal(size=shape) + random.normal(size=(*shape[:2], 1, 1))).astype(np.float32)
