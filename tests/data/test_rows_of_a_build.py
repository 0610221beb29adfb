"""What the prepare stage writes for the later ones."""

import pytest

from quantfleet_api.failures import Cause, Failure
from tests.data.test_row_order import lines, orders
from tests.support.models import tiny_text_onnx
from tests.support.preparing import run_prepare

PURPOSES = ("calibration", "tuning", "gate")


@pytest.fixture
def build(tmp_path):
    model = tiny_text_onnx(tmp_path / "model")

    def run(rows, gate_rows=None, **gate):
        (tmp_path / "rows.jsonl").write_text(lines(rows))
        if gate_rows:
            (tmp_path / "gate.jsonl").write_text(lines(gate_rows))
            gate["data"] = {"uri": "gate.jsonl"}
        return run_prepare(tmp_path, model, "rows.jsonl", gate=gate)

    return run


def films(start, stop):
    return [{"text": f"film {i}", "label": i % 2, "shop": i % 2 * 7.0} for i in range(start, stop)]


def test_the_order_of_the_rows_changes_no_file_and_rare_labels_reach_the_gate(build):
    rows = [{"text": f"unseen {i}"} for i in range(2000)] + films(0, 100) * 2
    first, *others = (
        [[(s.inputs, s.label, s.slices) for s in getattr(prepared, purpose)()] for purpose in PURPOSES]
        for prepared in (
            build(order, minSamples=50, maxSamples=50, slices=["shop"]) for order in orders(rows)
        )
    )
    assert others == [first, first]
    assert len({inputs["text"] for inputs, label, _ in first[2] if label is not None}) == 50


def test_repeats_neither_reach_the_minimum_nor_use_up_the_maximum(build):
    with pytest.raises(Failure, match=r"it has 10 distinct rows \(990 more repeat them\)") as caught:
        build(films(100, 120), films(0, 10) * 100, minSamples=11)
    assert caught.value.cause is Cause.TOO_FEW_SAMPLES

    prepared = build(films(100, 120), films(0, 1) * 1000 + films(1, 30), maxSamples=30)

    assert len({sample.inputs["text"] for sample in prepared.gate()}) == len(prepared.gate()) == 30
    assert "999 of 1029 sampled rows were left out" in prepared.provenance().warnings[0]


def test_slices_reach_the_gate_and_tuning_but_leave_calibration_as_it_was(build):
    plain, sliced = build(films(0, 40)), build(films(0, 40), slices=["shop"])

    assert sliced.gate().slices == [{"shop": str(label * 7)} for label in sliced.gate().labels]
    assert sliced.tuning().slices == [{"shop": str(label * 7)} for label in sliced.tuning().labels]
    assert plain.gate().slices == [{}] * len(sliced.gate())
    assert plain.samples_file("calibration").read_bytes() == sliced.samples_file("calibration").read_bytes()


def test_only_the_gates_source_must_have_the_slices(build):
    bare = [{"text": f"unseen {i}"} for i in range(20)]

    prepared = build(bare, films(0, 20), slices=["shop"])

    assert {tuple(slices) for slices in prepared.gate().slices} == {("shop",)}
    assert not any(prepared.tuning().slices)
    with pytest.raises(Failure, match=r'gate\.slices: gate\.data has no column "shop" \(it has: text\)'):
        build(films(0, 20), bare, slices=["shop"])
