"""Incremental ridge regressions on one set of columns, updated a row at a time.

The inverse Gram matrix is kept as a square root S, with Potter's update. A width is then the length of S'x, which
cannot turn negative however ill-conditioned the data are.

Rescaling never touches the stored sums. It is a prior: the penalty that ridge on standardised features and centred
rewards implies. Whenever the row count doubles, that prior is renewed and the roots are rebuilt from the sums.
"""

import math

import numpy as np

from banditsim.data.encoding import Encoder, matching_columns, numeric_columns
from banditsim.jit import vectors as v
from banditsim.jit.compile import inner, kernel
from banditsim.jit.lapack import Solver, invert_root, new_solver
from banditsim.jit.structs import Cube, Floats, Integers, Matrix, Struct, aligned_zeros, struct
from banditsim.limits import CONTEXT_SIZE
from banditsim.models.changes import note_error, set_actions, trend_kept
from banditsim.models.forgetting import Forgetting, fade, look_for_change, memory
from banditsim.models.ranges import RANGE_IN_DEVIATIONS, Ranges, new_ranges, take_over

_JITTER = 1e-12  # relative to the diagonal; outweighs rounding in the sums, so that factorising cannot fail
_FADES_PER_HALF_LIFE = 8


@struct
class Ridge(Struct):
    """Rows of `root` and `sums` are padded to whole vectors, and give their first place to the reward's side."""

    derived = ("encoder", "solver", "penalty", "rescale", "dense", "projections", "leverages")

    encoder: Encoder
    ranges: Ranges
    forgetting: Forgetting  # which also counts the rows
    solver: Solver
    penalty: float
    rescale: int
    root: Cube  # [action, j] = coefficient j, then row j of S
    sums: Cube  # [action, j] = sum of x_j reward, then row j of the Gram matrix
    squares: Floats  # each action's sum of squared rewards
    trends: Matrix  # [action] = 0, then t, such that the coefficients have lately moved by S t
    refitted_at: int
    next_refit: int
    reward_anchor: float  # the sums measure rewards from here
    noise: float  # the variance of rewards about the model, from its errors before each update
    centre: Floats
    scale: Floats  # 0 for a number that has not varied yet, which the model ignores
    unvaried: int
    dense: Floats  # the row being learnt: its reward, then its columns
    projections: Matrix  # for the row in hand: [action] = its mean, then S'x
    leverages: Floats  # for the row in hand: each action's squared width


def new_ridge(encoder: Encoder, actions: int, *, penalty: float, rescale: bool, forgetting: Forgetting) -> Ridge:
    width = encoder.width
    padded = v.padded(width + 1)
    scale = np.ones(width)
    if rescale:
        scale[numeric_columns(encoder)] = 0.0
    opened = np.flatnonzero(scale)
    root = aligned_zeros(actions, width, padded)
    root[:, opened, opened + 1] = 1 / math.sqrt(penalty)
    return Ridge(
        encoder=encoder,
        ranges=new_ranges(encoder, unbounded=not rescale),
        forgetting=forgetting,
        solver=new_solver(width),
        penalty=penalty,
        rescale=rescale,
        root=root,
        sums=aligned_zeros(actions, width, padded),
        squares=np.zeros(actions),
        trends=aligned_zeros(actions, padded),
        next_refit=1 if rescale or forgetting.half_life < math.inf else -1,
        centre=np.eye(1, width)[0],
        scale=scale,
        unvaried=width - len(opened),
        dense=aligned_zeros(padded),
        projections=aligned_zeros(actions, padded),
        leverages=np.zeros(actions),
    )


def extended(old: Ridge, encoder: Encoder, actions: int) -> Ridge:
    """The same model with more columns, which were zero in every row so far, or with more actions."""
    new = new_ridge(encoder, actions, penalty=old.penalty, rescale=bool(old.rescale), forgetting=old.forgetting)
    known = len(old.root)
    places = matching_columns(old.encoder, encoder)
    lanes = np.append(0, places + 1)
    new.root[:known, places[:, None], lanes] = old.root[:, :, : len(lanes)]
    new.sums[:known, places[:, None], lanes] = old.sums[:, :, : len(lanes)]
    new.trends[:known, lanes] = old.trends[:, : len(lanes)]
    new.squares[:known] = old.squares
    for name in ("refitted_at", "next_refit", "reward_anchor", "noise"):
        setattr(new, name, getattr(old, name))
    new.centre[places] = old.centre
    new.scale[places] = old.scale
    new.unvaried = int((new.scale == 0).sum())
    take_over(new.ranges, old.ranges)
    set_actions(new.forgetting.detector, actions)
    if actions > known and new.forgetting.rows:
        solve_from(new, known)
    return new


def clear_columns(ridge: Ridge, columns: Integers) -> None:
    """Take these columns to have been 0 in all rows so far. A `refit` must follow."""
    ridge.sums[:, columns, :] = 0.0
    ridge.sums[:, :, columns + 1] = 0.0


