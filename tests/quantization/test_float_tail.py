"""Static recipes leave a detector's decoder in float."""

import numpy as np
import pytest

from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.quantization.graph import FloatGraph
from quantfleet_runtime.quantization.selection import select
from quantfleet_runtime.quantization.space import starts
from tests.support import decoders, graphs
from tests.support.small_builds import context

ROW = {"x": np.random.default_rng(1).random((1, 3, 8, 8), np.float32)}


@pytest.fixture
def prepared(tmp_path):
    def draw(random):
        return {"x": random.random((1, 3, 8, 8), np.float32)}

    return graphs.prepare(tmp_path, decoders.with_distributions(), draw, (32, 4, 8))


def selected(tmp_path, prepared, **options):
    spec = context(tmp_path / "scratch", quantization={"approach": "Static", **options}).spec
    graph = FloatGraph(prepared.model)
    recipe = starts(spec, graph)[0]
    return recipe.name, [node.op_type for node in select(graph, recipe)]


def test_only_the_learned_layers_are_quantized(tmp_path, prepared):
    name, operators = selected(tmp_path, prepared)
    assert operators == ["Conv", "Relu", "Conv", "Conv"]
    assert "float tail" in name


@pytest.mark.parametrize(
    "options", [{"includeNodes": ["*"]}, {"overrides": [{"tensor": "found", "type": "UInt16"}]}], ids=str
)
def test_a_manifest_that_names_the_tail_has_it_quantized(tmp_path, prepared, options):
    name, operators = selected(tmp_path, prepared, **options)
    assert operators[-1] == "Concat"
    assert "float tail" not in name


def test_scores_survive_beside_boxes(prepared):
    built = graphs.build(prepared, approach="Static", searchSeconds=0)
    expected, found = (OnnxEngine(path).run(ROW)["found"][:, 4:] for path in (prepared.model, built.path))
    assert 0 < np.abs(found - expected).mean() < 0.02
