"""river's data sets, and any stream of (features, label) pairs."""

import inspect
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from banditsim import limits
from banditsim.data.datasets import remote
from banditsim.data.tables.frames import frame_source
from banditsim.data.tables.table import Table
from banditsim.errors import InputError, listing, near_miss

_ENDLESS_ROWS = 100_000  # drawn from one of river's generators
_STREAM_ROWS = 1_000_000  # taken from any other stream that does not say how long it is


def by_name(name: str) -> Any:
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
    labels, names = [], set[Any]()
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


def read_stream(stream: Iterable[Any]) -> Table:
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
    target = next(target for target in ("label" + "_" * count for count in itertools.count()) if target not in columns)
    notes = (f"Only the first {most:,} rows of {name} are used.",) if not length and len(rows) == most else ()
    return Table(name, replace(frame_source(columns | {target: labels}), target=target, notes=notes))
