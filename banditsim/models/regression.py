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

_INDICATOR_SCALE = 1.0
_RANGE_IN_DEVIATIONS = 6  # a rare or heavy-tailed feature is scaled by its range, or it would escape the penalty
_JITTER = 1e-12  # relative to the diagonal; outweighs rounding in the sums, so that factorising cannot fail
_FADES_PER_HALF_LIFE = 8


@struct
class Ridge(Struct):
    """Rows of `root` and `sums` are padded to whole vectors, and give their first place to the reward's side."""

    derived = ("encoder", "solver", "penalty", "rescale", "half_life", "numeric", "dense", "projections", "leverages")

    encoder: Encoder
    anchor: Floats  # the encoder's own
    solver: Solver
    penalty: float
    rescale: int
    half_life: float  # in rewards; infinite for no forgetting
    root: Cube  # [action, j] = coefficient j, then row j of S
    sums: Cube  # [action, j] = sum of x_j reward, then row j of the Gram matrix
    squares: Floats  # each action's sum of squared rewards
    count: int
    refitted_at: int
    next_refit: int
    reward_anchor: float  # the sums measure rewards from here
    noise: float  # the variance of rewards about the model, from its errors before each update
    centre: Floats
    scale: Floats  # 0 for a number that has not varied yet, which the model ignores
    numeric: Integers
    anchored: Integers
    unvaried: int
    low: Floats
    high: Floats
    dense: Floats  # the row being learnt: its reward, then its columns
    projections: Matrix  # for the row in hand: [action] = its mean, then S'x
    leverages: Floats  # for the row in hand: each action's squared width


def new_ridge(encoder: Encoder, actions: int, *, penalty: float, rescale: bool, half_life: float | None) -> Ridge:
    width, padded = encoder.width, v.padded(encoder.width + 1)
    numeric = np.zeros(width, dtype=np.int64)
    numeric[numeric_columns(encoder)] = 1
    scale = np.where(numeric, 0.0, _INDICATOR_SCALE) if rescale else np.ones(width)
    scale[0] = 1.0
    root, opened = aligned_zeros(actions, width, padded), np.flatnonzero(scale)
    root[:, opened, opened + 1] = 1 / (math.sqrt(penalty) * scale[opened])
    return Ridge(
        encoder=encoder,
        anchor=encoder.anchor,
        solver=new_solver(width),
        penalty=penalty,
        rescale=rescale,
        half_life=half_life or math.inf,
        root=root,
        sums=aligned_zeros(actions, width, padded),
        squares=np.zeros(actions),
        next_refit=1 if rescale or half_life else -1,
        centre=np.eye(1, width)[0],
        scale=scale,
        numeric=numeric,
        anchored=np.zeros(len(encoder.start), dtype=np.int64),
        unvaried=width - len(opened),
        low=aligned_zeros(padded),
        high=aligned_zeros(padded),
        dense=aligned_zeros(padded),
        projections=aligned_zeros(actions, padded),
        leverages=np.zeros(actions),
    )


def extended(old: Ridge, encoder: Encoder, actions: int) -> Ridge:
    """The same model with more columns, which were zero in every row so far, or with more actions."""
    settings = {"penalty": old.penalty, "rescale": bool(old.rescale), "half_life": old.half_life}
    new, places = new_ridge(encoder, actions, **settings), matching_columns(old.encoder, encoder)  # type: ignore[arg-type]
    lanes, known = np.append(0, places + 1), len(old.root)
    for table in ("root", "sums"):
        getattr(new, table)[:known, places[:, None], lanes] = getattr(old, table)[:, :, : len(lanes)]
    new.squares[:known] = old.squares
    for name in ("count", "refitted_at", "next_refit", "reward_anchor", "noise"):
        setattr(new, name, getattr(old, name))
    new.centre[places], new.scale[places] = old.centre, old.scale
    new.low[lanes], new.high[lanes] = old.low[: len(lanes)], old.high[: len(lanes)]
    new.anchored[: len(old.anchored)], encoder.anchor[: len(old.anchored)] = old.anchored, old.encoder.anchor
    new.unvaried = int((new.scale == 0).sum())
    if actions > known and new.count:
        _start_from_prior(new, known)
    return new


