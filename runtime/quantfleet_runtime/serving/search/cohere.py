"""Cohere's rerank, in its versions 1 and 2."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Raw

from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.serving.codec import decoded
from quantfleet_runtime.serving.errors import RequestError, invalid
from quantfleet_runtime.serving.search.route import Request, Route, pairs_to_rank, ranked
from quantfleet_runtime.serving.service import Service
from quantfleet_runtime.tasks.base import Answer

_Count = Annotated[int, Meta(ge=1)]


class RerankV1Request(Request):
    query: str
    documents: list[str | dict[str, Raw]]
    top_n: _Count | None = None
    rank_fields: Annotated[list[str], Meta(max_length=32)] | None = None
    return_documents: bool | None = None

    def tensors(self) -> Tensors:
        return pairs_to_rank(self.query, [self._text(n) for n in range(len(self.documents))], "documents")

    def _text(self, index: int) -> str:
        if isinstance(document := self.documents[index], str):
            return document
        fields = dict.fromkeys(self.rank_fields or ["text"])
        values = (bytes(document.get(name, b"null")) for name in fields)
        parts = [
            decoded(v, str, "a field is not valid") if v[:1] == b'"' else v.decode(errors="replace")
            for v in values
            if v != b"null"
        ]
        if not parts:
            raise invalid(f"document {index} has no {' or '.join(fields)}; name its fields in rank_fields")
        return " ".join(parts)

    def reply(self, answers: Sequence[Answer], service: Service) -> object:
        reply = _reply(answers, service, self.top_n, "1", [])
        for result in reply["results"] if self.return_documents else ():
            document = self.documents[result["index"]]
            fields = {} if isinstance(document, str) else document
            result["document"] = {"text": self._text(result["index"]), **fields}
        return reply


class RerankV2Request(Request):
    query: str
    documents: list[str]
    top_n: _Count | None = None
    max_tokens_per_doc: _Count | None = None

    def tensors(self) -> Tensors:
        return pairs_to_rank(self.query, self.documents, "documents")

    def reply(self, answers: Sequence[Answer], service: Service) -> object:
        longer = self.max_tokens_per_doc and any(a.tokens > self.max_tokens_per_doc for a in answers)
        warnings = ["max_tokens_per_doc is not applied; model.maxLength is the only limit"] if longer else []
        return _reply(answers, service, self.top_n, "2", warnings)


def _reply(
    answers: Sequence[Answer], service: Service, top_n: int | None, version: str, warnings: list[str]
) -> dict[str, Any]:
    if cut := sum(answer.truncated for answer in answers):
        warnings = [*warnings, f"{cut} of the documents were cut to the model's length"]
    meta = {"api_version": {"version": version}, "tokens": {"input_tokens": sum(a.tokens for a in answers)}}
    return {
        "id": str(uuid.uuid4()),
        "results": [{"index": n, "relevance_score": score} for n, score in ranked(answers, service)[:top_n]],
        "meta": meta | ({"warnings": warnings} if warnings else {}),
    }


def _error(error: RequestError) -> tuple[int, object]:
    return error.status.http, {"id": str(uuid.uuid4()), "message": error.message}


ROUTES = {
    "/v1/rerank": Route("Reranking", "Cohere's rerank, version 1", RerankV1Request, _error),
    "/v2/rerank": Route("Reranking", "Cohere's rerank, version 2", RerankV2Request, _error),
}
