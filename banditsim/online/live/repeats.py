"""Calls about decisions that were made, or answered, before: retries, repeated rewards and late ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.logs.base import DEFAULTED, DISCARDED, OBSERVED, PENDING
from banditsim.data.names import plain
from banditsim.data.offers import Offers
from banditsim.errors import DuplicateError, InputError
from banditsim.jit.structs import Matrix
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.requests import checked_id
from banditsim.online.live.decisions import Decision
from banditsim.online.live.events import Live
from banditsim.online.live.kernels import METRICS, REWARD, STEP
from banditsim.online.records import NEVER, LogChunk
from banditsim.stats.late import LATE


def _row_of(engine: Engine, step: int) -> LogChunk | None:
    return engine.rows(step, step + 1) if step >= engine.first_held else None


def _items(row: LogChunk) -> NDArray[Any]:
    return row.items[0] if row.items.size else np.arange(row.probabilities.shape[1])


def earlier_decision(engine: Engine, id: Any, step: int) -> Decision:
    row = _row_of(engine, step)
    if row is None:
        raise DuplicateError(f"The id {id!r} was used before, and its decision is too old to be given again.")
    items = _items(row)
    offered = row.predictions[0] != -np.inf
    action, greedy = (int(row.decisions[name][0]) for name in ("action", "greedy"))
    probabilities = row.probabilities[0, offered]
    if engine.actions:
        probabilities = np.zeros(len(engine.actions))
        probabilities[items[offered]] = row.probabilities[0, offered]
    labels = engine.actions or engine.items.labels
    return Decision(
        id, labels[items[action]], float(row.probabilities[0, action]), probabilities, labels[items[greedy]]
    )


def check_retry(engine: Engine, id: Any, step: int, available: Any, unit: Any, candidates: Any) -> None:
    """A retry may leave out what it asked for the first time, but it may not ask for something else."""
    row = _row_of(engine, step)
    if row is None:
        return
    label = checked_id(unit, "A unit")
    if label is not None and engine.units.find(label) != row.decisions["unit"][0]:
        raise DuplicateError(f"The id {id!r} was used for another unit. Give each decision an id of its own.")
    offered = set(_items(row)[row.predictions[0] != -np.inf].tolist())
    asked: set[Any] = offered
    if candidates is not None:
        asked = {engine.items.find(item) for item in candidates}
    elif available is not None:
        asked = {
            place
            for place in Offers(engine.actions).places(available)
            if engine.state.retired_at[place] > step or place in offered
        }
    if asked != offered:
        raise DuplicateError(
            f"The id {id!r} was used with other actions on offer. Give each decision an id of its own."
        )


def check_same_request(id: Any, first: Sequence[Any], again: Sequence[Any]) -> None:
    """Of one id twice in a batch. Each has the offer, the unit and the candidates."""
    if any(new is not None and repr(new) != repr(old) for old, new in zip(first, again, strict=True)):
        raise DuplicateError(
            f"The batch has the id {id!r} twice, for another unit or offer. Give each an id of its own."
        )


def sorted_out(
    live: Live, rows: Matrix, ids: Sequence[Any], is_discard: bool, allow_repeat: bool, now: float
) -> tuple[Matrix, NDArray[Any]]:
    """The rewards that are in time, and the late ones. Repeats are left out, or refused like any other fault."""
    engine = live.engine
    kept = []
    late = []
    state = engine.state
    earlier: dict[int, list[float]] = {}
    for place, (id, row) in enumerate(zip(ids, rows.tolist(), strict=True)):
        step = int(row[STEP])
        if not 0 <= step < state.decided:
            live.ids.step_of(id, state.decided)
        if not is_discard:
            _check_reward(live, id, row[REWARD])
        if step in earlier:
            if not (allow_repeat and _same(earlier[step][REWARD:], row[REWARD:])):
                raise DuplicateError(f"The batch has the id {plain(id)!r} twice. The duplicate is refused.")
        elif step >= state.settled and state.buffer.decisions["status"][step - state.buffer.first] == PENDING:
            kept.append(place)
        elif _is_late(live, id, row, is_discard, allow_repeat, now):
            late.append(late_record(live, step, row[REWARD]))
        earlier[step] = row
    return rows[kept], np.array(late, LATE)


def _check_reward(live: Live, id: Any, reward: float) -> None:
    if not abs(reward) <= limits.REWARD_SIZE:
        raise InputError(
            f"The reward of decision {plain(id)!r} is {reward}, not a number within ±{limits.REWARD_SIZE:g}."
        )
    if not live.rules.low <= reward <= live.rules.high:
        bounds = (live.rules.low, live.rules.high)
        raise InputError(f"The reward of decision {plain(id)!r} is {reward:g}, outside the bounds {bounds}.")


def _is_late(live: Live, id: Any, row: list[float], is_discard: bool, allow_repeat: bool, now: float) -> bool:
    """For a decision that is no longer pending: whether this is its late reward, and not a repeat to ignore."""
    engine = live.engine
    rules = live.rules
    step = int(row[STEP])
    reward = row[REWARD]
    known = _row_of(engine, step)
    status = None if known is None else known.decisions["status"][0]
    if rules.by_clock:
        is_past = known is None or not now - known.decisions["time"][0] < rules.window
    else:
        is_past = engine.state.decided - step - 1 >= rules.window
    if known is not None and status == DISCARDED:  # `waited` tells of a window that a wrong clock closed early
        is_past = is_past or known.decisions["waited"][0] > 0 or engine.state.decided - step > rules.backlog
    is_past = is_past or status == DEFAULTED
    if known is not None and status == OBSERVED:
        before = [float(known.decisions["reward"][0]), *known.metrics[0].tolist()]
        is_same = not is_discard and _same(before, [reward, *row[METRICS:]])
    elif is_past and not is_discard and step not in live.late:
        return True
    else:
        is_same = (is_past or status == DISCARDED) if is_discard else live.late.get(step) == reward
    if is_same if allow_repeat else is_past:
        return False
    what = "was discarded" if status == DISCARDED and not is_past else "already has its reward"
    what = "already has its reward, or was discarded" if status is None else what
    raise DuplicateError(f"Decision {plain(id)!r} {what}. The duplicate is refused.")


def late_record(live: Live, step: int, reward: float) -> tuple[Any, ...]:
    state = live.engine.state
    known = _row_of(live.engine, step)
    taken = live.rules.default_reward
    if math.isnan(taken) or (known is not None and known.decisions["status"][0] == DISCARDED):
        taken = state.reward_sum / max(state.settled_rewards, 1)
    if known is None:
        return NEVER, step, -1, 0, 1.0, reward, reward - taken
    slot, greedy = (int(known.decisions[name][0]) for name in ("action", "greedy"))
    return NEVER, step, _items(known)[slot], slot == greedy, known.probabilities[0, slot], reward, reward - taken


def _same(before: list[float], now: list[float]) -> bool:
    """Metrics that appeared in between count as missing before."""
    padded = [*before, *[math.nan] * (len(now) - len(before))]
    return all(old == new or (old != old and new != new) for old, new in zip(padded, now, strict=True))
