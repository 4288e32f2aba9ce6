"""Rewards that came after their window: how a log keeps them, and how much they would add to a mean."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.errors import InputError
from banditsim.stats.running import Running, padded
from banditsim.stats.sums import Floats

# A reward that came after its window. Steps count from 0, and `after` decisions were settled when it came. `change` is
# the reward less what the figures took in its place. `action` is -1 if the decision was no longer remembered.
LATE = np.dtype(
    [
        ("after", "i8"),
        ("step", "i8"),
        ("action", "i8"),
        ("was_greedy", "i8"),
        ("propensity", "f8"),
        ("reward", "f8"),
        ("change", "f8"),
    ]
)
NO_LATE = np.empty(0, LATE)

_LAG_EDGES = np.unique(np.ceil(2 ** np.arange(0, 40, 0.25))) - 1
GREEDY, FORGOTTEN, FIRST_ACTION = range(3)  # the series of late rewards


def late_texts(late: NDArray[Any], labels: Sequence[Any], last_step: int) -> dict[int, str]:
    """Late rewards as a log keeps them: JSON, by the step (from 1) that was the next to settle, or else the last."""
    lists: dict[int, list[Any]] = {}
    for after, step, action, was_greedy, propensity, reward, change in late.tolist():
        record = [
            step + 1,
            labels[action] if action >= 0 else None,
            bool(was_greedy),
            propensity,
            reward,
            change,
            after,
        ]
        lists.setdefault(min(after + 1, last_step), []).append(record)
    return {step: json.dumps(records, separators=(",", ":")) for step, records in lists.items()}


def late_from_texts(texts: NDArray[Any], steps: NDArray[Any], labels: Sequence[Any], first: int) -> NDArray[Any]:
    """The reverse, for rows that follow `first` others. Lags are kept, though steps may be missing."""
    places = {label: place for place, label in enumerate(labels)}
    records = []
    for row in np.flatnonzero(texts.astype(bool)).tolist():
        shift = first + row + 1 - int(steps[row])
        try:
            for step, label, was_greedy, propensity, reward, change, after in json.loads(texts[row]):
                if not 0 < propensity <= 1:
                    raise ValueError("a propensity is not between 0 and 1")
                action = places.get(label, -1)
                records.append((after + shift, step + shift - 1, action, int(was_greedy), propensity, reward, change))
        except (ValueError, TypeError) as error:
            raise InputError(f"The log's late_rewards at step {steps[row]} are damaged: {error}.") from None
    return np.array(records, LATE)


def add_late(running: Running, late: NDArray[Any], actions: int) -> None:
    """Sum the importance-weighted changes, and their squares, by how late they came.

    A reward counts from the first end past its `after`; one that came after the block's last row counts at that row.
    """
    if not len(late):
        return
    segment = np.minimum(running.ends.searchsorted(late["after"], "right"), len(running.ends) - 1)
    lag = _LAG_EDGES.searchsorted(np.maximum(late["after"] - late["step"] - 1, 0))
    known = (late["action"] >= 0) & (late["action"] < actions)
    change = late["change"] / late["propensity"]
    table = np.zeros((2, FIRST_ACTION + actions, int(lag.max()) + 1, len(running.ends)))
    own = np.where(known, FIRST_ACTION + late["action"], FORGOTTEN)
    for series, terms in ((own, change), (GREEDY, change * late["was_greedy"])):
        cells: Any = (series, lag, segment)
        np.add.at(table[0], cells, terms)
        np.add.at(table[1], cells, terms * terms)
    running.add_segments("gate.late", table)
    running.add_segments("gate.late count", np.bincount(segment, minlength=len(running.ends)).astype(np.float64))


def late_changes(running: Running, actions: int) -> tuple[Floats, Floats, Floats]:
    """For each series: the least and the most that late rewards are estimated to change its mean, and the variance.

    Of n settled decisions, only the first n - L could have shown a reward that comes L decisions late. So each counts
    1 / (n - L), which is Horvitz and Thompson's estimate. Lags past n cannot be seen at all. A reward with a lag past
    n / 4 shows that they are still coming, and stands for `tuning.LATE_PROJECTION` more on its own side.
    """
    if "gate.late" not in running:
        return (np.zeros((FIRST_ACTION + actions, 1)),) * 3
    totals, squares = padded(running["gate.late"], (2, FIRST_ACTION + actions))
    lags = _LAG_EDGES[: totals.shape[1], None]
    exposed = np.maximum(running.ends - lags, np.maximum(running.ends / 4, 1.0))
    change = (totals / exposed).sum(axis=1)
    unseen = tuning.LATE_PROJECTION * (totals * (4 * lags > running.ends)).sum(axis=1) / np.maximum(running.ends, 1)
    return change + np.minimum(unseen, 0.0), change + np.maximum(unseen, 0.0), (squares / exposed**2).sum(axis=1)
