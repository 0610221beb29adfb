"""The same rows give the same samples: in any order, in any shards, and however often each is there."""

import io
import json
import random
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from tests.data.test_arrays import npz
from tests.data.test_images import saved

# Only the last rows have a label.
ROWS = [{"text": f"the film number {i}"} | ({"label": i % 2} if i >= 1100 else {}) for i in range(1200)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def delimited(rows, header="text,label\n", between=","):
    return header + "".join(f"{row['text']}{between}{row.get('label', '')}\n" for row in rows)


def parquet(rows):
    file, names = io.BytesIO(), dict.fromkeys(name for row in rows for name in row)
    pyarrow.parquet.write_table(
        pyarrow.table({name: [row.get(name) for row in rows] for name in names}), file
    )
    return file.getvalue()


def renamed(rows, **names):
    return [{names.get(name, name): cell for name, cell in row.items()} for row in rows]


def shards(suffix, write):
    return lambda rows: {f"part-{i}.{suffix}": write(rows[i * 400 : i * 400 + 400]) for i in range(3)}


def orders(rows):
    return rows, rows[::-1], random.Random(0).sample(rows, len(rows))


def seen(data):
    return [(sample.fingerprint(), sample.label, sample.slices) for sample in data.samples]


FORMS = {
    "lines": lambda rows: {"a.jsonl": lines(rows)},
    "lines, unknown name": lambda rows: {"a.jsonl": lines(renamed(rows, label="verdict"))},
    "array": lambda rows: {"a.json": json.dumps(rows)},
    "csv": lambda rows: {"a.csv": delimited(rows)},
    "csv, unknown name": lambda rows: {"a.csv": delimited(rows, "text,verdict\n")},
    "csv, unknown header": lambda rows: {"a.csv": delimited(rows, "Satz;Wertung\n", ";")},
    "csv, three columns": lambda rows: {
        "a.csv": delimited(rows, "Satz,Sprache,Wertung\n", ",de,")
        .replace(",0", ",negative")
        .replace(",1", ",positive")
    },
    "csv, label first": lambda rows: {
        "a.csv": "Wertung,Satz\n" + "".join(f"{row.get('label', '')},{row['text']}\n" for row in rows)
    },
    "csv, no header": lambda rows: {"a.csv": delimited(rows, "")},
    "parquet, unknown name": lambda rows: {"a.parquet": parquet(renamed(rows, label="verdict"))},
    "shards of lines": shards("jsonl", lines),
    "shards of csv": shards("csv", lambda rows: delimited(rows, "text,verdict\n")),
    "shards of parquet": shards("parquet", parquet),
}


@pytest.mark.parametrize("form", FORMS)
def test_late_labels_are_found_and_the_sample_is_the_same_in_any_order(read, form):
    expected = read.dataset(delimited(ROWS), count=300, distinct=True)
    assert {sample.label for sample in expected.samples} == {None, 0, 1}
    for rows in orders(ROWS):
        data = read.dataset(FORMS[form](rows), count=300, distinct=True)
        assert (data.pin.rows, seen(data)) == (1200, seen(expected))


def test_a_named_label_column_need_not_be_in_every_shard(read):
    files = shards("jsonl", lines)(renamed(ROWS, label="gold"))
    assert read.labels(files, count=1200, columns={"label": "gold"}) == [row.get("label") for row in ROWS]


def test_shards_whose_columns_have_other_names_are_each_read_by_their_own(read):
    files = {"part-0.csv": "text,label\na b,1\n", "part-1.csv": "sentence,target\nc d,0\n"}
    assert read(files) == [("a b", 1), ("c d", 0)]


def test_a_second_text_that_few_rows_have_is_not_overlooked(read):
    for rows in orders(renamed(ROWS, label="text_pair")):
        assert 'column "text_pair" is empty' in read.refusal(lines(rows), "a.jsonl")


def test_labels_on_lines_without_a_separator_do_not_join_the_text_silently(read):
    for rows in orders(ROWS):
        content = delimited(rows, "").replace(",\n", "\n")
        assert "some seem to end in a label" in read.dataset(content).warnings[0]


def test_shuffled_row_numbers_are_no_labels(read):
    for rows in orders(list(range(300))):
        data = read.dataset(
            "".join(f"{i},a film called {i},{i % 2}\n" for i in rows), classes=map(str, range(300))
        )
        assert {sample.label for sample in data.samples} == {0, 1}


def test_the_tags_of_conll_are_found_where_the_first_sentences_have_no_entity(read):
    sentences = [f"word{i} O NN\n\n" for i in range(300)] + [f"Ada{i} B-PER B-NP\n\n" for i in range(300)]
    for rows in orders(sentences):
        assert (
            sorted(read.labels("".join(rows), "a.conll", task="entities"))
            == [["B-PER"]] * 300 + [["O"]] * 300
        )


def test_rare_labels_are_sought_out_for_the_gate_and_the_first_samples_stay(read):
    plain = read.dataset(lines(ROWS), "a.jsonl", count=70, distinct=True)
    first, *others = (
        read.dataset(lines(rows), "a.jsonl", count=70, distinct=True, labelled_from=20)
        for rows in orders(ROWS)
    )
    assert seen(first)[:20] == seen(plain)[:20]
    assert [sample.label is None for sample in first.samples[20:]] == [False] * 50
    assert len({sample.fingerprint() for sample in first.samples}) == 70
    assert [seen(data) for data in others] == [seen(first)] * 2


@pytest.mark.parametrize(
    ("content", "name", "warning"),
    [
        ("text,label,target\na b,,1\nc d,-1,0\n", "a.csv", 'the column "label" holds no label'),
        ('{"data": ["a b", "c d"], "target": [1, 0]}', "a.json", '"target" in a.json is not read'),
    ],
)
def test_labels_that_are_not_read_are_mentioned(read, content, name, warning):
    assert warning in read.dataset(content, name).warnings[0]
    assert read.dataset(content, name, ignoreLabels=True).warnings == []


def test_repeats_count_once_and_take_no_room_in_the_sample(read):
    content = "text\n" + "the same\n" * 500 + "".join(f"row {i}\n" for i in range(30)) * 2
    whole = read.dataset(content, distinct=True)
    assert sorted(whole.repeats) == [1] * 30 + [499]
    assert whole.warnings == [
        "gate.data: 529 of 560 sampled rows were left out, because they repeat others "
        "(data.csv line 2 is there 500 times)"
    ]
    assert seen(read.dataset(content, distinct=True, count=25)) == seen(whole)[:25]
    assert seen(read.dataset(content, distinct=True, seed=1)) != seen(whole)


def test_white_space_and_the_storage_of_accents_make_no_new_text(read):
    texts = ["a café", " a café\n", "a  café", "a\tcafe\u0301", "A café"]
    first, *others = (read.dataset(json.dumps(rows), "a.json", distinct=True) for rows in orders(texts))
    assert sorted(first.repeats) == [0, 3]
    assert [seen(data) for data in others] == [seen(first)] * 2


def test_a_repeated_row_gets_its_most_frequent_label_and_a_tie_favours_no_class(read):
    rows = [("clear", label) for label in ("0", "positive", "1", "", "", "-1")]
    rows += [(f"tied {i}", label) for i in range(100) for label in "01"]
    first, *others = (
        read.dataset("text,label\n" + "".join(f"{a},{b}\n" for a, b in order), distinct=True)
        for order in orders(rows)
    )
    labels = {sample.inputs["text"]: sample.label for sample in first.samples}
    assert labels.pop("clear") == 1
    assert 30 < sum(labels.values()) < 70
    assert "101 of the repeated rows have different labels" in first.warnings[1]
    assert [seen(data) for data in others] == [seen(first)] * 2


def test_memory_does_not_grow_with_the_distinct_rows(read):
    def peak(length):
        content = ("text\n" + "".join(f"{i} {'w' * 2000}\n" for i in range(length))).encode()
        tracemalloc.start()
        try:
            assert len(read.dataset(content, count=16, distinct=True).samples) == 16
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2500) < 1.5 * peak(500)


