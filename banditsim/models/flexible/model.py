"""The flexible model: which rows it keeps, when it refits, and how it is saved."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.calls import compiled_hook, python_hook
from banditsim.jit.structs import Floats, Integers, prefixed, within
from banditsim.models.base import ModelSpec, RewardModel
from banditsim.models.candidates import CandidateModel
from banditsim.models.flexible import state as compiled
from banditsim.models.flexible.gaussian import Posterior, add_shifts, new_posterior
from banditsim.models.flexible.inputs import action_table
from banditsim.models.flexible.refit import ACTION, CELLS, CLOCK, NUMBER, PRIORITY, STAGES, Refit, compile_fit
from banditsim.models.flexible.state import LINEAR_MEAN, FlexibleState
from banditsim.models.ridge import RidgeModel
from banditsim.policies.base import Labels
from banditsim.policies.boosted import (
    BoostedCandidatePolicy,
    BoostedPolicy,
    Ensemble,
    Inputs,
    check_within,
    new_ensemble,
)
from banditsim.policies.linear import GreedyPolicy, LinearPolicy
from banditsim.stats.boosting import load_lightgbm
from banditsim.storage import Arrays

KEPT_ROWS = 16_384
_KEPT_CELLS = 2**22  # wide contexts keep fewer rows
_FIRST_REFIT = 20  # rows
_GROWTH = 0.5  # of the rows since the last change, from one refit to the next
_LONGEST_GAP = 65_536
_LAG = 0.15  # of the time between refits, from the start of one to its use
_LONGEST_LAG = 1_024
_ROOM = 4 * _LONGEST_LAG  # beyond the kept rows, so that none is dropped while a refit runs or catches up
_HALF_LIVES_KEPT = 10


class FlexibleModel(RewardModel):
    """A linear model, boosted trees and a Gaussian process, averaged by their recent errors (Breiman, 1996).

    All three learn from every row. Trees and kernel are also refitted at fixed counts of rows, and each refit comes
    into use at a fixed later count, so no decision depends on how long it took.

    >>> import banditsim as bs
    >>> run = bs.simulate(bs.worlds.Sea(), bs.UCB(model="flexible"), steps=500)
    """

    takes_free_candidates = True

    def build(self) -> None:
        load_lightgbm()  # fail now, and not at the first refit
        spec = self.spec
        self.linear = RidgeModel(spec) if spec.candidate_features is None else CandidateModel(spec)
        self.flexible = FlexibleState(
            port=self.port,
            linear=self.linear.port,
            forgetting=self.linear.forgetting,
            has_candidates=spec.candidate_features is not None,
            ensemble=Ensemble(),
            posterior=Posterior(),
            curvatures=np.zeros(0),
            shares=np.full(3, 1 / 3),
            errors=np.zeros((3, 3)),
            next_event=_FIRST_REFIT,
            sources=self._all_sources(),
            rows=np.zeros((_FIRST_REFIT, CELLS + len(self._all_sources()))),
        )
        if spec.live:
            compile_fit()
        self._action_inputs: Arrays = {}
        self._origin = 0  # the count at which the world last changed, as far as can be told
        self._start = _FIRST_REFIT  # the count at which the refit in flight began, or else the next one will
        self._flight: Arrays = {}  # what that refit was given, beside the first of the kept rows
        self._refit: Refit | None = None

    def _all_sources(self) -> Integers:
        """Those of the context's features, then of a candidate's, then the linear member's mean."""
        context = np.arange(len(self.spec.features), dtype=np.int64)
        if self.spec.candidate_features is None:
            return context
        return np.concatenate([context, -2 - np.arange(len(self.spec.candidate_features)), [LINEAR_MEAN]])

    def _cell_places(self) -> Integers:
        """Where each cell lies in `_all_sources`. The cells themselves are in the order in which they arrived."""
        places = {source: place for place, source in enumerate(self._all_sources().tolist())}
        return np.array([places[source] for source in self.flexible.sources.tolist()], dtype=np.int64)

    @property
    def _actions(self) -> int:
        """How many the trees and the kernel know."""
        return 1 if self.flexible.has_candidates else len(self.spec.actions)

    def connect(self) -> None:
        port = self.port
        state = self.flexible
        self._share_request()
        state.cells = np.zeros(len(state.sources))
        state.wanted = np.ones(self._actions, dtype=np.int64)
        state.leverages = np.zeros(self._actions)
        state.evaluate = compiled_hook(compiled.evaluate, state)
        state.train = compiled_hook(compiled.train, state)
        state.event = python_hook(self._on_event, self.spec.fault)
        port.predict = compiled_hook(compiled.predict, state)
        port.update = compiled_hook(compiled.update, state)
        if self.linear.port.underexplored.address:
            port.underexplored = compiled_hook(compiled.underexplored, state)
            port.least_coverage = -math.inf

    def use_slots(self, count: int) -> None:
        super().use_slots(count)
        self._share_request()

    def _share_request(self) -> None:
        self.linear.use_slots(len(self.port.items))
        self.linear.port.context = self.port.context
        self.linear.port.items = self.port.items
        self.linear.port.candidates = self.port.candidates

    @property
    def parameters(self) -> float:
        return self.linear.parameters

    def cached(self) -> list[NDArray[Any]]:
        return [self.port.raw(), *self.linear.cached()]

    def _on_event(self) -> None:
        state = self.flexible
        if self.port.changes != state.linear.changes:
            self._start_again()
        if self._refit is None and state.count >= self._start:
            self._thin()
            self._flight = self._plan_refit()
            self._launch()
        elif self._refit is not None and state.count >= self._start + self._lag():
            self._finish_refit(self._refit)
        elif self._refit is not None:
            self._refit.wait_for((state.count - self._start) / self._lag())
        elif state.used >= self._most_rows() + _ROOM:
            self._thin()
        due = self._start
        if self._refit is not None:
            due = min(state.count + max(self._lag() // STAGES, 1), self._start + self._lag())
        steps = min(max(due - state.count, 1), max(self._most_rows() + _ROOM - state.used, 1))
        if state.used + steps > len(state.rows):
            state.rows = np.pad(state.rows, ((0, state.used + steps + _LONGEST_LAG - len(state.rows)), (0, 0)))
        state.next_event = state.count + steps

    def _start_again(self) -> None:
        """The world has changed. The rows since then keep their weight, and refits come as in a new experiment."""
        state = self.flexible
        rows = state.rows[: state.used]
        self.port.changes = state.linear.changes
        self._origin = state.count - math.ceil(state.forgetting.lasted)
        rows[rows[:, NUMBER] >= self._origin, CLOCK] = state.forgetting.clock
        self._start = max(state.count, self._origin + _FIRST_REFIT)
        self._refit = None
        self._flight = {}

    def _lag(self) -> int:
        return min(math.ceil(_LAG * int(self._flight["gap"])), _LONGEST_LAG)

    def _most_rows(self) -> int:
        return min(KEPT_ROWS, _KEPT_CELLS // self.flexible.rows.shape[1])

    def _thin(self) -> None:
        """Keep a sample of the rows, in proportion to their rarity and their weight.

        Neither looks at a row's own reward, so the fit stays unbiased, and the rare trials of poor actions stay in it.
        """
        state = self.flexible
        rows = state.rows[: state.used]
        ages = rows[-1, CLOCK] - rows[:, CLOCK]
        keys = rows[:, PRIORITY] * 0.5**ages
        kept = np.flatnonzero((ages < _HALF_LIVES_KEPT) | (state.count - rows[:, NUMBER] < _FIRST_REFIT))
        if len(kept) > self._most_rows():
            kept = np.sort(kept[np.argsort(-keys[kept], kind="stable")[: self._most_rows()]])
        rows[: len(kept)] = rows[kept]
        state.used = len(kept)
        state.behind = 0
        state.switched = 0

    def _plan_refit(self) -> Arrays:
        """All that a refit depends on beside its rows, so that it can run again from a checkpoint."""
        spec = self.spec
        state = self.flexible
        places = self._cell_places()
        features = (*spec.features, *(spec.candidate_features or ()))
        is_category = np.array([*(feature.categories is not None for feature in features), False])
        lows = np.concatenate([*(ranges.low for ranges in self.linear.ranges), [-np.inf]])
        highs = np.concatenate([*(ranges.high for ranges in self.linear.ranges), [np.inf]])
        gap = min(_GROWTH * (self._start - self._origin), _LONGEST_GAP, max(state.forgetting.half_life, _FIRST_REFIT))
        return {
            "rows": np.asarray(state.used),
            "actions": np.asarray(self._actions),
            "is_category": is_category[places],
            "ends": np.array([lows[places], highs[places]]),
            "gap": np.asarray(int(gap)),
        }

    def _launch(self) -> None:
        flight = self._flight
        rows = self.flexible.rows[: int(flight["rows"]), : CELLS + len(flight["is_category"])].copy()
        rows[:, CELLS:] = rows[:, CELLS:].clip(*flight["ends"])  # which moves only the far values
        self._refit = Refit(rows, flight["is_category"], int(flight["actions"]), background=self.spec.live)

    def _finish_refit(self, refit: Refit) -> None:
        state = self.flexible
        fit = refit.result()
        if fit is not None:
            self._adopt(fit)
            state.behind = int(self._flight["rows"])
            state.switched = state.used
        self._start += int(self._flight["gap"])
        self._refit = None
        self._flight = {}

    def _adopt(self, fit: Mapping[str, Any]) -> None:
        """Take a fit into use, for the actions and features that there are now."""
        state = self.flexible
        action_inputs = within("action", fit)
        table = action_table(Inputs(**action_inputs), self._actions)[:, : np.shape(fit["action_inputs"])[1]]
        arrays = {**fit, "shares": state.shares, "action_inputs": table}
        ensemble = new_ensemble(arrays, self._actions, len(state.sources), bool(state.has_candidates))
        ensemble.shares = state.shares
        posterior = new_posterior(fit, ensemble)
        state.curvatures = np.array(fit["curvatures"], dtype=np.float64).reshape(ensemble.leaves.shape)
        state.ensemble = ensemble
        state.posterior = posterior
        state.fitted = 1
        self._action_inputs = action_inputs

    def _fit(self) -> Arrays:
        """What `_adopt` takes, as it stands now."""
        state = self.flexible
        if not state.fitted:
            return {}
        arrays = state.ensemble.state() | state.posterior.state() | prefixed("action", self._action_inputs)
        return arrays | {"curvatures": state.curvatures}

    def state(self) -> Arrays:
        state = self.flexible
        return {
            "rows": state.rows[: state.used],
            "sources": state.sources,
            "origin": np.asarray(self._origin),
            "start": np.asarray(self._start),
            **prefixed("flexible", state.state()),
            **prefixed("fit", self._fit()),
            **prefixed("flight", self._flight),
            **prefixed("linear", self.linear.stored()),
        }

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._load(arrays)
        if self._flight:
            self._launch()

    def learn_from(self, other: Self) -> None:
        self._load(other.state())
        self._refit = other._refit  # both would fit the same rows

    def _load(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        state = self.flexible
        fit = within("fit", arrays)
        rows = np.asarray(arrays["rows"], dtype=np.float64)
        self.linear.restore(within("linear", arrays))
        self.port.least_coverage = state.linear.least_coverage
        self.port.total_coverage = state.linear.total_coverage
        state.load_state(within("flexible", arrays))
        if rows.shape != (state.used, state.rows.shape[1]) or not 0 <= state.behind <= state.switched <= state.used:
            raise ValueError("its rows do not fit its counts")
        if not np.array_equal(np.sort(arrays["sources"]), np.sort(state.sources)):
            raise ValueError("its rows do not fit its features")
        check_within("a row's action", rows[:, ACTION], 0, self._actions)
        state.sources[:] = arrays["sources"]
        state.rows = np.pad(rows, ((0, min(max(state.next_event - state.count, 1), KEPT_ROWS + _ROOM)), (0, 0)))
        state.fitted = 0
        self._refit = None
        self._origin = int(arrays["origin"])
        self._start = int(arrays["start"])
        self._flight = within("flight", arrays)
        if fit:
            check_within("an action's feature", fit["action.feature"], 0, 1)
            self._adopt(fit)

    def grow(self, before: ModelSpec) -> None:
        state = self.flexible
        spec = self.spec
        names = ("actions", "features", "has_missing", "candidate_features", "candidate_has_missing")
        self.linear.extend(**{name: getattr(spec, name) for name in names})
        sources = self._all_sources()
        added = sources[~np.isin(sources, state.sources)]
        if len(added):
            state.sources = sources if state.count == 0 else np.append(state.sources, added)
            state.rows = np.pad(state.rows, ((0, 0), (0, len(added))), constant_values=np.nan)
        if state.fitted and self._actions > len(state.wanted):
            self._adopt(self._fit())

    def policy(self, labels: Labels | None = None) -> GreedyPolicy:
        state = self.flexible
        linear = self.linear.policy(labels)
        if not state.fitted:
            return linear
        ensemble = state.ensemble
        weights: Floats = np.append(ensemble.weights, ensemble.intercept)
        add_shifts(state.posterior, weights)
        arrays = ensemble.state() | {
            "weights": weights[:-1],
            "intercept": weights[-1],
            "leaves": ensemble.leaves.copy(),
            "shares": state.shares.copy(),
            "inputs.feature": self._cell_places()[ensemble.inputs.feature],
        }
        if isinstance(linear, LinearPolicy):
            return BoostedPolicy(linear, arrays)
        return BoostedCandidatePolicy(linear, arrays)
