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
