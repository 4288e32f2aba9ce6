"""One setting of a study, and the grid that makes many."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from banditsim import limits
from banditsim.agents.base import Agent
from banditsim.agents.clipping import Clipping
from banditsim.agents.loading import as_agent
from banditsim.errors import InputError, check_choice, near_miss
from banditsim.online.engine.config import Config
from banditsim.online.simulation import setup
from banditsim.online.timing import Timing
from banditsim.worlds.base import World

Changes = Mapping[str, Any]
Labels = dict[str, Any]  # for each axis, the label of one of its points
Axis = list[tuple[Any, Changes]]  # the label of each point, and what that point changes
Built = TypeVar("Built")

CASE = "case"
_RUN_OPTIONS = ("processes", "warm_start")  # what `simulate` takes beside the options of `setup.plan`
_KEYS = ("world", "agent", "clipping", "steps", *_RUN_OPTIONS, *setup.SimulationOptions.__annotations__)
_SELF_EXPLAINING = ("agent", "agent.name", "agent.model", "world", "world.name", "world.data", CASE)


@contextmanager
def error_context(place: object) -> Iterator[None]:
    """Say where the input was at fault."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise type(error)(f"{place}: {error}") from error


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
        world, agent, steps, clipping = (options.pop(name, None) for name in ("world", "agent", "steps", "clipping"))
        agent = as_agent("ucb" if agent is None else agent)
        if clipping is not None:
            agent = copy.copy(agent)
            agent.clipping = Clipping.of(clipping)
        cls(world, agent, 1, options).plan()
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
        names |= {} if self.options.get("warm_start") is None else {"warm_start": ["a log"]}
        plain = {"steps": self.steps, "model": label_of(self.agent.model)}
        return self.world.settings() | plain | config.settings() | timing.settings() | names

    def __repr__(self) -> str:
        return f"Setting({self.agent.name} on {self.world.name}, steps={self.steps}, labels={self.labels})"


def flattened(value: Any, name: str = "") -> dict[str, Any]:
    """Nested dicts as one, with keys such as "delay.mean"."""
    if not isinstance(value, Mapping) or not value:
        return {name: value} if name else {}
    return {key: item for part in value for key, item in flattened(value[part], f"{name}.{part}".lstrip(".")).items()}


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


def axis_of(names: Sequence[Any], changes: Sequence[Changes], options: Callable[[int], Changes] | None = None) -> Axis:
    """Points that share a name get the `options` in which they differ, and failing that a number."""
    _check_size(len(names))
    labels, namesakes = list(names), dict[str, list[int]]()
    for at, name in enumerate(names):
        namesakes.setdefault(str(name), []).append(at)
    for name, places in namesakes.items():
        tables = [{k: label_of(v) for k, v in options(at).items()} for at in places] if options and places[1:] else []
        for at, table in zip(places, tables, strict=False):
            own = {key: value for key, value in table.items() if any(other.get(key) != value for other in tables)}
            labels[at] = f"{name} {label_of(own)}" if own else labels[at]
    counts, seen = Counter(map(str, labels)), Counter[str]()
    for at, text in enumerate(map(str, list(labels))):
        seen[text] += 1
        labels[at] = labels[at] if counts[text] == 1 else f"{text} #{seen[text]}"
    return list(zip(labels, changes, strict=True))


def expand(axes: Mapping[str, Axis], build: Callable[[Labels, list[Changes]], Built]) -> list[Built]:
    """Build every combination of one point from each axis, from its labels and its changes in the order of the axes."""
    for axis in (axis for axis, points in axes.items() if not points):
        raise InputError(f"The grid has no values for {axis}.")
    _check_size(math.prod(map(len, axes.values())))
    built = []
    for points in itertools.product(*axes.values()):
        labels = dict(zip(axes, (label for label, _ in points), strict=True))
        with error_context(name_of(labels)):
            built.append(build(labels, [change for _, change in points]))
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
        axes[CASE] = list(cases.items())
    return expand(axes, lambda labels, some: Setting.of(labels, {k: c[k] for c in (base, *some) for k in c}))
