import re
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from banditsim.report.document import Document, Line, LineChart, Section
from banditsim.report.html import fragment, page
from banditsim.version import __version__

pytestmark = pytest.mark.filterwarnings("error")


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    @property
    def structure(self):
        return [(tag, list(attributes)) for tag, attributes in self.elements]


def page_of(*charts):
    return page(Document("Title", [], charts=lambda: charts))


@pytest.mark.parametrize("render", [page, fragment])
@pytest.mark.parametrize("text", ["<b>x</b>", 'a"b c="d', "</style></svg><i>", "{{ 1 + 1 }} &amp; $x$"])
def test_users_text_stays_text(document_saying, render, text):
    parsed, plain = (Parsed(render(document_saying(words))) for words in (text, "plain"))
    assert parsed.structure == plain.structure
    assert parsed.texts.count(text) == plain.texts.count("plain") > 20


def test_control_characters_are_spelled_out(document_saying):
    html = page(document_saying("\x00\x1b\udc80"))
    assert r"\x00\x1b\udc80" in html
    assert html.replace("\n", "").isprintable()


def test_the_page_is_self_contained_and_repeatable(document_saying):
    html = page(document_saying("a"))
    links = [value for _, found in Parsed(html).elements for name, value in found.items() if name in ("href", "src")]
    assert links == ["data:,"]
    assert not re.search(r"<script|url\(|@import|https?:", html)
    assert html == page(document_saying("a"))


def test_the_order_is_verdict_warnings_charts_tables_settings():
    charts = [LineChart("CHART", "", "", [])]
    html = page(Document("T", ["VERDICT"], ["WARNING"], [Section("TABLE")], lambda: charts, {"seed": 1234567}))
    places = [html.index(text) for text in ("VERDICT", "WARNING", "CHART", "TABLE", "1234567")]
    assert places == sorted(places)
    assert f"banditsim {__version__}" in html[places[-1] :]


def test_a_fragment_styles_only_itself(document_saying):
    html = fragment(document_saying("a"))
    selectors = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/", "", html.split("<style>")[1].split("</style>")[0]))
    parts = [part.strip() for selector in selectors for part in re.sub(r"\(.*?\)", "", selector).split(",")]
    assert all(part.startswith((".banditsim", "@container")) for part in parts)
    assert "<body" not in html


def test_pictures_are_described_in_words(document_saying):
    elements = Parsed(page(document_saying("a"))).elements
    line, bar = (attributes["aria-label"] for _, attributes in elements if attributes.get("role") == "img")
    assert "a goes from 1 to 1.5" in line
    assert bar == "a: 1 (0.5 to 2)"


def test_a_line_meets_the_ticks_of_its_values():
    html = page_of(LineChart("", "", "", [Line("", [1, 100], [2, 8])], log_x=True))
    path = re.search(r'd="M(\d+),(\d+) (\d+),(\d+)"', html).groups()
    ticks = [
        re.search(rf'{side}="([\d.]+)%"[^>]*>{value}</text>', html).group(1)
        for side, value in (("x", 1), ("y", 2), ("x", 100), ("y", 8))
    ]
    np.testing.assert_allclose(np.array(path, float) / 20, np.array(ticks, float), atol=0.05)
    assert int(path[3]) < int(path[1])  # larger is higher up


def test_awkward_charts_give_only_finite_shapes(awkward_charts):
    html = page_of(*awkward_charts)
    assert html.count("<figure") == len(awkward_charts)
    assert not re.search(r'="[^"]*\b[MV]?(nan|inf)\b', html)


def test_long_noisy_series_make_a_small_page():
    x = np.arange(1_000_000)
    y, low, high = np.random.default_rng(0).normal(size=(3, len(x)))
    chart = LineChart("", "", "", [Line("", x, y, low - 9, high + 9)] * 12)
    assert len(page_of(chart).encode()) < 250_000


def test_a_page_needs_neither_matplotlib_nor_a_home(tmp_path):
    script = (
        "import sys; from banditsim.report import document as d, html;"
        "html.page(d.Document('', [], charts=lambda: [d.BarChart('', '', ['a'], [1])]));"
        "print('matplotlib' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], env={"HOME": str(tmp_path / "none")}, capture_output=True)
    assert (done.stdout.strip(), done.stderr) == (b"False", b"")
    assert not list(tmp_path.iterdir())
