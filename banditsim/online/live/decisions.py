"""What a live experiment hands back, and the actions, ids and rewards that it takes in."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.data.labels import find_label, plain
from banditsim.errors import InputError, listing
from banditsim.worlds.base import check_actions

_FLOATS = (float, np.floating, np.integer, np.bool_)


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
        if isinstance(label, bool | np.bool_) and not any(isinstance(action, bool) for action in places):
            raise InputError("available lists the actions that may be chosen. It is not a mask of true and false.")
        mask[places[label] if label in places else find_label(list(places), label)] = 1
    if 1 not in mask:
        raise InputError("available is empty: at least one action must be available.")
    return mask


def is_plain_number(reward: Any) -> bool:
    return isinstance(reward, _FLOATS) or (isinstance(reward, int) and abs(reward) < 2**62)


def id_and_reward(id: Any, reward: Any) -> tuple[int, float]:
    try:
        step = operator.index(id)
    except TypeError:
        raise InputError(f"A decision's id is a whole number, not {id!r}.") from None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(reward, str | bytes):
            return min(max(step, -(2**62)), 2**62), float(reward)
    raise InputError(f"The reward of decision {step} must be a number, not {reward!r}.")


def ids_and_rewards(ids: ArrayLike, rewards: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    steps, values = np.asarray(ids), np.asarray(rewards)
    if steps.ndim != 1 or steps.shape != values.shape:
        raise InputError(f"Give one reward for each id, not shapes {values.shape} and {steps.shape}.")
    if len(steps) and (steps.dtype.kind not in "iu" or values.dtype.kind not in "biuf"):
        raise InputError("Ids must be whole numbers, and rewards numbers.")
    return steps.astype(np.int64), values.astype(np.float64)
