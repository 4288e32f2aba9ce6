"""How a live experiment goes into a snapshot, and comes back from one and from the events since."""

import base64
import functools
import io
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.data.schema import Schema
from banditsim.errors import InputError, StorageError
from banditsim.migration.journals import upgraded_events
from banditsim.online.engine import checkpoints
from banditsim.online.engine.config import Config
from banditsim.online.engine.engine import Engine
from banditsim.online.live import kernels
from banditsim.online.live.calls import Calls
from banditsim.online.live.events import Changed, Decided, Expired, Live, Rewarded
from banditsim.online.live.journal import VERSION, Journal, JournalReader
from banditsim.online.live.log_folder import LogFolder
from banditsim.online.live.progress import COLUMNS, Progress
from banditsim.online.live.repeats import late_record
from banditsim.online.live.store import Store
from banditsim.stats.late import LATE
from banditsim.storage import is_container

_KIND = "live experiment"


def may_replace(path: str | Path) -> bool:
    """Saving again to the same name is how checkpoints are used, but a mistyped name must not cost a file."""
    if os.path.isfile(path) and os.path.getsize(path) and not is_container(path):
        raise StorageError(f"{path} already exists and is not a checkpoint. Choose another name.")
    return True


def write(calls: Calls, file: IO[bytes], path: str | Path) -> None:
    """`path` is where the file will lie, from which it finds the log's folder."""
    live = calls.live
    folder = calls.store.folder
    path = Path(path).resolve()
    engine = live.engine
    header = {
        "design": engine.config.to_json(),
        "actions": engine.actions,
        "may_take_candidates": live.may_take_candidates,
        "schema": engine.schema.to_json(),
        "candidate_schema": engine.candidate_schema and engine.candidate_schema.to_json(),
        "log_in_memory": engine.history.in_memory,
        "folder": folder
        and {
            "path": str(folder.path),
            "relative": os.path.relpath(folder.path, path.parent) if folder.path.anchor == path.anchor else None,
            "named_in": str(path),
            "part_rows": folder.part_rows,
            "complete_until": folder.complete_until,
        },
        "window": live.window,
        "backlog": live.backlog,
        "ids": live.ids.to_json(),
    }
    arrays = {
        "id_steps": np.fromiter(live.ids.steps.values(), np.int64, len(live.ids.steps)),
        "late_steps": np.array(list(live.late.items()), dtype=np.float64).reshape(-1, 2),
        "progress": calls.progress.points,
    }
    if engine.catalogue is not None:
        arrays["catalogue"] = engine.catalogue
    checkpoints.write(file, _KIND, engine, header, arrays)


def read(source: Any, path: str | Path, *, log: str | Path | None, **code: Any) -> Calls:
    def parts(stored: dict[str, Any]) -> Iterator[Log]:
        return map(read_log, _find_folder(stored, Path(path).resolve(), log).complete_parts())

    with checkpoints.opened(source, path, _KIND, parts) as (header, arrays):
        catalogue = np.array(arrays["catalogue"], np.float64) if "catalogue" in arrays else None
        candidates = Schema(subject="candidate" if catalogue is None else "action")
        engine = Engine(
            checkpoints.with_stored_defaults(Config.from_json(header["design"], **code), header),
            header["actions"],
            Schema().from_json(header["schema"]),
            candidate_schema=header["candidate_schema"] and candidates.from_json(header["candidate_schema"]),
            catalogue=catalogue,
            log=header["log_in_memory"],
            live=True,
        )
        if catalogue is not None and catalogue.shape != (len(engine.actions), engine.layout.candidate_features):
            raise ValueError("its catalogue does not fit its actions")
        live = Live(engine, header["backlog"])
        progress = Progress()
        live.ids.load(header["ids"], arrays["id_steps"])
        checkpoints.restore(engine, header, arrays)
        live.use_window(header["window"])
        live.may_take_candidates = header["may_take_candidates"]
        live.late = {int(step): reward for step, reward in arrays["late_steps"].tolist()}
        progress.points = arrays["progress"].reshape(-1, len(COLUMNS))
        if header["folder"] is None and log is not None:
            raise InputError("Its log was not on disk, so log= has nothing to find.")
        folder = header["folder"] and _find_folder(header["folder"], Path(path).resolve(), log)
        calls = Calls(live, Store(folder), progress)
        if any(look < engine.inference.start for look, _ in engine.inference.totals.values()):
            calls.drop_rows(time.time(), is_recovering=True)
        return calls


def _find_folder(stored: dict[str, Any], path: Path, given: str | Path | None) -> LogFolder:
    """The folder that lies where it did relative to the file, so that a copy of both uses its own."""
    original = Path(stored["path"])
    beside = original if stored["relative"] is None else path.parent / stored["relative"]
    folder = LogFolder(
        given or (beside if beside.is_dir() else original), stored["part_rows"], stored["complete_until"]
    )
    if not folder.path.is_dir():
        if folder.complete_until:
            raise StorageError(f"The log of {path} was in {folder.path}, which is gone. Give its new place as log=.")
        folder.path = Path(given or beside).resolve()  # the file still has every row
    elif given is None and folder.path == original and _is_copy(path, Path(stored["named_in"] or path)):
        folder.refusal = (
            f"{path} is a copy of {stored['named_in']}, and going on from it would rewrite that experiment's log. Copy "
            f"{original} too, or say which folder to write to with log=."
        )
    return folder


