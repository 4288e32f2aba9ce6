"""One setting of a study, and the grid that makes many."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from banditsim import limits
from banditsim.agents.base import Agent
from banditsim.agents.clipping import Clipping
from banditsim.agents.loading import as_agent
from banditsim.errors import InputError, check_choice, error_context, near_miss
from banditsim.online.engine.config import Config
from banditsim.online.simulation import setup
from banditsim.online.timing import Timing
from banditsim.worlds.base import World

Changes = Mapping[str, Any]
Labels = dict[str, Any]  # for each axis, the label of one of its points
Built = TypeVar("Built")

CASE = "case"
_RUN_OPTIONS = ("processes", "warm_start")  # what `simulate` takes beside the options of `setup.plan`
_KEYS = ("world", "agent", "clipping", "steps", *_RUN_OPTIONS, *setup.SimulationOptions.__annotations__)
_SELF_EXPLAINING = ("agent", "agent.name", "agent.model", "world", "world.name", "world.data", CASE)


class Point(NamedTuple):
    """One value of an axis of the grid."""

    label: Any
    changes: Changes


Axis = list[Point]


def name_of(labels: Labels) -> str:
    """The name of an agent or a world stands alone; any other label needs its axis."""
    return ", ".join(str(label) if axis in _SELF_EXPLAINING else f"{axis} {label}" for axis, label in labels.items())


@dataclass(frozen=True, eq=False)
class Setting:
    """The arguments of one `simulate`, and where they stand on the grid."""

    world: World
    agent: Agent
    steps: int
    options: dict[str, Any]
    labels: Labels = field(default_factory=dict)

    @classmethod
    def of(cls, labels: Labels, arguments: Changes) -> "Setting":
        options = {check_choice("An option", name, _KEYS): value for name, value in arguments.items()}
        world = options.pop("world", None)
        agent = options.pop("agent", None)
        steps = options.pop("steps", None)
        clipping = options.pop("clipping", None)
        agent = as_agent("ucb" if agent is None else agent)
        if clipping is not None:
            agent = copy.copy(agent)
            agent.clipping = Clipping.of(clipping)
        cls(world, agent, 1, options).plan()  # refuses bad options, and anything that is not a world
        return cls(world, agent, setup.check_steps(world, steps), options, labels)

    @property
    def name(self) -> str:
        return name_of(self.labels)

    def plan(self) -> tuple[Config, Timing]:
        options = {name: value for name, value in self.options.items() if name not in _RUN_OPTIONS}
        return setup.plan(self.world, self.agent, **options)

    def describe(self) -> dict[str, object]:
        """Plain values, for a report and a checkpoint. Users' code appears by name."""
        config, timing = self.plan()
        code = {"monitors": config.monitors, "processes": self.options.get("processes")}
        names = {key: [label_of(part) for part in parts] for key, parts in code.items() if parts}
        if self.options.get("warm_start") is not None:
            names["warm_start"] = ["a log"]
        plain = {"steps": self.steps, "model": label_of(self.agent.model)}
        return self.world.settings() | plain | config.settings() | timing.settings() | names

    def __repr__(self) -> str:
        return f"Setting({self.agent.name} on {self.world.name}, steps={self.steps}, labels={self.labels})"


def flattened(value: Any, name: str = "") -> dict[str, Any]:
    """Nested dicts as one, with keys such as "delay.mean"."""
    if not isinstance(value, Mapping) or not value:
        return {name: value} if name else {}
    flat: dict[str, Any] = {}
    for key, inner in value.items():
        flat |= flattened(inner, f"{name}.{key}" if name else str(key))
    return flat


