"""What Warboy cannot take, refused before anything slow. Runs without Furiosa's SDK."""

from pathlib import Path

import onnx

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.quantization.dataflow import Dataflow, Nodes
from quantfleet_runtime.quantization.recipe import EQUALIZED
from quantfleet_runtime.quantization.tail import CONTROL_FLOW, DATA_DEPENDENT_SHAPES
from quantfleet_runtime.targets.warboy.calibration import calibrator_of
from quantfleet_runtime.targets.warboy.cut import crossing, host_nodes
from quantfleet_runtime.targets.warboy.graph import MAX_OPSET, shape_of
from quantfleet_runtime.targets.warboy.recipes import REMEDIES

_TASKS = ("ImageClassification", "ImageEmbedding", "ObjectDetection", "Tensors")
_MAX_BYTES = 2**31 - 1
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


def check_build(spec: BuildSpec, task: str) -> None:
    if task not in _TASKS:
        raise Failure(
            Cause.UNSUPPORTED_MODEL,
            f"target: Warboy runs vision models, and this is a {task} model: furiosa-quantizer cannot take "
            "its integer token inputs. Use target: CPU",
        )
    if options := [name for name in spec.quantization.cpu_options() if name not in REMEDIES]:
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"quantization.{options[0]}: furiosa-quantizer turns every layer into INT8 and has no such "
            "option; remove it, or use target: CPU",
        )
    if spec.warboy.calibrator == "Furiosa" and spec.calibration.method in ("Auto", "MovingAverage"):
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"warboy.calibrator: Furiosa's calibrator has no method {spec.calibration.method}; set "
            "calibration.method to MinMax, Entropy, Percentile, MSE or SQNR, or remove warboy.calibrator",
        )
    if (spec.warboy.uint8_pixel_outputs or spec.warboy.pixel_outputs) and task != "Tensors":
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"{_pixel_field(spec)}: the outputs of an {task} model are scores, not pixels; remove it",
        )
    equalized = spec.quantization.equalization in EQUALIZED
    if (equalized or spec.quantization.tuned_ranges) and calibrator_of(spec) == "Furiosa":
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f"quantization.{'equalization' if equalized else 'tunedRanges'}: needs statistics that "
            "Furiosa's calibrator does not give; set warboy.calibrator to QuantFleet",
        )


def check_model(spec: BuildSpec, path: Path) -> None:
    model = onnx.load(str(path), load_external_data=False)
    if sum(file.stat().st_size for file in path.parent.iterdir() if file.is_file()) > _MAX_BYTES:
        raise _refusal("Furiosa's tools take no model over 2 GB; use target: CPU")
    _check_operators(model)
    flow = Dataflow(model.graph)
    head = _head(spec, flow)
    for name, value in flow.inputs.items():
        if not flow.readers[name] or flow.readers[name] & head:
            _check_input(spec, value)
    names = [str(value.name) for value in model.graph.output]
    if unknown := [name for name in spec.warboy.pixel_outputs or () if name not in names]:
        raise Failure(
            Cause.INVALID_SPEC,
            f'warboy.pixelOutputs: the model has no output "{unknown[0]}" (it has: {", ".join(names)})',
        )
    for value in model.graph.output:
        is_image = len(shape_of(value)) == 4 and value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        if value.name in spec.warboy.as_pixels(names) and not is_image:
            raise Failure(
                Cause.UNSUPPORTED_OPTIONS,
                f'{_pixel_field(spec)}: the output "{value.name}" is not an image; name only those that are '
                "in warboy.pixelOutputs",
            )


def _pixel_field(spec: BuildSpec) -> str:
    return "warboy.pixelOutputs" if spec.warboy.pixel_outputs else "warboy.uint8PixelOutputs"


def _check_operators(model: onnx.ModelProto) -> None:
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset > MAX_OPSET:
        raise _refusal(
            f"it uses ONNX opset {opset}, and furiosa-optimizer reads {MAX_OPSET} at most; export it at "
            f"opset {MAX_OPSET} (torch.onnx.export with dynamo=False)"
        )
    for node in model.graph.node:
        if node.domain not in ("", "ai.onnx"):
            raise _refusal(f"{node.domain}.{node.op_type} is not a standard ONNX operator; export it without")
        if node.op_type in _QUANTIZED:
            raise _refusal("it is quantized already; give the float model")


def _head(spec: BuildSpec, flow: Dataflow) -> Nodes:
    """The nodes that are left to the NPU, if it can take them."""
    host = host_nodes(spec.warboy, flow)
    head = flow.upstream(flow.producers(crossing(flow, host)))
    for place in sorted(head):
        op_type = flow.nodes[place].op_type
        if op_type in CONTROL_FLOW:
            problem, fix = f"tensors inside its {op_type} cannot be calibrated", "export it unrolled"
        elif op_type in DATA_DEPENDENT_SHAPES and place in flow.active:
            problem, fix = f"the shape of its {op_type}'s result depends on the data", "use target: CPU"
        else:
            continue
        if place in host_nodes(spec.warboy.model_copy(update={"cut_at": None}), flow):
            fix = "remove warboy.cutAt, so that it runs on the host"
        elif read := [name for name in flow.reads[place] if name in flow.data and name in flow.producer]:
            fix += f', or leave it and the layers after it to the host with warboy.cutAt: ["{read[0]}"]'
        raise _refusal(f"{problem}; {fix}")
    return head


def _check_input(spec: BuildSpec, value: onnx.ValueInfoProto) -> None:
    element, shape = value.type.tensor_type.elem_type, shape_of(value)
    if element != onnx.TensorProto.FLOAT:
        raise _refusal(
            f'its input "{value.name}" is {onnx.TensorProto.DataType.Name(element).lower()}, and '
            "furiosa-quantizer calibrates float32 inputs only; export it with float32 inputs"
        )
    if not shape or -1 in shape[1:]:
        raise _refusal(
            f'its input "{value.name}" has the shape {shape}, and the compiler needs a fixed size on every '
            "axis but the batch; export it at the size that you will serve"
        )
    if shape[0] != -1 and (shape[0], spec.warboy.batch_size) != (1, 1):
        raise _refusal(
            f'its input "{value.name}" has a fixed batch size of {shape[0]}, and warboy.batchSize is '
            f"{spec.warboy.batch_size}; export it with a dynamic batch axis"
        )
    if spec.warboy.uint8_input and len(shape) != 4:
        raise Failure(
            Cause.UNSUPPORTED_OPTIONS,
            f'warboy.uint8Input: the input "{value.name}" is not a batch of images; remove it',
        )


def _refusal(reason: str) -> Failure:
    return Failure(Cause.UNSUPPORTED_MODEL, f"model: Warboy cannot take this model: {reason}")
