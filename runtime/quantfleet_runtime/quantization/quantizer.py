"""Applies one recipe with ONNX Runtime's quantizers.

They are used directly: `quantize_static` would calibrate again, and write beside the float model.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import load_external_data_for_model
from onnxruntime.quantization import QuantType
from onnxruntime.quantization.calibrate import CalibrationMethod, TensorData, TensorsData
from onnxruntime.quantization.quant_utils import QuantizationMode, add_infer_metadata, update_opset_version

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.calibration import Statistics
from quantfleet_runtime.calibration.methods import Range
from quantfleet_runtime.models.optimizer import save
from quantfleet_runtime.quantization import bias_correction, for_openvino, rewrites, stem
from quantfleet_runtime.quantization.graph import FloatGraph, array_of, dims_of, name_of, operand, tensors_of
from quantfleet_runtime.quantization.learned_weights import Weights
from quantfleet_runtime.quantization.overrides import channel_settings
from quantfleet_runtime.quantization.recipe import Recipe
from quantfleet_runtime.quantization.rewrites import Rewritten
from quantfleet_runtime.quantization.selection import select
from quantfleet_runtime.quantization.whole_weights import IntegerQuantizer, QdqQuantizer

_TYPES = {
    "Int4": QuantType.QInt4,
    "UInt4": QuantType.QUInt4,
    "Int8": QuantType.QInt8,
    "UInt8": QuantType.QUInt8,
    "Int16": QuantType.QInt16,
    "UInt16": QuantType.QUInt16,
    "Float8": QuantType.QFLOAT8E4M3FN,
}
_BLOCK_SIZE = 32
_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level.
# The quantizer scales float8 by a tensor's deviation over that of the type's values. This ratio, the
# type's deviation over its largest value, makes that scale span the calibrated range.
_FLOAT8_SPREAD = 100.06 / 448
_INT32_LIMIT = np.iinfo(np.int32).max


def rewritten(graph: FloatGraph, recipe: Recipe, statistics: Statistics) -> Rewritten:
    nodes = select(graph, recipe, statistics)
    # An outlier's mean comes from a few tokens, and correcting for it would shift all the others.
    means = {
        name: tensor.means
        for name, tensor in statistics.tensors.items()
        if tensor.means.size and not rewrites.has_outliers(tensor.channels)
    }
    draft = Rewritten(graph.model.clone(), set(map(name_of, nodes)), {}, means)
    if recipe.static:
        touched = {name for node in nodes for name in tensors_of(node)}
        draft.ranges = statistics.ranges(recipe.method, recipe.symmetric, recipe.percentile, only=touched)
    if recipe.options.smoothing:
        rewrites.smooth(draft, statistics)
    return draft


def quantize(
    graph: FloatGraph, recipe: Recipe, statistics: Statistics, path: Path, learned: Weights | None = None
) -> list[str]:
    """Writes the quantized model, and returns warnings."""
    draft, options = rewritten(graph, recipe, statistics), recipe.options
    for node in draft.nodes():
        if learned and node.name in learned:
            operand(node, 1).const_value = ir.tensor(learned[name_of(node)])
    overridden = [override.tensor for override in options.overrides or ()]
    if recipe.has_fast_convolutions:
        stem.fold_pixels(draft, spared=overridden)
    if options.weight_type == "Int8" and not options.reduce_range:
        rewrites.unshare(draft, spared=overridden)
    layers = bias_correction.correctable(draft, static=recipe.static) if options.bias_correction else []
    # The correction takes a weight's scales to lie along its outputs.
    axes = {o.tensor: o.axis for o in options.overrides or () if o.axis is not None}
    layers = [layer for layer in layers if axes.get(layer.weight, layer.output_axis) == layer.output_axis]
    quantizer = _blockwise if recipe.blockwise else _static if recipe.static else _dynamic
    try:
        with _quietly():
            model = ir.from_proto(quantizer(draft, recipe, graph.path.parent))
    except (Failure, MemoryError, OSError):
        raise
    except Exception as error:  # The quantizers raise whatever they meet.
        raise Failure(
            Cause.QUANTIZATION_FAILED,
            f'quantization: ONNX Runtime cannot apply the recipe "{recipe.name}" to this model: {error}; '
            "change the options, or exclude the node that it names",
        ) from error
    _require_overrides_applied(model.graph, recipe)
    bias_correction.correct(model.graph, layers)
    if recipe.on_openvino:
        for_openvino.adapt(model)
    save(model, path)
    return _bias_warnings(model.graph)


def _as_proto(draft: Rewritten, folder: Path) -> onnx.ModelProto:
    """With all its weights in memory, and no note of their shapes, which the quantizers change."""
    for weight in draft.model.graph.initializers.values():
        weight.type = weight.shape = None
    model = ir.to_proto(draft.model)
    load_external_data_for_model(model, str(folder))
    return model


def _static(draft: Rewritten, recipe: Recipe, folder: Path) -> onnx.ModelProto:
    options, overrides = recipe.options, _overrides(draft, recipe)
    rewrites.separate_biases(draft, spared=overrides)
    rewrites.untie(draft, spared=overrides)
    if options.format == "QDQ":
        rewrites.isolate(draft, spared=overrides)
    model, selected, ranges = _as_proto(draft, folder), draft.selected, draft.ranges
    arguments = _arguments(recipe, selected)
    arguments["extra_options"] |= {
        "ActivationSymmetric": recipe.symmetric,
        "TensorQuantOverrides": overrides,
        "ForceQuantizeNoInputCheck": bool(options.force_quantize),
        "OpTypesToExcludeOutputQuantization": rewrites.FLOAT_OUTPUT_TYPES,
        # ONNX has a float8 bias only in its own operators.
        "QuantizeBias": options.weight_type != "Float8",
        # Dropping a Relu is sound only where quantization itself cuts off at zero.
        "QDQKeepRemovableActivations": options.weight_type == "Float8" or bool(overrides),
    }
    if options.per_channel:
        arguments["extra_options"]["WeightSymmetric"] = True
    model = update_opset_version(model, arguments["weight_qType"], arguments["activation_qType"], overrides)
    model = _with_channel_opset(model) if options.per_channel and options.format == "QDQ" else model
    dtype = _declare_floats(model, ranges)
    data = {
        name: TensorData(
            lowest=np.array(low, dtype),
            highest=np.array(high, dtype),
            avg=np.array(0, dtype),
            std=np.array(max(-low, high, 1e-4) * _FLOAT8_SPREAD, dtype),
        )
        for name, (low, high) in ranges.items()
    }
    arguments["tensors_range"] = TensorsData(CalibrationMethod.MinMax, data)
    add_infer_metadata(model)
    if options.format == "QDQ":
        return _run(QdqQuantizer(model, **arguments))
    return _run(IntegerQuantizer(model, mode=QuantizationMode.QLinearOps, static=True, **arguments))


def _dynamic(draft: Rewritten, recipe: Recipe, folder: Path) -> onnx.ModelProto:
    # The quantizer first turns each Gemm into a MatMul and an Add.
    arguments = _arguments(recipe, draft.selected | {f"{name}_MatMul" for name in draft.selected})
    arguments["op_types_to_quantize"].append("MatMul")
    arguments["extra_options"] |= {"MatMulConstBOnly": True, "EnableSubgraph": bool(recipe.options.subgraphs)}
    model = update_opset_version(_as_proto(draft, folder), arguments["weight_qType"])
    add_infer_metadata(model)
    return _run(
        IntegerQuantizer(
            model, mode=QuantizationMode.IntegerOps, static=False, tensors_range=None, **arguments
        )
    )


def _blockwise(draft: Rewritten, recipe: Recipe, folder: Path) -> onnx.ModelProto:
    # Importing it configures logging, so it waits until `_quietly` is in force.
    from onnxruntime.quantization import matmul_nbits_quantizer

    matmul_nbits_quantizer.logger.setLevel(logging.ERROR)
    symmetric = recipe.options.symmetric_weights
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        _as_proto(draft, folder),
        block_size=_BLOCK_SIZE,
        is_symmetric=recipe.options.weight_type == "Int4" if symmetric is None else symmetric,
        accuracy_level=_INT8_ARITHMETIC,
        nodes_to_exclude=[
            node.name for node in draft.model.graph.all_nodes() if node.name not in draft.selected
        ],
    )
    quantizer.process()
    quantized: onnx.ModelProto = quantizer.model.model
    return quantized


def _arguments(recipe: Recipe, selected: set[str]) -> dict[str, Any]:
    options = recipe.options
    return {
        "per_channel": bool(options.per_channel),
        "reduce_range": bool(options.reduce_range),
        "weight_qType": _TYPES[options.weight_type or "Int8"],
        "activation_qType": _TYPES[options.activation_type or "UInt8"],
        "nodes_to_quantize": selected,
        "nodes_to_exclude": [],
        "op_types_to_quantize": list(options.operator_types or ()),
        "extra_options": {
            "WeightSymmetric": options.symmetric_weights,
            "MinimumRealRange": options.min_real_range,
            # Type inference stops at ONNX Runtime's fused operators.
            "DefaultTensorType": onnx.TensorProto.FLOAT,
        },
    }


def _run(quantizer: Any) -> onnx.ModelProto:
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    model: onnx.ModelProto = quantizer.model.model
    return model


def _with_channel_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """DequantizeLinear got its axis in opset 13."""
    version = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return model if version >= 13 else onnx.version_converter.convert_version(model, 13)


def _declare_floats(model: onnx.ModelProto, ranges: dict[str, Range]) -> "np.dtype[Any]":
    """The quantizer skips a tensor of unknown type. Whatever has a range is a float."""
    graph = model.graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.input, *graph.output)}
    half = onnx.TensorProto.FLOAT16
    element = half if any(types.get(name) == half for name in ranges) else onnx.TensorProto.FLOAT
    graph.value_info.extend(
        onnx.helper.make_tensor_value_info(name, element, None) for name in ranges if name not in types
    )
    return onnx.helper.tensor_dtype_to_np_dtype(element)


def _overrides(draft: Rewritten, recipe: Recipe) -> dict[str, list[dict[str, Any]]]:
    quantized: set[str] = set()
    for node in draft.nodes():
        writes_floats = recipe.options.format == "QDQ" and node.op_type in rewrites.FLOAT_OUTPUT_TYPES
        quantized.update(map(name_of, node.inputs) if writes_floats else tensors_of(node))
    found, shapes = {}, {name: dims_of(weight) for name, weight in draft.model.graph.initializers.items()}
    for override in recipe.options.overrides or ():
        if override.tensor not in quantized:
            raise Failure(
                Cause.UNSUPPORTED_OPTIONS,
                f'quantization.overrides: "{override.tensor}" stays in float, so its override would do '
                "nothing; add the operator that reads it to operatorTypes, or remove the override",
            )
        found[override.tensor] = channel_settings(
            override, recipe.options, shapes.get(override.tensor), _TYPES
        )
    return found


def _require_overrides_applied(quantized: ir.Graph, recipe: Recipe) -> None:
    for override in recipe.options.overrides or ():
        if f"{override.tensor}_scale" not in quantized.initializers:
            raise Failure(
                Cause.UNSUPPORTED_OPTIONS,
                f'quantization.overrides: "{override.tensor}" takes its scale from the tensor that it is '
                "computed from, so its override would do nothing; override that tensor in its place",
            )


def _bias_warnings(quantized: ir.Graph) -> list[str]:
    """A bias is held in int32 at the product of two scales, and may not fit. The quantizer then clips it,
    or coarsens the weights until it just fits: either way it ends at the type's limit."""
    peaks = {
        name.removesuffix("_quantized"): np.abs(array_of(value).astype(np.int64)).max()
        for name, value in quantized.initializers.items()
        if value.dtype == ir.DataType.INT32 and name.endswith("_quantized")
    }
    full = [name for name, peak in peaks.items() if peak > _INT32_LIMIT * 0.999]
    if not full:
        return []
    clipped = any(peaks[name] >= _INT32_LIMIT for name in full)
    return [
        f"{len(full)} of the biases overflowed int32 (the first is {full[0]}), "
        + ("and were clipped" if clipped else "so their weights were quantized more coarsely")
        + "; if accuracy suffers, set quantization.minRealRange or exclude those nodes"
    ]


@contextmanager
def _quietly() -> Iterator[None]:
    """The quantizers write advice for their own callers to the root logger, and configure it if it has
    no handler."""
    root, handler = logging.getLogger(), logging.NullHandler()

    def is_ours(record: logging.LogRecord) -> bool:
        return "onnxruntime" not in record.pathname

    root.addHandler(handler)
    root.addFilter(is_ours)
    try:
        yield
    finally:
        root.removeFilter(is_ours)
        root.removeHandler(handler)
