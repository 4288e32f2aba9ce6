"""The linear model for candidates: one regression on the context, the candidate's features, and their products.

With x the encoded context and z the encoded candidate, each starting with a 1, the mean is x'Wz plus the effects of the
item's id and of sparse categories. Whenever the rows have grown by a quarter, W is solved exactly from the sums, with
penalties estimated from the data (MacKay's evidence procedure). Each side is then standardised and turned to its
principal axes, which leaves the entries of W nearly uncorrelated. So until the next solve a row takes a Kalman step
with a diagonal covariance, and costs as much as W has entries, not the square of that.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from banditsim import limits, tuning
from banditsim.data.encoding import matching_columns
from banditsim.data.features import Feature
from banditsim.jit.calls import Hook, call, compiled_hook, python_hook
from banditsim.jit.compile import inner
from banditsim.jit.lapack import one_thread
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, prefixed, struct, within
from banditsim.models.base import ModelPort, ModelSpec, RewardModel
from banditsim.models.effects import EffectsLearner, EffectsState, follow_clock, keep_up, learn_effects
from banditsim.models.forgetting import Forgetting, fade, memory, new_forgetting, note_error, review
from banditsim.models.ranges import (
    RANGE_IN_DEVIATIONS,
    SAMPLE,
    Ranges,
    admit,
    check_ranges,
    new_ranges,
    take_over,
    take_spoilt,
)
from banditsim.policies.base import Labels
from banditsim.policies.candidates import CandidateLinearPolicy
from banditsim.policies.effects import ITEM, add_term, add_up
from banditsim.policies.sides import Side, multiply_row, new_side, read_side
from banditsim.storage import Arrays

_BATCH = 256  # rows that wait, at most, before they are added to the sums together
_GROWTH = 0.25  # of the rows, or of the half-life, from one solve to the next
_COLUMNS_PER_ROW = 16  # a solve costs the cube of the columns, so a row must come for every so many before the next
_PRECISION = 1e-10  # a variance below this share of the mean square is rounding error
_LEAST_PENALTY = 1e-6
_FAST = {"contract", "reassoc"}


@struct
class Factor(Struct):
    """One side of the products."""

    derived = ("point",)

    side: Side
    ranges: Ranges
    columns: Integers  # the encoded columns that have been other than 0, in the order that the sums have them
    axes: Matrix  # from the encoded columns to a 1 and the principal components
    waiting: Matrix  # encoded rows that are not in the sums yet
    point: Floats  # the row in hand, on the axes


@struct
class CandidateState(Struct):
    derived = ("port", "effects", "absorb", "slopes", "slope_variances")

    port: ModelPort
    effects: EffectsState
    absorb: Hook  # into Python, which may replace any array here
    forgetting: Forgetting  # which also counts the rows
    context: Factor
    candidate: Factor

    absorbed: int  # the rows that the sums hold
    next_absorb: int
    solved_at: int
    reward_anchor: float  # the sums measure rewards from here
    targets: Floats  # of the waiting rows: rewards net of the effects, and their weights
    weights: Floats
    gram: Matrix
    moments: Floats
    group_variances: Floats  # what each group of coefficients is expected to explain, over the noise
    fitted_parameters: float

    means: Matrix  # of W on the two sides' axes
    variances: Matrix
    solved_means: Matrix
    slopes: Floats  # for the context in hand, the mean and variance of the coefficient of each of the candidate's axes
    slope_variances: Floats


@inner(fastmath=_FAST)
def _read_context(state: CandidateState) -> None:
    context, slopes, slope_variances = state.context, state.slopes, state.slope_variances
    read_side(context.side, state.port.context, 0)
    multiply_row(context.side.encoder, context.axes, context.point)
    for column in range(len(slopes)):
        slopes[column] = 0.0
        slope_variances[column] = 0.0
    for row in range(len(context.point)):
        value = context.point[row]
        for column in range(len(slopes)):
            slopes[column] += value * state.means[row, column]
            slope_variances[column] += value * value * state.variances[row, column]


@inner(fastmath=_FAST)
def _read_candidate(state: CandidateState, slot: int) -> tuple[float, float]:
    """The mean and variance of x'Wz."""
    candidate = state.candidate
    read_side(candidate.side, state.port.candidates, slot)
    add_term(candidate.side.terms, ITEM, state.port.items[slot], 1.0, True)
    multiply_row(candidate.side.encoder, candidate.axes, candidate.point)
    mean = 0.0
    variance = 0.0
    for column in range(len(candidate.point)):
        value = candidate.point[column]
        mean += value * state.slopes[column]
        variance += value * value * state.slope_variances[column]
    return mean, variance


