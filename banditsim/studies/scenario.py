"""Scenarios: a study, or a single run, written down in TOML or as the flags of a command."""

import functools
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from banditsim import limits
from banditsim.data.datasets.classification import expand_suite, is_suite
from banditsim.data.tables.text import open_text
from banditsim.errors import InputError, LimitError, near_miss
from banditsim.online.simulation.replicate import run_replications
from banditsim.studies.building import SETTING_KEYS, Builder, Table, checked, merged, spelled_out
from banditsim.studies.grid import CASE, Axis, Changes, Labels, Setting, axis_of, error_context, expand, label_of
from banditsim.studies.study import Study

GRID_REPLICATIONS, SUITE_REPLICATIONS = 100, 10
_DEEPEST = 20
_STUDY_KEYS: Table = {"title": str, "replications": int, "looks": int | list[int], "estimators": list[str]}
_STUDY_KEYS |= {"agents": list[Table], "grid": Table, "cases": dict[str, Table]}
_OUTER_KEYS = {*_STUDY_KEYS, *SETTING_KEYS} - {"seed", "clipping", "metrics", "available"}  # no table has these
_SUITE = "world.data"


@dataclass(frozen=True, repr=False)
class Scenario(Study):
    inputs: Sequence[str] = ()  # the files that it was read from

    @property
    def is_one_run(self) -> bool:
        return len(self.settings) == self.replications == 1


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.items() if isinstance(value, dict) else (("", item) for item in value)
    return any((left := levels - 1 - key.count(".")) < 0 or _is_deeper(item, left) for key, item in items)


def read_toml(path: str | Path) -> Table:
    try:
        with open_text(Path(path), str(path)) as file:
            text = file.read(limits.SCENARIO_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    limits.check_limit(f"Characters in {path}", len(text), limits.SCENARIO_CHARACTERS, "Is it a scenario file?")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    if _is_deeper(table, _DEEPEST):
        raise InputError(f"{path} nests its keys more than {_DEEPEST} deep, which no scenario does.")
    return table


def _leaves(table: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with its path. "a.b" in quotes is the same as a.b."""
    for name, value in table.items():
        inner = (*path, *name.split("."))
        yield from _leaves(value, inner) if isinstance(value, Mapping) else [(inner, value)]


def _axis(path: Sequence[str], values: Sequence[Any]) -> Axis:
    """A table goes by its label or its name, and then by the options that tell it from its namesakes."""

    def name(value: Any) -> Any:
        naming = [value[key] for key in ("label", "name", "data", "log") if isinstance(value, dict) and key in value]
        return label_of(naming[0] if naming else value)

    changes = [spelled_out(functools.reduce(lambda inner, key: {key: inner}, reversed(path), v)) for v in values]
    return axis_of(list(map(name, values)), changes, lambda at: _options(values[at]))


def _options(value: Any) -> Changes:
    return {key: item for key, item in value.items() if key not in ("name", "label")} if isinstance(value, dict) else {}


def _axes(study: Table) -> dict[str, Axis]:
    axes = {}
    if "agents" in study:
        axes["agent"] = _axis(["agent"], [{"name": "ucb"} | agent for agent in study["agents"]])
    for path, values in _leaves(study.get("grid", {})):
        if (axis := ".".join(path)) in axes:
            raise InputError(f"grid.{axis} varies what is varied already. Keep one list.")
        if not isinstance(values, list):
            raise InputError(f"grid.{axis} must be a list of values, not {values!r:.60}.")
        axes[axis] = _axis(path, values)
    if "cases" in study:
        axes[CASE] = [(name, spelled_out(changes)) for name, changes in study["cases"].items()]
    return axes


def _narrowed(axes: dict[str, Axis], flags: Table) -> dict[str, Axis]:
    """A flag replaces the axis that it would override. A flag that names one of the agents picks that one."""
    agent = flags.get("agent", {})
    if "name" in agent and "agent" in axes:
        points = [(label, change) for label, change in axes.pop("agent") if isinstance(change["agent"], dict)]
        if named := [point for point in points if agent["name"] in (point[0], point[1]["agent"].get("name"))]:
            axes = {"agent": named, **axes}
            del agent["name"]
    overridden = {path for path, _ in _leaves(flags)}
    return {
        axis: points
        for axis, points in axes.items()
        if axis == CASE or not overridden or not all({p for p, _ in _leaves(c)} <= overridden for _, c in points)
    }


def _check_places(table: Table) -> None:
    """The slips that TOML invites: a key of the whole file below a [table], and one of the whole study in the grid."""
    for key, value in table.items():
        if key in _STUDY_KEYS:
            raise InputError(f"{key} belongs to the whole study, so it cannot vary.")
        if key not in SETTING_KEYS and (advice := near_miss(key, _STUDY_KEYS | SETTING_KEYS)):
            raise InputError(f"There is no key {key!r}.{advice}")
        if isinstance(value, dict) and key != "metrics" and ":" not in str(value.get("name")):
            for inner in (inner for inner in value if inner in _OUTER_KEYS):
                advice = "If it is meant for the whole file, move it above the first [table]."
                raise InputError(f"{key} does not take {inner}. {advice}")


def _suite_axis(world: Table, builder: Builder) -> tuple[Axis, list[str]]:
    """The sets of an OpenML suite, by name. One that is past a limit is left out with a note, and the rest go on."""
    names, changes, notes = [], [], []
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
    study = {key: value for key, value in (table | flags).items() if key in _STUDY_KEYS and value is not None}
    study |= {"agents": spelled_out(study["agents"], "agents")} if "agents" in study else {}
    checked(study, _STUDY_KEYS, "A study")
    base, flags = (spelled_out({k: v for k, v in keys.items() if k not in _STUDY_KEYS}) for keys in (table, flags))
    for part in (base, flags):
        _check_places(part)
        checked(part, SETTING_KEYS, "A scenario")
    axes, notes = _narrowed(_axes(study), flags), list[str]()

    def combined(labels: Labels, changes: Sequence[Changes]) -> Table:
        wholes_first = sorted(zip(labels, changes, strict=True), key=lambda pair: (pair[0] == CASE, pair[0].count(".")))
        whole: Table = functools.reduce(merged, [*(change for _, change in wholes_first), flags], base)
        _check_places(whole)
        return whole

    def setting(labels: Labels, changes: Sequence[Changes]) -> Setting:
        whole = combined(labels, changes)
        return Setting.of(labels, builder.arguments(whole) | builder.world_arguments(whole))

    expand(axes, lambda *point: builder.arguments(combined(*point)))  # a slip is found before any data is fetched
    world = merged(base, flags).get("world", {})
    over_suite = is_suite(world.get("data")) and not {"world", _SUITE} & set(axes)
    if over_suite:
        sets, notes = _suite_axis(world, builder)
        axes, base["world"] = {_SUITE: sets, **axes}, world
        flags.pop("world", None)
    settings = expand(axes, setting)
    usual = SUITE_REPLICATIONS if over_suite else 1 if len(settings) == 1 else GRID_REPLICATIONS
    others = {key: study.get(key) for key in ("looks", "estimators", "title")}
    return Scenario(settings, study.get("replications", usual), **others, notes=notes, inputs=tuple(builder.inputs))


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
    table, flags = read_toml(path), dict(overrides or {})
    typed = [value for _, value in _leaves(flags) if isinstance(value, str)]
    with error_context(path):
        return scenario_of(table, flags, Builder(Path(path).parent, allow_plugins, typed, openml_server, [str(path)]))
