"""Whatever happens to a valid file, reading it gives a right result or our own error."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from banditsim import InputError, read_log
from banditsim.data.tables.table import as_table, read_table
from tests.spellings import SPELLINGS, as_csv, campaign, write

ROWS = campaign(12)
ARFF = """@relation t
@attribute age real
@attribute action {email,café}
@attribute reward real
@attribute propensity real
@data
"""
EVENT = {
    "_label_cost": -1,
    "_label_probability": 0.5,
    "_label_Action": 2,
    "_labelIndex": 1,
    "a": [2, 1],
    "c": {"u": {"x": 1}},
}
LINE_BY_LINE = {
    "plain.csv": as_csv(ROWS),
    "semicolons.csv": SPELLINGS["semicolons.csv"](ROWS),
    "quoted.csv": SPELLINGS["quoted.csv"](ROWS),
    "spaces.txt": SPELLINGS["spaces.txt"](ROWS),
    "lines.jsonl": SPELLINGS["lines.jsonl"](ROWS),
    "dense.arff": ARFF + "".join(f"{age},'{action}',{reward},{p}\n" for age, _, action, reward, p in ROWS[1:]),
    "sparse.arff": ARFF + "".join(f"{{1 {action}, 2 {reward}, 3 {p}}}\n" for _, _, action, reward, p in ROWS[1:]),
    "cb.vw": "".join(f"{1 + at % 2}:{at}:0.5 |u age:{at} city=a\n" for at in range(12)),
    "adf.dat": "".join(f"shared |u age:{at}\n|a x\n0:{at}:0.5 |a y\n\n" for at in range(12)),
    "ds.json": "".join(json.dumps(EVENT | {"_label_cost": at}) + "\n" for at in range(12)),
}
WHOLE = {
    name: SPELLINGS[name](ROWS)
    for name in ("packed.csv.gz", "utf16.txt", "book.xlsx", "table [1].parquet", "list.json")
}
WHOLE |= {path.name: path.read_bytes() for path in sorted((Path(__file__).parents[1] / "stored").glob("log-v*"))}
PIECES = [bytes([byte]) for byte in b"\"',;|:{}[]%?@#\\\n\r\t\0\xff -.e09x"] + [
    b"",
    b"NaN",
    b"1e999",
    b"null",
    b"9" * 30,
]


def rows_of(log):
    return list(zip(map(str, log.action), log.reward.tolist(), log.propensity.tolist(), strict=True))


def mutated(data, draw):
    data = data.encode() if isinstance(data, str) else data
    at = draw(st.randoms(use_true_random=True)).randrange(len(data))
    return data[:at] + draw(st.sampled_from(PIECES)) + data[at + draw(st.integers(0, 2)) :]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mutations")


@pytest.mark.parametrize("name", LINE_BY_LINE)
@given(data=st.data())
def test_damage_to_one_place_leaves_the_other_rows_right(folder, name, data):
    clean = rows_of(read_log(write(folder / name, LINE_BY_LINE[name])))
    with suppress(InputError):
        log = read_log(write(folder / name, mutated(LINE_BY_LINE[name], data.draw)), context="all")
        got = [row[1:] for row in rows_of(log)]
        kept = [row[1:] for row in clean]
        same = sum(a == b for a, b in zip(got, kept, strict=False))
        same_from_end = sum(a == b for a, b in zip(got[::-1], kept[::-1], strict=False))
        lines_ran_together = any("not JSON objects are left out" in note for note in log.notes)
        assert abs(len(got) - 12) <= 1 + lines_ran_together and (
            same >= 11 if len(got) == 12 else same + same_from_end >= 10
        )


@pytest.mark.parametrize("name", WHOLE)
@given(data=st.data())
def test_damage_to_a_packed_file_is_survived_or_refused(folder, name, data):
    with suppress(InputError):
        log = read_log(write(folder / name, mutated(WHOLE[name], data.draw)), context="all")
        assert np.isfinite(log.reward).all() and ((log.propensity > 0) & (log.propensity <= 1)).all()


CELL = st.text("ab,;|\t\"' \né#=\\", min_size=1, max_size=6).map(lambda text: f"x{text}x")
CELL = CELL.filter(lambda text: not re.search(r"\n[ \t]+\n", text))  # a line of spaces is emptied, even in a cell


@given(st.lists(st.tuples(CELL, CELL, st.integers(0, 99)), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_any_cells_survive_csv(folder, rows, separator):
    table = read_table(write(folder / "cells.csv", as_csv([("one", "two", "three"), *rows], separator)))
    assert [tuple(row.values()) for row in table.to_arrow().to_pylist()] == [tuple(map(str, row)) for row in rows]


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([".,", ",.", ", ", ".'"]), st.integers(0, 4)
)
def test_spelled_numbers_are_right_or_asked_about(whole, marks, decimals):
    numbers = [number / 10**decimals for number in whole]
    cells = [f"{number:,.{decimals}f}".translate(str.maketrans(".,", marks)) for number in numbers]
    assert as_table({"x": cells}, decimal=marks[0]).numbers("x").tolist() == numbers
    if marks[0] == "." or decimals:  # with nothing else to go by, 1.234 has a decimal point
        with suppress(InputError):
            assert as_table({"x": cells}).numbers("x").tolist() == numbers


@given(st.lists(st.text("0123456789/-:. TZ+JanPM", max_size=20), min_size=1, max_size=4))
def test_any_text_as_times(cells):
    with suppress(InputError):
        assert sorted(as_table({"t": cells}).time_order("t")) == list(range(len(cells)))
