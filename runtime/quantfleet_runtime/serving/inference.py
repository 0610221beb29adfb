"""A request's way through preprocessing and the batcher, whichever protocol it came by."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar

from quantfleet_runtime.core.tensors import Tensors, collate, rows_of
from quantfleet_runtime.serving.batcher import Batcher
from quantfleet_runtime.serving.budget import Holding
from quantfleet_runtime.serving.codec import DTYPES, bytes_of
from quantfleet_runtime.serving.errors import invalid
from quantfleet_runtime.serving.model import Model
from quantfleet_runtime.serving.observer import Observer
from quantfleet_runtime.serving.preprocessor import Preprocessor
from quantfleet_runtime.serving.selection import EVERYTHING, Selection, Wanted
from quantfleet_runtime.serving.signature import Signature
from quantfleet_runtime.tasks.base import Answer

_T = TypeVar("_T")

_PREPARED_SAMPLES = 64
"""Bounds the memory of samples that have been preprocessed and wait for a worker."""
_ITEM_BYTES = {dtype.name: dtype.itemsize for dtype in DTYPES.values()}
_KNOWN_SHAPES = 4096
_ANSWER_BYTES = 1 << 10
"""The objects of one answer, without their values."""


class Inference:
    def __init__(
        self, model: Model, batcher: Batcher, preprocessor: Preprocessor, observer: Observer, limited: bool
    ) -> None:
        self.signature = Signature(model)
        self._selection = Selection(model.task, self.signature)
        self._model = model
        self._batcher = batcher
        self._preprocessor = preprocessor
        self._observer = observer
        self._limited = limited
        self._least_row_bytes = sum(
            math.prod(abs(size) for size in spec.shape[model.has_batch_axis :])
            * _ITEM_BYTES.get(spec.dtype, 1)
            for spec in model.engine.outputs
        )
        self._row_bytes: dict[Hashable, int] = {}
        """By the shapes of the inputs, the least that a row's outputs took, if the model declares less."""
        # Enough to have the next batch ready for every worker. One request may have no more under way,
        # or it would keep the others waiting.
        self._window = 2 * max(model.workers * batcher.batch_size, preprocessor.threads)
        self._prepared = asyncio.Semaphore(max(self._window, _PREPARED_SAMPLES))

    async def infer(self, inputs: Tensors, memory: Holding, wanted: Wanted = EVERYTHING) -> Tensors:
        """Outputs go into `memory`, since a small request may have a large answer."""
        signature = self.signature
        for_task = signature.is_for_task(inputs)
        if for_task:
            signature.check_task_inputs(inputs)
        else:
            inputs = signature.checked_tensors(inputs)
        self._selection.check(wanted, rows_of(inputs) if for_task else 0, for_task=for_task)
        if for_task:
            answers = await self._answer_samples(inputs, memory, self._selection.options(wanted))
            return self._selection.of_answers(answers, wanted)
        try:
            outputs = await self._run_tensors(inputs, memory)
        except asyncio.CancelledError:
            self._batcher.free_withdrawn()
            raise
        self._observer.see_tensors(inputs, outputs)
        return self._selection.of_tensors(outputs, wanted, has_batch_axis=self._model.has_batch_axis)

    async def answer(self, inputs: Tensors, memory: Holding) -> list[Answer]:
        """For the task's own inputs."""
        self.signature.check_task_inputs(inputs)
        return await self._answer_samples(inputs, memory, {})

    async def _run_tensors(self, inputs: Tensors, memory: Holding) -> Tensors:
        batched = self._model.has_batch_axis
        rows = rows_of(inputs) if batched else 1
        in_parts = rows > self._batcher.batch_size
        if not self._limited:
            return await (self._run_in_parts(inputs) if in_parts else self._batcher.submit(inputs))
        # Before the run, or the workers could fill the memory faster than the event loop refuses.
        copies = 2 if in_parts else 1
        shapes = tuple(tensor.shape[batched:] for tensor in inputs.values())
        expected = rows * self._row_bytes.get(shapes, self._least_row_bytes)
        memory.take(copies * expected)
        outputs = await (self._run_in_parts(inputs) if in_parts else self._batcher.submit(inputs))
        if (size := bytes_of(outputs)) > expected:
            # Where the values decide an output's size, one caller's must not be charged to the next.
            if len(self._row_bytes) < _KNOWN_SHAPES:
                self._row_bytes.setdefault(shapes, size // rows)
            memory.take(size - expected)
        elif shapes in self._row_bytes:
            self._row_bytes[shapes] = size // rows
        return outputs

    async def _run_in_parts(self, inputs: Tensors) -> Tensors:
        size = self._batcher.batch_size

        def run(index: int) -> Awaitable[Tensors]:
            return self._batcher.submit({n: t[index * size : (index + 1) * size] for n, t in inputs.items()})

        parts = await _each(run, -(-rows_of(inputs) // size), 2 * self._model.workers)
        try:
            return collate(parts, {})
        except ValueError:
            raise invalid("this model's outputs for several rows cannot be joined; send one row") from None

    async def _answer_samples(self, inputs: Tensors, memory: Holding, options: Tensors) -> list[Answer]:
        columns = {name: tensor.ravel().tolist() for name, tensor in inputs.items()}
        count = len(next(iter(columns.values())))
        observed = self._observer.pick(count)
        first: list[int] = []

        async def answer(index: int) -> Answer:
            sample = {name: column[index] for name, column in columns.items()} | options
            where = f"element {index}: " if count > 1 else ""
            decode = self._observer.decode if index == observed else self._model.task.decode
            try:
                async with self._prepared:
                    found = await self._preprocessor.answer(sample, where, decode)
            except asyncio.CancelledError:
                sample.clear()  # It may still wait for the preprocessor, or be with the batcher.
                self._batcher.free_withdrawn()
                raise
            if self._limited:
                # The first answer stands for all. Detections and entities may make a later one larger.
                size = 2 * bytes_of(found.outputs) + getattr(found.detail, "nbytes", 0) + _ANSWER_BYTES
                if not first:
                    first.append(size)
                    memory.take(count * size)
                elif size > first[0]:
                    memory.take(size - first[0])
            return found

        return [await answer(0)] if count == 1 else await _each(answer, count, self._window)


async def _each(run: Callable[[int], Awaitable[_T]], count: int, at_once: int) -> list[_T]:
    """`run` for every index, a few at a time. The first error withdraws the rest."""
    results: dict[int, _T] = {}
    remaining = iter(range(count))

    async def lane() -> None:
        for index in remaining:
            results[index] = await run(index)

    lanes = [asyncio.create_task(lane()) for _ in range(min(count, at_once))]
    try:
        await asyncio.gather(*lanes)
    finally:
        for task in lanes:
            task.cancel()
    return [results[index] for index in range(count)]
