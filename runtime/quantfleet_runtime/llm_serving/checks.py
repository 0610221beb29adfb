"""What the sidecar asks an engine, and what makes an answer wrong.

A gated model must repeat the tokens that its gate saw. Nothing is recorded of a model that was never run,
so its probes catch only an engine that gives no answer, or one that ignores its input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from quantfleet_api.llm_server import ENGINE_METRICS_PREFIX, GENERATED_TOKENS_METRIC
from quantfleet_runtime.targets.rngd.self_check import Prompt

_READ_TOKENS_METRIC = f"{ENGINE_METRICS_PREFIX}prompt_tokens_total"
_QUESTION = "What is the capital of France?"
_RELATED, _UNRELATED = "The capital of France is Paris.", "Whisk two eggs with a pinch of salt."
_PROBED_TOKENS = 4
"""More than one, so that the decoding kernels run."""
_BROKEN = "check the node and the kernels"


class Check(Protocol):
    path: str
    progress_metric: str
    """Grows while the engine does such work for anyone."""

    def request(self) -> dict[str, Any]: ...

    def fault(self, answer: bytes) -> str | None:
        """Raises `msgspec.DecodeError` for what is no answer at all."""


class _Choice(msgspec.Struct):
    token_ids: list[int]


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


def _greedy(prompt: str | list[int], tokens: int) -> dict[str, Any]:
    return {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        # What is left unset comes from the model's generation_config.json.
        "repetition_penalty": 1,
        "stop": [],
        "stop_token_ids": [],
    }


def _tokens(answer: bytes) -> list[int]:
    return msgspec.json.decode(answer, type=_Completion).choices[0].token_ids


@dataclass
class Recorded:
    prompt: Prompt
    tolerance: float
    path = "/v1/completions"
    progress_metric = GENERATED_TOKENS_METRIC

    def request(self) -> dict[str, Any]:
        return _greedy(self.prompt.tokens, len(self.prompt.steps))

    def fault(self, answer: bytes) -> str | None:
        if (distance := self.prompt.distance(_tokens(answer))) <= self.tolerance:
            return None
        return (
            f"is {distance:.3f} away from the tokens recorded at build time, and "
            f"serving.selfCheck.tolerance is {self.tolerance:g}: this device does not "
            "compute what the gate scored. Check the node and the kernels, or raise the tolerance "
            "if the difference is acceptable"
        )


class _Generates:
    path = "/v1/completions"
    progress_metric = GENERATED_TOKENS_METRIC

    def request(self) -> dict[str, Any]:
        return _greedy(_QUESTION, _PROBED_TOKENS)

    def fault(self, answer: bytes) -> str | None:
        return None if _tokens(answer) else f"was answered with no tokens; {_BROKEN}"


class _Vector(msgspec.Struct):
    embedding: list[float]


class _Vectors(msgspec.Struct):
    data: tuple[_Vector, _Vector, _Vector]


class _Embeds:
    path = "/v1/embeddings"
    progress_metric = _READ_TOKENS_METRIC

    def request(self) -> dict[str, Any]:
        return {"input": [_QUESTION, _RELATED, _UNRELATED], "encoding_format": "float"}

    def fault(self, answer: bytes) -> str | None:
        question, *texts = (vector.embedding for vector in msgspec.json.decode(answer, type=_Vectors).data)
        return _misranked(*(_cosine(question, text) for text in texts))


def _cosine(a: Sequence[float], b: Sequence[float]) -> float:
    lengths = math.hypot(*a) * math.hypot(*b)
    if not lengths or len(a) != len(b):
        return math.nan
    return sum(x * y for x, y in zip(a, b, strict=True)) / lengths


class _Score(msgspec.Struct):
    score: float


class _Scores(msgspec.Struct):
    data: tuple[_Score, _Score]


class _Reranks:
    path = "/v1/score"
    progress_metric = _READ_TOKENS_METRIC

    def request(self) -> dict[str, Any]:
        return {"text_1": _QUESTION, "text_2": [_RELATED, _UNRELATED]}

    def fault(self, answer: bytes) -> str | None:
        return _misranked(*(pair.score for pair in msgspec.json.decode(answer, type=_Scores).data))


def _misranked(related: float, unrelated: float) -> str | None:
    if related > unrelated:
        return None
    return f"rates a question's answer {related:.3f}, and an unrelated sentence {unrelated:.3f}; {_BROKEN}"


PROBES: dict[str, Check] = {"TextGeneration": _Generates(), "Embedding": _Embeds(), "Reranking": _Reranks()}
"""By task."""
