"""The flexible model: what it does at each step, and when it refits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Feature
from banditsim.jit.calls import Hook, call, compiled_hook, python_hook
from banditsim.jit.compile import inner
from banditsim.jit.draws import uniform_at
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, prefixed, struct, within
from banditsim.models.base import ModelPort, ModelSpec, RewardModel
from banditsim.models.flexible.gaussian import (
    Posterior,
    add_shifts,
    new_posterior,
    shift_and_leverage,
    update_kernel,
    whiten,
)
from banditsim.models.flexible.inputs import input_table
from banditsim.models.flexible.refit import ACTION, CELLS, ERROR, NUMBER, PRIORITY, REWARD, STAGES, Refit, compile_fit
from banditsim.models.flexible.trees import update_trees
from banditsim.models.ridge import RidgeModel
from banditsim.models.shared import SharedModel
from banditsim.policies.base import Labels
from banditsim.policies.boosted import (
    KERNEL,
    LINEAR,
    BoostedPolicy,
    Ensemble,
    Inputs,
    check_within,
    member_mean,
    new_ensemble,
    predict_members,
    stacked_mean,
)
from banditsim.policies.linear import GreedyPolicy, LinearPolicy
from banditsim.storage import Arrays

KEPT_ROWS = 16_384
_KEPT_CELLS = 2**22  # wide contexts keep fewer rows
_FIRST_REFIT = 20  # rows
_GROWTH, _LONGEST_GAP = 0.5, 65_536  # from one refit to the next: a share of the rows so far, and rows
_LAG, _LONGEST_LAG = 0.15, 1_024  # from the start of a refit to its use: a share of the time between refits, and rows
_ROOM = 4 * _LONGEST_LAG  # beyond the kept rows, so that none is dropped while a refit runs or catches up
_HALF_LIVES_KEPT = 10
_FEW_CENTRES = 32  # the kernel knows no doubt beyond its centres, so alone it would starve an action that has few
_ERROR_WINDOW = 0.25  # of the rows so far
_SIZED_LATER = ("ensemble", "posterior", "curvatures", "rows", "cells", "leverages")


@struct
class FlexibleState(Struct):
    derived = ("port", "linear", "evaluate", "train", "event", *_SIZED_LATER)

    port: ModelPort
    linear: ModelPort  # the linear member's
    evaluate: Hook  # by address, so that a row gives the same bits whichever call needs it
    train: Hook
    event: Hook  # into Python, once `count` reaches `next_event`
    fitted: int  # without a fit, the next three are empty
    ensemble: Ensemble
    posterior: Posterior
    curvatures: Floats
    shares: Floats
    errors: Matrix  # recent products of the members' errors, each made before its row was learnt
    scored: int
    half_life: float
    count: int
    next_event: int
    rows: Matrix
    used: int
    behind: int  # the rows from here to `switched` came during the last refit, which has yet to learn them
    switched: int
    cells: Matrix  # the context in hand
    action: int
    reward: float
    leverages: Floats


def _evaluate(state: FlexibleState) -> None:
    ensemble, allowed = state.ensemble, state.linear.allowed
    predict_members(ensemble, state.cells[0], allowed)
    whiten(state.posterior, ensemble)
    for action in range(len(allowed)):
        if allowed[action]:
            shift, state.leverages[action] = shift_and_leverage(state.posterior, ensemble, action)
            ensemble.members[KERNEL, action] += shift


def _train(state: FlexibleState) -> None:
    target = (state.reward - state.ensemble.offset) / state.ensemble.scale
    update_kernel(state.posterior, state.ensemble, state.action, target)
    update_trees(state.ensemble, state.curvatures, state.action, target)


@inner()
def _predict_members(state: FlexibleState) -> None:
    """At the port's context, for the actions that the linear member's port allows."""
    call(state.linear.predict)
    if state.fitted:
        for column in range(state.cells.shape[1]):
            state.cells[0, column] = state.port.context[0, column]
        call(state.evaluate)
        for action in range(len(state.leverages)):
            state.ensemble.members[LINEAR, action] = state.linear.means[action]


@inner()
def _mean_and_leverage(state: FlexibleState, action: int) -> tuple[float, float]:
    leverage = state.linear.leverages[action]
    if not state.fitted:
        return state.linear.means[action], leverage
    centres = state.ensemble.centre_counts[action]
    share = (1 - state.shares[LINEAR]) * centres / (centres + _FEW_CENTRES)
    return stacked_mean(state.ensemble, action), leverage + share * (state.leverages[action] - leverage)


def _predict(state: FlexibleState) -> None:
    port = state.port
    for action in range(len(port.means)):
        state.linear.allowed[action] = port.allowed[action]
    _predict_members(state)
    for action in range(len(port.means)):
        if port.allowed[action]:
            port.means[action], port.leverages[action] = _mean_and_leverage(state, action)


@inner()
def _restack(state: FlexibleState, action: int, reward: float) -> None:
    """Move the shares towards those with the least recent squared error (Breiman, 1996), a pair at a time."""
    errors, shares, members = state.errors, state.shares, len(state.shares)
    rate = 1 / (min(_ERROR_WINDOW * state.count, state.scored, state.half_life) + 1)
    state.scored += 1
    for one in range(members):
        error = reward - member_mean(state.ensemble, one, action)
        for other in range(members):
            product = error * (reward - member_mean(state.ensemble, other, action))
            errors[one, other] += rate * (product - errors[one, other])
    for one in range(members):
        other, slope = (one + 1) % members, 0.0
        for member in range(members):
            slope += shares[member] * (errors[other, member] - errors[one, member])
        curvature = errors[one, one] + errors[other, other] - 2 * errors[one, other]
        if curvature > 0:
            moved = min(max(slope / curvature, -shares[one]), shares[other])
            shares[one], shares[other] = shares[one] + moved, shares[other] - moved


@inner(forceinline=True)
def _allow_only(port: ModelPort, action: int) -> None:
    for other in range(len(port.allowed)):
        port.allowed[other] = other == action


@inner()
def _catch_up(state: FlexibleState) -> None:
    row = state.rows[state.behind]
    state.action, state.reward, state.behind = int(row[ACTION]), row[REWARD], state.behind + 1
    for column in range(state.cells.shape[1]):
        state.cells[0, column] = row[CELLS + column]
    _allow_only(state.linear, state.action)
    call(state.evaluate)
    call(state.train)


def _update(state: FlexibleState) -> None:
    port, linear = state.port, state.linear
    action, reward = port.action, port.reward
    if not (port.predicted and linear.allowed[action]):
        _allow_only(linear, action)
        _predict_members(state)
    mean, leverage = _mean_and_leverage(state, action)
    rarity = min(linear.leverages[action], 1.0) * min(state.count + 1, state.half_life)
    linear.action, linear.reward, linear.predicted = action, reward, 1
    call(linear.update)
    port.least_coverage, port.total_coverage = linear.least_coverage, linear.total_coverage
    if state.used < len(state.rows):
        row = state.rows[state.used]
        row[ACTION], row[REWARD], row[NUMBER] = action, reward, state.count
        row[ERROR], row[PRIORITY] = abs(reward - mean), rarity / uniform_at(1, state.count)
        for column in range(port.context.shape[1]):
            row[CELLS + column] = port.context[0, column]
        state.used += 1
    if state.fitted:
        rate = 1 / (min(state.count / 2, state.half_life) + 1)
        port.noise += ((reward - mean) ** 2 / (1 + leverage) - port.noise) * rate
        _restack(state, action, reward)
        state.ensemble.low, state.ensemble.high = min(state.ensemble.low, reward), max(state.ensemble.high, reward)
        state.action, state.reward = action, reward
        call(state.train)
        if state.behind < state.switched:
            _catch_up(state)
    else:
        port.noise = linear.noise
    state.count += 1
    if state.count >= state.next_event:
        call(state.event)  # last, because it replaces arrays that this function has read


def _underexplored(state: FlexibleState) -> None:
    port, linear = state.port, state.linear
    linear.rate = port.rate
    for action in range(len(port.means)):  # the linear member is asked about the ensemble's means, and keeps its own
        linear.means[action], port.means[action] = port.means[action], linear.means[action]
    call(linear.underexplored)
    for action in range(len(port.means)):
        linear.means[action], port.means[action] = port.means[action], linear.means[action]
    port.action, port.least_coverage, port.total_coverage = linear.action, linear.least_coverage, linear.total_coverage


def _category_counts(features: Sequence[Feature]) -> Integers:
    return np.array([-1 if each.categories is None else len(each.categories) for each in features], dtype=np.int64)


class FlexibleModel(RewardModel):
    """A linear model, boosted trees and a Gaussian process, averaged by their recent errors (Breiman, 1996).

    All three learn from every row. Trees and kernel are also refitted at fixed counts of rows, and each refit comes
    into use at a fixed later count, so no decision depends on how long it took.

    >>> import banditsim as bs
    >>> run = bs.simulate(bs.worlds.Sea(), bs.UCB(model="flexible"), steps=500)
    """

    def build(self) -> None:
        spec = self.spec
        self.linear = RidgeModel(spec) if spec.action_features is None else SharedModel(spec)
        self.flexible = FlexibleState(
            port=self.port,
            linear=self.linear.port,
            ensemble=Ensemble(),
            posterior=Posterior(),
            curvatures=np.zeros(0),
            shares=np.full(3, 1 / 3),
            errors=np.zeros((3, 3)),
            half_life=spec.half_life or math.inf,
            next_event=_FIRST_REFIT,
            rows=np.zeros((_FIRST_REFIT, CELLS + len(spec.features))),
        )
        if spec.live:
            compile_fit()
        self._action_inputs: Arrays = {}
        self._start = _FIRST_REFIT  # the count at which the refit in flight began, or else the next one will
        self._flight: Arrays = {}  # what that refit was given, beside the first of the kept rows
        self._refit: Refit | None = None

    def connect(self) -> None:
        port, state = self.port, self.flexible
        self.linear.port.context = port.context
        state.cells, state.leverages = np.zeros_like(port.context), np.zeros_like(port.leverages)
        state.evaluate, state.train = compiled_hook(_evaluate, state), compiled_hook(_train, state)
        state.event = python_hook(self._on_event, self.spec.fault)
        port.predict, port.update = compiled_hook(_predict, state), compiled_hook(_update, state)
        if self.linear.port.underexplored.address:
            port.underexplored, port.least_coverage = compiled_hook(_underexplored, state), -math.inf

    def cached(self) -> list[NDArray[Any]]:
        return [self.port.raw(), *self.linear.cached()]

    def _action_table(self) -> tuple[Matrix, Integers]:
        """A row for each action, its number and then its features, and how many categories each column has."""
        count, described = len(self.spec.actions), self.spec.action_features
        cells, categories = np.arange(count, dtype=np.float64)[:, None], np.array([count])
        if described is None:
            return cells, categories
        return np.hstack([cells, described.values]), np.append(categories, _category_counts(described.features))

    def _on_event(self) -> None:
        state = self.flexible
        gap = int(min(_GROWTH * self._start, _LONGEST_GAP, max(state.half_life, _FIRST_REFIT)))
        lag = min(math.ceil(_LAG * gap), _LONGEST_LAG)
        if self._refit is None and state.count >= self._start:
            self._thin()
            self._flight = {
                "rows": np.asarray(state.used),
                "categories": _category_counts(self.spec.features),
                "action_categories": self._action_table()[1],
            }
            self._launch()
        elif self._refit is not None and state.count >= self._start + lag:
            if (fit := self._refit.result()) is not None:
                self._adopt(fit)
                state.behind, state.switched = int(self._flight["rows"]), state.used
            self._refit, self._flight, self._start = None, {}, self._start + gap
        elif self._refit is not None:
            self._refit.wait_for((state.count - self._start) / lag)
        elif state.used >= self._most_rows() + _ROOM:
            self._thin()
        due = self._start if self._refit is None else min(state.count + max(lag // STAGES, 1), self._start + lag)
        steps = min(max(due - state.count, 1), max(self._most_rows() + _ROOM - state.used, 1))
        if state.used + steps > len(state.rows):
            state.rows = np.pad(state.rows, ((0, state.used + steps + lag - len(state.rows)), (0, 0)))
        state.next_event = state.count + steps

    def _most_rows(self) -> int:
        return min(KEPT_ROWS, _KEPT_CELLS // self.flexible.rows.shape[1])

    def _thin(self) -> None:
        """Keep a sample of the rows, in proportion to their rarity and, with a half-life, their weight.

        Neither looks at a row's own reward, so the fit stays unbiased, and the rare trials of poor actions stay in it.
        """
        state = self.flexible
        rows = state.rows[: state.used]
        ages = (state.count - rows[:, NUMBER]) / state.half_life
        keys = rows[:, PRIORITY] * 0.5**ages
        kept = np.flatnonzero(ages < max(_HALF_LIVES_KEPT, _FIRST_REFIT / state.half_life))
        if len(kept) > self._most_rows():
            kept = np.sort(kept[np.argsort(-keys[kept], kind="stable")[: self._most_rows()]])
        rows[: len(kept)] = rows[kept]
        state.used, state.behind, state.switched = len(kept), 0, 0

    def _launch(self) -> None:
        state, flight = self.flexible, self._flight
        categories, action_categories = flight["categories"], flight["action_categories"]
        rows = state.rows[: int(flight["rows"]), : CELLS + len(categories)].copy()
        actions = np.ascontiguousarray(self._action_table()[0][: action_categories[0], : len(action_categories)])
        self._refit = Refit(rows, categories, actions, action_categories, state.half_life, background=self.spec.live)

    def _adopt(self, fit: Mapping[str, Any]) -> None:
        """Take a fit into use, for the actions and features that there are now."""
        state, cells, action_inputs = self.flexible, self._action_table()[0], within("action", fit)
        table = input_table(Inputs(**action_inputs), cells)[:, : np.shape(fit["action_inputs"])[1]]
        arrays = {**fit, "shares": state.shares, "action_inputs": table}
        ensemble = new_ensemble(arrays, len(cells), len(self.spec.features))
        ensemble.shares, posterior = state.shares, new_posterior(fit, ensemble)
        state.curvatures = np.array(fit["curvatures"], dtype=np.float64).reshape(ensemble.leaves.shape)
        state.ensemble, state.posterior, state.fitted, self._action_inputs = ensemble, posterior, 1, action_inputs

    def _fit(self) -> Arrays:
        """What `_adopt` takes, as it stands now."""
        state = self.flexible
        if not state.fitted:
            return {}
        arrays = state.ensemble.state() | state.posterior.state() | prefixed("action", self._action_inputs)
        return arrays | {"curvatures": state.curvatures}

    def state(self) -> Arrays:
        state = self.flexible
        arrays = state.state() | {"rows": state.rows[: state.used], "start": np.asarray(self._start)}
        arrays |= prefixed("fit", self._fit()) | prefixed("flight", self._flight)
        return arrays | prefixed("linear", self.linear.stored())

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._load(arrays)
        if self._flight:
            self._launch()

    def learn_from(self, other: Self) -> None:
        self._load(other.state())
        self._refit = other._refit  # both would fit the same rows

    def _load(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        state, rows, fit = self.flexible, np.asarray(arrays["rows"], dtype=np.float64), within("fit", arrays)
        self.linear.restore(within("linear", arrays))
        self.port.least_coverage, self.port.total_coverage = state.linear.least_coverage, state.linear.total_coverage
        state.load_state(arrays)
        if rows.shape != (state.used, state.rows.shape[1]) or not 0 <= state.behind <= state.switched <= state.used:
            raise ValueError("its rows do not fit its counts")
        check_within("a row's action", rows[:, ACTION], 0, len(self.spec.actions))
        state.rows = np.pad(rows, ((0, min(max(state.next_event - state.count, 1), KEPT_ROWS + _ROOM)), (0, 0)))
        state.fitted, self._refit = 0, None
        self._start, self._flight = int(arrays["start"]), within("flight", arrays)
        if fit:
            check_within("an action's feature", fit["action.feature"], 0, len(self._action_table()[1]))
            self._adopt(fit)

    def grow(self, before: ModelSpec) -> None:
        state, spec = self.flexible, self.spec
        names = ("actions", "features", "has_missing", "action_features")
        self.linear.extend(**{name: getattr(spec, name) for name in names})
        if added := len(spec.features) - len(before.features):
            state.rows = np.pad(state.rows, ((0, 0), (0, added)), constant_values=np.nan)
        if state.fitted and len(spec.actions) > len(before.actions):
            self._adopt(self._fit())

    def policy(self, labels: Labels | None = None) -> GreedyPolicy:
        state, linear = self.flexible, self.linear.policy(labels)
        if not state.fitted:
            return linear
        ensemble = state.ensemble
        weights = np.append(ensemble.weights, ensemble.intercept)
        add_shifts(state.posterior, weights)
        learnt = {"weights": weights[:-1], "intercept": weights[-1], "leaves": ensemble.leaves.copy()}
        return BoostedPolicy(cast(LinearPolicy, linear), ensemble.state() | learnt | {"shares": state.shares.copy()})
