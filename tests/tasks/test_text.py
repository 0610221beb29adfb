"""Tokenizing as transformers does, and answering over texts longer than one row."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.model import ModelSource
from quantfleet_runtime.models.files import ModelFiles
from quantfleet_runtime.models.tokenizer import save_tokenizer
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.settings import TaskSettings
from tests.support.training import VOCABULARY, tiny_tokenizer

TEXTS = ["A Wonderful film!", "", "  naïve 映画 🎬\tfilms\n", "good [SEP] bad", "the plot was dull, " * 40]


def byte_level_tokenizer():
    from tokenizers import pre_tokenizers
    from transformers import RobertaTokenizer

    merges = [("Ġ", "f"), ("i", "l"), ("Ġf", "il"), ("Ġfil", "m")]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    return RobertaTokenizer({t: i for i, t in enumerate([*tokens, *map("".join, merges)])}, merges)


def text_task(folder, name, tokenizer=None, outputs=("logits",), settings=None, **fields):
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    source = ModelSource.model_validate({"uri": "hf://a/b", "maxLength": 24, **fields})
    accepted = ("input_ids", "token_type_ids", "attention_mask")
    text = save_tokenizer(ModelFiles(folder), source, name, folder / "task", accepted)
    TaskSettings(task=name, text=text, outputs=list(outputs), **settings or {}).save(folder / "task")
    return load_task(folder / "task")


def pointing_at(encoded, word):
    return 10.0 * (encoded.tensors["input_ids"] == VOCABULARY.index(word))


@pytest.mark.parametrize("make", [tiny_tokenizer, byte_level_tokenizer])
@pytest.mark.parametrize("side", ["right", "left"])
def test_texts_and_pairs_become_the_tensors_that_transformers_makes(tmp_path, make, side):
    from transformers import AutoTokenizer

    make().save_pretrained(tmp_path / "saved")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved", truncation_side=side)
    task = text_task(tmp_path, "TextClassification", theirs)

    for texts in [*zip(TEXTS), *((first, second) for first in TEXTS for second in TEXTS)]:
        ours = task.encode(dict(zip(("text", "textPair"), texts, strict=False))).tensors
        expected = theirs(*texts, truncation=True, max_length=24, return_tensors="np")
        assert {name: tensor.tolist() for name, tensor in ours.items()} == {
            name: tensor.tolist() for name, tensor in expected.items()
        }
    assert task.pad_values["input_ids"] == theirs.pad_token_id


def test_words_are_tokenized_as_transformers_does_for_tagging(tmp_path):
    from transformers import AutoTokenizer

    task = text_task(tmp_path, "TokenClassification", byte_level_tokenizer())
    words = ["a", "film", "café"]

    expected = AutoTokenizer.from_pretrained(tmp_path, add_prefix_space=True)(words, is_split_into_words=True)

    assert task.encode({"tokens": words}).tensors["input_ids"].tolist() == [expected["input_ids"]]


def test_threads_can_share_a_task(tmp_path):
    task = text_task(tmp_path, "TextClassification")

    def ids(text):
        return task.encode({"text": text}).tensors["input_ids"].tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ids, TEXTS * 40)) == list(map(ids, TEXTS)) * 40


@pytest.mark.parametrize("inputs", [{}, {"text": b"\xff"}, {"text": "\ud800"}, {"text": ["a"]}])
def test_what_is_not_text_is_the_callers_error(tmp_path, inputs):
    with pytest.raises(Failure, match='the input "text"') as caught:
        text_task(tmp_path, "TextClassification").encode(inputs)
    assert caught.value.cause == Cause.INVALID_DATA


def test_an_answer_is_found_wherever_it_lies_in_a_long_context(tmp_path):
    task = text_task(tmp_path, "QuestionAnswering", outputs=("start", "end"), stride=4)

    for before in range(60):
        context = "the " * before + "Lovely old music" + " again" * (60 - before)
        # The question holds the same words, and must never be the answer.
        encoded = task.encode({"question": "lovely music", "context": context})
        logits = {"start": pointing_at(encoded, "lovely"), "end": pointing_at(encoded, "music")}
        answer = task.decode(encoded, logits).outputs

        assert encoded.tensors["input_ids"].shape == (4, 24)
        assert (answer["answer"], answer["start"]) == ("Lovely old music", 4 * before)
        assert answer["score"] > 0.99


@pytest.mark.parametrize(("allowed", "expected"), [(True, ""), (False, "film")])
def test_a_model_may_say_that_there_is_no_answer_only_if_allowed(tmp_path, allowed, expected):
    task = text_task(tmp_path, "QuestionAnswering", outputs="se", settings={"allow_no_answer": allowed})
    encoded = task.encode({"question": "it", "context": "the film"})
    logits = 2 * pointing_at(encoded, "[CLS]") + pointing_at(encoded, "film")

    assert task.decode(encoded, {"s": logits, "e": logits}).outputs["answer"] == expected


def test_a_long_question_leaves_room_for_the_context(tmp_path):
    task = text_task(tmp_path, "QuestionAnswering", outputs="se")

    encoded = task.encode({"question": "it " * 500, "context": "the film"})

    assert pointing_at(encoded, "film").any()


@pytest.mark.parametrize(
    ("context", "cause"),
    [("film " * 1000, Cause.LIMIT_EXCEEDED), ("a" * 10**7, Cause.LIMIT_EXCEEDED), (" ", Cause.INVALID_DATA)],
    ids=["many windows", "huge", "empty"],
)
def test_a_context_that_cannot_be_answered_from_is_refused(tmp_path, context, cause):
    with pytest.raises(Failure) as caught:
        text_task(tmp_path, "QuestionAnswering", outputs="se").encode({"question": "it", "context": context})
    assert caught.value.cause == cause


def tagged(task, inputs):
    encoded = task.encode(inputs)
    first, inner = pointing_at(encoded, "lovely"), pointing_at(encoded, "film")
    return task.decode(encoded, {"logits": np.stack([np.ones_like(first), first, inner], axis=-1)})


def test_entities_keep_their_place_in_a_text_longer_than_one_row(tmp_path):
    task = text_task(tmp_path, "TokenClassification", settings={"labels": ["O", "B-WORK", "I-WORK"]})
    text = "We saw  Lovely Films, and " * 12

    found = json.loads(tagged(task, {"text": text}).outputs["entities"].item())

    assert [(e["label"], e["text"], e["start"], e["end"]) for e in found] == [
        ("WORK", "Lovely Films", 8 + 26 * index, 20 + 26 * index) for index in range(12)
    ]


def test_every_word_gets_a_tag_even_one_that_the_tokenizer_drops(tmp_path):
    task = text_task(tmp_path, "TokenClassification", settings={"labels": ["O", "B-WORK", "I-WORK"]})

    answer = tagged(task, {"tokens": ["\u200b", "lovely", "films", "it,"] * 10})

    assert answer.detail.tags == ["O", "B-WORK", "I-WORK", "O"] * 10
    assert tagged(task, {"text": ""}).outputs["entities"] == "[]"


def test_a_damaged_task_folder_is_refused_when_it_is_loaded(tmp_path):
    text_task(tmp_path, "TextClassification")
    (tmp_path / "task" / "tokenizer.json").write_text("{")

    with pytest.raises(Failure, match=r"tokenizer\.json") as caught:
        load_task(tmp_path / "task")
    assert caught.value.cause == Cause.ARTIFACT_REFUSED
