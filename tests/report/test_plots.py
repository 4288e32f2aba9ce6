import io

import numpy as np
import pytest
from matplotlib.text import Text

from banditsim.report.document import BarChart, Line, LineChart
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
