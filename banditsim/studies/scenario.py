"""Scenarios: a study, or a single run, written down in TOML or as the flags of a command."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from banditsim.data.datasets.classification import expand_suite, is_suite
from banditsim.errors import InputError, LimitError, error_context, near_miss
from banditsim.online.simulation.replicate import run_replications
from banditsim.settings.tables import Table, checked, merged, only, read_toml, spelled_out, without
from banditsim.studies.building import SETTING_KEYS, Builder
from banditsim.studies.grid import CASE, Axis, Changes, Labels, Point, Setting, axis_of, expand, label_of
from banditsim.studies.study import Study

GRID_REPLICATIONS = 100
SUITE_REPLICATIONS = 10

_STUDY_KEYS: Table = {
    "title": str,
    "replications": int,
    "looks": int | list[int],
    "estimators": list[str],
    "agents": list[Table],
    "grid": Table,
    "cases": dict[str, Table],
}
_ALSO_IN_TABLES = {"seed", "clipping", "metrics", "available", "horizon", "control"}
_OUTER_KEYS = {*_STUDY_KEYS, *SETTING_KEYS} - _ALSO_IN_TABLES
_SUITE = "world.data"


@dataclass(frozen=True, repr=False)
class Scenario(Study):
    inputs: Sequence[str] = ()  # the files that it was read from

    @property
    def is_one_run(self) -> bool:
        return len(self.settings) == self.replications == 1


def _leaves(table: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with its path. "a.b" in quotes is the same as a.b."""
    for name, value in table.items():
        inner = (*path, *name.split("."))
        if isinstance(value, Mapping):
            yield from _leaves(value, inner)
        else:
            yield inner, value


def _paths(table: Mapping[str, Any]) -> set[tuple[str, ...]]:
    return {path for path, _ in _leaves(table)}


def _nested(path: Sequence[str], value: Any) -> Any:
    for key in reversed(path):
        value = {key: value}
    return value


def _name_of(value: Any) -> Any:
    if isinstance(value, dict):
        for key in ("label", "name", "data", "log"):
            if key in value:
                return label_of(value[key])
    return label_of(value)


def _axis(path: Sequence[str], values: Sequence[Any]) -> Axis:
    """A table goes by its label or its name, and then by the options that tell it from its namesakes."""

    def options(at: int) -> Changes:
        return without(values[at], "name", "label") if isinstance(values[at], dict) else {}

    changes = [spelled_out(_nested(path, value)) for value in values]
    return axis_of(list(map(_name_of, values)), changes, options)


def _axes(study: Table) -> dict[str, Axis]:
    axes = {}
    if "agents" in study:
        axes["agent"] = _axis(["agent"], [{"name": "ucb"} | agent for agent in study["agents"]])
    for path, values in _leaves(study.get("grid", {})):
        axis = ".".join(path)
        if axis in axes:
            raise InputError(f"grid.{axis} varies what is varied already. Keep one list.")
        if not isinstance(values, list):
            raise InputError(f"grid.{axis} must be a list of values, not {values!r:.60}.")
        axes[axis] = _axis(path, values)
    if "cases" in study:
        axes[CASE] = [Point(name, spelled_out(changes)) for name, changes in study["cases"].items()]
    return axes


def _is_agent(point: Point, name: str) -> bool:
    agent = point.changes["agent"]
    return isinstance(agent, dict) and name in (point.label, agent.get("name"))


def _narrowed(axes: dict[str, Axis], flags: Table) -> dict[str, Axis]:
    """A flag replaces the axis that it would override. A flag that names one of the agents picks that one."""
    agent = flags.get("agent", {})
    if "name" in agent and "agent" in axes:
        named = [point for point in axes.pop("agent") if _is_agent(point, agent["name"])]
        if named:
            axes = {"agent": named, **axes}
            del agent["name"]
    overridden = _paths(flags)

    def is_overridden(points: Axis) -> bool:
        return bool(overridden) and all(_paths(point.changes) <= overridden for point in points)

    return {axis: points for axis, points in axes.items() if axis == CASE or not is_overridden(points)}


