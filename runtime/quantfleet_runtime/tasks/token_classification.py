"""A tag for each word, and the entities that the tags mark."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from quantfleet_runtime.core.samples import DataNeeds, Label, Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.base import Answer, Encoded, Findings, Metric, Rows
from quantfleet_runtime.tasks.scores import Floats, bounded, probabilities, variation
from quantfleet_runtime.tasks.settings import TaskSettings
from quantfleet_runtime.tasks.text import TextTask, Windows, text_input, text_of

Entity = tuple[str, int, int]
"""Its type, its first word, and the word after its last."""


@dataclass(frozen=True)
class _Words:
    text: str
    spans: list[tuple[int, int]]
    """By word: its characters in `text`."""
    places: list[tuple[int, int] | None]
    """By word: the row and position of its first token. None if the tokenizer drops the word."""


@dataclass(frozen=True)
class Tagging:
    tags: list[str]
    scores: Floats
    """By word and tag."""


class TokenClassificationTask(TextTask):
    """Data comes as words with a tag each; a request comes as text, which the tokenizer splits."""

    auto_class = "AutoModelForTokenClassification"
    model_fields = ("labels", "maxLength", "stride", "output")
    truncates = False
    inputs = (text_input("text"),)
    outputs = (TensorSpec(name="entities", dtype="object", shape=[-1]),)

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        self.needs = DataNeeds(("tokens",), label="tags", classes=tuple(settings.labels))
        self.classes = sorted({kind for tag in settings.labels for kind, _, _ in entities([tag])})
        self.metrics = {
            "f1": Metric(_entity_counts, _share(lambda hit, found, wanted: (2 * hit, found + wanted))),
            "precision": Metric(_entity_counts, _share(lambda hit, found, _: (hit, found))),
            "recall": Metric(_entity_counts, _share(lambda hit, _, wanted: (hit, wanted))),
            "accuracy": Metric(_word_counts, _share(lambda hit, words: (hit, words)), _commonest_tag),
        }

    def encode(self, inputs: Mapping[str, Value]) -> Encoded:
        words = inputs.get("tokens")
        if isinstance(words, list):
            windows = self.encoder.windows(words)
            ends = np.cumsum([len(word) + 1 for word in words]).tolist()
            spans = [(end - len(word) - 1, end - 1) for word, end in zip(words, ends, strict=True)]
            places = _first_tokens(windows)
            return Encoded(
                windows.tensors, _Words(" ".join(words), spans, [places.get(i) for i in range(len(words))])
            )
        text = text_of(inputs, "text" if words is None else "tokens")
        windows = self.encoder.windows(text)
        found: dict[int, tuple[int, int]] = {}
        for word, (start, end) in zip(windows.words, windows.offsets, strict=True):
            found[word] = (found[word][0] if word in found else start, end)
        return Encoded(
            windows.tensors, _Words(text, list(found.values()), [*_first_tokens(windows).values()])
        )

    def decode(self, encoded: Encoded, outputs: Tensors) -> Answer:
        words: _Words = encoded.context
        logits, labels = outputs[self.settings.outputs[0]], self.settings.labels
        scores = np.zeros((len(words.places), len(labels)), np.float32)
        seen = [index for index, place in enumerate(words.places) if place]
        if seen:
            rows, positions = zip(*filter(None, words.places), strict=True)
            scores[seen] = probabilities(logits[list(rows), list(positions)], self.settings.activation)
        tags = [labels[row.argmax()] if row.max() > 0 else "O" for row in scores]
        listed = []
        for kind, first, last in entities(tags):
            start, end = words.spans[first][0], words.spans[last - 1][1]
            # Some tokenizers count the space before a word as part of it.
            start = end - len(words.text[start:end].lstrip())
            score = round(float(scores[first:last].max(axis=1).mean()), 6)
            listed.append(
                {"label": kind, "text": words.text[start:end], "start": start, "end": end, "score": score}
            )
        document = np.array(json.dumps(listed, ensure_ascii=False), object)
        return Answer({"entities": document}, Tagging(tags, scores))

    def agreement(self, reference: Answer, answer: Answer) -> float:
        """The F1 of the entities, so that the many words outside any entity do not flatter it."""
        if not np.isfinite(answer.detail.scores).all():
            return 0.0
        first, second = set(entities(reference.detail.tags)), set(entities(answer.detail.tags))
        return 2 * len(first & second) / (len(first) + len(second)) if first or second else 1.0

    def distance(self, reference: Answer, answer: Answer) -> float:
        moved = variation(reference.detail.scores, answer.detail.scores)
        return bounded(moved.max()) if moved.size else 0.0

    def findings(self, answer: Answer) -> Findings:
        return self.expected_findings(answer.detail.tags)

    def expected_findings(self, label: Label) -> Findings:
        found = entities(cast(list[str], label))
        return frozenset((self.classes.index(e[0]), e[1:]) for e in found if e[0] in self.classes)

    def describe(self, answer: Answer) -> str:
        found = json.loads(answer.outputs["entities"].item())
        return ", ".join(f"{entity['text']} ({entity['label']})" for entity in found) or "no entity"

    def describe_label(self, label: Label) -> str:
        return ", ".join(kind for kind, _, _ in entities(cast(list[str], label))) or "no entity"


def _first_tokens(windows: Windows) -> dict[int, tuple[int, int]]:
    """By word: its first token, in the row that gives it the most context on both sides."""
    places: dict[int, tuple[int, int]] = {}
    for token, word in enumerate(windows.words):
        if word not in places:
            margins = [
                min(token - start, start + size - 1 - token)
                for start, size in zip(windows.starts, windows.sizes, strict=True)
            ]
            row = margins.index(max(margins))
            places[word] = (row, windows.lead + token - windows.starts[row])
    return places


def entities(tags: Sequence[str]) -> list[Entity]:
    """As conlleval reads IOB1, IOB2, IOBES and BILOU. A tag with no prefix marks one word."""
    found: list[Entity] = []
    may_continue = False
    for index, tag in enumerate(tags):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] in ("-", "_", "") and tag[0] in "BIESLU" else ("S", tag)
        if tag == "O":
            may_continue = False
            continue
        if may_continue and prefix in "IEL" and found[-1][0] == kind:
            found[-1] = (kind, found[-1][1], index + 1)
        else:
            found.append((kind, index, index + 1))
        may_continue = prefix in "BI"
    return found


def _entity_counts(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
    counts = []
    for answer, label in zip(answers, cast(Sequence[list[str]], labels), strict=True):
        found, wanted = set(entities(answer.detail.tags)), set(entities(label))
        counts.append((len(found & wanted), len(found), len(wanted)))
    return np.array(counts, np.float64)


def _word_counts(answers: Sequence[Answer], labels: Sequence[Label]) -> Rows:
    counts = [
        (sum(tag == wanted for tag, wanted in zip(answer.detail.tags, label, strict=True)), len(label))
        for answer, label in zip(answers, cast(Sequence[list[str]], labels), strict=True)
    ]
    return np.array(counts, np.float64)


def _share(fraction: Callable[..., tuple[float, float]]) -> Callable[[Rows], float]:
    def score(rows: Rows) -> float:
        part, whole = fraction(*rows.sum(axis=0))
        return float(100 * part / whole) if whole else 0.0

    return score


def _commonest_tag(labels: Sequence[Label]) -> float:
    tags = [tag for label in cast(Sequence[list[str]], labels) for tag in label]
    return float(100 * np.unique(tags, return_counts=True)[1].max() / len(tags))
