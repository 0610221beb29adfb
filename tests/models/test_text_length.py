"""The longest text is found by running the model, so that any text gets an answer."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from quantfleet_api.failures import Failure
from quantfleet_runtime.tasks.settings import TaskSettings
from tests.support.models import write_text_data
from tests.support.preparing import ask, run_prepare, write_graph
from tests.support.training import VOCABULARY, tiny_tokenizer

LONG = {"text": "a wonderful film " * 2000}


@pytest.fixture
def texts(tmp_path):
    return {"uri": write_text_data(tmp_path / "texts.csv", 30), "ignoreLabels": True}


def longest(prepared):
    assert ask(prepared, LONG)[0].outputs
    return TaskSettings.load(prepared.task_folder).text.max_length


def positioned(folder, rows, limit=10**30):
    """A classifier whose table of positions has `rows` rows, of which it never uses the first."""
    nodes = [
        make_node("CumSum", ["attention_mask", "axis"], ["places"]),
        make_node("Gather", ["table", "places"], ["positions"]),
        make_node("Gather", ["words", "input_ids"], ["meanings"]),
        make_node("Add", ["positions", "meanings"], ["tokens"]),
        make_node("ReduceMax", ["tokens"], ["logits"], axes=[1], keepdims=0),
    ]
    draw = np.random.default_rng(0).random
    weights = {"axis": np.array(1), "table": draw((rows, 2), "f"), "words": draw((len(VOCABULARY), 2), "f")}
    inputs = dict.fromkeys(("input_ids", "attention_mask"), (TensorProto.INT64, ["n", "t"]))
    write_graph(folder / "model.onnx", nodes, inputs, {"logits": ["n", 2]}, weights)
    tokenizer = tiny_tokenizer()
    tokenizer.model_max_length = limit
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("family", "padding", "expected"), [("Roberta", 0, 39), ("MPNet", 1, 38)])
def test_positions_that_start_after_the_padding_token_shorten_the_text(
    tmp_path, texts, family, padding, expected
):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(VOCABULARY), max_position_embeddings=40, pad_token_id=padding, **sizes
    )
    getattr(transformers, f"{family}ForSequenceClassification")(config).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")

    assert longest(run_prepare(tmp_path, tmp_path / "model", texts)) == expected


@pytest.mark.parametrize(("rows", "limit", "expected"), [(50, 10**30, 49), (50, 40, 40), (4100, 4100, 4099)])
def test_a_graph_without_a_configuration_takes_what_its_table_holds(tmp_path, texts, rows, limit, expected):
    assert longest(run_prepare(tmp_path, positioned(tmp_path / "model", rows, limit), texts)) == expected


def test_a_length_that_the_model_cannot_run_is_refused_with_the_one_that_it_can(tmp_path, texts):
    model = positioned(tmp_path / "model", 50)

    with pytest.raises(Failure, match=r"model\.maxLength: the model takes at most 49 tokens"):
        run_prepare(tmp_path, {"uri": model, "maxLength": 50}, texts)
    assert longest(run_prepare(tmp_path, {"uri": model, "maxLength": 49}, texts)) == 49
