"""What runs a model. The gate and the server open the same engine with the same options."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import onnxruntime

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.cpus import cpu_limit
from quantfleet_runtime.core.openvino_engine import OpenVinoEngine
from quantfleet_runtime.core.saturation import for_this_cpu
from quantfleet_runtime.core.tensors import Tensors, TensorSpec

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


class Engine(Protocol):
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]

    def run(self, inputs: Tensors) -> Tensors:
        """Blocks, and may be called from several threads at once."""


class OnnxEngine:
    """ONNX Runtime on the CPU: the CPU target, the float reference, and an NPU's simulation."""

    def __init__(
        self, model: Path, session_config: Mapping[str, str] | None = None, threads: int | None = None
    ) -> None:
        options = session_options(session_config or {}, threads)
        try:
            self._session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise Failure(Cause.INVALID_MODEL, f"ONNX Runtime cannot load {model.name}: {error}") from error
        self.inputs: Sequence[TensorSpec] = [_spec(arg) for arg in self._session.get_inputs()]
        self.outputs: Sequence[TensorSpec] = [_spec(arg) for arg in self._session.get_outputs()]
        self._output_names = [output.name for output in self.outputs]

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._output_names, self._session.run(self._output_names, inputs), strict=True))


def open_engine(model: Path, execution: Execution, threads: int | None = None, workers: int = 1) -> Engine:
    """For `workers` calls at once, each on `threads`."""
    if execution.engine == "OpenVINO":
        return OpenVinoEngine(model, threads, workers)
    return OnnxEngine(model, execution.session_config, threads)


def session_options(config: Mapping[str, str], threads: int | None = None) -> "onnxruntime.SessionOptions":
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or cpu_limit()
    options.log_severity_level = 4  # Errors arrive as exceptions too.
    # Spinning threads burn the container's CPU quota while they wait.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key, value in for_this_cpu(config).items():
        options.add_session_config_entry(key, value)
    return options


def _spec(arg: "onnxruntime.NodeArg") -> TensorSpec:
    element = arg.type.removeprefix("tensor(").removesuffix(")")
    shape = [size if isinstance(size, int) else -1 for size in arg.shape]
    return TensorSpec(name=arg.name, dtype=_DTYPES.get(element, element), shape=shape)
