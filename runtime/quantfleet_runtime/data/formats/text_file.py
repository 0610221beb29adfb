"""Text in whatever encoding and with whatever line ends it was saved."""

import codecs
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import chardet

from quantfleet_api.failures import Cause
from quantfleet_runtime.data.table import Reading

MAX_RECORD_CHARACTERS = 32 * 2**20

# Among all that chardet knows, a few Western accents fit several other Latin code pages as well.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "koi8-r"),
    *("cp932", "euc_jis_2004", "cp949", "gb18030", "big5hkscs"),
)
_LEAST_CONFIDENCE = 0.1
"""Below it, chardet takes a few Western accents for another script."""
# Separators, end marks and a terminal's codes, for which chardet would call a file binary.
_WITHOUT_CONTROLS = bytes.maketrans(b"\x01\x02\x03\x07\x08\x1a\x1b\x1c\x1d\x1e\x1f", b" " * 11)
_WINDOWS_1252 = "quantfleet-windows-1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# With it, UTF-8's decoder also reads Windows-1252, and files that were joined from both.
codecs.register_error(_WINDOWS_1252, _as_windows_1252)


class TextFile:
    def __init__(self, reading: Reading, name: str, path: Path) -> None:
        self.name, self._reading, self._path = name, reading, path
        self._encoding = reading.source.encoding or self._detect()
        self._errors = "strict"
        if not reading.source.encoding and self._encoding in ("ascii", "utf-8", "utf-8-sig", "cp1252"):
            self._encoding, self._errors = "utf-8", _WINDOWS_1252
        try:
            "a".encode(self._encoding)
        except (LookupError, ValueError):
            message = f'the encoding "{self._encoding}" is unknown; use a name such as cp949 or shift_jis'
            raise reading.request.failure(Cause.INVALID_SPEC, message) from None

    def _detect(self) -> str:
        with self._path.open("rb") as file:
            # chardet reads only the start of what it is given, and the first accent may be in the last row.
            blocks = iter(partial(file.read, 4096), b"")
            sample = next(blocks, b"") + b"".join(islice((b for b in blocks if not b.isascii()), 64))
        sample = sample.translate(_WITHOUT_CONTROLS)
        guess = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
        if (encoding := guess["encoding"]) is None:
            raise self._reading.invalid(
                f"{self.name} is not a text file; check uri, or set format or encoding"
            )
        if not encoding.startswith(("ascii", "utf")):
            encoding = encoding if guess["confidence"] >= _LEAST_CONFIDENCE else "cp1252"
            self._reading.warn(f"{self.name} is not UTF-8 and is read as {encoding}; if wrong, set encoding")
        return encoding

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
