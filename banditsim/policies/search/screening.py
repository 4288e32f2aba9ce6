"""Picking the few features that are worth an exact search, whose time grows with the square of their number."""

import numpy as np

from banditsim.data.features import Context
from banditsim.policies.nodes import Floats, Split
from banditsim.policies.search.binning import BinnedFeatures
from banditsim.policies.search.shallow import ShallowSearch

KEPT_FEATURES = 24


def screen(axes: BinnedFeatures, scores: Floats, min_leaf: int) -> list[int]:
    """The features with the best single splits: of all rows, and of each side of the best such split."""
    search = ShallowSearch(axes, scores, min_leaf)
    stump, rankings = search.depth_one(), [search.promising]
    if isinstance(stump, Split):
        yes = stump.rule.holds(axes.values[:, stump.rule.feature])
        for side in (yes, ~yes):
            search = ShallowSearch(axes, scores * side[:, None], min_leaf)
            search.depth_one()
            rankings.append(search.promising)
    in_turn = dict.fromkeys(axes.sources[axis][0] for axis in np.column_stack(rankings).ravel())
    return sorted(list(in_turn)[:KEPT_FEATURES])


def narrowed(axes: BinnedFeatures, features: list[int]) -> BinnedFeatures:
    kept = tuple(axes.context.features[feature] for feature in features)
    return BinnedFeatures(Context(kept, axes.values.take(features, axis=1)))
