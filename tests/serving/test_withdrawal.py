"""A request that is withdrawn has left the budget, so no queue may keep what it sent."""

import asyncio
import threading
import weakref

import numpy as np
import pytest

from quantfleet_api.spec.server import Server
from quantfleet_runtime.serving.batcher import Batcher
from quantfleet_runtime.serving.budget import Budget, Holding
from quantfleet_runtime.serving.inference import Inference
from quantfleet_runtime.serving.metrics import Metrics
from quantfleet_runtime.serving.model import open_model
from quantfleet_runtime.serving.observer import Observer
from quantfleet_runtime.serving.preprocessor import Preprocessor
from tests.serving import artifacts

PICTURE = artifacts.picture("red")


async def until(happened):
    async with asyncio.timeout(30):
        while not happened():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("way", ["infer", "answer"])
@pytest.mark.parametrize("stuck", ["preprocessing", "the model"])
def test_a_sample_that_waits_behind_a_long_one_is_freed_at_once(tmp_path, way, stuck):
    model = open_model(artifacts.colours(tmp_path), simulate=False, options=Server(workers=1))
    encode, held, busy, over = model.task.encode, [], threading.Event(), threading.Event()

    class File(bytes):
        def __init__(self, _):
            self.witness = np.zeros(1)  # Bytes take no weak reference.
            held.append(weakref.ref(self.witness))

    def hang_in(step):
        if step == stuck:
            busy.set()
            over.wait()

    def watched_encode(sample):
        hang_in("preprocessing")
        encoded = encode(sample)
        if isinstance(sample["image"], File):
            held.append(weakref.ref(encoded.tensors["pixels"]))
        return encoded

    def watched_run(tensors):
        hang_in("the model")
        return model.run(tensors)

    async def run():
        budget = Budget(30)
        batcher = Batcher(model, watched_run, 1, Metrics("m", "r"), lambda: None)
        preprocessor = Preprocessor(model.task, batcher, 1, budget)
        inference = Inference(model, batcher, preprocessor, Observer(model, "m", "r"), limited=False)

        def send(file):
            inputs = {"image": np.fromiter([file], object)}
            return asyncio.create_task(getattr(inference, way)(inputs, Holding(budget)))

        try:
            first = send(PICTURE)
            await until(busy.is_set)
            second = send(File(PICTURE))
            await asyncio.sleep(0)
            await until(lambda: stuck == "preprocessing" or batcher._queue)
            assert any(reference() is not None for reference in held)
            second.cancel()
            del second
            await until(lambda: all(reference() is None for reference in held))
            over.set()
            assert await first
        finally:
            over.set()
            preprocessor.stop()
            batcher.stop()

    model.task.encode = watched_encode
    asyncio.run(run())
