"""Top-two sampling, for telling the best action from its rivals."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from banditsim.agents.base import Agent, AgentLink, AgentOptions
from banditsim.agents.clipping import Clipping
from banditsim.agents.scores import ActionScores, mix
from banditsim.jit.calls import compiled_hook
from banditsim.jit.compile import hook
from banditsim.jit.structs import Matrix, Struct, struct

_COUNT, _MEAN, _SCATTER = range(3)


@struct
class _Totals(Struct):
    scores: ActionScores
    table: Matrix  # a row for each action


@hook
def _learn(totals: _Totals) -> None:
    row, reward = totals.table[totals.scores.action], totals.scores.reward
    change = reward - row[_MEAN]
    row[_COUNT] += 1
    row[_MEAN] += change / row[_COUNT]
    row[_SCATTER] += change * (reward - row[_MEAN])


@hook
def _rule(totals: _Totals) -> None:
    scores, table = totals.scores, totals.table
    leader, rows, scatter = -1, 0.0, 0.0
    for action in range(len(table)):
        rows, scatter = rows + table[action, _COUNT], scatter + table[action, _SCATTER]
        if scores.means[action] > -math.inf and (leader < 0 or table[action, _MEAN] > table[leader, _MEAN]):
            leader = action
    if not scatter > 0 or scores.available == 1:
        mix(scores, 0.0, 0.0, 1.0)
        return
    closest = math.inf
    for action in range(len(table)):
        cost = math.inf  # half the squared z-score of the leader's lead
        if action != leader and scores.means[action] > -math.inf:
            spread = (1 / table[leader, _COUNT] + 1 / table[action, _COUNT]) * scatter / rows
            cost = (table[leader, _MEAN] - table[action, _MEAN]) ** 2 / (2 * spread)
        scores.probabilities[action], closest = cost, min(closest, cost)
    total = squares = 0.0
    for action in range(len(table)):
        part = math.sqrt((table[action, _COUNT] + 1) * math.exp(closest - scores.probabilities[action]))
        scores.probabilities[action], total, squares = part, total + part, squares + part * part
    scores.probabilities[leader] = math.sqrt(squares)
    for action in range(len(table)):
        scores.probabilities[action] /= total + math.sqrt(squares)


class TopTwo(Agent):
    """Shares the decisions between the action that leads and the rivals that could still beat it.

    It reaches a `Winner` in far fewer decisions than an even split or Thompson sampling. It compares actions over all
    contexts together, and does not personalise. A rival's part falls with its transportation cost, as in Shang, de
    Heide, Kaufmann, Ménard and Valko (2020), after Russo (2016), and grows with its count. Both enter by their square
    roots, because steady shares tell most about a difference. The leader's part is the root of the sum of the rivals'
    squared parts, which is the quickest balance (Glynn and Juneja, 2004).

    >>> TopTwo()
    TopTwo()
    """

    clipping = Clipping(clip_rate=0, greedy_share=0)
    plain = True

    def __init__(self, **options: Unpack[AgentOptions]) -> None:
        super().__init__(**options)
        self._table = np.zeros((0, 3))

    def attach(self, link: AgentLink) -> None:
        self._table = np.vstack([self._table, np.zeros((len(link.actions) - len(self._table), 3))])
        totals = _Totals(scores=link.scores, table=self._table)
        link.rule, link.learn = compiled_hook(_rule, totals), compiled_hook(_learn, totals)

    def state(self) -> Mapping[str, NDArray[Any]]:
        return {"totals": self._table}

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._table[...] = arrays["totals"]