@inner(forceinline=True)
def project(ridge: Ridge, first: int, stop: int) -> None:
    """Means and squared widths of these actions for the encoded row. Two at a time, to share the row's loads."""
    root, encoder = ridge.root, ridge.encoder
    width, padded = root.shape[1], root.shape[2]
    for one in range(first, stop, 2):
        other = min(one + 1, stop - 1)
        length, other_length = v.splat(0.0), v.splat(0.0)
        for lane in range(0, padded, v.LANES):
            here, there = one * width * padded + lane, other * width * padded + lane
            part, other_part = v.load(root, here), v.load(root, there)
            for entry in range(1, len(encoder.columns)):
                value, offset = v.splat(encoder.values[entry]), encoder.columns[entry] * padded
                part = v.multiply_add(value, v.load(root, here + offset), part)
                other_part = v.multiply_add(value, v.load(root, there + offset), other_part)
            v.store(ridge.projections, one * padded + lane, part)
            v.store(ridge.projections, other * padded + lane, other_part)
            if lane == 0:
                part, other_part = v.with_first(part, 0.0), v.with_first(other_part, 0.0)
            length = v.multiply_add(part, part, length)
            other_length = v.multiply_add(other_part, other_part, other_length)
        ridge.leverages[np.uint64(one)] = v.total(length)
        ridge.leverages[np.uint64(other)] = v.total(other_length)


@inner()
def start_scaling(ridge: Ridge, rows: Matrix, row: int) -> None:
    """Anchor each number at its first value, and let the model use it once it has varied."""
    encoder = ridge.encoder
    for index in range(len(encoder.start)):
        cell, column = rows[row, index], encoder.start[index]
        if encoder.levels[index] >= 0 or ridge.scale[column] > 0 or cell != cell:
            continue
        if not ridge.anchored[index]:
            ridge.anchored[index], encoder.anchor[index] = 1, cell
        elif abs(cell - encoder.anchor[index]) > 1 / CONTEXT_SIZE:
            ridge.scale[column] = abs(cell - encoder.anchor[index]) / 2
            ridge.unvaried -= 1
            for action in range(len(ridge.root)):
                ridge.root[action, column, column + 1] = 1 / (math.sqrt(ridge.penalty) * ridge.scale[column])


@inner(forceinline=True)
def _spread_row(ridge: Ridge, reward: float) -> None:
    encoder, dense = ridge.encoder, ridge.dense
    for lane in range(0, len(dense), v.LANES):
        v.store(dense, lane, v.splat(0.0))
    dense[0] = reward
    for entry in range(len(encoder.columns)):
        dense[np.uint64(encoder.columns[entry] + 1)] = encoder.values[entry]


@inner(forceinline=True)
def _add_to_sums(ridge: Ridge, action: int, reward: float) -> None:
    encoder, dense, sums = ridge.encoder, ridge.dense, ridge.sums
    padded = len(dense)
    for lane in range(0, padded, v.LANES):
        part = v.load(dense, lane)
        v.store(ridge.low, lane, v.smaller(v.load(ridge.low, lane), part))
        v.store(ridge.high, lane, v.larger(v.load(ridge.high, lane), part))
        for entry in range(len(encoder.columns)):
            at = (action * sums.shape[1] + encoder.columns[entry]) * padded + lane
            v.store(sums, at, v.multiply_add(v.splat(encoder.values[entry]), part, v.load(sums, at)))
    ridge.squares[np.uint64(action)] += reward * reward


