"""OpenVINO on the CPU. It reads the same ONNX files as ONNX Runtime."""

import os
import sys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.core.tensors import Tensors, TensorSpec

_TELEMETRY = "openvino_telemetry"
_KEPT_KERNELS = 256
"""It compiles kernels for each batch size, and by default keeps hundreds of megabytes of them."""
_SETTINGS = {
    "CPU_RUNTIME_CACHE_CAPACITY": _KEPT_KERNELS,
    # Left to itself, it computes in bfloat16 and rounds more activations on the CPUs that are fast at that.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    # A container's limit says how many CPUs, and not which.
    "ENABLE_CPU_PINNING": False,
    "ENABLE_HYPER_THREADING": True,
}


def is_installed() -> bool:
    return find_spec("openvino") is not None


def require_installed() -> None:
    if not is_installed():
        raise Failure(
            Cause.TOOL_MISSING,
            "OpenVINO is not installed: QuantFleet brings it only on Linux for x86-64, with Python 3.11 or "
            "later. Use such a machine, or build with quantization.engine: ONNXRuntime",
        )


class OpenVinoEngine:
    def __init__(
        self, model: Path, threads: int | None = None, workers: int = 1, *, profiled: bool = False
    ) -> None:
        """`workers` calls run at once, each on `threads`."""
        core = _core()
        parallel = {"NUM_STREAMS": workers, "INFERENCE_NUM_THREADS": workers * (threads or cpu_limit())}
        try:
            graph = core.read_model(model)
            self._compiled = core.compile_model(graph, "CPU", _SETTINGS | parallel | {"PERF_COUNT": profiled})
        except RuntimeError as error:
            raise Failure(
                Cause.INVALID_MODEL, f"OpenVINO cannot load {model.name}: {_brief(error)}"
            ) from error
        self.inputs: Sequence[TensorSpec] = [_spec(port) for port in graph.inputs]
        self.outputs: Sequence[TensorSpec] = [_spec(port) for port in graph.outputs]

    def run(self, inputs: Tensors) -> Tensors:
        self._infer(request := self._compiled.create_infer_request(), inputs)
        outputs = request.results
        return {spec.name: outputs[place] for place, spec in enumerate(self.outputs)}

    def profile(self, inputs: Tensors, runs: int) -> list[Any]:
        """The mean time of each kernel, where the engine is `profiled`."""
        request = self._compiled.create_infer_request()
        for _ in range(runs):
            self._infer(request, inputs)
        return [kernel for kernel in request.profiling_info if kernel.status.name == "EXECUTED"]

    def _infer(self, request: Any, inputs: Tensors) -> None:
        # Not `infer`: on one thread it swallows errors, and the process may crash later.
        try:
            request.start_async([inputs[spec.name] for spec in self.inputs])
            request.wait()
        except RuntimeError as error:
            raise RuntimeError(_brief(error)) from error


@cache
def _core() -> Any:
    require_installed()
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_KEPT_KERNELS))
    # Importing OpenVINO sends an event to Google Analytics, unless it cannot import its telemetry.
    loaded = sys.modules.get(_TELEMETRY)
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        import openvino
    finally:
        del sys.modules[_TELEMETRY]
        if loaded:
            sys.modules[_TELEMETRY] = loaded
    return openvino.Core()


def _spec(port: Any) -> TensorSpec:
    # A tensor collects the names of those merged into it. Its node keeps the one that the file declares.
    name = port.get_node().get_friendly_name().removesuffix("/sink_port_0")
    shape = port.get_partial_shape()
    sizes = [size.get_length() if size.is_static else -1 for size in shape] if shape.rank.is_static else []
    return TensorSpec(name=name, dtype=port.get_element_type().to_dtype().name, shape=sizes)


def _brief(error: RuntimeError) -> str:
    """Without the chain of source files that the error passed through."""
    lines = (line.strip() for line in str(error).splitlines())
    return " ".join(line for line in lines if line and not line.startswith("Exception from "))[:500]