def test_arrays_give_the_same_sample_in_any_order(read):
    x = np.repeat(np.arange(120, dtype=np.float32).reshape(40, 3), 3, axis=0)
    first, *others = (
        read.dataset(npz(x=x[rows], input_mask=x[rows]), "a.npz", task="tensors", count=10, distinct=True)
        for rows in orders(list(range(120)))
    )
    assert first.repeats == [2] * 10
    assert [seen(data) for data in others] == [seen(first)] * 2


def picture(number, kind="PNG"):
    return saved(Image.new("RGB", (2, 2), (number, 0, 0)), kind)


def test_a_picture_under_other_names_and_formats_counts_once_and_others_take_its_place(read):
    files = {f"cat/{i}.png": picture(0) for i in range(100)} | {"dog/0.bmp": picture(0, "BMP")}
    files |= {f"dog/other-{i}.png": picture(i) for i in range(1, 9)}
    whole = read.dataset(files, task="images", distinct=True)
    assert sorted(zip(whole.repeats, (s.label for s in whole.samples), strict=True)) == [(0, 2)] * 8 + [
        (100, 1)
    ]
    assert "1 of the repeated rows have different labels" in whole.warnings[1]
    assert seen(read.dataset(files, task="images", distinct=True, count=6)) == seen(whole)[:6]
    wrapped = {f"pets/{name}": content for name, content in files.items()}
    assert seen(read.dataset(wrapped, task="images", distinct=True)) == seen(whole)


def test_a_table_of_pictures_gives_the_same_sample_in_any_order(read):
    files = {f"{i}.png": picture(i) for i in range(40)}
    first, *others = (
        read.dataset(
            files | {"metadata.csv": "file_name\n" + "\n".join(names)}, task="images", count=9, distinct=True
        )
        for names in orders(list(files) * 2)
    )
    assert [seen(data) for data in others] == [seen(first)] * 2


def test_a_table_without_labels_does_not_hide_class_folders_silently(read):
    files = {
        "cat/a.png": picture(1),
        "dog/b.png": picture(2),
        "metadata.csv": "file_name\ncat/a.png\ndog/b.png\n",
    }
    assert "named like classes (cat, dog)" in read.dataset(files, task="images").warnings[0]
    assert read.labels(files, task="images", format="ImageFolder") == [1, 2]
