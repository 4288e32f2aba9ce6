"""The kernel member: one sparse Gaussian process over contexts and actions.

The covariance of two rows is a function of the distance between their contexts, times a correlation if their actions
differ (Bonilla, Chai and Williams, 2008). Distance follows the fitted function's own gradients (Radhakrishnan et al.,
2024). The function is a sum over a few hundred rows, its centres (subset of regressors: Quinonero-Candela and
Rasmussen, 2005).
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from banditsim.jit import vectors as v
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, aligned_zeros, struct
from banditsim.policies.boosted import KERNEL, Ensemble, SingleMatrix, Singles

CENTRES = 511  # with the intercept, whole vectors
_PILOT_CENTRES = 192
_PILOT_ROWS = 4_096  # of the smaller fits that choose the settings and the distance
_PILOTS = 2
_GRADIENTS = 512
_DIRECTIONS = 64
_EVEN_SHARE = 0.1  # of the distance: every direction keeps some weight, so that a later fit can still find it
_NOISE_RATIOS = (0.02, 0.1, 0.5, 3.0, 30.0)
_CORRELATIONS = (0.0, 0.7, 0.95)  # and the most negative one that the number of actions allows
_JITTER = 1e-3  # keeps equal centres apart, also in single precision
_BLOCK = 1_024  # rows
_STRIDE = v.SINGLE_LANES

Tick = Callable[[], None]


@dataclass(frozen=True)
class Sample:
    """Rows to fit, in random order. Targets lie in [0, 1]."""

    inputs: NDArray[np.float32]
    actions: Integers
    targets: Floats
    weights: Floats
    by_surprise: Integers  # the rows again, drawn the sooner the worse they had been predicted

    @property
    def mean(self) -> float:
        return float(self.targets @ self.weights / self.weights.sum())


class Solution(NamedTuple):
    loss: float  # minus the log of the marginal likelihood, but for a constant
    correlation: float
    noise_ratio: float  # the variance of a reward about its mean, over that of the means
    root: Matrix


@inner(fastmath={"contract"})
def _to_nearness(products: NDArray[Any], squares: NDArray[Any], other_squares: NDArray[Any]) -> None:
    one = np.float32(1)
    two = np.float32(2)
    zero = np.float32(0)
    for row in range(len(products)):
        square = squares[row]
        for column in range(products.shape[1]):
            distance = np.sqrt(max(square + other_squares[column] - two * products[row, column], zero))
            products[row, column] = one / (one + distance)


@kernel(nogil=True)
def _singles_to_nearness(products: SingleMatrix, squares: Singles, other_squares: Singles) -> None:
    _to_nearness(products, squares, other_squares)


@kernel(nogil=True)
def _doubles_to_nearness(products: Matrix, squares: Floats, other_squares: Floats) -> None:
    _to_nearness(products, squares, other_squares)


def _nearness(points: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """1 / (1 + r) at distance r."""
    table = points @ others.T
    to_nearness = _singles_to_nearness if table.dtype == np.float32 else _doubles_to_nearness
    to_nearness(table, np.square(points).sum(axis=1), np.square(others).sum(axis=1))
    return table


def _similarity(points: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """(1 + 2r) / (1 + r)^2: Matern 3/2 kernels, averaged over all lengths so that no one length must be right."""
    near = _nearness(points, others)
    return np.multiply(near, 2 - near, out=near)


class _Regression:
    """The sums of some rows on some centres, from which the fit for any correlation and noise ratio follows."""

    def __init__(self, sample: Sample, projection: NDArray[Any], centres: int, rows: int, tick: Tick) -> None:
        spread = math.sqrt((sample.inputs[:_PILOT_ROWS] @ projection).var(axis=0).sum())
        self.projection = (projection / (spread or 1.0)).astype(np.float32)
        chosen = sample.by_surprise[:centres]
        self.centres = sample.inputs[chosen] @ self.projection
        self.owners = sample.actions[chosen]
        self.prior = _similarity(*[self.centres.astype(np.float64)] * 2)
        # Both sums have the intercept and the target as two more columns. `own` is over each centre's action only.
        size = len(chosen)
        self.mean = sample.mean
        self.all = np.zeros((size + 2, size + 2))
        self.own = np.zeros((size, size + 2))
        for number, action in enumerate(np.unique(sample.actions[:rows])):
            taken = np.flatnonzero(sample.actions[:rows] == action)
            mine = np.flatnonzero(self.owners == action)
            for block in np.array_split(taken, math.ceil(len(taken) / _BLOCK)):
                design = np.empty((len(block), size + 2))
                design[:, :size] = _similarity(sample.inputs[block] @ self.projection, self.centres)
                design[:, size] = 1.0
                design[:, size + 1] = sample.targets[block] - self.mean
                if sample.weights.min() < 1:
                    design *= np.sqrt(sample.weights[block])[:, None]
                products = design.T @ design
                self.all += products
                self.own[mine] += products[mine]
                if len(block) > _BLOCK / 2 or number == 0:
                    tick()

    def _products(self, correlation: float) -> tuple[Matrix, Matrix]:
        """Those of the design in which another action's centre counts by `correlation`, and the prior precision."""
        size = len(self.owners)
        rest = 1 - correlation
        products = self.all.copy()
        own = self.own[:, :size]
        between = correlation + rest * (self.owners[:, None] == self.owners)
        products[:size] *= correlation
        products[:size] += rest * self.own
        products[:size, :size] *= correlation
        products[:size, :size] += rest * own.T * between
        products[size:, :size] = products[:size, size:].T
        prior = np.zeros_like(products)
        prior[:size, :size] = between * self.prior
        prior[range(size), range(size)] += _JITTER
        prior[-1, -1] = _JITTER**2
        return products, prior

    def solve(self, correlations: Sequence[float], ratios: Sequence[float]) -> Solution:
        """The fit with the highest marginal likelihood, whatever the mean and scale of the rewards."""
        return min(self._solutions(correlations, ratios), key=lambda solution: solution.loss)

    def _solutions(self, correlations: Sequence[float], ratios: Sequence[float]) -> Iterator[Solution]:
        size = len(self.owners)
        for correlation in correlations:
            products, prior = self._products(correlation)
            prior_volume = np.log(_cholesky(prior[:size, :size].copy()).diagonal()).sum()
            for ratio in ratios:
                root = _cholesky(products + ratio * prior)  # its last entry is the root of the penalised loss
                logs = np.log(root.diagonal())
                loss = logs[:-1].sum() - prior_volume - size * math.log(ratio) / 2 + self.all[size, size] * logs[-1]
                yield Solution(loss, correlation, ratio, root)

    def weights(self, solution: Solution) -> Floats:
        """Those of the centres, then the intercept."""
        root = solution.root
        weights = linalg.solve_triangular(root[:-1, :-1], root[-1, :-1], lower=True, trans="T", check_finite=False)
        weights[-1] += self.mean
        return weights

    def along_gradients(self, sample: Sample, solution: Solution) -> NDArray[Any]:
        """A projection that stretches each direction by how fast the fit changes along it."""
        points = sample.inputs[:_GRADIENTS] @ self.projection
        actions = sample.actions[:_GRADIENTS]
        near = _nearness(points, self.centres)
        pulls = near * near * near * np.where(actions[:, None] == self.owners, 1, solution.correlation)
        pulls *= self.weights(solution)[:-1]
        gradients = (pulls @ self.centres - pulls.sum(axis=1)[:, None] * points) @ self.projection.T
        metric = gradients.T @ gradients
        if not metric.trace() > 0:
            return self.projection
        values, vectors = np.linalg.eigh((metric + np.diag(metric.diagonal())) / 2)
        return (vectors * np.sqrt(np.maximum(values, 0) / values.mean() + _EVEN_SHARE))[:, -_DIRECTIONS:]


