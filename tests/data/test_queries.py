"""Queries with their passages, from rows and from BEIR's layout."""

import gzip
import json

import pytest

from quantfleet_runtime.data.queries import with_whole_index


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def judged(data):
    """By query: each passage's grade."""
    return {
        s.inputs["text"]: s.label and dict(zip(s.inputs["passages"], s.label.values(), strict=True))
        for s in data.samples
    }


BEIR = {
    "corpus.jsonl": lines(
        {"_id": "1", "title": "Owls", "text": "They hunt at night."},
        {"_id": "02", "title": "", "text": "Cats sleep."},
        {"_id": "x", "text": "Nobody asks for this."},
    ),
    "queries.jsonl": lines(
        {"_id": 7, "text": "who hunts", "topic": "birds"},
        {"_id": "8", "text": "who sleeps", "topic": "pets"},
        {"_id": "9", "text": "never judged", "topic": ""},
    ),
    "qrels/test.tsv": "query-id\tcorpus-id\tscore\n7\t1\t2\n7\t02\t0\n8\t02\t1\n",
}
OF_BEIR = {"who hunts": {"Owls They hunt at night.": 2, "Cats sleep.": 0}, "who sleeps": {"Cats sleep.": 1}}


@pytest.mark.parametrize(
    "files",
    [
        BEIR,
        {f"scifact/{name}": content for name, content in BEIR.items()},
        BEIR | {"qrels/test.tsv": "7\t0\t1\t2\n7\t0\t02\t-1\n8\t0\t02\t1\n"},
        BEIR | {"qrels/test.tsv": "\ufeffScore;Query ID;Corpus ID\r\n2,0;7;1\r\n\r\n0;7;02\r\n1;8.0;02\r\n"},
        BEIR | {"qrels/train.tsv": "query-id\tcorpus-id\tscore\n9\tx\t1\n"},
        {f"{name}.gz": gzip.compress(content.encode()) for name, content in BEIR.items()},
    ],
    ids=["plain", "in a folder", "TREC", "from a spreadsheet", "two splits", "compressed"],
)
def test_beirs_layout_is_read_without_being_asked_for(read, files):
    data = read.dataset(files, task="search", slices=["topic"])
    assert judged(data) == OF_BEIR
    assert {sample.slices["topic"] for sample in data.samples} == {"birds", "pets"}
    assert (sorted(data.passages), data.pin.unreadable_rows) == (["02", "1", "x"], 0)


def test_a_part_of_beirs_layout_can_be_read_as_plain_texts(read):
    assert read(BEIR, task="search", split="queries")[0] == ("who hunts", None)


def test_format_applies_to_the_texts_and_not_to_the_judgements(read):
    files = BEIR | {
        "queries.jsonl": json.dumps(list(map(json.loads, BEIR["queries.jsonl"].splitlines())), indent=1)
    }
    assert "set format: JSON" in read.refusal(files, task="search")
    assert judged(read.dataset(files, task="search", format="JSON")) == OF_BEIR


def test_the_gates_rows_hold_every_passage_between_them(read):
    data = read.dataset(BEIR, task="search")
    whole = with_whole_index(data.samples, data.passages)
    pairs = {pair for s in whole for pair in zip(s.label, s.inputs["passages"], strict=True)}
    assert pairs == set(data.passages.items())
    assert [s.label.get("x") for s in whole] == [0, None]
    assert [s.fingerprint() for s in whole] == [s.fingerprint() for s in data.samples]


def test_a_large_corpus_is_sampled_and_that_is_said(read):
    corpus = BEIR["corpus.jsonl"] + lines(*({"_id": f"n{n}", "text": f"noise {n}"} for n in range(50)))
    data = read.dataset(BEIR | {"corpus.jsonl": corpus}, task="search", count=10)
    assert (judged(data), len(data.passages)) == (OF_BEIR, 12)
    assert "only 12 of its passages are searched" in data.warnings[0]


