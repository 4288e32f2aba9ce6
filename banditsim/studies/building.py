"""From tables of plain values, as a scenario file or the command line gives them, to worlds, agents and monitors.

A table's keys are the parameters of what it builds, and its values are checked against their annotations. An option
that the library gains can therefore be written in a file at once.
"""

import inspect
import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from banditsim import worlds
from banditsim.agents.base import AgentOptions
from banditsim.agents.clipping import Clipping
from banditsim.agents.loading import BUILT_IN, import_named, load_agent
from banditsim.errors import InputError, check_choice, listing, near_miss
from banditsim.models.base import RewardModel
from banditsim.online import monitors
from banditsim.online.simulation.setup import SimulationOptions
from banditsim.online.timing import Arrivals, Delay
from banditsim.studies.grid import error_context

Table = dict[str, Any]

WORLDS = {
    "cosine": worlds.Cosine,
    "regions": worlds.Regions,
    "sea": worlds.Sea,
    "linear": worlds.Linear,
    "clicks": worlds.Clicks,
    "rates": worlds.Rates,
    "catalogue": worlds.Catalogue,
}
NOISES = {"lognormal": worlds.LogNormal, "pareto": worlds.Pareto, "student": worlds.Student}
_PLAIN = {"steps": int} | {
    name: hint
    for name, hint in SimulationOptions.__annotations__.items()
    if name not in ("bounds", "monitors", "estimators")
}
_WORLD_KEYS = {"world": Table, "shifts": list[Table], "available": float | list[float], "metrics": dict[str, Table]}
_WORLD_KEYS |= dict.fromkeys(("returning", "trend", "weekly"), Table)
SETTING_KEYS = _PLAIN | _WORLD_KEYS | dict.fromkeys(("agent", "clipping", "arrivals", "delay", "monitors"), Table)
SETTING_KEYS |= {"processes": list[str], "warm_start": Table}

_Names = str | list[str]
_DATA_KEYS = {"data": str, "target": str, "context": _Names, "exclude": _Names, "decimal": str}
_SHIFT_KEYS = {"at": int, "over": int, "towards": dict[str, float], "rotate": bool, "scale": float, "world": Table}
_MONITOR_KEYS = {"precision": float, "baseline": str | float | bool, "margin": float, "share": float, "drift": bool}
_MONITOR_KEYS |= {"winner": bool | Table, "guardrails": dict[str, Table], "plugins": list[str]}
_SHORT = {"world": "name", "agent": "name", "clipping": "name", "delay": "mean", "arrivals": "kind"}
_SHORT |= {"returning": "users", "warm_start": "log"}
_KEYED_BY_USERS = ("towards", "rates", "shares", "metrics", "guardrails")
_KINDS = {int: "a whole number", float: "a finite number", str: "text in quotes", bool: "true or false"}
_REMOTE = ("openml:", "river:")


def spelled_out(value: Any, key: str = "") -> Any:
    """`world = "cosine"` is short for a table with that name, and likewise the others."""
    if isinstance(value, Mapping):
        given = {name: item for name, item in value.items() if item is not None}
        return given if key in _KEYED_BY_USERS else {name: spelled_out(item, name) for name, item in given.items()}
    if isinstance(value, list):
        return [spelled_out(item, "agent" if key == "agents" else "") for item in value]
    return {_SHORT[key]: value} if key in _SHORT else value


def merged(below: Any, above: Any, key: str = "") -> Any:
    """Tables merge key by key, a table over a list of tables changes each of them, and anything else replaces.

    Naming another world, agent or clipping drops the options that belonged to the old one.
    """
    if isinstance(above, dict) and isinstance(below, list) and key == "shifts":
        return [merged(item, above) for item in below]
    if not (isinstance(above, dict) and isinstance(below, dict)):
        return above
    old, new = ([table.get(name) for name in ("name", "data", "log")] for table in (below, above))
    renamed = any(old) and (old[0] != new[0] or list(map(bool, old)) != list(map(bool, new)))
    if any(new) and (key == "clipping" or (key in ("world", "agent") and renamed)):
        below = {name: item for name, item in below.items() if key == "agent" and name in AgentOptions.__annotations__}
    return below | {name: merged(below.get(name), value, name) for name, value in above.items()}


