"""How a live experiment goes into a checkpoint or journal, and comes back from those or from an earlier log."""

import base64
import math
import os
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import numpy as np

from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError, StorageError
from banditsim.jit.structs import prefixed, within
from banditsim.online.engine import checkpoints, log_kernels
from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.config import Config
from banditsim.online.engine.schema import Schema
from banditsim.online.live.engine import HISTORY_COLUMNS, LiveEngine
from banditsim.online.live.journal import VERSION, Journal, JournalReader
from banditsim.online.live.log_folder import PART_ROWS, LogFolder
from banditsim.online.live.runner import Runner, new_live_state
from banditsim.online.records import NO_UNIT, LogChunk
from banditsim.storage import Arrays, is_container

_KIND = "live experiment"


def may_replace(path: str | Path) -> bool:
    """Saving again to the same name is how checkpoints are used, but a mistyped name must not cost a file."""
    if os.path.isfile(path) and os.path.getsize(path) and not is_container(path):
        raise StorageError(f"{path} already exists and is not a checkpoint. Choose another name.")
    return True


class _Releasing:
    """A file that gives back the pages of a mapped buffer as they are written."""

    def __init__(self, file: IO[bytes], engine: LiveEngine) -> None:
        self._file, self._engine = file, engine

    def write(self, data: Any) -> int:
        self._engine.release_memory()
        return self._file.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def write(runner: Runner, file: IO[bytes], path: str | Path) -> None:
    """`path` is where the file will lie, from which it finds the log's folder."""
    engine, live, folder, path = runner.engine, runner.live, runner.engine.folder, Path(path).resolve()
    header = {
        "design": engine.config.to_json(),
        "actions": engine.actions,
        "schema": engine.schema.to_json(),
        "log": engine.log.in_memory if folder is None else str(folder.path),
        "folder": folder
        and {
            "relative": os.path.relpath(folder.path, path.parent) if folder.path.anchor == path.anchor else None,
            "named_in": str(path),
            **{"part_rows": folder.part_rows, "origin": folder.origin, "complete": sorted(folder.complete)},
        },
        "window": {
            "length": live.window if engine.has_window else None,
            "by_clock": bool(live.by_clock),
            "default_reward": None if math.isnan(live.default_reward) else live.default_reward,
            "closed": live.closed,
        },
        "latest_time": live.latest_time,
        "ids": engine.ids.to_json(),
        "recent": [chunk.first for chunk in engine.recent],
    }
    arrays = {
        "id_steps": np.fromiter(engine.ids.steps.values(), np.int64, len(engine.ids.steps)),
        "late": np.array(list(engine.late.items()), dtype=np.float64).reshape(-1, 2),
        "history": engine.history,
    }
    for index, chunk in enumerate(engine.recent):
        arrays |= prefixed(f"recent.{index}", chunk.tables)
    checkpoints.write(_Releasing(file, engine), _KIND, engine, header, arrays)  # type: ignore[arg-type]


def read(source: Any, path: str | Path, *, log: str | Path | None, **code: Any) -> Runner:
    with checkpoints.opened(source, path, _KIND) as (header, arrays):
        config, schema = Config.from_json(header["design"], **code), Schema.from_json(header["schema"])
        table = checkpoints.action_features_in(header, arrays)
        engine = LiveEngine(config, header["actions"], schema, header["log"] is True, table)
        checkpoints.restore(engine, header, arrays)
        if isinstance(header["log"], str):
            engine.folder = _find_folder(engine, header, Path(path).resolve(), log)
            engine.scratch_folder = engine.folder.path
        elif log is not None:
            raise InputError("Its log was not on disk, so log= has nothing to find.")
        window = header["window"]
        length = timedelta(seconds=window["length"]) if window["by_clock"] else window["length"]
        live = new_live_state(engine, length, window["default_reward"])
        live.closed, live.units = min(window["closed"], engine.state.decided), len(engine.units)
        if header["version"] > 1:
            live.latest_time = header["latest_time"]
            _restore_memory(engine, header, arrays)
        elif window["by_clock"]:
            waiting = engine.chunk.between(live.closed, engine.state.decided).decisions
            waiting["time"] = arrays["times"][len(arrays["times"]) - len(waiting) :]
        return Runner(engine, live)


