"""What the protocols share: a request becomes the task's inputs, and its answers become a reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import msgspec
import numpy as np

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving import codec
from quantfleet_runtime.serving.asgi import Reply, error_reply, json_reply
from quantfleet_runtime.serving.budget import Holding
from quantfleet_runtime.serving.errors import RequestError, Status, invalid
from quantfleet_runtime.serving.json_limits import check_json
from quantfleet_runtime.serving.service import LOOP_BYTES, Service
from quantfleet_runtime.tasks.base import Answer, Task
from quantfleet_runtime.tasks.embedding import PROMPT
from quantfleet_runtime.tasks.reranking import RerankingTask
from quantfleet_runtime.tasks.scores import Floats
from quantfleet_runtime.tasks.vectors import normalized

_LOOP_ANSWERS = 8
"""Writing more vectors than this as JSON would hold up the event loop."""


class Request(msgspec.Struct, gc=False):
    """Fields that it does not know are ignored, as the protocols' own servers do."""

    def tensors(self) -> Tensors:
        raise NotImplementedError

    def reply(self, answers: Sequence[Answer], service: Service) -> object:
        raise NotImplementedError


@dataclass(frozen=True)
class Route:
    task: str
    summary: str
    request: type[Request]
    error: Callable[[RequestError], tuple[int, object]]
    """The protocol's status and body."""

    def require_task(self, task: Task) -> None:
        if task.name != self.task:
            raise RequestError(
                Status.NOT_FOUND,
                f"this route needs model.task: {self.task}, and this model's is {task.name}",
            )

    async def answer(self, service: Service, body: bytes, memory: Holding) -> Reply:
        if len(body) > LOOP_BYTES:
            needs = codec.parsing_bytes(len(body), service.max_bytes)
            request, inputs = await service.off_loop(memory, needs, self._read, body)
            memory.take(codec.bytes_of(inputs))
        else:
            request, inputs = self._read(body)
        answers = await service.answer(inputs, memory)

        def write() -> Reply:
            return json_reply(request.reply(answers, service))

        if len(answers) <= _LOOP_ANSWERS:
            return write()
        needs = len(answers) * codec.writing_bytes(answers[0].outputs, binary=False)
        return await service.off_loop(memory, needs, write)

    def _read(self, body: bytes) -> tuple[Request, Tensors]:
        check_json(body)
        request = codec.decoded(body, self.request, "the body is not valid")
        return request, request.tensors()

    def refuse(self, error: RequestError) -> Reply:
        status, document = self.error(error)
        return error_reply(error)._replace(status=status, body=msgspec.json.encode(document))


class EmptyRequest(RequestError):
    def __init__(self, field: str) -> None:
        super().__init__(Status.INVALID, f"{field} cannot be empty")


def texts_to_embed(given: msgspec.Raw, field: str, prompt: str | None, advice: str = "") -> Tensors:
    """`given` is still unparsed, because millions of token IDs would each become an object."""
    first = bytes(memoryview(given)[:64])
    if first.startswith(b"[") and first.lstrip(b"[ \t\r\n")[:1].isdigit():
        raise invalid(f"{field} holds token IDs, and this server takes only text{advice}")
    texts: str | list[str] = codec.decoded(given, str | list[str], f"{field} is not valid")
    if texts == []:
        raise EmptyRequest(field)
    column = np.array([texts] if isinstance(texts, str) else texts, object)
    return {"text": column} | ({PROMPT: np.array([prompt] * len(column), object)} if prompt else {})


def pairs_to_rank(query: str, documents: Sequence[str], field: str) -> Tensors:
    if not documents:
        raise EmptyRequest(field)
    return {"text": np.array([query] * len(documents), object), "textPair": np.array(documents, object)}


def vectors(answers: Sequence[Answer], dimensions: int | None, *, normalize: bool) -> Floats:
    found: Floats = np.stack([answer.outputs["embedding"] for answer in answers])
    if (dimensions or 0) > found.shape[1]:
        raise invalid(f"dimensions must be at most {found.shape[1]}, which is all that the model gives")
    found = found[:, :dimensions]
    return normalized(found) if normalize else found


def ranked(answers: Sequence[Answer], service: Service) -> list[tuple[int, float]]:
    """Each document's index and its relevance from 0 to 1, the best first."""
    # By the raw score, since the best documents may all round to a relevance of 1.
    order = np.argsort([-answer.detail for answer in answers], kind="stable").tolist()
    return [(index, cast(RerankingTask, service.task).relevance(answers[index])) for index in order]
