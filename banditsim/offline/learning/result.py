"""What `learn_tree` returns: its figures as a verdict, tables, charts and JSON."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from banditsim.errors import listing
from banditsim.interval import Interval, defined
from banditsim.offline.learning.figures import TreeFigures
from banditsim.offline.learning.trade_off import TradeOff
from banditsim.offline.learning.validation import Rule
from banditsim.offline.radii import radius_in_words
from banditsim.offline.results import sentences, tables
from banditsim.offline.results.charts import across_charts
from banditsim.offline.results.evaluation import Evaluation
from banditsim.offline.results.records import Across
from banditsim.offline.verdicts import verdict
from banditsim.report.document import BarChart, Chart, Document, Grid, Line, LineChart, Section, State
from banditsim.report.outcome import percent
from banditsim.report.result import Result
from banditsim.tuning import KEPT_FEATURES

if TYPE_CHECKING:
    import pandas as pd

_SEARCHES = {
    "screened": f"Of so many features, only the {KEPT_FEATURES} most promising were searched. Search exact tries all.",
    "binned": "With so many rows, features were searched in bins and thresholds then refined; search exact tries all.",
    "lookahead": "The search looked two levels ahead, so the tree is not proven the best of its depth.",
    "greedy": "The search was greedy, so the tree is not proven the best of its depth.",
}
_INTERVALS = (
    *("held_out_mean", "held_out", "single_action", "logging_policy"),
    *("gain_mean", "gain", "baseline_mean", "difference"),
)


class Learned(TreeFigures, Result):
    """A tree fitted on all rows, and what the procedure that made it is worth on rows that it did not see."""

    settings: Mapping[str, Any]
    trade_off: TradeOff | None = None
    out_of_time = False

    @cached_property
    def across(self) -> Across | None:
        """What the tree would reach in a new group. `delta` is the radius that it was learnt for."""
        found = None if self.evaluation is None else self.evaluation.across
        return None if found is None else replace(found, delta=self.delta)

    @cached_property
    def warnings(self) -> list[str]:
        said = self.question.warnings if self.evaluation is None else self.evaluation.warnings
        population = self.learner.problem.population
        if population is not None and population.coverage.uncovered:
            said.append(
                f"For {percent(population.coverage.uncovered)} of the new population, "
                f"{listing(population.coverage.columns)} lies outside anything in the log. The tree acts on those "
                "rows, but the log says nothing about them."
            )
        if self.evaluation is not None and self.better is False and not self.delta and "budget" not in self.settings:
            baseline = sentences.baseline_name(self.evaluation)
            said.append(f"The rule does clearly worse than {baseline}. Keep that, or try a deeper tree.")
        if self.out_of_time and not self.tree.optimal:
            said.append("The time budget ran out, so the search was cut short. A larger one may find a better tree.")
        return said

    def to_dict(self) -> dict[str, Any]:
        evaluation = self.evaluation
        found = {
            "rows": self.rows,
            "delta": self.delta,
            "tree": self.tree.to_dict(),
            "rules": str(self.tree),
            "sql": self.tree.to_sql(),
            "in_sample": defined(self.in_sample),
            **{name: getattr(self, name).to_dict() for name in _INTERVALS},
            "better": self.better,
            "same_policy": evaluation is not None and evaluation.same_policy,
            "confounding": None if evaluation is None else evaluation.confounding and asdict(evaluation.confounding),
            "capped": None if evaluation is None else evaluation.capped_figures(),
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
        if self.question.across is not None:
            found["across"] = self.across and self.across.to_dict()
            found["trade_off"] = self.trade_off and self.trade_off.to_dict()
        return found

    def to_frame(self) -> "pd.DataFrame":
        """A row for each leaf."""
        import pandas as pd

        return pd.DataFrame([asdict(leaf) for leaf in self.leaves])

    def __repr__(self) -> str:
        figures = "no held-out value"
        if self.evaluation is not None:
            robust = f", at radius {self.delta:g} {self.held_out}" if self.delta else ""
            figures = f"held-out {self.outcome.measure} {self.held_out_mean}{robust}"
        return f"<Learned tree of depth {self.tree.depth} from {self.rows:,} rows; {figures}>"

    def document(self) -> Document:
        return Document(
            title="Learned tree",
            verdict=list(self._verdict()),
            warnings=self.warnings,
            sections=[self._rule_section(), *self._tables(), *self._details(), *tables.notes_section(self.question)],
            charts=lambda: list(self._charts()),
            settings=self.settings,
            state=self._state(),
        )

    # --- Sentences.

    def _state(self) -> State | None:
        if self.failed_checks:
            return sentences.CHECK_THE_DATA
        return State("doubt", "Not validated") if self.evaluation is None else sentences.state(self.evaluation)

    @property
    def _gain_name(self) -> str:
        return "Saving" if self.is_cost else "Gain"

    def _has_other_single_action(self, evaluation: Evaluation) -> bool:
        """Whether the best single action is neither the rule nor the baseline."""
        is_baseline = sentences.baseline_name(evaluation) == f"always:{self.best_action}"
        return self.tree.depth > 0 and self.best_action is not None and not is_baseline

    def _verdict(self) -> Iterator[str]:
        evaluation = self.evaluation
        if self.failed_checks:
            yield from sentences.no_verdict(self.failed_checks)
            yield "Learn again once it is. Until then, do not use the rule below."
            return
        if evaluation is None:
            measure = f"worst {self.outcome.measure}" if self.delta else self.outcome.measure
            reason = "no rows could be held out" if self.learner.problem.validate else "validation was off"
            yield f"On the rows that it was fitted on, the rule's {measure} is {self.outcome.number(self.in_sample)}."
            yield f"That flatters it, and {reason}."
            return
        if self.fell_back:
            yield f"No tree does clearly better than a single action, so the rule is: always choose {self.best_action}."
        yield from sentences.answer(evaluation, "The tree below" if self.tree.depth else "That rule")
        if self._has_other_single_action(evaluation) and self.gain_mean.value is not None:
            words = "beats" if verdict(self.gain_mean) else "may beat" if self.gain_mean.value > 0 else "does not beat"
            amount = self.outcome.in_words(self.gain_mean, self.level, change=True)
            yield f"It {words} always choosing {self.best_action}: the {self._gain_name.lower()} is {amount}."
        if self.across is not None and self.trade_off is not None:
            yield from sentences.across_sentences(evaluation, self.across, "the rule")
            yield self._trade_off_sentence(self.across, self.trade_off)
        else:
            yield from sentences.worst_case(evaluation)
            yield from sentences.capped_case(evaluation, evaluation.capped)

    def _trade_off_sentence(self, across: Across, trade_off: TradeOff) -> str:
        if trade_off.is_one_tree:
            return f"Learning for a shift of radius {self.delta:.2g} gives the same rule as learning for no shift."
        error = self.held_out_mean.se
        gain = trade_off.gain_in_worst_groups
        loss = trade_off.loss_on_average
        trade = (
            f"{'gains' if gain > 0 else 'loses'} {self.outcome.amount(gain, error)} in the worst fifth of "
            f"{across.kind}s, and {'gives up' if loss > 0 else 'gains'} {self.outcome.amount(loss, error)} on average"
        )
        if trade_off.kept == "robust":
            return f"It was learnt for radius {self.delta:.2g}. Beside the tree for the plain mean it {trade}."
        return f"It is the rule for the plain mean. The one for radius {self.delta:.2g} was not kept: it {trade}."

    # --- Tables.

    def _rule_section(self) -> Section:
        budget = self.settings.get("budget", {})
        shares = listing(
            f"{share:.1%} get {action}" + (f" (budget {100 * budget[action]:g}%)" if action in budget else "")
            for action, share in self.shares.items()
            if share or action in budget
        )
        notes = [f"Of the rows, {shares}."] if self.tree.depth or budget else []
        search = self.settings["search"]
        if search in _SEARCHES and (not self.tree.optimal or search == "screened"):
            notes.append(_SEARCHES[search])
        if self.evaluation is None:
            notes.append(tables.basis(self.question, self.rows))
        return Section("Rule", verbatim=str(self.tree), notes=notes)

    def _compared(self, evaluation: Evaluation) -> dict[str, tuple[Interval, Interval]]:
        """Each policy's plain mean and robust value, by its name."""
        found = {"The rule": (self.held_out_mean, self.held_out)}
        if self._has_other_single_action(evaluation):
            found[f"Always {self.best_action}"] = self.single_action_mean, self.single_action
        if not evaluation.same_policy:
            worst = self._value(evaluation.contrast.baseline, self.delta)
            found[sentences.baseline_name(evaluation).replace("the logging", "The logging")] = self.baseline_mean, worst
        return found

    def _held_out_section(self, evaluation: Evaluation) -> Section:
        outcome = self.outcome
        rows: list[dict[str, object]] = []
        for name, (mean, worst) in self._compared(evaluation).items():
            rows.append({"Policy": name, outcome.heading: outcome.cell(mean)})
            if self.delta and self.question.radii:
                rows[-1][f"Worst at radius {self.delta:.2g}"] = outcome.cell(worst)
        if self.across is not None:
            notes = [f"Each {self.across.kind} is judged by a rule that was learnt from others."]
        elif self.held_out_rows < self.rows:
            notes = [f"The last {self.held_out_rows:,} rows are judged, by rules learnt from earlier ones."]
        else:
            notes = ["Each row is judged by a rule that was learnt without it."]
        if self.distance is not None:
            notes.append("The figures are for the new population, allowing only for its mix of contexts.")
        return Section("Held-out value", tables.grid_of(rows), notes=[*notes, tables.basis(self.question, self.rows)])

    def _trade_off_section(self, across: Across, trade_off: TradeOff) -> Section:
        error = self.held_out_mean.se
        rows = [
            [
                name + " (kept)" * (kind == trade_off.kept),
                *(self.outcome.number(x, error) for x in (tree.mean, tree.worst_groups)),
            ]
            for kind, name, tree in (
                ("plain", "For the plain mean", trade_off.plain),
                ("robust", f"For radius {self.delta:.2g}", trade_off.robust),
            )
        ]
        other = trade_off.plain if trade_off.kept == "robust" else trade_off.robust
        return Section(
            f"{self.outcome.heading} in new {across.kind}s",
            Grid(["Tree", "On average", "In the worst fifth"], rows),
            verbatim=f"The tree that was not kept:\n{other.rules}",
        )

    def _tables(self) -> Iterator[Section]:
        evaluation = self.evaluation
        if evaluation is None:
            return
        if self.across is not None and self.trade_off is not None and not self.trade_off.is_one_tree:
            yield self._trade_off_section(self.across, self.trade_off)
        yield self._held_out_section(evaluation)
        yield from tables.guardrail_section(evaluation)
        for action in self.settings.get("budget", ()):
            smallest, *points = (each for each in self.budget_curve if each.action == action)
            rows = [[f"{100 * x.budget:g}%", f"{x.share:.1%}", self.outcome.cell(x.gain, change=True)] for x in points]
            if rows:
                grid = Grid(["Budget", "Share used", self.outcome.change_heading(self._gain_name)], rows)
                yield Section(f"Other budgets for {action}, against {100 * smallest.budget:g}%", grid)
        yield from (replace(each, detail=True) for each in tables.across_section(evaluation))

    def _depth_section(self) -> Section:
        outcome = self.outcome
        rows = [[str(depth or "A single action"), outcome.cell(value)] for depth, value in self.by_depth.items()]
        notes = [f"On its own rows the chosen rule scores {outcome.number(self.in_sample, self.held_out.se)}."]
        if self.delta:
            notes.append(radius_in_words(self.delta))
        if self.delta and not self.learner.problem.radius_matters(self.delta):
            notes.append("With only two outcomes, no radius can change the tree unless --shift is covariate.")
        if Rule(True, 0) in self.learner.held and not self.learner.rule.robust:
            notes.append("The rule for the plain mean was kept: the robust one did no better in the worst case.")
        measure = f"Worst {outcome.measure}" if self.delta else outcome.heading
        return Section("By depth", Grid(["Depth", measure], rows), notes=notes, detail=True)

    def _leaf_section(self) -> Section:
        outcome = self.outcome
        error = self.held_out_mean.se
        rows = [
            [
                *(leaf.rule, str(leaf.action), leaf.rows, leaf.matched_rows),
                *(outcome.number(leaf.mean, error), outcome.number(leaf.gain, error, change=True)),
            ]
            for leaf in self.leaves
        ]
        notes = [
            f"Matched rows are those on which the log took the leaf's action. The {self._gain_name.lower()} is over "
            "the best single action. These figures come from the tree's own rows, so they flatter it.",
            "Missing cells and unseen categories go to else, unless the condition says otherwise.",
        ]
        if self.tree.optimal:
            notes.append("The search proved this tree the best for its table of scores.")
        columns = ["Leaf", "Action", "Rows", "Matched", outcome.heading, outcome.change_heading(self._gain_name)]
        return Section("Leaves", Grid(columns, rows), notes=notes, detail=True)

    def _details(self) -> Iterator[Section]:
        if self.evaluation is not None:
            yield self._depth_section()
        if self.tree.depth:
            yield self._leaf_section()

    def _charts(self) -> Iterator[Chart]:
        outcome = self.outcome
        captions = [f"{leaf.rows:,} rows" for leaf in self.leaves]
        yield self.tree.chart(captions)
        evaluation = self.evaluation
        if evaluation is None:
            return
        compared = self._compared(evaluation)
        means, worst = zip(*compared.values(), strict=True)
        value, lower, upper = outcome.columns(means)
        yield BarChart("Held-out value", outcome.axis(), list(compared), value, lower, upper)
        yield from across_charts(evaluation)
        if self.delta:
            value, lower, upper = outcome.columns(worst)
            yield BarChart(f"Worst case at radius {self.delta:g}", outcome.axis(), list(compared), value, lower, upper)
        for action, asked in self.settings.get("budget", {}).items():
            points = [each for each in self.budget_curve if each.action == action]
            value, lower, upper = outcome.columns([each.gain for each in points])
            yield LineChart(
                f"{self._gain_name} against share",
                f"Share of rows that get {action} (%)",
                outcome.change_heading(f"{self._gain_name} in {outcome.measure}"),
                [Line("held out", [100 * each.share for each in points], value, lower, upper)],
                marks={"budget": 100 * asked},
            )
