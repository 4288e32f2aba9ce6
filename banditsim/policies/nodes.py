"""The parts of a tree, and how rows travel through them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Rows = NDArray[np.intp]


@dataclass(frozen=True)
class Question:
    """Asks whether a feature is at most a threshold, is one category, or is missing.

    A missing cell answers no unless `missing` is set. A category that the feature does not list always answers no.
    """

    feature: int
    at_most: float | None = None
    category: int | None = None
    missing: bool = False

    def answers(self, column: Floats) -> NDArray[np.bool_]:
        yes = np.isnan(column) if self.missing else np.zeros(len(column), bool)
        if self.at_most is not None:
            yes |= column <= self.at_most
        if self.category is not None:
            yes |= column == self.category
        return yes

    def divide(self, values: Floats, rows: Rows) -> tuple[Rows, Rows]:
        yes = self.answers(values[:, self.feature][rows])
        return rows.compress(yes), rows.compress(~yes)


@dataclass(frozen=True)
class Leaf:
    action: int


@dataclass(frozen=True)
class Split:
    question: Question
    yes: "Node"
    no: "Node"


Node = Leaf | Split
Path = tuple[tuple[Question, bool], ...]


def depth_of(node: Node) -> int:
    return 0 if isinstance(node, Leaf) else 1 + max(depth_of(node.yes), depth_of(node.no))


def features_of(node: Node) -> list[int]:
    return [] if isinstance(node, Leaf) else [node.question.feature, *features_of(node.yes), *features_of(node.no)]


def renumbered(node: Node, numbers: Mapping[int, int]) -> Node:
    if isinstance(node, Leaf):
        return node
    question = replace(node.question, feature=numbers[node.question.feature])
    return Split(question, renumbered(node.yes, numbers), renumbered(node.no, numbers))


def leaves(node: Node, values: Floats, rows: Rows, path: Path = ()) -> Iterator[tuple[Leaf, Path, Rows]]:
    """Each leaf in printed order, with the answers that lead to it and the rows that reach it."""
    if isinstance(node, Leaf):
        yield node, path, rows
    else:
        yes, no = node.question.divide(values, rows)
        yield from leaves(node.yes, values, yes, (*path, (node.question, True)))
        yield from leaves(node.no, values, no, (*path, (node.question, False)))


def choices(node: Node, values: Floats) -> Rows:
    """The action of every row."""
    chosen = np.empty(len(values), np.intp)
    for leaf, _, rows in leaves(node, values, np.arange(len(values))):
        chosen[rows] = leaf.action
    return chosen


def earned(node: Node, values: Floats, scores: Floats) -> Floats:
    """The score of every row's action."""
    return scores.ravel()[choices(node, values) + np.arange(0, scores.size, scores.shape[1])]


def best_leaf(scores: Floats) -> Leaf:
    """The action with the largest total, and the first of them on a tie."""
    return Leaf(int(np.einsum("ij->j", scores).argmax()))