def _cholesky(matrix: Matrix) -> Matrix:
    return linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)


def fit_kernel(sample: Sample, actions: int, tick: Tick) -> dict[str, Any]:
    """The kernel's part of an `Ensemble`, the state of its `Posterior`, and its `noise_ratio`."""
    projection = np.eye(sample.inputs.shape[1])
    ratio = _NOISE_RATIOS[2]
    for _ in range(_PILOTS):
        pilot = _Regression(sample, projection, _PILOT_CENTRES, _PILOT_ROWS, tick)
        correlation = pilot.solve([*_CORRELATIONS, -1 / max(actions - 1, 1)], [ratio]).correlation
        solution = pilot.solve([correlation], _NOISE_RATIOS)
        projection = pilot.along_gradients(sample, solution)
        ratio = solution.noise_ratio
    final = _Regression(sample, projection, CENTRES, len(sample.targets), tick)
    solution = final.solve([correlation], [ratio])
    weights = final.weights(solution)
    upper = _upper(len(weights))
    root = np.zeros(upper.shape, dtype=np.float32)
    root[:, : len(weights)] = linalg.lapack.dtrtri(solution.root[:-1, :-1], lower=True)[0].T
    return {
        "projection": final.projection,
        "centres": final.centres.T,
        "owners": final.owners,
        "correlation": correlation,
        "noise_ratio": ratio,
        "weights": weights[:-1],
        "intercept": weights[-1],
        "root": root[upper],
        "shifts": np.zeros(upper.shape[1]),
        "variances": np.ones(upper.shape[1]),
    }


