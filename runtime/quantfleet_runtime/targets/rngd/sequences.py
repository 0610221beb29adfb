"""From a user's texts and chats to the tokens that calibrate a model and those that score it."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.schema import Record
from quantfleet_api.spec.data import DataSource
from quantfleet_api.spec.root import RngdSpec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.prepared import SourcePin
from quantfleet_runtime.core.samples import DataNeeds, Sample
from quantfleet_runtime.data import read_dataset
from quantfleet_runtime.data.chats import Chat, content_of

log = logging.getLogger(__name__)

_CALIBRATION, _GATE = "calibration.data", "gate.data"
_LENGTH, _TOKENS = 1024, 16_384
_CHARACTERS_A_TOKEN = 3
"""On the low side for prose, so that a passage of a plain file mostly fits in one sequence."""
_READ_FOR_EACH_SCORED = 8
"""Prompts are computed but not scored. This bounds the gate's time where answers are short."""
_TEMPLATE_DATE = "01 Jan 2025"
"""Llama's chat templates otherwise print today's date, which would give each day another verdict."""


class Passage(Record):
    tokens: list[int]
    scored: list[int]
    """The positions whose prediction of the next token counts."""


_PASSAGES = TypeAdapter(list[Passage])


def write_passages(path: Path, passages: list[Passage]) -> None:
    path.write_bytes(_PASSAGES.dump_json(passages))


def read_passages(path: Path) -> list[Passage]:
    return _PASSAGES.validate_json(path.read_bytes())


@dataclass
class Texts:
    calibration: list[Passage] = field(default_factory=list)
    gate: list[Passage] = field(default_factory=list)
    pins: dict[str, SourcePin] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read_texts(spec: RngdSpec, tokenizer: Any, access: Access, *, limit: int, calibrates: bool) -> Texts:
    """`limit` is the model's longest input. No row is scored twice, or after it has calibrated."""
    gate, calibration, texts = spec.gate, spec.calibration, Texts()
    length = gate.sequence_length or min(_LENGTH, limit)
    if length > limit:
        message = f"gate.sequenceLength is {length}, but the model reads at most {limit} tokens; lower it"
        raise Failure(Cause.UNSUPPORTED_OPTIONS, message)
    if calibrates and calibration is None:
        message = "calibration: this family's activation scales are measured on text; set calibration.data"
        raise Failure(Cause.INVALID_SPEC, message)
    if calibration and not calibrates and (gate.data or calibration.has("samples")):
        unused = _CALIBRATION if gate.data else "calibration.samples"
        texts.warnings.append(f"{unused} was not used, because this model needs no calibration")
    wanted = gate.max_tokens or max(_TOKENS, gate.min_tokens)
    reserved = calibration.samples if calibration and calibrates else 0
    encoder = _Encoder(tokenizer, length, texts.warnings)

    def read(name: str, source: DataSource, count: int) -> Sequence[Sample]:
        needs = DataNeeds(("text",), passage_characters=length * _CHARACTERS_A_TOKEN)
        seed = calibration.seed if calibration else 0
        dataset = read_dataset(source, name, needs, access, count=count, seed=seed, distinct=True)
        texts.pins[name] = dataset.pin
        texts.warnings += dataset.warnings
        return dataset.samples

    rows: Sequence[Sample] = ()
    if calibration and (calibrates or not gate.data):
        rows = read(_CALIBRATION, calibration.data, reserved + (0 if gate.data else wanted))
    if calibrates:
        encoded = encoder.rows(_CALIBRATION, calibration.data, rows[:reserved]) if calibration else ()
        texts.calibration = [windows[0] for windows in encoded]
        if not texts.calibration:
            raise Failure(Cause.TOO_FEW_SAMPLES, f"{_CALIBRATION}: none of its rows has two tokens; add text")
        if len(rows) < reserved:
            texts.warnings.append(
                f"calibration.samples is {reserved}, but {_CALIBRATION} has only {len(rows)} rows"
            )

    name, source = (_GATE, gate.data) if gate.data else (_CALIBRATION, calibration and calibration.data)
    assert source
    offered = read(name, source, wanted) if gate.data else rows[reserved:]
    seen = {tuple(passage.tokens) for passage in texts.calibration}
    texts.gate, repeats = _chosen(encoder.rows(name, source, offered), seen, wanted)
    if repeats > len(texts.gate) // 20:
        texts.warnings.append(
            f"{name}: the gate left out {repeats} rows that repeat others or served to calibrate"
        )
    if (count := sum(len(passage.scored) for passage in texts.gate)) < gate.min_tokens:
        raise _too_few(spec, name, count, texts, wanted, encoder)
    log.info("Tokens: %d to calibrate, %d to score", sum(len(p.tokens) for p in texts.calibration), count)
    return texts


