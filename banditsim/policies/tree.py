"""A decision tree as a policy."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from banditsim import limits
from banditsim.data.features import Context, Feature
from banditsim.errors import listing
from banditsim.policies import rules
from banditsim.policies.base import Policy, stored_label
from banditsim.policies.nodes import Leaf, Node, Question, Rows, Split, choices, depth_of, features_of, renumbered
from banditsim.report.document import Branch, TreeChart

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from banditsim.policies.schema import StoredLeaf, StoredSplit


class Tree(Policy):
    """Questions about single features, with an action in each leaf. `print(tree)` gives the rules.

    A missing cell answers no unless the question mentions it, and so does a category that the tree has never seen.
    `optimal` says whether the search proved that no tree of the depth it was asked for has a larger total score.
    """

    kind = "tree"

    def __init__(
        self, root: Node, *, actions: Iterable[Any], features: Iterable[Feature], optimal: bool = False
    ) -> None:
        self.root, self.actions, self.features, self.optimal = root, tuple(actions), tuple(features), optimal

    @property
    def depth(self) -> int:
        return depth_of(self.root)

    def action_index(self, context: Context) -> Rows:
        return choices(self.root, context.values)

    def narrowed(self, has: Callable[[str], bool]) -> "Tree":
        """A tree needs only the columns that it asks about."""
        if not any(has(feature.name) for feature in self.features) and self.depth:
            return self  # the columns may still be matched by position
        used = sorted(set(features_of(self.root)))
        root = renumbered(self.root, {feature: at for at, feature in enumerate(used)})
        return Tree(root, actions=self.actions, features=(self.features[at] for at in used), optimal=self.optimal)

    def to_sql(self) -> str:
        """A CASE expression in standard SQL that gives each row's action. NULL is a missing cell."""
        return rules.sql(self.root, self.features, self.actions)

    def chart(self, captions: Sequence[str] = ()) -> TreeChart:
        """The tree as a diagram, with an optional caption for each leaf in printed order."""
        left = iter(captions)

        def branch(node: Node) -> Branch:
            if isinstance(node, Leaf):
                return Branch(f"choose {self.actions[node.action]}\n{next(left, '')}".strip())
            return Branch(rules.condition(node.question, self.features), branch(node.yes), branch(node.no))

        return TreeChart("The tree", branch(self.root))

    def plot(self) -> "Figure":
        from banditsim.report.plots import figure

        return figure([self.chart()])

    def body(self) -> dict[str, Any]:
        return {"optimal": self.optimal, "root": self._stored(self.root)}

    def _stored(self, node: Node) -> dict[str, Any]:
        if isinstance(node, Leaf):
            return {"action": stored_label(self.actions[node.action])}
        question, feature = node.question, self.features[node.question.feature]
        stored: dict[str, Any] = {"feature": feature.name}
        if question.at_most is not None:
            stored["at_most"] = question.at_most
        if question.category is not None and feature.categories is not None:
            stored["category"] = feature.categories[question.category]
        return stored | {"missing": question.missing, "yes": self._stored(node.yes), "no": self._stored(node.no)}

    @classmethod
    def from_body(cls, body: dict[str, Any], *, actions: Sequence[Any], features: Sequence[Feature]) -> Self:
        from banditsim.policies.schema import TreeBody

        checked = TreeBody.model_validate(body)
        root = _restored(checked.root, actions, features)
        limits.check_limit("Tree depth", depth_of(root), limits.TREE_DEPTH, "")
        return cls(root, actions=actions, features=features, optimal=checked.optimal)

    def __str__(self) -> str:
        return rules.text(self.root, self.features, self.actions)

    def __repr__(self) -> str:
        return f"<Tree of depth {self.depth}, {'' if self.optimal else 'not '}proven optimal>\n{self}"


def _position(wanted: Any, known: Sequence[Any], what: str) -> int:
    if wanted not in known:
        raise ValueError(f"the tree uses the {what} {wanted!r}, which is not among those listed ({listing(known)})")
    return known.index(wanted)


def _restored(stored: "StoredLeaf | StoredSplit", actions: Sequence[Any], features: Sequence[Feature]) -> Node:
    from banditsim.policies.schema import StoredLeaf

    if isinstance(stored, StoredLeaf):
        return Leaf(_position(stored.action, actions, "action"))
    feature = _position(stored.feature, [feature.name for feature in features], "feature")
    categories = features[feature].categories
    if stored.at_most is not None and categories is not None:
        raise ValueError(f"{stored.feature!r} has categories, so it cannot be compared with a number")
    if stored.at_most is None and stored.category is None and not stored.missing:
        raise ValueError(f"a split on {stored.feature!r} has no at_most, category or missing")
    category = None if stored.category is None else _position(stored.category, categories or (), "category")
    question = Question(feature, stored.at_most, category, stored.missing)
    return Split(question, _restored(stored.yes, actions, features), _restored(stored.no, actions, features))
