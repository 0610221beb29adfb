"""A word per line with its tags beside it, and a blank line between sentences."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from quantfleet_runtime.data.classes import ClassNames
from quantfleet_runtime.data.formats.text_file import TextFile
from quantfleet_runtime.data.sampling import Reservoir, sampling_key
from quantfleet_runtime.data.table import PREVIEW_ROWS, Reading, Rows, Table, Unreadable, numbered, simplified

_COMMENT = re.compile(r"# (?:[\w .]+ ?[=:] ?\S|id |newdoc|newpar)")
_MAX_WORDS = 100_000
_TAG = re.compile(r"[BIESLU][-_]\S+")
_WORD_NAMES = ("token", "tokens", "word", "words")
_TAG_NAMES = ("tag", "tags", "label", "labels", "ner", "nertag", "nertags")


def _sentences(file: TextFile) -> Iterator[tuple[int, list[list[str]]]]:
    sentence: list[list[str]] = []
    start = 0
    for number, line in enumerate(file.lines(), 1):
        line = line.strip(" \t\n")
        if not line or line.startswith("-DOCSTART-"):
            if sentence:
                yield start, sentence
            sentence = []
        elif sentence or not _COMMENT.match(line):
            start = start if sentence else number
            # Not str.split(), for which a no-break space, a word in some corpora, is a separator.
            sentence.append(re.split(r" *\t[ \t]*" if "\t" in line else " +", line))
            if len(sentence) > _MAX_WORDS:
                raise file.too_long()
    if sentence:
        yield start, sentence


def has_tagged_words(file: TextFile) -> bool:
    """Tells CoNLL in a .tsv file from a table with a sentence in each row."""
    lines = [line for line in islice(file.lines(), PREVIEW_ROWS) if line.strip()]
    tagged = [line for line in lines if re.fullmatch(rf"(\S+\t)+(O|{_TAG.pattern})(\t\S+)*", line.strip())]
    return len(tagged) * 2 > len(lines)


def is_conll(file: TextFile) -> bool:
    lines = [line.split() for line in islice(file.lines(), PREVIEW_ROWS) if not _COMMENT.match(line)]
    lines = [cells for cells in lines if cells]
    widths = Counter(map(len, lines)).most_common(1)
    has_tags = any(cell == "O" or _TAG.fullmatch(cell) for cells in lines for cell in cells[1:])
    return bool(widths) and widths[0][1] >= len(lines) * (0.6 if has_tags else 0.95)


def read(reading: Reading, name: str, path: Path) -> Table:
    return table_of(reading, TextFile(reading, name, path))


def table_of(reading: Reading, file: TextFile) -> Table:
    drawn: Reservoir[list[list[str]]] = Reservoir(PREVIEW_ROWS)
    for _, sentence in _sentences(file):
        drawn.offer(sampling_key(repr(sentence)), sentence)
    head = drawn.in_order()
    width = Counter(len(word) for sentence in head for word in sentence).most_common(1)[0][0] if head else 1
    words = [word for sentence in head for word in sentence if len(word) == width]
    is_numbered = width > 1 and all(re.fullmatch(r"\d+([-.]\d+)?", word[0]) for word in words)
    top = next((word for _, sentence in _sentences(file) for word in sentence if len(word) == width), None)
    header = top if top and simplified(top[0]) in _WORD_NAMES and simplified(top[-1]) in _TAG_NAMES else None
    columns = numbered(width)
    columns[is_numbered] = "tokens"
    if (tags := _tag_column(reading, words, range(is_numbered + 1, width))) is not None:
        columns[tags] = "tags"

    def rows(_: Collection[str]) -> Rows:
        for line, sentence in _sentences(file):
            # CoNLL-U lists a contraction (1-2) before its words, and implied words (1.1) among them.
            kept = [w for w in sentence if w != header and not (is_numbered and re.search(r"\d[-.]\d", w[0]))]
            if odd := next((word for word in kept if len(word) != width), None):
                yield line, Unreadable(f'"{" ".join(odd)[:40]}" has {len(odd)} columns, not {width}')
            elif kept:
                yield line, dict(zip(columns, map(list, zip(*kept, strict=True)), strict=True))

    return Table(file.name, columns, rows, unit="line")


def _tag_column(reading: Reading, words: list[list[str]], positions: range) -> int | None:
    """The column with the most of the model's tags: not part of speech, chunks, or a column of zeros."""
    known = ClassNames([*reading.needs.classes, *reading.source.label_map])

    def fit(position: int) -> tuple[int, bool, int, int]:
        tags = {word[position] for word in words}
        named = sum(bool(known.find(tag)) for tag in tags if not tag.isdecimal())
        return named, any(map(_TAG.fullmatch, tags)), min(len(tags), 2), position

    return max(positions, key=fit, default=None)