@struct
class Posterior(Struct):
    """What rows since the last fit say about the kernel's weights, in coordinates in which that fit left them N(0, I).

    Their covariance is kept diagonal. The rows resemble the fitted ones, so little else would change.
    """

    derived = ("parts", "common", "whitened")

    root: Singles  # from those coordinates to the weights and the intercept: the entries of `_upper`, row by row
    shifts: Singles
    variances: Singles
    parts: SingleMatrix  # for the row in hand, what each action's centres add to `whitened`
    common: Singles
    whitened: Singles


def _upper(rows: int) -> NDArray[np.bool_]:
    """An upper triangle, widened so that each row is a whole number of strides."""
    return np.arange(rows)[:, None] // _STRIDE <= np.arange(math.ceil(rows / _STRIDE) * _STRIDE) // _STRIDE


def _singles(*shape: int) -> NDArray[np.float32]:
    return aligned_zeros(*shape[:-1], shape[-1] // 2).view(np.float32)


def new_posterior(arrays: Mapping[str, Any], ensemble: Ensemble) -> Posterior:
    upper = _upper(len(ensemble.weights) + 1)
    vectors = {name: _singles(upper.shape[1]) for name in ("shifts", "variances", "common", "whitened")}
    parts = _singles(ensemble.members.shape[1], upper.shape[1])
    posterior = Posterior(root=_singles(int(upper.sum())), parts=parts, **vectors)
    posterior.load_state(arrays)
    return posterior


@kernel(fastmath={"contract", "reassoc"})
def add_shifts(posterior: Posterior, weights: Floats) -> None:
    """Move the weights, followed by the intercept, to where later rows have taken them."""
    start = 0
    for centre in range(len(weights)):
        shifts = posterior.shifts[centre - centre % _STRIDE :]
        total = 0.0
        for at in range(len(shifts)):
            total += posterior.root[np.uint64(start + at)] * shifts[at]
        weights[centre] += total
        start += len(shifts)


@inner(fastmath={"contract"})
def whiten(posterior: Posterior, ensemble: Ensemble) -> None:
    """One pass over the root for the row in hand, which serves every action."""
    parts = posterior.parts
    common = posterior.common
    root = posterior.root
    size = len(posterior.common)
    for action in range(len(parts)):
        for at in range(size):
            parts[action, at] = 0
    start = 0
    for centre in range(len(ensemble.weights)):
        value = v.splat_single(ensemble.similarity[centre])
        row = ensemble.owners[centre] * size
        for at in range(row + centre - centre % _STRIDE, row + size, _STRIDE):
            v.store(parts, at, v.multiply_add(value, v.load_singles(root, start), v.load_singles(parts, at)))
            start += _STRIDE
    for at in range(size):
        common[at] = 0
    for at in range(_STRIDE):
        common[size - _STRIDE + at] = root[start + at]
    correlation = np.float32(ensemble.correlation)
    for action in range(len(parts)):
        for at in range(size):
            common[at] += correlation * parts[action, at]


@inner(fastmath={"contract", "reassoc"})
def shift_and_leverage(posterior: Posterior, ensemble: Ensemble, action: int) -> tuple[float, float]:
    """How far later rows have moved an action's mean at the row in hand, and that mean's leverage."""
    own = np.float32(1 - ensemble.correlation)
    shift = np.float32(0)
    leverage = np.float32(0)
    for at in range(len(posterior.common)):
        posterior.whitened[at] = posterior.common[at] + own * posterior.parts[action, at]
    for at in range(len(posterior.common)):
        value = posterior.whitened[at]
        shift += value * posterior.shifts[at]
        leverage += value * value * posterior.variances[at]
    return np.float64(shift), np.float64(leverage)


@inner(fastmath={"contract"})
def update_kernel(posterior: Posterior, ensemble: Ensemble, action: int, target: float) -> None:
    """A Kalman step for the row in hand."""
    step = np.float32(
        (target - ensemble.members[KERNEL, action]) / (1 + shift_and_leverage(posterior, ensemble, action)[1])
    )
    for at in range(len(posterior.whitened)):
        value = posterior.whitened[at]
        variance = posterior.variances[at]
        posterior.shifts[at] += step * value * variance
        posterior.variances[at] = variance / (np.float32(1) + variance * value * value)
