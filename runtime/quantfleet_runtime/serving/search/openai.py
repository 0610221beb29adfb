"""OpenAI's embeddings."""

import base64
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Raw

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving.errors import RequestError, Status
from quantfleet_runtime.serving.search.route import Request, Route, texts_to_embed, vectors
from quantfleet_runtime.serving.service import Service
from quantfleet_runtime.tasks.base import Answer

_TOKEN_IDS = (
    ", because OpenAI's tokens are not this model's. In LangChain, use "
    "OpenAIEmbeddings(check_embedding_ctx_length=False)"
)
_CODES = {Status.UNAUTHENTICATED: "invalid_api_key", Status.OVERLOADED: "rate_limit_exceeded"}


class EmbeddingsRequest(Request):
    input: Annotated[Raw, Meta(description="A text, or a list of them.")]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    input_type: Annotated[str, Meta(description="The name of a prompt, such as query.")] | None = None

    def tensors(self) -> Tensors:
        return texts_to_embed(self.input, "input", self.input_type, _TOKEN_IDS)

    def reply(self, answers: Sequence[Answer], service: Service) -> object:
        found = vectors(answers, self.dimensions, normalize=self.dimensions is not None)
        if self.encoding_format == "base64":
            embeddings = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in found]
        else:
            embeddings = found.tolist()
        tokens = sum(answer.tokens for answer in answers)
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": n, "embedding": one} for n, one in enumerate(embeddings)
            ],
            "model": service.name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _error(error: RequestError) -> tuple[int, object]:
    status = error.status.http
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    body = {"message": error.message, "type": kind, "param": None, "code": _CODES.get(error.status)}
    return status, {"error": body}


ROUTES = {"/v1/embeddings": Route("Embedding", "OpenAI's embeddings", EmbeddingsRequest, _error)}
