import numpy as np
import pytest
from rich.cells import cell_len

from banditsim.interval import Interval
from banditsim.report.document import Document, Grid, Section
from banditsim.report.html import page
from banditsim.report.text import render


@pytest.fixture(autouse=True)
def terminal_of_sixty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")


def table_lines(columns, rows):
    return render(Document("", [], sections=[Section("", Grid(columns, rows))])).split("\n")


def test_verdict_then_warnings_then_sections_and_nothing_else():
    document = Document("Title", ["Stop."], ["Few rows."], [Section("More", notes=["Note."])], pytest.fail, {"seed": 1})
    assert render(document) == "Title\n\nStop.\n\nWarning: Few rows.\n\nMore\n  Note."
    assert render(document, warnings=False) == "Title\n\nStop.\n\nMore\n  Note."


def test_figures_are_formatted_and_line_up_on_the_right():
    rows = [["a", np.int64(1234567), 0.123456, True], ["bb", None, np.nan, np.False_], ["c", 5, -0.0, False]]
    assert table_lines(["name", "rows", "value", "ok"], rows) == [
        "  name       rows   value  ok",
        "  ----  ---------  ------  ---",
        "  a     1,234,567  0.1235  yes",
        "  bb          n/a     n/a  no",
        "  c             5       0  no",
    ]


def test_wide_characters_and_line_breaks_keep_rows_aligned():
    lines = table_lines(["label", "n"], [["日本語のラベル", 1], ["two\nlines", 22], ["e\u0301", 3]])
    assert len(lines) == 5
    assert len({cell_len(line) for line in lines}) == 1


def test_a_wide_table_goes_on_below_and_loses_no_number():
    intervals = [Interval.wald(index, 0.1, 0.95) for index in range(9)]
    lines = table_lines(["policy", *"abcdefghi"], [["mine", *intervals]])
    assert max(map(len, lines)) <= 60
    assert all(any(str(interval) in line and "mine" in line for line in lines) for interval in intervals)


def test_prose_wraps_between_words():
    sentence = "The value is -1,234.5 in some/long-path/name.csv today. " * 8
    text = render(Document("", [sentence]))
    assert max(map(len, text.split("\n"))) <= 60
    assert text.split() == sentence.split()


def test_users_text_stays_text(document_saying):
    text = render(document_saying("[red]\x1b[2J\r\u202e\udc80"))
    assert text.count(r"[red]\x1b[2J\r\u202e\udc80") == 8
    assert text.replace("\n", "").isprintable()


def test_a_table_may_have_no_rows():
    assert table_lines(["a", "b"], []) == ["  a  b", "  -  -"]


def test_details_are_left_to_the_page():
    document = Document("Title", [], sections=[Section("Fine print", detail=True)])
    assert render(document) == "Title" and "Fine print" in page(document)


def test_figures_that_come_as_text_line_up_too_but_numbered_labels_do_not():
    rows = [["0", "1", "31 to 2,000"], ["12", "-2.5e-05", "4 (3 to 5)"]]
    assert table_lines(["action", "value", "span"], rows)[2] == "  0              1  31 to 2,000"
