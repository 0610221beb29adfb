"""Decides, from every label that the data holds, which of the model's classes each one means."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from quantfleet_runtime.data import cells
from quantfleet_runtime.data.table import Reading, Unreadable, listed

UNLABELLED = "-1"
NOT_AVAILABLE = ("na", "n/a", "#n/a", "nan", "null", "<na>", "\\n")
_MAX_DISTINCT = 100_000
_PLACEHOLDER = re.compile(r"(?:label|class)[ _]?(\d+)", re.IGNORECASE)
_INTEGER = re.compile(r"-?\d{1,15}", re.ASCII)


def spelled(cell: Any) -> str:
    """One spelling for 1, 1.0, "1,0" and " 01 "; empty for no label."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, list | dict):
        raise Unreadable("holds several values, not one class")
    value = cells.number(cell)
    if value is not None and value.is_integer():
        return str(int(value))
    if isinstance(cell, bytes):
        cell = cell.decode(errors="replace")
    return "" if cell is None or cell != cell else str(cell).strip()


def _loose(name: str) -> str:
    # macOS stores the accents in a folder's name as separate characters.
    name = unicodedata.normalize("NFKC", spelled(name)).casefold()
    return " ".join(re.sub(r"_|(?<=\w)-(?=\w)", " ", name).split())


def is_placeholder(name: str) -> bool:
    return not name or name.isdecimal() or bool(_PLACEHOLDER.fullmatch(name))


