"""The linear model for actions that have features: hybrid LinUCB (Li, Chu, Langford and Schapire, 2010).

An action's coefficients are W z + u: a matrix that all actions share times its features, and a part of its own. A row
updates the exact posterior of both. Whenever the rows have grown by a quarter, Python solves that posterior afresh
from plain sums, with new scales and with penalties estimated from the data (MacKay, 1992).
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.encoding import Encoder, encode, matching_columns, numeric_columns, one_hot
from banditsim.data.features import Context
from banditsim.jit.calls import Hook, call, compiled_hook, python_hook
from banditsim.jit.compile import inner
from banditsim.jit.lapack import one_thread
from banditsim.jit.structs import Cube, Floats, Integers, Matrix, Struct, struct
from banditsim.models.base import ModelPort, ModelSpec, RewardModel
from banditsim.models.ridge import checked_encoder
from banditsim.policies.base import Labels
from banditsim.policies.linear import LinearPolicy
from banditsim.storage import Arrays

_MOST_SHARED, _MOST_DIRECTIONS = 1_024, 64  # entries and columns of W; lesser directions are left to the own parts
_FIRST_PENALTIES = np.array([1.0, 10.0, 10.0])  # times `ridge`: for W, an action's own intercept, and its own slopes
_GROWTH = 0.25  # of the rows, or of the half-life, from one solve to the next
_FAR = 100.0  # deviations; such a context is solved for at once, because a rank-one update would lose precision
_PRECISION = 1e-8  # a variance below this share of the squared mean is rounding error
_FAST = {"contract", "reassoc"}


@struct
class SharedState(Struct):
    """Contexts x are standardised and rewards measured from `level`, except in the sums."""

    derived = ("port", "encoder", "predict", "solve", "half_life", "row", "gains", "passed", "direction", "change")

    port: ModelPort
    encoder: Encoder
    predict: Hook
    solve: Hook
    half_life: float
    count: int
    solved_at: int
    next_solve: int
    anchor: Floats  # the encoder's own
    anchored: Integers
    reward_anchor: float
    grams: Cube
    moments: Matrix
    penalties: Floats
    fitted_parameters: float

    centre: Floats
    inverse_scale: Floats  # 0 for a number that has not varied yet
    level: float
    own_penalty: Floats  # L, a diagonal
    described: Matrix  # z, a row an action
    own_covariance: Cube  # G: that of u, were W known
    own_mean: Matrix  # that of u, were W zero
    shared_mean: Matrix  # that of W z
    shared_covariance: Cube  # that of W z
    covariance: Matrix  # that of W, flattened

    row: Floats  # x
    gains: Matrix  # G x, for each action
    passed: Matrix  # L G x: what is left of x for W, once the action's own rows have had their say
    direction: Floats
    change: Floats


@inner(fastmath=_FAST)
def _dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for at in range(len(left)):
        total += left[at] * right[at]
    return total


@inner(fastmath=_FAST)
def _downdate(matrix: Matrix, vector: Floats, divisor: float) -> None:
    for row in range(len(vector)):
        factor = vector[row] / divisor
        for column in range(len(vector)):
            matrix[row, column] -= factor * vector[column]


def _predict(state: SharedState) -> None:
    port, encoder, row = state.port, state.encoder, state.row
    encode(encoder, port.context, 0)
    for column in range(len(row)):
        row[column] = -state.centre[column] * state.inverse_scale[column]
    for entry in range(len(encoder.columns)):
        row[encoder.columns[entry]] += encoder.values[entry] * state.inverse_scale[encoder.columns[entry]]
    for action in range(len(port.means)):
        if port.allowed[action]:
            gain, passed, variance = state.gains[action], state.passed[action], 0.0
            for column in range(len(row)):
                gain[column] = _dot(state.own_covariance[action, column], row)
                passed[column] = state.own_penalty[column] * gain[column]
            for column in range(len(row)):
                variance += passed[column] * _dot(state.shared_covariance[action, column], passed)
            port.means[action] = (
                state.level + _dot(state.own_mean[action], row) + _dot(state.shared_mean[action], passed)
            )
            port.leverages[action] = max(_dot(gain, row), 0.0) + max(variance, 0.0)


@inner()
def _add_to_sums(state: SharedState, action: int, reward: float) -> bool:
    """Add the port's row, and say whether the present scales cannot hold it."""
    encoder, cells, unscaled = state.encoder, state.port.context, False
    for feature in range(cells.shape[1]):
        if encoder.levels[feature] < 0 and not state.anchored[feature] and cells[0, feature] == cells[0, feature]:
            state.anchored[feature], encoder.anchor[feature] = 1, cells[0, feature]
    if state.count == 0:
        state.reward_anchor = reward
    encode(encoder, cells, 0)
    for entry in range(len(encoder.columns)):
        column, value = encoder.columns[entry], encoder.values[entry]
        first_change = state.inverse_scale[column] == 0 and abs(value) > 1 / limits.CONTEXT_SIZE
        unscaled |= first_change or abs(state.row[column]) > _FAR
        state.moments[action, column] += value * (reward - state.reward_anchor)
        for other in range(len(encoder.columns)):
            state.grams[action, column, encoder.columns[other]] += value * encoder.values[other]
    return unscaled


