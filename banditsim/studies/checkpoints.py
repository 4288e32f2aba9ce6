"""The finished replications of a study, in one file from which it can go on.

The file is a zip of plain numpy arrays, each with a checksum, and a JSON stamp that holds the settings.
"""

import json
import time
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from banditsim.errors import InputError
from banditsim.online.simulation.simulator import Simulation
from banditsim.outputs import atomic, strict_json
from banditsim.studies.backlog import Backlog
from banditsim.studies.settings import Setting
from banditsim.studies.sheets import Sheet

VERSION = 1
SAVE_SECONDS = 2.0
_PATIENCE = 50  # work goes on for this many times as long as the last save took
_STAMP = "stamp.json"
_BEHAVIOUR = "behaviour"

Identity = dict[str, Any]


def identity(setting: Setting, sheet: Sheet, behaviour: list[float]) -> Identity:
    """What must not change between two sittings. `behaviour` stands for the user's code, which is never stored."""
    design, timing = setting.plan()
    known = Simulation(setting.world, design, timing, 1).identity()
    known.pop("log", None)
    extra = {"steps": setting.steps, "looks": sheet.looks, "grid": setting.labels, _BEHAVIOUR: behaviour}
    return json.loads(strict_json(known | extra))


def _flat(value: Any, name: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {name: value}
    return {key: item for part in value for key, item in _flat(value[part], f"{name}.{part}".lstrip(".")).items()}


def _differences(before: Sequence[Identity], now: Sequence[Identity]) -> str:
    if len(before) != len(now):
        return f"the grid had {len(before):,} settings and now has {len(now):,}"
    for old, new in zip(map(_flat, before), map(_flat, now), strict=True):
        names = [name for name in new | old if old.get(name) != new.get(name) and name not in (_BEHAVIOUR, "data")]
        if names:
            return "; ".join(f"{name} was {old.get(name)} and is now {new.get(name)}" for name in names[:3])
        if old.get("data") != new.get("data"):
            return "the data have changed"
        if not np.allclose(old[_BEHAVIOUR], new[_BEHAVIOUR], rtol=1e-6, atol=0):
            return "the first run no longer goes the same way, so the data, a plug-in or banditsim has changed"
    return ""


class Checkpoint:
    def __init__(self, path: str | Path, identities: Sequence[Identity], sheets: Sequence[Sheet]) -> None:
        self.path, self._identities, self._sheets = Path(path), identities, sheets
        self._due = time.monotonic() + SAVE_SECONDS

    def save_if_due(self, backlog: Backlog) -> None:
        if time.monotonic() >= self._due:
            self.save(backlog)

    def save(self, backlog: Backlog) -> None:
        started = time.monotonic()
        with backlog.changed:
            parts = [
                (at, span, sheet.read(span)) for at, sheet in enumerate(self._sheets) for span in sheet.spans(done=True)
            ]
        listed = [[at, span.start, span.stop] for at, span, _ in parts]
        stamp = {"format": "study", "version": VERSION, "settings": self._identities, "parts": listed}
        with atomic(self.path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            archive.writestr(_STAMP, json.dumps(stamp))
            for number, (*_, columns) in enumerate(parts):
                with archive.open(f"{number}.npy", "w", force_zip64=True) as file:
                    kinds = [(name, values.dtype) for name, values in columns.items()]
                    np.save(file, np.rec.fromarrays(list(columns.values()), kinds), allow_pickle=False)
        self._due = time.monotonic() + max(SAVE_SECONDS, _PATIENCE * (time.monotonic() - started))

    def load(self) -> None:
        try:
            with zipfile.ZipFile(self.path) as archive:
                stamp = json.loads(archive.read(_STAMP))
                self._check(stamp)
                for number, (at, start, stop) in enumerate(stamp["parts"]):
                    with archive.open(f"{number}.npy") as file:
                        self._take(self._sheets[at], range(start, stop), np.lib.format.read_array(file))
        except InputError:
            raise
        except (
            zipfile.BadZipFile,
            zlib.error,
            OSError,
            EOFError,
            LookupError,
            ValueError,
            TypeError,
            RuntimeError,
        ) as error:
            raise InputError(
                f"{self.path} is damaged, or is not a study's checkpoint ({error}). Start afresh with --overwrite."
            ) from error

    def _check(self, stamp: dict[str, Any]) -> None:
        if stamp["format"] != "study":
            raise ValueError(f"it holds a {stamp['format']}")
        if stamp["version"] > VERSION:
            raise InputError(f"{self.path} was written by a newer banditsim (version {stamp['version']}). Upgrade it.")
        if differences := _differences(stamp["settings"], self._identities):
            raise InputError(
                f"Cannot resume {self.path}: {differences}. Use the same settings, or start afresh with --overwrite."
            )

    def _take(self, sheet: Sheet, span: range, rows: Any) -> None:
        if span.stop > sheet.replications:
            raise InputError(
                f"Cannot resume {self.path}: it has come to replication {span.stop:,}, and only "
                f"{sheet.replications:,} are asked for. Ask for more, or start afresh with --overwrite."
            )
        if len(rows) != sheet.first_row(span.stop) - sheet.first_row(span.start):
            raise InputError(f"Cannot resume {self.path}: looks has changed. Start afresh with --overwrite.")
        sheet.fill(span, {name: rows[name] for name in rows.dtype.names})
