import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from banditsim.report.document import Document, Line, LineChart, Section, State
from banditsim.report.html import fragment, page
from banditsim.report.live import LivePage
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


@pytest.mark.parametrize("text", ["<b>x</b>", 'a"b c="d', "</svg><style>", "{{1}}&amp;$x$"])
def test_users_text_stays_text(document_saying, text):
    parsed, plain = (Parsed(page(document_saying(words))) for words in (text, "plain"))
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
    assert not re.search(r"<script|url\([^#]|href=\"[^#d]|@import|https?:", html)
    assert html == page(document_saying("a"))


def test_the_order_is_verdict_warnings_first_table_charts_tables_settings():
    charts = [LineChart("CHART", "", "", [])]
    sections = [Section("FIRST"), Section("SECOND")]
    html = page(Document("T", ["VERDICT"], ["WARNING"], sections, lambda: charts, {"seed": 1234567}))
    places = [html.index(text) for text in ("VERDICT", "WARNING", "FIRST", "CHART", "SECOND", "1234567")]
    assert places == sorted(places)
    assert f"banditsim {__version__}" in html[places[-1] :]


def test_a_fragment_styles_only_itself(document_saying):
    html = fragment(document_saying("a"))
    selectors = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/", "", html.split("<style>")[1].split("</style>")[0]))
    parts = [part.strip() for selector in selectors for part in re.sub(r"\(.*?\)", "", selector).split(",")]
    assert all(part.startswith((".banditsim", "@container")) for part in parts)
    assert "<body" not in html and html.count("<style") == 1


def test_pictures_are_described_in_words(document_saying):
    elements = Parsed(page(document_saying("a"))).elements
    line, bar, scatter, tree = (
        attributes["aria-label"] for _, attributes in elements if attributes.get("role") == "img"
    )
    assert "a goes from 1 to 1.5" in line
    assert (bar, scatter, tree) == ("a: 1 (0.5 to 2)", "a: a 1, a 2", "a; yes a; no a")


def test_a_live_page_keeps_users_text_as_text(document_saying):
    def live(words):
        document = replace(document_saying("a"), title=words, state=State("settled", words))
        return Parsed(LivePage(5, words).html(lambda: document, trouble=[words], ending=words))

    assert live('"></script></title><b>').structure == live("plain").structure


def test_text_is_readable_on_a_phone(document_saying):
    html = page(document_saying("日本"))
    widths = [float(width) for width in re.findall(r'viewBox="0 0 ([\d.]+)', html)]
    sizes = [float(size) for size in re.findall(r"<text [^>]*?([\d.]+)px", html)]
    assert min(sizes) * (375 - 32) / max(widths) > 9.5
    assert ">日本</text>" in html


def test_a_page_ignores_the_users_matplotlib_style_and_keeps_it(document_saying):
    import matplotlib as mpl

    plain = page(document_saying("a"))
    with mpl.rc_context({"text.color": "white", "svg.fonttype": "path"}):
        assert page(document_saying("a")) == plain
        assert mpl.rcParams["text.color"] == "white"


def test_awkward_charts_give_only_finite_shapes(awkward_charts):
    html = page_of(*awkward_charts)
    assert html.count("<figure") == len(awkward_charts)
    assert not re.search(r'="[^"]*\b[MV]?(nan|inf)\b', html)


def test_long_noisy_series_make_a_small_page():
    x = np.arange(1_000_000)
    y, low, high = np.random.default_rng(0).normal(size=(3, len(x)))
    chart = LineChart("", "", "", [Line("", x, y, low - 9, high + 9)] * 12)
    assert len(page_of(chart).encode()) < 250_000