@inner()
def _update_posterior(state: SharedState, action: int, reward: float, error: float) -> None:
    row, gain, direction, change = state.row, state.gains[action], state.direction, state.change
    size, own_variance = state.described.shape[1], 1 + _dot(gain, row)
    for column in range(len(row)):
        for at in range(size):
            direction[column * size + at] = state.passed[action, column] * state.described[action, at]
    for at in range(len(change)):
        change[at] = _dot(state.covariance[at], direction)
    variance = own_variance + _dot(change, direction)
    _downdate(state.covariance, change, variance)
    own_error = reward - state.level - _dot(state.own_mean[action], row)
    for column in range(len(row)):
        state.own_mean[action, column] += gain[column] * own_error / own_variance
    _downdate(state.own_covariance[action], gain, own_variance)
    for other in range(len(state.described)):
        moved = state.gains[other]
        for column in range(len(row)):
            moved[column] = _dot(change[column * size : (column + 1) * size], state.described[other])
            state.shared_mean[other, column] += moved[column] * error / variance
        _downdate(state.shared_covariance[other], moved, variance)


def _update(state: SharedState) -> None:
    port, action = state.port, state.port.action
    if not (port.predicted and port.allowed[action]):
        allowed, port.allowed[action] = port.allowed[action], 1
        call(state.predict)
        port.allowed[action] = allowed
    error = port.reward - port.means[action]
    if state.count:
        rate = 1 / (min(state.count / 2, state.half_life) + 1)
        port.noise += (error * (error / (1 + port.leverages[action])) - port.noise) * rate
    unscaled = _add_to_sums(state, action, port.reward)
    state.count += 1
    if unscaled or state.count >= state.next_solve:
        call(state.solve)
    else:
        _update_posterior(state, action, port.reward, error)


def _described(features: Context, most: int) -> Matrix:
    """A 1 for each action, then the principal components of the standardised features: `most` columns at most."""
    cells = features.values.copy()
    for feature, column in zip(features.features, cells.T, strict=True):
        if feature.categories is None and len(known := column[~np.isnan(column)]):
            column[:] = (column - known.mean()) / (known.std() if known.min() < known.max() else math.inf)
    table = one_hot(Context(features.features, cells))
    vectors, lengths, _ = np.linalg.svd(table - table.mean(axis=0), full_matrices=False)
    components = (vectors * lengths)[:, lengths > _PRECISION][:, : most - 1]
    return np.ascontiguousarray(np.column_stack([np.ones(len(table)), components]))