def label_of(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return " ".join(f"{name}={label_of(item)}" for name, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return " + ".join(str(label_of(item)) for item in value) or "none"
    if hasattr(value, "item"):
        return value.item()
    if value is None:
        return "none"
    text = str(getattr(value, "name", None) or getattr(value, "__name__", None) or value)
    return type(value).__name__ if " at 0x" in text else text


def _options_of(value: Any) -> Changes:
    if isinstance(value, Agent):
        options = Config.of(value).settings() | {"model": value.model}
        return flattened(options)
    return flattened(value.settings()) if isinstance(value, World) else getattr(value, "__dict__", {})


def _check_size(count: int) -> None:
    limits.check_limit("Settings in the grid", count, limits.GRID_CELLS, "Take fewer values, or split the study.")


def _told_apart(name: str, tables: Sequence[Changes]) -> list[str]:
    """For points with one name: that name, followed by the options in which each differs from another."""
    labelled = [{key: label_of(value) for key, value in table.items()} for table in tables]
    labels = []
    for table in labelled:
        own = {key: value for key, value in table.items() if any(other.get(key) != value for other in labelled)}
        labels.append(f"{name} {label_of(own)}" if own else name)
    return labels


def _numbered(labels: Sequence[Any]) -> list[Any]:
    counts = Counter(map(str, labels))
    seen = Counter[str]()
    numbered = []
    for label in labels:
        seen[str(label)] += 1
        numbered.append(label if counts[str(label)] == 1 else f"{label} #{seen[str(label)]}")
    return numbered


def axis_of(names: Sequence[Any], changes: Sequence[Changes], options: Callable[[int], Changes] | None = None) -> Axis:
    """Points that share a name get the `options` in which they differ, and failing that a number."""
    _check_size(len(names))
    namesakes: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        namesakes.setdefault(str(name), []).append(at)
    labels = list(names)
    for name, places in namesakes.items():
        if options is not None and len(places) > 1:
            for at, label in zip(places, _told_apart(name, [options(at) for at in places]), strict=True):
                labels[at] = label
    return [Point(label, change) for label, change in zip(_numbered(labels), changes, strict=True)]


def expand(axes: Mapping[str, Axis], build: Callable[[Labels, list[Changes]], Built]) -> list[Built]:
    """Build every combination of one point from each axis, from its labels and its changes in the order of the axes."""
    for axis, values in axes.items():
        if not values:
            raise InputError(f"The grid has no values for {axis}.")
    _check_size(math.prod(map(len, axes.values())))
    built = []
    for points in itertools.product(*axes.values()):
        labels = {axis: point.label for axis, point in zip(axes, points, strict=True)}
        with error_context(name_of(labels)):
            built.append(build(labels, [point.changes for point in points]))
    return built


def _axis(name: str, values: Any) -> Axis:
    if name not in _KEYS or name == "estimators":
        advice = near_miss(name, set(_KEYS) - {"estimators"}) or " To change several options together, use cases=."
        raise InputError(f"The grid cannot vary {name!r}.{advice}")
    if isinstance(values, Mapping):
        return axis_of(list(values), [{name: value} for value in values.values()])
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise InputError(f"The grid needs a list of values for {name}, or a dict that names them, not {values!r}.")
    _check_size(len(values))
    values = list(values)
    return axis_of(list(map(label_of, values)), [{name: value} for value in values], lambda at: _options_of(values[at]))


def settings_of(base: Changes, grid: Mapping[str, Any] | None, cases: Mapping[str, Changes] | None) -> list[Setting]:
    """The settings that the arguments of `replicate` describe."""
    if not isinstance(grid or {}, Mapping):
        raise InputError("grid must be a dict from options to their values, such as {'agent': ['ucb', 'ts']}.")
    axes = {name: _axis(name, values) for name, values in (grid or {}).items()}
    if cases is not None:
        if not isinstance(cases, Mapping) or not all(isinstance(case, Mapping) for case in cases.values()):
            raise InputError("cases must be a dict from names to dicts of options.")
        axes[CASE] = [Point(name, changes) for name, changes in cases.items()]

    def setting(labels: Labels, changes: Sequence[Changes]) -> Setting:
        arguments = dict(base)
        for change in changes:
            arguments.update(change)
        return Setting.of(labels, arguments)

    return expand(axes, setting)
