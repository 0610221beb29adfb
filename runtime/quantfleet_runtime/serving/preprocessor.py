"""Threads that turn text and images into tensors, and pass them straight on to the batcher.

An executor would go back through the event loop in between, and next to a running model each
change of thread starts on cold caches.
"""

import asyncio
import base64
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.images import measure_image
from quantfleet_runtime.core.jpeg import stored_size
from quantfleet_runtime.core.memory import return_freed_memory
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving.batcher import Batcher
from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.delivery import Delivery
from quantfleet_runtime.serving.errors import RequestError, invalid, too_large
from quantfleet_runtime.tasks.base import Answer, Encoded, Task
from quantfleet_runtime.tasks.pixels import fitting_bytes

_LOOKS_LIKE_BASE64 = re.compile(rb"data:|[A-Za-z0-9+/]{48}")
"""No image format starts this way."""
_GROUP_SAMPLES = 6
_GROUP_PIXELS = 9_000_000
"""Four JPEGs of 1080p."""

_Decode = Callable[[Encoded, Tensors], Answer]
_Job = tuple[dict[str, Any], str, "asyncio.Future[Answer]", _Decode]


class _Group:
    """Prepared samples that go to the batcher together, so that the worker and the event loop wake once."""

    def __init__(self) -> None:
        self.samples: list[Callable[[], None]] = []
        self.pixels = 0

    def expect(self, file: bytes) -> None:
        """No sample waits for a picture that may take long."""
        pixels = size[0] * size[1] if (size := stored_size(file)) else _GROUP_PIXELS
        if self.pixels + pixels > _GROUP_PIXELS:
            self.hand_over()
        self.pixels += pixels

    def hand_over(self) -> None:
        for add in self.samples:
            add()
        self.samples, self.pixels = [], 0


class Preprocessor:
    def __init__(self, task: Task, batcher: Batcher, threads: int, budget: Budget) -> None:
        self._budget = budget
        self.threads = threads
        self._task = task
        self._batcher = batcher
        self._loop = asyncio.get_running_loop()
        self._delivery = Delivery()
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        if task.settings.image:
            return_freed_memory()  # Its thresholds also keep each picture from faulting in fresh pages.
        self._started = [
            threading.Thread(target=self._work, name=f"preprocess-{n}", daemon=True)
            for n in range(threads if task.inputs else 0)
        ]
        for thread in self._started:
            thread.start()

    def answer(self, sample: dict[str, Any], where: str, decode: _Decode) -> "asyncio.Future[Answer]":
        """Cancel it to withdraw. `where` starts the message if the sample is refused."""
        future = self._loop.create_future()
        self._jobs.put((sample, where, future, decode))
        return future

    def stop(self) -> None:
        for _ in self._started:
            self._jobs.put(None)
        for thread in self._started:
            thread.join(1)

    def _work(self) -> None:
        group = _Group()
        while job := self._next(group):
            if not job[2].done():
                self._prepare(group, *job)
            del job  # Or an idle thread would keep a request's bytes.
        group.hand_over()

    def _next(self, group: _Group) -> _Job | None:
        """A group grows only while a longer queue waits for each thread, so an idle server adds no wait."""
        if group.pixels and len(group.samples) < min(_GROUP_SAMPLES, self._jobs.qsize() // self.threads):
            with suppress(Empty):
                return self._jobs.get_nowait()
        group.hand_over()
        return self._jobs.get()

    def _prepare(
        self,
        group: _Group,
        sample: dict[str, Any],
        where: str,
        future: "asyncio.Future[Answer]",
        decode: _Decode,
    ) -> None:
        try:
            encoded = self._encode(group, sample, where)
            group.samples.append(
                partial(self._batcher.add_sample, encoded.tensors, partial(decode, encoded), future)
            )
        except BaseException as error:  # A tokenizer's panic is no Exception, and must not end the thread.
            self._delivery.send([(future, explain(error, sample, where))])

    def _encode(self, group: _Group, sample: dict[str, Any], where: str) -> Encoded:
        task = self._task
        if not (image := task.settings.image):
            return encode(task, sample)
        file = _image_file(sample["image"])
        group.expect(file)
        if self._budget.limit is None:
            return task.encode(sample | {"image": file})
        size, needs = measure_image(file)
        what = f"{where}an image of {size[0]} x {size[1]} pixels"
        with self._budget.work(needs + fitting_bytes(size, image), 2 * len(file), what, "scale it down"):
            return task.encode(sample | {"image": file})


def encode(task: Task, sample: dict[str, Any]) -> Encoded:
    return task.encode(sample | {"image": _image_file(sample["image"])} if "image" in sample else sample)


def explain(error: BaseException, sample: dict[str, Any], where: str) -> Exception:
    """A `RequestError` if the sample is at fault."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, Failure):
        return (too_large if error.cause is Cause.LIMIT_EXCEEDED else invalid)(where + error.message)
    if "image" in sample and not isinstance(error, MemoryError):
        # The self-check proves this code on good images, and decoders fail on bad ones in many ways.
        return invalid(f"{where}the image is damaged ({error})")
    return error if isinstance(error, Exception) else RuntimeError(type(error).__name__)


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
