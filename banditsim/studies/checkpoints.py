"""The finished replications of a study, in one file from which it can go on.

Replications of two releases of banditsim are never mixed, since their intervals and defaults may differ. A study that
another release finished opens as it was. One that needs more runs starts again, and the old file is kept beside it.
"""

import hashlib
import itertools
import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from banditsim.agents.loading import BUILT_IN
from banditsim.errors import InputError
from banditsim.jit.draws import Draws
from banditsim.migration.studies import as_container, upgraded_study
from banditsim.online.monitors import BUILT_IN as MONITORS
from banditsim.outputs import atomic, strict_json
from banditsim.storage import Arrays, open_container, write_container
from banditsim.studies.grid import Setting, flattened
from banditsim.studies.tasks import ResultTable
from banditsim.version import __version__

VERSION = 3
SAVE_SECONDS = 2.0
_PATIENCE = 50  # work goes on for this many times as long as the last save took
_NOT_SETTINGS = ("data", "looks", "grid", "behaviour")

Identity = dict[str, Any]


def _identity(setting: Setting, table: ResultTable, behaviour: list[float]) -> Identity:
    """What must not change between two sittings.

    The world's first rows stand for its data and formulas, and `behaviour` for users' code, which is never stored.
    """
    context, means = setting.world.draw(Draws([0], 0, min(setting.world.most_steps or 512, 512)))
    data = hashlib.sha256(context.astype("f4").tobytes() + means.astype("f4").tobytes()).hexdigest()
    extra = {"data": data, "looks": table.looks, "grid": setting.labels, "behaviour": behaviour}
    return json.loads(strict_json(setting.describe() | extra))


def _changed(old: Identity, new: Identity) -> list[str]:
    return [name for name in new | old if old.get(name) != new.get(name) and name not in ("behaviour", "data")]


def _defaults(setting: Setting) -> Identity:
    """The flat description that this world and kind of agent get when the user sets nothing."""
    agent = type(setting.agent)() if type(setting.agent) in BUILT_IN.values() else setting.agent
    defaults = flattened(json.loads(strict_json(Setting(setting.world, agent, setting.steps, {}).describe())))
    chosen = ("agent", "steps", "seed", *flattened(setting.world.settings()))
    return {name: value for name, value in defaults.items() if name not in chosen} | {"baseline.share": None}


def _changed_by_user(
    old: Identity, new: Identity, old_defaults: Identity, unrecorded: Sequence[str], setting: Setting
) -> list[str]:
    """Between releases, it is no change by the user that a default has moved or that a setting has come or gone."""
    defaults = _defaults(setting)
    rules = setting.plan()[0].rules

    def by_user(name: str) -> bool:
        group = name.split(".")[0]
        if group in ("grid", "bounds", *unrecorded):  # the first two are labels, and the world's business
            return False
        if name not in new:
            return group.partition(" ")[0] in (*MONITORS, "monitors", "processes", "warm_start") and group not in rules
        is_default = name in defaults and new[name] == defaults[name]
        return not (is_default and (name not in old or (name, old[name]) in old_defaults.items()))

    return list(filter(by_user, _changed(old, new)))


class Checkpoint:
    def __init__(
        self,
        path: str | Path,
        settings: Sequence[Setting],
        tables: Sequence[ResultTable],
        behaviours: Sequence[list[float]],
    ) -> None:
        self.path = Path(path)
        self._settings = settings
        self._tables = tables
        self._identities = list(map(_identity, settings, tables, behaviours))
        self._defaults = list(map(_defaults, settings))
        self._due = time.monotonic() + SAVE_SECONDS
        self.notes: list[str] = []
        self.descriptions: list[dict[str, object]] | None = None  # of the settings, if another release ran them

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        started = time.monotonic()
        parts = list[list[int]]()
        arrays = {}
        for at, table in enumerate(self._tables):
            for span in table.spans(done=True):
                columns = table.read(span)
                kinds = [(name, values.dtype) for name, values in columns.items()]
                arrays[str(len(parts))] = np.rec.fromarrays(list(columns.values()), kinds)
                parts.append([at, span.start, span.stop])
        header = {"release": __version__, "settings": self._identities, "defaults": self._defaults, "parts": parts}
        with atomic(self.path) as scratch, scratch.open("wb") as file:
            write_container(file, "study", VERSION, header, arrays)
        self._due = time.monotonic() + max(SAVE_SECONDS, _PATIENCE * (time.monotonic() - started))

    def load(self) -> None:
        with open_container(as_container(self.path), self.path, "study", VERSION) as stored:
            header, arrays = upgraded_study(*stored)
            ours = header["release"] == __version__
            if difference := self._difference(header, ours):
                raise InputError(
                    f"It cannot be resumed: {difference}. Use the same settings, or start afresh with --overwrite."
                )
            self._fill(header["parts"], arrays)
        if ours:
            return
        if all(table.done.all() for table in self._tables):
            self.descriptions = [{k: v for k, v in old.items() if k not in _NOT_SETTINGS} for old in header["settings"]]
            self.notes.append(
                f"These runs come from {self.path}, and were made by another release of banditsim with its own "
                "intervals and defaults. Start afresh with --overwrite for today's."
            )
            return
        names = (self.path.with_suffix(f".earlier{number or ''}{self.path.suffix}") for number in itertools.count())
        kept = next(name for name in names if not name.exists())
        with atomic(kept, overwrite=False) as scratch:
            shutil.copyfile(self.path, scratch)
        done = sum(int(table.done.sum()) for table in self._tables)
        self.notes.append(
            f"The {done:,} runs in {self.path} were made by another release of banditsim, with other intervals "
            f"and defaults. They were run again, so that all follow one method. The earlier ones are kept in {kept}."
        )
        for table in self._tables:
            table.allocate()

    def _difference(self, header: dict[str, Any], ours: bool) -> str:
        if len(header["settings"]) != len(self._identities):
            return f"the grid had {len(header['settings']):,} settings and now has {len(self._identities):,}"
        for at, setting in enumerate(self._settings):
            old = flattened(header["settings"][at])
            new = flattened(self._identities[at])
            names = _changed(old, new)
            if not ours:
                names = _changed_by_user(old, new, header["defaults"][at], header.get("unrecorded", ()), setting)
            if names:
                return "; ".join(f"{name} was {old.get(name)} and is now {new.get(name)}" for name in names[:3])
            if old["data"] != new["data"]:
                return "the data have changed"
            behaviours = [np.array(side["behaviour"], float) for side in (old, new)]
            if ours and not np.allclose(behaviours[0], behaviours[1], rtol=1e-6, atol=0, equal_nan=True):
                return "the first run no longer goes the same way, so the data, a plug-in or banditsim has changed"
        return ""

    def _fill(self, parts: Sequence[Sequence[int]], arrays: Arrays) -> None:
        for number, (at, start, stop) in enumerate(parts):
            table = self._tables[at]
            rows = arrays[str(number)]
            if stop > table.replications:
                raise InputError(
                    f"It has come to replication {stop:,}, and only {table.replications:,} are asked for. Ask for "
                    "more, or start afresh with --overwrite."
                )
            if len(rows) != table.first_row(stop) - table.first_row(start):
                raise InputError("It cannot be resumed: looks has changed. Start afresh with --overwrite.")
            table.fill(range(start, stop), {name: rows[name] for name in rows.dtype.names or ()})