@inner(forceinline=True)
def project(ridge: Ridge, first: int, stop: int) -> None:
    """Means and squared widths of these actions for the encoded row. Two at a time, to share the row's loads."""
    root = ridge.root
    encoder = ridge.encoder
    _, width, padded = root.shape
    for one in range(first, stop, 2):
        other = min(one + 1, stop - 1)
        length = v.splat(0.0)
        other_length = v.splat(0.0)
        for lane in range(0, padded, v.LANES):
            here = one * width * padded + lane
            there = other * width * padded + lane
            part = v.load(root, here)
            other_part = v.load(root, there)
            for entry in range(1, len(encoder.columns)):
                value = v.splat(encoder.values[entry])
                offset = encoder.columns[entry] * padded
                part = v.multiply_add(value, v.load(root, here + offset), part)
                other_part = v.multiply_add(value, v.load(root, there + offset), other_part)
            v.store(ridge.projections, one * padded + lane, part)
            v.store(ridge.projections, other * padded + lane, other_part)
            if lane == 0:
                part = v.with_first(part, 0.0)
                other_part = v.with_first(other_part, 0.0)
            length = v.multiply_add(part, part, length)
            other_length = v.multiply_add(other_part, other_part, other_length)
        ridge.leverages[np.uint64(one)] = v.total(length)
        ridge.leverages[np.uint64(other)] = v.total(other_length)


@inner()
def open_varied(ridge: Ridge) -> None:
    """Let the model use each number once it has varied."""
    encoder = ridge.encoder
    ranges = ridge.ranges
    for feature in range(len(encoder.start)):
        column = encoder.start[feature]
        length = ranges.high[feature] - ranges.low[feature]
        if ridge.scale[column] == 0 and length > 1 / CONTEXT_SIZE:
            ridge.scale[column] = length / 2
            ridge.unvaried -= 1
            for action in range(len(ridge.root)):
                ridge.root[action, column, column + 1] = 1 / (math.sqrt(ridge.penalty) * ridge.scale[column])


@inner(forceinline=True)
def _spread_row(ridge: Ridge, reward: float) -> None:
    encoder = ridge.encoder
    dense = ridge.dense
    for lane in range(0, len(dense), v.LANES):
        v.store(dense, lane, v.splat(0.0))
    dense[0] = reward
    for entry in range(len(encoder.columns)):
        dense[np.uint64(encoder.columns[entry] + 1)] = encoder.values[entry]


@inner(forceinline=True)
def _add_to_sums(ridge: Ridge, action: int, reward: float) -> None:
    encoder = ridge.encoder
    dense = ridge.dense
    sums = ridge.sums
    padded = len(dense)
    for lane in range(0, padded, v.LANES):
        part = v.load(dense, lane)
        for entry in range(len(encoder.columns)):
            at = (action * sums.shape[1] + encoder.columns[entry]) * padded + lane
            v.store(sums, at, v.multiply_add(v.splat(encoder.values[entry]), part, v.load(sums, at)))
    ridge.squares[np.uint64(action)] += reward * reward


@inner(forceinline=True)
def _update_root(ridge: Ridge, action: int, error: float, inflation: float) -> None:
    root = ridge.root
    projections = ridge.projections
    _, width, padded = root.shape
    start = action * padded
    shrink = v.splat(-1 / (inflation + math.sqrt(inflation)))
    head = v.with_first(v.load(projections, start), 0.0)
    head_change = v.with_first(v.multiply(head, shrink), error / inflation)
    for at in range(action * width * padded, (action + 1) * width * padded, padded):
        products = v.multiply(v.load(root, at), head)
        for lane in range(v.LANES, padded, v.LANES):
            products = v.multiply_add(v.load(root, at + lane), v.load(projections, start + lane), products)
        gain = v.splat(v.total(products))
        v.store(root, at, v.multiply_add(gain, head_change, v.load(root, at)))
        gain = v.multiply(gain, shrink)
        for lane in range(v.LANES, padded, v.LANES):
            v.store(root, at + lane, v.multiply_add(gain, v.load(projections, start + lane), v.load(root, at + lane)))


@inner(forceinline=True)
def _follow_trend(ridge: Ridge, action: int, step_size: float) -> float:
    """How far the action's mean at the row in hand has lately moved. The row's own step then joins the trend."""
    padded = ridge.trends.shape[1]
    kept = v.splat(trend_kept(ridge.forgetting.detector, action))
    products = v.splat(0.0)
    for at in range(action * padded, (action + 1) * padded, v.LANES):
        part = v.load(ridge.projections, at)
        if at == action * padded:
            part = v.with_first(part, 0.0)
        trend = v.load(ridge.trends, at)
        products = v.multiply_add(part, trend, products)
        v.store(ridge.trends, at, v.multiply_add(trend, kept, v.multiply(part, v.splat(step_size))))
    return v.total(products)


