"""Writes the model that `quantfleet check` runs on a Warboy. It names a picture's strongest colour.

The command must work with no ONNX library installed, so the file is kept in the repository.
"""

import numpy as np
import onnx

from hack.host import ROOT

FILE = ROOT / "cli/quantfleet_cli/cluster/check/colours.onnx"

_GRAPH = """
<ir_version: 7, opset_import: ["" : 13]>
colours (float[batch, 3, 32, 32] pixels) => (float[batch, 3] logits) {
    excess = Conv <strides = [2, 2]> (pixels, contrast)
    positive = Relu (excess)
    means = GlobalAveragePool (positive)
    row = Flatten (means)
    logits = Gemm (row, gain, bias)
}
"""


def model() -> onnx.ModelProto:
    weights = {
        # Each channel against the mean of the three, over 3 by 3 pixels.
        "contrast": np.tile((np.eye(3) - 1 / 3)[:, :, None, None], (1, 1, 3, 3)) / 9,
        "gain": 20 * np.eye(3),
        "bias": np.zeros(3),
    }
    made = onnx.parser.parse_model(_GRAPH)
    made.graph.initializer.extend(
        onnx.numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items()
    )
    return made


if __name__ == "__main__":
    onnx.save(model(), FILE)