def _check_places(table: Table) -> None:
    """The slips that TOML invites: a key of the whole file below a [table], and one of the whole study in the grid."""
    for key, value in table.items():
        if key in _STUDY_KEYS:
            raise InputError(f"{key} belongs to the whole study, so it cannot vary.")
        if key not in SETTING_KEYS and (advice := near_miss(key, _STUDY_KEYS | SETTING_KEYS)):
            raise InputError(f"There is no key {key!r}.{advice}")
        if not isinstance(value, dict) or key == "metrics" or ":" in str(value.get("name")):
            continue  # the keys of metrics and of plug-ins are the user's own
        misplaced = [inner for inner in value if inner in _OUTER_KEYS]
        if misplaced:
            advice = "If it is meant for the whole file, move it above the first [table]."
            raise InputError(f"{key} does not take {misplaced[0]}. {advice}")


def _setting_keys(table: Table) -> Table:
    setting = spelled_out(without(table, *_STUDY_KEYS))
    _check_places(setting)
    return checked(setting, SETTING_KEYS, "A scenario")


def _study_keys(table: Table) -> Table:
    study = {key: value for key, value in only(table, *_STUDY_KEYS).items() if value is not None}
    if "agents" in study:
        study["agents"] = spelled_out(study["agents"], "agents")
    return checked(study, _STUDY_KEYS, "A study")


def _suite_axis(world: Table, builder: Builder) -> tuple[Axis, list[str]]:
    """The sets of an OpenML suite, by name. One that is past a limit is left out with a note, and the rest go on."""
    names = []
    changes = []
    notes = []
    for source in expand_suite(world["data"], openml_server=builder.openml_server):
        try:
            member = builder.base_world(world | {"data": source})
            run_replications(member, "ucb", range(1), steps=1)
        except LimitError as error:
            notes.append(f"{source} is left out. {error}")
        else:
            names.append(member.name)
            changes.append({"world": {"data": source}})
    if not names:
        raise InputError(f"{world['data']} has no set that can be replayed. {' '.join(notes[:3])}")
    return axis_of(names, changes), notes


def scenario_of(table: Table, flags: Table, builder: Builder) -> Scenario:
    """The study that a table describes, with `flags` laid over it."""
    study = _study_keys(table | flags)
    base = _setting_keys(table)
    flags = _setting_keys(flags)
    axes = _narrowed(_axes(study), flags)

    def combined(labels: Labels, changes: Sequence[Changes]) -> Table:
        """Whole tables go on first, then single keys in them, then the case, and last the flags."""
        by_axis = dict(zip(labels, changes, strict=True))
        order = sorted(by_axis, key=lambda axis: (axis == CASE, axis.count(".")))
        whole: Table = functools.reduce(merged, [*(by_axis[axis] for axis in order), flags], base)
        _check_places(whole)
        return whole

    def setting(labels: Labels, changes: Sequence[Changes]) -> Setting:
        whole = combined(labels, changes)
        return Setting.of(labels, builder.arguments(whole) | builder.world_arguments(whole))

    expand(axes, lambda labels, changes: builder.arguments(combined(labels, changes)))  # before any data is fetched
    notes: list[str] = []
    world = merged(base, flags).get("world", {})
    over_suite = is_suite(world.get("data")) and not only(axes, "world", _SUITE)
    if over_suite:
        sets, notes = _suite_axis(world, builder)
        axes = {_SUITE: sets, **axes}
        base["world"] = world
        flags.pop("world", None)
    settings = expand(axes, setting)
    usual = GRID_REPLICATIONS if len(settings) > 1 else 1
    return Scenario(
        settings,
        replications=study.get("replications", SUITE_REPLICATIONS if over_suite else usual),
        looks=study.get("looks"),
        estimators=study.get("estimators"),
        title=study.get("title"),
        notes=notes,
        inputs=tuple(builder.inputs),
    )


def read_scenario(
    path: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    allow_plugins: bool = False,
    openml_server: str | None = None,
) -> Scenario:
    """Read and check a scenario file. `.run()` then runs it, with the options of `replicate`.

    overrides: keys, nested as in the file, that replace the file's.
    allow_plugins: let the file import code by naming module:name.

    >>> read_scenario("scenarios/compare_agents.toml", {"steps": 500}).run(jobs=2)  # doctest: +SKIP
    """
    table = read_toml(path)
    flags = dict(overrides or {})
    typed = [value for _, value in _leaves(flags) if isinstance(value, str)]
    builder = Builder(Path(path).parent, allow_plugins, typed, openml_server, inputs=[str(path)])
    with error_context(path):
        return scenario_of(table, flags, builder)
