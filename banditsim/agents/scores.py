"""What an agent's rule is shown for one decision, and where it leaves its answer."""

import math

import numpy as np

from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, Matrix, Struct, struct


@struct
class Menu(Struct):
    means: Floats  # minus infinity for an action that is not available
    widths: Floats
    probabilities: Floats
    step: float  # counted from 1
    available: int
    greedy: int  # the first action with the highest mean
    ties: int  # how many share that mean
    size: float  # a built-in rule's parameter is size * step ** -decay
    decay: float
    invalid: int  # set when a user's rule did not give probabilities
    scratch: Matrix


def new_menu(actions: int) -> Menu:
    arrays = {name: np.zeros(actions) for name in ("means", "widths", "probabilities")}
    return Menu(**arrays, available=actions, scratch=np.zeros((actions, 5)))


@inner(forceinline=True)
def decayed(size: float, decay: float, step: float) -> float:
    if decay == 0:
        return size
    return size / math.sqrt(step) if decay == 0.5 else size * step**-decay


@inner(forceinline=True)
def highest(scores: Floats) -> tuple[int, int]:
    """The first position of the highest score, and how many share it."""
    best, top = 0, scores[0]
    for action in range(1, len(scores)):
        best = action if scores[action] > top else best
        top = max(top, scores[action])
    ties = 0
    for action in range(len(scores)):
        ties += scores[action] == top
    return best, ties


@kernel()
def survey(menu: Menu) -> None:
    menu.greedy, menu.ties = highest(menu.means)


@inner(forceinline=True)
def blend(menu: Menu, kept: float, greedy: float, uniform: float) -> None:
    """Mix the probabilities with the greedy choice and with the uniform one, in these shares."""
    means, top = menu.means, menu.means[np.uint64(menu.greedy)]
    uniform /= menu.available
    if menu.ties > 1:
        greedy /= menu.ties
    for action in range(len(means)):
        added = (greedy if means[action] == top else 0.0) + (uniform if means[action] > -math.inf else 0.0)
        menu.probabilities[action] = kept * menu.probabilities[action] + added


@kernel()
def accept(menu: Menu, answer: Floats) -> None:
    """Take a user's probabilities, and move what they give to unavailable actions onto the rest."""
    total = usable = 0.0
    menu.invalid = len(answer) != len(menu.means)
    for action in range(0 if menu.invalid else len(answer)):
        menu.invalid |= not answer[action] >= 0
        total += answer[action]
        usable += answer[action] if menu.means[action] > -math.inf else 0.0
    menu.invalid |= not abs(total - 1) < 1e-6
    for action in range(0 if menu.invalid else len(answer)):
        share = answer[action] / usable if usable > 0 else 1 / menu.available
        menu.probabilities[action] = share if menu.means[action] > -math.inf else 0.0
