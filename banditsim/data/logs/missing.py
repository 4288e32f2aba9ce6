"""Decisions whose outcome is missing: left out, or stood for by similar ones."""

from typing import TypeVar

import numpy as np

from banditsim import limits
from banditsim.data.features import Context, Feature
from banditsim.data.logs.base import DISCARDED, LogColumns
from banditsim.errors import InputError, check_choice

AnyLog = TypeVar("AnyLog", bound=LogColumns)

DROP_CAUTION = "That is right only if they went missing by chance."
REWEIGHT_CAUTION = "That is right only if the context and the action explain which outcomes went missing."


def check_missing_outcome(how: str) -> str:
    return check_choice("--missing-outcome (missing_outcome=)", how, ("drop", "reweight"))


def dropped(log: AnyLog) -> AnyLog:
    """The log with every decision that has no outcome discarded."""
    whole = log.decisions()
    assert whole.status is not None
    whole.status = np.where(np.isnan(whole.reward), np.int8(DISCARDED), whole.status)
    whole.missing_outcome = "drop"
    return whole.set_pending_aside()


def reweighted(whole: AnyLog, context: Context | None, seed: int) -> AnyLog:
    """The decisions that have an outcome, weighted up to stand for the similar ones that have none.

    The weight is one over the cross-fitted probability that the outcome was observed, given the context and the
    action (Robins, Rotnitzky and Zhao 1994), scaled so that each action keeps its total weight.
    """
    from banditsim.data.propensity import estimate_propensity

    seen = ~np.isnan(whole.reward)
    compared = whole.by_position() if len(whole.actions) > limits.ACTIONS else whole
    action = compared.action_index
    count = len(compared.actions)
    if context is None:
        context = Context((), np.empty((len(whole), 0)))
    known = Context(
        (*context.features, Feature("the action", tuple(map(str, compared.actions)))),
        np.column_stack([context.values, action]),
    )
    chance_seen, _ = estimate_propensity(
        known, seen.astype(np.int32), 2, seed=seed, units=whole.unit_index, weights=whole.weight
    )
    before = np.ones(len(whole)) if whole.weight is None else whole.weight
    after = before[seen] / chance_seen[seen]
    wanted = np.bincount(action, before, count)
    reached = np.bincount(action[seen], after, count)
    lost = np.flatnonzero((wanted > 0) & (reached == 0))
    if len(lost):
        raise InputError(f"No row of action {compared.actions[lost[0]]!r} has an outcome, so none can stand for them.")
    log = whole.take(np.flatnonzero(seen))
    log.weight = after * (wanted / np.where(reached > 0, reached, 1))[action[seen]]
    log.missing_outcome = "reweight"
    return log
