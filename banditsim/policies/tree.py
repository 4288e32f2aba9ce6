"""A decision tree as a policy."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from banditsim import limits
from banditsim.data.features import Context, Feature
from banditsim.policies import rules, sql
from banditsim.policies.base import Labels, Mask, Policy, position, stored_label
from banditsim.policies.nodes import (
    Indices,
    Leaf,
    Node,
    Split,
    SplitRule,
    choices,
    depth_of,
    features_of,
    played_actions,
    renumbered,
)
from banditsim.report.document import Branch, TreeChart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from banditsim.policies.schema import StoredLeaf, StoredSplit


class Tree(Policy):
    """Conditions on single features, with an action in each leaf. `print(tree)` gives the rules.

    A condition fails on a missing cell unless it mentions that, and on a category that the tree has never seen.
    Where a leaf's action is not on offer, a row gets the first in `fallback` that is, and after those the first in
    `actions`. `optimal` says whether the search proved that no tree of thresholds and single categories, of the depth
    it was asked for, has a larger total score.

    >>> root = Split(SplitRule(0, at_most=40), Leaf(0), Leaf(1))
    >>> tree = Tree(root, actions=["call", "mail"], features=[Feature("age")])
    >>> tree.predict({"age": [25, 60]}).tolist(), tree.predict({"age": [25]}, available=["mail"]).tolist()
    (['call', 'mail'], ['mail'])
    """

    kind = "tree"

    def __init__(
        self,
        root: Node,
        *,
        actions: Iterable[Any],
        features: Iterable[Feature],
        optimal: bool = False,
        fallback: Iterable[Any] = (),
    ) -> None:
        self.root = root
        self.actions = tuple(actions)
        self.features = tuple(features)
        self.optimal = optimal
        self.fallback = tuple(fallback)

    @property
    def depth(self) -> int:
        return depth_of(self.root)

    @property
    def _fallback_order(self) -> list[int]:
        return list(dict.fromkeys([*map(self.actions.index, self.fallback), *range(len(self.actions))]))

    @property
    def _leaf_labels(self) -> list[Any]:
        """What a leaf with each action plays when all that are not retired are on offer."""
        active = np.array([[action not in self.retired for action in self.actions]])
        return [self.actions[played] for played in played_actions(active, self._fallback_order)[0]]

    def choose(self, context: Context, allowed: Mask | None) -> Indices:
        chosen = choices(self.root, context.values)
        if allowed is None:
            return chosen
        return played_actions(allowed, self._fallback_order)[np.arange(len(chosen)), chosen].astype(np.intp)

    def narrowed(self, has: Callable[[str], bool]) -> "Tree":
        """A tree needs only the columns that it splits on."""
        if not any(has(feature.name) for feature in self.features) and self.depth:
            return self  # the columns may still be matched by position
        used = sorted(set(features_of(self.root)))
        tree = copy.copy(self)
        tree.root = renumbered(self.root, {feature: at for at, feature in enumerate(used)})
        tree.features = tuple(self.features[at] for at in used)
        return tree

    def to_sql(self) -> str:
        """A CASE expression in standard SQL that gives each row's action, with every action on offer."""
        failed = "/* Do not use: learnt from a log that failed the check of its design. */\n" if self.warnings else ""
        return failed + sql.case_expression(self.root, self.features, self._leaf_labels)

    def chart(self, captions: Sequence[str] = ()) -> TreeChart:
        """The tree as a diagram, with an optional caption for each leaf in printed order."""
        left = iter(captions)
        labels = self._leaf_labels

        def branch(node: Node) -> Branch:
            if isinstance(node, Leaf):
                return Branch(f"choose {labels[node.action]}\n{next(left, '')}".strip())
            text = rules.condition(node.rule, self.features)  # a set may list hundreds of categories
            return Branch(text if len(text) <= 100 else f"{text[:95]} ...)", branch(node.yes), branch(node.no))

        return TreeChart("The tree", branch(self.root))

    def plot(self) -> "Figure":
        from banditsim.report.plots import figure

        return figure([self.chart()])

    def body(self) -> dict[str, Any]:
        fallback = {"fallback": list(map(stored_label, self.fallback))} if self.fallback else {}
        return {"optimal": self.optimal, **fallback, "root": self._stored(self.root)}

    def _stored(self, node: Node) -> dict[str, Any]:
        if isinstance(node, Leaf):
            return {"action": stored_label(self.actions[node.action])}
        rule = node.rule
        feature = self.features[node.rule.feature]
        stored: dict[str, Any] = {"feature": feature.name}
        if rule.at_most is not None:
            stored["at_most"] = rule.at_most
        if rule.categories and feature.categories is not None:
            names = [feature.categories[category] for category in rule.categories]
            stored |= {"category": names[0]} if len(names) == 1 else {"categories": names}
        return stored | {"missing": rule.missing, "yes": self._stored(node.yes), "no": self._stored(node.no)}

    @classmethod
    def from_body(cls, body: dict[str, Any], labels: Labels) -> Self:
        actions = labels.actions
        features = labels.features
        from banditsim.policies.schema import TreeBody

        checked = TreeBody.model_validate(body)
        root = _restored(checked.root, actions, features)
        limits.check_limit("Tree depth", depth_of(root), limits.TREE_DEPTH, "")
        fallback = [actions[position(label, actions, "action")] for label in checked.fallback]
        return cls(root, actions=actions, features=features, optimal=checked.optimal, fallback=fallback)

    def __str__(self) -> str:
        fallback = [action for action in self.fallback if action not in self.retired]
        return rules.text(self.root, self.features, self._leaf_labels, fallback)

    def __repr__(self) -> str:
        return f"<Tree of depth {self.depth}, {'' if self.optimal else 'not '}proven optimal>\n{self}"


def _restored(stored: "StoredLeaf | StoredSplit", actions: Sequence[Any], features: Sequence[Feature]) -> Node:
    from banditsim.policies.schema import StoredLeaf

    if isinstance(stored, StoredLeaf):
        return Leaf(position(stored.action, actions, "action"))
    feature = position(stored.feature, [feature.name for feature in features], "feature")
    categories = features[feature].categories
    if stored.at_most is not None and categories is not None:
        raise ValueError(f"{stored.feature!r} has categories, so it cannot be compared with a number")
    names = stored.categories + ([] if stored.category is None else [stored.category])
    if stored.at_most is None and not names and not stored.missing:
        raise ValueError(f"a split on {stored.feature!r} has no at_most, category, categories or missing")
    chosen = tuple(sorted({position(name, categories or (), "category") for name in names}))
    rule = SplitRule(feature, stored.at_most, chosen, stored.missing)
    return Split(rule, _restored(stored.yes, actions, features), _restored(stored.no, actions, features))
