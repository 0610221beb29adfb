import numpy as np

from quantfleet_runtime.core.samples import Sample, SampleFile, write_samples


def test_samples_come_back_as_written_and_equal_samples_give_equal_bytes(tmp_path):
    plain = Sample({"text": "café", "tokens": ["a", "b"], "image": b"\x89"}, ["O", "B-PER"], "a.csv line 2")
    tensors = Sample({"x": np.ones((1, 2), np.float32), "label": np.array(["cat"], object)})
    for name in "ab":
        write_samples(tmp_path / name, [plain, tensors])
    first, second = SampleFile(tmp_path / "a")
    assert first == plain
    assert (first.fingerprint(), second.fingerprint()) == (plain.fingerprint(), tensors.fingerprint())
    assert {name: value.tolist() for name, value in second.inputs.items()} == {
        "x": [[1, 1]],
        "label": ["cat"],
    }
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_a_fingerprint_depends_on_the_inputs_alone():
    assert Sample({"text": "a"}, 0, "a.csv").fingerprint() == Sample({"text": "a"}, 1, "b.csv").fingerprint()
    different = [
        {"text": "ab", "textPair": "c"},
        {"text": "a", "textPair": "bc"},
        {"x": np.ones((1, 2, 3))},
        {"x": np.ones((1, 3, 2))},
    ]
    assert len({Sample(inputs).fingerprint() for inputs in different}) == len(different)
