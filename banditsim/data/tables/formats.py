"""Which reader a file needs. Its content decides, since exports are often misnamed."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from banditsim.data.tables.arrow import Source
from banditsim.data.tables.text import BLOCK, ScratchFile, open_text
from banditsim.errors import InputError, near_miss

_SHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_OTHERS = {
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"ARROW1": "an Arrow file",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"\x93NUMPY": "a numpy file",
    b"%PDF-": "a PDF",
    b"\x89PNG": "an image",
    b"SQLite format": "a database",
    b"<stata_dta>": "a Stata file",
}
_ARFF = re.compile(r"^\s*@(relation|attribute)\s", re.IGNORECASE | re.MULTILINE)
_VW = re.compile(
    r"\s*(shared\s+\||\|\S*\s+[^|\s][^|]*$|(\d+\s+)*\d+:[^\s:|,;]+:[^\s:|,;]+(\s[^|]*)?\s\S*\|)", re.MULTILINE
)
_VW_LABEL = re.compile(
    r"^((ccb|slates) shared\b[^|\n]*|ca [^\s:|]+:[^\s:|]+:[^|\n]+"
    r"|([^\s|,;\"]+ +)*?[^\s:|,;\"]+:[-+.\de]+:(0?\.\d+|1(\.0*)?|[\d.]+e-\d+) [^|\n]*)\|",
    re.MULTILINE,
)
_VW_JSON = re.compile(
    r'"_(label_(probability|action|ca)|multi|slots|outcomes)"\s*:|"_label"\s*:\s*(\{|"[^":]*:[^":]*:)', re.IGNORECASE
)


def is_parquet(path: Path) -> bool:
    """Whether this is a Parquet file, or a folder."""
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() in (".parquet", ".pq")


def text_format(opening: str, name: str) -> str:
    """One of arff, vw-json, jsonl, json, vw and delimited."""
    opening = re.sub(r"\A\s*((```|//|#).*\n\s*)*", "", opening)
    if re.match(r"\[\s*[{\]]", opening):
        return "json"
    if any(line.lstrip().startswith("{") and _VW_JSON.search(line) for line in opening.split("\n", 20)[:20]):
        return "vw-json"  # whose first lines may be something else
    if re.match(r'\{\s*["}]', opening):
        return "vw-json" if _VW_JSON.search(opening) else "jsonl"
    if opening.startswith(("%", "@")) and (_ARFF.search(opening) or ".arff" in name.lower()):
        return "arff"
    is_vw = _VW.match(opening) or _VW_LABEL.search(opening[:65_536]) or re.search(r"\.vw(\.gz)?$", name.lower())
    return "vw" if is_vw else "delimited"


def is_arff(path: Path) -> bool:
    if path.is_file():
        with suppress(InputError, OSError), open_text(path, str(path)) as text:
            return text_format(text.read(BLOCK), path.name) == "arff"
    return path.suffix.lower() == ".arff"


def _read_text(path: Path, text: TextIO, name: str) -> Source:
    kind = text_format(text.read(BLOCK), name)
    text.seek(0)
    if kind == "delimited":
        from banditsim.data.tables.delimited import read_delimited

        return read_delimited(path, text, name)
    if kind == "arff":
        from banditsim.data.tables.arff import read_arff

        return read_arff(text, name)
    if kind == "vw":
        from banditsim.data.logs.vowpal.text import read_text

        return read_text(text, name)
    if kind == "vw-json":
        from banditsim.data.logs.vowpal.json_events import read_json

        return read_json(text, name)
    from banditsim.data.tables import jsonlines

    return jsonlines.read_json_lines(text, name) if kind == "jsonl" else jsonlines.read_json_list(text, name)


def _read(path: Path, name: str) -> Source:
    if is_parquet(path):
        from banditsim.data.tables.parquet import Parts

        return Parts.at(path).source()
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(_SHEETS):
        from banditsim.data.tables.spreadsheets import read_sheet

        return read_sheet(path, name)
    for magic, what in _OTHERS.items():
        if start.startswith(magic):
            raise InputError(f"{name} is {what}. Save the table as CSV (plain or gzip), Parquet, JSON Lines or xlsx.")
    with open_text(path, name) as text:
        if text.encoding == "cp1252":
            logging.getLogger("banditsim").warning(
                f"Warning: {name} is not UTF-8, and is read as Windows-1252. If names look wrong, save it as UTF-8."
            )
        return _read_text(path, text, name)


def _read_pipe(path: Path, name: str) -> Source:
    """A pipe can be read only once."""
    with path.open("rb") as pipe:
        copy = ScratchFile(iter(lambda: pipe.read(BLOCK), b""))
    source = _read(copy.path, name)
    return replace(source, fetch=lambda places, _keep=copy: source.fetch(places))  # type: ignore[misc]


def cannot_read(path: Path, error: OSError) -> InputError:
    beside = os.listdir(path.parent) if isinstance(error, FileNotFoundError) and path.parent.is_dir() else []
    return InputError(f"Cannot read {path}: {error.strerror or error}.{near_miss(path.name, beside[:1000])}")


def open_source(path: Path) -> Source:
    try:
        return _read_pipe(path, str(path)) if path.is_fifo() else _read(path, str(path))
    except OSError as error:
        raise cannot_read(path, error) from error
