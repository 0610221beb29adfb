"""Runs in NNCF's environment: quantizes an artifact's float head with each of NNCF's presets."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx


def main(artifact: Path, folder: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # No telemetry. Its package is left out of the environment too.
    import nncf  # type: ignore[import-not-found]

    columns = dict(np.load(folder / "rows.npz"))
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for preset in nncf.QuantizationPreset:
        head = onnx.load(artifact / "furiosa.onnx")
        quantized = nncf.quantize(head, nncf.Dataset(rows), preset=preset, subset_size=len(rows))
        onnx.save(quantized, folder / f"NNCF, {preset.value}.onnx")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
