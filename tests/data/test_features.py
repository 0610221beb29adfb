"""Tables as the rows of a model of tensors."""

import io
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

ROWS = [([1.5, 1200.25, 3], 1), ([0.25, 1300, 0], 0), ([-2, 7.125, 1], 1)]


def table(header="width,income,rooms,target", separator=",", row=lambda cells: cells):
    lines = [separator.join(map(str, row([*values, ("no", "yes")[label]]))) for values, label in ROWS]
    return "\n".join([header.replace(",", separator), *lines]).lstrip() + "\n"


def parquet(**columns):
    saved = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), saved)
    return saved.getvalue()


def listed(rows):
    return [(*(tensor[0].tolist() for tensor in row[:-1]), row[-1]) for row in rows]


FORMS = {
    "clean.csv": table(),
    "no-header.csv": table(""),
    "index.csv": table(",width,income,rooms,target", row=lambda cells: [7, *cells]),
    "label-first.csv": table("label,x,y,z", row=lambda cells: [cells[-1], *cells[:-1]]),
    "other-name.csv": table("width,income,rooms,sold"),
    "coordinates.csv": table("x,y,z,target"),
    "german.csv": table(separator=";").replace(".", ",").replace("1300", "1.300"),
    "thousands.csv": table().replace("1300", '"1,300"'),
    "accounting.csv": table().replace("-2", "(2)"),
    "notes.csv": table("width,income,rooms,sold,city", row=lambda cells: [*cells, "Bern"]),
    "tabs.txt": table(separator="\t"),
    "rows.jsonl": "".join(json.dumps({"a": a, "b": b, "c": c, "y": y == 1}) + "\n" for (a, b, c), y in ROWS),
    "vectors.parquet": parquet(X=[values for values, _ in ROWS], label=[label for _, label in ROWS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_columns_fill_one_input_in_their_order(read, name):
    rows = read(FORMS[name], name, task="matrix")
    assert listed(rows) == ROWS
    assert rows[0][0].dtype == np.float32


def test_features_chooses_and_orders_the_columns(read):
    assert "width, income, rooms in that order" in read.dataset(table(), task="matrix").warnings[0]
    content = table("width,income,rooms,sold,floor", row=lambda cells: [*cells, 4])
    assert "takes 3 features, and data.csv has 4" in read.refusal(content, task="matrix")
    rows = read(content, task="matrix", columns={"features": ["Rooms", "2", "width"], "label": "sold"})
    assert listed(rows) == [(values[::-1], label) for values, label in ROWS]


def test_inputs_find_their_own_columns_and_keep_their_types(read):
    content = f"City,note,age,split,label\nBern,a,{2**53 + 1},test,yes\nKöln,b,3,train,no\n"
    assert listed(read(content, task="columns", split="test")) == [([2**53 + 1], ["Bern"], 1)]
    assert 'no column for the input "age"' in read.refusal("city,years\nBern,3\n", task="columns")
    assert "takes int64 numbers, not 3.5" in read.refusal("city,age\nBern,3.5\n", task="columns")


def test_a_slice_may_be_a_feature_or_a_further_column(read):
    content = table("width,income,rooms,target,city", row=lambda cells: [*cells, "Bern"])
    for text, column, values in ((content, "city", {"Bern"}), (table(), "rooms", {"0", "1", "3"})):
        data = read.dataset(text, task="matrix", slices=[column])
        assert {sample.slices[column] for sample in data.samples} == values


def test_a_number_is_the_name_of_a_class_before_it_is_an_index(read):
    assert read.labels("a,b,c,target\n1,2,3,1\n4,5,6,2\n", task="matrix", classes="123") == [0, 1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b,target\n1,2,1\n", {}, "takes 3 features, and data.csv has 2 (a, b)"),
        ("id,a,b,target\n1,1,2,1\n", {}, "takes 3 features, and data.csv has 2 (a, b)"),
        ("a,b,c,target\n1,,3,1\n", {}, 'line 2: column "b" is empty'),
        ("a,b,c,target\n1,5%,3,1\n", {}, 'column "b" is "5%", not a number'),
        ('a,b,c,target\n1,"1,234",3,1\n', {}, "could have a decimal comma or a thousands separator"),
        (table(), {"columns": {"features": ["depth"]}}, 'no column "depth"'),
        (table(), {"columns": {"text": "width"}}, "columns.text does not apply"),
        ("a,b,c,target\n", {}, "has no rows"),
    ],
)
def test_a_table_that_does_not_fit_names_the_cause(read, content, options, message):
    assert message in read.refusal(content, task="matrix", **options)