def _predict(state: CandidateState) -> None:
    port = state.port
    _read_context(state)
    for slot in range(len(port.means)):
        if port.allowed[slot]:
            mean, variance = _read_candidate(state, slot)
            effect, effect_variance = add_up(state.effects.table, state.context.side.terms, state.candidate.side.terms)
            port.means[slot] = mean + effect
            port.leverages[slot] = variance + effect_variance


@inner(fastmath=_FAST)
def _kalman_step(state: CandidateState, error: float, variance: float) -> float:
    """Learn the row in hand. Returns how far its mean had moved since the last solve."""
    trend = 0.0
    for row in range(len(state.context.point)):
        for column in range(len(state.candidate.point)):
            value = state.context.point[row] * state.candidate.point[column]
            trend += value * (state.means[row, column] - state.solved_means[row, column])
            gain = state.variances[row, column] * value / variance
            state.means[row, column] += gain * error
            state.variances[row, column] *= 1 - gain * value
    return trend


@inner()
def _hold_row(factor: Factor, row: int) -> None:
    encoder = factor.side.encoder
    for entry in range(len(encoder.columns)):
        factor.waiting[row, encoder.columns[entry]] = encoder.values[entry]


def _update(state: CandidateState) -> None:
    """A far value is learnt as it is predicted: cut back to near its range, which it does not widen."""
    port, context, candidate, forgetting = state.port, state.context, state.candidate, state.forgetting
    admit(context.ranges, port.context, 0, forgetting.rows)
    admit(candidate.ranges, port.candidates, port.action, forgetting.rows)
    _read_context(state)
    mean, dense_variance = _read_candidate(state, port.action)
    effect, effect_variance = add_up(state.effects.table, context.side.terms, candidate.side.terms)
    error = port.reward - mean - effect
    variance = 1 + dense_variance + effect_variance
    if forgetting.rows == 0:  # the first reward only shows where rewards lie
        state.reward_anchor = port.reward
        error = 0.0
    port.noise += (error * (error / variance) - port.noise) / (memory(forgetting) + 1)
    trend = _kalman_step(state, error, variance)
    learn_effects(state.effects, context.side.terms, candidate.side.terms, error, variance)

    row = forgetting.rows - state.absorbed
    _hold_row(context, row)
    _hold_row(candidate, row)
    state.targets[row] = port.reward - effect - state.reward_anchor
    state.weights[row] = 1 / (1 + effect_variance)
    forgetting.rows += 1
    if forgetting.automatic and note_error(forgetting, 0, error, variance, trend, port.step):
        review(forgetting, 0, port.noise, state.gram[0, 0] + row + 1, state.fitted_parameters)
    port.changes = forgetting.changes
    port.since_change = forgetting.rows - forgetting.start
    keep_up(state.effects, port.noise)
    is_spoilt = context.ranges.any_spoilt or candidate.ranges.any_spoilt
    if forgetting.rows >= state.next_absorb or forgetting.due > 0 or is_spoilt:
        call(state.absorb)


