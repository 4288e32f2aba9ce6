"""Policies on a log with candidates. Its actions are the slots of each row's list, however many items there are."""

import copy
from typing import Any

import numpy as np

from banditsim.data.candidates import EMPTY, Candidates
from banditsim.data.log import Log
from banditsim.offline.choices import Choices, Deterministic, Logged, Stochastic, check_shares
from banditsim.offline.target_policy import TargetPolicy


def _with_column(table: Any, value: Any) -> Any:
    return None if table is None else np.column_stack([table, np.full(len(table), value)])


def by_slot(log: Log) -> Log:
    """The log by position, with one last slot that is never on offer: that of any item which a row does not hold."""
    if log.candidates is None:
        return log
    slots = copy.copy(log.by_position())
    slots.actions = tuple(range(log.candidates.slots + 1))
    slots.available = _with_column(log.candidates.offered, False)
    slots.probabilities = _with_column(slots.probabilities, 0.0)
    slots.full_rewards = _with_column(slots.full_rewards, 0.0)
    slots.predictions = None
    return slots


def _is_by_position(policy: Any, slots: int) -> bool:
    """Whether it is a table with a column for each slot, and not one for each item."""
    named = [name for name in getattr(policy, "columns", ()) if not isinstance(name, int)]
    try:
        return not named and np.ndim(policy[:1]) == 2 and np.shape(policy)[1] == slots > 1
    except (TypeError, ValueError):
        return False


def _in_slots(by_item: Choices, candidates: Candidates, *, is_fixed: bool) -> Choices:
    """Fixed probabilities are shared out among the items on offer, wherever any of theirs is."""
    if isinstance(by_item, Deterministic):
        slot = candidates.slot_of(np.asarray(by_item.index, np.int32))
        return Deterministic(np.where(slot == EMPTY, candidates.slots, slot))
    table = np.take_along_axis(by_item.table, candidates.items, axis=1) * candidates.offered
    on_offer = table.sum(axis=1, keepdims=True)
    if is_fixed:
        table /= np.where(on_offer > 0, on_offer, 1.0)
    else:
        check_shares(by_item.table)
    elsewhere = np.round(1 - table.sum(axis=1), 2)  # probabilities may have been rounded
    return Stochastic(np.column_stack([table, np.maximum(elsewhere, 0.0)]))


def choices_on(target: TargetPolicy, log: Log) -> Choices:
    """A policy's choices on any log, also on one from `by_slot`."""
    candidates = log.candidates
    if candidates is None or log.actions_are_items:
        return target.choices(log)
    if target.is_logged:
        return Logged(log.action_index, log.propensity)
    view = copy.copy(log)
    view.available = None
    if target.is_row_by_row and _is_by_position(target.policy, candidates.slots):
        view.actions = tuple(range(candidates.slots))
        by_position = target.choices(view)
        assert isinstance(by_position, Stochastic)
        return Stochastic(_with_column(by_position.table, 0.0))
    view.actions = log.item_labels
    return _in_slots(target.choices(view), candidates, is_fixed=target.is_rule)
