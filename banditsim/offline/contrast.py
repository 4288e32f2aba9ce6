"""A policy beside its baseline, on all of a log's rows or on some."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from banditsim.offline.choices import rows_on_offer
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.estimators.base import Estimator
from banditsim.offline.estimators.differences import Difference
from banditsim.offline.estimators.weighting import SelfNormalised
from banditsim.offline.weights import LoadedPolicy, LoggedRows
from banditsim.stats.crossfit import Rows


@dataclass(frozen=True, eq=False)
class Contrast:
    policy: Estimator
    baseline: Estimator | None = None

    @property
    def estimators(self) -> list[Estimator]:
        return [self.policy] if self.baseline is None else [self.policy, self.baseline]

    @cached_property
    def lead(self) -> Difference | None:
        return None if self.baseline is None else Difference(self.policy, self.baseline)

    @cached_property
    def offered(self) -> Rows | None:
        """The rows on which both policies' actions were on offer; None for all, or where the rows are not at hand."""
        if not isinstance(self.policy.policy, LoadedPolicy):
            return None
        return rows_on_offer([each.loaded.choices for each in self.estimators], self.policy.loaded.log.available)

    @cached_property
    def where_offered(self) -> "Contrast":
        """On the rows where both policies could act."""
        return self if self.offered is None else self.on(self.policy.rows.take(self.offered), self.offered)

    def on(
        self, rows: LoggedRows, positions: Rows | slice = slice(None), kind: type[Estimator] | None = None
    ) -> "Contrast":
        """The same policies on other rows, which are at these positions among their own."""
        kind = kind or (type(self.policy) if isinstance(self.policy, Augmented) else SelfNormalised)
        return Contrast(*(kind(each.loaded.on(rows, positions)) for each in self.estimators))

    def part(self, positions: Rows, rows: LoggedRows | None = None) -> "Contrast | None":
        """On some rows, of those where both can act. `rows` may hold another outcome. None if no row is left."""
        if self.offered is not None:
            positions = np.intersect1d(positions, self.offered, assume_unique=True)
        if not len(positions):
            return None
        return self.on((self.policy.rows if rows is None else rows).take(positions), positions)
