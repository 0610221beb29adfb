"""A model over 2 GB, which no single protobuf message can hold: built, served and asked."""

import socket
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import requests
from numpy.typing import NDArray
from onnx import TensorProto, helper

from benchmarks.quantization.builds import QUANTFLEET, build

_LAYERS = 9
_START_SECONDS = 300


def build_and_serve(scratch: Path, width: int) -> str:
    folder = scratch / "large"
    folder.mkdir()
    rows = np.random.default_rng(0).standard_normal((48, width), np.float32)
    np.savez(scratch / "rows.npz", x=rows)
    expected = _write_model(folder, rows[:1])
    spec = {
        "target": "CPU",
        "model": {"uri": str(folder / "model.onnx")},
        "calibration": {"data": {"uri": str(scratch / "rows.npz")}, "samples": 16},
        "quantization": {"searchSeconds": 0},
        "gate": {"minSamples": 20},
    }
    built = build(spec, scratch)
    error = np.linalg.norm(_ask(built.folder, rows[:1]) - expected) / np.linalg.norm(expected)
    size = built.report["size"]
    return (
        f"A model of {size['floatBytes'] / 1e9:.2f} GB with random weights became "
        f"{size['quantizedBytes'] / 1e9:.2f} GB ({built.report['recipe']['name']}) in {built.seconds:.0f} s. "
        f"Its server's answer was {error:.1%} from the float answer.\n"
    )


def _write_model(folder: Path, row: NDArray[Any]) -> NDArray[Any]:
    """A residual perceptron. Returns its answer for `row`, computed by NumPy."""
    random, width, nodes, weights, source = np.random.default_rng(1), row.shape[1], [], [], "x"
    with (folder / "model.onnx.data").open("wb") as data:
        for layer in range(_LAYERS):
            values = (random.random((width, width), np.float32) - 0.5) / width**0.5
            weight = TensorProto(name=f"weight{layer}", data_type=TensorProto.FLOAT, dims=values.shape)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in {
                "location": "model.onnx.data",
                "offset": data.tell(),
                "length": values.nbytes,
            }.items():
                weight.external_data.add(key=key, value=str(value))
            data.write(values.data)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [source, weight.name], [f"product{layer}"]))
            nodes.append(helper.make_node("Add", [source, f"product{layer}"], [source := f"sum{layer}"]))
            row = row + row @ values
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])] for name in ("x", source)
    ]
    graph = helper.make_graph(nodes, "large", ends[0], ends[1], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8),
        folder / "model.onnx",
    )
    return row


def _ask(artifact: Path, row: NDArray[Any]) -> NDArray[Any]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": row.shape, "data": row.ravel().tolist()}]}
    deadline = time.monotonic() + _START_SECONDS
    with subprocess.Popen([*QUANTFLEET, "serve", str(artifact), "--port", str(port)], stdout=2) as server:
        try:
            while server.poll() is None and time.monotonic() < deadline:
                try:
                    answer = requests.post(
                        f"http://127.0.0.1:{port}/v2/models/bench/infer", json=body, timeout=60
                    )
                except requests.ConnectionError:
                    time.sleep(1)
                    continue
                answer.raise_for_status()
                return np.array(answer.json()["outputs"][0]["data"])
        finally:
            server.terminate()
    raise RuntimeError("the server did not start")
