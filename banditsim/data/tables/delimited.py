"""CSV and its kin. DuckDB finds the separator and splits the rows; every cell stays text."""

import csv
import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import duckdb
import pyarrow as pa

from banditsim.data.tables import spreadsheets as sheet
from banditsim.data.tables.arrow import PREVIEW_ROWS, Source, in_memory
from banditsim.data.tables.text import BLOCK, ScratchFile, blocks, is_gzip
from banditsim.errors import InputError

_READ_WHOLE_BYTES = 16 * BLOCK
_FILLER = re.compile(r"^(?:[ \t]+|```\w*|\x1a)$", re.MULTILINE)
_ODD_START = re.compile(r"\n[ \t`\x1a]")  # far quicker to look for than a filler
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
_SEPARATOR = re.compile(r"[,;\t|]")
_BLANK_LINE = re.compile(r'^(?:("(?:[^"]++|"")*+")|\n)', re.MULTILINE)  # or a quoted cell, which may hold one
_WORD = re.compile(r'"(?:[^"]|"")*"|\S+')


@dataclass(frozen=True)
class Dialect:
    separator: str  # a space stands for any run of spaces
    escape: str
    names: tuple[str, ...]
    lines_above: int  # titles and the header
    first_rows: Sequence[sheet.Row]


@functools.cache
def _database(process: int) -> duckdb.DuckDBPyConnection:
    """One for each process, since a connection does not survive a fork. It can neither download nor spill to disk."""
    settings = {"autoinstall_known_extensions": False, "autoload_known_extensions": False, "temp_directory": ""}
    return duckdb.connect(config={**settings, "python_enable_replacements": False})  # type: ignore[dict-item]


def _cursor() -> duckdb.DuckDBPyConnection:
    cursor = _database(os.getpid()).cursor()
    cursor.execute("SET enable_progress_bar = false")
    return cursor


def _quoted(text: object) -> str:
    return "'" + str(text).replace("'", "''").replace("\0", "") + "'"


def _sniff(lines: Sequence[str], *, lenient: bool) -> tuple[str, str] | None:
    sample = ScratchFile(line.encode() for line in lines)
    options = f"all_varchar=true, header=true, comment='', quote='\"', ignore_errors={lenient}"
    query = f"SELECT Delimiter, Escape, SkipRows, len(Columns) FROM sniff_csv({_quoted(sample.path)}, {options})"
    try:
        ((separator, escape, skipped, columns),) = _cursor().execute(query).fetchall()
    except duckdb.Error:
        return None
    return (separator, "\\" if escape == "\\" else '"') if columns > 1 and (lenient or not skipped) else None


def _has_columns(lines: Sequence[str], count: int) -> bool:
    """Whether lines of mostly `count` words are columns, and not one column of names such as New York."""
    rows = [_WORD.findall(line) for line in lines]
    header, *body = [row for row in rows if len(row) == count]
    if not body or len(rows[0]) == count:
        return all(len(row) == count for row in rows) or any(map(sheet.is_figure, (body or [header])[-1]))
    return not any(map(sheet.is_figure, header)) and any(map(sheet.is_figure, body[-1]))


def _words_between_spaces(line: str) -> int:
    """0 for a line that has another separator outside its quotes."""
    return 0 if _SEPARATOR.search(re.sub('"[^"]*"', "", line)) else len(_WORD.findall(line))


