"""What the check builds for each NPU, and what it asks. Its data is made here, so none is downloaded."""

import io
import json
import random
import struct
import tarfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from quantfleet_api.failures import Cause, Failure
from quantfleet_cli.cluster.predict import Served

_COLOURS = ("red", "green", "blue")
_SIDE = 8

_SMALLEST_LISTED = "hf://Qwen/Qwen3-4B"
_FOR_A_CPU = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
"""Furiosa has no kernels for this size."""


@dataclass(frozen=True)
class Subject:
    spec: dict[str, Any]
    files: dict[str, bytes]
    """For the ConfigMap that the spec names."""
    question: Callable[[Served], str]
    """Raises a `Failure`, or says what was answered."""


def warboy(config_map: str) -> Subject:
    chance, archive = random.Random(0), io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for number in range(360):
            picture = _picture(number % 3, chance)
            entry = tarfile.TarInfo(f"{_COLOURS[number % 3]}/{number}.png")
            entry.size = len(picture)
            tar.addfile(entry, io.BytesIO(picture))
    spec = {
        "target": "Warboy",
        "model": {
            "uri": f"configmap://{config_map}/colours.onnx",
            "task": "ImageClassification",
            "labels": list(_COLOURS),
            "image": {"mean": [0], "std": [1]},
        },
        "calibration": {
            "data": {"uri": f"configmap://{config_map}/pictures.tar.gz"},
            "samples": 32,
            "method": "MinMax",
        },
    }
    model = (files(__package__) / "colours.onnx").read_bytes()
    return Subject(spec, {"colours.onnx": model, "pictures.tar.gz": archive.getvalue()}, _name_colours)


def rngd(
    config_map: str, *, simulated: bool, model: str | None, data: str | None, kernels: str | None
) -> Subject:
    # English prose that every Python has: its language reference.
    from pydoc_data.topics import topics

    rows = "".join(json.dumps({"text": " ".join(text.split())[:1500]}) + "\n" for text in topics.values())
    options: dict[str, Any] = {"allowNearestEntry": True} if simulated else {"maxModelLength": 4096}
    spec = {
        "target": "RNGD",
        "model": {"uri": model or (_FOR_A_CPU if simulated else _SMALLEST_LISTED)},
        "gate": {"data": {"uri": data or f"configmap://{config_map}/text.jsonl"}, "maxTokens": 4096},
        "rngd": options | ({"kernels": {"uri": kernels}} if kernels else {}),
    }
    return Subject(spec, {"text.jsonl": rows.encode()}, _complete)


def _picture(colour: int, chance: random.Random) -> bytes:
    """A PNG of noise that leans to one colour."""
    lean = chance.randrange(60, 120)
    rows = b"".join(
        bytes([0, *(chance.randrange(128) + lean * (n % 3 == colour) for n in range(3 * _SIDE))])
        for _ in range(_SIDE)
    )
    chunks = (
        b"IHDR" + struct.pack(">2I5B", _SIDE, _SIDE, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    )
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _name_colours(served: Served) -> str:
    chance = random.Random(1)
    answers = tuple(served.ask("/predict", _picture(colour, chance))["label"] for colour in range(3))
    said = f"pictures in {', '.join(_COLOURS)} were called {', '.join(answers)}"
    if answers != _COLOURS:
        raise Failure(Cause.SELF_CHECK_FAILED, said)
    return said


def _complete(served: Served) -> str:
    """The self-check has judged the tokens already. This proves the way to them."""
    request = {"model": served.name, "prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
    text = served.ask("/v1/completions", json.dumps(request).encode())["choices"][0]["text"]
    if not text.strip():
        raise Failure(Cause.SELF_CHECK_FAILED, f"{request['prompt']!r} got an empty completion")
    return f"{request['prompt']!r} went on {text!r}"
