import io

import numpy as np
import pytest

from quantfleet_runtime.data.formats import arrays

X = np.arange(12, dtype=np.float32).reshape(4, 3)
MASK = X.astype(np.int64) % 2


def npz(save=np.savez, **named):
    file = io.BytesIO()
    save(file, **named)
    return file.getvalue()


FORMS = {
    "stacked": {"a.npz": npz(x=X, input_mask=MASK, notes=np.zeros(9))},
    "compressed": {"a.npz": npz(np.savez_compressed, x=X, input_mask=MASK)},
    "batches of one": {"a.npz": npz(x=X[:, None], input_mask=MASK[:, None])},
    "other order and case": {"a.npz": npz(X=np.asfortranarray(X.astype(">f4")), InputMask=MASK)},
    "a file per sample": {f"{i}.npz": npz(x=X[i], input_mask=MASK[i]) for i in range(4)},
}


@pytest.mark.parametrize("mapped_bytes", [0, 10**6])
@pytest.mark.parametrize("form", FORMS)
def test_each_row_becomes_a_batch_of_one(read, monkeypatch, form, mapped_bytes):
    monkeypatch.setattr(arrays, "_MAPPED_BYTES", mapped_bytes)
    xs, masks, _ = zip(*read(FORMS[form], task="tensors"), strict=True)
    np.testing.assert_array_equal(np.stack(xs), X[:, None], strict=True)
    np.testing.assert_array_equal(np.stack(masks), MASK[:, None], strict=True)


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"x": X, "mask": MASK}, 'no array "input_mask" (it has: mask, x)'),
        ({"x": X, "input_mask": MASK[:2]}, "differ in their number of rows (x: 4, input_mask: 2)"),
        (
            {"x": X.reshape(2, 2, 3), "input_mask": MASK},
            "has the shape (2, 2, 3), but the model takes 2 axes",
        ),
        ({"x": np.array([{}]), "input_mask": MASK}, "holds Python objects"),
        ({"x": X * np.nan, "input_mask": MASK}, '"x" holds NaN or infinity'),
    ],
)
def test_arrays_that_do_not_fit_the_model_are_named(read, named, message):
    assert message in read.refusal(npz(**named), "a.npz", task="tensors")


def test_text_for_a_model_of_tensors_is_refused_and_the_reverse(read):
    assert "this model takes an .npz file" in read.refusal("text\na\n", task="tensors")
    assert "this model takes text" in read.refusal(npz(x=X), "a.npz")


LABELS = np.array([2, 0, 1, 2])


@pytest.mark.parametrize(
    "files",
    [
        {"a.npz": npz(x=X, input_mask=MASK, label=LABELS)},
        {"a.npz": npz(x=X, input_mask=MASK, targets=LABELS[:, None].astype(np.float32))},
        {"a.npz": npz(x=X, input_mask=MASK, y=np.eye(3)[LABELS])},
        {f"{i}.npz": npz(x=X[i], input_mask=MASK[i], label=LABELS[i]) for i in range(4)},
        {f"{i}.npz": npz(x=X[i], input_mask=MASK[i], label=np.eye(3)[LABELS[i]]) for i in range(4)},
    ],
    ids=["indices", "a column of floats", "one-hot", "a file per sample", "a file per sample, one-hot"],
)
def test_a_label_array_is_read_for_a_model_with_classes_and_mentioned_for_any_other(read, files):
    assert read.labels(files, task="tensors", classes="012") == LABELS.tolist()
    (warning,) = read.dataset(files, task="tensors").warnings
    assert "is not scored" in warning
    assert read.dataset(files, task="tensors", ignoreLabels=True).warnings == []


def test_an_array_of_another_name_is_the_label_only_when_told(read):
    files, options = {"a.npz": npz(x=X, input_mask=MASK, truth=LABELS)}, {"task": "tensors", "classes": "012"}
    assert "other arrays (truth) is the label" in read.dataset(files, **options).warnings[0]
    assert read.labels(files, columns={"label": "truth"}, **options) == LABELS.tolist()
    assert 'no column "gold" (it has: x, input_mask, truth)' in read.refusal(
        files, columns={"label": "gold"}, **options
    )
