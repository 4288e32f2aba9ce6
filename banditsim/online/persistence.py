"""How a live experiment goes into a checkpoint or journal, and comes back from those or from an earlier log."""

import io
import math
import os
import zipfile
from datetime import timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from banditsim.data.labels import relabel
from banditsim.errors import InputError
from banditsim.online import checkpoints
from banditsim.online import desk as kernels
from banditsim.online.archive import Page
from banditsim.online.contexts import Schema
from banditsim.online.design import Design
from banditsim.online.intake import learn_rows, logged
from banditsim.online.journal import Journal, JournalReader
from banditsim.online.trial import Trial
from banditsim.online.windows import Window

if TYPE_CHECKING:
    from banditsim.data.log import Log
    from banditsim.online.experiment import Experiment


def may_replace(path: str | Path) -> bool:
    """Saving again to the same name is how checkpoints are used, but a mistyped name must not cost a file."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return True
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "header.npy" in archive.namelist():
                return True
    raise InputError(f"{path} already exists and is not a checkpoint. Choose another name.")


def write(experiment: "Experiment", file: IO[bytes]) -> None:
    experiment.flush()
    trial, window = experiment._trial, experiment._window
    header = {
        "design": trial.design.to_json(),
        "actions": trial.actions,
        "schema": experiment._schema.to_json(),
        "log": str(trial.archive.folder) if trial.archive.folder else trial.archive.in_memory,
        "window": {name: getattr(window, name) for name in ("length", "by_clock", "default_reward", "closed")},
    }
    checkpoints.write(file, "live experiment", trial, header, {"times": np.array(window.times, dtype=np.float64)})


def read(experiment: "Experiment", source: Any, name: str | Path, *, log: str | Path | None, **code: Any) -> None:
    with checkpoints.opened(source, name, "live experiment") as (header, arrays):
        design, schema = Design.from_json(header["design"], **code), Schema.from_json(header["schema"])
        stored, where = header["window"], header["log"]
        if log is not None and isinstance(where, bool):
            raise InputError("Its log was not on disk, so log= has nothing to find.")
        if isinstance(where, str) and arrays["decided"] and not os.path.isdir(log or where):
            raise InputError(f"Its log was in {log or where}, which is gone. Give the folder's new place as log=.")
        trial = Trial(design, header["actions"], schema.features, schema.gappy, log=log or where, levels=schema.levels)
        checkpoints.restore(trial, header, arrays)
        length = timedelta(seconds=stored["length"]) if stored["by_clock"] else stored["length"]
        window = Window(length, stored["default_reward"], design.bounds)
        window.closed = stored["closed"]
        window.times.extend(arrays["times"].tolist())
        experiment._assemble(trial, schema, window)


def decision_events(page: Page, masks: Any, now: float | None) -> list[Any]:
    rows = zip(
        page.decisions[["action", "forced"]].tolist(), page.contexts.tolist(), page.probabilities.tolist(), strict=True
    )
    return [
        ["decision", page.first + row, action, chances, forced, context, masks and masks[row], now]
        for row, ((action, forced), context, chances) in enumerate(rows)
    ]


def _redo_decision(experiment: "Experiment", event: list[Any]) -> None:
    """The journal's action and probabilities stand, whatever today's agent would choose."""
    step, action, chances, forced, context, mask, now = event
    if step != experiment.steps or not 0 <= action < len(experiment.actions):
        raise ValueError("a decision is out of place")
    desk = experiment._desk
    experiment._inbox[0], desk.dictated[:], desk.dictated_action, desk.dictated_forced = (
        context,
        chances,
        action,
        forced,
    )
    experiment._make_room(1)
    experiment._decide_inbox(mask, kernels.DICTATE)
    experiment._window.stamp(1, now)


def recover(experiment: "Experiment", path: str | Path, sync: bool, **options: Any) -> None:
    reader = JournalReader(path)
    read(experiment, io.BytesIO(reader.checkpoint), path, **options)
    for kind, *event in reader.events:
        try:
            if kind == "decision":
                _redo_decision(experiment, event)
            elif kind == "reward":
                experiment._settle(int(event[0]), math.nan if event[1] is None else float(event[1]))
            elif kind == "expire":
                experiment._expire(min(event[0], experiment.steps))
            elif kind == "features":
                experiment._adopt(Schema.from_json(event[0]))
            elif kind == "stop":
                experiment._trial.stop(event[0])
            else:
                raise ValueError(f"unknown event {kind!r}")
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"{path} is damaged at line {reader.line:,}: {error}.") from error
    experiment._journal, experiment._plain = Journal(path, reader.size, sync=sync), False


def warm_start(experiment: "Experiment", log: "Log") -> None:
    from banditsim.data.logfiles import read_log

    log, trial = read_log(log, need_propensity=False), experiment._trial
    schema, contexts = experiment._schema.adopt(log.require_context("A warm start"), 0)
    rows = logged(log, contexts)
    rows.actions[:] = relabel(trial.actions, log.action_index, log.actions)
    experiment._adopt(schema)
    experiment._make_room(1)
    learn_rows(trial.engine, rows)
    trial.raise_failure()
    trial.engine.head_start, trial.engine.warmup = len(log), max(trial.engine.warmup - len(log), 0)