def _chosen(
    rows: Iterable[list[Passage]], seen: set[tuple[int, ...]], wanted: int
) -> tuple[list[Passage], int]:
    repeats = 0

    def by_depth() -> Iterator[Passage]:
        """Every row's start before any row's rest, so that one long document does not decide."""
        nonlocal repeats
        rests: list[tuple[int, Passage]] = []
        for first, *rest in rows:
            if tuple(first.tokens) in seen:
                repeats += 1
                continue
            rests += enumerate(rest)
            yield first
        yield from (passage for _, passage in sorted(rests, key=lambda entry: entry[0]))

    chosen, left, readable = [], wanted, wanted * _READ_FOR_EACH_SCORED
    for passage in by_depth():
        if passage.scored and tuple(passage.tokens) not in seen:
            seen.add(tuple(passage.tokens))
            scored = passage.scored[:left]
            chosen.append(Passage(tokens=passage.tokens[: scored[-1] + 2], scored=scored))
            left, readable = left - len(scored), readable - len(chosen[-1].tokens)
            if not left or readable <= 0:
                break
    return chosen, repeats


def _too_few(
    spec: RngdSpec, name: str, count: int, texts: Texts, wanted: int, encoder: "_Encoder"
) -> Failure:
    fix = "add text"
    if sum(len(passage.tokens) for passage in texts.gate) >= wanted * _READ_FOR_EACH_SCORED:
        fix = "only the answers of chats are scored, so raise gate.maxTokens to read more of them"
    elif encoder.cut_off:
        fix = f"{encoder.cut_off} chats are cut off before their answer, so raise gate.sequenceLength"
    elif texts.calibration:
        fix = f"calibration takes {len(texts.calibration)} rows, so add text, lower calibration.samples"
    return Failure(
        Cause.TOO_FEW_SAMPLES,
        f"{name}: it leaves {count} tokens to score, and gate.minTokens is {spec.gate.min_tokens}; {fix}, "
        "or lower gate.minTokens",
    )


class _Encoder:
    def __init__(self, tokenizer: Any, length: int, warnings: list[str]) -> None:
        self._tokenizer, self._length, self._warnings = tokenizer, length, warnings
        self.cut_off = 0

    def rows(self, name: str, source: DataSource, samples: Sequence[Sample]) -> Iterator[list[Passage]]:
        """Each row as its sequences. Lazy, because the gate rarely needs all that was sampled."""
        refused = 0
        for sample in samples:
            content = content_of(sample.inputs)
            try:
                windows = self._text(content) if isinstance(content, str) else self._chat(content)
            except Exception as error:  # A template may raise anything.
                refused += 1
                message = f"{name}: the model's chat template refuses {sample.origin} ({error})"
                if refused > source.max_unreadable_percent / 100 * len(samples):
                    fix = "repair such rows, or raise maxUnreadablePercent"
                    raise Failure(Cause.INVALID_DATA, f"{message}; {fix}") from error
                if refused == 1:
                    self._warnings.append(f"{message}; such rows were skipped")
                continue
            if windows:
                yield windows

    def _text(self, text: str) -> list[Passage]:
        tokens = self._tokenizer(text, verbose=False)["input_ids"]
        # A model that was trained with a first token is lost without it, in any part of a text.
        start = tokens[:1] if tokens[:1] == [self._tokenizer.bos_token_id] else []
        step = self._length - len(start)
        windows = (start + tokens[at : at + step] for at in range(len(start), len(tokens), step))
        return [Passage(tokens=w, scored=list(range(len(w) - 1))) for w in windows if len(w) > 1]

    def _chat(self, chat: Chat) -> list[Passage]:
        """Only answers are scored: most fine-tunes were never trained to predict the rest."""
        text = self._tokenizer.apply_chat_template(
            chat.messages, tools=chat.tools, tokenize=False, date_string=_TEMPLATE_DATE
        )
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens, spans = encoded["input_ids"][: self._length], list(_answers(text, chat))
        scored = [
            position
            for position, (start, end) in enumerate(encoded["offset_mapping"][1 : len(tokens)])
            if not spans or any(start < last and end > first for first, last in spans)
        ]
        if not scored:
            self.cut_off += 1
            if self.cut_off == 1:
                self._warnings.append(
                    f"chats whose first answer starts after {self._length} tokens are not scored; "
                    "raise gate.sequenceLength to include them"
                )
        return [Passage(tokens=tokens, scored=scored)] if len(tokens) > 1 else []


def _answers(text: str, chat: Chat) -> Iterator[tuple[int, int]]:
    """Where the assistant's words lie in the rendered chat. Few templates mark them themselves."""
    cursor = 0
    for message, following in zip(chat.messages, [*chat.messages[1:], None], strict=True):
        # Templates trim a turn, and drop or respace the reasoning before </think>.
        written = f"{message.get('reasoning_content', '')}</think>{message['content']}"
        parts = [part.strip() for part in written.replace("<think>", "").split("</think>")]
        if message["role"] == "system" and following and (asked := following["content"].strip()):
            # Some move the system prompt to the last question.
            parts = [] if 0 <= _find(text, asked, cursor) < _find(text, parts[1], cursor) else parts
        for call in message.get("tool_calls", ()):
            parts += [call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)]
        for part in filter(None, parts):
            if (found := _find(text, part, cursor)) >= 0:
                cursor = found + len(part)
                if message["role"] == "assistant":
                    yield found, cursor


def _find(text: str, part: str, start: int) -> int:
    """A place where it stands by itself comes first: an answer such as "a" also lies within "assistant"."""
    first = found = text.find(part, start)
    while part and found >= 0:
        end = found + len(part)
        if not any(re.fullmatch(r"\w\w", text[max(0, edge - 1) : edge + 1]) for edge in (found, end)):
            return found
        found = text.find(part, found + 1)
    return first