def _new_factor(features: Sequence[Feature], has_missing: Sequence[bool], earlier: Factor | None = None) -> Factor:
    """`earlier` is the factor as it stood with fewer features or categories."""
    side = new_side(features, has_missing)
    width = side.encoder.width
    ranges = new_ranges(side.encoder)
    side.low = ranges.low
    side.high = ranges.high
    factor = Factor(side=side, ranges=ranges, columns=np.zeros(1, dtype=np.int64), waiting=np.zeros((_BATCH, width)))
    factor.axes = np.eye(width, 1)
    if earlier is not None:
        take_over(ranges, earlier.ranges)
        places = matching_columns(earlier.side.encoder, side.encoder)
        factor.columns = places[earlier.columns]
        factor.axes = np.zeros((width, earlier.axes.shape[1]))
        factor.axes[places] = earlier.axes
        factor.waiting[:, places] = earlier.waiting
        side.centre[: len(earlier.side.centre)] = earlier.side.centre
        side.inverse_scale[: len(earlier.side.centre)] = earlier.side.inverse_scale
    return factor


def _take_waiting(factor: Factor, rows: int) -> Matrix:
    """The waiting rows, in the columns of the sums. Those gain any that the rows are the first to use."""
    waiting = factor.waiting[:rows]
    is_new = np.count_nonzero(waiting, axis=0) > 0
    is_new[factor.columns] = False
    factor.columns = np.append(factor.columns, np.flatnonzero(is_new))
    taken = waiting[:, factor.columns]
    waiting[:] = 0.0
    return taken


def _renew_axes(factor: Factor, gram: Matrix) -> Matrix:
    """Standardise the columns that have varied, and find their principal axes. Returns the rows of `columns`."""
    side = factor.side
    squares = gram / gram[0, 0]
    centre = squares[0]
    covariance = squares - np.outer(centre, centre)
    varied = covariance.diagonal() > _PRECISION * squares.diagonal()

    numbers = np.flatnonzero(side.encoder.levels < 0)
    starts = side.encoder.start[numbers]
    centres, deviations = np.zeros((2, side.encoder.width))
    centres[factor.columns] = centre
    deviations[factor.columns[varied]] = np.sqrt(covariance.diagonal()[varied])
    reach = (side.high[numbers] - side.low[numbers]) / RANGE_IN_DEVIATIONS
    inverse_scales = np.ones(side.encoder.width)
    inverse_scales[starts] = 1 / np.where(deviations[starts] > 0, np.maximum(deviations[starts], reach), np.inf)
    side.centre[numbers] = centres[starts]
    is_settled = factor.ranges.sampled[numbers] >= SAMPLE  # an effect's sums cannot be moved to another scale
    side.inverse_scale[numbers] = 1 / np.where(is_settled & (deviations[starts] > 0), deviations[starts], np.inf)

    scaling = inverse_scales[factor.columns[varied]]
    vectors = np.linalg.eigh(covariance[varied][:, varied] * scaling * scaling[:, None]).eigenvectors
    axes = np.zeros((len(gram), 1 + len(vectors)))
    axes[varied, 1:] = scaling[:, None] * vectors
    axes[0] = -centre @ axes
    axes[0, 0] = 1.0
    factor.axes = np.zeros((side.encoder.width, axes.shape[1]))
    factor.axes[factor.columns] = axes
    return axes


def _on_axes(table: Matrix, left: Matrix, right: Matrix) -> Matrix:
    """Each row of a table, which is a flattened matrix M, as left' M right."""
    halfway = table.reshape(-1, len(right)) @ right
    return (left.T @ halfway.reshape(len(table), len(left), -1)).reshape(len(table), -1)


