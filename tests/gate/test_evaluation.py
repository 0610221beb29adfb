from types import SimpleNamespace

import numpy as np
import pytest

from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.tasks.base import Answer, Encoded
from quantfleet_runtime.tasks.evaluation import answer_all


class Summing:
    def __init__(self, batch=-1):
        self.inputs, self.shapes = [TensorSpec(name="x", dtype="int64", shape=[batch, -1])], []

    def run(self, inputs):
        self.shapes.append(inputs["x"].shape)
        return {"y": inputs["x"].sum(axis=1)}


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize(
    ("declared", "execution", "largest"),
    [
        (-1, Execution(), 8),
        (-1, Execution(independent_rows=False), 3),
        (-1, Execution(fixed_batch_size=2), 2),
        (1, Execution(), 1),
    ],
)
def test_every_sample_gets_its_own_rows_back_in_order(padded, declared, execution, largest):
    random = np.random.default_rng(0)
    samples = [random.integers(1, 99, (random.integers(1, 4), random.integers(1, 6))) for _ in range(150)]
    task = SimpleNamespace(pad_values={"x": 0} if padded else {}, decode=lambda encoded, out: Answer(out))
    engine = Summing(declared)

    answers = answer_all(engine, task, (Encoded({"x": x}) for x in samples), execution)

    assert [a.outputs["y"].tolist() for a in answers] == [x.sum(axis=1).tolist() for x in samples]
    sizes = {rows for rows, _ in engine.shapes}
    assert max(sizes) == largest
    if execution.fixed_batch_size:
        assert sizes == {largest}
