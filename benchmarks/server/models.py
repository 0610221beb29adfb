"""The benchmark's models, built as a user builds them."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from hack.host import ROOT, run, say

QUANTFLEET = (sys.executable, "-m", "quantfleet_cli")

_DISTILBERT = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_ROWS = 300

VALUES = np.random.default_rng(0).random((_ROWS, 128), np.float32)
PIXELS = np.random.default_rng(0).integers(1, 256, (_ROWS, 224, 224, 3), np.uint8)


def sentences() -> list[str]:
    _, reviews = yaml.safe_load_all((ROOT / "examples" / "sentiment.yaml").read_text())
    lines: list[str] = reviews["data"]["reviews.txt"].splitlines()
    return lines


def build(name: str, folder: Path) -> Path:
    """`small` takes 128 numbers and `large` one image's bytes; both do next to nothing with them."""
    artifact = folder / name
    if (artifact / "model.onnx").exists():
        return artifact
    say(f"Building the {name} model")
    if name == "distilbert":
        model, data, approach = _DISTILBERT, folder / "reviews.txt", "Dynamic"
        data.write_text("\n".join(sentences()))
    else:
        model, data, approach = str(folder / f"{name}.onnx"), folder / f"{name}.npz", "None"
        rows = VALUES if name == "small" else PIXELS
        onnx.save(_first_two_values(rows), model)
        np.savez(data, x=rows)
    spec = {
        "target": "CPU",
        "model": {"uri": model},
        "calibration": {"data": {"uri": str(data)}, "samples": 16},
        "quantization": {"approach": approach},
    }
    manifest = {
        "apiVersion": "quantfleet.dev/v1alpha1",
        "kind": "QuantizedModel",
        "metadata": {"name": "model"},
    }
    run(*QUANTFLEET, "build", "-", "--output", artifact, stdin=json.dumps(manifest | {"spec": spec}))
    return artifact


def _first_two_values(rows: NDArray[Any]) -> onnx.ModelProto:
    shape: list[str | int] = ["n", *rows.shape[1:]]
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["x"], ["flat"]),
            helper.make_node("Gather", ["flat", "first"], ["two"], axis=1),
            helper.make_node("Cast", ["two"], ["y"], to=TensorProto.FLOAT),
        ],
        "trivial",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(rows.dtype), shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 2])],
        [numpy_helper.from_array(np.array([0, 1]), "first")],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
