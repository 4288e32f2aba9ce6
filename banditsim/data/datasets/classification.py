"""Classification data from a table, OpenML, river or any stream of (features, label) pairs."""

import inspect
import itertools
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.datasets import remote
from banditsim.data.features import Context
from banditsim.data.labels import Codes, spelling_notes
from banditsim.data.logs.column_roles import Names, check_width, choose_columns
from banditsim.data.names import suggests_ids
from banditsim.data.tables.arrow import frame_source
from banditsim.data.tables.formats import is_arff
from banditsim.data.tables.table import Table, as_table
from banditsim.errors import InputError, LimitError, listing, near_miss

_ENDLESS_ROWS = 100_000  # drawn from one of river's generators
_STREAM_ROWS = 1_000_000  # taken from any other stream that does not say how long it is
_MEASURED_VALUES = 20  # more different values than this, not all whole, are a measurement
_FEWEST_IDS = 20  # fewer values may all differ by chance
_NOT_CLASSES = "It looks like an id or a measurement. Give --target a column of classes, or group its values first."


def _river_set(name: str) -> Any:
    """One of river's data sets, or of its generators with seed 0."""
    from river import datasets

    members: list[tuple[str, Any]] = [
        *inspect.getmembers(datasets, inspect.isclass),
        *inspect.getmembers(datasets.synth, inspect.isclass),
    ]
    for known, kind in members:
        if known.casefold() == name.removeprefix("synth.").casefold():
            return kind(seed=0) if "seed" in inspect.signature(kind).parameters else kind()
    names = [known for known, _ in members]
    raise InputError(f"river has no data set {name!r}.{near_miss(name, names)} It has: {listing(names, 60)}.")


def _download(dataset: Any, name: str) -> None:
    """Left to itself, river would print to standard output and wait for ever."""
    try:
        remote.within(remote.DOWNLOAD_SECONDS, lambda: dataset.download(verbose=False))
    except Exception as error:
        raise InputError(
            f"river does not ship {name}, and downloading it failed ({error or 'timed out'}). "
            "Phishing, Bananas, ImageSegments and Shuttle need no download."
        ) from error


def _pairs(stream: Iterable[Any], name: str, most: int) -> tuple[list[Mapping[Any, Any]], list[Any]]:
    rows: list[Mapping[Any, Any]] = []
    labels = []
    names: set[Any] = set()
    for item in itertools.islice(stream, most):
        if not (isinstance(item, tuple | list) and len(item) >= 2 and isinstance(item[0], Mapping)):
            raise InputError(f"Item {len(rows) + 1} of {name} is not a pair of a dict of features and a label.")
        rows.append(dict(item[0]))  # some streams reuse one dict
        labels.append(item[1])
        names.update(item[0])
        if len(names) > limits.ENCODED_FEATURES or len(names) * len(rows) > limits.MODEL_CELLS:
            limits.check_limit(f"Features of {name}", len(names), limits.ENCODED_FEATURES, "Select some first.")
            hint = "Pass only the first rows, as with dataset.take(100_000)."
            limits.check_limit(f"Cells of {name}", len(names) * len(rows), limits.MODEL_CELLS, hint)
    return rows, labels


