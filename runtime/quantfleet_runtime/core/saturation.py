"""Keeps 8-bit products exact on every CPU, and fast on those where they are exact anyway.

Without VNNI, x86 sums pairs of uint8 by int8 products in 16 bits, which saturates and can halve a model's
accuracy. A session option selects an exact kernel, but ONNX Runtime obeys it on CPUs with VNNI too, where
it gives the same answers two to four times as slowly. Servers import this, so it must not need onnx.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np
import onnxruntime

EXACT_PRODUCTS = {"session.x64quantprecision": "1"}

# An ONNX model of one node: y = MatMulInteger(a, b).
_PRODUCT = bytes.fromhex(
    "08073a3e0a180a01610a0162120179220d4d61744d756c496e74656765721201675a090a016112040a0208025a090a01"
    "6212040a02080362090a017912040a02080642040a00100d"
)


def for_this_cpu(session_config: Mapping[str, str]) -> dict[str, str]:
    """An artifact's session options, without those that only slow this CPU down."""
    return {key: value for key, value in session_config.items() if key not in EXACT_PRODUCTS or _saturates()}


@cache
def _saturates() -> bool:
    """Asks the kernel itself, which no list of CPU flags can get wrong."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(_PRODUCT, options, ["CPUExecutionProvider"])
    [product] = session.run(
        None, {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 64), 127, np.int8)}
    )
    return bool((product != 64 * 255 * 127).any())
