"""A request's way through preprocessing and the batcher, whichever protocol it came by."""

import asyncio
import base64
import re
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.serving.batcher import Batcher
from quantfleet_runtime.serving.errors import invalid, too_large
from quantfleet_runtime.serving.model import Model
from quantfleet_runtime.serving.signature import Signature
from quantfleet_runtime.tasks.base import Encoded
from quantfleet_runtime.tensors import Tensors, rows_of

_LOOKS_LIKE_BASE64 = re.compile(rb"data:|[A-Za-z0-9+/]{48}")
"""No image format starts this way."""


class Inference:
    def __init__(self, model: Model, batcher: Batcher, pool: Executor, pool_size: int) -> None:
        self.signature = Signature(model)
        self._model = model
        self._batcher = batcher
        self._pool = pool
        # Enough to have the next batch ready for every worker. It bounds the memory of preprocessed
        # samples, and how far one large request can get ahead of the others.
        self._window = 2 * max(model.workers * batcher.batch_size, pool_size)
        self._prepared = asyncio.Semaphore(self._window)

    async def infer(self, inputs: Tensors, wanted: Sequence[str] = ()) -> Tensors:
        signature = self.signature
        for_task = signature.is_for_task(inputs)
        if for_task:
            signature.check_task_inputs(inputs)
        else:
            inputs = signature.checked_tensors(inputs)
        if wanted:
            signature.check_outputs(wanted, for_task=for_task)
        outputs = await (self._answer_samples(inputs) if for_task else self._run_tensors(inputs))
        return {name: outputs[name] for name in wanted} if wanted else outputs

    def _run_tensors(self, inputs: Tensors) -> Awaitable[Tensors]:
        if not self._model.has_batch_axis or rows_of(inputs) <= self._batcher.batch_size:
            return self._batcher.submit(inputs)
        return self._run_in_parts(inputs)

    async def _run_in_parts(self, inputs: Tensors) -> Tensors:
        size = self._batcher.batch_size

        def run(index: int) -> Awaitable[Tensors]:
            return self._batcher.submit({n: t[index * size : (index + 1) * size] for n, t in inputs.items()})

        parts = await _each(run, -(-rows_of(inputs) // size), 2 * self._model.workers)
        try:
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        except ValueError:
            raise invalid("this model's outputs for several rows cannot be joined; send one row") from None

    async def _answer_samples(self, inputs: Tensors) -> Tensors:
        columns = {name: tensor.ravel().tolist() for name, tensor in inputs.items()}
        count = len(next(iter(columns.values())))
        loop, task = asyncio.get_running_loop(), self._model.task

        async def answer(index: int) -> Tensors:
            sample = {name: column[index] for name, column in columns.items()}
            async with self._prepared:
                where = f"element {index}: " if count > 1 else ""
                encoded = await loop.run_in_executor(self._pool, self._encode, sample, where)
                outputs: Tensors = await self._batcher.submit(
                    encoded.tensors, lambda rows: task.decode(encoded, rows).outputs
                )
            return outputs

        if count == 1:
            return {name: tensor[None] for name, tensor in (await answer(0)).items()}
        answers = await _each(answer, count, self._window)
        return {name: np.stack([outputs[name] for outputs in answers]) for name in answers[0]}

    def _encode(self, sample: dict[str, Any], where: str) -> Encoded:
        try:
            if "image" in sample:
                sample["image"] = _image_file(sample["image"])
            return self._model.task.encode(sample)
        except Failure as failure:
            refuse = too_large if failure.cause is Cause.LIMIT_EXCEEDED else invalid
            raise refuse(where + failure.message) from None


def _image_file(value: str | bytes) -> bytes:
    """JSON carries images as base64, and some clients send the same text as binary data."""
    if isinstance(value, bytes) and not _LOOKS_LIKE_BASE64.match(value):
        return value
    text = value if isinstance(value, bytes) else value.encode(errors="replace")
    if text.startswith(b"data:"):
        text = text.partition(b",")[2]
    try:
        return base64.b64decode(text.translate(None, b" \r\n"), validate=True)
    except ValueError:
        raise Failure(Cause.INVALID_DATA, "an image in JSON must be the file's bytes in base64") from None


async def _each(run: Callable[[int], Awaitable[Tensors]], count: int, at_once: int) -> list[Tensors]:
    """`run` for every index, a few at a time. The first error withdraws the rest."""
    results: list[Tensors] = [{}] * count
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
    return results
