"""What an agent's rule is shown for one decision, and where it leaves its answer."""

import math

import numpy as np
from numpy.typing import ArrayLike

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct


@struct
class ActionScores(Struct):
    """One decision's means and widths, and the probabilities that are made from them."""

    means: Floats  # minus infinity for an action that is not available
    items: Integers  # the action that each entry is of, where those on offer change from one decision to the next
    widths: Floats
    probabilities: Floats
    step: float  # counted from 1
    available: int
    greedy: int  # an action with the highest mean
    ties: int  # how many share that mean
    size: float  # a built-in rule's parameter is size * step ** -decay
    decay: float
    invalid: int  # set when a user's rule did not give probabilities
    scratch: Matrix
    action: int  # for an agent that learns: the decision whose reward has come
    reward: float
    propensity: float


def new_scores(actions: int) -> ActionScores:
    scores = ActionScores(available=actions)
    show(scores, np.zeros(actions), np.arange(actions))
    return scores


def show(scores: ActionScores, means: Floats, items: Integers) -> None:
    """Have the scores read these arrays, which a model fills."""
    scores.means = means
    scores.items = items
    scores.widths = np.zeros(len(means))
    scores.probabilities = np.zeros(len(means))
    scores.scratch = np.zeros((len(means), 5))


@inner(forceinline=True)
def decayed(size: float, decay: float, step: float) -> float:
    if decay == 0:
        return size
    return size / math.sqrt(step) if decay == 0.5 else size * step**-decay


@inner(forceinline=True)
def highest(values: Floats) -> tuple[int, int]:
    """The first position of the highest value, and how many share it."""
    best = 0
    top = values[0]
    ties = 1
    for action in range(1, len(values)):
        higher = values[action] > top
        best = action if higher else best
        ties = 1 if higher else ties + (values[action] == top)
        top = max(top, values[action])
    return best, ties


@kernel()
def find_greedy(scores: ActionScores) -> None:
    scores.greedy, scores.ties = highest(scores.means)


@inner(forceinline=True)
def mix(scores: ActionScores, kept: float, greedy: float, uniform: float) -> None:
    """Mix the probabilities with the greedy choice and with the uniform one, with these weights."""
    means = scores.means
    top = scores.means[np.uint64(scores.greedy)]
    uniform /= scores.available
    if scores.ties > 1:
        greedy /= scores.ties
    for action in range(len(means)):
        added = (greedy if means[action] == top else 0.0) + (uniform if means[action] > -math.inf else 0.0)
        scores.probabilities[action] = kept * scores.probabilities[action] + added


@inner()
def take_probabilities(scores: ActionScores, answer: Floats) -> None:
    """Take these probabilities, and move what they give to unavailable actions onto the rest."""
    total = 0.0
    usable = 0.0
    scores.invalid = len(answer) != len(scores.means)
    for action in range(0 if scores.invalid else len(answer)):
        scores.invalid |= not answer[action] >= 0
        total += answer[action]
        usable += answer[action] if scores.means[action] > -math.inf else 0.0
    scores.invalid |= not abs(total - 1) < 1e-6
    for action in range(0 if scores.invalid else len(answer)):
        share = answer[action] / usable if usable > 0 else 1 / scores.available
        scores.probabilities[action] = share if scores.means[action] > -math.inf else 0.0


@kernel()
def accept(scores: ActionScores, answer: Floats) -> None:
    take_probabilities(scores, answer)


def scores_of(means: ArrayLike, widths: ArrayLike, step: int) -> ActionScores:
    """One decision outside any run."""
    scores = new_scores(np.size(means))
    scores.means[:] = means
    scores.widths[:] = widths
    scores.step = step
    scores.available = int(np.isfinite(scores.means).sum())
    find_greedy(scores)
    return scores
