"""From a scenario's tables to worlds, agents and monitors."""

import inspect
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditsim import worlds
from banditsim.agents.base import AgentOptions
from banditsim.agents.clipping import Clipping
from banditsim.agents.loading import BUILT_IN, import_named, load_agent
from banditsim.errors import InputError, check_choice, listing
from banditsim.online import monitors
from banditsim.online.timing import Arrivals, Delay
from banditsim.studies.merging import merged
from banditsim.studies.settings import blaming

if TYPE_CHECKING:
    from banditsim.studies.schema import AgentTable, Cell, MonitorsTable, ShiftTable, WorldTable

WORLDS = {
    "cosine": worlds.Cosine,
    "regions": worlds.Regions,
    "sea": worlds.Sea,
    "linear": worlds.Linear,
    "clicks": worlds.Clicks,
}
_DATA_OPTIONS = ("target", "context", "order", "noise", "decimal")
_PLAIN = (
    *("steps", "seed", "level", "exploration", "variance", "sequence"),
    *("batch", "window", "default_reward", "stop_below", "stop_above"),
)


def _refuse_others(what: str, options: Collection[str], known: Collection[str], prefix: str = "") -> None:
    for name in (name for name in options if name not in known):
        raise InputError(f"{what} does not take {prefix}{name}. Its options are: {listing(known)}.")


def built_in_world(name: str, options: dict[str, Any], *, prefix: str = "") -> worlds.World:
    build = WORLDS[check_choice("The world", name, WORLDS)]
    _refuse_others(f"The {name} world", options, list(inspect.signature(build).parameters), prefix)
    return build(**options)


def _clipping(table: dict[str, Any]) -> Clipping:
    changes = {name: value for name, value in table.items() if name != "name"}
    if changes.get("budget") == "none":
        changes["budget"] = None
    return replace(Clipping.of(table.get("name", "default")), **changes)


@dataclass
class Builder:
    """Settings that describe the same world share it, so that a data set is read once."""

    folder: Path
    allow_plugins: bool
    typed: Collection[str]  # plug-ins that the user named on the command line
    openml_server: str | None
    inputs: list[str] = field(default_factory=list)
    _worlds: dict[str, worlds.World] = field(default_factory=dict)

    def _allow(self, name: str) -> None:
        if name in self.typed:
            return
        if not self.allow_plugins:
            raise InputError(
                f"{name} would run code. If you trust this file, add --allow-plugins (allow_plugins=True)."
            )
        if str(self.folder.absolute()) not in sys.path:
            sys.path.append(str(self.folder.absolute()))

    def _plugin(self, name: str, options: dict[str, Any], *, may_be_function: bool = False) -> Any:
        """The named object, or what the named class or function makes."""
        if ":" not in name:
            raise InputError(f"A plug-in is named as module:name, not {name!r}.")
        self._allow(name)
        found = import_named(name)
        if not isinstance(found, type) and (may_be_function or not callable(found)):
            return found
        try:
            return found(**options)
        except TypeError as error:
            raise InputError(f"Cannot build {name}: {error}.") from error

    def _data(self, source: str, options: dict[str, Any]) -> worlds.World:
        _refuse_others("A data set", options, _DATA_OPTIONS)
        if not source.lower().startswith(("openml:", "river:")):
            source = str(self.folder / source)
            self.inputs.append(source)
        if len(options.get("context", ())) == 1:  # "all", "none" or "a,b", as on the command line
            options["context"] = options["context"][0]
        return worlds.Classification.read(source, openml_server=self.openml_server, **options)

    def _new_world(self, table: "WorldTable") -> worlds.World:
        options = table.given("name", "data")
        if table.data is not None and table.name is None:
            return self._data(table.data, options)
        if table.name is None or table.data is not None:
            raise InputError("Give either the name of a world or the data to replay.")
        if ":" not in table.name:
            return built_in_world(table.name, options)
        if table.name.startswith(("openml:", "river:")):
            raise InputError(f'A data set is given as world.data = "{table.name}".')
        if not isinstance(world := self._plugin(table.name, options), worlds.World):
            raise InputError(f"{table.name} must be a world, or make one, such as banditsim.worlds.Function.")
        return world

    def _world(self, table: "WorldTable") -> worlds.World:
        if (key := repr(table)) not in self._worlds:
            with blaming("world"):
                self._worlds[key] = self._new_world(table)
        return self._worlds[key]

    def _after(self, before: worlds.World, shift: "ShiftTable") -> worlds.World:
        if shift.world is None and shift.towards is None and not shift.rotate:
            raise InputError("Say what changes: towards, rotate or world.")
        after = before if shift.world is None else self._world(shift.world)
        after = after if shift.towards is None else worlds.Shifted(after, shift.towards)
        return worlds.Rotated(after) if shift.rotate else after

    def _shifting_world(self, cell: "Cell") -> worlds.World:
        if (key := repr((cell.world, cell.shifts))) not in self._worlds:
            world = latest = self._world(cell.world)
            for number, shift in sorted(enumerate(cell.shifts, 1), key=lambda pair: pair[1].at):
                with blaming(f"shifts[{number}]"):
                    latest = self._after(latest, shift)
                    world = worlds.Drift(world, latest, at=shift.at, over=shift.over)
            self._worlds[key] = world
        return self._worlds[key]

    def _agent(self, table: "AgentTable | None", clipping: dict[str, Any]) -> Any:
        name, options = ("ucb", {}) if table is None else (table.name, table.given("name", "label"))
        if name in BUILT_IN:
            own = BUILT_IN[name].parameter  # type: ignore[attr-defined]
            _refuse_others(name, options, (own, *AgentOptions.__annotations__))
        elif ":" in name:
            self._allow(name)
        if "clipping" in options:
            clipping = merged(clipping, options["clipping"].given(), "clipping")
        if clipping or "clipping" in options:
            with blaming("clipping"):
                options["clipping"] = _clipping(clipping)
        if "model" in options:
            options["model"] = self._plugin(options["model"], {})
        return load_agent(name, **options)

    def _monitors(self, table: "MonitorsTable") -> list[Any]:
        found: list[Any] = [self._plugin(name, {}, may_be_function=True) for name in table.plugins]
        comparing = table.given("plugins", "precision", "baseline", "drift")
        if table.precision is not None:
            found.append(monitors.Precision(table.precision))
        if table.baseline is not None:
            if not isinstance(table.baseline, str | int | float):
                raise InputError(f"baseline must be the label of an action, not {table.baseline!r}.")
            found.append(monitors.Baseline(table.baseline, **comparing))
        elif comparing:
            raise InputError("margin and share need a baseline: the action to beat.")
        return [*found, monitors.Drift()] if table.drift else found

    def choices(self, cell: "Cell") -> dict[str, Any]:
        """The arguments of `simulate`."""
        choices = {name: value for name, value in cell.given().items() if name in _PLAIN}
        with blaming("agent"):
            choices["agent"] = self._agent(cell.agent, cell.clipping.given() if cell.clipping else {})
        for name, kind in (("arrivals", Arrivals), ("delay", Delay)):
            if table := getattr(cell, name):
                with blaming(name):
                    choices[name] = kind(**table.given())
        if cell.monitors:
            with blaming("monitors"):
                choices["monitors"] = self._monitors(cell.monitors)
        return choices | {"world": self._shifting_world(cell)}
