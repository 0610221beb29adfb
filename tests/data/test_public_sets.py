import csv
import os
from collections import Counter
from pathlib import Path

import pytest

from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.samples import DataNeeds
from quantfleet_runtime.data import read_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def root():
    folder = os.environ.get("QUANTFLEET_DATA")
    return Path(folder).resolve() if folder else pytest.skip("needs the public data in QUANTFLEET_DATA")


@pytest.fixture
def load(root, tmp_path):
    def samples(uri, needs):
        source = DataSource.model_validate({"uri": uri}, context=LOCAL)
        data = read_dataset(source, "gate.data", needs, Access(tmp_path, root), count=10_000, seed=0)
        assert (data.pin.unreadable_rows, data.warnings) == (0, [])
        return data.samples

    return samples


@pytest.mark.parametrize("name", ["sst2/dev.tsv", "sst2/train.tsv"])
def test_sst2(root, load, name):
    rows = [line.split("\t") for line in (root / name).read_text().splitlines()[1:]]
    samples = load(name, DataNeeds(("text",), ("textPair",), "class", ("NEGATIVE", "POSITIVE")))
    assert sorted((s.inputs["text"], s.label) for s in samples) == sorted(
        (t.strip(), int(y)) for t, y in rows
    )


def test_stsb(root, load):
    with (root / "stsb/stsb-en-dev.csv").open(newline="") as file:
        rows = [(a.strip(), b.strip(), float(score)) for a, b, score in csv.reader(file)]
    samples = load("stsb", DataNeeds(("text",), ("textPair",), "number"))
    assert sorted((s.inputs["text"], s.inputs["textPair"], s.label) for s in samples) == sorted(rows)


def test_conll(root, load):
    words = [
        tuple(line.split()[:2]) for line in (root / "conll2003/valid.txt").read_text().splitlines() if line
    ]
    samples = load("conll2003", DataNeeds(("tokens",), (), "tags", tuple(sorted({tag for _, tag in words}))))
    assert len(samples) == 1600
    assert Counter(w for s in samples for w in zip(s.inputs["tokens"], s.label, strict=True)) == Counter(
        words
    )


def test_squad(load):
    samples = load("squad", DataNeeds(("question", "context"), (), "answers"))
    assert len(samples) == 1190
    assert all(sample.label[0] in sample.inputs["context"] for sample in samples)


@pytest.mark.parametrize("name", ["imagenet/calibration", "imagenet/evaluation"])
def test_imagenet(root, load, name):
    with (root / name / "metadata.csv").open() as file:
        rows = [
            ((root / name / r["file_name"]).stat().st_size, int(r["label"])) for r in csv.DictReader(file)
        ]
    samples = load(name, DataNeeds(("image",), (), "class", tuple(f"class {i}" for i in range(1000))))
    assert sorted((len(s.inputs["image"]), s.label) for s in samples) == sorted(rows)
