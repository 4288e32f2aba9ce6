"""The decisions of a version 2 checkpoint, and of the log parts beside it, as the tables of version 3."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.jit.structs import within
from banditsim.stats.running import padded
from banditsim.storage import Arrays

Array = NDArray[Any]

PENDING, OBSERVED, DISCARDED, DEFAULTED = range(4)
_OLD_DECISION = np.dtype(
    [
        *((name, "f8") for name in ("reward", "mean", "greedy_propensity", "ordered_mean", "time")),
        *((name, "f4") for name in ("headroom", "noise", "variance")),
        ("unit", "i4"),
        *((name, "i2") for name in ("action", "greedy", "ordered_greedy")),
        *((name, "i1") for name in ("status", "forced")),
    ]
)
DECISION = np.dtype(
    [
        *((name, "f8") for name in ("reward", "greedy_mean", "played_mean", "greedy_propensity", "time")),
        *((name, "f4") for name in ("noise", "greedy_noise")),
        *((name, "i4") for name in ("unit", "waited")),
        *((name, "i2") for name in ("action", "greedy")),
        *((name, "i1") for name in ("status", "forced")),
    ],
    align=True,
)
_ABSENT = {"contexts": np.nan, "probabilities": 0.0, "predictions": -np.inf, "metrics": np.nan}


def blank_decisions(count: int) -> Array:
    """With the fields of version 2 that are still of use."""
    decisions = np.zeros(count, _OLD_DECISION)
    decisions["unit"] = -1
    decisions["time"] = np.nan
    return decisions


def unknown_predictions(probabilities: Array, design: dict[str, Any]) -> Array:
    """NaN where an action was on offer. With a floor, every such action had some probability."""
    has_floor = design["agent_options"]["clipping"]["floor"] > 0
    return np.where((probabilities == 0) & has_floor, -np.inf, np.nan)


@dataclass(frozen=True)
class Rows:
    """Consecutive decisions of version 2, from step `first`. Tables have a column for each action that there was."""

    first: int
    decisions: Array
    contexts: Array
    probabilities: Array
    predictions: Array
    metrics: Array

    @classmethod
    def stored(cls, prefix: str, firsts: Sequence[int], arrays: Arrays) -> list[Self]:
        return [cls(first, **within(f"{prefix}.{index}", arrays)) for index, first in enumerate(firsts)]

    @property
    def tables(self) -> Arrays:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @property
    def stop(self) -> int:
        return self.first + len(self.decisions)

    @property
    def rewarded(self) -> Array:
        return np.isin(self.decisions["status"], (OBSERVED, DEFAULTED))

    def between(self, start: int, stop: int) -> "Rows":
        rows = slice(max(start - self.first, 0), max(stop - self.first, 0))
        return Rows(self.first + rows.start, **{name: table[rows] for name, table in self.tables.items()})

    def put(self, places: Array, probabilities: Array, predictions: Array) -> None:
        """Fill in some rows from tables that may lack the latest actions."""
        shape = (0, self.probabilities.shape[1])
        self.probabilities[places] = padded(probabilities, shape)
        self.predictions[places] = padded(predictions, shape, -np.inf)


def joined(chunks: Sequence[Rows]) -> Rows:
    """Earlier chunks lack the features, actions and metrics that came later."""
    tables = {"decisions": np.concatenate([chunk.decisions for chunk in chunks])}
    for name, absent in _ABSENT.items():
        shape = (0, getattr(chunks[-1], name).shape[1])
        tables[name] = np.concatenate([padded(getattr(chunk, name), shape, absent) for chunk in chunks])
    return Rows(chunks[0].first, **tables)


def _without_contexts(rows: Rows, header: dict[str, Any]) -> Rows:
    """No figure needs more of an earlier row's context than that there was one."""
    shape = (len(rows.decisions), len(header["schema"]["features"]))
    return replace(rows, contexts=np.broadcast_to(0.0, shape))


