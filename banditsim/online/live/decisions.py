"""What a live experiment hands back, and the actions, rewards and metrics that it takes in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.features import Context
from banditsim.data.labels import find_label, is_missing, plain
from banditsim.errors import InputError, listing
from banditsim.online.engine.schema import Schema
from banditsim.online.live.ids import is_text
from banditsim.worlds.base import check_actions

MOST_METRICS = 100


class Decision(NamedTuple):
    id: Any  # the caller's own, or else the decision's number, counted from 0
    action: Any
    propensity: float
    probabilities: NDArray[np.float64]  # in the order of the experiment's actions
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
        return tuple(range(check_actions(int(actions))))
    if isinstance(actions, str | set) or not hasattr(actions, "__iter__"):
        raise InputError(f"actions must be a count, a list of labels or a dict of their features, not {actions!r}.")
    labels = tuple(map(plain, actions.index if hasattr(actions, "columns") else actions))
    check_actions(len(labels))
    for label in labels:
        if not (is_text(label) or (isinstance(label, int | float) and abs(label) < math.inf)):
            raise InputError(f"Each action must be a text or a number, so that logs can hold it, not {label!a:.80}.")
    if len(set(labels)) < len(labels) or len(set(map(str, labels))) < len(labels):
        raise InputError(f"actions has a label twice: {listing(labels)}.")
    return labels


def action_table(actions: Any) -> Context | None:
    """The features of actions that were given as a dict or a frame, a row for each. None if they have none."""
    if not isinstance(actions, Mapping) and not hasattr(actions, "columns"):
        return None
    return _with_rows(None, list(actions.values()) if isinstance(actions, Mapping) else actions)


def with_action(table: Context | None, features: Any) -> Context | None:
    """The table with a row for one more action."""
    if (table is None) != (features is None or (hasattr(features, "__len__") and not len(features))):
        raise InputError(
            "This experiment's actions have no features, so a new one cannot. Start with actions={name: features}."
            if table is None
            else f"The action needs its features, as the others have: {listing(table.names)}."
        )
    return None if table is None else _with_rows(table, [features])


def last_row(table: Context) -> dict[str, Any]:
    """The last action's features as plain values, which `with_action` reads back to the same row."""
    cells = zip(table.features, table.values[-1].tolist(), strict=True)
    return {f.name: None if cell != cell else f.categories[int(cell)] if f.categories else cell for f, cell in cells}


def _with_rows(table: Context | None, given: Any) -> Context | None:
    features = () if table is None else table.features
    schema = Schema(features, [feature.categories is None for feature in features])
    try:
        schema, rows = schema.read_many(given, 0)
    except InputError as error:
        raise type(error)(
            str(error).replace("The context", "The action").replace("A context", "An action's features")
        ) from None
    if table is not None:
        missing = ((0, 0), (0, rows.shape[1] - table.shape[1]))
        rows = np.vstack([np.pad(table.values, missing, constant_values=np.nan), rows])
    return Context(schema.features, rows) if schema.names else None


def availability(places: dict[Any, int], available: Any) -> list[bool]:
    """For each action, whether it is listed."""
    if isinstance(available, str) or not hasattr(available, "__iter__"):
        raise InputError(f"available must be a list of actions, not {available!r}.")
    mask = [False] * len(places)
    for label in available:
        if isinstance(label, bool | np.bool_) and not any(isinstance(action, bool) for action in places):
            raise InputError("available lists the actions that may be chosen. It is not a mask of true and false.")
        try:
            mask[places[label]] = True
        except (KeyError, TypeError):
            mask[find_label(list(places), label)] = True
    if True not in mask:
        raise InputError("available is empty: at least one action must be available.")
    return mask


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


def _number(what: str, value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes | np.complexfloating):
            return float(value)
    raise InputError(f"{what} must be a number, not {value!r:.80}.")


def reward_column(rewards: Any, ids: Sequence[Any]) -> NDArray[np.float64]:
    if isinstance(rewards, np.ndarray) and rewards.shape == (len(ids),) and rewards.dtype.kind in "biuf":
        return rewards.astype(np.float64)
    pairs = zip(ids, one_each("rewards", rewards, len(ids)), strict=True)
    return np.array([r if type(r) is float else _number(f"The reward of decision {id!r}", r) for id, r in pairs])


def metric_columns(metrics: Any, count: int, known: Sequence[str]) -> dict[str, NDArray[np.float64]]:
    """From a dict of columns, a frame, or a dict or None for each row. A missing value is NaN."""
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) and not hasattr(metrics, "columns"):
        rows: list[Any] = [{} if row is None else row for row in one_each("metrics", metrics, count)]
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError("A reward's metrics must be a dict of names and numbers.")
        names = dict.fromkeys(name for row in rows for name in row)
        limits.check_limit("Metrics", len(names), MOST_METRICS, "Report fewer.")
        metrics = {name: [row.get(name) for row in rows] for name in names}
    columns = {}
    for name in metrics:
        if not is_text(name):
            raise InputError(f"A metric's name must be text, not {name!a:.80}.")
        cells = one_each(what := f"The metric {name!r}", metrics[name], count)
        columns[name] = np.array([math.nan if is_missing(plain(cell)) else _number(what, cell) for cell in cells])
        if (np.abs(columns[name]) > limits.REWARD_SIZE).any():
            raise InputError(f"{what} must be a number within ±{limits.REWARD_SIZE:g}, or missing.")
    limits.check_limit("Metrics", len({*known, *columns}), MOST_METRICS, "Report fewer.")
    return columns
