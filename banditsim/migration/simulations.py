"""What the checkpoint of an earlier version's simulation lacks, and its world can tell."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.structs import within
from banditsim.migration.checkpoints import VERSION, Header
from banditsim.migration.settings import upgraded_settings
from banditsim.storage import Arrays

Array = NDArray[Any]

_GREEDY_MEAN, _BEST_MEAN = 1, 3  # among the clock's totals; the last used to count forced steps
_EVENT = 1
_MOST_ACTIONS = 1_000
_BLOCK_CELLS = 2**20
_SPARSE = 16  # units for each decision, past which hardly any returns


def with_world(
    header: Header, arrays: Arrays, wanted: Header, world: Any, draw: Callable[[int, int], Any], marks: Array
) -> tuple[Header, Arrays]:
    """`wanted` are the call's settings, `draw` gives the run's rows between two steps, and `marks` its snapshots."""
    if header["version"] == VERSION:
        return header, arrays
    header = header | {"settings": upgraded_settings(header, wanted)}
    if header["settings"] != wanted:
        return header, arrays
    new = {"heap": _heap(header, arrays)}
    totals = np.vstack([arrays["snapshot_totals"], arrays["clock.totals"]])
    totals[:, _BEST_MEAN] = np.nan
    marks = np.append(marks[: len(totals) - 1], arrays["step.decided"])
    if world.has_units or "shortfalls" not in arrays:
        totals[:, _BEST_MEAN], last_unit = _best_means(draw, marks, len(world.actions) + len(world.features))
        if world.has_units and not header["units"]:
            header["labels"] = {"unit": _coded_units(arrays["chunk.0.decisions"], last_unit, int(marks[-1]))}
    if "shortfalls" not in arrays:  # version 1 kept its policies, and what they lost on the run's own contexts will do
        lost = np.diff(totals[:, _BEST_MEAN] - totals[:, _GREEDY_MEAN]) / np.diff(marks)
        new["shortfalls"] = np.tile(lost, (len(world.mixture(np.zeros(1, np.int64))), 1))
    return header, arrays | new | {"snapshot_totals": totals[:-1], "clock.totals": totals[-1]}


def _best_means(draw: Callable[[int, int], Any], marks: Array, columns: int) -> tuple[Array, int]:
    """The total of the best mean on offer before each mark, and the highest unit."""
    totals = np.zeros(len(marks))
    last_unit = 0
    size = max(_BLOCK_CELLS // columns, 1)
    for start in range(0, marks[-1], size):
        rows = draw(start, min(start + size, int(marks[-1])))
        best = np.where(True if rows.available is None else rows.available, rows.means, -np.inf).max(axis=1)
        totals += np.append(0.0, best.cumsum())[(marks - start).clip(0, len(best))]
        if rows.unit is not None:
            last_unit = max(last_unit, int(rows.unit.max()))
    return totals, last_unit


def _coded_units(decisions: Array, last_unit: int, decided: int) -> list[int]:
    """Units that were not sticky were their own codes. They stay so, since sums were kept by code, unless sparse."""
    if last_unit < _SPARSE * decided:
        return list(range(last_unit + 1))
    labels, decisions["unit"] = np.unique(decisions["unit"], return_inverse=True)
    return labels.tolist()


def _heap(header: Header, arrays: Arrays) -> Array:
    """A late reward's event also held its action. It now comes with that, its propensity and whether it was greedy."""
    heap = arrays["heap"]
    if header["settings"]["window"] is None:
        return heap
    heap = np.pad(heap, [(0, 0), (0, 3)])
    chunk = within("chunk.0", arrays)
    for entry in heap:
        if entry[_EVENT] >= 0:
            continue
        step, action = divmod(-2 - int(entry[_EVENT]), _MOST_ACTIONS)
        propensity = arrays["step.played"][action] / arrays["step.decided"]
        was_greedy = True
        if (row := step - header["chunks"][0]) >= 0:
            decision = chunk["decisions"][row]
            propensity = chunk["probabilities"][row, decision["action"]]
            was_greedy = decision["action"] == decision["greedy"]
        entry[_EVENT] = -2 - step
        entry[3:] = action, propensity, was_greedy
    return heap