def _separator(lines: Sequence[str]) -> tuple[str, str]:
    """Titles and decimal commas mislead the sniffer, so where the whole sample fails it sees rows without them."""
    lines = [line for line in lines if line.strip()]
    if found := _sniff(lines, lenient=False):
        return found
    later = lines[-max(2, len(lines) // 3) :]
    pointed = [_DECIMAL_COMMA.sub(".", line) for line in lines]
    spaced = list(itertools.takewhile(bool, map(_words_between_spaces, reversed(pointed))))  # from the last line up
    # Rows such as "May 3,0" below a header with commas have lost their only separator to the decimal point.
    header_has_commas = len(spaced) < len(lines) and "," in lines[-len(spaced)]
    enough_lines = len(spaced) >= min(len(lines), len(later) + 1) > 1
    if enough_lines and spaced[0] > 1 and not header_has_commas:
        is_table = spaced.count(spaced[0]) >= len(later) and _has_columns(pointed, spaced[0])
        return " " if is_table else ",", '"'
    if all(re.search(r"[;\t|]", line) for line in later):
        later = pointed[-len(later) :]
    return _sniff(later, lenient=True) or (",", '"')


def _tidied(text: str, separator: str) -> str:
    """Empty the lines that only look empty, and make runs of spaces one separator."""
    if separator == " ":
        text = "\n".join(" ".join(_WORD.findall(line)) for line in text.split("\n"))
    odd_lines = _ODD_START.search(text) or _ODD_START.match(f"\n{text[:1]}")
    return (_FILLER.sub("", text) if odd_lines else text).replace("\0", "")


def _split(lines: Iterable[str], separator: str, escape: str) -> Iterator[tuple[int, list[str]]]:
    """Rows of a small sample, each with the number of its last line."""
    tidy = (_tidied(line, separator) for line in lines)
    reader = csv.reader(tidy, delimiter=separator, escapechar=None if escape == '"' else escape, skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader)
    except csv.Error:
        return  # the full parse names the line


def find_dialect(lines: Sequence[str], name: str) -> Dialect:
    """From the first lines of a file."""
    stated = re.fullmatch(r'"?sep=([,;|\t])"?\s*', lines[0]) if lines else None
    lines = ["\n", *lines[1:]] if stated else [_tidied(line, ",") for line in lines]
    separator, escape = (stated[1], '"') if stated else _separator(lines)
    numbered = list(_split(lines, separator, escape))
    rows = [row for _, row in numbered]
    at = sheet.find_header(rows, name)
    names = tuple(rows[at][: sheet.width(rows[at:])])
    return Dialect(separator, escape, names, numbered[at][0], [row for row in rows[at + 1 :] if row])


def _parse(
    path: Path, dialect: Dialect, places: Sequence[int], name: str, lines_before: int, most: int | None = None
) -> list[pa.ChunkedArray]:
    """Rows that are empty or repeat the header are left out."""
    every = range(len(dialect.names))
    columns = ", ".join(f"c{at}: 'VARCHAR'" for at in every)
    options = (
        f"auto_detect=false, header=false, delim={_quoted(dialect.separator)}, quote='\"', "
        f"escape={_quoted(dialect.escape)}, comment='', strict_mode=true, compression='none', hive_partitioning=false, "
        f"allow_quoted_nulls={len(every) > 1}, buffer_size={8 * BLOCK}, columns={{{columns}}}"
    )
    filled = "coalesce(" + ", ".join(f"nullif(trim(c{at}), '')" for at in every) + ") IS NOT NULL"
    named = [(at, text.strip()) for at, text in enumerate(dialect.names) if text.strip()]
    repeats = " AND ".join(f"trim(c{at}) IS NOT DISTINCT FROM {_quoted(text)}" for at, text in named)
    kept = "c0 IS NOT NULL" if len(every) == 1 else filled  # "" is how a lone column writes a missing cell
    kept += f" AND NOT ({repeats})" if sheet.is_wordy(dialect.names) else ""
    query = f"SELECT {', '.join(f'c{at}' for at in places)} FROM read_csv({_quoted(path)}, {options}) WHERE {kept}"
    try:
        return _cursor().sql(query if most is None else f"{query} LIMIT {most}").to_arrow_table().columns
    except duckdb.OutOfMemoryException as error:
        raise MemoryError from error
    except (duckdb.Error, pa.ArrowException, OSError, UnicodeError) as error:
        raise _unreadable(str(error), dialect, name, lines_before) from error


def _unreadable(message: str, dialect: Dialect, name: str, lines_before: int) -> InputError:
    line = re.search(r"on Line: (\d+)\n(?:Original Line: \n*(.{0,80}))?", message)
    where = f"line {int(line[1]) + lines_before} of {name} ({line[2]!r})" if line else name
    if found := re.search(r"Expected Number of Columns: \d+ Found: (\d+)", message):
        return InputError(
            f"Cannot read {where}: it has {'more' if int(found[1]) > len(dialect.names) else 'fewer'} cells than the "
            f"{len(dialect.names)} of the header. Complete or remove it, and quote cells with {dialect.separator!r}."
        )
    if "quote" in message or "state machine" in message:
        return InputError(f'Cannot read {where}: a quotation mark is not closed. Inside quotes, write one as "".')
    return InputError(f"Cannot read {where}: {message.splitlines()[0]}")


def _details(dialect: Dialect) -> dict[str, Any]:
    columns = [[row[at] for row in dialect.first_rows if at < len(row)] for at in range(len(dialect.names))]
    return {"head": columns, "comma_locale": dialect.separator == ";", "typed": False}


def parse_rows(text: str, dialect: Dialect, name: str, lines_before: int) -> Source:
    """Whole lines from below the header."""
    rows = ScratchFile([_tidied(text, dialect.separator).encode()])
    columns = _parse(rows.path, dialect, range(len(dialect.names)), name, lines_before)
    return in_memory(pa.Table.from_arrays(columns, names=list(dialect.names)), **_details(dialect))


def _with_missing_cells(text: str) -> str:
    """In a single column, a blank line is a missing cell. Those at the end count only if there are others."""
    body = text.rstrip("\n")
    return (
        _BLANK_LINE.sub(lambda match: match[1] or '""\n', text)
        if body.startswith("\n") or "\n\n" in body
        else body + "\n"
    )


def _usable_in_place(path: Path, text: TextIO, dialect: Dialect) -> bool:
    """Whether DuckDB can read the user's own file, which spares a copy of a large one."""
    plain = text.encoding == "utf_8_sig" and not is_gzip(path) and dialect.lines_above == 1 and dialect.separator != " "
    has_plain_path = re.fullmatch(r"[\w ./:-]+", path.absolute().as_posix(), re.ASCII)  # DuckDB expands * ? [ and \\
    if not plain or not has_plain_path:
        return False
    return all(_tidied(block, dialect.separator) == block for block in blocks(text)) and text.newlines == "\n"


def _last_row(path: Path, dialect: Dialect) -> sheet.Row:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 65_536))
        lines = file.read().decode(errors="replace").rstrip("\n" + dialect.separator).split("\n")
    return next((row for _, row in _split(lines[-1:], dialect.separator, dialect.escape)), [])


