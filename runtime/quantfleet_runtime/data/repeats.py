"""Rows with the same input are one piece of evidence: what counts as the same, and which label it gets."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from quantfleet_runtime.core.samples import Label, Sample
from quantfleet_runtime.data.sampling import sampling_key


def identity(inputs: Mapping[str, Any]) -> bytes:
    """Equal for texts that differ only in their white space or in how their accents are stored."""
    plain = {
        role: " ".join(unicodedata.normalize("NFC", value).split()) if isinstance(value, str) else value
        for role, value in inputs.items()
    }
    return Sample(plain).fingerprint()


@dataclass
class Version:
    """The copies that also have their label and slices in common."""

    noted: Any
    slices: dict[str, str]
    origin: str
    count: int = 1


@dataclass(frozen=True)
class Settled:
    label: Label | None
    version: Version
    is_disputed: bool


class Copies:
    """All the rows that hold one input. Nothing here depends on the order in which they were added."""

    def __init__(self, key: int, inputs: dict[str, Any]) -> None:
        self.key, self.inputs = key, inputs
        self.versions: dict[str, Version] = {}

    def add(self, version: Version) -> None:
        known = self.versions.setdefault(repr((version.noted, version.slices)), version)
        if known is not version:
            known.count += version.count

    def add_spelling(self, inputs: dict[str, Any]) -> None:
        self.inputs = min(self.inputs, inputs, key=_texts)

    @property
    def repeats(self) -> int:
        return sum(version.count for version in self.versions.values()) - 1

    @property
    def origin(self) -> str:
        return next(iter(self.versions.values())).origin

    def settle(self, resolve: Callable[[Any], Label | None]) -> Settled:
        """The most frequent label, and its most frequent slices. A tie goes by lot, to favour no class."""
        labelled = [(resolve(version.noted), version) for version in self.versions.values()]
        votes: Counter[str] = Counter()
        for label, version in labelled:
            if label is not None:
                votes[repr(label)] += version.count

        def rank(entry: tuple[Label | None, Version]) -> tuple[int, ...]:
            label, version = repr(entry[0]), entry[1]
            lots = (sampling_key(label, self.key), sampling_key(repr(version.slices), self.key))
            return votes[label], lots[0], version.count, lots[1]

        return Settled(*max(labelled, key=rank), is_disputed=len(votes) > 1)


def _texts(inputs: Mapping[str, Any]) -> list[str]:
    return [inputs[role] for role in sorted(inputs) if isinstance(inputs[role], str)]
