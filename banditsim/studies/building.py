"""From the tables of a scenario, as a file or the command line gives them, to the arguments of `simulate`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from banditsim import worlds
from banditsim.errors import InputError, check_choice
from banditsim.online.simulation.setup import SimulationOptions
from banditsim.online.timing import Arrivals, Delay
from banditsim.settings.parts import SHARED_BY_MONITORS, PartBuilder
from banditsim.settings.tables import Table, built, checked, hints_of, only, without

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

_PLAIN_KEYS = {"steps": int} | without(SimulationOptions.__annotations__, "bounds", "monitors", "estimators")
_WORLD_KEYS = {
    "world": Table,
    "shifts": list[Table],
    "returning": Table,
    "trend": Table,
    "weekly": Table,
    "available": float | list[float],
    "metrics": dict[str, Table],
}
SETTING_KEYS = {
    **_PLAIN_KEYS,
    **_WORLD_KEYS,
    **SHARED_BY_MONITORS,
    **dict.fromkeys(("agent", "clipping", "arrivals", "delay", "monitors", "warm_start"), Table),
    "processes": list[str],
}
_DATA_KEYS = {"data": str, "target": str, "context": str | list[str], "exclude": str | list[str], "decimal": str}
_SHIFT_KEYS = {"at": int, "over": int, "towards": dict[str, float], "rotate": bool, "scale": float, "world": Table}
_REMOTE = ("openml:", "river:")


def _built_world(kind: Callable[..., Any], table: Table, what: str, *leading: Any, prefix: str = "") -> worlds.World:
    """Its `noise` may be a table, which names a distribution."""
    ready = {}
    if isinstance(table.get("noise"), dict) and "noise" in hints_of(kind):
        noise = NOISES[check_choice("The name of the noise", str(table["noise"].get("name")), NOISES)]
        ready["noise"] = built(noise, without(table["noise"], "name"), "This noise")
    return built(kind, without(table, *ready), what, *leading, prefix=prefix, ready=ready)


def _as_typed(table: Table) -> Table:
    """A list of one name reads as on the command line, where "all", "none" and "a,b" have a meaning."""
    lists = only(table, "context", "exclude")
    return table | {key: names[0] for key, names in lists.items() if len(names) == 1}


@dataclass
class Builder(PartBuilder):
    """Settings that describe the same world share it, so that a data set is read once."""

    openml_server: str | None = None
    inputs: list[str] = field(default_factory=list)  # the files that were read
    _made: dict[str, Any] = field(default_factory=dict)

    def _once(self, description: object, make: Callable[[], Any]) -> Any:
        key = repr(description)
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _path(self, source: str) -> str:
        if source.lower().startswith(_REMOTE):
            return source
        path = source if self.folder is None else str(self.folder / source)
        self.inputs.append(path)
        return path

    def _log(self, table: Table, others: Mapping[str, Any], what: str) -> Any:
        """The log that a table names. Its keys are options of `read_log`, or among `others`."""
        from banditsim.data.logs.reading import read_log

        hints = without(hints_of(read_log, 1), "need_propensity", "allow_pending")
        checked(table, {"log": str, **hints, **others}, what)
        if "log" not in table:
            raise InputError(f"{what} needs log: the path of a bandit log.")
        reading = without(table, "log", *others)
        return self._once((table["log"], reading), lambda: read_log(self._path(table["log"]), **_as_typed(reading)))

    def _new_world(self, table: Table) -> worlds.World:
        if len(only(table, "name", "data", "log")) != 1:
            raise InputError("Give one of name (a world), data (a table to replay) and log (a log to imitate).")
        if "log" in table:
            fitting = without(hints_of(worlds.FromLog, 1), "context")  # here that names the log's columns
            return worlds.FromLog(self._log(table, fitting, "A world from a log"), **only(table, *fitting))
        if "data" in table:
            checked(table, _DATA_KEYS | hints_of(worlds.Classification.read, 1), "A data set")
            options = _as_typed(without(table, "data"))
            return worlds.Classification.read(self._path(table["data"]), openml_server=self.openml_server, **options)
        return self._named_world(str(table["name"]), without(table, "name"))

    def _named_world(self, name: str, options: Table) -> worlds.World:
        if ":" not in name:
            kind = WORLDS[check_choice("The world", name, WORLDS)]
            return _built_world(kind, options, f"The {name} world", prefix="" if self.folder else "--")
        if name.startswith(_REMOTE):
            advice = f'world.data = "{name}"' if self.folder else f"banditsim replay {name}"
            raise InputError(f"A data set is given as {advice}.")
        world = self.plugin(name, options)
        if not isinstance(world, worlds.World):
            raise InputError(f"{name} must be a world, or make one, such as banditsim.worlds.Function.")
        return world

    def base_world(self, table: Table) -> worlds.World:
        with self.inside("world"):
            return self._once(("world", sorted(table.items())), lambda: self._new_world(table))

    def _shifted(self, world: worlds.World, shift: Table) -> worlds.World:
        if not (only(shift, "world", "towards", "scale") or shift.get("rotate")):
            raise InputError("Say what changes: towards, rotate, scale or world.")
        if "world" in shift:
            world = self.base_world(shift["world"])
        if "towards" in shift:
            world = worlds.Shifted(world, shift["towards"])
        if "scale" in shift:
            world = worlds.Scaled(world, shift["scale"])
        return worlds.Rotated(world) if shift.get("rotate") else world

    def _shifts_in_order(self, table: Table) -> dict[str, Table]:
        """Each shift under its place in the file."""
        shifts = {f"shifts[{number}]": shift for number, shift in enumerate(table.get("shifts", ()), 1)}
        for place, shift in shifts.items():
            with self.inside(place):
                if "at" not in checked(shift, _SHIFT_KEYS, "A shift"):
                    raise InputError("A shift needs at: the step at which it starts.")
        return {place: shifts[place] for place in sorted(shifts, key=lambda place: shifts[place]["at"])}

    def _whole_world(self, table: Table) -> worlds.World:
        def wrapped(world: worlds.World, key: str, kind: Callable[..., worlds.World]) -> worlds.World:
            return _built_world(kind, table[key], key, world) if key in table else world

        shifts = self._shifts_in_order(table)
        latest = self.base_world(table["world"])
        world = wrapped(latest, "returning", worlds.Returning)
        for place, shift in shifts.items():
            with self.inside(place):
                latest = self._shifted(latest, shift)
                after = wrapped(latest, "returning", worlds.Returning)
                world = worlds.Drift(world, after, at=shift["at"], over=shift.get("over", 0))
        world = wrapped(world, "trend", worlds.Trend)
        world = wrapped(world, "weekly", worlds.Weekly)
        for name, options in table.get("metrics", {}).items():
            world = _built_world(worlds.WithMetric, options, f"metrics.{name}", world, name)
        return worlds.Restricted(world, table["available"]) if "available" in table else world

    def world_arguments(self, table: Table) -> Table:
        """The arguments of `simulate` that read files or draw rows, which is the slow part of building a setting."""
        parts = {key: table[key] for key in _WORLD_KEYS if key in table}
        arguments = {"world": self._once(parts, lambda: self._whole_world(parts))}
        if "warm_start" in table:
            with self.inside("warm_start"):
                arguments["warm_start"] = self._log(table["warm_start"], {}, "A warm start")
        return arguments

    def arguments(self, table: Table) -> Table:
        """The other arguments of `simulate`."""
        if "world" not in checked(table, SETTING_KEYS, "A setting"):
            raise InputError('world is missing. Add a line such as world = "cosine".')
        arguments = only(table, *_PLAIN_KEYS)
        with self.inside("agent"):
            arguments["agent"] = self.agent(table.get("agent", {}), table.get("clipping", {}))
        for name, kind in (("arrivals", Arrivals), ("delay", Delay)):
            if name in table:
                with self.inside(name):
                    arguments[name] = built(kind, table[name], name)
        if only(table, "monitors", *SHARED_BY_MONITORS):
            with self.inside("monitors"):
                arguments["monitors"] = self.monitors(table)
            horizon = max((getattr(each, "horizon", None) or 0 for each in arguments["monitors"]), default=0)
            if horizon:  # the run ends there, once the rewards of all those decisions are in
                arguments.setdefault("steps", 2 * horizon if only(table, "delay", "batch", "window") else horizon)
        if "processes" in table:
            with self.inside("processes"):
                arguments["processes"] = [self.plugin(name, {}, is_ready=callable) for name in table["processes"]]
        return arguments
