"""What `learn_tree` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.interval import Interval, defined
from banditsim.offline.estimators.differences import difference
from banditsim.offline.learning import wording
from banditsim.offline.learning.plan import Outcome
from banditsim.offline.results.diagnostics import cautions, percent
from banditsim.offline.results.findings import EvaluationConfig, Findings
from banditsim.policies import rules
from banditsim.policies.nodes import Indices as Rows
from banditsim.policies.nodes import leaves
from banditsim.report.document import Document
from banditsim.report.result import Result
from banditsim.stats.sample import Sample

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class LeafSummary:
    """`mean` and `gain` are plain means over the rows that the tree was fitted on, so they flatter it."""

    rule: str
    action: Any
    rows: int
    matched_rows: int  # those on which the log took the leaf's action
    mean: float | None
    gain: float | None  # over the best single action; for costs, a saving


class Learned(Result):
    """A tree fitted on all rows, and what the procedure that made it is worth on rows that it did not see.

    Values are robust ones at radius `delta`, in the log's own units: costs if it holds costs.
    """

    def __init__(self, outcome: Outcome, settings: Mapping[str, Any]) -> None:
        self.tree, self.settings, self.delta, self.level = outcome.tree, settings, settings["delta"], settings["level"]
        self._validation, self._judge, self._single = outcome.validation, outcome.judge, outcome.single
        self._log = outcome.judge.models.log
        self.rows, self.is_cost, self.best_action = len(self._log), self._log.is_cost, self.tree.actions[self._single]
        self.in_sample = 0.0 - outcome.in_sample if self.is_cost else outcome.in_sample

    @cached_property
    def _findings(self) -> Findings:
        assert self._validation is not None
        question = EvaluationConfig(
            radii=(self.delta,),
            threshold=None,
            baseline=None,
            population=None,
            notes=(),
            **{name: self.settings[name] for name in ("level", "shift", "estimator", "seed", "context")},
        )
        return Findings(self._validation.curves[self._validation.depth], question)

    @cached_property
    def by_depth(self) -> dict[int, Interval]:
        """The held-out value of each depth that was tried."""
        values = {} if self._validation is None else self._validation.values
        return {depth: self._findings.in_units(value) for depth, value in values.items()}

    @property
    def held_out(self) -> Interval:
        """The estimate of `tree`'s value. It is empty if validation was off, as are the next three."""
        return Interval() if self._validation is None else self.by_depth[self._validation.depth]

    @property
    def single_action(self) -> Interval:
        """The value of always taking `best_action`. Having been picked on the same rows flatters it a little."""
        return Interval() if self._validation is None else self._findings.in_units(self._validation.single)

    @property
    def gain(self) -> Interval:
        """By how much a tree beat `best_action` on held-out rows, whether or not it was kept. For costs, a saving."""
        return Interval() if self._validation is None else self._validation.gain

    @cached_property
    def logging_policy(self) -> Interval:
        if self._validation is None:
            return Interval()
        return self._findings.in_units(self._validation.judge.logging_policy(self.level))

    @property
    def held_out_rows(self) -> int:
        return 0 if self._validation is None else len(self._validation.judge.models.log)

    @property
    def fell_back(self) -> bool:
        """Whether a single action was returned because a tree did no better."""
        return self.settings["depth"] != 0 and not self.tree.depth

    @property
    def distance(self) -> Interval | None:
        """The KL divergence of the new population from the logged one, if one was given."""
        return None if self._judge.population is None else self._judge.population.density.distance

    @cached_property
    def leaves(self) -> list[LeafSummary]:
        log, values = self._log, self._log.require_context("a tree").values
        found = []
        for leaf, path, rows in leaves(self.tree.root, values, np.arange(self.rows)):
            rule = rules.path_text(path, self.tree.features, np.logical_or.reduce(np.isnan(values[rows])))
            ours, single = (self._sample(rows, action).totals for action in (leaf.action, self._single))
            mean, gain = defined(0.0 - ours.mean if self.is_cost else ours.mean), defined(ours.mean - single.mean)
            found.append(LeafSummary(rule, log.actions[leaf.action], len(rows), ours.count, mean, gain))
        return found

    def _sample(self, rows: Rows, action: int) -> Sample:
        matched = rows[self._log.action_index[rows] == action]
        return Sample.of(self._log.reward[matched], 1 / self._log.propensity[matched])

    @cached_property
    def warnings(self) -> list[str]:
        return list(self._warnings())

    def _warnings(self) -> Iterator[str]:
        if self._validation is not None:
            yield from cautions(self._findings)
        if (population := self._judge.population) is not None and population.density.uncovered:
            yield (
                f"{percent(population.density.uncovered)} of the new population has categories or values outside "
                "anything in the log. The tree acts on those rows, but the log says nothing about them."
            )
        if self._trails_the_log():
            yield (
                "The rule does clearly worse than the logging policy, which may use more than a tree of this depth "
                "can. Keep that policy, or try a deeper tree or more context."
            )
        if self.settings["search"] == "exact" and not self.tree.optimal:
            yield "The time budget ran out, so the search was cut short. A larger one may find a better tree."

    def _trails_the_log(self) -> bool:
        """The two estimates share rows, so taking them as independent errs towards silence."""
        better, worse = (self.held_out, self.logging_policy) if self.is_cost else (self.logging_policy, self.held_out)
        lower = difference(better, worse, 0.0).lower
        return lower is not None and lower > 0

    def document(self) -> Document:
        return Document(
            title="Learned tree",
            verdict=list(wording.verdict(self)),
            warnings=self.warnings,
            sections=list(wording.sections(self, self._log)),
            charts=lambda: list(wording.charts(self)),
            settings=self.settings,
        )

    def to_dict(self) -> dict[str, Any]:
        intervals = ("held_out", "single_action", "logging_policy", "gain")
        return {
            "rows": self.rows,
            "delta": self.delta,
            "tree": self.tree.to_dict(),
            "rules": str(self.tree),
            "sql": self.tree.to_sql(),
            "in_sample": self.in_sample,
            **{name: getattr(self, name).to_dict() for name in intervals},
            "best_action": self.best_action,
            "fell_back": self.fell_back,
            "leaves": [asdict(leaf) for leaf in self.leaves],
            "by_depth": [{"depth": depth, **value.to_dict()} for depth, value in self.by_depth.items()],
            "distance": self.distance and self.distance.to_dict(),
            "warnings": self.warnings,
            "settings": dict(self.settings),
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row for each leaf."""
        import pandas as pd

        return pd.DataFrame([asdict(leaf) for leaf in self.leaves])