def _fits(value: Any, hint: Any) -> bool:
    kind, inner = get_origin(hint) or hint, get_args(hint) or (Any,)
    if kind in (Union, UnionType):
        return any(_fits(value, option) for option in inner)
    if kind in (int, float):
        is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
        return is_number and abs(value) < (2**62 if isinstance(value, Integral) else math.inf)
    if kind in (str, bool, NoneType):
        return isinstance(value, kind)
    if kind in (Sequence, list, tuple):
        return isinstance(value, list | tuple) and all(_fits(item, inner[0]) for item in value)
    if kind in (Mapping, dict) or is_dataclass(kind):
        return isinstance(value, dict) and all(_fits(item, inner[-1]) for item in value.values())
    return kind is not Callable and not getattr(kind, "__module__", "").startswith("banditsim")


def _in_words(hint: Any) -> list[str]:
    kind, inner = get_origin(hint) or hint, get_args(hint) or (Any,)
    if kind in (Union, UnionType):
        return list(dict.fromkeys(words for option in inner for words in _in_words(option)))
    if kind in (Sequence, list, tuple, Mapping, dict):
        whole, items = ("a table", inner[-1]) if kind in (Mapping, dict) else ("a list", inner[0])
        return [whole + "".join(f" with {words} in each place" for words in _in_words(items)[:1])]
    return [_KINDS[kind]] if kind in _KINDS else []


def checked(table: Table, hints: Mapping[str, Any], what: str, prefix: str = "") -> Table:
    """The table, once each of its keys is known and each value is of the kind that its hint names."""
    for key, value in table.items():
        if key not in hints:
            advice = near_miss(key, hints) or f" Its options are: {listing(hints, 40)}."
            raise InputError(f"{what} does not take {prefix}{key}.{advice}")
        if not _fits(value, hints[key]):
            raise InputError(f"{key} must be {' or '.join(_in_words(hints[key])) or 'plain'}, not {value!r:.60}.")
    return table


def _hints(function: Callable[..., Any], skip: int = 0) -> dict[str, Any]:
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    return {each.name: each.annotation for each in named}


def _built(function: Callable[..., Any], table: Table, what: str, *leading: Any, prefix: str = "") -> Any:
    """Call a function with a table as its keyword arguments. A `noise` among them may be a table too."""
    noise = table.get("noise") if isinstance(table.get("noise"), dict) else None
    hints = _hints(function, len(leading))
    checked(table, hints | {"noise": Table} if noise is not None and "noise" in hints else hints, what, prefix)
    for name, parameter in inspect.signature(function).parameters.items():
        if name in hints and name not in table and parameter.default is parameter.empty:
            raise InputError(f"{what} needs {prefix}{name}.")
    if noise is not None:
        kind = NOISES[check_choice("The name of the noise", str(noise.get("name")), NOISES)]
        table = table | {"noise": _built(kind, _without(noise, "name"), "This noise")}
    return function(*leading, **table)


def _without(table: Table, *keys: str) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def _joined(table: Table) -> Table:
    """A list of one name reads as on the command line, where "all", "none" and "a,b" have a meaning."""
    return table | {key: table[key][0] for key in ("context", "exclude") if len(table.get(key, "ab")) == 1}


