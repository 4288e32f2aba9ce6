"""How a live experiment goes into a checkpoint or journal, and comes back from those or from an earlier log."""

import io
import math
import os
import zipfile
from datetime import timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from banditsim.errors import InputError
from banditsim.online.engine import checkpoints, log_kernels
from banditsim.online.engine.config import Config
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.schema import Schema
from banditsim.online.live.journal import Journal, JournalReader
from banditsim.online.live.runner import Runner
from banditsim.online.live.windows import Window

if TYPE_CHECKING:
    from banditsim.data.log import Log


def may_replace(path: str | Path) -> bool:
    """Saving again to the same name is how checkpoints are used, but a mistyped name must not cost a file."""
    if not os.path.isfile(path) or not os.path.getsize(path):
        return True
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if "header.npy" in archive.namelist():
                return True
    raise InputError(f"{path} already exists and is not a checkpoint. Choose another name.")


def write(runner: Runner, file: IO[bytes]) -> None:
    runner.engine.flush()
    engine, window = runner.engine, runner.window
    header = {
        "design": engine.config.to_json(),
        "actions": engine.actions,
        "schema": runner.schema.to_json(),
        "log": str(engine.log.folder) if engine.log.folder else engine.log.in_memory,
        "window": {name: getattr(window, name) for name in ("length", "by_clock", "default_reward", "closed")},
    }
    checkpoints.write(file, "live experiment", engine, header, {"times": np.array(window.times, dtype=np.float64)})


def read(source: Any, name: str | Path, *, log: str | Path | None, **code: Any) -> Runner:
    with checkpoints.opened(source, name, "live experiment") as (header, arrays):
        config, schema = Config.from_json(header["design"], **code), Schema.from_json(header["schema"])
        stored, where = header["window"], header["log"]
        if log is not None and isinstance(where, bool):
            raise InputError("Its log was not on disk, so log= has nothing to find.")
        if isinstance(where, str) and checkpoints.steps_in(header, arrays) and not os.path.isdir(log or where):
            raise InputError(f"Its log was in {log or where}, which is gone. Give the folder's new place as log=.")
        engine = Engine(
            config,
            header["actions"],
            schema.features,
            schema.has_missing,
            log=log or where,
            levels=schema.levels,
            live=True,
        )
        checkpoints.restore(engine, header, arrays)
        length = timedelta(seconds=stored["length"]) if stored["by_clock"] else stored["length"]
        window = Window(length, stored["default_reward"], config.bounds)
        window.closed = stored["closed"]
        window.times.extend(arrays["times"].tolist())
        return Runner(engine, schema, window)


def with_journal(runner: Runner, path: str | Path | None, *, sync: bool) -> Runner:
    if path is not None:
        write(runner, checkpoint := io.BytesIO())
        runner.keep(Journal.create(path, checkpoint.getvalue(), sync=sync))
    return runner


def recover(path: str | Path, sync: bool, **options: Any) -> Runner:
    reader = JournalReader(path)
    runner = read(io.BytesIO(reader.checkpoint), path, **options)
    for kind, *event in reader.events:
        try:
            if kind == "decision":
                runner.redo(*event)
            elif kind == "reward":
                runner.settle(int(event[0]), math.nan if event[1] is None else float(event[1]))
            elif kind == "expire":
                runner.expire(min(event[0], runner.state.decided))
            elif kind == "features":
                runner.adopt(Schema.from_json(event[0]))
            elif kind == "stop":
                runner.engine.stop(event[0])
            else:
                raise ValueError(f"unknown event {kind!r}")
        except (ValueError, TypeError, LookupError) as error:
            raise InputError(f"{path} is damaged at line {reader.line:,}: {error}.") from error
    runner.keep(Journal(path, reader.size, sync=sync))
    return runner


def warm_start(runner: Runner, log: "Log") -> None:
    from banditsim.data.logs.reading import read_log

    log, engine = read_log(log, need_propensity=False), runner.engine
    schema, contexts = runner.schema.adopt(log.require_context("A warm start"), 0)
    runner.adopt(schema)
    log_kernels.warm_start(engine, log, contexts)
