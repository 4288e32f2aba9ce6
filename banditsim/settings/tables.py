"""Tables of plain values: read from TOML, laid over each other, and checked by pydantic.

A table's keys are the parameters of what it builds, and its values are checked against their annotations. An option
that the library gains can therefore be written in a file at once.
"""

import functools
import inspect
import json
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from banditsim import limits
from banditsim.agents.base import AgentOptions
from banditsim.data.names import plain
from banditsim.data.tables.text import open_text
from banditsim.errors import InputError, listing, near_miss

Table = dict[str, Any]

_DEEPEST = 20
_LARGEST_WHOLE = 2**62
# What a bare value stands for: delay = 20 is short for delay = { mean = 20 }.
_SHORT_FORMS = {
    "world": "name",
    "agent": "name",
    "clipping": "name",
    "delay": "mean",
    "arrivals": "kind",
    "returning": "users",
    "warm_start": "log",
}
_KEYED_BY_USERS = ("towards", "rates", "shares", "metrics", "guardrails")
_NAMING_KEYS = ("name", "data", "log")
_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
_EXPECTED = {  # for pydantic's kinds of error
    "int_type": "a whole number",
    "float_type": "a finite number",
    "finite_number": "a finite number",
    "string_type": "text in quotes",
    "bool_type": "true or false",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a table",
    "dataclass_type": "a table",
}


def _is_deeper(value: Any, levels: int) -> bool:
    """A dot in a key counts as a level."""
    if isinstance(value, list):
        return levels < 1 or any(_is_deeper(item, levels - 1) for item in value)
    if not isinstance(value, dict):
        return False
    for key, item in value.items():
        left = levels - 1 - key.count(".")
        if left < 0 or _is_deeper(item, left):
            return True
    return False


def read_toml(path: str | Path) -> Table:
    try:
        with open_text(Path(path), str(path)) as file:
            text = file.read(limits.SCENARIO_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    limits.check_limit(f"Characters in {path}", len(text), limits.SCENARIO_CHARACTERS, "Is it a file of settings?")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if _is_deeper(table, _DEEPEST):
        raise InputError(f"{path} nests its keys more than {_DEEPEST} deep, which no settings do.")
    return table


def without(table: Mapping[str, Any], *keys: str) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def only(table: Mapping[str, Any], *keys: str) -> Table:
    return {key: value for key, value in table.items() if key in keys}


def spelled_out(value: Any, key: str = "") -> Any:
    """The value with every short form, such as `world = "cosine"`, as the table that it stands for."""
    if isinstance(value, Mapping):
        given = {name: item for name, item in value.items() if item is not None}
        return given if key in _KEYED_BY_USERS else {name: spelled_out(item, name) for name, item in given.items()}
    if isinstance(value, list):
        return [spelled_out(item, "agent" if key == "agents" else "") for item in value]
    return {_SHORT_FORMS[key]: value} if key in _SHORT_FORMS else value


def _names_another(below: Table, above: Table) -> bool:
    old = [key for key in _NAMING_KEYS if below.get(key)]
    new = [key for key in _NAMING_KEYS if above.get(key)]
    return bool(old and new) and (old != new or below.get("name") != above.get("name"))


def merged(below: Any, above: Any, key: str = "") -> Any:
    """Tables merge key by key, a table over a list of shifts changes each of them, and anything else replaces.

    Naming another world, agent or clipping drops the options that belonged to the old one.
    """
    if isinstance(above, dict) and isinstance(below, list) and key == "shifts":
        return [merged(item, above) for item in below]
    if not (isinstance(above, dict) and isinstance(below, dict)):
        return above
    if key == "agent" and _names_another(below, above):
        below = only(below, *AgentOptions.__annotations__)
    elif (key == "world" and _names_another(below, above)) or (key == "clipping" and above.get("name")):
        below = {}
    return below | {name: merged(below.get(name), value, name) for name, value in above.items()}


@functools.cache
def _validator(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[hint], config=_STRICT)  # in a tuple, so that the configuration reaches a dataclass too


def _as_json(value: Any) -> Any:
    """NumPy's numbers are numbers. Anything else, such as a date, fits only where any value will do."""
    return plain(value) if isinstance(plain(value), int | float | str) else [[repr(value)]]


def _whole_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _whole_numbers(item)


def _check_value(key: str, value: Any, hint: Any) -> None:
    """Values are checked as JSON, which like TOML has lists for tuples and tables for dataclasses."""
    if any(abs(number) >= _LARGEST_WHOLE for number in _whole_numbers(value)):
        raise InputError(f"{key} holds too large a whole number: {value!r:.60}.")
    try:
        _validator(hint).validate_json(json.dumps([value], default=_as_json, skipkeys=True))
    except ValidationError as error:
        raise InputError(_complaint(key, value, error)) from None


def _complaint(key: str, value: Any, error: ValidationError) -> str:
    """Of the ways in which a value could have fitted, the one that got furthest says most."""
    problems = error.errors()
    depth = max(len(problem["loc"]) for problem in problems)
    deepest = [problem for problem in problems if len(problem["loc"]) == depth]
    expected = " or ".join(dict.fromkeys(filter(None, (_EXPECTED.get(problem["type"]) for problem in deepest))))
    found = deepest[0]["input"]
    if not expected:
        reason = deepest[0]["msg"].removeprefix("Value error, ").rstrip(".")
        return f"{key} cannot be {value!r:.60}: {reason}."
    if isinstance(value, dict | list) and found != value:
        return f"{key} holds {found!r:.60} where {expected} is needed."
    return f"{key} must be {expected}, not {value!r:.60}."


def checked(table: Table, hints: Mapping[str, Any], what: str, prefix: str = "") -> Table:
    """The table, once each of its keys is known and each value is of the kind that its hint names."""
    for key, value in table.items():
        if key not in hints:
            advice = near_miss(key, hints) or f" Its options are: {listing(hints, 40)}."
            raise InputError(f"{what} does not take {prefix}{key}.{advice}")
        _check_value(key, value, hints[key])
    return table


def hints_of(function: Callable[..., Any], skip: int = 0) -> dict[str, Any]:
    """The annotation of each named parameter, after the first `skip`."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    return {each.name: Any if each.annotation is each.empty else each.annotation for each in named}


def built(
    function: Callable[..., Any], table: Table, what: str, *leading: Any, prefix: str = "", ready: Table | None = None
) -> Any:
    """Call a function with a table as its keyword arguments. Those in `ready` are objects, and need no check."""
    hints = hints_of(function, len(leading))
    arguments = checked(table, hints, what, prefix) | (ready or {})
    for name, parameter in inspect.signature(function).parameters.items():
        if name in hints and name not in arguments and parameter.default is parameter.empty:
            raise InputError(f"{what} needs {prefix}{name}.")
    return function(*leading, **arguments)
