"""The longest row of tokens that a model takes, found by running it.

Its configuration gives only a bound: RoBERTa and MPNet number positions from after their padding token, and
an ONNX file may come with no configuration at all.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.tensors import Tensors
from quantfleet_runtime.models import optimizer
from quantfleet_runtime.models.parity import Run
from quantfleet_runtime.tasks.settings import TextSettings

LONGEST_RUN = 2048
"""Attention takes memory by the square of the length, so past this only the model's lookups are run."""


def longest_input(run: Run, row: Tensors, text: TextSettings, limit: int) -> int:
    """At most `limit`, which is also the answer for a model that does not even run on the short `row`."""
    shortest = next(iter(row.values())).shape[1]

    def runs(length: int) -> bool:
        try:
            run(_stretched(row, text, length))
        except (MemoryError, OSError):
            raise
        except Exception:  # torch and ONNX Runtime raise every kind.
            return False
        return True

    if limit <= shortest or runs(limit) or not runs(shortest):
        return limit
    return _last(runs, shortest, limit)


def _last(holds: Callable[[int], bool], good: int, bad: int) -> int:
    """Searches from the top, where the answer usually lies, and where a run fails in its first layer."""
    step = 1
    while bad - good > 1:
        length = max(bad - step, (good + bad) // 2)
        good, bad = (length, bad) if holds(length) else (good, length)
        step *= 2
    return good


def _stretched(row: Tensors, text: TextSettings, length: int) -> Tensors:
    """Repeats the last word, and keeps the special tokens that some models look for."""
    stretched = {}
    for spec in text.inputs:
        tensor = row[spec.name]
        place, more = max(tensor.shape[1] - 2, 0), length - tensor.shape[1]
        if spec.holds == "ids":  # Padding takes no position, and an unknown word may share its id.
            tensor = np.where(tensor == text.pad_id, int(not text.pad_id), tensor)
        stretched[spec.name] = np.insert(tensor, [place] * more, tensor[0, place], axis=1)
        if spec.holds == "positions":
            stretched[spec.name][:] = np.arange(length)
    return stretched


def lookups(graph: Path, scratch: Path) -> Run:
    """Runs a graph only as far as its long tables, such as that of its positions."""
    model = ir.load(graph)
    found = []
    computed: set[ir.Value] = set()
    for node in model.graph:
        if node.op_type in ("MatMul", "Gemm", "Conv") or computed.intersection(node.inputs):
            computed.update(node.outputs)
        elif node.op_type == "EmbedLayerNormalization" or (
            node.op_type in ("Gather", "GatherElements") and _is_long_table(node.inputs[0])
        ):
            found.append(node.outputs[0])
    if not found:
        return lambda _: {}
    model.graph.outputs[:] = found
    passes.RemoveUnusedNodesPass()(model)
    optimizer.save(model, scratch / "lookups.onnx")
    return OnnxEngine(scratch / "lookups.onnx").run


def _is_long_table(value: ir.Value | None) -> bool:
    table = ir.convenience.get_const_tensor(value) if value else None
    return table is not None and max(table.shape.numpy(), default=0) >= LONGEST_RUN
