"""The parts of a tree, and how rows travel through them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Indices = NDArray[np.integer[Any]]  # of rows or of actions

_BLOCK_ROWS = 16_384


@dataclass(frozen=True)
class SplitRule:
    """Holds where a feature is at most a threshold, is one of some categories, or is missing.

    It fails on a missing cell unless `missing` is set, and always on a category that the feature does not list.
    """

    feature: int
    at_most: float | None = None
    categories: tuple[int, ...] = ()
    missing: bool = False

    def holds(self, column: Floats) -> NDArray[np.bool_]:
        yes = np.isnan(column) if self.missing else np.zeros(len(column), bool)
        if self.at_most is not None:
            yes |= column <= self.at_most
        if self.categories:
            yes |= np.isin(column, self.categories)
        return yes

    def divide(self, values: Floats, rows: Indices) -> tuple[Indices, Indices]:
        yes = self.holds(values[:, self.feature][rows])
        return rows.compress(yes), rows.compress(~yes)


@dataclass(frozen=True)
class Leaf:
    action: int


@dataclass(frozen=True)
class Split:
    rule: SplitRule
    yes: "Node"
    no: "Node"


Node = Leaf | Split
Path = tuple[tuple[SplitRule, bool], ...]


def depth_of(node: Node) -> int:
    return 0 if isinstance(node, Leaf) else 1 + max(depth_of(node.yes), depth_of(node.no))


def features_of(node: Node) -> list[int]:
    return [] if isinstance(node, Leaf) else [node.rule.feature, *features_of(node.yes), *features_of(node.no)]


def renumbered(node: Node, numbers: Mapping[int, int]) -> Node:
    if isinstance(node, Leaf):
        return node
    rule = replace(node.rule, feature=numbers[node.rule.feature])
    return Split(rule, renumbered(node.yes, numbers), renumbered(node.no, numbers))


def leaves(node: Node, values: Floats, rows: Indices, path: Path = ()) -> Iterator[tuple[Leaf, Path, Indices]]:
    """Each leaf in printed order, with the answers that lead to it and the rows that reach it."""
    if isinstance(node, Leaf):
        yield node, path, rows
    else:
        yes, no = node.rule.divide(values, rows)
        yield from leaves(node.yes, values, yes, (*path, (node.rule, True)))
        yield from leaves(node.no, values, no, (*path, (node.rule, False)))


def choices(node: Node, values: Floats) -> Indices:
    """The action of every row. Each rule is tried on a whole block of rows, which is faster than dividing them."""

    def in_block(node: Node, block: Floats) -> Any:
        if isinstance(node, Leaf):
            return np.int16(node.action)
        yes = in_block(node.yes, block)
        no = in_block(node.no, block)
        return no + node.rule.holds(block[:, node.rule.feature]) * (yes - no)

    chosen = np.empty(len(values), np.intp)
    for start in range(0, len(values), _BLOCK_ROWS):
        chosen[start : start + _BLOCK_ROWS] = in_block(node, values[start : start + _BLOCK_ROWS])
    return chosen


def row_scores(node: Node, values: Floats, scores: Floats) -> Floats:
    """The score of every row's action."""
    return scores.ravel()[choices(node, values) + np.arange(0, scores.size, scores.shape[1])]


def best_leaf(scores: Floats) -> Leaf:
    """The action with the largest total, and the first of them on a tie."""
    return Leaf(int(np.einsum("ij->j", scores).argmax()))


def played_actions(allowed: NDArray[np.bool_], fallback: Sequence[int]) -> NDArray[np.int16]:
    """Rows x actions: the action itself where it is allowed, and otherwise the first in `fallback` that is."""
    order = np.asarray(fallback, np.int16)
    return np.where(allowed, np.arange(len(order), dtype=np.int16), order[allowed[:, order].argmax(axis=1)][:, None])
