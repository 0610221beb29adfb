"""Labels of several values, for a model of the classes news, sport and "local, weather"."""

import json

import pytest

SETS = [[0, 2], [1], []]


def column(*cells, name="labels"):
    return f"text\t{name}\n" + "".join(f"row {n}\t{cell}\n" for n, cell in enumerate(cells))


@pytest.mark.parametrize(
    "content",
    [
        column("news|local, weather", "sport", ""),
        column("News; weather", "SPORT", "[]", name="tags"),
        column("news, local", "sport", ""),
        column("news local", "sport", ""),
        column("['news', 'local']", '["sport"]', "[]"),
        column("[news, local]", "[sport]", "[]"),
        column("0,2", "1", ""),
        column("2,0", "1", "[]"),
        column("[0, 2]", "[1]", "[]"),
        column("[1, 0, 1]", "[0, 1, 0]", "[0, 0, 0]"),
        column("[1. 0. 1.]", "[0. 1. 0.]", "[0. 0. 0.]"),
        column("1 0 1", "0 1 0", "0 0 0"),
        "id,sport,text,News,local\n1,0,a b,1,1\n2,1,c d,0,0\n3,0,e f,0,0\n",
        "text;news;sport;weather\na b;x;;TRUE\nc d;;1,0;\ne f;;;no\n",
    ],
)
def test_names_indices_marks_and_a_column_for_each_label_read_alike(read, content):
    assert read.labels(content, task="topics") == SETS


@pytest.mark.parametrize(
    "cells",
    [
        [["news", "local"], ["sport"], []],
        [[True, False, True], [False, True, False], [0.0, 0.0, 0.0]],
        [{"sport": int(1 in one), "news": int(0 in one), "local": int(2 in one)} for one in SETS],
    ],
)
def test_json_holds_lists_and_null_is_no_label(read, cells):
    rows = [{"text": f"row {n}", "labels": cell} for n, cell in enumerate([*cells, None])]
    assert read.labels(json.dumps(rows), "a.json", task="topics") == [*SETS, None]


def test_one_class_in_every_row_reads_as_for_any_classifier(read):
    assert read.labels(column("local, weather", "sport", ""), task="topics") == [2, 1, None]
    assert read.labels(column("1,0", "2,0", "0,0"), task="topics") == [1, 2, 0]


def test_two_classes_tell_marks_from_indices_by_the_other_rows(read):
    assert read.labels(column("[0, 1]", "[1, 1]"), task="topics", classes="ab") == [[1], [0, 1]]
    assert read.labels(column("[0, 1]", "[1]"), task="topics", classes="ab") == [[0, 1], [1]]


def test_label_map_names_columns_and_minus_one_hides_a_row(read):
    content = "text,a,b,c\nx y,1,0,1\ny z,-1,-1,-1\n"
    assert read.labels(content, task="topics", labelMap={"a": "sport", "b": 0, "c": 2}) == [[1, 2], None]


def test_a_column_of_other_tags_is_no_label(read):
    assert read.labels(column("draft|urgent", "['old']", name="tags"), task="topics") == [None, None]


def test_a_missing_column_is_named(read):
    data = read.dataset("text,news,sport\na b,1,0\n", task="topics")
    assert "not exactly one for local, weather" in data.warnings[0]
    assert data.samples[0].label is None


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (column("news|cooking"), '"cooking" is none of the model\'s classes'),
        ("id,labels\n1,news|sport\n", 'has no column "text"'),
        (column("[1, 0, 0, 1]"), "holds 4 marks, and the model has 3 classes"),
        (column("[1, 0, 0]", "[2]"), "write all rows in one way"),
        ("text,news,sport,local\na b,0.7,0,0\n", '"0.7", which is neither 0 nor 1'),
    ],
)
def test_labels_that_cannot_be_meant_so_are_refused(read, content, words):
    assert words in read.refusal(content, task="topics")


@pytest.mark.parametrize(
    "content",
    [
        column("[0.5, -2]", ""),
        column("0,5; -2", "NA", name="scores"),
        column("{'fear': -2, 'joy': 0.5}", "[]"),
        "Fear;text;joy\n-2;a b;0,5\n;c d;1\n",
    ],
)
def test_a_regression_takes_a_number_for_each_output(read, content):
    assert read.labels(content, task="moods") == [[0.5, -2], None]


def test_too_few_numbers_and_words_are_refused(read):
    assert 'for fear is "much", not a number' in read.refusal("text,joy,fear\na b,1,much\n", task="moods")
    assert "holds 1 numbers, and the model gives 2" in read.refusal(column("3"), task="moods")


def test_pythons_sets_are_lists_of_labels(read):
    content = "text,labels\na,\"{'news', 'sport'}\"\nb,set()\nc,{'news'}\n"
    assert read.labels(content, task="topics") == [[0, 1], [], [0]]
