"""Reading a config so that no key is dropped without a word."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from quantfleet_api.failures import Cause, Failure

T = TypeVar("T")

_LOWEST_OPSET = 13
_FILE_READERS = (
    "arrow",
    "csv",
    "generator",
    "imagefolder",
    "json",
    "pandas",
    "parquet",
    "text",
    "webdataset",
)
"""What `datasets` calls a data set that was loaded from the user's own files."""


@dataclass
class Imported:
    spec: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    pixel_outputs: list[int] = field(default_factory=list)
    """Positions, which only the model can turn into names."""

    def put(self, path: str, value: object) -> None:
        """Sets a field such as `gate.data.split`, unless the value is None."""
        if value is not None:
            *sections, name = path.split(".")
            section = self.spec
            for key in sections:
                section = section.setdefault(key, {})
            section[name] = value


class Settings:
    """One object of a config. It remembers which keys were asked for."""

    def __init__(self, values: Mapping[Any, Any], file: str, notes: list[str], prefix: str = "") -> None:
        self._values = {str(key): value for key, value in values.items() if value is not None}
        self._file, self._notes, self._prefix = file, notes, prefix
        self._unread = dict(self._values)
        self._sections: list[Settings] = []

    def __bool__(self) -> bool:
        return bool(self._values)

    def get(self, key: str, kind: type[T]) -> T | None:
        self._unread.pop(key, None)
        if key not in self._values:
            return None
        try:
            return TypeAdapter(kind).validate_python(self._values[key])
        except ValidationError as error:
            raise self.invalid(key, error.errors()[0]["msg"].lower()) from None

    def get_or(self, key: str, kind: type[T], default: T) -> T:
        value = self.get(key, kind)
        return default if value is None else value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        """Optimum has written its enums both as `QDQ` and as `QuantFormat.QDQ`."""
        name = (self.get(key, str) or default or "").strip().rpartition(".")[2]
        if (found := {key.lower(): value for key, value in choices.items()}.get(name.lower())) is None:
            raise self.invalid(key, f"it must be one of {', '.join(choices)}")
        return found

    def section(self, key: str) -> "Settings":
        values = self.get(key, dict[Any, Any]) or {}
        self._sections.append(Settings(values, self._file, self._notes, f"{self._prefix}{key}."))
        return self._sections[-1]

    def ignore(self, *keys: str) -> None:
        """For what has no bearing on the model."""
        for key in keys:
            self._unread.pop(key, None)

    def usually(self, **defaults: object) -> None:
        """For options with no counterpart, which matter only where they were changed."""
        self.ignore(*(key for key, default in defaults.items() if str(self._values.get(key)) == str(default)))

    def drop(self, key: str, why: str, value: object = None) -> None:
        self._unread.pop(key, None)
        shown = str(self._values.get(key) if value is None else value)
        shown = shown if len(shown) <= 80 else f"{shown[:77]}..."
        self._notes.append(f"not carried over: {self._prefix}{key} ({shown}); {why}")

    def name_the_rest(self) -> None:
        for key in list(self._unread):
            self.drop(key, "QuantFleet has no such option")
        for section in self._sections:
            section.name_the_rest()

    def invalid(self, key: str, problem: str) -> Failure:
        value = f"is {str(self._values[key])[:60]}" if key in self._values else "is missing"
        return Failure(Cause.INVALID_SPEC, f"--from: {self._prefix}{key} in {self._file} {value}; {problem}")


def take_opset(settings: Settings, imported: Imported) -> None:
    opset = settings.get("opset", int)
    if opset is not None and opset < _LOWEST_OPSET:
        settings.drop("opset", f"the lowest that QuantFleet exports at is {_LOWEST_OPSET}")
    else:
        imported.put("optimization.opset", opset)


def data_source(settings: Settings, name_key: str, config_key: str) -> dict[str, Any] | None:
    """What `datasets.load_dataset` would have read, unless the config does not say where that is."""
    name, config = settings.get(name_key, str), settings.get(config_key, str)
    if name in _FILE_READERS:
        settings.drop(name_key, "it does not say where the files are")
    if not name or name in _FILE_READERS:
        return None
    is_path = name.startswith((".", "/", "~")) or Path(name).exists()
    uri = name if is_path else f"hf://datasets/{name}"
    return {"uri": uri} | ({"config": config} if config and config != "default" else {})
