"""What a live experiment hands back, and the actions, rewards and metrics that it takes in."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.codebook import NewLabels
from banditsim.data.features import Floats
from banditsim.data.names import clean_labels, clean_names, is_missing, plain
from banditsim.data.schema import Schema, as_columns
from banditsim.errors import InputError, check_count, listing


class Decision(NamedTuple):
    id: Any  # the caller's own, or else the decision's number, counted from 0
    action: Any
    propensity: float
    probabilities: NDArray[np.float64]  # in the order of the experiment's actions, or of the decision's candidates
    greedy: Any


@dataclass(frozen=True, eq=False)
class Decisions:
    """A batch of decisions: each field is an array, and each item a `Decision`."""

    id: NDArray[Any]
    action: NDArray[Any]
    propensity: NDArray[np.float64]
    probabilities: NDArray[np.float64]
    greedy: NDArray[Any]

    def __len__(self) -> int:
        return len(self.id)

    def __getitem__(self, row: int) -> Decision:
        return Decision(*(plain(getattr(self, name)[row]) for name in Decision._fields))

    def __iter__(self) -> Iterator[Decision]:
        return map(self.__getitem__, range(len(self)))


def action_labels(actions: Any) -> tuple[Any, ...]:
    """From a count, a list, or the names in a dict or a frame of features."""
    if isinstance(actions, Integral):
        limits.check_limit("Actions", int(actions), limits.ACTIONS, "Group similar actions, or give them features.")
        return tuple(range(check_count("actions", actions)))
    if isinstance(actions, str | set) or not hasattr(actions, "__iter__"):
        raise InputError(f"actions must be a count, a list of labels or a dict of their features, not {actions!r}.")
    labels = tuple(map(checked_label, actions.index if hasattr(actions, "columns") else actions))
    check_count("The number of actions", len(labels))
    return clean_labels(labels)


def checked_label(label: Any) -> Any:
    label = plain(label)
    if not (isinstance(label, str) or (isinstance(label, int | float) and abs(label) < math.inf)):
        raise InputError(f"Each action must be a text or a number, so that logs can hold it, not {label!a:.80}.")
    return clean_labels([label])[0]


def catalogue_of(actions: Any) -> tuple[Schema, Floats] | tuple[None, None]:
    """The features of actions that were given as a dict or a frame, a row for each. None if they have none."""
    if not isinstance(actions, Mapping) and not hasattr(actions, "columns"):
        return None, None
    described = list(actions.values()) if isinstance(actions, Mapping) else actions
    schema, table, new = encoded(Schema(subject="action"), described, has_rows=False)
    add_labels(new)
    return (schema, table) if schema.names else (None, None)


def encoded(schema: Schema, given: Any, *, has_rows: bool) -> tuple[Schema, Floats, NewLabels]:
    """A schema that covers some contexts, their rows, and the categories that are new to its code books."""
    contexts, count = as_columns(given)
    schema = schema.covering(contexts, count, has_rows=has_rows)
    new = NewLabels()
    table = np.empty((count, len(schema.names)))
    schema.write_all(contexts, table, new)
    return schema, table, new


def add_labels(new: NewLabels) -> None:
    for book, own in new.items():
        book.extend(len(book), [label for _, label in own.values()])


def check_features(schema: Schema | None, features: Any) -> None:
    """A new action has features if the others have."""
    has_features = features is not None and not (hasattr(features, "__len__") and not len(features))
    if schema is None and has_features:
        raise InputError(
            "This experiment's actions have no features, so a new one cannot. Start with actions={name: features}."
        )
    if schema is not None and not has_features:
        raise InputError(f"The action needs its features, as the others have: {listing(schema.names)}.")


def one_each(name: str, given: Any, count: int) -> list[Any]:
    """A batch's argument as a list."""
    if (
        isinstance(given, str | bytes | Mapping | set)
        or not hasattr(given, "__iter__")
        or getattr(given, "ndim", 1) == 0
    ):
        raise InputError(f"{name} must be a list with an entry for each row, not {given!r:.80}.")
    items = given.tolist() if hasattr(given, "tolist") else list(given)
    if len(items) != count:
        raise InputError(f"{name} has {len(items):,} entries for {count:,} rows.")
    return items


def metric_rows(metrics: Any, count: int) -> list[Any]:
    """A dict or None for each reward: from those, a dict of columns, or a frame."""
    if not isinstance(metrics, Mapping) and not hasattr(metrics, "columns"):
        return one_each("metrics", metrics, count)
    names = list(getattr(metrics, "columns", metrics))
    limits.check_limit("Metrics", len(names), limits.METRICS, "Report fewer.")
    columns = [one_each(f"The metric {name!r}", metrics[name], count) for name in names]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)] if names else [None] * count


def checked_metrics(metrics: Any) -> dict[str, float]:
    """One reward's metrics by their clean names. A missing value is NaN."""
    if not isinstance(metrics, Mapping):
        raise InputError("A reward's metrics must be a dict of names and numbers.")
    limits.check_limit("Metrics", len(metrics), limits.METRICS, "Report fewer.")
    for name in metrics:
        if not isinstance(name, str):
            raise InputError(f"A metric's name must be text, not {name!a:.80}.")
    checked = {}
    for name, value in zip(clean_names(metrics, "A metric's name"), metrics.values(), strict=True):
        checked[name] = math.nan if is_missing(plain(value)) else number(f"The metric {name!r}", value)
        if abs(checked[name]) > limits.REWARD_SIZE:
            raise InputError(f"The metric {name!r} must be a number within ±{limits.REWARD_SIZE:g}, or missing.")
    return checked


def number(what: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes | np.complexfloating):
            return float(value)
    raise InputError(f"{what} must be a number, not {value!r:.80}.")
