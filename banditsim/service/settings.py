"""The file that describes a served experiment, and the folder that holds its state."""

import json
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

from banditsim.errors import InputError, StorageError, listing
from banditsim.online.live.decisions import action_labels
from banditsim.online.live.experiment import Experiment
from banditsim.outputs import write_text
from banditsim.settings.parts import PartBuilder
from banditsim.settings.tables import Table, checked, read_toml, spelled_out
from banditsim.storage import check_version

VERSION = 1
JOURNAL, LOG, SETTINGS = "journal", "log", "settings.json"
_MAY_CHANGE = ("title", "sync", "actions", "warm_start")
_SPANS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_KEYS = {
    **{"actions": Any, "title": str, "agent": Table, "clipping": Table, "monitors": Table, "features": Any},
    **{"window": Any, "default_reward": float, "bounds": Any, "sticky": bool, "stop_below": float, "stop_above": float},
    **{"seed": int, "level": float, "sequence": str, "warm_start": str, "sync": bool},
}
_USERS_OWN = ("actions", "features", "warm_start")  # whose keys and values are not ours to spell out


def open_experiment(file: Path, state: Path, *, allow_plugins: bool = False) -> Experiment:
    """Start the experiment that the file describes, or go on with the one in the folder."""
    written = read_toml(file)
    try:
        table = spelled_out(written) | {key: written[key] for key in _USERS_OWN if key in written}
        if "actions" not in checked(table, _KEYS, "A served experiment"):
            raise InputError('actions is missing. Add a line such as actions = ["a", "b"].')
        builder = PartBuilder(file.parent, allow_plugins)
        code = {
            "agent": builder.agent(table.get("agent", {}), table.get("clipping", {})),
            "monitors": builder.monitors(table.get("monitors", {})),
        }
        settings = json.loads(json.dumps(table, default=str))
        experiment = _resume(settings, state, code) if (state / JOURNAL).exists() else _start(table, file, state, code)
    except StorageError:
        raise
    except InputError as error:
        raise type(error)(f"{file}: {error}") from error
    stamped = {"format": "banditsim service", "version": VERSION, "settings": settings}
    write_text(state / SETTINGS, json.dumps(stamped, indent=2) + "\n")
    experiment.title = table.get("title", experiment.title)
    return experiment


def _start(table: Table, file: Path, state: Path, code: dict[str, Any]) -> Experiment:
    ours = (LOG, "lost+found")
    if state.is_file() or any(path.name not in ours for path in state.glob("[!.]*")):
        raise StorageError(f"--state takes a new or empty folder, or an earlier service's. {state} is neither.")
    options = {key: value for key, value in table.items() if key not in ("title", "clipping")} | code
    options |= {"window": _window(table.get("window")), "features": _features(table.get("features"))}
    if "warm_start" in table:
        from banditsim.data.logs.reading import read_log

        options["warm_start"] = read_log(file.parent / table["warm_start"], context="all", need_propensity=False)
    return Experiment(**options, journal=state / JOURNAL, log=state / LOG)


def _resume(settings: Table, state: Path, code: dict[str, Any]) -> Experiment:
    before = _stored_settings(state / SETTINGS) or settings
    changed = [key for key in before | settings if key not in _MAY_CHANGE and before.get(key) != settings.get(key)]
    if changed:
        raise InputError(
            f"{listing(changed)} changed since the experiment in {state} began, and its intervals rest on that. "
            f"Restore the file ({state / SETTINGS} has the settings), or start anew with another --state."
        )
    was, now = _catalogue(before["actions"]), _catalogue(settings["actions"])
    experiment = Experiment.recover(state / JOURNAL, **code, sync=settings.get("sync", False))
    for action in (action for action in now if action not in was or now[action] != was[action]):
        experiment.add_action(action, now[action], allow_repeat=True)
    for action in (action for action in was if action not in now):
        experiment.retire_action(action, allow_repeat=True)
    return experiment


def _stored_settings(path: Path) -> dict[str, Any] | None:
    """None if the first start was killed before it wrote them."""
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        version, settings = stored["version"], dict(stored["settings"])
    except (ValueError, LookupError, TypeError) as error:
        raise StorageError(
            f"{path} is damaged. Remove it, and the service takes the file's settings on trust."
        ) from error
    check_version(path, "service", version, VERSION)
    return settings


def _catalogue(actions: Any) -> dict[Any, Any]:
    return {label: actions[label] if isinstance(actions, dict) else None for label in action_labels(actions)}


def _window(window: Any) -> Any:
    if not isinstance(window, str):
        return window
    span = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([a-z]+)", window.strip().lower())
    if span is None or not (unit := _SPANS.get(span[2][0], "")).startswith(span[2]):
        raise InputError(
            f'window must be a number of decisions, or a time such as "30 minutes" or "3d", not {window!r}.'
        )
    return timedelta(**{unit: float(span[1])})


def _features(features: Any) -> Any:
    if not isinstance(features, dict):
        return features
    for name, kind in features.items():
        if kind not in ("number", "float") and not isinstance(kind, list):
            raise InputError(f'features.{name} must be "number" or a list of categories, not {kind!r}.')
    return {name: kind if isinstance(kind, list) else float for name, kind in features.items()}
