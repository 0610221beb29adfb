"""Which operators really run in integers.

The file cannot tell: an engine fuses some Q/DQ pairs into integer kernels and computes the rest in
float. Its profiler names the kernels that ran.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import onnxruntime

from quantfleet_runtime.core.engine import session_options
from quantfleet_runtime.core.openvino_engine import OpenVinoEngine
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.quantization.outcome import OperatorUse

_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "FakeQuantize", "Reorder"}
_WEIGHTS_ONLY = {"MatMulNBits", "GatherBlockQuantized", "QEmbedLayerNormalization"}
# The profile omits weights that a kernel has packed, so these show float inputs alone.
_INTEGER_INSIDE = {"DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_QUANTIZED_TYPES = {"int8", "uint8", "int16", "uint16"}
_FLOAT_TYPES = {"float", "float16", "double"}
_BY_PRECISION = {"i8": "integer", "u8": "integer", "f32": "float"}


def profile_operators(
    model: Path, session_config: Mapping[str, str], row: Tensors, scratch: Path
) -> list[OperatorUse]:
    options = session_options(session_config, threads=1)
    options.enable_profiling = True
    options.profile_file_prefix = str(scratch / "profile")
    session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    sizes = [value.shape[0] for value in session.get_inputs() if value.shape]
    rows = max([1, *(size for size in sizes if isinstance(size, int))])
    for _ in range(3):
        session.run(None, {name: tensor.repeat(rows, axis=0) for name, tensor in row.items()})
    events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)

    fastest: dict[tuple[str, str], dict[str, Any]] = {}
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            node = (event["name"], event["args"].get("node_index", ""))
            fastest[node] = min(event, fastest.get(node, event), key=lambda run: run["dur"])
    return _summed([(e["args"]["op_name"], _arithmetic(e["args"]), e["dur"]) for e in fastest.values()])


def profile_openvino(model: Path, row: Tensors) -> list[OperatorUse]:
    engine = OpenVinoEngine(model, threads=1, profiled=True)
    rows = max([1, *(spec.shape[0] for spec in engine.inputs if spec.shape)])
    kernels = []
    for kernel in engine.profile({name: tensor.repeat(rows, axis=0) for name, tensor in row.items()}, runs=3):
        precision = kernel.exec_type.rpartition("_")[2].lower()
        arithmetic = (
            "conversion" if kernel.node_type in _CONVERSIONS else _BY_PRECISION.get(precision, "indices")
        )
        kernels.append((kernel.node_type, arithmetic, kernel.real_time // timedelta(microseconds=1)))
    return _summed(kernels)


def _summed(kernels: Sequence[tuple[str, str, int]]) -> list[OperatorUse]:
    """Each kernel is its operator, its arithmetic and its microseconds."""
    counts: Counter[tuple[str, Any]] = Counter()
    times: Counter[tuple[str, Any]] = Counter()
    for op_type, arithmetic, spent in kernels:
        counts[op_type, arithmetic] += 1
        times[op_type, arithmetic] += spent
    total = max(1, times.total())
    return [
        OperatorUse(
            op_type=op_type,
            arithmetic=arithmetic,
            count=counts[op_type, arithmetic],
            time_percent=round(100 * spent / total, 1),
        )
        for (op_type, arithmetic), spent in times.most_common()
    ]


def _arithmetic(kernel: Mapping[str, Any]) -> str:
    name = kernel["op_name"]
    inputs, outputs = (
        {dtype for tensor in kernel.get(side, ()) for dtype in tensor}
        for side in ("input_type_shape", "output_type_shape")
    )
    if name in _CONVERSIONS:
        return "conversion"
    if name in _WEIGHTS_ONLY:
        return "weights only"
    if name in _INTEGER_INSIDE or (inputs & _QUANTIZED_TYPES and name != "Shape"):
        return "integer"
    return "float" if outputs & _FLOAT_TYPES else "indices"
