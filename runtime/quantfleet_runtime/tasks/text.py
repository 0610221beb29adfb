"""Text into token tensors, as transformers would make them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from quantfleet_api.failures import Cause, Failure
from quantfleet_runtime.core.samples import Value
from quantfleet_runtime.core.tensors import Tensors, TensorSpec
from quantfleet_runtime.tasks.base import Task
from quantfleet_runtime.tasks.settings import TOKENIZER, TaskSettings, TextSettings

MAX_WINDOWS = 32
"""A long text's windows run as one batch, so this bounds the memory that one request can take."""

_CHARACTERS_PER_TOKEN = 100
"""Far above any language's. What lies beyond the model's reach by this measure is not even tokenized."""


def text_input(name: str) -> TensorSpec:
    return TensorSpec(name=name, dtype="object", shape=[-1])


def text_of(inputs: Mapping[str, Value], role: str) -> str:
    value = inputs.get(role)
    if value is None:
        raise Failure(Cause.INVALID_DATA, f'the input "{role}" is missing')
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            value.encode()  # JSON can hold half of a surrogate pair, which the tokenizer cannot.
            return value
    except UnicodeError as error:
        raise Failure(Cause.INVALID_DATA, f'the input "{role}" is not valid UTF-8 text') from error
    raise Failure(Cause.INVALID_DATA, f'the input "{role}" must be text')


@dataclass(frozen=True)
class Lengths:
    tokens: list[int]
    """By row."""
    truncated: bool


@dataclass(frozen=True)
class Windows:
    """A text cut into overlapping rows. Token `starts[row] + i` lies at `lead + i` of its row."""

    tensors: Tensors
    lead: int
    starts: list[int]
    sizes: list[int]
    offsets: list[tuple[int, int]]
    """By token: its characters in the text, or in its word if the text came as words."""
    words: list[int]


class TextEncoder:
    def __init__(self, settings: TextSettings, folder: Path, *, truncate: bool) -> None:
        self.settings = settings
        try:
            self._tokenizer: Any = Tokenizer.from_file(str(folder / TOKENIZER))
        except Exception as error:  # tokenizers raises nothing narrower.
            raise ValueError(f"{TOKENIZER}: {error}") from error
        # Set once: changing a tokenizer while another thread uses it is an error.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if truncate:
            side = "left" if settings.truncate_left else "right"
            self._tokenizer.enable_truncation(settings.max_length, direction=side)
        self._reach = settings.max_length * _CHARACTERS_PER_TOKEN

    def rows(self, texts: Sequence[tuple[str, ...]]) -> tuple[Tensors, Lengths]:
        """One row for each text or pair of texts, cut to the model's length."""
        reach = slice(-self._reach, None) if self.settings.truncate_left else slice(self._reach)
        encodings = [self._tokenizer.encode(*(text[reach] for text in row)) for row in texts]
        rows = [(encoding.ids, encoding.type_ids) for encoding in encodings]
        if not all(ids for ids, _ in rows):
            raise Failure(Cause.INVALID_DATA, "the text is empty, and this model needs at least one token")
        truncated = any(encoding.overflowing for encoding in encodings) or any(
            len(text) > self._reach for row in texts for text in row
        )
        return self._tensors(rows), Lengths([len(ids) for ids, _ in rows], truncated)

    def windows(self, text: str | list[str], question: str | None = None) -> Windows:
        """Covers all of `text`, repeating the question and the special tokens in every row."""
        size = len(text) if isinstance(text, str) else sum(map(len, text))
        if size > self._reach * MAX_WINDOWS // 10:
            raise self._too_long()
        if question is None:
            encoding = self._tokenizer.encode(text, is_pretokenized=isinstance(text, list))
        else:
            encoding = self._tokenizer.encode(self._shortened(question), text)
        ids, types, part = encoding.ids, encoding.type_ids, int(question is not None)
        body = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence == part]
        first, last = (body[0], body[-1] + 1) if body else (len(ids), len(ids))
        room = self.settings.max_length - (len(ids) - len(body))
        if room < 1 or not ids:
            raise Failure(Cause.INVALID_DATA, "the text is empty, or the question leaves no room for it")
        step = room - min(self.settings.stride, room // 2)
        starts = list(range(0, max(len(body) - room, 0) + step, step))
        if len(starts) > MAX_WINDOWS:
            raise self._too_long()
        sizes = [min(room, len(body) - start) for start in starts]

        def window(values: list[int], start: int, length: int) -> list[int]:
            return values[:first] + values[first + start : first + start + length] + values[last:]

        rows = [(window(ids, *at), window(types, *at)) for at in zip(starts, sizes, strict=True)]
        offsets, words = encoding.offsets[first:last], encoding.word_ids[first:last]
        return Windows(self._tensors(rows), first, starts, sizes, offsets, words)

    def _shortened(self, question: str) -> str:
        """A question may take up to half of each row."""
        most = self.settings.max_length // 2
        if len(question.encode()) < most:
            return question
        offsets = self._tokenizer.encode(question[: self._reach], add_special_tokens=False).offsets
        return question[: offsets[most][0] if len(offsets) > most else self._reach]

    def _too_long(self) -> Failure:
        return Failure(
            Cause.LIMIT_EXCEEDED,
            f"the text needs more than {MAX_WINDOWS} windows of {self.settings.max_length} tokens; "
            "send it in parts",
        )

    def _tensors(self, rows: Sequence[tuple[list[int], list[int]]]) -> Tensors:
        settings = self.settings
        length = settings.max_length if settings.fixed_length else max(len(ids) for ids, _ in rows)
        tensors = {}
        for spec in settings.inputs:
            tensor = np.full((len(rows), length), pad_value(settings, spec.holds), spec.dtype)
            for row, (ids, types) in zip(tensor, rows, strict=True):
                parts: dict[str, Any] = {
                    "ids": ids,
                    "typeIds": types,
                    "mask": 1,
                    "positions": range(len(ids)),
                }
                row[: len(ids)] = parts[spec.holds]
            tensors[spec.name] = tensor
        return tensors


def pad_value(settings: TextSettings, part: str) -> int:
    return {"ids": settings.pad_id, "typeIds": settings.pad_type_id}.get(part, 0)


class TextTask(Task):
    truncates = True
    """Whether a long text is cut off, rather than covered by several rows."""

    def __init__(self, settings: TaskSettings, folder: Path) -> None:
        super().__init__(settings, folder)
        if text := settings.text:
            self.mask_input = next((spec.name for spec in text.inputs if spec.holds == "mask"), None)
            if text.paddable:
                self.pad_values = {spec.name: pad_value(text, spec.holds) for spec in text.inputs}

    @cached_property
    def encoder(self) -> TextEncoder:
        if self.settings.text is None:
            raise ValueError("it does not say how text is tokenized")
        return TextEncoder(self.settings.text, self.folder, truncate=self.truncates)

    def load(self) -> None:
        _ = self.encoder