@inner(forceinline=True)
def learn(ridge: Ridge, action: int, reward: float, step: int) -> None:
    """Add the encoded row, which `project` has seen for this action since the model last changed."""
    forgetting = ridge.forgetting
    error = reward - ridge.projections[np.uint64(action), 0]
    inflation = 1 + ridge.leverages[np.uint64(action)]
    is_first = forgetting.rows == 0 and ridge.rescale
    if is_first:
        ridge.reward_anchor = reward
    else:
        ridge.noise += (error * (error / inflation) - ridge.noise) / (memory(forgetting) + 1)
    _spread_row(ridge, reward - ridge.reward_anchor)  # early, since a vector cannot be loaded from fresh stores
    _update_root(ridge, action, error, inflation)
    _add_to_sums(ridge, action, reward - ridge.reward_anchor)
    forgetting.rows += 1
    if forgetting.automatic and not is_first:
        trend = _follow_trend(ridge, action, error / inflation)
        if note_error(forgetting.detector, action, error, inflation, trend, step):
            look_for_change(forgetting, action, ridge.noise, ridge.sums[action, 0, 1], len(ridge.encoder.columns))


@inner()
def _mean_over_actions(ridge: Ridge, column: int, place: int) -> float:
    """An entry of the sums, for each row."""
    rows = 0.0
    total = 0.0
    for action in range(len(ridge.sums)):
        rows += ridge.sums[action, 0, 1]
        total += ridge.sums[action, column, place]
    return total / rows


@inner()
def _renew_scales(ridge: Ridge) -> None:
    """Measure each column's centre, and each number's scale, over all actions."""
    encoder = ridge.encoder
    ranges = ridge.ranges
    for column in range(1, encoder.width):
        ridge.centre[column] = _mean_over_actions(ridge, column, 1)
    for feature in range(len(encoder.start)):
        column = encoder.start[feature]
        if encoder.levels[feature] < 0 and ridge.scale[column] > 0:
            variance = _mean_over_actions(ridge, column, column + 1) - ridge.centre[column] * ridge.centre[column]
            reach = (ranges.high[feature] - ranges.low[feature]) / RANGE_IN_DEVIATIONS
            ridge.scale[column] = math.sqrt(max(variance, reach * reach))


@inner()
def _rebuild_root(ridge: Ridge, action: int) -> None:
    sums = ridge.sums
    root = ridge.root
    matrix = ridge.solver.matrix
    centre = ridge.centre
    scale = ridge.scale
    width = len(matrix)
    prior_mean = _mean_over_actions(ridge, 0, 0) if ridge.rescale else 0.0
    for j in range(width):
        for k in range(j + 1):
            matrix[j, k] = sums[action, j, k + 1] + ridge.penalty * centre[j] * centre[k]
        if j > 0:
            matrix[j, j] += ridge.penalty * scale[j] * scale[j] if scale[j] > 0 else 1.0
        matrix[j, j] *= 1 + _JITTER
    if not invert_root(ridge.solver):  # the root as it stands is still sound: only its prior is older
        return
    for j in range(width):
        root[action, j, 0] = 0.0
    for k in range(width):
        rotated = 0.0
        for j in range(k + 1):
            rotated += matrix[k, j] * (sums[action, j, 0] + ridge.penalty * prior_mean * centre[j])
        for j in range(width):
            entry = matrix[k, j] if j <= k and scale[j] > 0 else 0.0
            root[action, j, k + 1] = entry
            root[action, j, 0] += entry * rotated
    root[action, 0, 0] += ridge.reward_anchor


@kernel()
def solve_from(ridge: Ridge, first: int) -> None:
    """Fit each action from `first` on to its sums. One that has no rows gets the prior."""
    for action in range(first, len(ridge.sums)):
        _rebuild_root(ridge, action)


@inner()
def refit(ridge: Ridge) -> None:
    """Forget what is due, renew the prior, and set the time of the next refit."""
    sums = ridge.sums
    forgetting = ridge.forgetting
    kept = fade(forgetting)
    for at in range(0, sums.size, v.LANES):
        v.store(sums, at, v.multiply(v.load(sums, at), v.splat(kept)))
    for at in range(0, ridge.trends.size, v.LANES):
        v.store(ridge.trends, at, v.multiply(v.load(ridge.trends, at), v.splat(kept)))
    if ridge.rescale:
        _renew_scales(ridge)
    for action in range(len(sums)):
        ridge.squares[action] *= kept
        _rebuild_root(ridge, action)
    rows = forgetting.rows - forgetting.start
    gap = 1.0 if rows < 4 else min(rows, forgetting.half_life / _FADES_PER_HALF_LIFE)
    ridge.refitted_at = forgetting.rows
    ridge.next_refit = forgetting.rows + max(int(gap), 1)


@inner()
def residual_variance(ridge: Ridge, action: int) -> float:
    """The variance of an action's rewards about today's fit; until it has rows to spare, that of all actions."""
    sums = ridge.sums
    root = ridge.root
    width = sums.shape[1]
    rows = sums[action, 0, 1]
    if rows < width + 2:
        return ridge.noise
    loss = ridge.squares[action]
    for j in range(width):
        fitted = -2 * sums[action, j, 0] - ridge.reward_anchor * sums[action, j, 1]
        for k in range(width):
            fitted += sums[action, j, k + 1] * root[action, k, 0]
        loss += (root[action, j, 0] - (ridge.reward_anchor if j == 0 else 0.0)) * fitted
    return max(loss, 0.0) / (rows - width)
