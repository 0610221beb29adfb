"""Ranges from the histogram, against the same definitions applied to the raw values."""

import numpy as np
import pytest

from quantfleet_runtime.calibration.histogram import Histogram
from quantfleet_runtime.calibration.statistics import Statistics, TensorStatistics

METHODS = ("MinMax", "Entropy", "Percentile", "MSE", "SQNR", "MovingAverage")
RANDOM = np.random.default_rng(0)
SHAPES = {
    "normal": RANDOM.normal(size=40_000),
    "heavy tails": RANDOM.standard_t(4, 40_000) * 1e-3,
    "rectified": np.maximum(RANDOM.laplace(size=40_000), 0) * 1e4,
    "skewed": RANDOM.gamma(2, size=40_000) - 0.5,
    "negative": -RANDOM.gamma(3, size=40_000),
}


def measured(*rows):
    histogram = Histogram()
    for row in rows:
        histogram.add(np.asarray(row, np.float32))
    return TensorStatistics.of(histogram)


def error(values, low, high):
    step = (high - low) / 255
    first = round(low / step)
    return np.mean((np.clip(np.round(values / step), first, first + 255) * step - values) ** 2)


@pytest.mark.parametrize("shape", SHAPES)
def test_min_max_is_exact_and_percentiles_are_within_a_percent(shape):
    values = SHAPES[shape].astype(np.float32)
    tensor = measured(*np.split(values, 4))
    assert tensor.range("MinMax", False) == (values.min(), values.max())
    assert tensor.range("MinMax", True) == (-np.abs(values).max(), np.abs(values).max())
    for percentile in (60, 99):
        tail = (100 - percentile) / 2
        expected = np.percentile(values, [tail, 100 - tail])
        assert tensor.range("Percentile", False, percentile) == pytest.approx(expected, rel=0.01)
        limit = np.percentile(np.abs(values), percentile)
        assert tensor.range("Percentile", True, percentile) == pytest.approx((-limit, limit), rel=0.01)
    assert tensor.range("Percentile", False, 100) == pytest.approx((values.min(), values.max()))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("symmetric", [False, True])
def test_mse_and_sqnr_match_an_exhaustive_search(shape, symmetric):
    values = SHAPES[shape]
    shares = np.linspace(0.6, 1, 11)
    if symmetric:
        candidates = {(-limit, limit) for limit in np.abs(values).max() * shares}
    else:
        candidates = {(min(values.min(), 0) * a, max(values.max(), 0) * b) for a in shares for b in shares}
    least = min(error(values, *candidate) for candidate in candidates)
    for method in ("MSE", "SQNR"):
        assert error(values, *measured(values).range(method, symmetric)) <= least * 1.02


def test_mse_clips_a_rare_tail():
    values = np.random.default_rng(0).laplace(size=2_000_000)
    tensor = measured(values)
    assert error(values, *tensor.range("MSE", False)) < 0.8 * error(values, *tensor.range("MinMax", False))


@pytest.mark.parametrize("symmetric", [False, True])
def test_entropy_drops_an_outlier_and_keeps_the_bulk(symmetric):
    low, high = measured(SHAPES["normal"], [500.0]).range("Entropy", symmetric)
    assert -40 < low < -2.5
    assert 2.5 < high < 40


def test_the_moving_average_forgets_an_early_extreme():
    assert measured([-1, 1], [-3, 5]).range("MovingAverage", False) == (-2, 3)
    assert measured([-100, 100], *[[-1, 2]] * 600).range("MovingAverage", False) == pytest.approx(
        (-1, 2), abs=0.01
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("symmetric", [False, True])
def test_degenerate_tensors_get_finite_ranges(method, symmetric):
    assert measured([0.0, -0.0]).range(method, symmetric) == (0, 0)
    assert measured([]).range(method, symmetric) == (0, 0)
    assert measured([3.0] * 9).range(method, symmetric)[1] == pytest.approx(3, rel=0.01)
    for values in ([-np.inf, np.nan, 1, 2], [np.finfo(np.float32).min, 0], [1e-42, 0]):
        low, high = measured(values).range(method, symmetric)
        assert np.isfinite([low, high]).all()
        assert low <= high


def test_statistics_survive_their_file_byte_for_byte(tmp_path):
    statistics = Statistics({"/odd name:0": measured(SHAPES["skewed"]), "empty": measured([])})
    statistics.save(tmp_path / "first")
    loaded = Statistics.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    for method in METHODS:
        assert loaded.ranges(method, False) == statistics.ranges(method, False)