@inner(forceinline=True)
def _update_root(ridge: Ridge, action: int, error: float, inflation: float) -> None:
    root, projections = ridge.root, ridge.projections
    width, padded = root.shape[1], root.shape[2]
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
def learn(ridge: Ridge, action: int, reward: float) -> None:
    """Add the encoded row, which `project` has seen for this action since the model last changed."""
    error = reward - ridge.projections[np.uint64(action), 0]
    inflation = 1 + ridge.leverages[np.uint64(action)]
    if ridge.count == 0 and ridge.rescale:
        ridge.reward_anchor = reward
    else:  # later errors weigh more, so that those of the untrained model fade
        rate = 1 / (min(ridge.count / 2, ridge.half_life) + 1)
        ridge.noise += (error * (error / inflation) - ridge.noise) * rate
    _spread_row(ridge, reward - ridge.reward_anchor)  # early, since a vector cannot be loaded from fresh stores
    _update_root(ridge, action, error, inflation)
    _add_to_sums(ridge, action, reward - ridge.reward_anchor)
    ridge.count += 1
    if ridge.count == ridge.next_refit:
        _refit(ridge)


@inner()
def _mean_reward(ridge: Ridge) -> float:
    rows = rewards = 0.0
    for action in range(len(ridge.sums)):
        rows += ridge.sums[action, 0, 1]
        rewards += ridge.sums[action, 0, 0]
    return rewards / rows


@inner()
def _renew_scales(ridge: Ridge) -> float:
    """Measure each feature's centre and scale over all actions, and return the mean reward."""
    sums, rows = ridge.sums, 0.0
    for action in range(len(sums)):
        rows += sums[action, 0, 1]
    for column in range(1, sums.shape[1]):
        mean = square = 0.0
        for action in range(len(sums)):
            mean += sums[action, column, 1] / rows
            square += sums[action, column, column + 1] / rows
        ridge.centre[column] = mean
        if ridge.numeric[column] and ridge.scale[column] > 0:
            reach = (ridge.high[column + 1] - ridge.low[column + 1]) / _RANGE_IN_DEVIATIONS
            ridge.scale[column] = math.sqrt(max(square - mean * mean, reach * reach))
    return _mean_reward(ridge)


@inner()
def _rebuild_root(ridge: Ridge, action: int, prior_mean: float) -> None:
    sums, root, matrix = ridge.sums, ridge.root, ridge.solver.matrix
    width, centre, scale = len(matrix), ridge.centre, ridge.scale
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
def _start_from_prior(ridge: Ridge, first: int) -> None:
    prior_mean = _mean_reward(ridge) if ridge.rescale else 0.0
    for action in range(first, len(ridge.sums)):
        _rebuild_root(ridge, action, prior_mean)


@inner()
def _refit(ridge: Ridge) -> None:
    sums = ridge.sums
    if ridge.half_life < math.inf:
        kept = 0.5 ** ((ridge.count - ridge.refitted_at) / ridge.half_life)
        for at in range(0, sums.size, v.LANES):
            v.store(sums, at, v.multiply(v.load(sums, at), v.splat(kept)))
        for action in range(len(sums)):
            ridge.squares[action] *= kept
    prior_mean = _renew_scales(ridge) if ridge.rescale else 0.0
    for action in range(len(sums)):
        _rebuild_root(ridge, action, prior_mean)
    gap = 1.0 if ridge.count < 4 else min(ridge.count, ridge.half_life / _FADES_PER_HALF_LIFE)
    ridge.refitted_at, ridge.next_refit = ridge.count, ridge.count + max(int(gap), 1)


@inner()
def residual_variance(ridge: Ridge, action: int) -> float:
    """The variance of an action's rewards about today's fit; until it has rows to spare, that of all actions."""
    sums, root = ridge.sums, ridge.root
    width, rows = sums.shape[1], sums[action, 0, 1]
    if rows < width + 2:
        return ridge.noise
    loss = ridge.squares[action]
    for j in range(width):
        fitted = -2 * sums[action, j, 0] - ridge.reward_anchor * sums[action, j, 1]
        for k in range(width):
            fitted += sums[action, j, k + 1] * root[action, k, 0]
        loss += (root[action, j, 0] - (ridge.reward_anchor if j == 0 else 0.0)) * fitted
    return max(loss, 0.0) / (rows - width)