@dataclass
class Builder:
    """Settings that describe the same world share it, so that a data set is read once.

    folder: that of the file, from which its paths start. None is the command line, where options are flags.
    typed: the plug-ins that the user named on the command line, which need no permission.
    """

    folder: Path | None
    allow_plugins: bool
    typed: Collection[str] = ()
    openml_server: str | None = None
    inputs: list[str] = field(default_factory=list)
    _made: dict[str, Any] = field(default_factory=dict)

    def _inside(self, key: str) -> Any:
        return error_context(self.folder and key)

    def _once(self, description: object, make: Callable[[], Any]) -> Any:
        if (key := repr(description)) not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _path(self, source: str) -> str:
        if not source.lower().startswith(_REMOTE):
            self.inputs.append(source := source if self.folder is None else str(self.folder / source))
        return source

    def _allow(self, name: str) -> None:
        if ":" not in name:
            raise InputError(f"A plug-in is named as module:name, not {name!r}.")
        if name in self.typed or self.folder is None:
            return
        if not self.allow_plugins:
            raise InputError(
                f"{name} would run code. If you trust this file, add --allow-plugins (allow_plugins=True)."
            )
        if str(self.folder.absolute()) not in sys.path:
            sys.path.append(str(self.folder.absolute()))

    def _plugin(self, name: str, options: Table, *, is_ready: Callable[[Any], bool] = lambda _: False) -> Any:
        """The named object, or what the named class or function makes."""
        self._allow(name)
        if not callable(named := import_named(name)) or is_ready(named):
            return named
        try:
            return named(**options)
        except TypeError as error:
            raise InputError(f"Cannot build {name}: {error}.") from error

    def _log(self, table: Table, others: Mapping[str, Any], what: str) -> tuple[Any, Table]:
        """The log that a table names, and the table's keys that are among `others`."""
        from banditsim.data.logs.reading import read_log

        hints = _without(_hints(read_log, 1), "need_propensity", "allow_pending", *others)
        if "log" not in checked(table, {"log": str, **hints, **others}, what):
            raise InputError(f"{what} needs log: the path of a bandit log.")
        reading = _without(table, "log", *others)
        log = self._once((table["log"], reading), lambda: read_log(self._path(table["log"]), **_joined(reading)))
        return log, _without(table, "log", *reading)

    def _new_world(self, table: Table) -> worlds.World:
        if len({"name", "data", "log"} & set(table)) != 1:
            raise InputError("Give one of name (a world), data (a table to replay) and log (a log to imitate).")
        if "log" in table:
            fitting = _without(_hints(worlds.FromLog, 1), "context")  # here that names the log's columns
            log, options = self._log(table, fitting, "A world from a log")
            return worlds.FromLog(log, **options)
        if "data" in table:
            checked(table, _DATA_KEYS | _hints(worlds.Classification.read, 1), "A data set")
            options = _joined(_without(table, "data"))
            return worlds.Classification.read(self._path(table["data"]), openml_server=self.openml_server, **options)
        name, options = str(table["name"]), _without(table, "name")
        if ":" not in name:
            kind = WORLDS[check_choice("The world", name, WORLDS)]
            return _built(kind, options, f"The {name} world", prefix="" if self.folder else "--")
        if name.startswith(_REMOTE):
            advice = f'world.data = "{name}"' if self.folder else f"banditsim replay {name}"
            raise InputError(f"A data set is given as {advice}.")
        if not isinstance(world := self._plugin(name, options), worlds.World):
            raise InputError(f"{name} must be a world, or make one, such as banditsim.worlds.Function.")
        return world

    def base_world(self, table: Table) -> worlds.World:
        with self._inside("world"):
            return self._once(("world", sorted(table.items())), lambda: self._new_world(table))

    def _after(self, before: worlds.World, shift: Table) -> worlds.World:
        if not ({"world", "towards", "scale"} & set(shift) or shift.get("rotate")):
            raise InputError("Say what changes: towards, rotate, scale or world.")
        after = self.base_world(shift["world"]) if "world" in shift else before
        after = worlds.Shifted(after, shift["towards"]) if "towards" in shift else after
        after = worlds.Scaled(after, shift["scale"]) if "scale" in shift else after
        return worlds.Rotated(after) if shift.get("rotate") else after

    def _whole_world(self, table: Table) -> worlds.World:
        def changed(world: worlds.World, key: str, kind: Callable[..., worlds.World]) -> worlds.World:
            return _built(kind, table[key], key, world) if key in table else world

        shifts = list(enumerate(table.get("shifts", ()), 1))
        for number, shift in shifts:
            with self._inside(f"shifts[{number}]"):
                if "at" not in checked(shift, _SHIFT_KEYS, "A shift"):
                    raise InputError("A shift needs at: the step at which it starts.")
        latest = self.base_world(table["world"])
        world = changed(latest, "returning", worlds.Returning)
        for number, shift in sorted(shifts, key=lambda pair: pair[1]["at"]):
            with self._inside(f"shifts[{number}]"):
                after = changed(latest := self._after(latest, shift), "returning", worlds.Returning)
                world = worlds.Drift(world, after, at=shift["at"], over=shift.get("over", 0))
        world = changed(changed(world, "trend", worlds.Trend), "weekly", worlds.Weekly)
        for name, options in table.get("metrics", {}).items():
            world = _built(worlds.WithMetric, options, f"metrics.{name}", world, name)
        return worlds.Restricted(world, table["available"]) if "available" in table else world

    def world_arguments(self, table: Table) -> Table:
        """The arguments of `simulate` that read files or draw rows, which is the slow part of building a setting."""
        parts = {key: table[key] for key in _WORLD_KEYS if key in table}
        arguments = {"world": self._once(parts, lambda: self._whole_world(parts))}
        if "warm_start" in table:
            with self._inside("warm_start"):
                arguments["warm_start"] = self._log(table["warm_start"], {}, "A warm start")[0]
        return arguments

    def agent(self, table: Table, clipping: Table) -> Any:
        """The agent's own `clipping` goes on top of the one for all agents."""
        name, options = str(table.get("name", "ucb")), _without(table, "name", "label")
        shared = AgentOptions.__annotations__ | {"model": str, "clipping": Table}
        if name in BUILT_IN:
            checked(options, _hints(BUILT_IN[name]) | shared, name)
        elif ":" in name:
            self._allow(name)
            checked({key: options[key] for key in shared if key in options}, shared, name)
        if clipping or "clipping" in options:
            with self._inside("clipping"):
                changes = merged(clipping, options.get("clipping", {}), "clipping")
                changes |= {"budget": None} if changes.get("budget") == "none" else {}
                checked(changes, _hints(Clipping) | {"name": str}, "Clipping")
                options["clipping"] = replace(Clipping.of(changes.get("name", "default")), **_without(changes, "name"))
        if ":" in str(options.get("model")):
            options["model"] = self._plugin(options["model"], {}, is_ready=_is_reward_model)
        return load_agent(name, **options)

    def monitors(self, table: Table) -> list[Any]:
        checked(table, _MONITOR_KEYS, "monitors")
        chosen = [self._plugin(name, {}, is_ready=inspect.isroutine) for name in table.get("plugins", ())]
        comparing = {key: table[key] for key in ("margin", "share") if key in table}
        if "precision" in table:
            chosen.append(monitors.Precision(table["precision"]))
        if "baseline" in table:
            chosen.append(monitors.Baseline(table["baseline"], **comparing))
        elif comparing:
            raise InputError("margin and share need a baseline: the action to beat. A winner's is winner.margin.")
        if (winner := table.get("winner", False)) is not False:
            chosen.append(_built(monitors.Winner, {} if winner is True else winner, "winner"))
        for name, options in table.get("guardrails", {}).items():
            chosen.append(_built(monitors.Guardrail, options, f"guardrails.{name}", name))
        return [*chosen, monitors.Drift()] if table.get("drift") else chosen

    def arguments(self, table: Table) -> Table:
        """The other arguments of `simulate`."""
        if "world" not in checked(table, SETTING_KEYS, "A setting"):
            raise InputError('world is missing. Add a line such as world = "cosine".')
        arguments = {name: value for name, value in table.items() if name in _PLAIN}
        with self._inside("agent"):
            arguments["agent"] = self.agent(table.get("agent", {}), table.get("clipping", {}))
        for name, kind in (("arrivals", Arrivals), ("delay", Delay)):
            if name in table:
                with self._inside(name):
                    arguments[name] = _built(kind, table[name], name)
        if "monitors" in table:
            with self._inside("monitors"):
                arguments["monitors"] = self.monitors(table["monitors"])
        if "processes" in table:
            with self._inside("processes"):
                arguments["processes"] = [self._plugin(name, {}, is_ready=callable) for name in table["processes"]]
        return arguments


def _is_reward_model(named: Any) -> bool:
    return isinstance(named, type) and issubclass(named, RewardModel)
