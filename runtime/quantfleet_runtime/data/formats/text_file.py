"""Text in whatever encoding and with whatever line ends it was saved."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from quantfleet_api.failures import Cause
from quantfleet_runtime.data.table import Reading

MAX_RECORD_CHARACTERS = 32 * 2**20

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WINDOWS_1252 = "quantfleet-windows-1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# As a fallback for single bytes, it also reads files that were joined from both encodings.
codecs.register_error(_WINDOWS_1252, _as_windows_1252)


class TextFile:
    def __init__(self, reading: Reading, name: str, path: Path) -> None:
        self.name, self._reading, self._path = name, reading, path
        self._encoding, self._errors = self._detect()

    def _detect(self) -> tuple[str, str]:
        reading = self._reading
        if encoding := reading.source.encoding:
            try:
                "a".encode(encoding)
            except (LookupError, ValueError):
                message = f'the encoding "{encoding}" is unknown; use a name such as cp949 or shift_jis'
                raise reading.request.failure(Cause.INVALID_SPEC, message) from None
            return encoding, "strict"
        with self._path.open("rb") as file:
            start = file.read(4096)
        for bom, encoding in _BOMS.items():
            if start.startswith(bom):
                return encoding, "strict"
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 16 and min(even, odd) * 10 < max(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le", "strict"
        if even + odd > 2:
            raise reading.invalid(f"{self.name} is not a text file; check uri, or set format or encoding")
        return "utf-8", "strict" if self._is_utf8() else _WINDOWS_1252

    def _is_utf8(self) -> bool:
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        stray = accents = 0
        with self._path.open("rb") as file:
            while stray < 10_000:
                chunk = file.read(1 << 18)
                text = decoder.decode(chunk, final=not chunk)
                if not text.isascii() and (found := len(re.findall("[\udc80-\udcff]", text))):
                    stray += found
                    # Western accents stand among ASCII letters; other scripts come in runs.
                    accents += len(re.findall("(?<![^\0-\x7f])[\udc80-\udcff]{1,2}(?![^\0-\x7f])", text))
                if not chunk:
                    break
        if accents * 10 < stray * 7 and stray > 3:
            raise self._reading.invalid(
                f"{self.name} is neither UTF-8 nor Windows-1252; save it as UTF-8, or set encoding "
                "(such as cp949, shift_jis, gb18030 or cp1251)"
            )
        if stray:
            self._reading.warn(
                f"{self.name} is not UTF-8 and is read as Windows-1252; if wrong, set encoding"
            )
        return not stray

    def _pieces(self, by_line: bool) -> Iterator[str]:
        try:
            with self._path.open(encoding=self._encoding, errors=self._errors) as file:
                read, size = (file.readline, MAX_RECORD_CHARACTERS) if by_line else (file.read, 1 << 16)
                while piece := read(size):
                    if len(piece) == MAX_RECORD_CHARACTERS:
                        raise self.too_long()
                    # Joined files have a byte order mark at the start of each part.
                    yield piece.lstrip("\ufeff")
        except UnicodeError:
            message = f"{self.name} is not valid {self._encoding}; save it as UTF-8, or correct encoding"
            raise self._reading.invalid(message) from None

    def lines(self) -> Iterator[str]:
        """Every kind of line end arrives as a newline."""
        return self._pieces(by_line=True)

    def chunks(self) -> Iterator[str]:
        return self._pieces(by_line=False)

    def too_long(self) -> Exception:
        return self._reading.request.failure(
            Cause.LIMIT_EXCEEDED,
            f"{self.name} has a record of over {MAX_RECORD_CHARACTERS:,} characters; "
            "save it with a row per line",
        )
