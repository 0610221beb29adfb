"""An artifact's summary travels in a termination message of 4 KiB, beside a message of its own."""

from collections.abc import Sequence

_WARNINGS = 4
_WARNING_BYTES = 220
_RECIPE_BYTES = 120
_ADVICE_BYTES = 300


def brief_warnings(warnings: Sequence[str]) -> list[str]:
    brief = [_shorten(warning, _WARNING_BYTES) for warning in warnings[:_WARNINGS]]
    if (more := len(warnings) - len(brief)) > 0:
        brief.append(f"{more} more in the report")
    return brief


def brief_recipe(name: str) -> str:
    return _shorten(name, _RECIPE_BYTES)


def brief_advice(text: str) -> str:
    return _shorten(text, _ADVICE_BYTES)


def _shorten(text: str, limit: int) -> str:
    # JSON spells a control character in six bytes.
    encoded = "".join(c if c.isprintable() else " " for c in text).encode()
    return encoded.decode() if len(encoded) <= limit else encoded[: limit - 3].decode(errors="ignore") + "..."
