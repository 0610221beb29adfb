"""A compiled model on a Warboy, through furiosa-serving, and its float tail on the host.

These calls follow the vendor's source and type stubs, and have not run on a device.
"""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.targets.warboy.config import COMPILED, TAIL, read_config
from quantfleet_runtime.targets.warboy.devices import device_specification, what_to_check

_T = TypeVar("_T")

_CLOSE_SECONDS = 2


class WarboyEngine:
    """The vendor's runner is asynchronous. It gets a loop of its own, so that a call that blocks in
    the driver cannot stop the server from failing its probes."""

    def __init__(self, artifact: Path, processing_elements: int | None, devices: int, workers: int) -> None:
        try:
            from furiosa.serving import ServeAPI
        except (ImportError, RuntimeError) as error:  # RuntimeError: the driver's library is missing.
            raise Failure(
                Cause.TOOL_MISSING,
                f"Furiosa's runtime cannot be loaded ({error}); serve from a warboy image that "
                "`make images` built, or simulate the NPU (--simulate-npus, or the chart's simulateNPUs)",
            ) from error
        if not (artifact / COMPILED).is_file():
            raise Failure(Cause.ARTIFACT_REFUSED, f"the artifact has no {COMPILED}; build it again")
        self._config = read_config(artifact)
        self.inputs: Sequence[TensorSpec] = self._config.inputs
        self.outputs: Sequence[TensorSpec] = self._config.outputs
        self._device = self._config.head or self._config
        if self._config.head and not (artifact / TAIL).is_file():
            raise Failure(Cause.ARTIFACT_REFUSED, f"the artifact has no {TAIL}; build it again")
        # One thread each, because several batches are under way at once.
        self._tail = OnnxEngine(artifact / TAIL, threads=1) if self._config.head else None

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="warboy", daemon=True).start()
        device = device_specification(processing_elements, devices)
        self._api = ServeAPI()
        create = self._api.model("furiosart")
        try:
            location = str((artifact / COMPILED).resolve())
            self._model = self._call(create("model", location, npu_device=device, worker_num=workers))
            self._call(self._api.load())
        except Exception as error:  # The vendor's errors share no narrower base.
            raise Failure(
                Cause.DEVICE_UNAVAILABLE,
                f"the model cannot be loaded on {device}: {error}; {what_to_check()}",
            ) from error
        self._require_same("inputs", self._device.inputs, self._model.inputs)
        self._require_same("outputs", self._device.outputs, self._model.outputs)

    def _require_same(self, what: str, gated: Sequence[TensorSpec], compiled: Sequence[Any]) -> None:
        """Tensors go by position, so a model that differs would have them mixed up without a word."""
        grids = self._config.device_grids
        expected = [("uint8" if spec.name in grids else spec.dtype, spec.shape) for spec in gated]
        found = [(np.dtype(tensor.dtype.numpy).name, list(tensor.shape)) for tensor in compiled]
        if len(expected) != len(found) or not all(map(_fits, expected, found)):
            raise Failure(
                Cause.ARTIFACT_REFUSED,
                f"the compiled model's {what} are {found}, but the model that passed the gate has "
                f"{expected}; build it again with the compiler of the release that serves it",
            )

    def run(self, inputs: Tensors) -> Tensors:
        # A compiled model knows its tensors by position.
        converted = self._config.to_device(inputs)
        tensors = [np.ascontiguousarray(converted[spec.name]) for spec in self._device.inputs]
        returned = zip(self._device.outputs, self._call(self._model.predict(tensors)), strict=True)
        outputs = self._config.from_device({spec.name: tensor for spec, tensor in returned})
        if self._tail is None:
            return outputs
        known = inputs | outputs
        return self._tail.run({spec.name: known[spec.name] for spec in self._tail.inputs})

    def close(self) -> None:
        # The driver frees the device when the process ends, so a hung one is not waited for.
        with contextlib.suppress(Exception):
            asyncio.run_coroutine_threadsafe(self._api.unload(), self._loop).result(_CLOSE_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, call: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(_without_panics(call), self._loop).result()


def _fits(expected: tuple[str, list[int]], found: tuple[str, list[int]]) -> bool:
    (dtype, shape), (found_dtype, found_shape) = expected, found
    same_kind = (dtype, len(shape)) == (found_dtype, len(found_shape))
    return same_kind and all(size in (-1, real) for size, real in zip(shape, found_shape, strict=True))


async def _without_panics(call: Coroutine[Any, Any, _T]) -> _T:
    try:
        return await call
    except BaseException as error:
        # The SDK's native code raises PanicException, which is not an Exception.
        if type(error).__name__ == "PanicException":
            raise RuntimeError(f"Furiosa's runtime panicked: {error}") from error
        raise
