"""The span of a context that answers a question."""

import re
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.samples import DataNeeds, Label, Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.base import Answer, Encoded, Metric, Rows
from quantfleet_runtime.tasks.metrics import mean_percent
from quantfleet_runtime.tasks.scores import Floats, bounded, probabilities, variation
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tasks.text import TextTask, Windows, text_input, text_of

MAX_ANSWER_TOKENS = 30
"""As in the SQuAD evaluation of BERT and of transformers."""

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Span:
    text: str
    scores: Floats
    """The probability that the answer starts, and that it ends, at each token of each window."""


class QuestionAnsweringTask(TextTask):
    auto_class = "AutoModelForQuestionAnswering"
    exported = ("start_logits", "end_logits")
    model_fields = ("maxLength", "stride", "allowNoAnswer")
    truncates = False
    inputs = (text_input("question"), text_input("context"))
    outputs = (
        text_input("answer"),
        TensorSpec(name="score", dtype="float32", shape=[-1]),
        TensorSpec(name="start", dtype="int64", shape=[-1]),
        TensorSpec(name="end", dtype="int64", shape=[-1]),
    )
    needs = DataNeeds(("question", "context"), label="answers")

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        self.metrics = {"f1": _best_of(word_f1), "exactMatch": _best_of(exact_match)}

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        context = text_of(inputs, "context")
        windows = self.encoder.windows(context, text_of(inputs, "question").lstrip())
        if not windows.offsets:
            raise Failure(Cause.INVALID_DATA, 'the input "context" is empty')
        return Encoded(windows.tensors, (context, windows))

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        context: str = encoded.context[0]
        windows: Windows = encoded.context[1]
        starts, ends = (
            np.concatenate(
                [
                    outputs[name][row, windows.lead : windows.lead + size]
                    for row, size in enumerate(windows.sizes)
                ]
            ).astype(np.float32)
            for name in self.settings.outputs
        )
        rows = np.repeat(np.arange(len(windows.sizes)), windows.sizes)
        tokens = np.concatenate(
            [np.arange(size) + at for at, size in zip(windows.starts, windows.sizes, strict=True)]
        )
        # Every span of up to MAX_ANSWER_TOKENS that stays inside one window.
        lasts = np.minimum(np.arange(len(rows))[:, None] + np.arange(MAX_ANSWER_TOKENS), len(rows) - 1)
        with np.errstate(invalid="ignore"):
            totals = np.where(rows[lasts] == rows[:, None], starts[:, None] + ends[lasts], -np.inf)
        first, extra = divmod(int(totals.argmax()), MAX_ANSWER_TOKENS)
        last = lasts[first, extra]
        start, end = windows.offsets[tokens[first]][0], windows.offsets[tokens[last]][1]
        # Some tokenizers count the space before a word as part of it.
        start = end - len(context[start:end].lstrip())
        scores = probabilities(np.stack([starts, ends]))
        # Where windows overlap, a token's probability is split between them.
        score = scores[0, tokens == tokens[first]].sum() * scores[1, tokens == tokens[last]].sum()
        if self.settings.allow_no_answer:
            # Such a model points at a row's first token to say that the row holds no answer.
            none = sum(outputs[name][:, 0].astype(np.float32) for name in self.settings.outputs)
            if (lead := np.min(none) - totals.max()) > 0:
                start, end, score = 0, 0, 1 / (1 + np.exp(-lead))
        text = context[start:end] if np.isfinite(score) else ""
        answer = {
            "answer": np.array(text, object),
            "score": np.array(score, np.float32),
            "start": np.array(start, np.int64),
            "end": np.array(end, np.int64),
        }
        return Answer(answer, Span(text, scores))

    def agreement(self, reference: Answer, answer: Answer) -> float:
        finite = np.isfinite(answer.detail.scores).all()
        return word_f1(answer.detail.text, reference.detail.text) if finite else 0.0

    def distance(self, reference: Answer, answer: Answer) -> float:
        return bounded(variation(reference.detail.scores, answer.detail.scores).mean())

    def describe(self, answer: Answer) -> str:
        return str(answer.detail.text) or "no answer"


def _words(text: str) -> list[str]:
    """SQuAD's normal form: no case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def exact_match(answer: str, expected: str) -> float:
    return float(_words(answer) == _words(expected))


def word_f1(answer: str, expected: str) -> float:
    given, wanted = Counter(_words(answer)), Counter(_words(expected))
    total = given.total() + wanted.total()
    return 2 * (given & wanted).total() / total if total else 1.0


def _best_of(compare: Callable[[str, str], float]) -> Metric:
    def rows(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
        best = [
            max(compare(answer.detail.text, expected) for expected in accepted or [""])
            for answer, accepted in zip(answers, cast(Sequence[list[str]], labels), strict=True)
        ]
        return np.array(best, np.float64).reshape(-1, 1)

    return Metric(rows, mean_percent)
