"""Laying one set of scenario keys over another: a grid's point over the file, and command-line flags over both."""

from collections.abc import Iterator, Mapping
from typing import Any

from banditsim.agents.base import AgentOptions

_SHORT = {"world": "name", "agent": "name", "clipping": "name", "delay": "mean", "arrivals": "kind"}


def spelled_out(value: Any, key: str = "") -> Any:
    """`world = "cosine"` is short for a table with that name, and likewise the others."""
    if isinstance(value, Mapping):
        return dict(value) if key == "towards" else {name: spelled_out(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [spelled_out(item, "agent" if key == "agents" else "") for item in value]
    if key == "context" and isinstance(value, str):
        return [value]
    return {_SHORT[key]: value} if key in _SHORT else value


def _kept(below: dict[str, Any], above: dict[str, Any], key: str) -> dict[str, Any]:
    """Naming another world, agent or clipping drops the options that belonged to the old one."""
    old, new = ((table.get("name"), table.get("data")) for table in (below, above))
    if key not in ("world", "agent", "clipping") or not any(new):
        return below
    if key == "clipping":
        return {}
    if not any(old) or old == new or (old[1] and new[1]):
        return below
    return {name: value for name, value in below.items() if key == "agent" and name in AgentOptions.__annotations__}


def merged(below: Any, above: Any, key: str = "") -> Any:
    """Tables merge key by key, a table over a list of tables changes each of them, and anything else replaces."""
    if isinstance(above, dict) and isinstance(below, list) and key == "shifts":
        return [merged(item, above) for item in below]
    if not (isinstance(above, dict) and isinstance(below, dict)):
        return above
    below = _kept(below, above, key)
    return below | {name: merged(below.get(name), value, name) for name, value in above.items()}


def leaves(table: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with its path. "a.b" in quotes is the same as a.b."""
    for name, value in table.items():
        inner = (*path, *name.split("."))
        yield from leaves(value, inner) if isinstance(value, Mapping) else [(inner, value)]


def nested(path: tuple[str, ...], value: Any) -> dict[str, Any]:
    for name in reversed(path):
        value = {name: value}
    return spelled_out(value)
