"""Agents, monitors and users' own code, from the tables that describe them."""

import inspect
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from banditsim.agents.base import AgentOptions
from banditsim.agents.clipping import Clipping
from banditsim.agents.loading import BUILT_IN, import_named, load_agent
from banditsim.errors import InputError, error_context, listing
from banditsim.models.base import RewardModel
from banditsim.online import monitors
from banditsim.settings.tables import Table, built, checked, hints_of, merged, only, without

# These may also stand at the top of a file, where the flags of the same names go.
SHARED_BY_MONITORS = {"horizon": int, "control": str | int | float | bool}
_MONITOR_KEYS = {
    "precision": float,
    "baseline": str | float | bool | Table,
    "winner": bool | Table,
    "guardrails": dict[str, Table],
    "drift": bool,
    "plugins": list[str],
}


@dataclass
class PartBuilder:
    """Builds the parts of one file, or of one command's flags.

    folder: that of the file, from which its paths start. None is the command line, where options are flags.
    allow_plugins: whether the file may import code by naming module:name.
    typed: the plug-ins that the user named on the command line, which need no permission.
    """

    folder: Path | None
    allow_plugins: bool
    typed: Collection[str] = ()

    def inside(self, key: str) -> AbstractContextManager[None]:
        """Errors name the key, where there is a file to find it in."""
        return error_context(self.folder and key)

    def _allow(self, name: str) -> None:
        if ":" not in name:
            raise InputError(f"A plug-in is named as module:name, not {name!r}.")
        if name in self.typed or self.folder is None:
            return
        if not self.allow_plugins:
            raise InputError(
                f"{name} would run code. If you trust this file, add --allow-plugins (allow_plugins=True)."
            )
        if str(self.folder.absolute()) not in sys.path:
            sys.path.append(str(self.folder.absolute()))

    def plugin(self, name: str, options: Table, *, is_ready: Callable[[Any], bool] = lambda _: False) -> Any:
        """The named object, or what the named class or function makes."""
        self._allow(name)
        named = import_named(name)
        if not callable(named) or is_ready(named):
            return named
        try:
            return named(**options)
        except TypeError as error:
            raise InputError(f"Cannot build {name}: {error}.") from error

    def agent(self, table: Table, clipping: Table) -> Any:
        """The agent's own `clipping` goes on top of the one for all agents."""
        name = str(table.get("name", "ucb"))
        options = without(table, "name", "label")
        shared = AgentOptions.__annotations__ | {"model": str, "clipping": Table}
        if name in BUILT_IN:
            checked(options, hints_of(BUILT_IN[name]) | shared, name)
        elif ":" in name:
            self._allow(name)
            checked(only(options, *shared), shared, name)
        if clipping or "clipping" in options:
            with self.inside("clipping"):
                options["clipping"] = _clipping(merged(clipping, options.get("clipping", {}), "clipping"))
        if ":" in str(options.get("model")):
            options["model"] = self.plugin(options["model"], {}, is_ready=_is_reward_model)
        return load_agent(name, **options)

    def monitors(self, settings: Table) -> list[Any]:
        """Those of the table `monitors`. Options of `Baseline` and `Winner` stand in their own table, or beside it.

        Beside them, an option goes to each of the two that takes it, but `margin` goes only to the baseline. A control
        is there to be compared with, and a horizon ends a comparison. So either brings in `Winner`, except that a
        baseline keeps the horizon to itself.
        """
        table = settings.get("monitors", {}) | only(settings, *SHARED_BY_MONITORS)
        if "control" in table or ("horizon" in table and "baseline" not in table):
            table.setdefault("winner", True)
        for_baseline = hints_of(monitors.Baseline, 1)
        for_winner = without(hints_of(monitors.Winner), "margin")
        checked(table, for_baseline | for_winner | _MONITOR_KEYS, "monitors")
        chosen = [self.plugin(name, {}, is_ready=inspect.isroutine) for name in table.get("plugins", ())]
        unused = without(table, *_MONITOR_KEYS)
        if "precision" in table:
            chosen.append(monitors.Precision(table["precision"]))
        if "baseline" in table:
            own = table["baseline"] if isinstance(table["baseline"], dict) else {"action": table["baseline"]}
            chosen.append(built(monitors.Baseline, own | only(table, *for_baseline), "baseline"))
            unused = without(unused, *for_baseline)
        if table.get("winner", False) is not False:
            own = {} if table["winner"] is True else table["winner"]
            chosen.append(built(monitors.Winner, own | only(table, *for_winner), "winner"))
            unused = without(unused, *for_winner)
        if unused:
            raise InputError(_unused_options(unused, for_baseline, for_winner))
        for name, options in table.get("guardrails", {}).items():
            chosen.append(built(monitors.Guardrail, options, f"guardrails.{name}", name))
        if table.get("drift"):
            chosen.append(monitors.Drift())
        return chosen


def _unused_options(unused: Table, for_baseline: Table, for_winner: Table) -> str:
    key = next(iter(unused))
    users = {"a baseline (the action to beat)": for_baseline, "a winner (winner = true, or --stop-winner)": for_winner}
    needed = " or ".join(words for words, options in users.items() if key in options)
    advice = " A winner's margin is winner.margin." if "margin" in unused else ""
    return f"No monitor would use {listing(unused)}: {key} needs {needed}.{advice}"


def _clipping(table: Table) -> Clipping:
    if table.get("budget") == "none":  # TOML has no word for None
        table = table | {"budget": None}
    checked(table, hints_of(Clipping) | {"name": str}, "Clipping")
    return replace(Clipping.of(table.get("name", "default")), **without(table, "name"))


def _is_reward_model(named: Any) -> bool:
    return isinstance(named, type) and issubclass(named, RewardModel)
