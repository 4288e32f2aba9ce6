"""What a robust tree gains in the worst groups and gives up on average, beside the tree for the plain mean."""

from dataclasses import dataclass
from typing import Any

from banditsim import tuning
from banditsim.offline.across import History
from banditsim.offline.learning.figures import TreeFigures


def history_of(figures: TreeFigures) -> History:
    assert figures.evaluation is not None and figures.evaluation.history is not None
    return figures.evaluation.history


@dataclass(frozen=True)
class GroupFigures:
    """One tree in groups that it did not learn from: its mean in a typical one, and in the worst fifth of them."""

    rules: str
    mean: float
    worst_groups: float

    @classmethod
    def of(cls, figures: TreeFigures) -> "GroupFigures":
        """Both come from the random-effects model, since the groups that look worst were also the unluckiest."""
        values = history_of(figures).values
        in_units = figures.outcome.number_in_units
        return cls(str(figures.tree), in_units(values.mean), in_units(values.lowest_mean(tuning.WORST_GROUPS)))


@dataclass(frozen=True)
class TradeOff:
    """The tree for the plain mean beside the one for the radius. For costs, a gain is a saving."""

    plain: GroupFigures
    robust: GroupFigures
    gain_in_worst_groups: float
    loss_on_average: float
    kept: str  # "robust" or "plain"

    @classmethod
    def of(cls, plain: TreeFigures, robust: TreeFigures, *, radius_was_given: bool) -> "TradeOff":
        """The robust tree is kept if the groups differ beyond chance and it does better in the worst of them."""
        ours = GroupFigures.of(robust)
        theirs = GroupFigures.of(plain)
        if ours.rules == theirs.rules:
            return cls(theirs, theirs, 0.0, 0.0, "plain")
        as_reward = plain.outcome.number_in_units
        gain = as_reward(ours.worst_groups - theirs.worst_groups)
        is_kept = radius_was_given or (history_of(plain).groups_differ and gain > 0)
        return cls(theirs, ours, gain, as_reward(theirs.mean - ours.mean), "robust" if is_kept else "plain")

    @property
    def is_one_tree(self) -> bool:
        return self.plain.rules == self.robust.rules

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"plain": vars(self.plain), "robust": vars(self.robust)}
