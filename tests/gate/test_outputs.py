"""Tensor outputs, channel by channel, and the neighbors of embeddings."""

import numpy as np
import pytest

from quantfleet_api.failures import Failure
from quantfleet_runtime.core.samples import Sample
from quantfleet_runtime.gate.paired import Answered
from quantfleet_runtime.report import changed_rows
from quantfleet_runtime.tasks import create_task
from quantfleet_runtime.tasks.base import Answer
from quantfleet_runtime.tasks.settings import TaskSettings
from tests.support.answers import judged

TENSORS = create_task(TaskSettings(task="Tensors"), None)
EMBEDDING = create_task(TaskSettings(task="Embedding"), None)
ROWS = 200


@pytest.fixture
def random():
    return np.random.default_rng(0)


def compared(before, after, **options):
    answers = (
        [Answer({}, {"out": row[None].astype(np.float32)}) for row in side] for side in (before, after)
    )
    return judged(TENSORS, *answers, **options)


def one_scale(values):
    """Rounded to 256 steps, as an NPU rounds a tensor."""
    step = (values.max() - min(values.min(), 0)) / 255
    return np.round(values / step) * step


def detections(random, classes=3):
    return np.concatenate([random.uniform(0, 900, (ROWS, 4, 30)), random.beta(1, 4, (ROWS, classes, 30))], 1)


@pytest.mark.parametrize(
    ("arrange", "named"),
    [
        (lambda x: x, "channels 4-6 of axis 1"),
        (lambda x: x.transpose(0, 2, 1), "channels 4-6 of axis 2"),
        (lambda x: x[:, :5, 0], "channel 4 of axis 1"),
        (lambda x: x.reshape(ROWS, -1), "channels 120-209 of axis 1"),
        (lambda x: (x - 0.2) / 300, "channels 4-6 of axis 1"),
    ],
    ids=["channels first", "channels last", "a vector", "flattened", "small and signed"],
)
def test_small_channels_that_large_ones_swallow_fail_and_are_named(random, arrange, named):
    before = arrange(detections(random))
    verdict, _ = compared(before, one_scale(before))
    assert not verdict.passed
    assert named in verdict.reason
    assert verdict.quantized < 20
    assert compared(before, before * random.normal(1, 0.01, before.shape))[0].passed


def test_a_noisy_detector_ranks_above_a_ruined_one(random):
    before = detections(random)
    noisy, ruined = (
        compared(before, after, minAgreementPercent=75)[0]
        for after in (before * random.normal(1, 0.15, before.shape), one_scale(before))
    )
    assert (noisy.passed, ruined.passed) == (True, False)
    assert noisy.quantized > 80 > ruined.quantized


def test_one_dead_channel_among_many_like_it_fails(random):
    before = random.normal(size=(ROWS, 1000))
    after = before.copy()
    after[:, 17] = 0
    verdict, _ = compared(before, after)
    assert "channel 17 of axis 1" in verdict.reason
    assert compared(before, after, maxClassDropPoints=100)[0].passed


def test_an_output_that_lost_its_variation_around_a_large_value_fails(random):
    before = 1000 + random.normal(size=(ROWS, 3))
    assert not compared(before, np.full_like(before, 1000))[0].passed


@pytest.mark.parametrize(
    "channel",
    [
        lambda random: np.zeros(ROWS),
        lambda random: np.full(ROWS, 0.001),
        lambda random: random.normal(0, 1e-5, ROWS),
        lambda random: random.normal(0.7, 0.002, ROWS),
        lambda random: random.beta(1, 4, ROWS) / 500,
    ],
    ids=["zero", "constant", "noise", "a constant with noise", "a class that never shows"],
)
def test_a_channel_that_says_nothing_does_not_fail_a_good_model(random, channel):
    before = np.column_stack([random.beta(1, 2, (ROWS, 6)), channel(random)])
    assert compared(before, one_scale(before))[0].passed


def test_the_weak_end_of_a_wide_feature_vector_does_not_fail_a_good_model(random):
    before = np.maximum(random.normal(size=(ROWS, 512)), 0) * np.geomspace(10, 0.001, 512)
    assert compared(before, one_scale(before))[0].passed


def test_a_lesser_loss_of_small_channels_warns_until_a_limit_is_set(random):
    before = detections(random)
    after = before.copy()
    after[:, 4:] += random.normal(0, 0.05, after[:, 4:].shape)
    verdict, warnings = compared(before, after)
    assert verdict.passed
    assert "channels 4-6 of axis 1" in warnings[0]
    assert not compared(before, after, maxClassDropPoints=20)[0].passed


