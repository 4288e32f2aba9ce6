"""ARFF, dense and sparse."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

import numpy as np
import pyarrow as pa

from banditsim import limits
from banditsim.data.labels import recode
from banditsim.data.tables import parsing
from banditsim.data.tables.arrow import Source, distinct, in_memory
from banditsim.errors import InputError, listing

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_COMMENT = re.compile(rf"(?<![^\s,{{])(?:{_QUOTED})|(%.*)")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.IGNORECASE)
_VALUE = re.compile(rf"\s*+({_QUOTED}|[^,'\"][^,]*+|)\s*+(,|$)")
_ENTRY = re.compile(rf"\s*+([0-9]{{1,9}})\s++({_QUOTED}|[^,'\"][^,]*+)\s*+(,|$)")
_TOKEN = re.compile(rf"{_QUOTED}|[^\s,]+")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_CELLS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class _Attribute:
    name: str
    numeric: bool
    categories: list[str] | None

    @property
    def omitted(self) -> str:
        """What a sparse row means by leaving the attribute out."""
        return self.categories[0] if self.categories else "0" if self.numeric else "?"


def _unquoted(value: str) -> str:
    value = value.strip()
    if value[:1] not in ("'", '"'):
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])


def _pieces(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    at = 0
    while match := pattern.match(text, at):
        yield match
        if not match[pattern.groups]:
            return
        at = match.end()
    raise ValueError("a quotation mark is not closed or a comma is missing")


def _values(text: str) -> list[str]:
    """The values between commas, as they are written. Other writers than Weka leave spaces unquoted."""
    if "'" not in text and '"' not in text:
        return text.split(",")
    return [match[1] for match in _pieces(_VALUE, text)]


def _tokens(text: str) -> list[str]:
    """The values as Weka finds them: any run of commas and spaces is one separator."""
    if "'" not in text and '"' not in text:
        return text.replace(",", " ").split()
    tokens = _TOKEN.findall(text)
    if any(token[0] in "'\"" and not re.fullmatch(_QUOTED, token) for token in tokens):
        raise ValueError("a quotation mark is not closed")
    return tokens


def _categories(text: str) -> list[str]:
    """Those of either reading. One that no row uses is dropped later."""
    tokens = _tokens(text)
    with suppress(ValueError):
        values = [value.strip() for value in _values(text) if value.strip()]
        tokens = values + tokens if len(values) > 1 else tokens + values
    return list(dict.fromkeys(tokens))


def _attribute(line: str) -> _Attribute:
    match = _ATTRIBUTE.fullmatch(line)
    if match is None:
        raise ValueError("expected @attribute NAME TYPE or @data")
    name = _unquoted(match[1])
    kind = match[2].strip(", \t")
    if kind.startswith("{") and kind.endswith("}"):
        return _Attribute(name, False, _categories(kind[1:-1]))
    word = re.split(r"[\s\[(]", kind.lower())[0]
    if word not in ("numeric", "real", "integer", "string", "date"):
        raise ValueError("the type must be numeric, string, date or {a list of values}")
    return _Attribute(name, word not in ("string", "date"), None)


def _row(line: str, attributes: Sequence[_Attribute], omitted: list[str]) -> list[str]:
    if not line.startswith("{"):
        if line.endswith("}") and re.search(r"[\s,]\{\s*[\d.eE+-]+\s*\}$", line):
            raise ValueError("instance weights are not supported")
        row = _tokens(line)
        if len(row) != len(attributes):
            row = _values(line)
            row = _values(line.rstrip(", \t")) if len(row) > len(attributes) else row
        if len(row) != len(attributes):
            raise ValueError(f"it has {len(row)} values for {len(attributes)} attributes (is the file cut short?)")
        return row
    line = line.rstrip(", \t")
    if not line.endswith("}"):
        raise ValueError("the closing brace is missing (is the file cut short?)")
    row = omitted.copy()
    tokens = _tokens(line[1:-1])
    entries = list(zip(tokens[::2], tokens[1::2], strict=False))
    if len(tokens) % 2 or not all(index.isdecimal() for index, _ in entries):
        entries = [(match[1], match[2]) for match in _pieces(_ENTRY, line[1:-1])]
    for index, value in entries:
        if int(index) >= len(row):
            raise ValueError(f"there is no attribute number {index}")
        row[int(index)] = value
    return row


def _column(attribute: _Attribute, cells: Sequence[str], lines: list[int], name: str) -> pa.Array:
    codes, spellings = distinct(pa.chunked_array([pa.array(cells, pa.string())]))
    if attribute.numeric and (numbers := parsing.read_plain(spellings)) is not None:
        return pa.array(numbers[codes])
    values = [None if text.strip() in ("?", "") else _unquoted(text) for text in spellings.to_pylist()]
    if attribute.numeric:
        reading = parsing.read_spelled(pa.array(values, pa.string()), ".")["."]
        bad = reading.bad
        column = pa.array(reading.values[codes])
        expected = "a number"
    elif attribute.categories is None:
        return pa.array(values, pa.string()).take(codes)
    else:
        declared = {text: at for at, text in enumerate(dict.fromkeys(map(_unquoted, attribute.categories)))}
        bad = np.array([value is not None and value not in declared for value in values], bool)
        places = recode(codes, [declared.get(value, -1) if value is not None else -1 for value in values])
        column = pa.DictionaryArray.from_arrays(
            pa.array(places, mask=places < 0), pa.array(list(declared), pa.string())
        )
        expected = f"one of {listing(declared)}"
    if bad.any():
        row = int(bad[codes].argmax())
        raise InputError(f"Line {lines[row]} of {name}: {attribute.name!r} must be {expected}, not {cells[row]!r}.")
    return column


def _lines(text: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text, 1):
        if "%" in line:
            line = _COMMENT.sub(lambda match: "" if match[1] else match[0], line)
        if line := line.strip():
            yield number, line


def read_arff(text: TextIO, name: str) -> Source:
    attributes: list[_Attribute] = []
    lines = _lines(text)
    number = 0
    line = ""
    batches: list[list[pa.Array]] = []
    rows: list[list[str]] = []
    numbers: list[int] = []

    def convert() -> None:
        cells = list(zip(*rows, strict=True)) or [()] * len(attributes)
        batches.append([_column(*pair, numbers, name) for pair in zip(attributes, cells, strict=True)])
        rows.clear()
        numbers.clear()

    try:
        for number, line in lines:  # noqa: B007 (the error below names the line)
            if line.lower() == "@data":
                break
            if not line.lower().startswith("@relation"):
                attributes.append(_attribute(line))
        if line.lower() != "@data" or not attributes:
            raise InputError(f"{name} has no attributes or no @data line. Is it cut short?")
        omitted = [attribute.omitted for attribute in attributes]
        for count, (number, line) in enumerate(lines, 1):
            rows.append(_row(line, attributes, omitted))
            numbers.append(number)
            if len(rows) * len(attributes) >= _CELLS_AT_ONCE:
                cells = count * len(attributes)
                limits.check_limit(f"Cells in {name}", cells, 4 * limits.MODEL_CELLS, "Use fewer rows or attributes.")
                convert()
    except (InputError, UnicodeError):
        raise
    except ValueError as error:
        raise InputError(f"Cannot read line {number} of {name} ({line[:80]!r}): {error}.") from error
    convert()
    columns = [pa.chunked_array(parts) for parts in zip(*batches, strict=True)]
    names = [attribute.name for attribute in attributes]
    nominal = [attribute.name for attribute in attributes if attribute.categories]
    called_class = [name for name in nominal if name.lower() == "class"]
    target = called_class[0] if called_class else names[-1]
    return in_memory(pa.Table.from_arrays(columns, names=names), typed=False, target=target)
