"""Scenario files: a study, or a single run, written down in TOML."""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from banditsim import limits
from banditsim.data.tables.text import open_text
from banditsim.errors import InputError
from banditsim.studies.building import Builder
from banditsim.studies.merging import leaves, merged, nested, spelled_out
from banditsim.studies.schema import STUDY_KEYS, Cell, Whole, validated
from banditsim.studies.settings import CASE, Axes, Changes, Setting, blaming, cells, label_of, labelled, name_of
from banditsim.studies.study import Study

GRID_REPLICATIONS = 100
_DEEPEST = 20


@dataclass(frozen=True)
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


def _parse(path: Path) -> dict[str, Any]:
    try:
        with open_text(path, str(path)) as file:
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


def _label(value: Any) -> Any:
    """A table goes by its label, or by its name followed by its options."""
    if not isinstance(value, dict):
        return label_of(value)
    rest = {key: item for key, item in value.items() if key not in ("name", "data")}
    words = [value.get("name") or value.get("data"), rest and label_of(rest)]
    return str(value.get("label") or " ".join(str(word) for word in words if word) or "none")


def _agent_axis(agents: list[dict[str, Any]]) -> list[tuple[Any, Changes]]:
    """Options are left out of the labels where the names tell the agents apart."""
    names = [str(agent.get("label") or agent.get("name", "ucb")) for agent in agents]
    labels = names if len(set(names)) == len(names) else list(map(_label, agents))
    return labelled(labels, [{"agent": {"name": "ucb"} | agent} for agent in agents])


def _axes(whole: Whole) -> Axes:
    axes: Axes = {} if whole.agents is None else {"agent": _agent_axis(whole.agents)}
    for path, values in leaves(whole.grid):
        if (axis := ".".join(path)) in axes:
            raise InputError(f"grid.{axis} varies what is varied already. Keep one list.")
        if not isinstance(values, list):
            raise InputError(f"grid.{axis} must be a list of values, not {values!r:.60}.")
        axes[axis] = labelled(list(map(_label, values)), [nested(path, value) for value in values])
    if whole.cases is not None:
        axes[CASE] = [(name, spelled_out(changes)) for name, changes in whole.cases.items()]
    return axes


def _narrowed(axes: Axes, flags: dict[str, Any]) -> Axes:
    """A flag replaces the axis that it would override. A flag that names one of the agents picks that one."""
    agent = flags.get("agent", {})
    if "name" in agent and "agent" in axes:
        points = axes.pop("agent")
        named = [(label, change) for label, change in points if agent["name"] in (label, _agent_name(change))]
        if named:
            axes = {"agent": named, **axes}
            del agent["name"]
    overridden = {path for path, _ in leaves(flags)}
    return {
        axis: points
        for axis, points in axes.items()
        if axis == CASE or not overridden or not all({p for p, _ in leaves(c)} <= overridden for _, c in points)
    }


def _agent_name(change: Changes) -> Any:
    return change["agent"].get("name") if isinstance(change["agent"], dict) else None


def _settings(base: dict[str, Any], axes: Axes, flags: dict[str, Any], builder: Builder) -> list[Setting]:
    """All cells are checked before any is built, so that a slip is found before data is fetched."""
    if "world" in base:
        validated(Cell, base)
    checked = []
    for labels, changes in cells(axes):
        wholes_first = sorted(zip(labels, changes, strict=True), key=lambda pair: (pair[0] == CASE, pair[0].count(".")))
        table = functools.reduce(merged, [base, *(change for _, change in wholes_first), flags])
        with blaming(labels and f"with {name_of(labels)}"):
            checked.append((labels, validated(Cell, table)))
    settings = []
    for labels, cell in checked:
        with blaming(labels and f"with {name_of(labels)}"):
            settings.append(Setting.of(labels, builder.choices(cell)))
    return settings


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
    """
    path = Path(path)
    table, flags = _parse(path), dict(overrides or {})
    study_keys = {key: value for key, value in (table | flags).items() if key in STUDY_KEYS}
    with blaming(path):
        if "agents" in study_keys:
            study_keys["agents"] = spelled_out(study_keys["agents"], "agents")
        whole = validated(Whole, study_keys)
        base, flags = (spelled_out({k: v for k, v in keys.items() if k not in STUDY_KEYS}) for keys in (table, flags))
        typed = [value for _, value in leaves(flags) if isinstance(value, str)]
        builder = Builder(path.parent, allow_plugins, typed, openml_server)
        settings = _settings(base, _narrowed(_axes(whole), flags), flags, builder)
        usual = 1 if len(settings) == 1 else GRID_REPLICATIONS
        replications = usual if whole.replications is None else whole.replications
        inputs = (str(path), *builder.inputs)
        return Scenario(settings, replications, whole.looks, whole.estimators, whole.title, inputs)
