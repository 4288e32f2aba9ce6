"""The default reward model: one ridge regression for each action."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.encoding import Encoder, encode, new_encoder
from banditsim.jit.calls import compiled_hook
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Cube, Floats, Integers, Matrix, Struct, struct
from banditsim.models import regression
from banditsim.models.base import ModelPort, ModelSpec, PolicyHistory, RewardModel
from banditsim.models.coverage import Coverage, least_coverage, least_covered, new_coverage, note_context
from banditsim.models.regression import Ridge
from banditsim.policies.base import Labels
from banditsim.policies.linear import GreedyPolicy, LinearPolicy, linear_mean
from banditsim.storage import Arrays


@struct
class RidgeState(Struct):
    derived = ("port",)

    port: ModelPort
    ridge: Ridge
    coverage: Coverage


@inner(forceinline=True)
def predict_ridge(state: RidgeState) -> None:
    ridge, port = state.ridge, state.port
    encode(ridge.encoder, port.context, 0)
    regression.project(ridge, 0, len(port.means))
    for action in range(len(port.means)):
        port.means[action], port.leverages[action] = ridge.projections[action, 0], ridge.leverages[action]


@inner(forceinline=True)
def update_ridge(state: RidgeState) -> None:
    ridge, port = state.ridge, state.port
    if ridge.unvaried or not port.predicted:
        if ridge.unvaried:
            regression.start_scaling(ridge, port.context, 0)
        encode(ridge.encoder, port.context, 0)
        regression.project(ridge, port.action, port.action + 1)
    note_context(state.coverage, ridge)
    regression.learn(ridge, port.action, port.reward)
    port.noise, port.total_coverage = ridge.noise, state.coverage.upper
    if state.coverage.scales_of != ridge.refitted_at:
        port.least_coverage = -math.inf


def _predict(state: RidgeState) -> None:
    predict_ridge(state)


def _update(state: RidgeState) -> None:
    update_ridge(state)


def _underexplored(state: RidgeState) -> None:
    port = state.port
    port.action = least_covered(state.coverage, state.ridge, port.means, port.rate)
    port.least_coverage, port.total_coverage = least_coverage(state.coverage, state.ridge), state.coverage.upper


def _residual_variance(state: RidgeState) -> None:
    state.port.variance = regression.residual_variance(state.ridge, state.port.action)


def checked_encoder(spec: ModelSpec) -> Encoder:
    encoder = new_encoder(spec.features, spec.has_missing)
    cells, hint = len(spec.actions) * encoder.width**2, "Use fewer actions or context columns."
    limits.check_limit("Actions times encoded features squared", cells, limits.MODEL_CELLS, hint)
    return encoder


class RidgeModel(RewardModel):
    """Linear in the numbers and in one indicator for each category, as in LinUCB (Li et al., 2010)."""

    def build(self) -> None:
        spec = self.spec
        options: dict[str, Any] = {"penalty": spec.ridge, "rescale": spec.rescale, "half_life": spec.half_life}
        ridge = regression.new_ridge(checked_encoder(spec), len(spec.actions), **options)
        self.linear = RidgeState(port=self.port, ridge=ridge, coverage=new_coverage(*ridge.root.shape[:2]))

    def connect(self) -> None:
        port, state = self.port, self.linear
        port.predict, port.update = compiled_hook(_predict, state), compiled_hook(_update, state)
        port.underexplored, port.least_coverage = compiled_hook(_underexplored, state), -math.inf

    @property
    def rewinds(self) -> bool:
        return True

    def cached(self) -> list[NDArray[Any]]:
        coverage = self.linear.coverage
        return [self.port.raw(), coverage.raw(), coverage.direction, coverage.smallest, coverage.rows_at_solve]

    def offer_residual_variance(self) -> None:
        self.port.residual_variance = compiled_hook(_residual_variance, self.linear)

    def state(self) -> Arrays:
        return self.linear.state()

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        state = self.linear
        state.load_state(arrays)
        if not 0 <= state.coverage.unspanned < state.ridge.encoder.width:
            raise ValueError("its eigenvalues do not fit its features")
        self.port.least_coverage, self.port.total_coverage = -math.inf, state.coverage.upper

    def grow(self, before: ModelSpec) -> None:
        state, encoder, actions = self.linear, checked_encoder(self.spec), len(self.spec.actions)
        if encoder.width > state.ridge.encoder.width or actions > len(before.actions):
            state.ridge = regression.extended(state.ridge, encoder, actions)
            state.coverage = new_coverage(actions, encoder.width)

    def policy(self, labels: Labels | None = None) -> GreedyPolicy:
        spec, ridge = self.spec, self.linear.ridge
        fit = {"anchor": ridge.encoder.anchor, "coefficients": ridge.root[:, :, 0]}
        return LinearPolicy(spec.actions, spec.features, has_missing=spec.has_missing, **fit)

    def history(self, length: int, policy: Callable[[], GreedyPolicy] | None = None) -> PolicyHistory:
        return CoefficientHistory(self.linear.ridge, length)


@struct
class Coefficients(Struct):
    ridge: Ridge
    snapshots: Cube
    taken: int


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
        coefficients, row, total = notes.snapshots[first + index], starts[index] % len(table), 0.0
        for _ in range(probes[index]):
            encode(encoder, contexts, row)
            top, shortfall, ties = -math.inf, 0.0, 0.0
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