@pytest.mark.parametrize(
    ("files", "fields", "words"),
    [
        (BEIR, {"split": "dev"}, 'has no split "dev"'),
        (BEIR, {"columns": {"text": "title"}}, "columns.text does not apply"),
        (BEIR | {"corpus.jsonl": lines({"_id": "z", "text": "a"})}, {}, 'passage "1" is not in the corpus'),
        (BEIR | {"queries.jsonl": lines({"_id": "z", "text": "a"})}, {}, "it is not in queries.jsonl"),
        (BEIR | {"corpus.jsonl": lines({"key": "1", "text": "a"})}, {}, 'has no column "_id"'),
        (BEIR | {"qrels/test.tsv": "query-id\tcorpus-id\tscore\n"}, {}, "has no rows"),
        (
            {f"{root}/{name}": text for root in "ab" for name, text in BEIR.items()},
            {},
            "config to one of a, b",
        ),
    ],
)
def test_a_broken_layout_says_what_is_wrong(read, files, fields, words):
    assert words in read.refusal(files, task="search", **fields)


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.csv", "query,passage,relevance\nwho is it,an owl,1\nwho is it,a cat,0\n", {}),
        ("a.csv", "anchor,positive,negative\nwho is it,an owl,a cat\nwho is it,an owl,\n", {}),
        ("a.jsonl", lines({"query": "who is it", "positive": ["an owl"], "negative": ["a cat"]}), {}),
        ("a.csv", "query,text,label\nwho is it,an owl,1\nwho is it,a cat,-1\nwho is it,a dog,\n", {}),
        (
            "a.csv",
            "p,q,ok\nan owl,who is it,1\na cat,who is it,0\n",
            {"columns": {"text": "q", "textPair": "p", "label": "ok"}},
        ),
    ],
)
def test_the_rows_of_one_query_are_joined(read, name, content, fields):
    data = read.dataset(content, name, task="search", queries=True, **fields)
    assert judged(data) == {"who is it": {"an owl": 1, "a cat": 0}}
    assert any("1 rows have no grade" in warning for warning in data.warnings) == ("a dog" in content)


def test_squads_questions_share_their_passage_and_one_that_nothing_answers_has_no_label(read):
    questions = [{"question": text, "answers": []} for text in ("who", "why")]
    squad = json.dumps({"data": [{"paragraphs": [{"context": "An owl.", "qas": questions}]}]})
    data = read.dataset(squad, "dev.json", task="search", queries=True)
    assert (judged(data), len(data.passages)) == ({"who": {"An owl.": 1}, "why": {"An owl.": 1}}, 1)
    assert judged(read.dataset("query,passage,label\nwho,a cat,0\n", task="search", queries=True)) == {
        "who": None
    }


def test_other_columns_are_never_guessed_to_be_a_query_and_its_passage(read):
    refusal = read.refusal("sentence1,sentence2,score\na b,c d,3\n", task="search", queries=True)
    assert "set columns.text to the query's column" in refusal


def test_a_reranker_gets_the_passages_that_share_a_querys_words_unless_the_data_names_wrong_ones(read):
    rows = [{"query": f"thing {n}", "passage": f"all about thing {n}"} for n in range(40)]
    rows += [{"query": "night owls", "passage": "birds"}, {"query": "other", "passage": "owls hunt"}]
    rows += [{"query": "told", "passage": "yes", "negative": "no"}]
    found = judged(read.dataset(lines(*rows), "a.jsonl", task="rerank", queries=True))
    assert list(found["night owls"].items())[:2] == [("birds", 1), ("owls hunt", 0)]
    assert (len(found["night owls"]), found["told"]) == (16, {"yes": 1, "no": 0})
    assert judged(read.dataset(lines(*rows[::-1]), "a.jsonl", task="rerank", queries=True)) == found


@pytest.mark.parametrize(
    ("column", "right", "wrong"),
    [("is_relevant", "True", "False"), ("relevant", "yes", "no"), ("rating", 1, 0)],
)
def test_a_passage_that_is_marked_wrong_is_not_taken_for_an_answer(read, column, right, wrong):
    content = f"query,passage,{column}\nwho,an owl,{right}\nwho,a cat,{wrong}\n"
    assert judged(read.dataset(content, task="search", queries=True)) == {"who": {"an owl": 1, "a cat": 0}}


def test_grades_and_negatives_that_are_not_read_are_named(read):
    content = "query,passage,clicked\nwho,an owl,1\nwho,a cat,0\n"
    assert "(clicked) says which do" in read.dataset(content, task="search", queries=True).warnings[0]
    advised = read.dataset(content, task="search", queries=True, columns={"label": "clicked"})
    assert (judged(advised), advised.warnings) == ({"who": {"an owl": 1, "a cat": 0}}, [])
    mined = read.dataset("query,positive,negative_1,negative_2\nwho,a,b,c\n", task="search", queries=True)
    assert "negative_1, negative_2 of data.csv are not read" in mined.warnings[0]


@pytest.mark.parametrize("missing", [None, "", float("nan")])
def test_a_row_with_no_negative_keeps_its_passage(read, missing):
    rows = [{"query": "who", "positive": "an owl", "negative": "a cat"}]
    rows += [{"query": "what", "positive": "a mouse", "negative": missing}]
    data = read.dataset(lines(*rows), "a.jsonl", task="search", queries=True)
    assert judged(data) == {"who": {"an owl": 1, "a cat": 0}, "what": {"a mouse": 1}}