def remembered_rows(header: dict[str, Any], arrays: Arrays, stop: int) -> list[Rows]:
    """What a live experiment kept, for retries and late rewards, of the decisions just before `stop`."""
    chunks: list[Rows] = []
    for rows in reversed(Rows.stored("recent", header.get("recent", ()), arrays)):
        if rows.stop != (chunks[0].first if chunks else stop):
            break
        predictions = unknown_predictions(rows.probabilities, header["design"])
        chunks.insert(0, _without_contexts(replace(rows, predictions=predictions), header))
    return chunks


def logged_rows(
    parts: Iterator[Any], header: dict[str, Any], arrays: Arrays, stop: int, remembered: Sequence[Rows]
) -> Iterator[Rows]:
    """The decisions before `stop`, from a `Log` of each part of a folder. A step that no part has was discarded."""
    units = {str(label): code for code, label in enumerate(header["units"])}
    first = 0
    for log in parts:
        rows = _logged(log, first, units, header, arrays)
        first = rows.stop
        for known in remembered:  # which has what a part lacks: discarded rows, statuses and the in-order model's means
            source = known.between(rows.first, rows.stop)
            target = rows.between(known.first, known.stop)
            target.decisions[:] = source.decisions[list(_OLD_DECISION.names or ())]
            discarded = np.flatnonzero(~source.rewarded)
            target.put(discarded, source.probabilities[discarded], source.predictions[discarded])
        yield _without_contexts(rows, header)
    if first < stop:
        yield _without_contexts(_discarded(first, stop, header), header)


def _discarded(first: int, stop: int, header: dict[str, Any]) -> Rows:
    count = stop - first
    actions = len(header["actions"])
    decisions = blank_decisions(count)
    decisions["status"] = DISCARDED
    decisions["reward"] = np.nan
    probabilities = np.zeros((count, actions))
    predictions = np.full((count, actions), -np.inf)
    predictions[:, 0] = 0.0
    metrics = np.full((count, len(header["metrics"])), np.nan)
    return Rows(first, decisions, np.empty((count, 0)), probabilities, predictions, metrics)


def _logged(log: Any, first: int, units: dict[str, int], header: dict[str, Any], arrays: Arrays) -> Rows:
    """Scores take the means of the model that decided, or in version 1 the mean reward. Either leaves them unbiased."""
    rows = _discarded(first, int(log.step[-1]), header)
    places = log.step - 1 - first
    predictions = unknown_predictions(log.probabilities, header["design"])
    if log.predictions is not None:
        predictions = np.where(True if log.available is None else log.available, log.predictions, -np.inf)
    rows.put(places, log.probabilities, predictions)
    for name, values in log.metrics.items():
        rows.metrics[places, header["metrics"].index(name)] = values
    usual = float(arrays["step.reward_sum"] / arrays["step.settled_rewards"])
    means = within_rewards(np.nan_to_num(rows.predictions[places, log.greedy_index], nan=usual), arrays)
    known = {
        "status": OBSERVED,
        "reward": log.reward,
        "action": log.action_index,
        "greedy": log.greedy_index,
        "ordered_greedy": log.greedy_index,
        "greedy_propensity": rows.probabilities[places, log.greedy_index],
        "mean": means,
        "ordered_mean": means,
        "time": np.nan if log.time is None else log.time,
    }
    if log.units is not None:
        codes = np.array([-1 if label is None else units[str(label)] for label in log.units])
        known["unit"] = codes[log.unit_index]
    for name, values in known.items():
        rows.decisions[name][places] = values
    return rows


def within_rewards(means: Array, arrays: Arrays) -> Array:
    _, lowest, highest, _ = arrays["model.port"]
    return np.clip(means, lowest, highest) if lowest <= highest else means


