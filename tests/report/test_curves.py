import numpy as np
import pytest

from banditsim.report.curves import curves, y_range
from banditsim.report.document import Line, LineChart

STEPS = np.arange(1, 100_001)


def shown_range(*lines, **options):
    chart = LineChart("", "", "", lines, **options)
    return y_range(chart, curves(chart))


@pytest.mark.parametrize("log_x", [False, True])
def test_thinning_keeps_ends_spikes_and_gaps(log_x):
    y = np.random.default_rng(0).normal(size=len(STEPS))
    y[[12_345, 77_777]] = 50, -60
    y[40_000:50_000] = np.nan
    (curve,) = curves(LineChart("", "", "", [Line("", STEPS, y)], log_x=log_x))
    assert len(curve.x) < 1000
    assert {1, 12_346, 77_778, 100_000} <= set(curve.x)
    assert np.isnan(curve.y).any()
    np.testing.assert_array_equal(curve.y, y[curve.x.astype(int) - 1])


def test_a_wild_start_does_not_flatten_the_rest():
    radius = 2 / np.sqrt(STEPS) + 1000 / STEPS**2
    y = 0.5 + radius * np.cos(STEPS) / 2
    low, high = shown_range(Line("", STEPS, y, y - radius, y + radius), Line("ceiling", STEPS, y + radius))
    assert 0.4 < low < (y - radius)[20_000:].min()
    assert (y + radius)[20_000:].max() < high < 0.6


def test_a_steep_start_with_a_thin_band_stays_in_view():
    y = 1 / np.sqrt(STEPS)
    assert shown_range(Line("", STEPS, y, 0.9 * y, 1.1 * y))[1] > 1.1


def test_a_threshold_stays_in_view():
    assert shown_range(Line("", [1, 2], [0, 1]), levels={"threshold": 9})[1] > 9
