"""Runs in Warboy's environment: simulates an artifact's float head with the ranges of Furiosa's methods, and
gives every quantized head in the folder the artifact's float tail."""

import sys
from pathlib import Path

import numpy as np
import onnx

from quantfleet_runtime.targets.warboy import sdk
from quantfleet_runtime.targets.warboy.config import COMPILER_INPUT, TAIL
from quantfleet_runtime.targets.warboy.halves import joined
from quantfleet_runtime.targets.warboy.simulation import simulate

_PERCENTILE = 99.99
"""Furiosa's default."""


def main(artifact: Path, folder: Path, methods: list[str]) -> None:
    columns = dict(np.load(folder / "rows.npz"))
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    head = onnx.load(str(artifact / COMPILER_INPUT))
    del head.metadata_props[:]
    for name in methods:
        method, _, symmetric = name.partition("-")
        ranges = sdk.calibrate(head, rows, method, bool(symmetric), _PERCENTILE)
        onnx.save(simulate(head, ranges), str(folder / f"Furiosa, {name}.onnx"))
    tail = onnx.load(str(artifact / TAIL)) if (artifact / TAIL).exists() else None
    (folder / "whole").mkdir()
    for file in folder.glob("*.onnx"):
        onnx.save(joined(onnx.load(str(file)), tail), str(folder / "whole" / file.name))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
