"""What is averaged: the reward less the cost of its action, and where units were randomised, each unit's total."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.data.design import is_sticky
from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.errors import InputError, check_number
from banditsim.stats.crossfit import Rows
from banditsim.stats.sums import Floats, Sums, unit_totals


def net_of_costs(log: Log, action_costs: Mapping[Any, float]) -> Log:
    """The log with each action's cost taken from its reward, or added to its cost."""
    if not isinstance(action_costs, Mapping):
        raise InputError(f"action_costs must be a dict from action to cost, such as {{{log.actions[0]!r}: 0.1}}.")
    costs = np.zeros(len(log.actions))
    for label, cost in action_costs.items():
        costs[find_label(log.actions, label)] = check_number(f"The cost of action {label}", cost)
    if not costs.any():
        return log
    net = copy.copy(log)
    net.reward = log.reward - costs[log.action_index]
    net.full_rewards = None if log.full_rewards is None else log.full_rewards - costs
    net.cap = None
    return net


def guardrail_values(log: Log, name: str) -> Floats:
    """Another outcome, with no change of sign. It is NaN where it is missing."""
    values = log.metric(name)
    if np.isinf(values).any() or np.isnan(values).all():
        raise InputError(f"Guardrail {name!r} must hold finite numbers.")
    return values


def first_rows_if_sticky(log: Log) -> Rows | None:
    """Each unit's first row if actions were drawn for whole units and some unit returned, and otherwise None."""
    if log.unit_index is None or not is_sticky(log):
        return None
    _, first = np.unique(log.unit_index, return_index=True)
    return np.sort(first) if len(first) < len(log) else None


def visits_depend_on_action(log: Log, first: Rows) -> bool:
    """Whether units that first drew different actions have different numbers of rows, by Wald's test of equal means."""
    from scipy.special import chdtrc

    assert log.unit_index is not None
    visits = np.bincount(log.unit_index)[log.unit_index[first]]
    if not np.ptp(visits):
        return False
    weights = (1.0 if log.weight is None else log.weight[first]) / log.propensity[first]
    drawn = log.action_index[first]
    by_action = [Sums.of(visits[drawn == action], weights[drawn == action]) for action in np.unique(drawn)]
    by_action = [each for each in by_action if each.effective_rows >= tuning.FEW_ROWS]
    if len(by_action) < 2:
        return False
    means = np.array([each.mean for each in by_action])
    precisions = 1 / np.maximum([each.variance for each in by_action], 1e-12)
    statistic = precisions @ np.square(means - np.average(means, weights=precisions))
    return bool(chdtrc(len(means) - 1, statistic) < tuning.VISITS_TEST_LEVEL)


def totals_by_unit(log: Log, first: Rows, guardrails: Sequence[str]) -> Log:
    """A row for each unit: its first one, with the totals of its outcomes."""
    assert log.unit_index is not None
    places = log.unit_index[first]

    def totals(values: Floats) -> Floats:
        known = unit_totals(~np.isnan(values) * 1.0, log.unit_index)[places] > 0
        return np.where(known, unit_totals(np.nan_to_num(values), log.unit_index)[places], np.nan)

    units = log.take(first)
    units.reward = totals(log.reward)
    units.full_rewards = None if log.full_rewards is None else totals(log.full_rewards)
    units.metrics |= {name: totals(guardrail_values(log, name)) for name in guardrails}
    units.unit_index = None
    units.units = None
    units.cap = None
    return units
