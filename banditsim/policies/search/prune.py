"""Making a found tree fit to read, without lowering its total: no idle splits, and short thresholds."""

import math
from dataclasses import replace

import numpy as np

from banditsim.policies.nodes import Floats, Indices, Leaf, Node, Split, SplitRule, leaves

ROUNDING = 1e-12  # of the differences that a comparison adds up


def prune(node: Node, values: Floats, scores: Floats) -> Node:
    rows = np.arange(len(values))
    return _reworded(_pruned(node, values, scores, rows), values, rows)


def _scores(node: Node, values: Floats, scores: Floats, rows: Indices) -> Floats:
    """The scores of `rows` under a subtree."""
    taken = np.empty(len(values))
    for leaf, _, reached in leaves(node, values, rows):
        taken[reached] = scores[:, leaf.action][reached]
    return taken[rows]


def _pruned(node: Node, values: Floats, scores: Floats, rows: Indices) -> Node:
    """Replace a split by one of its sides wherever that side does as well on the other's rows."""
    if isinstance(node, Leaf):
        return node
    yes_rows, no_rows = node.rule.divide(values, rows)
    yes = _pruned(node.yes, values, scores, yes_rows)
    no = _pruned(node.no, values, scores, no_rows)
    for kept, dropped, moved in ((yes, no, no_rows), (no, yes, yes_rows)):
        change = _scores(kept, values, scores, moved) - _scores(dropped, values, scores, moved)
        if change.sum() >= -ROUNDING * np.abs(change).sum():
            return _pruned(kept, values, scores, rows)
    return Split(node.rule, yes, no)


def _reworded(node: Node, values: Floats, rows: Indices) -> Node:
    """Ask each rule in the plainest way that divides these rows as it does."""
    if isinstance(node, Leaf):
        return node
    rule = node.rule
    yes_rows, no_rows = rule.divide(values, rows)
    yes = _reworded(node.yes, values, yes_rows)
    no = _reworded(node.no, values, no_rows)
    if rule.at_most is None:
        return _with_fewest_categories(rule, yes, no, values[:, rule.feature], yes_rows, no_rows)
    left, right = (values[:, rule.feature][side] for side in (yes_rows, no_rows))
    low = float(np.fmax.reduce(left))
    high = float(np.fmin.reduce(right))
    if math.isnan(low) or math.isnan(high):
        return Split(SplitRule(rule.feature, missing=True), *((yes, no) if math.isnan(low) else (no, yes)))
    return Split(replace(rule, at_most=short_between(low, high), missing=bool(np.isnan(left).any())), yes, no)


def _with_fewest_categories(
    rule: SplitRule, yes: Node, no: Node, column: Floats, yes_rows: Indices, no_rows: Indices
) -> Split:
    """A set lists only categories that occur, on the side with fewer rows: new ones then go with the majority."""
    if len(rule.categories) + rule.missing == 1:
        return Split(rule, yes, no)
    left = np.unique(column[yes_rows])
    right = np.unique(column[no_rows])
    if (len(right) > 1, len(no_rows)) < (len(left) > 1, len(yes_rows)) and not (right < 0).any():
        left = right
        yes, no = no, yes
    listed = tuple(left[left >= 0].astype(int).tolist())
    return Split(SplitRule(rule.feature, categories=listed, missing=bool(np.isnan(left).any())), yes, no)


def short_between(low: float, high: float) -> float:
    """The number with the fewest digits in the middle half of a gap, so that a printed threshold is the threshold."""
    middle = low / 2 + high / 2
    reach = high / 4 - low / 4
    for number in (0.0, *(float(f"{middle:.{digits}g}") for digits in range(1, 18))):
        if abs(number - middle) <= reach and low <= number < high:
            return number
    return low
