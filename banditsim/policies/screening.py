"""Picking the few features that are worth an exact search, whose time grows with the square of their number."""

import numpy as np

from banditsim.data.features import Context
from banditsim.policies.axes import Axes
from banditsim.policies.nodes import Floats, Split
from banditsim.policies.shallow import Shallow

KEPT_FEATURES = 24


def screen(axes: Axes, scores: Floats, min_leaf: int) -> list[int]:
    """The features with the best single splits: of all rows, and of each side of the best such split."""
    search = Shallow(axes, scores, min_leaf)
    stump, rankings = search.depth_one(), [search.promising]
    if isinstance(stump, Split):
        yes = stump.question.answers(axes.values[:, stump.question.feature])
        for side in (yes, ~yes):
            search = Shallow(axes, scores * side[:, None], min_leaf)
            search.depth_one()
            rankings.append(search.promising)
    in_turn = dict.fromkeys(axes.meanings[axis][0] for axis in np.column_stack(rankings).ravel())
    return sorted(list(in_turn)[:KEPT_FEATURES])


def narrowed(axes: Axes, features: list[int]) -> Axes:
    kept = tuple(axes.context.features[feature] for feature in features)
    return Axes(Context(kept, axes.values.take(features, axis=1)))
