"""Classification data from any source: a context and a class for each row."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.features import Context
from banditsim.data.labels import Codes, spelling_notes
from banditsim.data.logs.column_roles import Names, check_width, choose_columns
from banditsim.data.tables.formats import is_arff
from banditsim.data.tables.table import Table, as_table
from banditsim.errors import InputError, LimitError, listing

_MEASURED_VALUES = 20  # more different values than this, not all whole, are a measurement
_NOT_CLASSES = "It looks like an id or a measurement. Give --target a column of classes, or group its values first."


@dataclass(frozen=True)
class Labelled:
    name: str
    context: Context
    label_index: Codes
    labels: tuple[Any, ...]


def _scheme(source: Any) -> tuple[str, str]:
    scheme, colon, rest = source.partition(":") if isinstance(source, str) else ("", "", "")
    return (scheme.lower(), rest.strip()) if colon and scheme.lower() in ("openml", "river") else ("", "")


def _is_stream(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return len(source) > 0 and not isinstance(source[0], Mapping)
    tabular = isinstance(source, str | Mapping | np.ndarray) or hasattr(source, "__arrow_c_stream__")
    return isinstance(source, Iterable) and not tabular and not hasattr(source, "columns")


def names_its_target(source: Any) -> bool:
    """Whether the source says which column is the class: OpenML, river and ARFF do."""
    if _scheme(source)[0] or _is_stream(source):
        return True
    return isinstance(source, str | os.PathLike) and is_arff(Path(source))


def _table(source: Any, openml_server: str | None, decimal: str | None) -> Table:
    scheme, name = _scheme(source)
    if scheme == "openml":
        from banditsim.data.datasets.openml_sets import read_openml

        return read_openml(name, openml_server)
    if scheme == "river" or _is_stream(source):
        from banditsim.data.datasets import river_sets

        return river_sets.read_stream(river_sets.by_name(name) if scheme else source)
    return as_table(source, decimal=decimal)


def _classes(table: Table, target: str) -> tuple[Codes, tuple[Any, ...]]:
    codes, labels = table.column(target).labels(limits.ACTIONS, _NOT_CLASSES)
    where = table.place(target).what
    if len(labels) < 2:
        raise InputError(f"Replay needs at least two classes, and {where} has {listing(labels) or 'none'}.")
    if len(labels) > _MEASURED_VALUES and _are_measurements(labels):
        raise LimitError(f"There are {len(labels):,} different numbers in {where}. {_NOT_CLASSES}")
    return codes, labels


def _are_measurements(labels: tuple[Any, ...]) -> bool:
    try:
        numbers = [float(str(label).replace(",", ".")) for label in labels]
    except ValueError:
        return False
    return not all(map(float.is_integer, numbers))


def read_classification(
    source: Any,
    *,
    target: str | None = None,
    context: Names = None,
    openml_server: str | None = None,
    decimal: str | None = None,
) -> Labelled:
    """Read a file, "openml:31", "openml:credit-g", "river:Phishing", a data frame, or a river data set or stream.

    `target` names the class, where the source does not. The context is every other column, unless `context` names some.
    """
    table = _table(source, openml_server, decimal)
    target = table.source.target if target is None else str(target)
    if target is None or ("," in target and not table.has(target)):
        raise InputError(
            f"Name the column of {table.name} that holds the class with --target (target=). "
            f"Its columns are: {listing(table.names, 60)}."
        )
    target = table.find(target)
    usable = table.data_names if table.source.context is None else table.source.context
    names = choose_columns(table, "all" if context is None else context, [n for n in usable if n.strip() != target])
    if target in names:
        raise InputError(f"Column {target!r} is the target, so it cannot be context.")
    check_width(names, table)
    codes, labels = _classes(table, target)
    notes = table.source.notes
    if (codes < 0).any():
        notes = (*notes, f"Rows with no class are left out: {table.place(target).rows(np.flatnonzero(codes < 0))}.")
        table, codes = table.take(codes >= 0), codes[codes >= 0]
    table.screen_context(names)
    typed = table.context(names)
    notes += spelling_notes([(target, labels), *((feature.name, feature.categories) for feature in typed.features)])
    for note in notes:
        logging.getLogger("banditsim").warning("Warning: %s", note)
    return Labelled(table.name, typed, codes, labels)
