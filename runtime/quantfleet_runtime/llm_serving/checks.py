"""What the sidecar asks an engine, and what makes an answer wrong.

A gated model must repeat the tokens that its gate saw. Nothing is recorded of a model that was never run,
so its probes catch only an engine that gives no answer, or one that ignores its input.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from quantfleet_api.llm_server import ENGINE_METRICS_PREFIX, GENERATED_TOKENS_METRIC
from quantfleet_runtime.targets.rngd.self_check import Prompt

_READ_TOKENS_METRIC = f"{ENGINE_METRICS_PREFIX}prompt_tokens_total"
_QUESTION = "What is the capital of France?"
_RELATED, _UNRELATED = "The capital of France is Paris.", "Whisk two eggs with a pinch of salt."
_PROBED_TOKENS = 4
"""More than one, so that the decoding kernels run."""
_BROKEN = "check the node and the kernels"


@dataclass(frozen=True)
class Check:
    path: str
    request: dict[str, Any]
    fault: Callable[[bytes], str | None]
    """Of an answer. Raises `msgspec.DecodeError` for what is no answer at all."""
    progress_metric: str
    """Grows while the engine does such work for anyone."""


class _Choice(msgspec.Struct):
    token_ids: list[int]


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


def _greedy(prompt: str | list[int], tokens: int, fault: Callable[[bytes], str | None]) -> Check:
    request = {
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
    return Check("/v1/completions", request, fault, GENERATED_TOKENS_METRIC)


def _tokens(answer: bytes) -> list[int]:
    return msgspec.json.decode(answer, type=_Completion).choices[0].token_ids


def recorded(prompt: Prompt, tolerance: float) -> Check:
    def fault(answer: bytes) -> str | None:
        if (distance := prompt.distance(_tokens(answer))) <= tolerance:
            return None
        return (
            f"is {distance:.3f} away from the tokens recorded at build time, and "
            f"serving.selfCheck.tolerance is {tolerance:g}: this device does not "
            "compute what the gate scored. Check the node and the kernels, or raise the tolerance "
            "if the difference is acceptable"
        )

    return _greedy(prompt.tokens, len(prompt.steps), fault)


def _generation_fault(answer: bytes) -> str | None:
    return None if _tokens(answer) else f"was answered with no tokens; {_BROKEN}"


class _Vector(msgspec.Struct):
    embedding: list[float]


class _Vectors(msgspec.Struct):
    data: tuple[_Vector, _Vector, _Vector]


def _embedding_fault(answer: bytes) -> str | None:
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


def _reranking_fault(answer: bytes) -> str | None:
    return _misranked(*(pair.score for pair in msgspec.json.decode(answer, type=_Scores).data))


def _misranked(related: float, unrelated: float) -> str | None:
    if related > unrelated:
        return None
    return f"rates a question's answer {related:.3f}, and an unrelated sentence {unrelated:.3f}; {_BROKEN}"


_TEXTS = {"input": [_QUESTION, _RELATED, _UNRELATED], "encoding_format": "float"}
_PAIRS = {"text_1": _QUESTION, "text_2": [_RELATED, _UNRELATED]}

PROBES = {
    "TextGeneration": _greedy(_QUESTION, _PROBED_TOKENS, _generation_fault),
    "Embedding": Check("/v1/embeddings", _TEXTS, _embedding_fault, _READ_TOKENS_METRIC),
    "Reranking": Check("/v1/score", _PAIRS, _reranking_fault, _READ_TOKENS_METRIC),
}
"""By task."""
