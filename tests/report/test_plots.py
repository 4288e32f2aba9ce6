import io
import itertools

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

from banditsim.errors import InputError
from banditsim.report.document import BarChart, Line, LineChart, Point, ScatterChart
from banditsim.report.plots import figure

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("text", ["$x$", r"$\nonsense{$", "_private"])
def test_users_text_is_drawn_as_written(document_saying, text):
    drawn = figure(document_saying(text).charts())
    drawn.draw_without_rendering()
    found = [item for item in drawn.findobj(Text) if item.get_text() == text]
    assert len(found) >= 13
    assert not any(item.get_parse_math() for item in found)
    assert [item.get_text() for item in drawn.axes[0].get_legend().get_texts()] == [text] * 3


def test_characters_that_the_font_lacks_cause_no_warning_and_still_differ(caplog):
    drawn = figure([BarChart("\x00\t", "🧪", ["日本", "中国"], [1, 2])])
    drawn.savefig(io.BytesIO())
    assert len({label.get_text() for label in drawn.axes[0].get_yticklabels()}) == 2
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_awkward_charts_draw_without_warnings(awkward_charts):
    drawn = figure(awkward_charts)
    drawn.draw_without_rendering()
    assert len(drawn.axes) == len(awkward_charts)


def test_a_long_series_is_thinned():
    x = np.arange(1_000_000)
    (line,) = figure([LineChart("", "", "", [Line("", x, np.sin(x))])]).axes[0].lines
    assert len(line.get_xdata()) < 1000


def test_a_notebook_can_show_a_figure_even_of_no_charts():
    assert figure([])._repr_png_().startswith(b"\x89PNG")


def test_many_lines_each_get_their_own_pen():
    lines = [Line("", [1, 2], [1, 2], dashed=index % 3 == 0) for index in range(14)]
    drawn = figure([LineChart("", "", "", lines)]).axes[0].lines
    assert len({(line.get_color(), str(line._unscaled_dash_pattern)) for line in drawn}) == 14


def test_bars_start_at_zero_and_say_when_some_are_left_out():
    drawn = figure([BarChart("Share", "", ["a"] * 1000, np.full(1000, -2.0))])
    assert drawn.subfigs[0].get_suptitle() == "Share (the first 100 of 1,000)"
    low, high = drawn.axes[0].get_xlim()
    assert low < -2 and high == 0


def test_long_names_that_differ_only_at_the_end_are_told_apart():
    names = [f"{'Autumn campaign with free shipping, ' * 12}variant {place}" for place in range(28)]
    axes = figure([BarChart("Share", "", names, np.ones(28))]).axes[0]
    labels = [" ".join(text.get_text().split()) for text in axes.texts if "variant" in text.get_text()]
    assert [label.rpartition("variant ")[2] for label in labels] == [str(place) for place in range(28)]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("ends", [(1, 3), (40, 2_000), (1e-9, 1e12), (1e6, 1e6 + 1), (0.001, 0.0013), (5, 5)])
def test_tick_labels_are_true_and_do_not_touch(ends, log):
    drawn = figure([LineChart("", "", "", [Line("", ends, ends)], log_x=log)])
    drawn.draw_without_rendering()
    low, high = drawn.axes[0].get_xlim()
    labels = [label for label in drawn.axes[0].get_xticklabels() if low <= label.get_position()[0] <= high]
    read = [float(label.get_text().replace(",", "").replace("M", "e6")) for label in labels]
    np.testing.assert_allclose(read, [label.get_position()[0] for label in labels], rtol=1e-11)
    assert len(set(read)) == len(read) >= 2
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in itertools.pairwise(labels))


def test_labels_of_close_points_do_not_cover_each_other():
    points = [Point(f"design {index}", 10 + index / 100, 5) for index in range(5)] + [Point("far", 30, 90)]
    drawn = figure([ScatterChart("", "days", "regret", points)])
    drawn.draw_without_rendering()
    boxes = [Text.get_window_extent(text) for text in drawn.axes[0].texts]
    assert len(boxes) == 6 and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_charts_go_on_the_users_axes():
    charts = [LineChart("Value", "", "", [Line("", [1, 2], [3, 4])]), BarChart("Regret", "", ["a"], [7])]
    own = Figure()
    grid = own.subplots(2, 2)
    assert figure(charts, grid[0]) is figure(charts, grid[1, 0]) is figure(charts, grid[1, 1], "regret") is own
    assert [axes.get_title() for axes in grid.flat] == ["Value", "Regret"] * 2
    assert grid[1, 0].lines[0].get_ydata().tolist() == [3, 4] and grid[1, 1].patches[0].get_width() == 7
    with pytest.raises(InputError, match="The charts are: 'Value', 'Regret'"):
        figure(charts, chart=2)
    with pytest.raises(InputError, match="matplotlib axes"):
        figure(charts, own)
