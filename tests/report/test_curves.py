import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditsim.report.axis import Axis, tick_text
from banditsim.report.bars import bars
from banditsim.report.curves import curves, padded_range, y_range
from banditsim.report.document import BarChart, Line, LineChart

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


def test_many_lines_each_get_their_own_pen():
    lines = [Line("", [1], [1], dashed=index % 3 == 0) for index in range(14)]
    assert len({(curve.colour, curve.dashes) for curve in curves(LineChart("", "", "", lines))}) == 14


def test_bars_start_at_zero_and_say_when_some_are_left_out():
    shown = bars(BarChart("Share", "", ["a"] * 1000, np.full(1000, -2.0)))
    assert shown.title == "Share (the first 100 of 1,000)"
    assert shown.limits[0] < -2 and shown.limits[1] == 0


@given(st.lists(st.floats(1e-30, 1e30), min_size=1, max_size=3), st.booleans())
def test_ticks_lie_on_the_axis_and_their_labels_are_true(values, log):
    axis = Axis(*padded_range([np.array(values)], log=log, margin=0.05), log)
    ticks = axis.ticks()
    assert 2 <= len(set(map(tick_text, ticks))) == len(ticks) <= 8
    assert (abs(axis.share([*ticks, *values]) - 0.5) < 0.501).all()
    read = [float(tick_text(tick).replace(",", "").replace("M", "e6")) for tick in ticks]
    np.testing.assert_allclose(read, ticks, rtol=1e-12)
