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
from banditsim.jit.compile import hook, inner
from banditsim.jit.structs import Cube, Matrix, Struct, struct
from banditsim.stats.running import padded

_COUNT, _MEAN, _SCATTER = range(3)
_WEIGHT, _SQUARES, _TOTAL = range(3)


@struct
class _Tallies(Struct):
    scores: ActionScores
    totals: Matrix  # for each action: the count, the mean and the sum of squared deviations of its rewards
    weighted: Matrix  # for each action, with w = 1 / sqrt(propensity): the sums of w, of w^2 and of w times the reward
    head_starts: Cube  # at [a, b]: the weighted sums that b had before a's first reward


@hook
def _learn(tallies: _Tallies) -> None:
    totals = tallies.totals
    weighted = tallies.weighted
    action = tallies.scores.action
    reward = tallies.scores.reward
    if totals[action, _COUNT] == 0:
        for other in range(len(totals)):
            for column in range(3):
                tallies.head_starts[action, other, column] = weighted[other, column]
    change = reward - totals[action, _MEAN]
    totals[action, _COUNT] += 1
    totals[action, _MEAN] += change / totals[action, _COUNT]
    totals[action, _SCATTER] += change * (reward - totals[action, _MEAN])
    weight = 1 / math.sqrt(tallies.scores.propensity) if tallies.scores.propensity > 0 else 1.0
    weighted[action, _WEIGHT] += weight
    weighted[action, _SQUARES] += weight * weight
    weighted[action, _TOTAL] += weight * reward


@inner(forceinline=True)
def _since_both(tallies: _Tallies, action: int, other: int, column: int) -> float:
    """One of an action's weighted sums, from the time that the other had its first reward."""
    return tallies.weighted[action, column] - tallies.head_starts[other, action, column]


@inner(forceinline=True)
def _squared_z(tallies: _Tallies, leader: int, rival: int, noise: float) -> float:
    """Of the leader's lead over a rival, or 0 if it has none to show."""
    ours = _since_both(tallies, leader, rival, _WEIGHT)
    theirs = _since_both(tallies, rival, leader, _WEIGHT)
    if not (ours > 0 and theirs > 0):
        return 0.0
    lead = _since_both(tallies, leader, rival, _TOTAL) / ours - _since_both(tallies, rival, leader, _TOTAL) / theirs
    our_squares = _since_both(tallies, leader, rival, _SQUARES)
    their_squares = _since_both(tallies, rival, leader, _SQUARES)
    variance = noise * (our_squares / ours**2 + their_squares / theirs**2)
    return max(lead, 0.0) ** 2 / variance


@inner(forceinline=True)
def _pooled_variance(totals: Matrix) -> float:
    count = 0.0
    scatter = 0.0
    for action in range(len(totals)):
        count += totals[action, _COUNT]
        scatter += totals[action, _SCATTER]
    return scatter / max(count, 1.0)


@inner(forceinline=True)
def _leading_slot(scores: ActionScores, weighted: Matrix) -> int:
    """-1 if no action on offer has had a reward."""
    leader = -1
    highest = -math.inf
    for slot in range(len(scores.means)):
        action = scores.items[slot]
        if scores.means[slot] > -math.inf and weighted[action, _WEIGHT] > 0:
            mean = weighted[action, _TOTAL] / weighted[action, _WEIGHT]
            if mean > highest:
                leader = slot
                highest = mean
    return leader


@hook
def _rule(tallies: _Tallies) -> None:
    scores = tallies.scores
    noise = _pooled_variance(tallies.totals)
    leader = _leading_slot(scores, tallies.weighted)
    if not noise > 0 or leader < 0 or scores.available <= 2:
        mix(scores, 0.0, 0.0, 1.0)
        return
    parts = scores.probabilities  # it holds each rival's squared z-score first, and then its part
    closest = math.inf
    for slot in range(len(parts)):
        parts[slot] = math.inf
        if slot != leader and scores.means[slot] > -math.inf:
            parts[slot] = _squared_z(tallies, scores.items[leader], scores.items[slot], noise)
        closest = min(closest, parts[slot])
    total = 0.0
    squares = 0.0
    for slot in range(len(parts)):
        parts[slot] = math.exp((closest - parts[slot]) / 4)
        total += parts[slot]
        squares += parts[slot] * parts[slot]
    parts[leader] = math.sqrt(squares)
    mix(scores, 1 / (total + parts[leader]), 0.0, 0.0)


class TopTwo(Agent):
    """Shares the decisions between the action that leads and the rivals that could still beat it.

    With three or more actions it reaches a `Winner` in fewer decisions than an even split or Thompson sampling. With
    two, it is an even split. It compares actions over all contexts together, and does not personalise. It needs a
    list of actions, so it cannot take candidates that come and go.

    It weighs the evidence much as `Winner` does: a reward counts by 1 / sqrt(propensity), and two actions are compared
    only from the time that both were there. So an action that is added meets every rival afresh.

    A rival that trails by z standard errors is exp(-z^2 / 2) as likely to be level with the leader. That exponent is
    the transportation cost of Shang, de Heide, Kaufmann, Ménard and Valko (2020), after Russo (2016). The rival's part
    is the root of that likelihood, since steady shares tell most about a difference. The leader's part is the root of
    the sum of the rivals' squared parts, which is the quickest balance (Glynn and Juneja, 2004).

    >>> TopTwo()
    TopTwo()
    """

    clipping = Clipping(clip_rate=0, greedy_share=0)
    personalises = False
    plain = True
    needs_actions = True

    def __init__(self, **options: Unpack[AgentOptions]) -> None:
        super().__init__(**options)
        self._totals = np.zeros((0, 3))
        self._weighted = np.zeros((0, 3))
        self._head_starts = np.zeros((0, 0, 3))

    def attach(self, link: AgentLink) -> None:
        """The tallies are copied, since a shallow copy of this agent may belong to another engine."""
        count = len(link.actions)
        self._totals = padded(self._totals, (count,)).copy()
        self._weighted = padded(self._weighted, (count,)).copy()
        self._head_starts = padded(self._head_starts, (count, count)).copy()
        tallies = _Tallies(scores=link.scores, **self.state())
        link.rule = compiled_hook(_rule, tallies)
        link.learn = compiled_hook(_learn, tallies)

    def state(self) -> Mapping[str, NDArray[Any]]:
        return {"totals": self._totals, "weighted": self._weighted, "head_starts": self._head_starts}

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """With only the plain totals, every action is taken to have had a steady share from the start."""
        self._totals[...] = arrays["totals"]
        self._weighted[...] = arrays["weighted"] if "weighted" in arrays else _at_steady_shares(self._totals)
        self._head_starts[...] = arrays.get("head_starts", 0.0)


def _at_steady_shares(totals: Matrix) -> Matrix:
    counts = totals[:, _COUNT]
    weights = np.sqrt(counts * counts.sum())
    return np.column_stack([weights, (counts > 0) * counts.sum(), weights * totals[:, _MEAN]])
