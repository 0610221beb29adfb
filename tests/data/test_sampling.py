import json
import tracemalloc

import pytest

pytestmark = pytest.mark.slow


def rows(numbers):
    return "text,label\n" + "".join(f"row {i},{int(i >= 1000)}\n" for i in numbers)


def texts(data):
    return [sample.inputs["text"] for sample in data.samples]


def test_a_file_sorted_by_class_is_sampled_evenly(read):
    labels = [sample.label for sample in read.dataset(rows(range(2000)), count=200).samples]
    assert len(labels) == 200
    assert 80 <= sum(labels) <= 120
    assert 15 <= sum(labels[:50]) <= 35


def test_the_seed_fixes_the_order_and_a_larger_count_only_appends(read):
    content = rows(range(500))
    everything = texts(read.dataset(content))
    assert sorted(everything) == sorted(f"row {i}" for i in range(500))
    assert texts(read.dataset(content, count=20)) == everything[:20]
    assert texts(read.dataset(content, count=20, seed=1)) != everything[:20]


def test_shards_give_the_sample_of_the_whole(read):
    shards = {f"data/train-{i}-of-3.csv": rows(range(i * 50, i * 50 + 50)) for i in range(3)}
    assert texts(read.dataset(shards, count=30)) == texts(read.dataset(rows(range(150)), count=30))


def test_only_as_many_shards_are_read_as_the_budget_allows(read):
    shards = {f"part-{i}.csv": f"text\n{i} {'a' * 400_000}\n" for i in range(6)}
    data = read.dataset(shards, maxReadMegabytes=1)
    assert data.pin.rows == 2
    assert "sampling from 2 of 6 shards" in data.warnings[0]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
def test_memory_does_not_grow_with_the_file(read, name):
    def peak(length):
        row = {"text": "word " * 200, "label": 1}
        content = {
            "a.csv": "text,label\n" + f"{row['text']},1\n" * length,
            "a.jsonl": f"{json.dumps(row)}\n" * length,
            "a.json": json.dumps([row] * length),
        }[name].encode()
        tracemalloc.start()
        try:
            assert read.dataset(content, name, count=16).pin.rows == length
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20_000) < 2 * peak(2000)


def test_a_few_unreadable_rows_are_counted_and_many_stop_the_build(read):
    content = rows(range(97)) + "one, two,1\n,0\nno label\n"
    data = read.dataset(content)
    assert (len(data.samples), data.pin.rows, data.pin.unreadable_rows) == (97, 100, 3)
    assert "data.csv line 99: it has 3 cells, not 2" in data.warnings[0]
    assert 'line 100: column "text" is empty' in data.warnings[0]
    assert "3 of 100 rows are unreadable" in read.refusal(content, maxUnreadablePercent=2)
    assert read.dataset('{"text": "a"}\n' * 30 + '{"text": \n', "a.jsonl").pin.unreadable_rows == 1


SPLITS = {name: f"text\n{name}\n" for name in ("train.csv", "dev.csv", "test.csv", "README.txt")}


def test_a_split_is_found_by_file_name_or_by_column(read):
    assert read(SPLITS, split="test") == [("test.csv", None)]
    assert read({f"test_data/{name}": rows for name, rows in SPLITS.items()}, split="test") == [
        ("test.csv", None)
    ]
    assert read(SPLITS, split="validation") == [("dev.csv", None)]
    assert read("text,split\na,train\nb,val\n", split="validation") == [("b", None)]
    assert read({"en/test.csv": "text\nen\n", "ko/test.csv": "text\nko\n"}, config="ko") == [("ko", None)]


def test_without_a_split_each_stage_takes_its_own_and_says_so(read):
    assert read(SPLITS, field="calibration.data") == [("train.csv", None)]
    assert read(SPLITS) == [("dev.csv", None)]
    assert 'reading the split "dev"' in read.dataset(SPLITS).warnings[0]


def test_an_unclear_choice_of_files_is_refused(read):
    assert 'no split "holdout" (it has: dev.csv, test.csv, train.csv)' in read.refusal(
        SPLITS, split="holdout"
    )
    assert 'no split "test" (it has none); remove split' in read.refusal("text\na\n", split="test")
    assert "(it has: train)" in read.refusal("text,split\na,train\n", split="test")
    assert "several data files" in read.refusal({"reviews.csv": "text\na\n", "test.csv": "text\nb\n"})
    assert "holds no data that this model can read (it has: a.png)" in read.refusal({"a.png": ""})
