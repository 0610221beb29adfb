from dataclasses import replace

import pytest

from quantfleet_api.failures import Failure
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.data import DataSource
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.samples import DataNeeds
from quantfleet_runtime.core.tensors import TensorSpec
from quantfleet_runtime.data import read_dataset


def estimator(**inputs):
    specs = [TensorSpec(name=name, dtype=dtype, shape=[-1, width]) for name, (dtype, width) in inputs.items()]
    ranks = dict.fromkeys(inputs, 2)
    return DataNeeds((), (), "class", ("no", "yes"), ranks, features=specs, labels_are_names=True)


NEEDS = {
    "matrix": estimator(X=("float32", 3)),
    "columns": estimator(age=("int64", 1), city=("object", 1)),
    "text": DataNeeds(("text",), ("textPair",), "class", ("NEGATIVE", "POSITIVE")),
    "similarity": DataNeeds(("text",), ("textPair",), "number"),
    "search": DataNeeds(("text",), ("textPair",), "number", passages="index"),
    "rerank": DataNeeds(("text", "textPair"), (), "number", passages="candidates"),
    "topics": DataNeeds(("text",), ("textPair",), "class", ("news", "sport", "local, weather"), several=True),
    "moods": DataNeeds(("text",), ("textPair",), "number", ("joy", "fear"), several=True),
    "entities": DataNeeds(
        ("tokens",),
        (),
        "tags",
        ("O", "B-MISC", "I-MISC", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"),
    ),
    "documents": DataNeeds(("text",), passage_characters=200),
    "questions": DataNeeds(("question", "context"), (), "answers"),
    "images": DataNeeds(("image",), (), "class", ("ant", "cat", "dog", "train")),
    "objects": DataNeeds(("image",), (), "objects", ("ant", "cat", "dog")),
    "tensors": DataNeeds((), tensors={"x": 2, "input_mask": 2}),
}


class Reader:
    """Saves one file, or a folder of them, and reads it for a task."""

    def __init__(self, folder):
        self.folder, self.saved = folder, 0

    def dataset(self, content, name="data.csv", *, task="text", classes=None, count=1000, seed=0, **fields):
        self.saved += 1
        root = self.folder / str(self.saved)
        for file, data in (content if isinstance(content, dict) else {name: content}).items():
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            (root / file).write_bytes(data.encode() if isinstance(data, str) else data)
        needs = NEEDS[task]
        if classes is not None:
            needs = replace(needs, label=needs.label or "class", classes=tuple(classes))
        field = fields.pop("field", "gate.data")
        options = {
            name: fields.pop(name)
            for name in ("distinct", "slices", "labelled_from", "queries")
            if name in fields
        }
        uri = str(root / fields.pop("at", "" if isinstance(content, dict) else name))
        source = DataSource.model_validate({"uri": uri, **fields}, context=LOCAL)
        return read_dataset(
            source, field, needs, Access(self.folder / "scratch", root), count=count, seed=seed, **options
        )

    def __call__(self, *args, **options):
        """Each row's inputs and label, in the file's order. No row may have been skipped."""
        data = self.dataset(*args, **options)
        assert data.pin.unreadable_rows == 0, data.warnings
        samples = sorted(data.samples, key=lambda s: [word.zfill(9) for word in s.origin.split()])
        return [(*sample.inputs.values(), sample.label) for sample in samples]

    def labels(self, *args, **options):
        return [row[-1] for row in self(*args, **options)]

    def refusal(self, *args, **options):
        with pytest.raises(Failure) as caught:
            self.dataset(*args, **options)
        assert caught.value.message.startswith("gate.data: ")
        return f"{caught.value.cause.value}: {caught.value.message}"


@pytest.fixture
def read(tmp_path):
    return Reader(tmp_path)