def read_delimited(path: Path, text: TextIO, name: str) -> Source:
    dialect = find_dialect(list(itertools.islice(text, sheet.SAMPLE_ROWS)), name)
    text.seek(0)
    copy = None
    single = len(dialect.names) == 1
    if single or path.stat().st_size < _READ_WHOLE_BYTES or not _usable_in_place(path, text, dialect):
        text.seek(0)
        for _ in range(dialect.lines_above):
            text.readline()
        pieces: Iterable[str] = (_tidied(block, dialect.separator) for block in blocks(text))
        copy = ScratchFile(map(str.encode, [_with_missing_cells("".join(pieces))] if single else pieces))
    rows = path.absolute() if copy is None else copy.path
    sheet.refuse_totals(_last_row(rows, dialect), dialect.first_rows, name)

    def fetch(places: Sequence[int], most: int | None = None) -> list[pa.ChunkedArray]:
        return _parse(rows, dialect, places, name, 0 if copy is None else dialect.lines_above, most)

    def load(places: Sequence[int], most: int | None = None) -> Source:
        names = [dialect.names[place] for place in places]
        return in_memory(pa.Table.from_arrays(fetch(places, most), names=names), **_details(dialect))

    if rows.stat().st_size < _READ_WHOLE_BYTES:
        return load(range(len(dialect.names)))
    return Source(dialect.names, fetch, first_rows=functools.partial(load, most=PREVIEW_ROWS), **_details(dialect))
