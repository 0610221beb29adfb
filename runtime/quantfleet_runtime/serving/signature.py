"""What a model takes and gives, and whether a request fits it."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.tensors import Tensors, TensorSpec, as_declared, batch_first, moved
from quantfleet_runtime.serving.codec import DTYPES, datatype_of
from quantfleet_runtime.serving.errors import invalid, too_large
from quantfleet_runtime.serving.model import Model

MAX_ROWS = 65_536

_CARRIED = {dtype.name for dtype in DTYPES.values()}


class Signature:
    """A request holds either the task's inputs (text, image) or the model's own tensors, never both."""

    def __init__(self, model: Model) -> None:
        task, settings, engine = model.task, model.task.settings, model.engine
        for spec in (*engine.inputs, *engine.outputs):
            if spec.dtype not in _CARRIED:
                raise Failure(
                    Cause.UNSUPPORTED_MODEL,
                    f"the model's {spec.name} is a {spec.dtype}, which the inference protocol cannot carry; "
                    "export the model with plain tensors at its edges (for scikit-learn, zipmap=False)",
                )
        self._has_batch_axis = model.has_batch_axis
        self._batch_axes = settings.batch_axes or {}
        self.task_inputs = {spec.name: spec for spec in task.inputs}
        optional = (*task.needs.optional_roles, *task.options)
        self.required = [name for name in self.task_inputs if name not in optional]
        self.answering_outputs = settings.outputs
        self.task_outputs = {spec.name: spec for spec in task.outputs}
        self.tensor_inputs = {spec.name: self._for_callers(spec) for spec in engine.inputs}
        self.tensor_outputs = {spec.name: self._for_callers(spec) for spec in engine.outputs}
        self._dtypes = {spec.name: np.dtype(spec.dtype) for spec in engine.inputs}
        text = settings.text
        self._max_tokens = {spec.name: text.max_length for spec in text.inputs} if text else {}

    def _for_callers(self, spec: TensorSpec) -> TensorSpec:
        shape = [-1, *spec.shape[1:]] if self._has_batch_axis else spec.shape
        return spec.model_copy(update={"shape": moved(shape, 0, self._batch_axes.get(spec.name, 0))})

    def describe(self) -> dict[str, list[dict[str, Any]]]:
        return {
            "inputs": [_describe(s) for s in (*self.task_inputs.values(), *self.tensor_inputs.values())],
            "outputs": [_describe(s) for s in (*self.task_outputs.values(), *self.tensor_outputs.values())],
        }

    def is_for_task(self, inputs: Tensors) -> bool:
        # A graph's own input may be named `image` too; the datatype tells them apart.
        return any(name in self.task_inputs and tensor.dtype.kind == "O" for name, tensor in inputs.items())

    def check_task_inputs(self, inputs: Tensors) -> None:
        if not set(self.required) <= inputs.keys() <= self.task_inputs.keys():
            raise self.wrong_inputs(inputs)
        for name, tensor in inputs.items():
            if tensor.dtype.kind != "O" or tensor.shape[1:] not in ((), (1,)):
                raise invalid(f"input {name!r} must be BYTES of shape [N] or [N, 1]")
        _check_rows({tensor.size for tensor in inputs.values()})

    def checked_tensors(self, inputs: Tensors) -> Tensors:
        """In the model's order, as the engine takes them."""
        if inputs.keys() != self.tensor_inputs.keys():
            raise self.wrong_inputs(inputs)
        tensors = {name: self._checked(spec, inputs[name]) for name, spec in self.tensor_inputs.items()}
        tensors = batch_first(tensors, self._batch_axes)
        # Attention takes memory by the square of the length, so a small request could take all of the pod's.
        for name, tensor in tensors.items():
            if (most := self._max_tokens.get(name)) and tensor.ndim > 1 and tensor.shape[1] > most:
                raise too_large(f"input {name!r} has rows of over {most} tokens; truncate them")
        if self._has_batch_axis:
            _check_rows({len(tensor) for tensor in tensors.values()})
        return tensors

    def callers_layout(self, outputs: Tensors) -> Tensors:
        return as_declared(outputs, self._batch_axes)

    def _checked(self, spec: TensorSpec, tensor: NDArray[Any]) -> NDArray[Any]:
        dtype = self._dtypes[spec.name]
        if tensor.dtype != dtype:
            raise invalid(
                f"input {spec.name!r} must be {datatype_of(dtype)}, not {datatype_of(tensor.dtype)}"
            )
        # ONNX Runtime describes a scalar and a tensor of unknown rank alike, so it judges those itself.
        if spec.shape and not _fits(tensor.shape, spec.shape):
            raise invalid(f"input {spec.name!r} must have shape {spec.shape}, not {list(tensor.shape)}")
        if dtype.kind != "O":
            return tensor
        try:
            texts = [value.decode() if isinstance(value, bytes) else value for value in tensor.flat]
        except UnicodeDecodeError:
            raise invalid(f"input {spec.name!r} must hold UTF-8 text") from None
        return np.array(texts, object).reshape(tensor.shape)

    def wrong_inputs(self, given: Collection[str]) -> Exception:
        optional = [name for name in self.task_inputs if name not in self.required]
        ways = [f"the tensors {', '.join(self.tensor_inputs)}"]
        if self.required:
            ways.insert(0, ", ".join(self.required) + "".join(f" (and optionally {n})" for n in optional))
        return invalid(f"this model takes {', or '.join(ways)}; the request has {', '.join(given) or 'none'}")

    def check_outputs(self, wanted: Sequence[str], *, for_task: bool) -> None:
        available = self.task_outputs if for_task else self.tensor_outputs
        for name in wanted:
            if name not in available:
                raise invalid(f"these inputs give no output {name!r}; they give {', '.join(available)}")


def _fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    return len(shape) == len(declared) and all(d in (-1, n) for n, d in zip(shape, declared, strict=True))


def _check_rows(counts: set[int]) -> None:
    if len(counts) != 1 or 0 in counts:
        raise invalid("every input must have the same number of rows, and at least one")
    if max(counts) > MAX_ROWS:
        raise too_large(f"the request has over {MAX_ROWS} rows; send fewer at a time")


def _describe(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": datatype_of(np.dtype(spec.dtype)), "shape": spec.shape}
