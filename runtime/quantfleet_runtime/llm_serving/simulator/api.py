"""The simulator's routes."""

import logging
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import jinja2
import msgspec

from quantfleet_runtime.llm_serving.errors import error_event, openai_reply
from quantfleet_runtime.llm_serving.simulator.generation import Generator, Piece
from quantfleet_runtime.llm_serving.simulator.protocol import ChatRequest, CompletionRequest
from quantfleet_runtime.serving.asgi import Receive, Reply, Send, json_reply, send_reply, unless_caller_leaves
from quantfleet_runtime.serving.errors import RequestError, Status, invalid

_log = logging.getLogger(__name__)

_REQUESTS: dict[str, type[ChatRequest] | type[CompletionRequest]] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
}
_MOST_CHARACTERS_PER_TOKEN = 64
"""Tokenizing megabytes only to refuse them would hold up every other request."""
_MOST_CHOICES = 128


class Api:
    """An ASGI application. The sidecar bounds what reaches it."""

    def __init__(
        self, generator: Generator, name: str, template_kwargs: dict[str, Any] | None = None
    ) -> None:
        self._generator, self._name, self._template_kwargs = generator, name, template_kwargs or {}
        self._model = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "quantfleet-simulation",
            "max_model_len": generator.max_length,
        }

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        path = scope["path"]
        try:
            reply = None if path in _REQUESTS else self._describe(path)
            if scope["method"] != (method := "GET" if reply else "POST"):
                raise RequestError(Status.WRONG_METHOD, f"{path} takes {method}")
            if reply:
                await send_reply(send, reply)
            else:
                answer = await self._accept(_REQUESTS[path], scope, receive)
                await unless_caller_leaves(receive, answer.send(send))
        except RequestError as error:
            await send_reply(send, openai_reply(error))

    def _describe(self, path: str) -> Reply:
        if path == "/health":
            return Reply(b"")
        if path == "/metrics":
            return Reply(self._generator.metrics.render(), content_type=b"text/plain")
        if path == "/v1/models":
            return json_reply({"object": "list", "data": [self._model]})
        if path.startswith("/v1/models/"):
            self._require_model(path.removeprefix("/v1/models/"))
            return json_reply(self._model)
        routes = ", ".join(("/v1/models", *_REQUESTS))
        raise RequestError(Status.NOT_FOUND, f"the simulation has no route {path}; it has {routes}")

    def _require_model(self, name: str) -> None:
        if name != self._name:
            raise RequestError(Status.NOT_FOUND, f"there is no model {name!r}; this is {self._name!r}")

    async def _accept(
        self, kind: type[ChatRequest] | type[CompletionRequest], scope: dict[str, Any], receive: Receive
    ) -> "_Answer":
        if b"application/json" not in dict(scope["headers"]).get(b"content-type", b""):
            raise RequestError(Status.UNSUPPORTED_MEDIA, "send Content-Type: application/json")
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        try:
            request: ChatRequest | CompletionRequest = msgspec.json.decode(
                b"".join(message.get("body", b"") for message in messages), type=kind
            )
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise invalid(f"the request is not valid: {error}") from None
        self._require_model(request.model)
        request.require_simulated()
        most = request.max_tokens
        if isinstance(request, ChatRequest):
            most = request.max_completion_tokens or most
            prompts = [self._tokens(self._rendered(request), most, special=False)]
        elif len(given := request.prompts()) > _MOST_CHOICES:
            raise invalid(f"the simulation writes at most {_MOST_CHOICES} choices for one request")
        else:
            prompts = [self._tokens(prompt, most, special=True) for prompt in given]
        return _Answer(self._generator, request, prompts, most)

    def _rendered(self, request: ChatRequest) -> str:
        try:
            text = self._generator.tokenizer.apply_chat_template(
                [message.as_turn() for message in request.messages],
                # Named here, so that the caller's arguments cannot bring a template of their own.
                chat_template=None,
                tokenize=False,
                add_generation_prompt=request.add_generation_prompt,
                **self._template_kwargs | (request.chat_template_kwargs or {}),
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise invalid(f"the model's chat template refuses these messages: {error}") from None
        return str(text)

    def _tokens(self, prompt: str | list[int], most: int | None, *, special: bool) -> list[int]:
        limit, vocabulary = self._generator.max_length, self._generator.vocabulary
        if isinstance(prompt, str):
            if len(prompt) > limit * _MOST_CHARACTERS_PER_TOKEN:
                raise invalid(f"the prompt is far over this model's maximum context length of {limit} tokens")
            prompt = list(self._generator.tokenizer.encode(prompt, add_special_tokens=special))
        if not prompt:
            raise invalid("the prompt is empty")
        if not all(0 <= token < vocabulary for token in prompt):
            raise invalid(f"token IDs must be from 0 to {vocabulary - 1}")
        if len(prompt) + (most or 1) > limit:
            raise invalid(
                f"this model's maximum context length is {limit} tokens, and the request has {len(prompt)} "
                f"in the prompt and {most or 1} to generate; shorten the prompt or lower max_tokens"
            )
        return prompt


class _Answer:
    def __init__(
        self,
        generator: Generator,
        request: ChatRequest | CompletionRequest,
        prompts: list[list[int]],
        most: int | None,
    ) -> None:
        self._generator, self._request, self._prompts, self._most = generator, request, prompts, most
        self._chat = isinstance(request, ChatRequest)
        self._generated = 0
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }

    async def send(self, send: Send) -> None:
        async with aclosing(self._pieces()) as pieces:
            await (self._stream if self._request.stream else self._whole)(pieces, send)

    async def _pieces(self) -> AsyncGenerator[tuple[int, Piece], None]:
        try:
            for index, prompt in enumerate(self._prompts):
                most = self._most or self._generator.max_length - len(prompt)
                async with aclosing(self._generator.generate(prompt, most, self._request, index)) as pieces:
                    async for piece in pieces:
                        self._generated += 1
                        yield index, piece
        except Exception as error:  # torch's errors share no narrower base.
            _log.exception("Generating failed")
            raise RequestError(Status.FAILED, "the simulation failed on this request; see its log") from error

    async def _whole(self, pieces: AsyncGenerator[tuple[int, Piece], None], send: Send) -> None:
        written: dict[int, list[Piece]] = {}
        async for index, piece in pieces:
            written.setdefault(index, []).append(piece)
        choices = [self._choice(index, whole, first=True) for index, whole in written.items()]
        await send_reply(send, json_reply({**self._head, "choices": choices, "usage": self._usage()}))

    async def _stream(self, pieces: AsyncGenerator[tuple[int, Piece], None], send: Send) -> None:
        async def emit(**fields: object) -> None:
            event = b"data: %s\n\n" % msgspec.json.encode({**self._head, **fields})
            await send({"type": "http.response.body", "body": event, "more_body": True})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        end, begun = b"data: [DONE]\n\n", -1
        try:
            async for index, piece in pieces:
                await emit(choices=[self._choice(index, [piece], first=index != begun)])
                begun = index
            if self._request.stream_options and self._request.stream_options.include_usage:
                await emit(choices=[], usage=self._usage())
        except RequestError as error:
            end = error_event(error) + end
        await send({"type": "http.response.body", "body": end})

    def _usage(self) -> dict[str, int]:
        read = sum(map(len, self._prompts))
        return {
            "prompt_tokens": read,
            "completion_tokens": self._generated,
            "total_tokens": read + self._generated,
        }

    def _choice(self, index: int, pieces: list[Piece], *, first: bool) -> dict[str, Any]:
        text = "".join(piece.text for piece in pieces)
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": pieces[-1].finish_reason}
        if self._chat:
            turn = {"role": "assistant", "content": text} if first else {"content": text}
            choice["delta" if self._request.stream else "message"] = turn
        else:
            choice["text"] = text
        if self._request.return_token_ids:
            choice["token_ids"] = [piece.token for piece in pieces]
        return choice
