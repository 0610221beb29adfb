"""The CPU target on trained models, as the exporter writes them."""

import pytest

from tests.support import graphs, models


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
