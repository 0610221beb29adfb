"""The requests that the simulator takes. As in furiosa-llm, a field that it does not know is ignored,
and the limits of sampling are its own, so that what works here works on a device."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from quantfleet_runtime.serving.errors import invalid

_Count = Annotated[int, Meta(ge=1)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Request(Struct, kw_only=True):
    model: str
    max_tokens: _Count | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=2)] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=64)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    # furiosa-llm honours these, so an answer that passed over them would mislead.
    logprobs: int | bool | None = None
    prompt_logprobs: int | None = None
    min_tokens: int | None = None
    tools: list[Any] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    def require_simulated(self) -> None:
        if self.top_k == 0:
            raise invalid("furiosa-llm refuses a top_k of 0; use -1 for no limit")
        asked = {
            "logprobs": self.logprobs is not None and self.logprobs is not False,
            "prompt_logprobs": self.prompt_logprobs is not None,
            "min_tokens": self.min_tokens,
            "tools": self.tools,
            "response_format": self.response_format not in (None, {"type": "text"}),
            "structured_outputs": self.structured_outputs,
        }
        if names := [name for name, value in asked.items() if value]:
            raise invalid(f"the simulation does not support {', '.join(names)}, though furiosa-llm does")

    @property
    def stops(self) -> list[str]:
        return [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if text]


class CompletionRequest(Request, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: _Count | None = 16

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        tokens = [item for item in self.prompt if isinstance(item, int)]
        several = [item for item in self.prompt if not isinstance(item, int)]
        if tokens and several:
            raise invalid("prompt must be a text, a list of token IDs, or a list of either")
        return several or [tokens]


class Part(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: str
    content: str | list[Part] | None = None

    def as_turn(self) -> dict[str, str]:
        content = self.content or ""
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        return {"role": self.role, "content": text}


class ChatRequest(Request, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
