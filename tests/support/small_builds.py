"""Prepared folders around small ONNX graphs whose weights are written out, so no test needs torch."""

import io

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.prepared import Prepared, Provenance, SourcePin
from quantfleet_runtime.core.samples import Sample, write_samples
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks.settings import ImageSettings, TaskSettings

COLOURS = ["red", "green", "blue"]
SIDE = 8
node = helper.make_node


def graph(nodes, inputs, outputs, weights=None, opset=13):
    """`inputs` and `outputs` map names to shapes."""

    def values(shapes):
        return [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in shapes.items()]

    stored = [numpy_helper.from_array(np.asarray(w, np.float32), n) for n, w in (weights or {}).items()]
    body = helper.make_graph(nodes, "test", values(inputs), values(outputs), stored)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    return onnx.shape_inference.infer_shapes(model)


def colour_model(head=None, layout="NCHW"):
    """Names a picture's strongest colour, with a convolution, a residual and a linear head."""
    random = np.random.default_rng(0)
    first = random.normal(0, 0.01, (8, 3, 3, 3))
    first[:3, :, 1, 1] += np.eye(3)
    weights = {
        "w1": first,
        "b1": np.full(8, 1.0),
        "w2": random.normal(0, 0.01, (8, 8, 1, 1)),
        "head": 8 * np.eye(3, 8) if head is None else head,
        "bias": np.zeros(3),
    }
    last = layout == "NHWC"
    nodes = [
        *([node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2])] if last else []),
        node("Conv", ["planes" if last else "pixels", "w1", "b1"], ["c1"], pads=[1] * 4),
        node("Relu", ["c1"], ["r1"]),
        node("Conv", ["r1", "w2"], ["c2"]),
        node("Add", ["r1", "c2"], ["sum"]),
        node("GlobalAveragePool", ["sum"], ["pooled"]),
        node("Flatten", ["pooled"], ["features"]),
        node("Gemm", ["features", "head", "bias"], ["logits"], transB=1),
    ]
    shape = ["batch", SIDE, SIDE, 3] if last else ["batch", 3, SIDE, SIDE]
    return graph(nodes, {"pixels": shape}, {"logits": ["batch", 3]}, weights)


def pictures(count, seed, labelled=True):
    random = np.random.default_rng(seed)
    samples = []
    for row in range(count):
        pixels = random.integers(0, 150, (SIDE, SIDE, 3))
        pixels[..., row % 3] += random.integers(50, 106)
        file = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(file, "PNG")
        samples.append(Sample({"image": file.getvalue()}, row % 3 if labelled else None, f"{seed}-{row}.png"))
    return samples


def prepared_colours(folder, gate=None, model=None, layout="NCHW"):
    image = ImageSettings(
        input="pixels",
        height=SIDE,
        width=SIDE,
        resize=SIDE,
        layout=layout,
        scale=[2 / 255, 2.1 / 255, 1.9 / 255],
        offset=[-1, -1.05, -0.95],
    )
    settings = TaskSettings(task="ImageClassification", labels=COLOURS, outputs=["logits"], image=image)
    rows = {"calibration": pictures(24, 1), "tuning": pictures(24, 2), "gate": gate or pictures(200, 3)}
    return _prepared(folder, model or colour_model(layout=layout), settings, rows)


def prepared_tensors(folder, model, draw):
    """`draw(random, shape)` gives one row of the model's only input."""
    source = model.graph.input[0]
    shape = [dim.dim_value for dim in source.type.tensor_type.shape.dim[1:]]
    spec = TensorSpec(name=source.name, dtype="float32", shape=[-1, *shape])
    random = np.random.default_rng(0)
    rows = {
        purpose: [Sample({source.name: draw(random, (1, *shape)).astype(np.float32)}) for _ in range(count)]
        for purpose, count in {"calibration": 24, "tuning": 8, "gate": 200}.items()
    }
    return _prepared(folder, model, TaskSettings(task="Tensors", tensors=[spec]), rows)


def _prepared(folder, model, settings, rows):
    prepared = Prepared(folder)
    settings.save(prepared.task_folder)
    onnx.save(model, str(prepared.model))
    for purpose, samples in rows.items():
        write_samples(prepared.samples_file(purpose), samples)
    pins = {
        field: SourcePin(uri=field, content="sha256:" + "0" * 64) for field in ("model", "calibration.data")
    }
    prepared.provenance_file.write_text(Provenance(sources=pins).as_json())
    return prepared


def context(scratch, target="CPU", simulate=False, calibration=None, **sections):
    manifest = {
        "target": target,
        "model": {"uri": "model"},
        "calibration": {"data": {"uri": "data"}, **(calibration or {})},
        **sections,
    }
    scratch.mkdir(parents=True)
    spec = BuildSpec.model_validate(manifest, context=LOCAL)
    return Context(spec, simulate, scratch, Access(scratch), lambda step, inputs, output, produce: produce())
