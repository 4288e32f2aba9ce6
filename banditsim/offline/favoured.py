"""The parts of the population that the worst case makes more common."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from banditsim import tuning
from banditsim.data.features import Feature
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.covariate import Covariate
from banditsim.stats.predictors import Mask
from banditsim.stats.sums import Floats

_MOST_ROWS = 200_000
_MOST_GROUPS = 5


@dataclass(frozen=True)
class Group:
    """A part of the population, with its share as logged and in the worst case."""

    description: str
    share: float
    worst_case_share: float

    @property
    def growth(self) -> float:
        return self.worst_case_share - self.share


def _parts(feature: Feature, column: Floats) -> Iterator[tuple[str, Mask]]:
    missing = np.isnan(column)
    if missing.any():
        yield f"{feature.name} is missing", missing
    if feature.categories is not None:
        for code, category in enumerate(feature.categories):
            yield f"{feature.name} = {category}", column == code
        return
    levels = np.unique(column[~missing])
    if len(levels) <= 2:
        for level in levels:
            yield f"{feature.name} = {level:g}", column == level
        return
    cuts = sorted({float(f"{cut:.3g}") for cut in np.quantile(column[~missing], np.arange(1, 10) / 10)})
    for cut in cuts:
        yield f"{feature.name} <= {cut:g}", column <= cut
        yield f"{feature.name} > {cut:g}", column > cut
    for low, high in zip(cuts, cuts[4:], strict=False):
        yield f"{low:g} < {feature.name} <= {high:g}", (column > low) & (column <= high)


def favoured_groups(estimator: Estimator, delta: float) -> list[Group]:
    """For each feature, the group that grows most, if its growth is beyond chance. The largest come first.

    In the covariate ball the worst case comes from a model, so the group's own rewards must bear it out.
    """
    policy = estimator.loaded
    context = policy.log.require_context("naming groups")
    matched = policy.weights * policy.rows.weights
    if isinstance(estimator, Covariate):
        weights = policy.rows.weights
        ratios = estimator.ratios(delta)
    else:
        weights = matched
        ratios = estimator.worst_case(delta).ratios(policy.log.reward)
    rows = np.flatnonzero(weights)
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS) or 1]
    before = weights[rows] / weights[rows].sum()
    after = before * ratios[rows]
    if not after.any():
        return []
    moved = after / after.sum() - before
    evidence = moved
    if isinstance(estimator, Covariate):
        shortfalls = (matched * ratios * (policy.sample.mean - policy.log.reward))[rows]
        evidence = shortfalls - shortfalls.mean()
    best = []
    for index, feature in enumerate(context.features):
        sure = []
        for description, members in _parts(feature, context.values[rows, index]):
            share = float(before @ members)
            growth = float(moved @ members)
            error = np.linalg.norm(evidence * (members - share))
            if growth > 1e-9 and evidence @ members > tuning.FAVOURED_ERRORS * error:
                sure.append(Group(description, share, share + growth))
        if sure:
            best.append(max(sure, key=lambda group: group.growth))
    return sorted(best, key=lambda group: -group.growth)[:_MOST_GROUPS]
