"""An artifact must be as accurate on an AVX2 node as on the one that built it.

Valgrind presents a CPU with AVX2 and without AVX-512 or VNNI, so ONNX Runtime picks that node's kernels.
"""

import json
import platform
import subprocess
import sys

import numpy as np
import pytest

from quantfleet_runtime.core.engine import OnnxEngine
from tests.support import graphs
from tests.support.programs import program

pytestmark = pytest.mark.slow

RUN = """
import json, pathlib, sys, numpy
from quantfleet_runtime.core.engine import OnnxEngine
answers = []
for model, config, inputs in json.loads(sys.argv[1]):
    feed = {name: numpy.array(values, "float32") for name, values in inputs.items()}
    answers += [output.tolist() for output in OnnxEngine(pathlib.Path(model), config, 1).run(feed).values()]
print(json.dumps(answers))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 kernels saturate")
def test_full_range_weights_do_not_saturate(tmp_path):
    dense = graphs.prepare(tmp_path, graphs.perceptron(layers=2), graphs.vectors)
    vision = graphs.prepare(tmp_path, graphs.convnet(), graphs.images)
    runs, expected = [], []
    for prepared in (dense, vision):
        inputs = next(iter(prepared.gate())).inputs
        for options in ({"approach": "Static"}, {"approach": "Dynamic"}, {"format": "QOperator"}):
            built = graphs.build(prepared, reduceRange=False, searchSeconds=0, **options)
            config = built.result.execution.session_config
            runs.append((str(built.path), config, {name: value.tolist() for name, value in inputs.items()}))
            expected += OnnxEngine(built.path, config).run(inputs).values()
    unprotected = (runs[0][0], {}, runs[0][2])
    command = [
        program("valgrind"),
        "--tool=none",
        "-q",
        sys.executable,
        "-c",
        RUN,
        json.dumps([*runs, unprotected]),
    ]
    *answers, saturated = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    def distance(first, second):
        return np.linalg.norm(first - second) / np.linalg.norm(first)

    assert distance(expected[0], saturated) > 0.05
    assert [distance(*pair) for pair in zip(expected, answers, strict=True)] == pytest.approx(
        [0] * 6, abs=0.005
    )