def test_outputs_of_varying_length_and_with_infinities_are_judged(random):
    rows = [
        np.column_stack([random.uniform(0, 900, n), random.random(n)]) for n in random.integers(0, 9, ROWS)
    ]
    assert "channel 1 of axis 2" in compared(rows, [row * [1, 0] for row in rows])[0].reason
    masked = np.column_stack([random.normal(size=ROWS), np.full(ROWS, -np.inf)])
    assert compared(masked, masked)[0].passed


def embedded(before, after, **options):
    answers = (
        [Answer({}, row.reshape(-1, 64).astype(np.float32)) for row in side] for side in (before, after)
    )
    return judged(EMBEDDING, *answers, **options)[0]


def test_vectors_in_a_narrow_cone_fail_where_their_neighbors_change_despite_a_high_cosine(random):
    before = 5 + random.normal(size=(400, 64))
    noise = random.normal(size=before.shape)
    ruined, sound = embedded(before, before + 0.5 * noise), embedded(before, before + 0.05 * noise)
    assert ruined.quantized > 99
    assert (ruined.failed_checks, sound.passed) == (["parts"], True)
    assert "nearest neighbors among 400" in ruined.reason
    assert embedded(before, before + 0.5 * noise, minNeighborsPercent=20).passed

    def top_ten(vectors):
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return [set(np.argsort(-row)[1:11]) for row in unit @ unit.T]

    kept = [len(a & b) for a, b in zip(top_ten(before), top_ten(before + 0.5 * noise), strict=True)]
    assert ruined.neighbors.quantized == pytest.approx(10 * np.mean(kept), abs=0.1)


def test_a_text_that_stands_in_many_pairs_is_not_its_own_neighbor(random):
    texts = random.normal(size=(50, 64))
    pairs = texts[random.integers(50, size=(300, 2))]
    assert embedded(pairs, pairs).neighbors.samples == 50


def test_only_embeddings_take_a_limit_on_neighbors(random):
    with pytest.raises(Failure, match="a Tensors model has no neighbors"):
        compared(*[random.random((ROWS, 2))] * 2, minNeighborsPercent=90)


def test_the_largest_value_of_a_bare_output_is_a_class_only_where_there_are_labels(random):
    task = create_task(TaskSettings(task="Tensors", labels=["0", "1", "2"]), None)
    answers = [Answer({}, {"out": row[None]}) for row in np.eye(3)[np.arange(ROWS) % 2]]
    unlabelled, warnings = judged(task, answers, answers)
    assert (unlabelled.classes, warnings) == ([], [])
    assert len(judged(task, answers, answers, np.arange(ROWS) % 2)[0].classes) == 3


@pytest.mark.parametrize(
    "ruin",
    [lambda x: x * 0.05, lambda x: np.minimum(x, 0.1), lambda x: x + 5],
    ids=["shrunk", "clipped", "shifted"],
)
def test_one_ruined_channel_fails_although_it_still_follows_its_original(random, ruin):
    before = detections(random)
    after = before.copy()
    after[:, 5] = ruin(after[:, 5])
    assert "channel 5 of axis 1" in compared(before, after)[0].reason


def test_each_of_a_few_measurements_counts_whatever_its_size(random):
    before = random.normal(size=(ROWS, 6)) * [900, 300, 100, 33, 11, 4]
    assert "channels 4-5 of axis 1" in compared(before, before * [1, 1, 1, 1, 0.05, 0.05])[0].reason


def test_a_lone_tiny_channel_and_one_that_fires_once_only_warn(random):
    logits = random.normal(size=(ROWS, 10)) * ([3] * 9 + [0.005])
    features = np.maximum(random.normal(size=(ROWS, 64)), 0) * 40
    features[:, 7] = 0.2 * (np.arange(ROWS) == 3)
    for before, named in ((logits, "channel 9"), (features, "channel 7")):
        verdict, warnings = compared(before, one_scale(before))
        assert verdict.passed
        assert named in warnings[0]


@pytest.mark.parametrize("dtype", [np.int64, np.bool_])
def test_a_small_object_that_vanishes_from_every_mask_fails(random, dtype):
    before = np.zeros((ROWS, 1, 32, 32), dtype)
    before[..., :5, :5] = 1
    ragged = before ^ (random.random(before.shape) < 0.01)
    first, lost, sound = (
        [Answer({}, {"mask": row}) for row in side] for side in (before, before ^ before, ragged)
    )
    assert "keeps 0.0% of its places" in judged(TENSORS, first, lost)[0].reason
    assert judged(TENSORS, first, sound)[0].passed


def test_an_output_that_turns_out_empty_still_gets_its_report(random):
    before, after = ([Answer({}, {"boxes": random.random((1, n, 4))})] * 3 for n in (2, 0))
    rows = Answered(TENSORS, before, after)
    distances = changed_rows.most_changed(rows, judged(TENSORS, before, after)[0])
    assert [row.distance for row in changed_rows.show(rows, distances, [Sample({})] * 3)] == [1, 1, 1]
