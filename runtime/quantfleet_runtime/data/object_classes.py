"""Decides which of a detector's classes each of the data's categories means."""

from collections.abc import Mapping
from functools import cached_property

from quantfleet_runtime.data.classes import NOT_AVAILABLE, ClassNames, LabelMap, is_placeholder
from quantfleet_runtime.data.table import Reading, listed

_OR_MAP = "or map each in labelMap"


class ObjectClasses:
    """Only a category that has an object must be one of the model's."""

    def __init__(self, reading: Reading, declared: Mapping[int, str]) -> None:
        self._reading, self._declared = reading, dict(sorted(declared.items()))
        self._model, self._map = ClassNames(reading.needs.classes), LabelMap(reading)

    def index(self, category: str, origin: str) -> int | None:
        """None for objects that are to be left out."""
        number = int(category) if category.removeprefix("-").isdecimal() else None
        name = category if number is None else self._declared.get(number, "")
        if mapped := self._map.find(category, name or category):
            return mapped[0]
        if number is None:
            return self._by_name(name, None, origin)
        if (first := self._reading.source.first_class_index) is not None:
            return self._checked(number - first, number, origin)
        if self._declared and number not in self._declared:
            raise self._reading.mismatched(
                f"{origin}: the class {number} is none of those that the data declares "
                f"({listed(self._declared)}); declare it, or map it in labelMap (to -1 to leave it out)"
            )
        if self._goes_by_name:
            return self._by_name(name, number, origin)
        return self._checked(number - self._first_id, number, origin)

    @cached_property
    def _goes_by_name(self) -> bool:
        names = self._declared.values()
        if self._model.are_placeholders:
            return False
        if not all(map(is_placeholder, names)):
            return True
        return bool(names) and all(map(self._model.find, names))  # A detector of digits has such names.

    def _by_name(self, name: str, number: int | None, origin: str) -> int:
        found = self._model.find(name)
        if len(found) == 1:
            return min(found)
        if number is not None and (index := self._aligned.get(number)) is not None:
            self._reading.warn(
                f'the class "{name}" is taken for the model\'s "{self._model.names[index]}", which has its '
                "place among as many classes; if that is wrong, set labelMap"
            )
            return index
        problem = "could be several" if found else "is none"
        raise self._reading.mismatched(
            f'{origin}: "{name[:60]}" {problem} of the model\'s classes ({listed(self._model.names)}); '
            "map it in labelMap (to -1 to leave its objects out), or set ignoreLabels"
        )

    @cached_property
    def _aligned(self) -> dict[int, int]:
        """By position, where most names agree and the rest are spelled otherwise, such as "aeroplane"."""
        real = [i for i, name in enumerate(self._model.names) if name.lower() not in NOT_AVAILABLE]
        for indices in (range(len(self._model.names)), real):
            if len(indices) == len(self._declared):
                places = dict(zip(self._declared, indices, strict=True))
                found = {number: self._model.find(name) for number, name in self._declared.items()}
                agree = [places[number] in own for number, own in found.items() if own]
                if all(agree) and len(agree) * 2 > len(places):
                    return places
        return {}

    @cached_property
    def _first_id(self) -> int:
        """The ID of the model's first class, where there are no names to go by."""
        ids, size = list(self._declared), len(self._model.names)
        from_one = bool(ids) and ids == list(range(1, size + 1))
        if ids and size and not from_one and ids != list(range(len(ids))) and ids[-1] != size - 1:
            raise self._reading.mismatched(
                f"the data's {len(ids)} category IDs ({listed(ids, 5)}, up to {ids[-1]}) may not be the "
                f"indices of the model's {size} classes, and there are no names to match; name the model's "
                f"classes in model.labels, set firstClassIndex if the IDs are indices, {_OR_MAP}"
            )
        if from_one or len(ids) != size:
            self._reading.warn(
                f"classes are matched by index, counted from {int(from_one)}, since "
                f"{'the model' if self._model.are_placeholders else 'the data'} does not name them; "
                f"set firstClassIndex to confirm, {_OR_MAP}"
            )
        return int(from_one)

    def _checked(self, index: int, number: int, origin: str) -> int:
        names = self._model.names
        if index >= 0 and (not names or (index < len(names) and names[index].lower() != "n/a")):
            return index
        raise self._reading.mismatched(
            f"{origin}: the class {number} is not an index of the model's {len(names)} classes "
            f"({listed(names)}); name the classes in the data and in model.labels, set firstClassIndex: 1 "
            f"if they count from 1, {_OR_MAP} (to -1 to leave it out)"
        )
