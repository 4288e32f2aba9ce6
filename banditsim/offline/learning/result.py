"""What `learn_tree` returns: its figures, and their verdict, tables and charts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.errors import listing
from banditsim.interval import Interval, defined, format_number
from banditsim.offline.learning.figures import Actor, Figures
from banditsim.offline.learning.procedure import TreeLearner
from banditsim.offline.learning.validation import Rule
from banditsim.offline.radii import radius_in_words
from banditsim.offline.results.diagnostics import cautions, percent
from banditsim.offline.results.findings import Breakdown, EvaluationConfig, Findings
from banditsim.offline.results.wording import SHIFT_WORDS, availability_scope, in_words
from banditsim.offline.sources import log_cautions, log_notes
from banditsim.offline.target_policy import Choices, Logged
from banditsim.policies import rules
from banditsim.policies.nodes import leaves
from banditsim.policies.search.histogram import KEPT_FEATURES
from banditsim.report.document import BarChart, Chart, Document, Grid, Line, LineChart, Section
from banditsim.report.result import Result
from banditsim.stats.crossfit import Rows
from banditsim.stats.plays import FailedCheck
from banditsim.stats.sample import Sample
from banditsim.stats.sums import Floats

if TYPE_CHECKING:
    import pandas as pd

CURVE_SHARES = (0.05, 0.1, 0.2, 0.35, 0.5, 1.0)
_SEARCHES = {
    "screened": f"Of so many features, only the {KEPT_FEATURES} most promising were searched. Search exact tries all.",
    "binned": "With so many rows, features were searched in bins and thresholds then refined; search exact tries all.",
    "lookahead": "The search looked two levels ahead, so the tree is not proven the best of its depth.",
    "greedy": "The search was greedy, so the tree is not proven the best of its depth.",
}


@dataclass(frozen=True)
class LeafSummary:
    """`mean` and `gain` are plain means over the rows that the tree was fitted on, so they flatter it."""

    rule: str
    action: Any
    rows: int
    matched_rows: int  # those on which the log took the tree's action
    mean: float | None
    gain: float | None  # over the best single action; for costs, a saving


@dataclass(frozen=True)
class BudgetPoint:
    """With at most `budget` of the rows for `action`: the share that held-out trees gave it, and what that gained."""

    action: Any
    budget: float
    share: float
    gain: Interval  # in the plain mean, over the best rule without the action; for costs, a saving


class Learned(Result):
    """A tree fitted on all rows, and what the procedure that made it is worth on rows that it did not see.

    Values are in the log's own units, net of action costs. Those named `_mean` are plain means, and the others robust
    values at radius `delta`. Every held-out figure is empty if validation was off or a check of the design failed.
    """

    def __init__(
        self,
        learner: TreeLearner,
        settings: Mapping[str, Any],
        *,
        baseline: Choices,
        outcomes: Mapping[str, Floats],
        failed_checks: Sequence[FailedCheck],
        doubts: Sequence[str],
        out_of_time: bool,
    ) -> None:
        self.tree, self.settings, self.delta, self.level = learner.tree, settings, settings["delta"], settings["level"]
        self.failed_checks, log = list(failed_checks), learner.log
        self._learner, self._log, self._outcomes, self._out_of_time = learner, log, outcomes, out_of_time
        self.rows, self.is_cost, self._doubts = len(log), log.is_cost, doubts
        self.best_action = None if learner.single is None else log.actions[learner.single]
        held, self._rule = {} if failed_checks else learner.held, learner.rule
        self._own, alone = held.get(self._rule), held.get(self._rule._replace(depth=0))
        self._held, self._single, self._best_tree = held, alone and alone.fixed, learner.best_tree
        judged = learner.validation.rows if held else np.arange(0)
        self._figures, self.held_out_rows = Figures(learner, judged), len(judged)
        self._judged = slice(None) if len(judged) == len(log) else judged
        self._baseline = baseline.take(self._judged)

    def _in_units(self, found: Interval) -> Interval:
        return -found if self.is_cost else found

    def _value(self, actor: Actor | None, delta: float = 0.0) -> Interval:
        return Interval() if actor is None or not self._held else self._in_units(self._figures.value(actor, delta))

    @cached_property
    def held_out_mean(self) -> Interval:
        """The estimate of `tree`'s plain mean."""
        return self._value(self._own)

    @cached_property
    def held_out(self) -> Interval:
        """The estimate of `tree`'s robust value."""
        return self._value(self._own, self.delta) if self.delta else self.held_out_mean

    @cached_property
    def in_sample(self) -> float:
        """The robust value on the rows that the tree was fitted on, which flatters it."""
        value = Figures(self._learner).in_sample()
        return 0.0 - value if self.is_cost else value

    @cached_property
    def by_depth(self) -> dict[int, Interval]:
        """The held-out robust value of each depth that was tried."""
        tried = {rule.depth: held for rule, held in self._held.items() if rule.robust == self._rule.robust}
        return {at: self.held_out if held is self._own else self._value(held, self.delta) for at, held in tried.items()}

    @cached_property
    def single_action(self) -> Interval:
        """The value of always taking `best_action`. Having been picked on the same rows flatters it a little."""
        return self._value(self._single, self.delta)

    @cached_property
    def gain_mean(self) -> Interval:
        """By how much a tree beat `best_action` on held-out rows, whether or not it was kept. For costs, a saving."""
        return self._figures.lead(self._best_tree, self._single) if self._single and self._best_tree else Interval()

    @cached_property
    def gain(self) -> Interval:
        """The same for the two robust values. It does not say that the lead survives a shift; `evaluate` can."""
        if not (self.delta and self._single and self._best_tree):
            return self.gain_mean
        return self._figures.robust_lead(self._best_tree, self._single)

    @cached_property
    def _logged(self) -> Logged:
        return Logged(self._log.action_index, self._log.propensity).take(self._judged)

    @cached_property
    def logging_policy(self) -> Interval:
        return self._value(self._logged, self.delta)

    @cached_property
    def baseline_mean(self) -> Interval:
        return self._value(self._baseline)

    @cached_property
    def difference(self) -> Interval:
        """The held-out mean minus the baseline's, wherever both could act."""
        if self._own is None:
            return Interval()
        return self._in_units(self._figures.lead(self._own, self._baseline, self._offered))

    @cached_property
    def _offered(self) -> Rows | None:
        return None if self._own is None else self._figures.offered(self._own, self._baseline)

    @cached_property
    def where_available(self) -> Breakdown | None:
        """The held-out figures on the rows where the baseline's actions were on offer, if that is not all of them."""
        if self._own is None or (rows := self._offered) is None:
            return None
        own, theirs = map(self._in_units, self._figures.means_on(rows, self._own, self._baseline))
        return Breakdown(
            own.value, own.se, own.lower, own.upper, "available", len(rows), theirs, self.difference, self.better
        )

    @property
    def better(self) -> bool | None:
        """Whether, with no shift, the rule is surely better than the baseline or surely worse. Otherwise None."""
        lead = self._in_units(self.difference)
        if lead.lower is not None and lead.lower > 0:
            return True
        return False if lead.upper is not None and lead.upper < 0 else None

    @cached_property
    def guardrails(self) -> list[Breakdown]:
        """Each other outcome's held-out mean, beside the baseline's."""
        found = []
        for name, values in self._outcomes.items() if self._own is not None else ():
            rows = np.flatnonzero(~np.isnan(values[self._judged]))
            rows = rows if self._offered is None else np.intersect1d(rows, self._offered, assume_unique=True)
            own, theirs, lead = self._figures.side_outcome(
                values[self._judged], rows, self._held[self._rule], self._baseline
            )
            found.append(Breakdown(own.value, own.se, own.lower, own.upper, name, len(rows), theirs, lead))
        return found

    def _shares(self, chosen: Any, rows: Any) -> Floats:
        weights = self._learner.rows.shares[rows]
        return np.bincount(chosen, weights, len(self._log.actions)) / weights.sum()

    @cached_property
    def shares(self) -> dict[Any, float]:
        """The share of the rows that the tree gives each action."""
        return dict(zip(self._log.actions, self._shares(self._learner.chosen, slice(None)).tolist(), strict=True))

    @cached_property
    def budget_curve(self) -> list[BudgetPoint]:
        """Gain against share for each action with a budget, the others' budgets staying as they are."""
        budget, points = self._learner.config.constraints.budget if self._held else {}, []
        for action, asked in budget.items():
            nobody = None
            for share in sorted({0.0, asked, *CURVE_SHARES}):
                if (held := self._learner.under_budget({**budget, action: share})) is None:
                    continue
                nobody = nobody or held
                used = float(self._shares(held.folds, self._judged)[action])
                points.append(BudgetPoint(self._log.actions[action], share, used, self._figures.lead(held, nobody)))
        return points

    @property
    def fell_back(self) -> bool:
        """Whether a single action was returned because a tree did no better."""
        return self.settings["depth"] != 0 and not self.tree.depth

    @property
    def distance(self) -> Interval | None:
        """The KL divergence of the new population from the logged one, if one was given."""
        return None if self._learner.population is None else self._learner.population.density.distance

    @cached_property
    def leaves(self) -> list[LeafSummary]:
        log, learner, found = self._log, self._learner, []
        values = learner.context.values
        for leaf, path, rows in leaves(self.tree.root, values, np.arange(self.rows)):
            missing = np.zeros(values.shape[1], bool)
            for split, _ in path:
                missing[split.feature] = np.isnan(values[:, split.feature][rows]).any()
            matches = (rows[log.action_index[rows] == action] for action in (learner.chosen[rows], learner.single))
            ours, single = (Sample.of(log.reward[at], learner.rows.importance[at]).totals for at in matches)
            mean, gain = defined(0.0 - ours.mean if self.is_cost else ours.mean), defined(ours.mean - single.mean)
            rule = rules.path_text(path, self.tree.features, missing)
            found.append(LeafSummary(rule, log.actions[leaf.action], len(rows), ours.count, mean, gain))
        return found

    @cached_property
    def warnings(self) -> list[str]:
        said = [*(check.message for check in self.failed_checks), *log_cautions(self._log), *self._doubts]
        if self._own is not None:
            asked = {name: self.settings[name] for name in ("level", "shift", "estimator", "seed", "context")}
            (ours,) = self._figures.estimators(self._own, delta=self.delta)
            (theirs,) = self._figures.estimators(self._baseline, name=self._baseline_name)
            said += cautions(Findings(ours, EvaluationConfig(radii=(self.delta,), baseline=theirs, **asked)))
        if (population := self._learner.population) is not None and population.density.uncovered:
            said.append(
                f"{percent(population.density.uncovered)} of the new population has categories or values outside "
                "anything in the log. The tree acts on those rows, but the log says nothing about them."
            )
        if self.better is False and not self.delta and "budget" not in self.settings:
            said.append(f"The rule does clearly worse than {self._baseline_name}. Keep that, or try a deeper tree.")
        if self._out_of_time and not self.tree.optimal:
            said.append("The time budget ran out, so the search was cut short. A larger one may find a better tree.")
        return said

    def to_dict(self) -> dict[str, Any]:
        intervals = "held_out_mean held_out single_action logging_policy gain_mean gain baseline_mean difference"
        return {
            "rows": self.rows,
            "delta": self.delta,
            "tree": self.tree.to_dict(),
            "rules": str(self.tree),
            "sql": self.tree.to_sql(),
            "in_sample": self.in_sample,
            **{name: getattr(self, name).to_dict() for name in intervals.split()},
            "better": self.better,
            "where_available": self.where_available and self.where_available.to_dict(),
            "best_action": self.best_action,
            "fell_back": self.fell_back,
            "shares": {str(action): share for action, share in self.shares.items()},
            "budget_curve": [asdict(point) for point in self.budget_curve],
            "guardrails": [each.to_dict() for each in self.guardrails],
            "leaves": [asdict(leaf) for leaf in self.leaves],
            "by_depth": [{"depth": depth, **value.to_dict()} for depth, value in self.by_depth.items()],
            "distance": self.distance and self.distance.to_dict(),
            "failed_checks": [check.to_dict() for check in self.failed_checks],
            "warnings": self.warnings,
            "settings": dict(self.settings),
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row for each leaf."""
        import pandas as pd

        return pd.DataFrame([asdict(leaf) for leaf in self.leaves])

    def __repr__(self) -> str:
        robust = f", at radius {self.delta:g} {self.held_out}" if self.delta else ""
        figures = f"held-out mean {self._outcome} {self.held_out_mean}{robust}" if self._held else "no held-out value"
        return f"<Learned tree of depth {self.tree.depth} from {self.rows:,} rows; {figures}>"

    def document(self) -> Document:
        return Document(
            title="Learned tree",
            verdict=list(self._verdict()),
            warnings=self.warnings,
            sections=[self._rule_section(), *self._tables(), *self._details()],
            charts=lambda: list(self._charts()),
            settings=self.settings,
        )

    @property
    def _outcome(self) -> str:
        name = self._log.outcome_name or ("cost" if self.is_cost else "reward")
        return f"net {name}" if "action_costs" in self.settings else name

    @property
    def _baseline_name(self) -> str:
        return "the logging policy" if isinstance(self._baseline, Logged) else str(self.settings["baseline"])

    @property
    def _gain_name(self) -> str:
        return "Saving" if self.is_cost else "Gain"

    def _verdict(self) -> Iterator[str]:
        level, gain = self.level, self.gain_mean
        if self.failed_checks:
            columns = listing(dict.fromkeys(name for check in self.failed_checks for name in check.columns))
            yield f"No verdict: the log fails the check of its design{f' (see {columns})' if columns else ''}."
            yield "Mend that as the warning says, and learn again. Until then, do not use the rule below."
            return
        if not self._held:
            measure = f"{'Worst mean' if self.delta else 'Mean'} {self._outcome}"
            yield f"{measure} on the rows it was fitted on: {format_number(self.in_sample)}."
            yield "That flatters the rule, and " + (
                "no rows could be held out." if self._learner.config.validate else "validation was off."
            )
            return
        where = "in the new population" if self.distance else "on held-out rows"
        yield f"The rule's mean {self._outcome} {where} is {in_words(self.held_out_mean, level)}."
        if self.delta:
            shift = f"If {SHIFT_WORDS[self.settings['shift']]} by up to radius {self.delta:g}"
            yield f"{shift}, that mean is at worst {in_words(self.held_out, level)}."
            if self._learner.two_valued:
                yield "With only two outcomes the joint ball cannot change the tree; --shift covariate can."
        words = {True: "better", False: "worse", None: "not clearly better or worse"}[self.better]
        gap = f"the difference is {in_words(self.difference, level)}"
        scope = availability_scope(self.where_available, self.held_out_rows)
        yield f"Beside {self._baseline_name}{scope}, with no shift, it is {words}: {gap}."
        if self.fell_back:
            yield f"No tree does clearly better than a single action, so the rule is: always choose {self.best_action}."
        elif gain.value is not None:
            words = "beats" if (gain.lower or 0.0) > 0 else "probably beats" if gain.value > 0 else "does not beat"
            amount = f"it {'saves' if self.is_cost else 'gains'} {in_words(gain, level)}"
            yield f"The tree {words} always choosing {self.best_action} with no shift: {amount}."

    def _rule_section(self) -> Section:
        budget, log = self.settings.get("budget", {}), self._log
        shares = listing(
            f"{share:.1%} get {action}" + (f" (budget {100 * budget[action]:g}%)" if action in budget else "")
            for action, share in self.shares.items()
            if share or action in budget
        )
        units = "" if log.unit_index is None else f" of {np.count_nonzero(np.bincount(log.unit_index)):,} units"
        basis = f"Learned from {self.rows:,} rows{units}. Context: {self.settings['context']}."
        notes = [
            f"Of the rows, {shares}. {basis}" if self.tree.depth or budget else basis,
            *log_notes(log),
        ]
        if not self.tree.optimal or self.settings["search"] == "screened":
            notes += [_SEARCHES[self.settings["search"]]] if self.settings["search"] in _SEARCHES else []
        return Section("Rule", verbatim=str(self.tree), notes=notes)

    @cached_property
    def _compared(self) -> list[tuple[str, Interval, Interval]]:
        """Each policy's name, plain mean and robust value."""
        rows = [("The rule", self.held_out_mean, self.held_out)]
        if self.tree.depth and self._single is not None:
            rows.append((f"Always {self.best_action}", self._value(self._single), self.single_action))
        if not isinstance(self._baseline, Logged):
            rows.append((self._baseline_name, self.baseline_mean, self._value(self._baseline, self.delta)))
        return [*rows, ("Logging policy", self._value(self._logged), self.logging_policy)]

    def _tables(self) -> Iterator[Section]:
        if not self._held:
            return
        columns = ["Policy", f"Mean {self._outcome}", f"Worst at radius {self.delta:g}"][: 3 if self.delta else 2]
        notes = [
            f"The last {self.held_out_rows:,} rows are judged, by rules fitted on earlier ones."
        ] * self._log.adaptive
        if self.distance is not None:
            notes.append(
                f"Only the new population's mix of contexts is allowed for; its KL distance is {self.distance}."
            )
        yield Section("Held-out value", Grid(columns, [row[: len(columns)] for row in self._compared]), notes=notes)
        if self.guardrails:
            rows = [
                [each.name, Interval(each.value, each.se, each.lower, each.upper), each.difference]
                for each in self.guardrails
            ]
            yield Section("Guardrails, with no shift", Grid(["Outcome", "Mean under the rule", "Minus baseline"], rows))
        for action in self.settings.get("budget", ()):
            points = [each for each in self.budget_curve if each.action == action]
            rows = [[f"{100 * each.budget:g}%", f"{each.share:.1%}", each.gain] for each in points[1:]]
            grid = Grid(["Budget", "Share used", f"{self._gain_name} in mean {self._outcome}"], rows)
            if rows:
                yield Section(f"Other budgets for {action}, against {100 * points[0].budget:g}%", grid)

    def _details(self) -> Iterator[Section]:
        if self._held:
            rows = [[depth or "A single action", value, value.se] for depth, value in self.by_depth.items()]
            notes = [
                "Each row is judged by a rule that was fitted without it. On its own rows the chosen rule scores "
                f"{format_number(self.in_sample)}."
            ]
            if self.delta:
                notes.append(radius_in_words(self.delta))
            if Rule(True, 0) in self._held and not self._rule.robust:
                notes.append("The rule for the plain mean was kept: the robust one did no better in the worst case.")
            measure = f"{'Worst mean' if self.delta else 'Mean'} {self._outcome}"
            yield Section("By depth", Grid(["Depth", measure, "Std. error"], rows), notes=notes, detail=True)
        if self.tree.depth:
            rows = [[x.rule, str(x.action), x.rows, x.matched_rows, x.mean, x.gain] for x in self.leaves]
            notes = [
                f"Matched rows are those on which the log took the leaf's action. The {self._gain_name.lower()} is "
                "over the best single action. Means come from the tree's own rows, so they flatter it.",
                "Missing cells and unseen categories go to else, unless the condition says otherwise.",
                *["The search proved this tree the best for its table of scores."] * self.tree.optimal,
            ]
            grid = Grid(["Leaf", "Action", "Rows", "Matched", "Mean", self._gain_name], rows)
            yield Section("Leaves", grid, notes=notes, detail=True)

    def _charts(self) -> Iterator[Chart]:
        def columns(intervals: Sequence[Interval]) -> Any:
            return np.array([(each.value, each.lower, each.upper) for each in intervals], dtype=float).T

        gains = (f"\n{self._gain_name.lower()} {format_number(x.gain)}" if x.gain else "" for x in self.leaves)
        yield self.tree.chart([f"{leaf.rows:,} rows{gain}" for leaf, gain in zip(self.leaves, gains, strict=True)])
        if not self._held:
            return
        names, means, robust = zip(*self._compared, strict=True)
        yield BarChart("Held-out value", f"Mean {self._outcome}", names, *columns(means))
        if self.delta:
            yield BarChart(f"At radius {self.delta:g}", f"Worst mean {self._outcome}", names, *columns(robust))
        for action, asked in self.settings.get("budget", {}).items():
            points = [each for each in self.budget_curve if each.action == action]
            line = Line("held out", [100 * each.share for each in points], *columns([each.gain for each in points]))
            labels = f"Share of rows that get {action} (%)", f"{self._gain_name} in mean {self._outcome}"
            yield LineChart(f"{self._gain_name} against share", *labels, [line], marks={"budget": 100 * asked})
