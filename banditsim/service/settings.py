"""The file that describes a served experiment: starting from it, and what a restart may change."""

import json
import logging
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from banditsim.errors import InputError, StorageError, listing, near_miss
from banditsim.online.live.decisions import action_labels
from banditsim.online.live.experiment import CANDIDATES, Experiment
from banditsim.service.folder import StateFolder
from banditsim.settings.parts import SHARED_BY_MONITORS, PartBuilder
from banditsim.settings.tables import Table, checked, only, read_toml, spelled_out, without

_OF_EXPERIMENT = {  # these go to `Experiment` as they are
    "default_reward": float,
    "backlog": int,
    "bounds": Any,
    "sticky": bool,
    "stop_below": float,
    "stop_above": float,
    "seed": int,
    "level": float,
    "sequence": str,
    "sync": bool,
}
_KEYS = {
    "actions": Any,
    "retired": list[Any],
    "title": str,
    "outcome": str,
    "agent": Table,
    "clipping": Table,
    "monitors": Table,
    "features": Any,
    "window": Any,
    "warm_start": str,
    **SHARED_BY_MONITORS,
    **_OF_EXPERIMENT,
}
_USERS_OWN = ("actions", "features", "warm_start")  # whose keys and values are not ours to spell out
_MAY_CHANGE = ("title", "outcome", "sync", "actions", "retired", "warm_start")
_OF_WINDOW = ("window", "default_reward")
_SPANS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def open_experiment(file: Path, state: Path, *, allow_plugins: bool = False) -> Experiment:
    """Start the experiment that the file describes, or go on with the one in the folder."""
    written = read_toml(file)
    folder = StateFolder(state)
    try:
        table = _checked(spelled_out(written) | only(written, *_USERS_OWN))
        builder = PartBuilder(file.parent, allow_plugins)
        code = {
            "agent": builder.agent(table.get("agent", {}), table.get("clipping", {})),
            "monitors": builder.monitors(table),
        }
        settings = json.loads(json.dumps(table, default=str))
        with folder.private():
            is_new = not folder.has_experiment
            experiment = _start(table, file, folder, code) if is_new else _resume(settings, folder, code)
    except StorageError:
        raise
    except InputError as error:
        raise type(error)(f"{file}: {error}") from error
    if settings != folder.stored_settings():
        folder.store_settings(settings)
    experiment.title = table.get("title", experiment.title)
    experiment.outcome_name = table.get("outcome")
    return experiment


def _checked(table: Table) -> Table:
    checked(table, _KEYS, "A served experiment")
    for key, text in only(table, "title", "outcome").items():
        if not text.strip():
            raise InputError(f"{key} is empty. Give it some words, or leave the line out.")
    in_both = [action for action in _catalogue(table) if action in table.get("retired", ())]
    if in_both:
        raise InputError(f"{listing(in_both)} cannot be in both actions and retired. Take it out of one.")
    return table


def _start(table: Table, file: Path, folder: StateFolder, code: dict[str, Any]) -> Experiment:
    options = only(table, *_OF_EXPERIMENT) | code
    options["actions"] = table.get("actions", CANDIDATES)
    options["window"] = _window(table.get("window"))
    options["features"] = _features(table.get("features"))
    if "warm_start" in table:
        from banditsim.data.logs.reading import read_log

        options["warm_start"] = read_log(file.parent / table["warm_start"], context="all", need_propensity=False)
    return Experiment(**options, journal=folder.journal, log=folder.log)


def _resume(settings: Table, folder: StateFolder, code: dict[str, Any]) -> Experiment:
    before = folder.stored_settings()
    if before is None:
        before = settings
    _refuse_new_design(before, settings, folder)
    with folder.recovering():
        experiment = Experiment.recover(folder.journal, **code, sync=settings.get("sync", False))
    try:
        _refuse_lost_actions(experiment, before, settings)
        if "window" in settings:
            experiment.set_window(_window(settings["window"]), settings.get("default_reward"))
        _update_actions(experiment, before, settings)
    except BaseException:
        experiment.close()
        raise
    return experiment


def _refuse_new_design(before: Table, settings: Table, folder: StateFolder) -> None:
    adds_window = "window" in settings and "window" not in before
    fixed = without(before | settings, *_MAY_CHANGE, *(_OF_WINDOW if adds_window else ()))
    changed = [key for key in fixed if before.get(key) != settings.get(key)]
    if ("actions" in before) != ("actions" in settings):
        changed.append("actions")
    if changed:
        raise InputError(
            f"{listing(changed)} changed since the experiment in {folder.path} began, and its intervals rest on that. "
            f"Restore the file ({folder.settings} has the settings), or start anew with another --state."
        )


def _refuse_lost_actions(experiment: Experiment, before: Table, settings: Table) -> None:
    """Retiring is for good, so a slip of the pen must not do it."""
    listed = _catalogue(settings)
    retired = settings.get("retired", [])
    earlier = _catalogue(before)
    lost = [
        action for action in experiment.on_offer if action in earlier and action not in listed and action not in retired
    ]
    if lost:
        new = [action for action in listed if action not in experiment.actions]
        is_misspelt = any(near_miss(action, lost) for action in new)
        raise InputError(
            f"actions no longer lists {listing(map(repr, lost))}, which the experiment has on offer."
            + (f" Is one of these new names misspelt: {listing(map(repr, new))}?" if is_misspelt else "")
            + f" List it again or, to stop offering it for good, add the line retired = {json.dumps(retired + lost)}."
        )


def _update_actions(experiment: Experiment, before: Table, settings: Table) -> None:
    earlier = _catalogue(before)
    gone = set(experiment.actions) - set(experiment.on_offer)
    for action, features in _catalogue(settings).items():
        if action in gone:
            logging.getLogger("banditsim").warning(
                "Warning: %r is listed in actions, but was retired for good. To offer it again, rename it.", action
            )
        elif action not in earlier or features != earlier[action]:
            experiment.add_action(action, features, allow_repeat=True)
    for action in settings.get("retired", ()):
        if action in experiment.on_offer:
            experiment.retire_action(action)


def _catalogue(settings: Table) -> dict[Any, Any]:
    """Each action's features, or None."""
    actions = settings.get("actions", CANDIDATES)
    if actions == CANDIDATES:
        return {}
    labels = action_labels(actions)
    return dict(zip(labels, actions.values(), strict=True)) if isinstance(actions, dict) else dict.fromkeys(labels)


def _window(window: Any) -> Any:
    if not isinstance(window, str):
        return window
    span = re.fullmatch(r"(?P<count>\d{1,6}(?:\.\d+)?) *(?P<unit>[a-z]+)", window.strip().lower())
    unit = _SPANS.get(span["unit"][0], "") if span else ""
    if span is None or not unit.startswith(span["unit"]):
        raise InputError(
            f'window must be a number of decisions, or a time such as "30 minutes" or "3d", not {window!r}.'
        )
    return timedelta(**{unit: float(span["count"])})


def _features(features: Any) -> Any:
    if not isinstance(features, dict):
        return features
    for name, kind in features.items():
        if kind not in ("number", "float") and not isinstance(kind, list):
            raise InputError(f'features.{name} must be "number" or a list of categories, not {kind!r}.')
    return {name: kind if isinstance(kind, list) else float for name, kind in features.items()}
