"""Runs the server on the real furiosa-serving. Only `furiosa.native_runtime`, which needs the driver, is
replaced: by a module that follows its type stubs and runs the "compiled" file on ONNX Runtime,
as if for batches of two."""

import asyncio
import json
import sys
import types
from pathlib import Path

import numpy as np
import onnxruntime

from tests.serving import launch

CONTROLS = Path(sys.argv[2])


class PanicException(BaseException):
    pass


def note(**event):
    with (CONTROLS / "device").open("a") as log:
        print(json.dumps(event), file=log)


def described(tensors):
    types_of = {"tensor(float)": np.dtype("float32"), "tensor(uint8)": np.dtype("uint8")}
    return lambda: [
        types.SimpleNamespace(shape=(2, *t.shape[1:]), dtype=types.SimpleNamespace(numpy=types_of[t.type]))
        for t in tensors
    ]


class Runner:
    def __init__(self, compiled):
        self._session = onnxruntime.InferenceSession(compiled, providers=["CPUExecutionProvider"])
        self._in_flight = 0
        self.model = types.SimpleNamespace(
            inputs=described(self._session.get_inputs()), outputs=described(self._session.get_outputs())
        )

    async def run(self, inputs):
        self._in_flight += 1
        note(in_flight=self._in_flight)
        while (CONTROLS / "hang").exists():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        self._in_flight -= 1
        if (CONTROLS / "fail").exists():
            raise PanicException("called `Result::unwrap()` on an `Err` value")
        names = [described.name for described in self._session.get_inputs()]
        return self._session.run(None, dict(zip(names, inputs, strict=True)))

    async def close(self):
        note(closed=True)


async def create_runner(model, *, device=None, worker_num=None, batch_size=None, compiler_config=None):
    if (CONTROLS / "busy").exists():
        raise RuntimeError("device busy")
    note(device=device, worker_num=worker_num)
    return Runner(model)


if __name__ == "__main__":
    native = sys.modules["furiosa.native_runtime"] = types.ModuleType("furiosa.native_runtime")
    vars(native).update(dict.fromkeys(("__version__", "__git_short_hash__", "__build_timestamp__"), "0"))
    vars(native).update(dict.fromkeys(("Tensor", "TensorArray", "TensorDesc"), object))
    vars(native).update(Runner=Runner, create_runner=create_runner)
    launch.main(*sys.argv[1:])
