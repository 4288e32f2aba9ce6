"""The default reward model: one ridge regression for each action."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.encoding import Encoder, encode, new_encoder
from banditsim.jit.calls import Hook, call, compiled_hook, python_hook
from banditsim.jit.compile import hook, kernel
from banditsim.jit.structs import Cube, Floats, Integers, Matrix, Struct, prefixed, struct, within
from banditsim.models import regression
from banditsim.models.base import ModelPort, ModelSpec, PolicyHistory, RewardModel
from banditsim.models.coverage import Coverage, least_coverage, least_covered, new_coverage, note_context
from banditsim.models.effects import EffectsLearner, EffectsState, follow_clock, keep_up, learn_effects
from banditsim.models.forgetting import new_forgetting
from banditsim.models.ranges import Ranges, admit, check_ranges, take_spoilt
from banditsim.models.regression import Ridge
from banditsim.policies.base import Labels
from banditsim.policies.effects import Terms, add_up, new_terms, start_terms
from banditsim.policies.linear import GreedyPolicy, LinearPolicy, linear_mean, read_sparse
from banditsim.storage import Arrays

DENSE_CATEGORIES = 50  # of each feature have a column. The others share one, and each has an effect beside it


@struct
class RidgeState(Struct):
    derived = ("port", "clear_spoilt")

    port: ModelPort
    clear_spoilt: Hook
    ridge: Ridge
    coverage: Coverage


@hook
def _predict(state: RidgeState) -> None:
    ridge = state.ridge
    port = state.port
    encode(ridge.encoder, port.context, 0)
    regression.project(ridge, 0, len(port.means))
    for action in range(len(port.means)):
        port.means[action] = ridge.projections[action, 0]
        port.leverages[action] = ridge.leverages[action]


@hook
def _update(state: RidgeState) -> None:
    """A row with a far value is not learnt."""
    ridge = state.ridge
    port = state.port
    forgetting = ridge.forgetting
    is_believed = admit(ridge.ranges, port.context, 0, forgetting.rows)
    if ridge.ranges.any_spoilt:
        call(state.clear_spoilt)
        ridge.next_refit = forgetting.rows
    elif is_believed:
        if ridge.unvaried:
            regression.open_varied(ridge)
            port.predicted = 0
        if not port.predicted:
            encode(ridge.encoder, port.context, 0)
            regression.project(ridge, port.action, port.action + 1)
        note_context(state.coverage, ridge)
        regression.learn(ridge, port.action, port.reward, port.step)
    if forgetting.rows == ridge.next_refit or forgetting.due > 0:
        regression.refit(ridge)
        state.coverage.scales_of = -1
        port.least_coverage = -math.inf
    port.noise = ridge.noise
    port.total_coverage = state.coverage.upper
    port.changes = forgetting.changes
    port.since_change = forgetting.rows - forgetting.start


@hook
def _underexplored(state: RidgeState) -> None:
    port = state.port
    port.action = least_covered(state.coverage, state.ridge, port.means, port.rate)
    port.least_coverage = least_coverage(state.coverage, state.ridge)
    port.total_coverage = state.coverage.upper


@hook
def _residual_variance(state: RidgeState) -> None:
    state.port.variance = regression.residual_variance(state.ridge, state.port.action)


@struct
class WithEffects(Struct):
    """What the hooks work on once the context has categories."""

    dense: RidgeState
    predict: Hook  # of the columns alone
    update: Hook
    effects: EffectsState
    context: Terms
    action: Terms


@hook
def _predict_with_effects(state: WithEffects) -> None:
    port = state.dense.port
    call(state.predict)
    if read_sparse(state.dense.ridge.encoder, state.context, port.context, 0):
        for action in range(len(port.means)):
            start_terms(state.action, action)
            effect, variance = add_up(state.effects.table, state.context, state.action)
            port.means[action] += effect
            port.leverages[action] += variance


@hook
def _update_with_effects(state: WithEffects) -> None:
    port = state.dense.port
    ridge = state.dense.ridge
    action = port.action
    reward = port.reward
    rows = ridge.forgetting.rows
    is_sparse = read_sparse(ridge.encoder, state.context, port.context, 0)
    start_terms(state.action, action)
    effect, variance = add_up(state.effects.table, state.context, state.action)
    ridge.forgetting.detector.is_approximate |= is_sparse
    port.reward = reward - effect
    call(state.update)
    port.reward = reward
    if is_sparse and ridge.forgetting.rows > max(rows, 1):  # the first error only shows where rewards lie
        error = reward - effect - ridge.projections[action, 0]
        learn_effects(state.effects, state.context, state.action, error, 1 + ridge.leverages[action] + variance)
    follow_clock(state.effects, ridge.forgetting.clock)
    if is_sparse:
        keep_up(state.effects, port.noise)


def _checked_encoder(spec: ModelSpec) -> Encoder:
    encoder = new_encoder(spec.features, spec.has_missing, DENSE_CATEGORIES)
    cells = len(spec.actions) * encoder.width**2
    hint = "Use fewer actions or context columns."
    limits.check_limit("Actions times encoded features squared", cells, limits.MODEL_CELLS, hint)
    return encoder


class RidgeModel(RewardModel):
    """Linear in the numbers and in one indicator for each category, as in LinUCB (Li et al., 2010)."""

    def build(self) -> None:
        spec = self.spec
        actions = len(spec.actions)
        encoder = _checked_encoder(spec)
        self.forgetting = new_forgetting(spec.half_life, actions, spec.fault)
        self.effects = EffectsLearner(len(spec.features), 0, spec.ridge, spec.fault)
        self.linear = RidgeState(
            port=self.port,
            clear_spoilt=python_hook(self._clear_spoilt, spec.fault),
            ridge=regression.new_ridge(
                encoder, actions, penalty=spec.ridge, rescale=spec.rescale, forgetting=self.forgetting
            ),
            coverage=new_coverage(actions, encoder.width),
        )

    def connect(self) -> None:
        port = self.port
        state = self.linear
        port.predict = compiled_hook(_predict, state)
        port.update = compiled_hook(_update, state)
        port.underexplored = compiled_hook(_underexplored, state)
        port.least_coverage = -math.inf
        if any(feature.categories is not None for feature in self.spec.features):
            with_effects = WithEffects(
                dense=state,
                predict=port.predict,
                update=port.update,
                effects=self.effects.state,
                context=new_terms(len(self.spec.features)),
                action=new_terms(0),
            )
            port.predict = compiled_hook(_predict_with_effects, with_effects)
            port.update = compiled_hook(_update_with_effects, with_effects)

    def _clear_spoilt(self) -> None:
        ridge = self.linear.ridge
        regression.clear_columns(ridge, ridge.encoder.start[take_spoilt(ridge.ranges)])

    @property
    def ranges(self) -> tuple[Ranges, ...]:
        return (self.linear.ridge.ranges,)

    @property
    def parameters(self) -> float:
        levels = self.linear.ridge.encoder.levels
        free = np.where(levels < 0, 1, levels - 1).clip(0).sum()
        return float(len(self.spec.actions) * (1 + free) + self.effects.state.determined)

    @property
    def rewinds(self) -> bool:
        return all(len(feature.categories or ()) <= DENSE_CATEGORIES for feature in self.spec.features)

    def cached(self) -> list[NDArray[Any]]:
        coverage = self.linear.coverage
        return [self.port.raw(), coverage.raw(), coverage.direction, coverage.smallest, coverage.rows_at_solve]

    def offer_residual_variance(self) -> None:
        self.port.residual_variance = compiled_hook(_residual_variance, self.linear)

    def state(self) -> Arrays:
        return self.linear.state() | prefixed("effects", self.effects.stored())

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        state = self.linear
        state.load_state(arrays)
        self.effects.restore(within("effects", arrays))
        check_ranges(state.ridge.ranges)
        if not 0 <= state.coverage.unspanned < state.ridge.encoder.width:
            raise ValueError("its eigenvalues do not fit its features")
        self.port.least_coverage = -math.inf
        self.port.total_coverage = state.coverage.upper

    def grow(self, before: ModelSpec) -> None:
        state = self.linear
        actions = len(self.spec.actions)
        encoder = _checked_encoder(self.spec)
        if encoder.width > state.ridge.encoder.width or actions > len(before.actions):
            state.ridge = regression.extended(state.ridge, encoder, actions)
            state.coverage = new_coverage(actions, encoder.width)
        if len(self.spec.features) > len(before.features):
            self.effects.widen(len(self.spec.features), 0)

    def policy(self, labels: Labels | None = None) -> LinearPolicy:
        spec = self.spec
        ridge = self.linear.ridge
        return LinearPolicy(
            spec.actions,
            (labels or spec.labels).features,
            has_missing=spec.has_missing,
            columns=ridge.encoder.levels.clip(0),
            anchor=ridge.encoder.anchor,
            coefficients=ridge.root[:, :, 0],
            effects=self.effects.means(),
        )

    def history(self, length: int, policy: Callable[[], GreedyPolicy] | None = None) -> PolicyHistory:
        return CoefficientHistory(self.linear.ridge, length) if self.rewinds else super().history(length, policy)


@struct
class Coefficients(Struct):
    ridge: Ridge
    snapshots: Cube
    taken: int


@hook
def _note_coefficients(notes: Coefficients) -> None:
    for action in range(notes.snapshots.shape[1]):
        for column in range(notes.snapshots.shape[2]):
            notes.snapshots[notes.taken, action, column] = notes.ridge.root[action, column, 0]
    notes.taken += 1


@kernel()
def _shortfalls(
    notes: Coefficients, first: int, probes: Integers, starts: Integers, contexts: Matrix, table: Matrix, out: Floats
) -> None:
    encoder = notes.ridge.encoder
    for index in range(len(probes)):
        coefficients = notes.snapshots[first + index]
        row = starts[index] % len(table)
        total = 0.0
        for _ in range(probes[index]):
            encode(encoder, contexts, row)
            top = -math.inf
            shortfall = 0.0
            ties = 0.0
            for action in range(len(coefficients)):
                mean = linear_mean(encoder, coefficients, action) if table[row, action] < math.inf else math.nan
                shortfall, ties = (0.0, 0.0) if mean > top else (shortfall, ties)
                top = mean if mean > top else top
                shortfall, ties = (shortfall + table[row, action], ties + 1) if mean == top else (shortfall, ties)
            total += shortfall if ties == 1 else shortfall / ties
            row = row + 1 if row + 1 < len(table) else 0
        out[index] = total / max(probes[index], 1)


class CoefficientHistory(PolicyHistory):
    """Notes the coefficients without leaving compiled code, which short runs need."""

    probes_per_step = 2**31

    def __init__(self, ridge: Ridge, length: int) -> None:
        self.notes = Coefficients(ridge=ridge, snapshots=np.zeros((length, *ridge.root.shape[:2])))
        self.note = compiled_hook(_note_coefficients, self.notes)

    def shortfalls(self, first: int, probes: Integers, starts: Integers, contexts: Matrix, table: Matrix) -> Floats:
        out = np.empty(len(probes))
        _shortfalls(self.notes, first, probes, starts, contexts, table, out)
        return out

    def skip(self, count: int) -> None:
        self.notes.taken += count

    def forget_last(self) -> None:
        self.notes.taken -= 1