def _is_copy(path: Path, named_in: Path) -> bool:
    return named_in.exists() and not named_in.samefile(path)


def start_journal(calls: Calls, path: str | Path, *, sync: bool) -> None:
    journal = Journal(path, sync=sync)
    try:
        if journal.path.exists():
            raise StorageError(f"{path} already exists. Go on from it with Experiment.recover, or choose another name.")
        journal.rewrite(lambda file: write(calls, file, path))
    except BaseException:
        journal.close()
        raise
    _keep(calls, journal)


def _keep(calls: Calls, journal: Journal) -> None:
    calls.store.journal = journal
    calls.keep_agent_for_journal()
    if _fits_snapshot(calls):
        journal.write_checkpoint = lambda file: write(calls, file, journal.path)


def _fits_snapshot(calls: Calls) -> bool:
    """Otherwise only the calls themselves can rebuild the agent."""
    agent = calls.live.engine.agent
    return not agent.has_state or bool(agent.state())


def recover(path: str | Path, *, sync: bool, read_only: bool, **options: Any) -> Calls:
    if not os.path.isfile(path):
        raise StorageError(f"Cannot read the journal {path}: there is no such file.")
    journal = None if read_only else Journal(path, sync=sync)
    calls = None
    try:
        with open(path, "rb") as file:
            reader = JournalReader(path, file)
            calls = read(reader.checkpoint, path, **options)
            reader.checkpoint.close()
            start = io.BytesIO()
            events: list[Any] | None = None
            if reader.version < VERSION and not _fits_snapshot(calls):
                write(calls, start, path)
                events = []
            _replay(calls, reader, events)
        if journal is None:
            calls.store.stop_writing(calls.live, f"This is a view of {path}, opened with read_only=True.")
            return calls
        _check_log_is_not_ahead(calls, path)
        journal.resume(reader.size, reader.checkpoint_size)
        calls.store.prepare(calls.live)
        _keep(calls, journal)
        if events is not None:
            journal.rewrite(lambda file: file.write(start.getvalue()), events)
        elif reader.version < VERSION:
            journal.rewrite(lambda file: write(calls, file, path))
        return calls
    except BaseException as error:
        if journal is not None:
            journal.close()
        if calls is not None:
            calls.store.release()
        if isinstance(error, OSError):
            raise StorageError(f"Cannot read {path}: {error.strerror or error}.") from error
        raise


def _check_log_is_not_ahead(calls: Calls, path: str | Path) -> None:
    folder = calls.store.folder
    decided = calls.live.engine.state.decided
    if folder is not None and not folder.refusal and (logged := folder.last_step()) > decided:
        raise StorageError(
            f"{path} has {decided:,} decisions, but its log has {logged:,}, so the journal was cut short or replaced "
            f"by an older one. Put the latest journal back. Or, to go on without the other decisions, move "
            f"{folder.later_parts()[0].name} and any later parts out of {folder.path}."
        )


def _replay(calls: Calls, reader: JournalReader, applied: list[Any] | None) -> None:
    """A journal's actions and probabilities stand, whatever today's agent would choose."""
    live = calls.live
    try:
        for kind, *values in upgraded_events(
            reader.version, reader.calls(), live, functools.partial(late_record, live)
        ):
            if kind == "decisions":
                _replay_decisions(calls, *values)
            elif kind == "rewards":
                _replay_rewards(calls, *values)
            elif kind == "expire":
                live.limit_backlog()
                Expired(live.engine, min(int(values[0]), live.engine.state.decided)).apply(live)
            else:
                Changed(live, [kind, *values]).apply(live)
            if applied is not None:
                applied.append([[kind, *values]])
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AssertionError) as error:
        raise StorageError(f"{reader.path} is damaged at line {reader.line:,}: {error!r}.") from error
    calls.live.rules.upkeep_at = -1


def _replay_decisions(
    calls: Calls, first: int, count: int, slots: int, now: float, text: str, keys: Any, labels: Any
) -> None:
    engine = calls.live.engine
    staged = calls.staging.blank(engine, count, slots if engine.candidate_schema else len(engine.actions))
    staged.memory.data[:] = base64.b64decode(text)
    units, items = (len(book) + len((labels or {}).get(book.name, (0, ()))[1]) for book in (engine.units, engine.items))
    items += len(engine.actions)
    if first != engine.state.decided or not kernels.are_in_range(staged.proposal, units, items):
        raise ValueError("a decision is out of place")
    staged.new = {}
    engine.make_room_for_units(units)
    engine.make_room_for_actions(items)
    if calls.propose(engine, staged, now, keeps_choices=True) != kernels.DONE:
        raise ValueError("a context does not fit the features")
    Decided(engine, (), staged, keys, labels, now).apply(calls.live)


def _replay_rewards(calls: Calls, text: str, late: list[list[Any]]) -> None:
    engine = calls.live.engine
    rows = np.frombuffer(bytearray(base64.b64decode(text))).reshape(-1, kernels.METRICS + len(engine.metrics))
    if not kernels.are_pending(engine.state, rows):
        raise ValueError("a reward has no pending decision")
    event = Rewarded(engine, (), rows, np.array(list(map(tuple, late)), LATE)) if late else Rewarded(engine, (), rows)
    event.apply(calls.live)
