"""How callers name decisions."""

import itertools
import secrets
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from banditsim.data.names import plain
from banditsim.errors import InputError, UnknownIdError
from banditsim.online.engine.requests import checked_id
from banditsim.online.records import NEVER


class DecisionNumber(int):
    """A decision's number that knows its experiment, so that another refuses it. Each experiment has a subclass."""

    __slots__ = ()
    experiment: ClassVar[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _number, (self.experiment, int(self))


_NUMBER_TYPES: weakref.WeakValueDictionary[str, type[DecisionNumber]] = weakref.WeakValueDictionary()


def _number_type(experiment: str) -> type[DecisionNumber]:
    fresh = type("DecisionNumber", (DecisionNumber,), {"__slots__": (), "experiment": experiment})
    return _NUMBER_TYPES.setdefault(experiment, fresh)


def _number(experiment: str, step: int) -> DecisionNumber:
    return (_NUMBER_TYPES.get(experiment) or _number_type(experiment))(step)


class DecisionNumbers(np.ndarray):
    """The same for an array of them. Its items, slices and copies know the experiment too."""

    number_type: type[int] = int

    def __array_finalize__(self, source: Any) -> None:
        self.number_type = getattr(source, "number_type", int)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return self.number_type(item) if isinstance(item, np.int64) else item

    def tolist(self) -> Any:
        items = super().tolist()
        return list(map(self.number_type, items)) if self.ndim == 1 and self.dtype == np.int64 else items

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _id_label(id: Any) -> str | int:
    label = checked_id(id, "An id")
    if label is None:
        raise InputError(f"An id must be text or a whole number that names one decision, not {id!a:.80}.")
    return label


def id_key(id: Any) -> str:
    """17 and "17" are one id, since a form or a database may turn either into the other."""
    return str(_id_label(id))


class Ids:
    """Which decision each id names.

    Decisions are numbered from 0. From the first that has a caller's own id, `steps` lists each one that is still
    remembered, in order: by that id as text, or else by its number.
    """

    def __init__(self) -> None:
        self.number_type = _number_type(secrets.token_hex(8))
        self.earlier: dict[str, int] = {}  # experiments that this one goes on from, and at which step
        self.steps: dict[str | int, int] = {}
        self.listed_from = NEVER

    def branch_off(self, step: int) -> None:
        """From here on this experiment is one of its own: the one that it was copied from may decide otherwise."""
        self.earlier[self.number_type.experiment] = step
        self.earlier = dict(list(self.earlier.items())[-100:])
        self.number_type = _number_type(secrets.token_hex(8))

    def numbers(self, steps: NDArray[np.int64]) -> NDArray[np.int64]:
        numbers = steps.view(DecisionNumbers)
        numbers.number_type = self.number_type
        return numbers

    def add(self, first: int, keys: Sequence[str | None]) -> None:
        """It is safe to repeat."""
        if first < self.listed_from and any(keys):
            self.listed_from = first
        if first >= self.listed_from:
            step = first
            for key in keys:
                self.steps[step if key is None else key] = step
                step += 1

    def step_of(self, id: Any, decided: int) -> int:
        own = numbered = None
        if isinstance(id, DecisionNumber):
            if type(id) is not self.number_type and id >= self.earlier.get(id.experiment, 0):
                raise UnknownIdError(f"The id {id} is from another experiment.")
            numbered = int(id) if id < decided else None
        else:
            label = _id_label(id)
            own = self.steps.get(str(label))
            if isinstance(label, int) and 0 <= label < decided and (label < self.listed_from or label in self.steps):
                numbered = label
        if own is not None and numbered is not None:
            raise InputError(f"{id} is both your id of one decision and the number of another. Give yours as '{id}'.")
        step = numbered if own is None else own
        if step is None:
            forgotten = len(self.steps) < decided - self.listed_from
            raise UnknownIdError(f"There is no decision with id {plain(id)!r}{', or it is too old' * forgotten}.")
        return step

    def between(self, first: int, stop: int) -> NDArray[Any] | None:
        """The callers' own ids of these steps, with None for the others. None if there is none at all."""
        column = np.full(max(stop - first, 0), None)
        recent = itertools.takewhile(lambda entry: entry[1] >= first, reversed(self.steps.items()))
        own = {step - first: key for key, step in recent if step < stop and type(key) is str}
        column[list(own)] = list(own.values())
        return column if own else None

    def forget(self, before: int) -> None:
        """Drop the ids of the steps before this one."""
        for key, _ in list(itertools.takewhile(lambda entry: entry[1] < before, self.steps.items())):
            del self.steps[key]

    def to_json(self) -> dict[str, Any]:
        described = {"experiment": self.number_type.experiment, "earlier": self.earlier, "keys": list(self.steps)}
        return described | {"listed_from": self.listed_from}

    def load(self, stored: dict[str, Any], steps: NDArray[np.int64]) -> None:
        self.number_type, self.earlier = _number_type(str(stored["experiment"])), dict(stored["earlier"])
        self.steps, self.listed_from = dict(zip(stored["keys"], steps.tolist(), strict=True)), stored["listed_from"]
