import numpy as np
import pytest

from banditsim.report.document import (
    BarChart,
    Branch,
    Document,
    Grid,
    Line,
    LineChart,
    Point,
    ScatterChart,
    Section,
    TreeChart,
)


@pytest.fixture
def document_saying():
    """A document with the given text in every place that takes text."""

    def make(text):
        line = Line(text, [1, 2, 3], [1, 2, 1.5], [0, 1, 1], [2, 3, 2])
        charts = [
            LineChart(text, text, text, [line], levels={text: 1}, marks={text: 2}),
            BarChart(text, text, [text], [1], [0.5], [2]),
            ScatterChart(text, text, text, [Point(text, 1, 2, (0, 2))]),
            TreeChart(text, Branch(text, Branch(text), Branch(text))),
        ]
        section = Section(text, Grid([text, "n"], [[text, 1]]), verbatim=text, notes=[text])
        return Document(text, [text], [text], [section], lambda: charts, {text: text})

    return make


@pytest.fixture
def awkward_charts():
    x, nothing = np.arange(50), np.full(50, np.nan)
    tree = Branch("leaf")
    for _ in range(4):
        tree = Branch("a long question " * 3, tree, tree)
    lines = [
        [],
        [Line("empty", [], [])],
        [Line("undefined", x, nothing, nothing, nothing)],
        [Line("one point", [1], [2], [1], [3])],
        [Line("flat", x, 0 * x), Line("unbounded", x, x, x - np.inf, x + np.inf), Line("none", [1, 2], [None, 1])],
        [Line(f"line {index} " * 9, x, x * index, x * index - 5, None) for index in range(12)],
    ]
    return [
        *(LineChart("t", "x", "y", some, {"level": np.nan}, log_x=log, log_y=log) for some in lines for log in (0, 1)),
        BarChart("none", "v", [], []),
        BarChart("odd", "v", ["long " * 40, "b", "c"], [-1, np.nan, np.inf], [0, np.nan, 1], [1, np.nan, 2]),
        BarChart("fifty", "v", [f"action {index}" for index in x], x),
        ScatterChart("none", "x", "y", [Point("never", None, 1)]),
        ScatterChart("odd", "x", "y", [Point("a", 1, 1, (0, np.inf)), Point("b " * 50, 1, 1), Point("c", np.nan, 1)]),
        TreeChart("stump", Branch("leaf")),
        TreeChart("deep", tree),
    ]
