"""The errors that banditsim raises on purpose, and the checks on options that raise them."""

import difflib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real


class InputError(ValueError):
    """A file, column, value or option cannot be used. The message names it and says what to do."""


class LimitError(InputError):
    """The input is past one of the limits in `banditsim.limits`."""


class UnknownIdError(InputError):
    """No decision of this experiment has that id."""


class DuplicateError(InputError):
    """The decision already has its reward, or its id was already used for another request."""


class StorageError(InputError):
    """A file could not be written or read, or another writer holds it. Nothing was changed."""


@contextmanager
def error_context(place: object) -> Iterator[None]:
    """Say where the input was at fault."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise type(error)(f"{place}: {error}") from error


def listing(items: Iterable[object], most: int = 20) -> str:
    """Join names for a message, cutting a long list short."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def near_miss(word: object, known: Iterable[object]) -> str:
    """A sentence that suggests the closest known name, or nothing."""
    close = difflib.get_close_matches(str(word), [str(name) for name in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_choice(name: str, value: str, choices: Iterable[str]) -> str:
    known = list(choices)
    if value not in known:
        raise InputError(f"{name} must be one of {listing(known)}, not {value!r}.{near_miss(value, known)}")
    return value


def check_number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    number = float(value)
    for words, limit, holds in (
        ("above", above, above is None or number > above),
        ("at least", at_least, at_least is None or number >= at_least),
        ("below", below, below is None or number < below),
        ("at most", at_most, at_most is None or number <= at_most),
    ):
        if not holds:
            raise InputError(f"{name} must be {words} {limit:g}, not {number:g}.")
    return number


def check_count(name: str, value: object, *, at_least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < at_least:
        raise InputError(f"{name} must be a whole number of at least {at_least}, not {value!r}.")
    return int(value)