class SharedModel(RewardModel):
    """Linear in the context, with coefficients that follow from an action's features. A new action starts from those.

    It is what `model="ridge"` means wherever actions have features.

    >>> import banditsim as bs
    >>> run = bs.simulate(bs.worlds.Catalogue(items=100, on_offer=20), bs.UCB(), steps=500)
    """

    def build(self) -> None:
        spec = self.spec
        penalties = spec.ridge * _FIRST_PENALTIES
        self.shared = SharedState(port=self.port, half_life=spec.half_life or math.inf, penalties=penalties)
        self._lay_out()
        self._solve()

    def _lay_out(self) -> None:
        """Empty sums and scratch space for the spec."""
        spec, state = self.spec, self.shared
        encoder, actions = checked_encoder(spec), len(spec.actions)
        width, most = encoder.width, min(max(_MOST_SHARED // encoder.width, 1), _MOST_DIRECTIONS)
        with one_thread():
            state.described = _described(spec.action_features, most)  # type: ignore[arg-type]
        state.encoder, state.anchor, state.anchored = encoder, encoder.anchor, np.zeros_like(encoder.levels)
        state.grams, state.row = np.zeros((actions, width, width)), np.zeros(width)
        state.moments, state.gains, state.passed = np.zeros((3, actions, width))
        state.direction, state.change = np.zeros((2, width * state.described.shape[1]))

    def connect(self) -> None:
        port, state = self.port, self.shared
        port.predict = state.predict = compiled_hook(_predict, state)
        port.update, state.solve = compiled_hook(_update, state), python_hook(self._solve, self.spec.fault)

    def _standardised_sums(self) -> tuple[Cube, Matrix]:
        """Renew the scales, and give each action's Gram matrix and its sums of x times reward in them."""
        state = self.shared
        gram = state.grams.sum(axis=0) / (rows := state.grams[:, 0, 0].sum() or 1.0)
        state.centre, state.inverse_scale = np.append(0.0, gram[0, 1:]), np.ones(len(gram))
        numeric = numeric_columns(state.encoder)
        deviations = np.sqrt(np.maximum(gram.diagonal() - state.centre**2, _PRECISION * state.centre**2))[numeric]
        state.inverse_scale[numeric] = 1 / np.where(deviations > 0, deviations, np.inf)
        mapping = np.diag(state.inverse_scale)
        mapping[:, 0] -= state.centre * state.inverse_scale
        mean = state.moments[:, 0].sum() / rows
        state.level = state.reward_anchor + mean
        return mapping @ state.grams @ mapping.T, (state.moments - mean * state.grams[:, 0]) @ mapping.T

    def _solve(self) -> None:
        state = self.shared
        kept = 0.5 ** ((state.count - state.solved_at) / state.half_life)
        state.grams[:], state.moments[:] = kept * state.grams, kept * state.moments
        with one_thread():
            sums = self._standardised_sums()
            weights = self._solve_posterior(*sums)
            if self.port.noise > 0:
                self._estimate_penalties(weights)
                self._solve_posterior(*sums)
        state.solved_at = state.count
        state.next_solve = state.count + max(int(_GROWTH * min(state.count, state.half_life)), 1)

    def _solve_posterior(self, grams: Cube, moments: Matrix) -> Floats:
        """Integrate out each action's own part, and solve for W, which is returned flat."""
        state, described = self.shared, self.shared.described
        (actions, width), size = moments.shape, described.shape[1]
        state.own_penalty = penalty = np.append(state.penalties[1], np.full(width - 1, state.penalties[2]))
        state.own_covariance = own = np.asarray(np.linalg.inv(grams + np.diag(penalty)), np.float64)
        state.own_mean = np.einsum("ajk,ak->aj", own, moments)
        left = (np.diag(penalty) - penalty[:, None] * own * penalty).reshape(actions, -1)
        pairs = (described[:, :, None] * described[:, None, :]).reshape(actions, -1)
        precision = (left.T @ pairs).reshape(width, width, size, size).swapaxes(1, 2).reshape(width * size, -1)
        prior = np.append(self.spec.ridge, np.full(width * size - 1, state.penalties[0]))
        state.covariance = np.linalg.inv(precision + np.diag(prior))
        weights = state.covariance @ ((penalty * state.own_mean).T @ described).ravel()
        by_pair = state.covariance.reshape(width, size, width, size).transpose(1, 3, 0, 2).reshape(size * size, -1)
        state.shared_mean = described @ weights.reshape(width, size).T
        state.shared_covariance = (pairs @ by_pair).reshape(actions, width, width)
        return weights

    def _coefficients(self) -> Matrix:
        state = self.shared
        return state.own_mean + np.einsum("ajk,ak->aj", state.own_covariance, state.own_penalty * state.shared_mean)

    def _estimate_penalties(self, weights: Floats) -> None:
        """Each is the noise over the mean square of its coefficients, counting only as many as the rows determine.

        One more coefficient of the first guess's size keeps a penalty near that guess while rows are few.
        """
        state = self.shared
        learnt = np.eye(len(state.row)) - state.own_covariance * state.own_penalty
        variances = np.einsum("ajj->aj", state.own_covariance) + (learnt @ state.shared_covariance * learnt).sum(axis=2)
        own_counts = (1 - state.own_penalty * variances).sum(axis=0)
        own_squares = np.square(self._coefficients() - state.shared_mean).sum(axis=0)
        shared_count = (1 - state.penalties[0] * state.covariance.diagonal()[1:]).sum()
        counts = np.maximum([shared_count, own_counts[0], own_counts[1:].sum()], 0)
        squares = np.array([weights[1:] @ weights[1:], own_squares[0], own_squares[1:].sum()]) / self.port.noise
        first = self.spec.ridge * _FIRST_PENALTIES
        state.penalties = np.maximum((counts + 1) / (squares + 1 / first), 1 / _FAR**2)
        state.fitted_parameters = 1 + counts.sum()

    @property
    def parameters(self) -> float:
        return max(self.shared.fitted_parameters, len(self.shared.covariance))

    def state(self) -> Arrays:
        return self.shared.state()

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.shared.load_state(arrays)

    def grow(self, before: ModelSpec) -> None:
        state = self.shared
        encoder, grams, moments, anchored = state.encoder, state.grams, state.moments, state.anchored
        self._lay_out()
        places = matching_columns(encoder, state.encoder)
        state.grams[: len(grams), places[:, None], places], state.moments[: len(grams), places] = grams, moments
        state.anchor[: len(anchored)], state.anchored[: len(anchored)] = encoder.anchor, anchored
        self._solve()

    def policy(self, labels: Labels | None = None) -> LinearPolicy:
        spec, state = self.spec, self.shared
        coefficients = self._coefficients() * state.inverse_scale
        coefficients[:, 0] += state.level - (coefficients * state.centre).sum(axis=1)
        return LinearPolicy(
            spec.actions, spec.features, has_missing=spec.has_missing, anchor=state.anchor, coefficients=coefficients
        )
