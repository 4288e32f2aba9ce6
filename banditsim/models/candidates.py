"""The linear model for candidates: one regression on the context, the candidate's features, and their products.

With x the encoded context and z the encoded candidate, each starting with a 1, the mean is x'Wz plus the effects of the
item's id and of sparse categories. Whenever the rows have grown by a quarter, W is solved exactly from the sums, with
penalties estimated from the data (MacKay's evidence procedure). Each side is then standardised and turned to its
principal axes, which leaves the entries of W nearly uncorrelated. So until the next solve a row takes a Kalman step
with a diagonal covariance, and costs as much as W has entries, not the square of that.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from banditsim import limits, tuning
from banditsim.jit.calls import Hook, call, compiled_hook, python_hook
from banditsim.jit.compile import hook, inner
from banditsim.jit.lapack import one_thread
from banditsim.jit.structs import Floats, Matrix, Struct, prefixed, struct, within
from banditsim.models.base import ModelPort, ModelSpec, RewardModel
from banditsim.models.changes import note_error
from banditsim.models.effects import EffectsLearner, EffectsState, follow_clock, keep_up, learn_effects
from banditsim.models.factors import BATCH, PRECISION, Factor, hold_row, new_factor, on_axes, renew_axes, take_waiting
from banditsim.models.forgetting import Forgetting, fade, look_for_change, memory, new_forgetting
from banditsim.models.ranges import Ranges, admit, check_ranges, take_spoilt
from banditsim.policies.base import Labels
from banditsim.policies.candidates import CandidateLinearPolicy
from banditsim.policies.effects import ITEM, add_term, add_up
from banditsim.policies.sides import multiply_row, read_side
from banditsim.storage import Arrays

_GROWTH = 0.25  # of the rows, or of the half-life, from one solve to the next
_COLUMNS_PER_ROW = 16  # a solve costs the cube of the columns, so a row must come for every so many before the next
_LEAST_PENALTY = 1e-6
_FAST = {"contract", "reassoc"}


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
    context = state.context
    slopes = state.slopes
    slope_variances = state.slope_variances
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


@inner(forceinline=True)
def _widening(state: CandidateState) -> float:
    """What the variance of the effects is multiplied by, so that items which keep coming back are explored.

    A shrunk effect with its plain variance never overtakes a well-known item that is only nearly the best. The
    allowance grows with the log of the rows for each effect, as upper confidence bounds do.
    """
    rows = state.forgetting.rows - state.forgetting.start
    return max(math.log((rows + 1) / (tuning.ROWS_PER_EFFECT * (state.effects.table.used + 1))), 1.0)


@hook
def _predict(state: CandidateState) -> None:
    port = state.port
    _read_context(state)
    widening = _widening(state)
    for slot in range(len(port.means)):
        if port.allowed[slot]:
            mean, variance = _read_candidate(state, slot)
            effect, effect_variance = add_up(state.effects.table, state.context.side.terms, state.candidate.side.terms)
            port.means[slot] = mean + effect
            port.leverages[slot] = variance + widening * effect_variance


@inner(fastmath=_FAST)
def _kalman_step(state: CandidateState, error: float, variance: float) -> float:
    """Learn the row in hand. Returns how far its mean had moved since the last solve."""
    trend = 0.0
    for row in range(len(state.context.point)):
        for column in range(len(state.candidate.point)):
            value = state.context.point[row] * state.candidate.point[column]
            trend += value * (state.means[row, column] - state.solved_means[row, column])
        for column in range(len(state.candidate.point)):
            value = state.context.point[row] * state.candidate.point[column]
            gain = state.variances[row, column] * value / variance
            state.means[row, column] += gain * error
            state.variances[row, column] *= 1 - gain * value
    return trend


@hook
def _update(state: CandidateState) -> None:
    """A far value is learnt as it is predicted: cut back to near its range, which it does not widen."""
    port = state.port
    context = state.context
    candidate = state.candidate
    forgetting = state.forgetting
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
    hold_row(context, row)
    hold_row(candidate, row)
    state.targets[row] = port.reward - effect - state.reward_anchor
    state.weights[row] = 1 / (1 + effect_variance)
    forgetting.rows += 1
    if forgetting.automatic and note_error(forgetting.detector, 0, error, variance, trend, port.step):
        look_for_change(forgetting, 0, port.noise, state.gram[0, 0] + row + 1, state.fitted_parameters)
    port.changes = forgetting.changes
    port.since_change = forgetting.rows - forgetting.start
    keep_up(state.effects, port.noise)
    is_spoilt = context.ranges.any_spoilt or candidate.ranges.any_spoilt
    if forgetting.rows >= state.next_absorb or forgetting.due > 0 or is_spoilt:
        call(state.absorb)


class CandidateModel(RewardModel):
    """Linear in the context, with coefficients that follow from a candidate's features and its id.

    It is what `model="ridge"` means with candidates or a catalogue. A new item starts from what similar ones taught.
    """

    takes_free_candidates = True

    def build(self) -> None:
        spec = self.spec
        self.effects = EffectsLearner(0, 0, spec.ridge * tuning.ITEM_PENALTY, spec.fault)
        self.forgetting = new_forgetting(spec.half_life, 1, spec.fault)
        self.forgetting.detector.is_approximate = 1
        self.linear = CandidateState(
            port=self.port,
            effects=self.effects.state,
            forgetting=self.forgetting,
            context=new_factor((), ()),
            candidate=new_factor((), ()),
            next_absorb=1,
            targets=np.zeros(BATCH),
            weights=np.zeros(BATCH),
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
        spec = self.spec
        state = self.linear
        candidate_features = spec.candidate_features or ()
        context = new_factor(spec.features, spec.has_missing, state.context)
        candidate = new_factor(candidate_features, spec.candidate_has_missing, state.candidate)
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
        state = self.linear
        shape = self._shape()
        rows = self.forgetting.rows
        is_due = rows >= self._next_solve() or self.forgetting.due > 0
        with one_thread():
            self._add_waiting()
            is_cleared = self._clear_spoilt()
            if is_due or is_cleared or self._shape() != shape:
                self._solve()
        state.next_absorb = min(rows + BATCH, max(self._next_solve(), rows + 1))

    def _next_solve(self) -> int:
        state = self.linear
        forgetting = self.forgetting
        gap = _GROWTH * min(state.solved_at - forgetting.start, forgetting.half_life)
        return state.solved_at + max(int(gap), len(state.gram) // _COLUMNS_PER_ROW, 1)

    def _add_waiting(self) -> None:
        state = self.linear
        forgetting = self.forgetting
        before = self._shape()
        rows = self.forgetting.rows - state.absorbed
        contexts = take_waiting(state.context, rows)
        candidates = take_waiting(state.candidate, rows)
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
        """Take a number that had a far value among its first to have been at its new anchor in all rows so far."""
        state = self.linear
        if not (state.context.ranges.any_spoilt or state.candidate.ranges.any_spoilt):
            return False
        context_sound, candidate_sound = (
            ~np.isin(factor.columns, factor.side.encoder.start[take_spoilt(factor.ranges)])
            for factor in (state.context, state.candidate)
        )
        sound = np.outer(context_sound, candidate_sound).ravel()
        state.gram *= np.outer(sound, sound)
        state.moments *= sound
        return True

    def _solve(self) -> None:
        state = self.linear
        shape = self._shape()
        by_side = state.gram.reshape(shape * 2)
        left = renew_axes(state.context, by_side[:, 0, :, 0])
        right = renew_axes(state.candidate, by_side[0, :, 0, :])
        level = state.moments[0] / state.gram[0, 0]
        moments = on_axes((state.moments - level * state.gram[0])[None], left, right)[0]
        precision = on_axes(on_axes(state.gram, left, right).T, left, right)

        # The groups are the candidate's own coefficients, the context's own, and the products.
        groups = np.full((left.shape[1], right.shape[1]), 2)
        groups[0, :] = 0
        groups[:, 0] = 1
        grouped = groups.ravel()[1:]
        sizes = np.bincount(grouped, minlength=3)
        penalties = np.append(self.spec.ridge, np.maximum(sizes / state.group_variances, _LEAST_PENALTY)[grouped])
        diagonal = np.diag_indices(len(precision))
        precision[diagonal] += penalties + PRECISION * precision[diagonal]
        root = linalg.cholesky(precision.T, lower=True, overwrite_a=True, check_finite=False)
        inverse_root = linalg.lapack.dtrtri(root, lower=True, overwrite_c=True)[0]
        means = inverse_root.T @ (inverse_root @ moments)
        variances = np.einsum("jk,jk->k", inverse_root, inverse_root)

        determined = np.bincount(grouped, (1 - penalties * variances)[1:], minlength=3).clip(0)
        state.fitted_parameters = 1 + determined.sum()
        if self.port.noise > 0:
            squares = np.bincount(grouped, np.square(means[1:]), minlength=3) / self.port.noise
            # One more coefficient of the first guess's size keeps a penalty sane while rows are few.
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
        return self.linear.means.size + self.effects.state.determined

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
        if not 0 <= state.absorbed <= self.forgetting.rows < state.next_absorb <= state.absorbed + BATCH:
            raise ValueError("its rows do not fit its counts")
        check_ranges(state.context.ranges)
        check_ranges(state.candidate.ranges)
        self.effects.restore(within("effects", arrays))
        self._size_scratch()

    def policy(self, labels: Labels | None = None) -> CandidateLinearPolicy:
        spec = self.spec
        state = self.linear
        return CandidateLinearPolicy.of_model(
            labels or spec.labels,
            sides=(state.context.side, state.candidate.side),
            coefficients=state.context.axes @ state.means @ state.candidate.axes.T,
            effects=self.effects.means(),
        )
