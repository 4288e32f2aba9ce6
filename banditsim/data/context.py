"""Anything that a user calls context, as a `Context`, and each decision's items as `Candidates`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.candidates import EMPTY, Candidates, check_size
from banditsim.data.checks import Location
from banditsim.data.features import UNSEEN, Context, Feature, numbered
from banditsim.data.labels import Vocabulary, as_typed, factorize, match_labels
from banditsim.data.names import clean_name, clean_names
from banditsim.errors import InputError, listing

_FORM = "candidates must hold one dict for each row, such as {'film 12': {'rating': 4.1}, 'film 977': {'rating': 3.2}}"


def as_context(data: Any, features: Sequence[Feature] | None = None) -> Context:
    """Type the rows, or conform them to `features`: by name where they have names, else by position.

    >>> as_context({"age": [31, None], "city": ["Oslo", "Rome"]})
    Context(2 rows: age, city (2 categories))
    """
    wanted = None if features is None else tuple(features)
    if isinstance(data, Context):
        return data if wanted is None or wanted == data.features else _conform(data, wanted)
    if wanted and hasattr(data, "iloc") and data.ndim == 1 and all(isinstance(key, str) for key in data.index[:1000]):
        data = data.to_dict() if any(feature.name in data.index for feature in wanted) else data  # a row of a frame
    if wanted is None and len(getattr(data, "shape", ())) == 1 and isinstance(getattr(data, "name", None), str):
        data = {data.name or "x0": data}  # a column of a frame
    if _has_names(data):
        return _from_named(data, wanted)
    array = _matrix(data, wanted)
    names = [feature.name for feature in wanted or numbered(array.shape[1])]
    if array.dtype.kind not in "biuf" or any(_named_by_numbers(feature) for feature in wanted or ()):
        return _from_named(dict(zip(names, array.T, strict=True)), wanted)
    values = np.require(array, np.float64, ["C", "W", "E"])
    _check_values(values, wanted or ())
    return Context(wanted or numbered(values.shape[1]), values)


def with_clean_names(context: Context) -> Context:
    """The same rows, under names that any file can hold."""
    cleaned = clean_names(context.names, "A feature's name")
    if cleaned == context.names:
        return context
    features = [replace(feature, name=name) for feature, name in zip(context.features, cleaned, strict=True)]
    return Context(tuple(features), context.values)


def _has_names(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    if isinstance(data, list | tuple):
        return len(data) > 0 and isinstance(data[0], Mapping)
    return isinstance(data, Mapping | str | os.PathLike) or hasattr(data, "columns") or hasattr(data, "conformed")


def _named_by_numbers(feature: Feature) -> bool:
    """In a plain array, 3 means the category called 3 if there are such names, and otherwise the fourth category."""
    return bool(feature.categories) and not isinstance(as_typed(feature.categories or ())[0], str)


def _from_named(data: Any, wanted: tuple[Feature, ...] | None) -> Context:
    from banditsim.data.tables.table import as_table

    table = as_table(data)
    if wanted is None:
        return table.context(table.names)
    # Features that came from a plain array fit a frame by position. Not a file, which may just lack its header.
    unnamed = wanted == numbered(len(table.names)) and not any(table.has(feature.name) for feature in wanted)
    unnamed &= table is not data and not isinstance(data, str | os.PathLike)
    if unnamed or table.names == [str(at) for at in range(len(wanted))] != [feature.name for feature in wanted]:
        renamed = [Feature(name, feature.categories) for name, feature in zip(table.names, wanted, strict=True)]
        return Context(wanted, table.conformed(renamed).values)
    # In one of our own logs, a feature called time or reward is not the column of that name.
    stored = {name.removeprefix("context:"): name for name in table.names if name.startswith("context:")}
    columns = [Feature(stored.get(feature.name, feature.name), feature.categories) for feature in wanted]
    return Context(wanted, table.conformed(columns).values)


def _matrix(data: Any, wanted: tuple[Feature, ...] | None) -> NDArray[Any]:
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    try:
        array = np.asarray(data.toarray() if hasattr(data, "toarray") else data)
    except ValueError as error:
        raise InputError("The rows of the context differ in length.") from error
    if array.dtype.kind == "U" and isinstance(data, list | tuple):
        array = np.array(data, dtype=object)  # numpy would spell a NaN beside text as "nan"
    if array.ndim == 1:
        width = 1 if wanted is None else len(wanted)
        array = array.reshape(-1, width) if width and len(array) in (0, width) else array[:, None]
    if array.ndim != 2 or array.dtype.kind == "c":
        raise InputError(f"The context must be a table of rows and columns, not {array.dtype} of shape {array.shape}.")
    if wanted is not None and not wanted:
        return np.empty((len(array), 0))
    if wanted is not None and array.shape[1] != len(wanted):
        names = listing(feature.name for feature in wanted)
        raise InputError(f"The context has {array.shape[1]} columns, but {len(wanted)} are needed: {names}.")
    return array


def _check_values(values: NDArray[np.float64], features: tuple[Feature, ...]) -> None:
    flat = values.reshape(-1)
    with np.errstate(all="ignore"):
        surely_finite = np.isfinite(flat @ flat)  # the quickest pass that numpy offers
    if not surely_finite and np.isinf(values).any():
        Location("the context").refuse(np.isinf(values).sum(axis=1) > 0, "Infinite value", "Use NaN for a missing one.")
    for feature, column in zip(features, values.T, strict=False):
        if feature.categories is not None:
            bad = ~np.isin(column, np.arange(UNSEEN, len(feature.categories))) & ~np.isnan(column)
            hint = f"Its categories are: {listing(feature.categories)}."
            Location(f"context column {feature.name!r}").refuse(bad, "A number for a category", hint, column)


def _conform(context: Context, wanted: tuple[Feature, ...]) -> Context:
    names = [feature.name for feature in wanted]
    if not set(names) & set(context.names) and len(wanted) == len(context.features):
        if context.features == numbered(len(wanted)):
            return as_context(context.values, wanted)
        if wanted == numbered(len(wanted)) and all(feature.categories is None for feature in context.features):
            return Context(wanted, context.values)
    values = np.empty((len(context), len(wanted)))
    for at, (feature, place) in enumerate(zip(wanted, match_labels(context.names, names), strict=True)):
        if place < 0:
            raise InputError(f"The context has no column {feature.name!r}. It has: {listing(context.names) or 'none'}.")
        values[:, at] = _conform_column(context.features[place], context.values[:, place], feature)
    return Context(wanted, values)


def _conform_column(own: Feature, column: NDArray[np.float64], wanted: Feature) -> NDArray[np.float64]:
    if own.categories == wanted.categories:
        return column
    if own.categories is None:
        return _from_named({wanted.name: column}, (wanted,)).values[:, 0]
    meanings = _from_named({wanted.name: list(own.categories)}, (wanted,)).values[:, 0]
    unseen = np.nan if wanted.categories is None else UNSEEN
    return np.append(meanings, [np.nan, unseen])[np.nan_to_num(column, nan=-2).astype(np.intp)]


def as_candidates(
    offers: Iterable[Mapping[Any, Mapping[str, Any] | None]],
    features: Sequence[Feature] | None = None,
    *,
    labels: Sequence[Any] = (),
) -> tuple[Candidates, tuple[Any, ...]]:
    """Turn each row's `{id: {feature: value}}` into `Candidates`. Also gives the item labels that `items` point into.

    Slots follow the order of each dict. The features are typed by their values, or conformed to `features`: then
    others are ignored, and absent ones are missing. New items are listed after the given `labels`.

    >>> candidates, labels = as_candidates([{"hat": {"price": 20}, "boots": {"price": 80}}, {"boots": {"price": 70}}])
    >>> labels, candidates.items.tolist(), candidates.values[:, :, 0].tolist()
    (('hat', 'boots'), [[0, 1], [1, -1]], [[20.0, 80.0], [70.0, nan]])
    """
    if isinstance(offers, Mapping | str) or not isinstance(offers, Iterable):
        raise InputError(f"{_FORM}.")
    offers = list(offers)
    location = Location("candidates")
    location.refuse(np.array([not _is_offer(offer) for offer in offers], bool), "Not a dict of items", f"{_FORM}.")
    counts = np.array([len(offer) for offer in offers], np.intp)
    described = _described([record or {} for offer in offers for record in offer.values()], features)
    slots = int(counts.max(initial=1))
    check_size(len(offers), slots, len(described.features))
    offered = np.arange(slots) < counts[:, None]

    vocabulary = Vocabulary(labels)
    items = np.full(offered.shape, EMPTY, np.int32)
    items[offered] = vocabulary.encode(*factorize([label for offer in offers for label in offer], "candidate's id"))
    location.refuse(np.any(offered & (items == EMPTY), axis=1), "An empty id", "Give each candidate an id.")
    values = np.full((*offered.shape, len(described.features)), np.nan)
    values[offered] = described.values
    return Candidates(items, described.features, values), tuple(vocabulary.labels)


def _is_offer(offer: Any) -> bool:
    if not isinstance(offer, Mapping) or not offer:
        return False
    return all(record is None or isinstance(record, Mapping) for record in offer.values())


def _described(records: list[Mapping[str, Any]], features: Sequence[Feature] | None) -> Context:
    """A row for each record. Keys that differ only in their padding are one feature."""
    keys = dict.fromkeys(key for record in records for key in record)
    limits.check_limit("Features of the candidates", len(keys), limits.ENCODED_FEATURES, "Keys must not hold ids.")
    cleaned = {key: clean_name(key, "A feature's name") for key in keys}
    names = list(dict.fromkeys(cleaned.values())) if features is None else [feature.name for feature in features]
    if not names:
        return Context((), np.empty((len(records), 0)))
    check_size(len(records), 1, len(names))
    if any(key != name for key, name in cleaned.items()):
        records = [{cleaned[key]: value for key, value in record.items()} for record in records]
    return as_context({name: [record.get(name) for record in records] for name in names}, features)
