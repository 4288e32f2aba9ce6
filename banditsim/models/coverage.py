"""How well each action's rows cover the contexts: the smallest eigenvalue of its Gram matrix, beside that of all rows.

Eigenvalues are those of standardised contexts, within the span of all contexts so far. One-hot columns leave directions
that no context has, and outside the span the test would compare rounding errors.
"""

import math

import numpy as np

from banditsim.jit.compile import inner
from banditsim.jit.lapack import solve_eigenvalues
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.models.regression import Ridge

_RANK_TOLERANCE = 1e-9
_ALL_ACTIONS = -1


@struct
class Coverage(Struct):
    """Most steps need no solve: an action's eigenvalue only grows, and `upper` bounds that of all contexts."""

    scales_of: int  # the refit whose scales the rest is measured in
    unspanned: int  # directions that no context has
    lower: float  # the eigenvalue of all contexts when last solved
    upper: float  # that, plus what later contexts added along its direction
    direction: Floats
    smallest: Floats  # each action's eigenvalue when last solved
    rows_at_solve: Floats


def new_coverage(actions: int, width: int) -> Coverage:
    return Coverage(
        scales_of=-1, direction=np.zeros(width), smallest=np.zeros(actions), rows_at_solve=np.zeros(actions)
    )


@inner(forceinline=True)
def note_context(coverage: Coverage, ridge: Ridge) -> None:
    """Account for the encoded row, which the model is learning."""
    along = 0.0
    for entry in range(len(ridge.encoder.columns)):
        along += ridge.encoder.values[entry] * coverage.direction[np.uint64(ridge.encoder.columns[entry])]
    coverage.upper += along * along


@inner(forceinline=True)
def least_coverage(coverage: Coverage, ridge: Ridge) -> float:
    """A lower bound on every action's eigenvalue."""
    least = math.inf if coverage.scales_of == ridge.refitted_at else -math.inf
    for action in range(len(coverage.smallest)):
        least = min(least, coverage.smallest[action])
    return least


@inner()
def _solve(ridge: Ridge, action: int) -> bool:
    """Solve the Gram matrix of standardised contexts, for one action or for all together."""
    sums = ridge.sums
    matrix = ridge.solver.matrix
    centre = ridge.centre
    scale = ridge.scale
    first, stop = (0, len(sums)) if action == _ALL_ACTIONS else (action, action + 1)
    for j in range(len(matrix)):
        shift = centre[j] if j else 0.0
        for k in range(j + 1):
            other = centre[k] if k else 0.0
            entry = 0.0
            for a in range(first, stop):
                entry += sums[a, j, k + 1] - other * sums[a, j, 1] - shift * (sums[a, k, 1] - other * sums[a, 0, 1])
            matrix[j, k] = entry / (scale[j] * scale[k]) if scale[j] * scale[k] > 0 else 0.0
    return solve_eigenvalues(ridge.solver, action == _ALL_ACTIONS)


@inner()
def _solve_all_contexts(coverage: Coverage, ridge: Ridge) -> bool:
    if not _solve(ridge, _ALL_ACTIONS):
        return False
    values = ridge.solver.eigenvalues
    unspanned = 0
    while unspanned < len(values) - 1 and values[unspanned] <= _RANK_TOLERANCE * values[len(values) - 1]:
        unspanned += 1
    if unspanned != coverage.unspanned or coverage.scales_of != ridge.refitted_at:
        for action in range(len(coverage.smallest)):
            coverage.smallest[action] = 0.0
            coverage.rows_at_solve[action] = 0.0
    coverage.unspanned = unspanned
    coverage.scales_of = ridge.refitted_at
    coverage.lower = coverage.upper = values[unspanned]
    coverage.direction[0] = ridge.solver.matrix[unspanned, 0]
    for j in range(1, len(values)):
        coverage.direction[j] = ridge.solver.matrix[unspanned, j] / ridge.scale[j] if ridge.scale[j] > 0 else 0.0
        coverage.direction[0] -= coverage.direction[j] * ridge.centre[j]
    return True


@inner()
def least_covered(coverage: Coverage, ridge: Ridge, means: Floats, rate: float) -> int:
    """The action to force among those below the highest mean, or -1. Each pass makes one more of the bounds exact."""
    top = -math.inf
    for other in range(len(means)):
        top = max(top, means[other])
    while True:
        action = -1
        for other in range(len(means)):
            less = action < 0 or coverage.smallest[other] < coverage.smallest[action]
            if action >= 0 and coverage.smallest[other] == coverage.smallest[action]:
                less = ridge.sums[other, 0, 1] < ridge.sums[action, 0, 1]
            if less and -math.inf < means[other] < top:
                action = other
        if action < 0:
            return -1
        rows = ridge.sums[action, 0, 1]
        smallest = coverage.smallest[action]
        if coverage.scales_of == ridge.refitted_at:
            if not smallest < rate * coverage.upper:
                return -1
            if rows != coverage.rows_at_solve[action] and rows >= len(coverage.direction) - coverage.unspanned:
                found = ridge.solver.eigenvalues[coverage.unspanned] if _solve(ridge, action) else 0.0
                coverage.smallest[action] = found if found > _RANK_TOLERANCE * coverage.lower else 0.0
                coverage.rows_at_solve[action] = rows
                continue
            if smallest < rate * coverage.lower:
                return action
        if not _solve_all_contexts(coverage, ridge):
            return -1
