"""Rows of a user's data, and the file that carries them from one stage to the next.

Samples stay raw (text, image bytes), so the gate scores through the very preprocessing that the
server runs, and a thousand photos take megabytes rather than gigabytes.
"""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from quantfleet_runtime.core.tensors import TensorSpec

Value = str | bytes | list[str] | NDArray[Any]
"""Text, an encoded image, a sentence split into words, or a tensor with a batch axis of one."""

Relevance = dict[str, float]
"""By ID, in the order of a query's passages: how relevant each is. 0 is not at all."""


class LabelledBox(TypedDict):
    index: int
    """Of the model's class."""
    box: list[float]
    """Left, top, right and bottom, as shares of the width and height of the picture turned upright."""
    crowd: bool
    """Whether it is a region of many objects, where a detection is neither right nor wrong."""


Label = int | float | list[str] | list[int] | list[float] | Relevance | list[LabelledBox]
"""A class index or a number, or several of either; one tag per word, or the accepted answers; which
passages answer a query; or a picture's objects, of which there may be none."""

PASSAGES = "passages"
"""The role of the texts that a row's query is searched among."""


@dataclass(frozen=True)
class Sample:
    inputs: Mapping[str, Value]
    """By role (text, textPair, image, question, context, tokens) or by tensor name."""
    label: Label | None = None
    origin: str = ""
    """Where a user finds it, such as "train.csv row 12"."""
    slices: Mapping[str, str] = field(default_factory=dict)
    """The row's value in each column of `gate.slices`."""

    def fingerprint(self) -> bytes:
        """Equal for equal inputs, whatever else differs, and after a trip through a file."""
        digest = hashlib.sha256()
        for name, value in sorted(self.inputs.items()):
            if name == PASSAGES and isinstance(value, list):
                continue  # A query is the same evidence, whatever it is searched among.
            if isinstance(value, np.ndarray):
                value = _npy(np.ascontiguousarray(value))
            content = value if isinstance(value, bytes) else ascii(value).encode()
            digest.update(ascii((name, len(content))).encode())
            digest.update(content)
        return digest.digest()


@dataclass(frozen=True)
class DataNeeds:
    """What a task asks of a data source."""

    roles: tuple[str, ...]
    optional_roles: tuple[str, ...] = ()
    label: Literal["class", "number", "tags", "answers", "objects"] | None = None
    classes: tuple[str, ...] = ()
    """The model's class or tag names, by index."""
    tensors: Mapping[str, int] | None = None
    """For `.npz` data: each model input's rank, batch axis included. `roles` is empty then."""
    passage_characters: int | None = None
    """For a language model, whose rows may be chats: how much of a plain text file makes one row."""
    several: bool = False
    """Whether a label may be several classes, or is a number for each of `classes`."""
    passages: Literal["index", "candidates"] | None = None
    """For a model that can search: whether each query meets all passages, or a few of its own."""
    features: Sequence[TensorSpec] = ()
    """The same inputs as `tensors`, where the columns of a table can fill them."""
    takes_missing: bool = False
    """Whether a feature may be missing."""
    labels_are_names: bool = False
    """Whether a number in the data is a class's name, as for scikit-learn, rather than its index."""


def write_samples(path: Path, samples: Iterable[Sample]) -> None:
    """Equal samples give equal bytes, which cache keys rely on."""
    rows: list[dict[str, Any]] = []
    with zipfile.ZipFile(path, "w") as archive:
        for sample in samples:
            inputs: dict[str, Any] = {}
            for name, value in sample.inputs.items():
                if isinstance(value, str | list):
                    inputs[name] = value
                    continue
                member = f"{len(rows)}-{len(inputs)}"
                inputs[name] = {"bytes" if isinstance(value, bytes) else "tensor": member}
                archive.writestr(zipfile.ZipInfo(member), value if isinstance(value, bytes) else _npy(value))
            rows.append({"inputs": inputs, "label": sample.label, "origin": sample.origin})
            if sample.slices:
                rows[-1]["slices"] = dict(sorted(sample.slices.items()))
        archive.writestr(zipfile.ZipInfo("samples.json"), json.dumps(rows))


def _npy(tensor: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    # ONNX Runtime gives strings as objects, which only pickle could store.
    np.save(buffer, tensor.astype(str) if tensor.dtype == object else tensor, allow_pickle=False)
    return buffer.getvalue()


class SampleFile:
    """What `write_samples` wrote. Images and tensors are read one sample at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as archive:
            self._rows: list[dict[str, Any]] = json.loads(archive.read("samples.json"))

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Sample]:
        with zipfile.ZipFile(self.path) as archive:
            for row in self._rows:
                inputs = {name: _load(archive, stored) for name, stored in row["inputs"].items()}
                yield Sample(inputs, row["label"], row["origin"], row.get("slices", {}))

    @property
    def labels(self) -> list[Label | None]:
        return [row["label"] for row in self._rows]

    @property
    def slices(self) -> list[Mapping[str, str]]:
        return [row.get("slices", {}) for row in self._rows]


def _load(archive: zipfile.ZipFile, stored: str | list[str] | dict[str, str]) -> Value:
    if not isinstance(stored, dict):
        return stored
    if "bytes" in stored:
        return archive.read(stored["bytes"])
    tensor: NDArray[Any] = np.load(io.BytesIO(archive.read(stored["tensor"])), allow_pickle=False)
    return tensor