class CandidateModel(RewardModel):
    """Linear in the context, with coefficients that follow from a candidate's features and its id.

    It is what `model="ridge"` means with candidates or a catalogue. A new item starts from what similar ones taught.
    """

    takes_free_candidates = True

    def build(self) -> None:
        spec = self.spec
        self.effects = EffectsLearner(0, 0, spec.ridge * tuning.ITEM_PENALTY, spec.fault)
        self.forgetting = new_forgetting(spec.half_life, 1, spec.fault)
        self.forgetting.is_approximate = 1
        self.linear = CandidateState(
            port=self.port,
            effects=self.effects.state,
            forgetting=self.forgetting,
            context=_new_factor((), ()),
            candidate=_new_factor((), ()),
            next_absorb=1,
            targets=np.zeros(_BATCH),
            weights=np.zeros(_BATCH),
            gram=np.zeros((1, 1)),
            moments=np.zeros(1),
            group_variances=np.full(3, 1 / spec.ridge),
            means=np.zeros((1, 1)),
            solved_means=np.zeros((1, 1)),
            fitted_parameters=1.0,
            variances=np.full((1, 1), 1 / spec.ridge),
        )
        self._lay_out()

    def _lay_out(self) -> None:
        spec, state = self.spec, self.linear
        candidate_features = spec.candidate_features or ()
        context = _new_factor(spec.features, spec.has_missing, state.context)
        candidate = _new_factor(candidate_features, spec.candidate_has_missing, state.candidate)
        limits.check_limit(
            "Encoded features of the context times those of a candidate",
            context.side.encoder.width * candidate.side.encoder.width,
            limits.PRODUCTS,
            "Use fewer of either, for instance the leading components of an embedding.",
        )
        state.context = context
        state.candidate = candidate
        self.effects.widen(len(spec.features), len(candidate_features))
        self._size_scratch()

    def _size_scratch(self) -> None:
        state = self.linear
        state.context.point = np.zeros(state.means.shape[0])
        state.candidate.point, state.slopes, state.slope_variances = np.zeros((3, state.means.shape[1]))

    def connect(self) -> None:
        self.port.predict = compiled_hook(_predict, self.linear)
        self.port.update = compiled_hook(_update, self.linear)
        self.linear.absorb = python_hook(self._absorb, self.spec.fault)

    def grow(self, before: ModelSpec) -> None:
        if self.spec.columns != before.columns:
            self._lay_out()

    def _shape(self) -> tuple[int, int]:
        return len(self.linear.context.columns), len(self.linear.candidate.columns)

    def _absorb(self) -> None:
        """Add the waiting rows to the sums, and solve if that is due."""
        state, shape, rows = self.linear, self._shape(), self.forgetting.rows
        is_due = rows >= self._next_solve() or self.forgetting.due > 0
        with one_thread():
            self._add_waiting()
            is_cleared = self._clear_spoilt()
            if is_due or is_cleared or self._shape() != shape:
                self._solve()
        state.next_absorb = min(rows + _BATCH, max(self._next_solve(), rows + 1))

    def _next_solve(self) -> int:
        state, forgetting = self.linear, self.forgetting
        gap = _GROWTH * min(state.solved_at - forgetting.start, forgetting.half_life)
        return state.solved_at + max(int(gap), len(state.gram) // _COLUMNS_PER_ROW, 1)

    def _add_waiting(self) -> None:
        state, forgetting, before = self.linear, self.forgetting, self._shape()
        rows = self.forgetting.rows - state.absorbed
        contexts = _take_waiting(state.context, rows)
        candidates = _take_waiting(state.candidate, rows)
        if self._shape() != before:
            padding = [(0, now - then) for now, then in zip(self._shape(), before, strict=True)]
            state.moments = np.pad(state.moments.reshape(before), padding).ravel()
            state.gram = np.pad(state.gram.reshape(before * 2), padding * 2).reshape(len(state.moments), -1)
        ages = np.arange(rows)[::-1]
        half_lives = ages / forgetting.half_life + forgetting.due * (ages >= forgetting.lasted)
        roots = np.sqrt(state.weights[:rows] * 0.5**half_lives)
        kept = fade.py_func(forgetting)  # type: ignore[attr-defined]
        follow_clock.py_func(state.effects, forgetting.clock)  # type: ignore[attr-defined]
        if kept < 1:
            state.gram *= kept
            state.moments *= kept
        design = ((roots[:, None] * contexts)[:, :, None] * candidates[:, None, :]).reshape(rows, -1)
        state.gram += design.T @ design
        state.moments += design.T @ (roots * state.targets[:rows])
        state.absorbed = self.forgetting.rows

    def _clear_spoilt(self) -> bool:
        """Take a number that had a far value among its first to have been at its median in all rows so far."""
        state, shape = self.linear, self._shape()
        if not (state.context.ranges.any_spoilt or state.candidate.ranges.any_spoilt):
            return False
        context_sound, candidate_sound = (
            ~np.isin(factor.columns, factor.side.encoder.start[take_spoilt(factor.ranges)])
            for factor in (state.context, state.candidate)
        )
        sound = np.outer(context_sound, candidate_sound).reshape(shape[0] * shape[1])
        state.gram *= np.outer(sound, sound)
        state.moments *= sound
        return True

    def _solve(self) -> None:
        state, shape = self.linear, self._shape()
        by_side = state.gram.reshape(shape * 2)
        left = _renew_axes(state.context, by_side[:, 0, :, 0])
        right = _renew_axes(state.candidate, by_side[0, :, 0, :])
        level = state.moments[0] / state.gram[0, 0]
        moments = _on_axes((state.moments - level * state.gram[0])[None], left, right)[0]
        precision = _on_axes(_on_axes(state.gram, left, right).T, left, right)

        # The groups are the candidate's own coefficients, the context's own, and the products.
        groups = np.full((left.shape[1], right.shape[1]), 2)
        groups[0, :] = 0
        groups[:, 0] = 1
        grouped = groups.ravel()[1:]
        sizes = np.bincount(grouped, minlength=3)
        penalties = np.append(self.spec.ridge, np.maximum(sizes / state.group_variances, _LEAST_PENALTY)[grouped])
        diagonal = np.diag_indices(len(precision))
        precision[diagonal] += penalties + _PRECISION * precision[diagonal]
        root = linalg.cholesky(precision.T, lower=True, overwrite_a=True, check_finite=False)
        inverse_root = linalg.lapack.dtrtri(root, lower=True, overwrite_c=True)[0]
        means = inverse_root.T @ (inverse_root @ moments)
        variances = np.einsum("jk,jk->k", inverse_root, inverse_root)

        determined = np.bincount(grouped, (1 - penalties * variances)[1:], minlength=3).clip(0)
        state.fitted_parameters = 1 + determined.sum()
        if (
            self.port.noise > 0
        ):  # one more coefficient of the first guess's size keeps a penalty sane while rows are few
            squares = np.bincount(grouped, np.square(means[1:]), minlength=3) / self.port.noise
            state.group_variances[:] = (sizes * squares + 1 / self.spec.ridge) / (determined + 1)
        means[0] += state.reward_anchor + level
        state.means = means.reshape(groups.shape)
        state.solved_means = state.means.copy()
        state.variances = variances.reshape(groups.shape)
        state.solved_at = self.forgetting.rows
        self._size_scratch()

    @property
    def ranges(self) -> tuple[Ranges, ...]:
        return self.linear.context.ranges, self.linear.candidate.ranges

    @property
    def parameters(self) -> float:
        return self.linear.context.side.encoder.width * self.linear.candidate.side.encoder.width

    def state(self) -> Arrays:
        return self.linear.state() | prefixed("effects", self.effects.stored())

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        state = self.linear
        rows, columns = arrays["means"].shape
        for name, factor, axes in (("context", state.context, rows), ("candidate", state.candidate, columns)):
            factor.columns = np.zeros(len(arrays[f"{name}.columns"]), dtype=np.int64)
            factor.axes = np.zeros((factor.side.encoder.width, axes))
        state.moments = np.zeros(math.prod(self._shape()))
        state.gram = np.zeros((len(state.moments), len(state.moments)))
        state.means, state.solved_means, state.variances = np.zeros((3, rows, columns))
        state.load_state(arrays)
        if not 0 <= state.absorbed <= self.forgetting.rows < state.next_absorb <= state.absorbed + _BATCH:
            raise ValueError("its rows do not fit its counts")
        check_ranges(state.context.ranges)
        check_ranges(state.candidate.ranges)
        self.effects.restore(within("effects", arrays))
        self._size_scratch()

    def policy(self, labels: Labels | None = None) -> CandidateLinearPolicy:
        spec, state = self.spec, self.linear
        return CandidateLinearPolicy.of_model(
            labels or spec.labels,
            sides=(state.context.side, state.candidate.side),
            coefficients=state.context.axes @ state.means @ state.candidate.axes.T,
            effects=self.effects.means(),
        )
