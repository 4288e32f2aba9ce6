"""One setting of a study, and the grid that makes many."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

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
Axes = dict[str, list[tuple[Any, Changes]]]  # for each axis, the label of each of its points and what that changes

CASE = "case"
_KEYS = ("world", "agent", "clipping", "steps", *setup.SimulationOptions.__annotations__)


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Say where the input was at fault."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise type(error)(f"{place}: {error}") from error


def name_of(labels: Mapping[str, Any]) -> str:
    """Words stand alone; a number needs its axis."""
    plain = ("agent", "world", CASE)
    return ", ".join(str(label) if axis in plain else f"{axis} {label}" for axis, label in labels.items())


@dataclass(frozen=True)
class Setting:
    """The arguments of one `simulate`, and where they stand on the grid."""

    world: World
    agent: Agent
    steps: int
    options: dict[str, Any]
    labels: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, labels: dict[str, Any], choices: Changes) -> "Setting":
        options = {check_choice("An option", name, _KEYS): value for name, value in choices.items()}
        world, agent, steps, clipping = (options.pop(name, None) for name in ("world", "agent", "steps", "clipping"))
        agent = as_agent("ucb" if agent is None else agent)
        if clipping is not None:
            agent = copy.copy(agent)
            agent.clipping = Clipping.of(clipping)
        setup.plan(world, agent, **options)
        return cls(world, agent, setup.check_steps(world, steps), options, labels)

    @property
    def name(self) -> str:
        return name_of(self.labels)

    def plan(self) -> tuple[Config, Timing]:
        return setup.plan(self.world, self.agent, **self.options)

    def describe(self) -> dict[str, object]:
        design, timing = self.plan()
        return self.world.settings() | {"steps": self.steps} | design.settings() | timing.settings()


def label_of(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return " ".join(f"{name}={label_of(item)}" for name, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return " + ".join(str(label_of(item)) for item in value) or "none"
    if hasattr(value, "item"):
        return value.item()
    return "none" if value is None else getattr(value, "name", None) or getattr(value, "__name__", None) or str(value)


def _check_size(count: int) -> None:
    limits.check_limit("Settings in the grid", count, limits.GRID_CELLS, "Take fewer values, or split the study.")


def labelled(labels: Sequence[Any], changes: Sequence[Changes]) -> list[tuple[Any, Changes]]:
    """Points that would share a label are numbered."""
    _check_size(len(labels))
    texts = list(map(str, labels))
    return [
        (label if texts.count(text) == 1 else f"{text} #{texts[: at + 1].count(text)}", change)
        for at, (label, text, change) in enumerate(zip(labels, texts, changes, strict=True))
    ]


def cells(axes: Axes) -> Iterator[tuple[dict[str, Any], list[Changes]]]:
    """Every combination of one point from each axis: its labels, and its changes in the order of the axes."""
    for axis in (axis for axis, points in axes.items() if not points):
        raise InputError(f"The grid has no values for {axis}.")
    _check_size(math.prod(map(len, axes.values())))
    for points in itertools.product(*axes.values()):
        yield dict(zip(axes, (label for label, _ in points), strict=True)), [change for _, change in points]


def _axis(name: str, values: Any) -> list[tuple[Any, Changes]]:
    if name not in _KEYS:
        advice = near_miss(name, _KEYS) or " To change several options together, use cases=."
        raise InputError(f"The grid cannot vary {name!r}.{advice}")
    if isinstance(values, Mapping):
        return labelled(list(values), [{name: value} for value in values.values()])
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise InputError(f"The grid needs a list of values for {name}, or a dict that names them, not {values!r}.")
    _check_size(len(values))
    return labelled(list(map(label_of, values)), [{name: value} for value in values])


def expand(base: Changes, grid: Mapping[str, Any] | None, cases: Mapping[str, Changes] | None) -> list[Setting]:
    if not isinstance(grid or {}, Mapping):
        raise InputError("grid must be a dict from options to their values, such as {'agent': ['ucb', 'ts']}.")
    axes = {name: _axis(name, values) for name, values in (grid or {}).items()}
    if cases is not None:
        if not isinstance(cases, Mapping) or not all(isinstance(case, Mapping) for case in cases.values()):
            raise InputError("cases must be a dict from names to dicts of options.")
        axes[CASE] = list(cases.items())
    settings = []
    for labels, changes in cells(axes):
        with blaming(name_of(labels)):
            settings.append(Setting.of(labels, {k: v for change in (base, *changes) for k, v in change.items()}))
    return settings
