"""The CPU target on trained models, as the exporter writes them."""

import shutil

import pytest

from quantfleet_runtime.models.fusions import fuse
from tests.support import graphs, models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return {
        kind: models.prepared(kind, tmp_path_factory.mktemp(kind) / "prepared") for kind in ("text", "image")
    }


@pytest.mark.parametrize("kind", ["text", "image"])
@pytest.mark.parametrize("approach", ["Static", "Dynamic"])
def test_a_plain_recipe_keeps_the_answers(prepared, kind, approach):
    built = graphs.build(prepared[kind], approach=approach, searchSeconds=0)
    assert built.operators["DequantizeLinear"] or built.operators["DynamicQuantizeLinear"]
    assert built.error() < 0.02


@pytest.mark.parametrize("kind", ["text", "image"])
def test_a_harmful_recipe_is_not_rescued(prepared, kind):
    calibration = {"method": "Percentile", "percentile": 51}
    assert graphs.build(prepared[kind], calibration, operatorTypes=["MatMul", "Conv"]).error() > 0.2


def test_a_fused_bert_gets_its_embedding_block_and_attention_in_integers(tmp_path):
    fused = models.prepared("text", tmp_path / "prepared")
    fuse(shutil.move(fused.model, tmp_path / "plain.onnx"), fused.model, ["EmbedLayerNorm", "Attention"])
    built = graphs.build(fused, approach="Dynamic", searchSeconds=0)
    assert built.operators["QEmbedLayerNormalization"] == 1
    assert built.operators["QAttention"] > 0
    assert built.error() < 0.02
    assert graphs.build(fused, approach="Static", searchSeconds=0).error() < 0.02
