import datetime
import json

import numpy as np
import pytest

from tests.data.test_arrays import MASK, X, npz
from tests.data.test_row_order import lines, orders, parquet, picture, seen

TEXTS = ["a b", "c d", "e f", "g h"]
EXPECTED = ["1", "1", "(empty)", "2.5"]


def objects(cameras):
    return [{"text": text, "Camera": camera} for text, camera in zip(TEXTS, cameras, strict=True)]


def values(data, name="camera"):
    return [sample.slices[name] for sample in sorted(data.samples, key=lambda sample: sample.origin)]


FORMS = {
    "csv": ("text", {"a.csv": "text,Camera\na b,1\nc d, 1.0\ne f,\ng h,2.5\n"}),
    "short row": ("text", {"a.tsv": "text\tcamera\na b\t1\nc d\t1,0\ne f\ng h\t2.5\n"}),
    "lines": ("text", {"a.jsonl": lines(objects([1, "1", None, 2.5]))}),
    "array": ("text", {"a.json": json.dumps(objects([1.0, 1, float("nan"), "2.5"]))}),
    "parquet": ("text", {"a.parquet": parquet(objects([1.0, 1.0, None, 2.5]))}),
    "a shard without it": (
        "text",
        {"0.csv": "text,camera\na b,1\nc d,1\n", "1.csv": "text\ne f\n", "2.csv": "text,camera\ng h,2.5\n"},
    ),
    "metadata": (
        "images",
        {f"{i}.png": picture(i) for i in range(4)}
        | {"metadata.csv": "file_name,camera\n0.png,1\n1.png,1.0\n2.png,\n3.png,2.5\n"},
    ),
    "arrays": ("tensors", {"a.npz": npz(x=X, input_mask=MASK, camera=np.float32([1, 1, np.nan, 2.5]))}),
    "arrays of text": (
        "tensors",
        {"a.npz": npz(x=X, input_mask=MASK, camera=np.array(["1", "1.0", "", "2.5"]))},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_values_and_none_becomes_a_label(read, form):
    task, files = FORMS[form]
    data = read.dataset(files, task=task, slices=["camera"], distinct=True)
    assert values(data) == EXPECTED
    assert ({sample.label for sample in data.samples}, data.warnings) == ({None}, [])


def test_codes_and_dates_keep_their_spelling(read):
    codes = ["007", "1.10", 2**60 + 1, "NA"]
    assert values(read.dataset(lines(objects(codes)), "a.jsonl", slices=["camera"])) == list(map(str, codes))
    days = parquet(objects([datetime.date(2025, 1, day) for day in (1, 1, 2, 3)]))
    assert values(read.dataset(days, "a.parquet", slices=["camera"]))[1:3] == ["2025-01-01", "2025-01-02"]


def test_the_storage_of_an_accent_makes_no_new_value(read):
    content = lines(objects(["caf\u00e9", "cafe\u0301"] * 2))
    assert set(values(read.dataset(content, "a.jsonl", slices=["camera"]))) == {"caf\u00e9"}


def test_a_slice_is_not_taken_for_the_text_or_the_label(read):
    content = "Satz,comment,category,target\nso good,by phone,books,1\nso dull,by mail,films,0\n"
    assert read(content, slices=["comment", "category"]) == [("so good", 1), ("so dull", 0)]


def test_the_label_may_be_a_slice_too(read):
    assert read.labels("text,label\na b,1\n", slices=["label"]) == [1]
    content = "text,category\na b,1\n"
    assert "(category) is the label" in read.dataset(content, slices=["category"]).warnings[0]
    assert read.labels(content, slices=["category"], columns={"label": "category"}) == [1]


def test_a_row_that_is_repeated_in_two_slices_goes_to_one_whatever_the_order(read):
    rows = [{"text": f"row {i}", "camera": camera} for i in range(20) for camera in "ab"]
    first, *others = (
        read.dataset(lines(order), "a.jsonl", slices=["camera"], distinct=True) for order in orders(rows)
    )
    assert set(values(first)) == {"a", "b"}
    assert [seen(data) for data in others] == [seen(first)] * 2
