"""What a live experiment hands back, and the sets of actions that it takes in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim.data.labels import find_label, plain
from banditsim.errors import InputError, listing
from banditsim.worlds.base import check_actions


class Decision(NamedTuple):
    id: int
    action: Any
    propensity: float
    probabilities: NDArray[np.float64]  # in the order of the experiment's actions
    greedy: Any


@dataclass(frozen=True, eq=False)
class Decisions:
    """A batch of decisions: each field is an array, and each item a `Decision`."""

    id: NDArray[np.int64]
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


def action_labels(actions: int | Sequence[Any]) -> tuple[Any, ...]:
    if isinstance(actions, Integral):
        return tuple(range(check_actions(int(actions))))
    if isinstance(actions, str | set) or not hasattr(actions, "__iter__"):
        raise InputError(f"actions must be a count or a list of labels, not {actions!r}.")
    labels = tuple(map(plain, actions))  # type: ignore[arg-type]
    check_actions(len(labels))
    if not all(isinstance(label, str | int | float) and label == label and label != "" for label in labels):
        raise InputError(f"Each action must be a text or a number, so that logs can hold it: {listing(labels)}.")
    if len(set(labels)) < len(labels) or len(set(map(str, labels))) < len(labels):
        raise InputError(f"actions has a label twice: {listing(labels)}.")
    return labels


def availability(places: dict[Any, int], available: Any) -> list[int]:
    """1 for each action that is listed, and 0 for the others."""
    if isinstance(available, str) or not hasattr(available, "__iter__"):
        raise InputError(f"available must be a list of actions, not {available!r}.")
    mask = [0] * len(places)
    for label in available:
        mask[places[label] if label in places else find_label(list(places), label)] = 1
    if 1 not in mask:
        raise InputError("available is empty: at least one action must be available.")
    return mask