def _restore_memory(engine: LiveEngine, header: dict[str, Any], arrays: Arrays) -> None:
    engine.ids.load(header["ids"], arrays["id_steps"])
    engine.late = {int(step): reward for step, reward in arrays["late"].tolist()}
    engine.history = arrays["history"].reshape(-1, len(HISTORY_COLUMNS))
    engine.recent = [LogChunk(first, **within(f"recent.{at}", arrays)) for at, first in enumerate(header["recent"])]
    for actions in (chunk.decisions["action"] for chunk in engine.recent):
        if not ((actions >= 0) & (actions < len(engine.actions))).all():  # a kernel indexes with them
            raise ValueError("its parts do not fit together")


def _find_folder(engine: LiveEngine, header: dict[str, Any], path: Path, given: str | Path | None) -> LogFolder:
    """The folder that lies where it did relative to the file, so that a copy of both uses its own."""
    first, stored, original = engine.state.buffer.first, header.get("folder"), Path(header["log"])
    if stored is None:  # version 1 knew only the full path
        stored = {"relative": original.name, "named_in": path, "part_rows": PART_ROWS, "origin": first, "complete": []}
        if not any((path.parent / original.name).glob("steps-*.parquet")):
            stored["relative"] = None
    beside = original if stored["relative"] is None else path.parent / stored["relative"]
    folder = LogFolder(given or (beside if beside.is_dir() else original), stored["part_rows"], stored["origin"])
    folder.complete = set(stored["complete"])
    if not folder.path.is_dir():
        if first or folder.complete:
            raise StorageError(f"The log of {path} was in {folder.path}, which is gone. Give its new place as log=.")
        folder.path = Path(given or beside).resolve()  # the file still has every row
    elif given is None and folder.path == original and _is_copy(path, Path(stored["named_in"])):
        folder.refusal = (
            f"{path} is a copy of {stored['named_in']}, and going on from it would rewrite that experiment's log. Copy "
            f"{original} too, or say which folder to write to with log=."
        )
    return folder


def _is_copy(path: Path, named_in: Path) -> bool:
    return named_in.exists() and not named_in.samefile(path)


def start_journal(runner: Runner, path: str | Path, *, sync: bool) -> None:
    journal = Journal(path, sync=sync)
    try:
        if journal.path.exists():
            raise StorageError(f"{path} already exists. Go on from it with Experiment.recover, or choose another name.")
        journal.rewrite(lambda file: write(runner, file, path))
    except BaseException:
        journal.close()
        raise
    _keep(runner, journal)


def _keep(runner: Runner, journal: Journal) -> None:
    engine = runner.engine
    runner.journal, engine.scratch_folder = journal, engine.scratch_folder or journal.path.parent
    journal.write_checkpoint = lambda file: write(runner, file, journal.path)
    if engine.agent.has_state and not engine.agent.state():  # only the calls themselves can rebuild such an agent
        journal.write_checkpoint = None


def recover(path: str | Path, *, sync: bool, read_only: bool, **options: Any) -> Runner:
    if not os.path.isfile(path):
        raise StorageError(f"Cannot read the journal {path}: there is no such file.")
    journal, runner = None if read_only else Journal(path, sync=sync), None
    try:
        with open(path, "rb") as file:
            reader = JournalReader(path, file)
            runner = read(reader.checkpoint, path, **options)
            reader.checkpoint.close()
            _replay(runner, reader)
        if journal is None:
            runner.stop_writing(f"This is a view of {path}, opened with read_only=True.")
            return runner
        journal.resume(reader.size, reader.checkpoint_size)
        runner.prepare()
        _keep(runner, journal)
        if reader.version < VERSION:
            journal.rewrite(lambda file: write(runner, file, path))
        return runner
    except BaseException as error:
        for holder in (journal and journal.close, runner and runner.release):
            if holder:
                holder()
        if isinstance(error, OSError):
            raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error
        raise


