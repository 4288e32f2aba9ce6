"""How callers name decisions and units."""

import itertools
import secrets
import weakref
from typing import Any, ClassVar
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.labels import is_missing, plain
from banditsim.errors import InputError, UnknownIdError
from banditsim.online.estimators.base import NEVER

ID_CHARACTERS = 256  # of an id or a unit
_LONGEST_NUMBER = 10**40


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


def is_text(value: Any) -> bool:
    """Whether it is text that a file can hold, and not blank."""
    if not isinstance(value, str) or not value.strip():
        return False
    return value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value)


def label_of(what: str, given: Any) -> str | int:
    """An id or a unit as text or a whole number."""
    if type(given) is int and abs(given) < _LONGEST_NUMBER:
        return given
    label = str(given) if isinstance(given, UUID) else plain(given)
    if isinstance(label, float) and abs(label) < 2**53 and label.is_integer():
        label = int(label)
    if isinstance(label, int) and not isinstance(label, bool) and abs(label) < _LONGEST_NUMBER:
        return int(label)
    if not is_text(label):
        shown = "so long a number" if type(label) is int else f"{given!a:.80}"
        raise InputError(f"{what} must be text or a whole number, not {shown}.")
    limits.check_limit(f"Characters in {what.lower()}", len(label), ID_CHARACTERS, "Use a hash of it.")
    return label


def id_key(id: Any) -> str:
    """17 and "17" are one id, since a form or a database may turn either into the other."""
    if type(id) is str and id.isascii() and id.strip() and len(id) <= ID_CHARACTERS:
        return id
    return str(label_of("An id", id))


def unit_label(units: dict[Any, int], unit: Any) -> str | int | None:
    """A unit as `units` lists it, if it does in either spelling. None for no unit."""
    if type(unit) is str and unit.isascii() and unit[:1].isalpha() and len(unit) <= ID_CHARACTERS:
        return unit
    if type(unit) is not int and is_missing(plain(unit)):
        return None
    label = other = label_of("A unit", unit)
    if isinstance(label, int):
        other = str(label)
    elif label.isascii() and label.removeprefix("-").isdecimal() and str(int(label)) == label:
        other = int(label)
    return other if other in units else label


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

    def add(self, first: int, keys: list[str | None]) -> None:
        if first < self.listed_from and keys.count(None) < len(keys):
            self.listed_from = first
        if first >= self.listed_from:
            self.steps.update((step if key is None else key, step) for step, key in enumerate(keys, first))

    def take_back(self, first: int) -> None:
        while self.steps and next(reversed(self.steps.values())) >= first:
            self.steps.popitem()
        if self.listed_from >= first:
            self.listed_from = NEVER

    def step_of(self, id: Any, decided: int) -> int:
        if isinstance(id, DecisionNumber):
            if type(id) is not self.number_type and id >= self.earlier.get(id.experiment, 0):
                raise UnknownIdError(f"The id {id} is from another experiment.")
            own, numbered = None, int(id) if id < decided else None
        else:
            own = self.steps.get(str(label := label_of("An id", id)))
            is_number = isinstance(label, int) and (
                0 <= label < decided and (label < self.listed_from or label in self.steps)
            )
            numbered = int(label) if is_number else None
        if own is not None and numbered is not None:
            raise InputError(f"{id} is both your id of one decision and the number of another. Give yours as '{id}'.")
        if (step := numbered if own is None else own) is None:
            forgotten = len(self.steps) < decided - self.listed_from
            raise UnknownIdError(f"There is no decision with id {plain(id)!r}{', or it is too old' * forgotten}.")
        return step

    def steps_of(self, ids: Any, decided: int) -> NDArray[np.int64]:
        """Numbers of this experiment's are not checked here, since the kernel does that."""
        kinds = {getattr(ids, "number_type", int)} if isinstance(ids, np.ndarray) else set(map(type, ids))
        if kinds <= {self.number_type, int if self.listed_from == NEVER else None}:
            steps = np.asarray(ids)
            if steps.dtype.kind == "i" and steps.ndim == 1:
                return steps
        find, items = self.steps.get, ids.tolist() if isinstance(ids, np.ndarray) else ids
        pairs = ((find(id) if type(id) is str else None, id) for id in items)
        return np.array([self.step_of(id, decided) if step is None else step for step, id in pairs], dtype=np.int64)

    def between(self, first: int, stop: int) -> NDArray[Any] | None:
        """The callers' own ids of these steps, with None for the others. None if there is none at all."""
        column = np.full(max(stop - first, 0), None)
        recent = itertools.takewhile(lambda entry: entry[1] >= first, reversed(self.steps.items()))
        own = {step - first: key for key, step in recent if step < stop and type(key) is str}
        column[list(own)] = list(own.values())
        return column if own else None

    def forget(self, before: int, is_needed: Any) -> None:
        """Drop ids of steps before this one, but for those that `is_needed` marks in an array of steps."""
        keys, steps = list(self.steps), np.fromiter(self.steps.values(), np.int64, len(self.steps))
        old = steps[: steps.searchsorted(before)]
        for at in np.flatnonzero(~is_needed(old)).tolist():
            del self.steps[keys[at]]

    def to_json(self) -> dict[str, Any]:
        described = {"experiment": self.number_type.experiment, "earlier": self.earlier, "keys": list(self.steps)}
        return described | {"listed_from": self.listed_from}

    def load(self, stored: dict[str, Any], steps: NDArray[np.int64]) -> None:
        self.number_type, self.earlier = _number_type(str(stored["experiment"])), dict(stored["earlier"])
        self.steps, self.listed_from = dict(zip(stored["keys"], steps.tolist(), strict=True)), stored["listed_from"]
