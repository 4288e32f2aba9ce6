"""The checkpoint file: a zip of a JSON header and plain arrays, described in docs/checkpoints.md."""

import json
import operator
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError
from banditsim.jit.structs import Struct
from banditsim.models.river import named
from banditsim.online.engine.decision_log import Page
from banditsim.online.engine.engine import Trial
from banditsim.online.engine.stopping import CUSTOM

VERSION = 1
Arrays = dict[str, NDArray[Any]]

# All that a run changes. Whatever the settings and features determine is rebuilt from them, never read from a file.
_STATE = {
    "": "key warmup head_start decided settled observed discarded defaulted reward_sum",
    "ridge.": "root sums squares count refitted_at next_refit reward_anchor noise centre scale anchored unvaried "
    "low high encoder.anchor",
    "clipper.": "forced scales_of unspanned lower upper direction smallest rows_at_solve",
    "exploration.": "seen greedy_seen weights gradients",
    "tally.": "count stopped_on sums noise headroom residual_variance matched lowest highest at_lowest at_highest "
    "at_zero challenges surprise side_sums side_squares",
    "watch.": "armed fired fired_at fired_on bound",
}
_PATHS = [prefix + name for prefix, names in _STATE.items() for name in names.split()]
_PAGE_PARTS = ("decisions", "contexts", "probabilities")


def state_of(engine: Struct) -> Arrays:
    return {path: np.asarray(operator.attrgetter(path)(engine)) for path in _PATHS}


def restore_state(engine: Struct, arrays: Arrays) -> None:
    for path, now in state_of(engine).items():
        if arrays[path].shape != now.shape:
            raise ValueError(f"{path} has the wrong shape")
        parent, _, name = path.rpartition(".")
        if now.ndim:
            now[...] = arrays[path]
        else:
            setattr(operator.attrgetter(parent)(engine) if parent else engine, name, arrays[path].item())


def write(file: IO[bytes], kind: str, trial: Trial, header: dict[str, Any], arrays: Arrays) -> None:
    pages = [*trial.archive.pages, trial.page]
    arrays = state_of(trial.engine) | arrays
    if trial.models is not None:
        if not trial.archive.in_memory or trial.engine.head_start:
            raise InputError("A river model is saved as the rows it learnt, so it needs log=True and no warm start.")
        arrays["taught"] = np.array(trial.models.taught, dtype=np.int64)
    if trial.design.to_json()["exploration"] == "your classifier":
        raise InputError("A river exploration model cannot be saved. The built-in 'logistic' model can.")
    for index, page in enumerate(pages):
        arrays |= {f"page.{index}.{part}": getattr(page, part) for part in _PAGE_PARTS}
    stamp = {"format": f"banditsim {kind}", "version": VERSION, "pages": [page.first for page in pages]}
    text = json.dumps(stamp | {"stopped_by": trial.stopped_by} | header, default=lambda number: number.item())
    np.savez(file, allow_pickle=False, header=np.frombuffer(text.encode(), np.uint8), **arrays)


@contextmanager
def opened(source: Any, name: str | Path, kind: str) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """A checkpoint's header and arrays. Whatever fails while they are put to use is blamed on the file."""
    try:
        with zipfile.ZipFile(source) as archive:
            arrays = {
                entry.removesuffix(".npy"): np.lib.format.read_array(archive.open(entry), allow_pickle=False)
                for entry in archive.namelist()
            }
        header = json.loads(arrays["header"].tobytes())
        if header["version"] > VERSION:
            raise InputError(f"It was written by a newer banditsim (checkpoint version {header['version']}).")
        if header["format"] != f"banditsim {kind}":
            raise InputError(f"It is the checkpoint of a {header['format']}, not of a {kind}.")
        yield header, arrays
    except InputError as error:
        raise InputError(f"Cannot open {name}. {error}") from error
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}.") from error
    except Exception as error:  # zip, numpy and JSON each have their own ways to fail on damaged bytes
        raise InputError(f"{name} is damaged, or is not a checkpoint ({type(error).__name__}: {error}).") from error


def restore(trial: Trial, header: dict[str, Any], arrays: Arrays) -> None:
    """Bring a fresh trial of the same design and features to the stored state."""
    engine = trial.engine
    restore_state(engine, arrays)
    pages = [
        Page(first, *(arrays[f"page.{index}.{part}"] for part in _PAGE_PARTS))
        for index, first in enumerate(header["pages"])
    ]
    last, played = pages[-1], pages[-1].decisions[["action", "greedy"]]
    if not (  # the kernels index with these, unchecked
        last.first <= engine.settled <= engine.decided == last.first + len(last)
        and last.contexts.shape == (len(last), len(trial.features))
        and last.probabilities.shape == (len(last), len(trial.actions))
        and all(((played[name] >= 0) & (played[name] < len(trial.actions))).all() for name in ("action", "greedy"))
        and 0 <= engine.clipper.unspanned < engine.ridge.encoder.width
        and 0 <= engine.watch.fired <= CUSTOM
    ):
        raise ValueError("its parts do not fit together")
    trial.open_page(last)
    trial.flushed = trial.events
    trial.archive.pages, trial.archive.resumed = pages[:-1], (last.first, len(last))
    trial.stopped_by, trial.monitored, trial.looked_at = header["stopped_by"], engine.settled, engine.observed
    for page in pages if trial.monitors else ():
        trial.show_monitors(page.between(0, engine.settled))
    if trial.models is not None:
        firsts = [page.first for page in pages]
        for step in arrays["taught"].tolist():
            page = pages[np.searchsorted(firsts, step, side="right") - 1].between(step, step + 1)
            row = named(trial.features, page.contexts[0])
            trial.models.learn(step, row, int(page.decisions["action"][0]), float(page.decisions["reward"][0]))
