"""Learning the effects of ids and categories, beside a dense model that learns the rewards net of them.

Each effect has an independent normal posterior (assumed-density filtering). It takes a row as an observation of the
reward less everything else's mean, whose variance is the noise's plus everything else's. Effects with the same two
sources share a penalty, which is estimated from them (empirical Bayes). So an id that says nothing is shrunk to
nothing.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits, tuning
from banditsim.jit.calls import Fault, Hook, call, python_hook
from banditsim.jit.compile import inner
from banditsim.jit.structs import IntegerMatrix, Matrix, Struct, struct
from banditsim.policies.effects import (
    ABSENT,
    COUNT,
    FIRST_FEATURE,
    SOURCES,
    SUM,
    Effects,
    FixedEffects,
    Terms,
    partners,
    penalty_of,
    place_in_index,
    set_entries,
)
from banditsim.storage import Arrays

_LEAST_GAP = 16  # rows between estimates of the penalties, which come each time the rows have grown by half
_ENTRIES_PER_ROW = 64  # an estimate reads every entry, so a row must come for every so many before the next
_ESTIMATE_PASSES = 4
_PRECISE_COUNT = 32  # no effect counts as better known, since the intercept takes up that of the commonest
_LEAST_WEIGHT = 1e-50


@struct
class EffectsState(Struct):
    derived = ("table", "upkeep", "full_at")

    table: Effects
    upkeep: Hook  # into Python, which may replace the table's arrays
    full_at: int
    estimated_rows: float  # those that the last estimate of the penalties saw, by the weight that they still have
    new_rows: int  # and how many have come since
    noise: float
    determined: float  # how many parameters the effects amounted to at that estimate
    clock: float  # the half-lives that the table's weight accounts for


@inner()
def learn_effects(state: EffectsState, context: Terms, other: Terms, error: float, variance: float) -> None:
    """`error` and `variance` are the whole prediction's. The variance is in units of the noise, and includes it."""
    effects = state.table
    for term in range(context.size):
        left = context.keys[term]
        for partner in range(partners(context, term, other)):
            right = other.keys[partner]
            place = place_in_index(effects, left, right)
            if effects.index[place] == ABSENT:
                effects.index[place] = effects.used
                effects.keys[effects.used, 0] = left
                effects.keys[effects.used, 1] = right
                effects.used += 1
            entry = effects.index[place]
            value = context.values[term] * other.values[partner]
            gain = value / (penalty_of(effects, left, right) + effects.weight * effects.totals[entry, COUNT])
            observed = error + gain * effects.weight * effects.totals[entry, SUM]
            step = value / (max(variance - gain * value, 1.0) * effects.weight)
            effects.totals[entry, COUNT] += step * value
            effects.totals[entry, SUM] += step * observed
    state.new_rows += 1


@inner(forceinline=True)
def follow_clock(state: EffectsState, clock: float) -> None:
    """Forget as much as the dense model has."""
    if clock != state.clock:
        kept = 0.5 ** (clock - state.clock)
        state.table.weight = max(state.table.weight * kept, _LEAST_WEIGHT**2)
        state.estimated_rows *= kept
        state.clock = clock


@inner(forceinline=True)
def _is_estimate_due(state: EffectsState) -> bool:
    return state.new_rows >= max(state.estimated_rows / 2, state.table.used / _ENTRIES_PER_ROW, _LEAST_GAP)


@inner(forceinline=True)
def keep_up(state: EffectsState, noise: float) -> None:
    """Call it after `learn_effects`, and read the table no more in that compiled call."""
    state.noise = noise
    if state.table.used >= state.full_at or _is_estimate_due(state) or state.table.weight < _LEAST_WEIGHT:
        call(state.upkeep)