def _read_stream(stream: Iterable[Any]) -> Table:
    """The table of a stream, with its labels in the column that is marked as the target."""
    task = getattr(stream, "task", None)
    name = type(stream).__name__ if task else "the stream"
    if task and task not in ("Binary classification", "Multi-class classification"):
        raise InputError(f"{name} is for {task.lower()}. Replay needs one class for each row, as in river:Phishing.")
    if not getattr(stream, "is_downloaded", True):
        _download(stream, name)
    length = len(stream) if isinstance(stream, list | tuple) else getattr(stream, "n_samples", None)
    most = length or (_ENDLESS_ROWS if task else _STREAM_ROWS)
    rows, labels = _pairs(stream, name, most)
    columns = {str(key): [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}
    target = "label"
    while target in columns:
        target += "_"
    notes = (f"Only the first {most:,} rows of {name} are used.",) if not length and len(rows) == most else ()
    return Table(name, replace(frame_source(columns | {target: labels}), target=target, notes=notes))


@dataclass(frozen=True)
class ClassificationData:
    name: str
    context: Context
    label_index: Codes
    labels: tuple[Any, ...]


def _scheme(source: Any) -> tuple[str, str]:
    """The word openml or river, and the name after it. Both are empty for any other source."""
    scheme, colon, rest = source.partition(":") if isinstance(source, str) else ("", "", "")
    return (scheme.lower(), rest.strip()) if colon and scheme.lower() in ("openml", "river") else ("", "")


def _is_stream(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return len(source) > 0 and not isinstance(source[0], Mapping)
    tabular = isinstance(source, str | Mapping | np.ndarray) or hasattr(source, "__arrow_c_stream__")
    return isinstance(source, Iterable) and not tabular and not hasattr(source, "columns")


def names_its_target(source: Any) -> bool:
    """Whether the source says which column is the class: OpenML, river and ARFF do."""
    scheme, _ = _scheme(source)
    if scheme or _is_stream(source):
        return True
    return isinstance(source, str | os.PathLike) and is_arff(Path(source))


def expand_suite(source: Any, *, openml_server: str | None = None) -> list[Any]:
    """The tasks of "openml:suite/N", each as "openml:task/M". Any other source stands for itself."""
    if not is_suite(source):
        return [source]
    from banditsim.data.datasets.openml_sets import suite_tasks

    _, name = _scheme(source)
    return [f"openml:task/{task}" for task in suite_tasks(name[len("suite/") :], openml_server)]


def is_suite(source: Any) -> bool:
    scheme, name = _scheme(source)
    return scheme == "openml" and name.lower().startswith("suite/")


def _table(source: Any, openml_server: str | None, decimal: str | None) -> Table:
    scheme, name = _scheme(source)
    if is_suite(source):
        raise InputError(f"{source} is many data sets. Give it to replay, or name one task as openml:task/N.")
    if scheme == "openml":
        from banditsim.data.datasets.openml_sets import read_openml

        return read_openml(name, openml_server)
    if scheme == "river" or _is_stream(source):
        return _read_stream(_river_set(name) if scheme else source)
    return as_table(source, decimal=decimal)


def _classes(table: Table, target: str) -> tuple[Codes, tuple[Any, ...]]:
    codes, labels = table.column(target).labels(limits.ACTIONS, _NOT_CLASSES)
    where = table.location(target).what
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


def _why_unusable(table: Table, name: str, *, is_curated: bool) -> str | None:
    """Whoever publishes a data set has chosen its columns, so there only those that cannot be used are left out."""
    column = table.column(name)
    try:
        feature, values = column.feature()
    except LimitError:
        return "a date" if column.holds_dates() else "a name, id or free text"
    values = values[~np.isnan(values)]
    if is_curated:
        return None
    if not len(values):
        return "empty"
    if feature.categories is not None and column.holds_dates():
        return "a date"
    if len(values) < _FEWEST_IDS or len(np.unique(values)) < len(values):
        return None
    if feature.categories is not None:
        return "a name, id or free text"
    is_counter = values.max() - values.min() + 1 == len(values) and (np.diff(values) > 0).all()
    return "an id" if (values == np.floor(values)).all() and (is_counter or suggests_ids(name)) else None


def _default_context(table: Table, names: list[str], *, is_curated: bool) -> tuple[list[str], tuple[str, ...]]:
    start = table.preview(names)
    reasons = {name: _why_unusable(start, name, is_curated=is_curated) for name in names}
    left_out = listing(f"{name} ({reason})" for name, reason in reasons.items() if reason)
    if left_out and all(reasons.values()):
        raise InputError(
            f"No column of {table.name} can be context: {left_out}. Name some with --context, or say none."
        )
    notes = (f"Columns left out of the context: {left_out}. Choose others with --context.",) if left_out else ()
    return [name for name in names if not reasons[name]], notes


def read_classification(
    source: Any,
    *,
    target: str | None = None,
    context: Names = None,
    exclude: Names = None,
    openml_server: str | None = None,
    decimal: str | None = None,
) -> ClassificationData:
    """Read a file, "openml:31", "openml:credit-g", "river:Phishing", a data frame, or a river data set or stream.

    `target` names the class, where the source does not. Unless `context` names some, the context is every other
    column but names, ids, dates and those in `exclude`.
    """
    table = _table(source, openml_server, decimal)
    target = table.source.target if target is None else str(target)
    if target is not None and "," in target and not table.has(target):
        raise InputError(f"{table.name} has several targets: {target}. Choose one with --target (target=).")
    if target is None:
        raise InputError(
            f"Name the column of {table.name} that holds the class with --target (target=). "
            f"Its columns are: {listing(table.names, 60)}."
        )
    target = table.find(target)
    usable = table.data_names if table.source.context is None else table.source.context
    names = choose_columns(table, "all" if context is None else context, [n for n in usable if n.strip() != target])
    excluded = choose_columns(table, exclude or [], [])
    names = [name for name in names if name not in excluded]
    if target in names:
        raise InputError(f"Column {target!r} is the target, so it cannot be context.")
    check_width(names, table)
    codes, labels = _classes(table, target)
    notes = table.source.notes
    if context is None or (isinstance(context, str) and context.strip().lower() == "all"):
        names, left_out = _default_context(table, names, is_curated=table.source.target is not None)
        notes += left_out
    if (codes < 0).any():
        notes = (*notes, f"Rows with no class are left out: {table.location(target).rows(np.flatnonzero(codes < 0))}.")
        table = table.take(codes >= 0)
        codes = codes[codes >= 0]
    table.screen_context(names)
    typed = table.context(names)
    notes += spelling_notes([(target, labels), *((feature.name, feature.categories) for feature in typed.features)])
    for note in notes:
        logging.getLogger("banditsim").warning("Warning: %s", note)
    return ClassificationData(table.name, typed, codes, labels)
