"""One table, saved in the ways that people and their tools save tables."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq


def as_csv(rows, separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


def _mapped(rows, change, only=None):
    header = rows[0]
    body = [
        [change(cell) if only in (None, name) else cell for name, cell in zip(header, row, strict=True)]
        for row in rows[1:]
    ]
    return [header, *body]


def _commas(rows):
    return _mapped(rows, lambda cell: str(cell).replace(".", ",") if isinstance(cell, float) else cell)


def _titled(rows):
    pad = [""] * len(rows[0])
    return [["Campaign export", *pad[1:]], ["Made by", "Ann", *pad[2:]], pad, *rows[:3], pad, *rows[3:], pad]


def _records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def as_xlsx(*sheets):
    import openpyxl

    book, out = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


def _parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(_records(rows)), out)
    return out.getvalue()


# Each takes rows (the header first) with columns called reward and propensity, and gives text or bytes.
SPELLINGS = {
    "semicolons.csv": lambda rows: as_csv(_commas(rows), ";"),
    "titled semicolons.csv": lambda rows: "Export, January\n\n" + as_csv(_commas(rows), ";"),
    "quoted commas.csv": lambda rows: as_csv(_commas(rows)),
    "tabs.txt": lambda rows: as_csv(_commas(rows), "\t"),
    "spaces.txt": lambda rows: as_csv(rows, " ").replace(" 0", "   0"),
    "pipes.txt": lambda rows: as_csv(rows, "|"),
    "sep line.csv": lambda rows: "sep=;\n" + as_csv(rows, ";"),
    "bom.csv": lambda rows: as_csv(rows).encode("utf-8-sig"),
    "windows.csv": lambda rows: as_csv(rows).replace("\n", "\r\n").encode("cp1252"),
    "mixed ends.csv": lambda rows: as_csv(rows).replace("\n", "\r\n", 3),
    "utf16.txt": lambda rows: as_csv(rows, "\t").encode("utf-16"),
    "packed.csv.gz": lambda rows: gzip.compress(as_csv(rows).encode()),
    "title.csv": lambda rows: "Campaign export\n\n" + as_csv(rows),
    "padded title.csv": lambda rows: as_csv(_titled(rows)),
    "blank rows.csv": lambda rows: as_csv(rows).replace("\n", "\n\n  \n", 4) + "\n\n",
    "joined.csv": lambda rows: as_csv(rows[:5]) + as_csv([rows[0], *rows[5:]]),
    "padded.csv": lambda rows: as_csv(rows).replace(",", " , "),
    "quoted.csv": lambda rows: as_csv(rows, quoting=csv.QUOTE_ALL),
    "percent.csv": lambda rows: as_csv(_mapped(rows, lambda cell: f"{100 * cell:g}%", "propensity")),
    "yes no.csv": lambda rows: as_csv(_mapped(rows, lambda cell: "yes" if cell else "No", "reward")),
    "true false.csv": lambda rows: as_csv(_mapped(rows, lambda cell: str(bool(cell)).upper(), "reward")),
    "it's [a] {copy}*?.csv": as_csv,
    "book.xlsx": lambda rows: as_xlsx(_titled(rows)),
    "lines.jsonl": lambda rows: "".join(json.dumps(record) + "\n" for record in _records(rows)),
    "list.json": lambda rows: json.dumps(_records(rows), indent=1),
    "table [1].parquet": _parquet,
}


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def campaign(count=120):
    """A small log in which email works for the young and a call for the old."""
    rows = [["age", "region", "action", "reward", "propensity"]]
    for at in range(count):
        age, action = 18.25 + (at * 37) % 50, "email" if at % 4 else "café"
        reward = int(((age < 43) == (action == "email")) != (at % 7 == 0))
        rows.append([age, ("NA", "São Paulo", "None")[at % 3], action, reward, 0.75 if at % 4 else 0.25])
    return rows
