"""Rounding a weight's channels together gives what ONNX Runtime's own loops give."""

import numpy as np
import pytest
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

from quantfleet_runtime.quantization import quantizer, whole_weights
from tests.support import graphs

MODELS = {
    "convolutions": (graphs.convnet, graphs.images),
    "a dead channel": (lambda: graphs.convnet(np.arange(16).reshape(-1, 1, 1, 1) > 0), graphs.images),
    "a bias that overflows": (lambda: graphs.convnet(1e-9), graphs.images),
    "transformer": (graphs.transformer, graphs.sentences),
}
OPTIONS = [
    {"approach": "Static"},
    {"approach": "Static", "reduceRange": False},
    {"format": "QOperator"},
    {"approach": "Dynamic"},
    {"approach": "Dynamic", "reduceRange": False},
]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_the_file_is_the_same(tmp_path, monkeypatch, name, options):
    model, draw = MODELS[name]
    prepared = graphs.prepare(tmp_path, model(), draw, rows=(4, 4, 4))
    rounded, plain = [], whole_weights._rounded
    monkeypatch.setattr(whole_weights, "_rounded", lambda *given: rounded.append(1) or plain(*given))
    ours = graphs.build(prepared, searchSeconds=0, **options)
    assert rounded

    monkeypatch.setattr(quantizer, "IntegerQuantizer", ONNXQuantizer)
    monkeypatch.setattr(quantizer, "QdqQuantizer", QDQQuantizer)
    theirs = graphs.build(prepared, searchSeconds=0, **options)
    assert ours.nodes == theirs.nodes
    assert set(ours.constants) == set(theirs.constants)
    for constant in theirs.constants:
        np.testing.assert_array_equal(ours.array(constant), theirs.array(constant), strict=True)