class EffectsLearner:
    """Owns the table: gives it room, keeps it within its limit, and estimates its penalties.

    `penalty` is the first guess at each of those.
    """

    def __init__(self, features: int, other_features: int, penalty: float, fault: Fault) -> None:
        self._penalty = float(penalty)
        self.table = Effects(
            keys=np.zeros((0, 2), dtype=np.int64), totals=np.zeros((0, 2)), penalties=np.zeros((0, 0)), weight=1.0
        )
        self.state = EffectsState(table=self.table)
        self.state.upkeep = python_hook(self._keep_up, fault)
        self.widen(features, other_features)

    def widen(self, features: int, other_features: int) -> None:
        """Take on more features."""
        known = self.table.penalties
        penalties = np.full((FIRST_FEATURE + features, FIRST_FEATURE + other_features), self._penalty)
        penalties[: known.shape[0], : known.shape[1]] = known
        self.table.penalties = penalties
        self._set_entries(*self._entries())

    def _entries(self) -> tuple[IntegerMatrix, Matrix]:
        return self.table.keys[: self.table.used], self.table.totals[: self.table.used]

    def _set_entries(self, keys: IntegerMatrix, totals: Matrix) -> None:
        most_in_a_row = self.table.penalties.size
        set_entries(self.table, keys, totals, spare=2 * most_in_a_row)
        self.state.full_at = min(len(self.table.keys) - most_in_a_row, limits.EFFECTS)

    def _groups(self) -> NDArray[np.intp]:
        """Each entry's position in the flattened table of penalties."""
        sources = self._entries()[0] % SOURCES
        return sources[:, 0] * self.table.penalties.shape[1] + sources[:, 1]

    def _keep_up(self) -> None:
        state = self.state
        table = self.table
        if table.weight < _LEAST_WEIGHT:
            table.totals[: table.used] *= table.weight
            table.weight = 1.0
        if _is_estimate_due.py_func(state):  # type: ignore[attr-defined]
            state.estimated_rows += state.new_rows
            state.new_rows = 0
            if state.noise > 0:
                self._estimate_penalties()
        if table.used >= state.full_at:
            keys, totals = self._entries()
            if table.used >= limits.EFFECTS:
                best_known = np.argsort(-totals[:, COUNT] / table.penalties.ravel()[self._groups()], kind="stable")
                kept = np.sort(best_known[: limits.EFFECTS // 2])
                keys = keys[kept]
                totals = totals[kept]
            self._set_entries(keys, totals)

    def _estimate_penalties(self) -> None:
        """Fisher scoring for t = 1 / penalty, from E[sum^2] = noise (count + t count^2).

        The first guess counts as one more effect that is known exactly. The estimate is kept at least one standard
        error above 0, so that an id is explored until the rows have shown that it does not matter.
        """
        table = self.table
        groups = self._groups()
        counts, sums = table.weight * self._entries()[1].T
        excess = np.square(sums) / self.state.noise - counts
        first = 1 / self._penalty
        variances = 1 / table.penalties.ravel()
        for _ in range(_ESTIMATE_PASSES):
            prior = 1 / np.square(np.maximum(first, variances))
            weights = 1 / np.square(1 + counts * (variances[groups] + 1 / _PRECISE_COUNT))
            information = np.bincount(groups, weights * np.square(counts), len(variances)) + prior
            score = np.bincount(groups, weights * excess, len(variances)) + prior * first
            variances = np.maximum(score / information, 1 / np.sqrt(information))
            variances = np.minimum(variances, first / tuning.LEAST_PENALTY)
        table.penalties[:] = 1 / variances.reshape(table.penalties.shape)
        self.state.determined = (counts / (counts + 1 / variances[groups])).sum()

    def means(self) -> FixedEffects:
        keys, totals = self._entries()
        counts, sums = self.table.weight * totals.T
        return FixedEffects(keys, sums / (counts + self.table.penalties.ravel()[self._groups()]))

    def stored(self) -> Arrays:
        keys, totals = self._entries()
        table = {"keys": keys, "totals": totals, "penalties": self.table.penalties}
        return self.state.state() | table | {"weight": np.asarray(self.table.weight)}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        keys = arrays["keys"]
        totals = arrays["totals"]
        penalties = arrays["penalties"]
        shapes_fit = keys.shape == totals.shape == (len(keys), 2) and penalties.shape == self.table.penalties.shape
        if not shapes_fit or (keys % SOURCES >= penalties.shape).any():
            raise ValueError("its effects do not fit its features")
        self.state.load_state(arrays)
        self.table.penalties[:] = penalties
        self.table.weight = float(arrays["weight"])
        self._set_entries(keys, totals)
