"""When prepared pictures reach the batcher."""

import asyncio
import threading
from pathlib import Path
from types import SimpleNamespace

from quantfleet_runtime.serving.budget import Budget
from quantfleet_runtime.serving.preprocessor import Preprocessor
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.settings import ImageSettings, TaskSettings
from tests.serving.artifacts import picture

SMALL = picture("red", "JPEG")


def events(files):
    """With all files queued: `p` as a picture is prepared, and `b` as one reaches the batcher."""
    image = ImageSettings(input="x", height=8, width=8, resize=8, scale=[1] * 3, offset=[0] * 3, fast=True)
    task, seen, queued = (
        create_task(TaskSettings(task="ImageClassification", image=image), Path()),
        [],
        threading.Event(),
    )
    encode = task.encode

    def noted(inputs):
        queued.wait()
        seen.append("p")
        return encode(inputs)

    async def run():
        def add_sample(tensors, decode, future):
            seen.append("b")
            future.get_loop().call_soon_threadsafe(future.set_result, None)

        preprocessor = Preprocessor(task, SimpleNamespace(add_sample=add_sample), 1, Budget(30))
        futures = [preprocessor.answer({"image": file}, "", task.decode) for file in files]
        queued.set()
        await asyncio.wait_for(asyncio.gather(*futures, return_exceptions=True), 30)
        preprocessor.stop()

    task.encode = noted
    asyncio.run(run())
    return "".join(seen)


def test_pictures_go_together_only_behind_a_longer_queue():
    assert events([SMALL] * 2) == "pbpb"
    assert events([SMALL] * 8) == "ppppbbbb" + "ppbb" + "pbpb"


def test_no_picture_waits_for_one_that_may_take_long():
    for slow in (picture("red", "PNG"), picture("red", "JPEG", (4000, 3000))):
        assert events([SMALL, slow, *[SMALL] * 8]).startswith("pbpbpp")


def test_a_refused_picture_holds_back_no_other():
    assert events([SMALL, SMALL[:-9], b"\0", *[SMALL] * 5]).count("b") == 6
