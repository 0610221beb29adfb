"""/embed and /rerank of Hugging Face's Text Embeddings Inference."""

from collections.abc import Sequence
from typing import Annotated, Literal, cast

from msgspec import Meta, Raw

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving.errors import RequestError, Status, invalid
from quantfleet_runtime.serving.search.route import (
    EmptyRequest,
    Request,
    Route,
    pairs_to_rank,
    ranked,
    texts_to_embed,
    vectors,
)
from quantfleet_runtime.serving.service import Service
from quantfleet_runtime.tasks.base import Answer
from quantfleet_runtime.tasks.text import TextTask

_ERRORS = {
    Status.INVALID: (422, "Validation"),
    Status.NOT_FOUND: (424, "Backend"),
    Status.OVERLOADED: (429, "Overloaded"),
    Status.FAILED: (424, "Backend"),
    Status.UNAVAILABLE: (503, "Unhealthy"),
}


class _Truncating(Request, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None

    def check_lengths(self, answers: Sequence[Answer], service: Service) -> None:
        """A text is cut only as the gate cut it."""
        if (index := next((n for n, answer in enumerate(answers) if answer.truncated), None)) is None:
            return
        text = cast(TextTask, service.task).encoder.settings
        side, problem = (
            "left" if text.truncate_left else "right",
            f"input {index} has over {text.max_length} tokens",
        )
        if self.truncate is False:
            raise invalid(f"{problem}; shorten it, or set truncate")
        if (self.truncation_direction or side).lower() != side:
            raise invalid(f"{problem}, and this model cuts only on the {side}; shorten it")


class EmbedRequest(_Truncating):
    inputs: Annotated[Raw, Meta(description="A text, or a list of them.")]
    prompt_name: str | None = None
    normalize: bool | None = True
    dimensions: Annotated[int, Meta(ge=1)] | None = None

    def tensors(self) -> Tensors:
        return texts_to_embed(self.inputs, "inputs", self.prompt_name)

    def reply(self, answers: Sequence[Answer], service: Service) -> object:
        self.check_lengths(answers, service)
        return vectors(answers, self.dimensions, normalize=self.normalize is not False).tolist()


class RerankRequest(_Truncating):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False

    def tensors(self) -> Tensors:
        return pairs_to_rank(self.query, self.texts, "texts")

    def reply(self, answers: Sequence[Answer], service: Service) -> object:
        self.check_lengths(answers, service)
        return [
            {"index": index, "score": answers[index].detail if self.raw_scores else score}
            | ({"text": self.texts[index]} if self.return_text else {})
            for index, score in ranked(answers, service)
        ]


def _error(error: RequestError) -> tuple[int, object]:
    own = error.status.http
    status, kind = _ERRORS.get(error.status, (own, "Backend" if own >= 500 else "Validation"))
    if isinstance(error, EmptyRequest):
        status, kind = 400, "Empty"
    return status, {"error": error.message, "error_type": kind}


ROUTES = {
    "/embed": Route("Embedding", "Text Embeddings Inference's embeddings", EmbedRequest, _error),
    "/rerank": Route("Reranking", "Text Embeddings Inference's reranking", RerankRequest, _error),
}
