"""A server's checks and answers for a caller in the same process, with no event loop and no queue."""

import base64
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.server import Server
from quantfleet_runtime.core.artifact import read_info
from quantfleet_runtime.core.tensors import Tensors, rows_of
from quantfleet_runtime.serving import plain
from quantfleet_runtime.serving.errors import RequestError, Status, invalid
from quantfleet_runtime.serving.model import open_model
from quantfleet_runtime.serving.preprocessor import encode, explain
from quantfleet_runtime.serving.selection import Selection, Wanted
from quantfleet_runtime.serving.signature import Signature
from quantfleet_runtime.tasks import self_check
from quantfleet_runtime.tasks.base import Encoded
from quantfleet_runtime.tasks.evaluation import answer_each


class Predictor:
    def __init__(self, artifact: Path, simulate: bool, tolerance: float) -> None:
        if read_info(artifact).summary.language_model:
            message = f"{artifact} holds a language model; run `quantfleet serve`, and use an OpenAI client"
            raise Failure(Cause.ARTIFACT_REFUSED, message)
        self._model = model = open_model(artifact, simulate=simulate, options=Server())
        with ExitStack() as refused:
            refused.callback(model.close)
            self_check.verify(artifact, model.task, model.run, tolerance)
            model.confirm_batch_axis()
            self._signature = Signature(model)
            self._selection = Selection(model.task, self._signature)
            self.close = refused.pop_all().close

    def predict(self, given: Mapping[str, Any]) -> Any:
        signature = self._signature
        try:
            request = self._read(given)
            wanted = request.wanted
            if not signature.is_for_task(request.inputs):
                self._selection.check(wanted, 0, for_task=False)
                return signature.callers_layout(self._run(signature.checked_tensors(request.inputs)))
            signature.check_task_inputs(request.inputs)
            self._selection.check(wanted, rows_of(request.inputs), for_task=True)
            return json.loads(plain.write_answer(request, self._answer(request.inputs, wanted), signature))
        except RequestError as error:
            cause = Cause.LIMIT_EXCEEDED if error.status is Status.TOO_LARGE else Cause.INVALID_DATA
            raise Failure(cause, error.message) from None

    def _read(self, given: Mapping[str, Any]) -> plain.PlainRequest:
        """Arrays are taken as they are. All else goes through the server's own reader of JSON."""
        if given.keys() == self._signature.tensor_inputs.keys() and all(
            isinstance(value, np.ndarray) for value in given.values()
        ):
            return plain.PlainRequest(
                {name: t.astype(object) if t.dtype.kind in "SU" else t for name, t in given.items()}
            )
        if "image" in given and "image" in self._signature.task_inputs:
            given = {**given, "image": _as_base64(given["image"])}
        return plain.read_json(json.dumps(given, default=_as_list).encode(), self._signature, sys.maxsize)

    def _answer(self, inputs: Tensors, wanted: Wanted) -> Tensors:
        model = self._model
        encoded = self._encoded(inputs, self._selection.options(wanted))
        answers = list(answer_each(model.engine, model.task, encoded, model.info.execution))
        return self._selection.of_answers(answers, wanted)

    def _encoded(self, inputs: Tensors, options: Tensors) -> Iterator[Encoded]:
        rows = list(zip(*(tensor.ravel().tolist() for tensor in inputs.values()), strict=True))
        for index, row in enumerate(rows):
            sample = dict(zip(inputs, row, strict=True)) | options
            try:
                yield encode(self._model.task, sample)
            except Exception as error:
                raise explain(error, sample, f"element {index}: " if len(rows) > 1 else "") from None

    def _run(self, inputs: Tensors) -> Tensors:
        model = self._model
        try:
            if model.independent_rows or not model.has_batch_axis:
                return model.run(inputs)
            rows = range(rows_of(inputs))
            parts = [model.run({name: t[row : row + 1] for name, t in inputs.items()}) for row in rows]
            return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        except Exception as error:  # Engines' errors share no narrower base.
            if model.runs_known_input():
                raise invalid(f"the model cannot run on these tensors: {error}") from None
            raise


def _as_base64(image: Any) -> Any:
    if isinstance(image, list | tuple):
        return [_as_base64(one) for one in image]
    if isinstance(image, str | os.PathLike):
        try:
            image = Path(image).read_bytes()
        except OSError as error:
            raise invalid(f"image: cannot read {image}: {error.strerror}") from None
    if isinstance(image, bytes):
        return base64.b64encode(image).decode()
    if not isinstance(image, int | float):  # A graph's own tensor may be named `image` too.
        raise invalid(f"image must be a file's path or its bytes, not {type(image).__name__}")
    return image


def _as_list(value: Any) -> Any:
    """For NumPy's, pandas' and torch's containers."""
    if not hasattr(value, "tolist"):
        raise invalid(f"an input must be text, numbers or a list of them, not {type(value).__name__}")
    return value.tolist()