class ClassNames:
    """Finds a class by its name in any case, or by one of its synonyms ("tench, Tinca tinca")."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._tiers: list[dict[str, set[int]]] = [defaultdict(set) for _ in range(3)]
        for index, name in enumerate(names):
            self._tiers[0][name].add(index)
            self._tiers[1][_loose(name)].add(index)
            for synonym in name.split(","):
                self._tiers[2][_loose(synonym)].add(index)

    def find(self, label: str) -> set[int]:
        exact, loose, synonyms = self._tiers
        return exact.get(label) or loose.get(_loose(label)) or synonyms.get(_loose(label)) or set()

    @property
    def are_placeholders(self) -> bool:
        return all(_PLACEHOLDER.fullmatch(name) or name == str(i) for i, name in enumerate(self.names))


class LabelMap:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._model = ClassNames(reading.needs.classes)
        self._size = len(reading.needs.classes) or _MAX_DISTINCT
        written = reading.source.label_map
        self._map = {spelled(key): self._target(key, to) for key, to in written.items()}
        self._loose_map = {_loose(key): index for key, index in self._map.items()}

    def _target(self, key: str, to: int | str) -> int | None:
        if isinstance(to, str) and len(found := self._model.find(to)) == 1:
            return min(found)
        if _INTEGER.fullmatch(str(to)) and -1 <= int(to) < self._size:
            return None if int(to) == -1 else int(to)
        raise self._reading.mismatched(
            f'labelMap sends "{key}" to "{to}", which is not exactly one of the model\'s classes '
            f"({listed(self._model.names)}); give a class's name or index"
        )

    def __contains__(self, label: str) -> bool:
        return label in self._map

    def find(self, *spellings: str) -> list[int | None]:
        """Where it sends these spellings of one label, best first. None is no class."""
        exact = [self._map[s] for s in spellings if s in self._map]
        return exact or [self._loose_map[_loose(s)] for s in spellings if _loose(s) in self._loose_map]


class Classes:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._model = ClassNames(reading.needs.classes)
        self._size = len(reading.needs.classes) or _MAX_DISTINCT
        self._first = reading.source.first_class_index
        self._map = LabelMap(reading)
        self._counts: Counter[str] = Counter()
        self._origins: dict[str, str] = {}
        self.own_names: Sequence[str] = ()
        """What the data says that its indices stand for."""

    def is_new(self, label: str) -> bool:
        """Counts the label."""
        self._counts[label] += 1
        return label not in self._origins

    def first_seen(self, label: str, origin: str) -> None:
        self._origins[label] = origin
        if len(self._origins) > _MAX_DISTINCT:
            raise self._reading.mismatched(f"{origin}: the labels hardly ever repeat; set columns.label")

    def decide(self) -> dict[str, int | None]:
        decided: dict[str, int | None] = {}
        numbers = []
        for label in self._origins:
            if mapped := self._map.find(label, self._own_name(label) or label):
                decided[label] = mapped[0]
            elif not label or (label.lower() in (UNLABELLED, *NOT_AVAILABLE) and not self._model.find(label)):
                decided[label] = None
            elif _INTEGER.fullmatch(label):
                numbers.append(label)
            else:
                decided[label] = self._by_name(label)
        decided.update(self._by_number(numbers))
        self._check_minus_one(decided)
        return decided

    def _own_name(self, label: str) -> str | None:
        return self.own_names[int(label)] if label.isdecimal() and int(label) < len(self.own_names) else None

    def _by_name(self, label: str) -> int:
        found = self._model.find(label)
        if len(found) > 1:
            raise self._reading.mismatched(
                f'{self._origins[label]}: "{label}" could be class {" or ".join(map(str, sorted(found)))} '
                "of the model; choose one in labelMap"
            )
        if found:
            return min(found)
        if (placeholder := _PLACEHOLDER.fullmatch(label)) and int(placeholder[1]) < self._size:
            return int(placeholder[1])
        if label.lower() in ("false", "true") and len(self._model.names) == 2:
            return int(label.lower() == "true")
        raise self._reading.mismatched(
            f'{self._origins[label]}: "{label[:60]}" is none of the model\'s classes '
            f"({listed(self._model.names)}); map it in labelMap (to -1 to leave it unlabelled), "
            "or set ignoreLabels"
        )

    def _named(self, names: dict[str, str | None]) -> dict[str, int] | None:
        found = {label: self._model.find(name or "") for label, name in names.items()}
        return (
            {label: min(f) for label, f in found.items()}
            if all(len(f) == 1 for f in found.values())
            else None
        )

    def _by_number(self, labels: list[str]) -> dict[str, int]:
        indices = {label: int(label) - (self._first or 0) for label in labels}
        outside = [label for label, index in indices.items() if not 0 <= index < self._size]
        if labels and self._first is None:
            if self.own_names and (named := self._by_own_names(labels)):
                return named
            if (named := self._named({label: label for label in labels})) is not None:
                if outside or named == indices or self._reading.needs.labels_are_names:
                    return named
                label = next(label for label in labels if named[label] != indices[label])
                raise self._reading.mismatched(
                    f'{self._origins[label]}: {label} could be the class named "{label}" or the class at '
                    f'index {label} ("{self._model.names[int(label)]}"); set firstClassIndex: 0 for indices, '
                    "or give the names in labelMap"
                )
        if outside:
            from_one = self._first is None and all(1 <= int(label) <= self._size for label in labels)
            raise self._reading.mismatched(
                f"{self._origins[outside[0]]}: the label {outside[0]} is not an index of the model's "
                f"{self._size} classes ({listed(self._model.names)}); "
                + ("if the labels count from 1, set firstClassIndex: 1" if from_one else "set labelMap")
            )
        return indices

    def _by_own_names(self, labels: list[str]) -> dict[str, int] | None:
        """A data set and a model often number the same classes differently."""
        own = {label: self._own_name(label) for label in labels}
        if (named := self._named(own)) is not None or self._model.are_placeholders:
            return named
        for label, name in own.items():
            if name and (found := self._model.find(name)) and int(label) not in found:
                raise self._reading.mismatched(
                    f'{self._origins[label]}: the data numbers "{name}" {label} and the model {min(found)}, '
                    f"and not all of its classes ({listed(self.own_names)}) are the model's; set labelMap"
                )
        if not any(self._model.find(name or "") for name in own.values()):
            self._reading.warn(
                f"the data's classes ({listed(self.own_names, 5)}) are matched to the model's "
                f"({listed(self._model.names, 5)}) by index, since their names differ"
            )
        return None

    def _check_minus_one(self, decided: dict[str, int | None]) -> None:
        """Labels -1 and 1, or -1, 0 and 1, would otherwise lose a whole class without a word."""
        signed = {2: {"-1", "1"}, 3: {"-1", "0", "1"}}.get(self._size)
        is_guess = UNLABELLED not in self._map and decided.get(UNLABELLED, 0) is None
        if is_guess and set(decided) - {""} == signed and self._counts[UNLABELLED] >= 10:
            raise self._reading.mismatched(
                f"{self._origins[UNLABELLED]}: -1 marks an unlabelled row, but the labels "
                f'{listed(sorted(signed))} suggest that it is a class; in labelMap, send "-1" to its class, '
                "or to -1 to confirm"
            )
