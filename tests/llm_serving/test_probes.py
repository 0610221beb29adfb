import json

import msgspec
import pytest

from quantfleet_runtime.llm_serving.checks import PROBES


def answer(task, *values):
    if task == "TextGeneration":
        return json.dumps({"choices": [{"token_ids": values}]}).encode()
    key = "embedding" if task == "Embedding" else "score"
    return json.dumps({"data": [{"index": i, key: value} for i, value in enumerate(values)]}).encode()


@pytest.mark.parametrize(
    ("task", "values", "sound"),
    [
        ("TextGeneration", (5, 6, 7, 8), True),
        ("TextGeneration", (), False),
        ("Embedding", ([1, 0], [0.9, 0.1], [5, 9]), True),
        ("Embedding", ([1, 0], [0, 1], [1, 0]), False),
        ("Embedding", ([1, 0], [1, 0], [1, 0]), False),
        ("Embedding", ([0, 0], [0, 0], [0, 0]), False),
        ("Embedding", ([1, 0], [1], [0, 1]), False),
        ("Reranking", (0.9, 0.1), True),
        ("Reranking", (0.5, 0.5), False),
    ],
)
def test_a_probe_fails_an_engine_that_ignores_its_input(task, values, sound):
    assert (PROBES[task].fault(answer(task, *values)) is None) == sound


@pytest.mark.parametrize(
    ("task", "values"),
    [("Embedding", ([None], [None], [None])), ("Reranking", (None, None)), ("Reranking", (1,))],
)
def test_nan_which_the_engine_writes_as_null_is_no_answer(task, values):
    with pytest.raises(msgspec.DecodeError):
        PROBES[task].fault(answer(task, *values))