def upgraded_tables(rows: Rows, arrays: Arrays, window: dict[str, Any], catalogue: Array | None) -> Arrays:
    old = rows.decisions
    steps = np.arange(len(rows.decisions))
    in_order = _in_order_means(rows)
    decisions = np.zeros(len(old), DECISION)
    for name in ("reward", "greedy_propensity", "time", "unit", "action", "greedy", "status", "forced"):
        decisions[name] = old[name]
    decisions["greedy_mean"] = old["mean"]
    played_mean = within_rewards(in_order[steps, old["action"]], arrays)
    decisions["played_mean"] = np.where(old["action"] == old["greedy"], old["mean"], played_mean)
    decisions["noise"] = np.square(old["noise"])
    decisions["greedy_noise"] = old["variance"]
    decisions["waited"] = _waited(old, window)
    tables = rows.tables | {"decisions": decisions, "in_order": in_order}
    tables |= {"items": np.empty((len(old), 0), np.int32), "candidates": np.empty((len(old), 0, 0))}
    if catalogue is not None:
        tables |= _by_slot(tables, catalogue)
    return tables | {"leverages": _leverages(rows, decisions["action"], tables["in_order"])}


def _in_order_means(rows: Rows) -> Array:
    """Only two were kept. The others lie as far from the greedy action's as they did for the model that decided."""
    old = rows.decisions
    steps = np.arange(len(rows.decisions))
    gaps = rows.predictions - rows.predictions[steps, old["greedy"]][:, None]
    means = old["mean"][:, None] + np.where(np.isnan(gaps), 0.0, gaps)
    means[steps, old["ordered_greedy"]] = old["ordered_mean"]
    return np.where(rows.predictions == -np.inf, -np.inf, means)


def _waited(old: Array, window: dict[str, Any]) -> Array:
    """A discard was not told from a window that closed, so each counts as one."""
    steps = np.arange(len(old))
    if window["length"] is None:
        return np.zeros(len(old))
    if window["by_clock"]:
        times = np.fmax.accumulate(np.nan_to_num(old["time"]))
        closed_at = times.searchsorted(times + window["length"], "right")
    else:
        closed_at = np.minimum(steps + 1 + np.ceil(window["length"]), len(old))
    return (old["status"] >= DISCARDED) * (closed_at - steps - 1)


def side_by_side(offered: Array) -> tuple[Array, Array]:
    """A catalogue's items now lie in slots. For each: its old column, and its item or -1 if it is empty."""
    order = np.argsort(~offered, axis=1, kind="stable")[:, : offered.sum(axis=1).max(initial=1)]
    return order, np.where(np.take_along_axis(offered, order, axis=1), order, -1).astype(np.int32)


def _by_slot(tables: Arrays, catalogue: Array) -> Arrays:
    """The decisions are changed in place, to name their slots."""
    order, items = side_by_side(tables["predictions"] != -np.inf)
    for name in ("action", "greedy"):
        tables["decisions"][name] = (items == tables["decisions"][name][:, None]).argmax(axis=1)
    listed = {name: np.take_along_axis(tables[name], order, 1) for name in ("probabilities", "predictions", "in_order")}
    return listed | {"items": items, "candidates": np.where(items[..., None] >= 0, catalogue[items], np.nan)}


def _leverages(rows: Rows, slots: Array, means: Array) -> Array:
    """They were not kept, but the headroom that they gave was. These give `ceiling` that same headroom again."""
    old = rows.decisions
    played = (np.arange(means.shape[1]) == slots[:, None]) & rows.rewarded[:, None]
    runner_up, best = np.sort(padded(means, (0, 2), -np.inf), axis=1)[:, -2:].T
    with np.errstate(all="ignore"):
        errors = (old["headroom"] + best - runner_up) / old["noise"]
        allowance = np.where(np.isfinite(errors), errors * errors / 2, 0.0)[:, None]
        level = np.minimum(allowance / tuning.HEADROOM_ERRORS**2, 1 / (played.cumsum(axis=0) - played))
        leverages = level + (allowance - tuning.HEADROOM_ERRORS**2 * level) / tuning.HEADROOM_CONTEXT_ERRORS**2
    return np.where(means == -np.inf, 0.0, leverages.clip(0.0, np.finfo(np.float32).max)).astype(np.float32)
