"""Several decisions in one call, of which some may be retries, and the replies to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from banditsim.data.labels import label_array
from banditsim.data.offers import Offers
from banditsim.data.schema import as_columns
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.requests import ACTION, GREEDY, PROBABILITIES, Batch, Staged
from banditsim.online.live import repeats
from banditsim.online.live.calls import Calls
from banditsim.online.live.decisions import Decision, Decisions, one_each
from banditsim.online.live.ids import id_key


def decide(calls: Calls, contexts: Any, available: Any, units: Any, ids: Any, candidates: Any) -> Decisions:
    live = calls.live
    contexts, count = as_columns(contexts)
    batch = Batch(
        contexts,
        count,
        available=None if available is None else _offers(live.engine, available, count),
        units=None if units is None else one_each("units", units, count),
        candidates=None if candidates is None else one_each("candidates", candidates, count),
    )
    ids = None if ids is None else one_each("ids", ids, count)
    keys = None if ids is None or all(id is None for id in ids) else [None if id is None else id_key(id) for id in ids]
    fresh = list(range(count)) if keys is None else _first_uses(calls, batch, ids, keys)
    first = live.engine.state.decided
    staged = None
    if fresh:
        staged = calls.decide(
            batch if len(fresh) == count else _rows_of(batch, fresh), keys and [keys[row] for row in fresh]
        )
    if keys is None:
        return _replies(live.engine, staged, live.ids.numbers(np.arange(first, first + count)))
    steps = dict(zip(fresh, range(first, first + len(fresh)), strict=True))
    names = np.array([live.ids.number_type(steps[row]) if id is None else id for row, id in enumerate(ids)], object)
    if len(fresh) == count:
        return _replies(live.engine, staged, names)
    steps |= {row: live.ids.steps[key] for row, key in enumerate(keys) if key is not None}
    each = [repeats.earlier_decision(live.engine, names[row], steps[row]) for row in range(count)]
    probabilities = np.zeros((count, max(len(made.probabilities) for made in each)))
    for row, made in zip(probabilities, each, strict=True):
        row[: len(made.probabilities)] = made.probabilities
    actions, greedy = (label_array([getattr(made, name) for made in each]) for name in ("action", "greedy"))
    return Decisions(names, actions, np.array([made.propensity for made in each]), probabilities, greedy)


def _offers(engine: Engine, available: Any, count: int) -> list[Any]:
    """A table with a column for each action is read as a whole, since one of its rows alone may be ambiguous."""
    is_listed = isinstance(available, list | tuple) and (
        engine.catalogue is not None or any(each is None for each in available)
    )
    if is_listed or not engine.actions:
        return one_each("available", available, count)
    return Offers(engine.actions).table(available, count).tolist()


def _request(batch: Batch, row: int) -> list[Any]:
    return [None if column is None else column[row] for column in (batch.available, batch.units, batch.candidates)]


def _first_uses(calls: Calls, batch: Batch, ids: Any, keys: Sequence[str | None]) -> list[int]:
    """The rows that are no retries."""
    fresh = []
    seen = dict[str, int]()
    steps = calls.live.ids.steps
    for row, key in enumerate(keys):
        if key is not None and key in steps:
            repeats.check_retry(calls.live.engine, ids[row], steps[key], *_request(batch, row))
        elif key is not None and seen.setdefault(key, row) != row:
            repeats.check_same_request(ids[row], _request(batch, seen[key]), _request(batch, row))
        else:
            fresh.append(row)
    return fresh


def _rows_of(batch: Batch, rows: list[int]) -> Batch:
    def some(column: Any) -> Any:
        if isinstance(column, dict):
            return {name: some(values) for name, values in column.items()}
        if isinstance(column, np.ndarray):
            return column[rows]
        return None if column is None else [column[row] for row in rows]

    return Batch(some(batch.contexts), len(rows), some(batch.available), some(batch.units), some(batch.candidates))


def _replies(engine: Engine, staged: Staged | None, names: Any) -> Decisions:
    if staged is None:
        nothing = label_array(engine.actions)[:0]
        return Decisions(names, nothing, np.empty(0), np.empty((0, len(engine.actions))), nothing)
    rows = np.arange(staged.count)
    items = staged.requests.items
    slots = staged.choices[:, [ACTION, GREEDY]].astype(np.intp).T
    probabilities = staged.choices[:, PROBABILITIES:].copy()
    propensity = probabilities[rows, slots[0]]
    codes = items[rows, slots] if len(items) else slots
    if engine.catalogue is not None:
        by_slot = probabilities
        probabilities = np.zeros((staged.count, len(engine.actions)))
        probabilities[np.nonzero(items >= 0)[0], items[items >= 0]] = by_slot[items >= 0]
    if engine.candidate_schema is None:
        actions, greedy = label_array(engine.actions)[codes]
    else:
        labels = engine.actions or engine.items.labels
        actions, greedy = (label_array([labels[code] for code in column]) for column in codes.tolist())
    return Decisions(names, actions, propensity, probabilities, greedy)


def among_candidates(engine: Engine, staged: Staged, name: Any) -> Decision:
    """The reply to a single decision."""
    choice = staged.first_choice
    items = staged.item_rows[0]
    probabilities = staged.first_probabilities.copy()
    slot = int(choice[ACTION])
    labels = engine.actions or engine.items.labels
    if engine.actions:
        probabilities = np.zeros(len(labels))
        probabilities[staged.requests.items[0]] = staged.first_probabilities
    return Decision(
        name, labels[items[slot]], choice[PROBABILITIES + slot], probabilities, labels[items[int(choice[GREEDY])]]
    )