def _replay(runner: Runner, reader: JournalReader) -> None:
    """A journal's actions and probabilities stand, whatever today's agent would choose."""
    for events in reader.calls():
        try:
            for kind, *event in events:
                _REPLAYS[kind](runner, *event)
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, AssertionError) as error:
            raise StorageError(f"{reader.path} is damaged at line {reader.line:,}: {error!r}.") from error


def _replay_rows(runner: Runner, first: int, requests: kernels.Requests, masked: bool, ids: Any = None) -> None:
    state, (action, _, unit, *_) = runner.state, requests.choices.T
    in_range = (action >= 0) & (action < len(state.played)) & (unit >= NO_UNIT) & (unit < len(runner.engine.units))
    if first != state.decided or not in_range.all():
        raise ValueError("a decision is out of place")
    runner.make_room(len(action))
    runner.record(requests, kernels.REPLAY, masked, ids)


def _replay_decisions(runner: Runner, first: int, masked: int, text: str, ids: Any, new_units: list[Any]) -> None:
    memory, units = base64.b64decode(text), runner.engine.units
    requests = runner.requests_for(len(memory))
    memoryview(requests.memory)[:] = memory
    for label in new_units:
        units[label] = len(units)
    _replay_rows(runner, first, requests, bool(masked), ids)
    runner.replay_expiry(None)


def _replay_rewards(runner: Runner, text: str) -> None:
    rows = np.frombuffer(bytearray(base64.b64decode(text))).reshape(-1, kernels.METRICS + len(runner.engine.metrics))
    if not rows[:, kernels.KIND].max() < len(runner.engine.actions):
        raise ValueError("a late reward has no action")
    runner.take(rows)


def _replay_categories(runner: Runner, added: list[Any]) -> None:
    for place, code, label in added:
        if runner.engine.schema.add_category(place, label) != code:
            raise ValueError("a category is out of place")
    runner.engine.schema.added.clear()


def _replay_decision_v1(runner: Runner, step: int, action: int, chances: Any, forced: int, *rest: Any) -> None:
    (context, mask, time), requests = rest, kernels.Requests.blank(runner.live, 1)
    requests.contexts[0], requests.masks[0] = context, True if mask is None else mask
    requests.choices[0] = action, forced, NO_UNIT, math.nan if time is None else time, *chances
    _replay_rows(runner, step, requests, mask is not None)


def _replay_reward_v1(runner: Runner, step: int, reward: float | None) -> None:
    kind, no_metrics = kernels.DISCARD if reward is None else kernels.ON_TIME, [None] * len(runner.engine.metrics)
    runner.take(np.array([[step, reward, kind, *no_metrics]], dtype=np.float64))


_REPLAYS: dict[str, Any] = {
    "decisions": _replay_decisions,
    "rewards": _replay_rewards,
    "categories": _replay_categories,
    "features": lambda runner, schema: runner.engine.adopt(Schema.from_json(schema)),
    "metrics": lambda runner, names: runner.engine.add_metrics(names),
    "expire": Runner.replay_expiry,
    "actions": Runner.apply_to_actions,
    "stop": lambda runner, name: runner.engine.stop(name),
    "decision": _replay_decision_v1,
    "reward": _replay_reward_v1,
}


def warm_start(engine: LiveEngine, log: Log) -> None:
    log = read_log(log, need_propensity=False)
    schema, contexts = engine.schema.adopt(log.require_context("A warm start"), 0)
    schema.added.clear()
    engine.adopt(schema)
    log_kernels.warm_start(engine, log, contexts)
