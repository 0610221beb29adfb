"""Runs in NNCF's environment: quantizes a float graph for OpenVINO, and prints the CPU-seconds that took."""

import os
import sys
import time
from pathlib import Path

import numpy as np


def main(model: Path, rows: Path, result: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # No telemetry. Its package is left out of the environment too.
    import nncf  # type: ignore[import-not-found]
    import openvino

    inputs = [dict(np.load(file)) for file in sorted(rows.iterdir())]
    began = time.process_time()
    graph = openvino.Core().read_model(model)
    attends = any(node.get_type_name() == "Softmax" for node in graph.get_ops())
    kind = nncf.ModelType.TRANSFORMER if attends else None
    quantized = nncf.quantize(graph, nncf.Dataset(inputs), model_type=kind, subset_size=len(inputs))
    openvino.save_model(quantized, result, compress_to_fp16=False)
    print(time.process_time() - began)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
