"""Thompson sampling, as the probability that each action's normal score is the highest."""

import math
from statistics import NormalDist
from typing import Unpack

import numpy as np

from banditsim.agents.base import AgentOptions, BuiltInAgent, Decay
from banditsim.agents.scores import ActionScores, decayed, mix
from banditsim.jit.compile import hook, inner

_REACH = 4.5  # deviations; a score strays further once in 150,000 draws
_PANEL = 4.6  # deviations of the narrowest score that one quadrature rule may span
_NODES, _WEIGHTS = (np.ascontiguousarray(part) for part in np.polynomial.legendre.leggauss(8))

_TABLE_REACH = 7
_TABLE_DENSITY = 64
_GRID = np.linspace(-_TABLE_REACH, _TABLE_REACH, 2 * _TABLE_REACH * _TABLE_DENSITY + 1)
_CDF = np.array([NormalDist().cdf(z) for z in _GRID])
_PDF = np.array([NormalDist().pdf(z) for z in _GRID])

# Columns of the scratch table, which has a row for each action that could be the best. _HAZARDS is density / cdf.
_ACTION, _MEAN, _DEVIATION, _WINS, _HAZARDS = range(5)


@inner(forceinline=True)
def _normal(z: float) -> tuple[float, float]:
    """The distribution and density functions, to 1e-7, by a Taylor step from the nearest table entry."""
    z = min(max(z, -_TABLE_REACH), _TABLE_REACH)
    index = np.int32((z + _TABLE_REACH) * _TABLE_DENSITY + 0.5)
    near = index / _TABLE_DENSITY - _TABLE_REACH
    step = z - near
    density = _PDF[np.uint32(index)]
    cdf = _CDF[np.uint32(index)] + density * step * (1 - near * step / 2)
    return cdf, density * (1 - step * (near - (near * near - 1) * step / 2))


@inner(fastmath={"contract"})
def _integrate(table: np.ndarray, count: int, at: float) -> None:
    """Add up P(score a is z, and all others are lower) over z, by Gauss-Legendre panels that start at `at`.

    Widths can differ a thousandfold, so each panel is sized to the narrowest score that still reaches it.
    """
    nodes = len(_NODES)
    while True:
        narrowest = math.inf
        for row in range(count):
            if at < table[row, _MEAN] + _REACH * table[row, _DEVIATION]:
                narrowest = min(narrowest, table[row, _DEVIATION])
        half = _PANEL * narrowest / 2
        if narrowest == math.inf:
            return
        for node in range(nodes):
            z = at + half * (1 + _NODES[node])
            all_lower = half * _WEIGHTS[node]
            for row in range(count):
                precision = 1 / table[row, _DEVIATION]
                cdf, density = _normal((z - table[row, _MEAN]) * precision)
                table[row, _HAZARDS] = density * precision / cdf
                all_lower *= cdf
            for row in range(count):
                table[row, _WINS] += all_lower * table[row, _HAZARDS]
        at += 2 * half


@hook
def _rule(scores: ActionScores) -> None:
    spread = decayed(scores.size, scores.decay, scores.step)
    table = scores.scratch
    top = scores.means[np.uint64(scores.greedy)]
    top_deviation = spread * scores.widths[np.uint64(scores.greedy)]
    count = 0
    start = -math.inf
    widest = 0.0
    for action in range(len(scores.means)):
        gap = scores.means[action] - top
        deviation = spread * scores.widths[action]
        table[count, _ACTION] = action
        table[count, _MEAN] = gap
        table[count, _DEVIATION] = deviation
        count += gap * gap <= _REACH**2 * (deviation * deviation + top_deviation * top_deviation)
        scores.probabilities[action] = 0.0
    if count == 1:
        scores.probabilities[np.uint64(scores.greedy)] = 1.0
        return
    for row in range(count):
        widest = max(widest, table[row, _DEVIATION])
    if widest == 0:
        mix(scores, 0.0, 1.0, 0.0)
        return
    if count == 2:
        deviation = math.sqrt(table[0, _DEVIATION] ** 2 + table[1, _DEVIATION] ** 2)
        table[0, _WINS] = _normal((table[0, _MEAN] - table[1, _MEAN]) / deviation)[0]
        table[1, _WINS] = 1 - table[0, _WINS]
    else:
        for row in range(count):
            table[row, _DEVIATION] = max(table[row, _DEVIATION], 1e-9 * widest)
            table[row, _WINS] = 0.0
            start = max(start, table[row, _MEAN] - _REACH * table[row, _DEVIATION])
        _integrate(table, count, start)
    total = 0.0
    for row in range(count):
        total += table[row, _WINS]
    for row in range(count):
        scores.probabilities[int(table[row, _ACTION])] = table[row, _WINS] / total


class Thompson(BuiltInAgent):
    """Plays each action with the probability that a draw from N(mean, (spread * width)^2) makes it the best.

    The probabilities are computed, not sampled, so the log holds them exactly (Agrawal and Goyal, 2013).

    >>> Thompson().probabilities([0.0, 0.0], [1.0, 2.0], step=1).round(2).tolist()
    [0.5, 0.5]
    """

    rule = _rule
    parameter = "spread"

    def __init__(self, *, spread: float | Decay = 1.0, **options: Unpack[AgentOptions]) -> None:
        super().__init__(**options)
        self.spread = Decay.of("spread", spread)
