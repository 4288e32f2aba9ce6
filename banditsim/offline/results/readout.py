"""The readout of an experiment as a verdict, tables, charts and JSON: every action beside the control."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.errors import listing
from banditsim.offline.estimators.augmented import Augmented
from banditsim.offline.results import sentences, tables
from banditsim.offline.results.arms import ReadoutFigures
from banditsim.offline.results.diagnostics import policy_warnings
from banditsim.offline.results.question import outcome_of
from banditsim.offline.results.records import Arm
from banditsim.offline.verdicts import verdict
from banditsim.report.document import BarChart, Chart, Document, Section, State
from banditsim.report.outcome import Outcome, lift_cell
from banditsim.report.result import Result

if TYPE_CHECKING:
    import pandas as pd

_NAMED_IN_A_SENTENCE = 5
_MOST_WARNED = 3  # actions that each get their own warnings


def _named(action: Any) -> str:
    """In a sentence, a bare number would read as one more figure."""
    return action if isinstance(action, str) else f"action {action}"


class Readout(ReadoutFigures, Result):
    """What always taking each action is worth. `arms` has a row for each, and `readout["new"]` is that action's.

    Each is compared with the `control`. Without one it is compared with the leader, and the leader with the runner-up.
    """

    @cached_property
    def warnings(self) -> list[str]:
        by_action = [policy_warnings(self._alone[at].where_offered.policy.policy) for at in self._order]
        by_action = [said for said in by_action if said]
        said = self.question.warnings + [warning for own in by_action[:_MOST_WARNED] for warning in own]
        if len(by_action) > _MOST_WARNED:
            said.append(f"For such reasons, the figures of {len(by_action):,} actions in all are rough.")
        return said

    def __getitem__(self, action: Any) -> Arm:
        return {arm.action: arm for arm in self.arms}[action]

    def __repr__(self) -> str:
        return f"Readout({listing(f'{arm.action}: {arm}' for arm in self.arms)})"

    def to_dict(self) -> dict[str, Any]:
        arms = [arm.to_dict() for arm in self.arms]
        for arm, found in zip(arms, self._findings, strict=True):
            if found.groups is not None:
                arm["groups"] = [each.to_dict() for each in found.groups]
            if found.confounding is not None:
                arm["confounding"] = vars(found.confounding)
        group_check = self.question.failed_group_check
        return {
            "rows": self.rows,
            "control": self.control,
            "winner": self.winner,
            "arms": arms,
            "split": self.split,
            "guardrails": [
                {"name": name, "by_action": [each.to_dict() for each in parts]}
                for name, parts in self.guardrails.items()
            ],
            "failed_checks": [check.to_dict() for check in self.failed_checks],
            "failed_group_check": group_check and group_check.to_dict(),
            "warnings": self.warnings,
            "notes": self.question.notes,
            "settings": self.question.settings,
        }

    def to_frame(self) -> "pd.DataFrame":
        """A row for each action."""
        import pandas as pd

        frame = pd.json_normalize([arm.to_dict() for arm in self.arms], sep="_")
        return frame.rename(columns=lambda name: name.removesuffix("_value"))

    # --- In words.

    @cached_property
    def _order(self) -> list[int]:
        """The leader and the control first, then the actions that have a verdict, and each kind from best to worst."""
        first = (self._ranking[0], self._control)
        return sorted(self._ranking, key=lambda at: (at not in first, self.arms[at].better is None))

    def _figures_sentence(self, arm: Arm) -> str:
        outcome = self.question.outcome
        level = self.question.level
        difference = outcome.in_words(arm.difference, level, change=True)
        action = _named(arm.action)
        rival = _named(arm.versus)
        if arm.value is None or self[arm.versus].value is None:
            return f"The difference in {outcome.measure} between {action} and {rival} is {difference}."
        ours, theirs = (outcome.number(each.value, arm.se) for each in (arm, self[arm.versus]))
        lift = "" if arm.lift.value is None else f", or {arm.lift.value:+,.1%}"
        return (
            f"The {outcome.measure} is {ours} under {action} against {theirs} under {rival}: a difference of "
            f"{difference}{lift}."
        )

    def _sentences(self) -> Iterator[str]:
        if self.failed_checks:
            yield from sentences.no_verdict(self.failed_checks)
            return
        compared = [at for at in self._ranking if self.arms[at].versus is not None]
        if not compared:
            yield "The log has only one action, so there is nothing to compare."
            return
        named = {at: _named(self.arms[at].action) for at in compared}
        better, worse = (
            listing([named[at] for at in compared if self.arms[at].better is is_so], _NAMED_IN_A_SENTENCE)
            for is_so in (True, False)
        )
        leader = _named(self.arms[self._ranking[0]].action)
        rival = leader if self.control is None else _named(self.control)
        if self.winner is not None:
            others = "every other action" if len(self.arms) > 2 else _named(self.arms[self._ranking[1]].action)
            yield f"Choose {leader}: it is better than {others}."
        elif self.control is None or not better:
            yield (
                "No action is clearly the best."
                if self.control is None
                else f"No action clearly beats the control, {rival}."
            )
        if len(self.arms) > 2 and better and self.control is not None:
            undecided = "" if self.winner is not None else f" The leader, {leader}, is not clearly the best."
            yield f"Better than {rival}: {better}.{undecided}"
        if len(self.arms) > 2 and worse and (self.winner is None or leader != rival):
            yield f"Worse than {rival}: {worse}."
        yield self._figures_sentence(self.arms[compared[0]])
        yield from self._guardrail_sentences(compared[0])
        yield from sentences.reservations(self._findings[compared[0]])

    def _state(self) -> State:
        if self.failed_checks:
            return sentences.CHECK_THE_DATA
        compared = [at for at in self._ranking if self.arms[at].versus is not None]
        if self.winner is not None and self.winner == self.control:
            return State("negative", "Keep the control")
        beats_control = self.control is not None and any(arm.better for arm in self.arms)
        if self.winner is None and not beats_control:
            return sentences.NO_VERDICT
        if any(self._guardrail_sentences(compared[0])):
            return State("doubt", "Check the guardrail")
        return State("settled", "Control beaten" if self.winner is None else "Winner")

    def _guardrail_sentences(self, at: int) -> Iterator[str]:
        """A guardrail has no good side here, so any clear difference is put to the reader."""
        arm = self.arms[at]
        for guardrail, found in zip(self.question.guardrails, self._findings[at].guardrails, strict=True):
            is_higher = None if found.difference is None else verdict(found.difference)
            if found.difference is not None and is_higher is not None:
                outcome = guardrail.outcome
                size = outcome.in_words(found.difference, self.question.level, change=True)
                yield (
                    f"Check the guardrail: the {outcome.measure} is {'higher' if is_higher else 'lower'} under "
                    f"{_named(arm.action)} than under {_named(arm.versus)}, a difference of {size}."
                )

    def _row(self, arm: Arm) -> dict[str, object]:
        outcome = self.question.outcome
        row: dict[str, object] = {
            "Action": f"{arm.action} (control)" if arm.action == self.control else str(arm.action)
        }
        row["Rows"] = arm.count
        error = self.arms[self._ranking[0]].se
        row[outcome.heading] = outcome.number(arm.observed, error)
        if self._is_adjusted:
            row["Adjusted"] = outcome.number(arm.value, error)
        if self._by_visit is not None and arm.per_visit is not None:
            row["Per visit"] = self._visit_outcome.number(arm.per_visit.value, arm.per_visit.se)
        if arm.versus is not None:
            row[outcome.change_heading()] = outcome.cell(arm.difference, change=True)
            row["Lift"] = lift_cell(arm.lift)
            row["Verdict"] = tables.verdict_cell(self.question, arm.better)
        return row

    @cached_property
    def _visit_outcome(self) -> Outcome:
        return outcome_of(self._by_visit or self._log, is_net=self.question.outcome.is_net)

    @cached_property
    def _is_adjusted(self) -> bool:
        """Whether the estimates differ from the plain means."""
        values, observed = np.array([(arm.value, arm.observed) for arm in self.arms], dtype=np.float64).T
        return not np.allclose(values, observed, rtol=1e-9, atol=0, equal_nan=True)

    def _split_note(self) -> str:
        as_planned = self.split["as_planned"]
        if as_planned is None:
            return "Whether the split is as planned could not be checked."
        shares = []
        for at in self._order[:_NAMED_IN_A_SENTENCE]:
            planned = f" (planned {self.split['planned'][at]:.1%})" if self.split["planned"] else ""
            shares.append(f"{_named(self.arms[at].action)} {self.split['shares'][at]:.1%}{planned}")
        more = ", and so on" if len(self.arms) > len(shares) else ""
        return f"The split is {'' if as_planned else 'not '}as planned: {listing(shares)}{more}."

    def _sections(self) -> Iterator[Section]:
        question = self.question
        notes = [self._split_note()]
        if self._is_adjusted:
            how = "the context" if self._kind is Augmented else "the propensities"
            notes.append(f"Differences and lifts are of the means adjusted for {how}.")
        if self.control is None and len(self.arms) > 1:
            leader, runner_up = (_named(self.arms[at].action) for at in self._ranking[:2])
            notes.append(f"With no --control, each is compared with {leader}, and that with {runner_up}.")
        if any(each.contrast.offered is not None for each in self._findings):
            notes.append("Each action is valued where it was on offer, and two are compared where both were.")
        if question.comparisons > 1:
            notes.append(tables.allowance_note(question.comparisons, question.level))
        notes.append(tables.basis(question, len(self._log)))
        first = list(range(len(self.arms)))
        yield from tables.shortened("Actions", [self._row(self.arms[at]) for at in self._order], first, notes)
        for guardrail, parts in zip(question.guardrails, self.guardrails.values(), strict=True):
            outcome = guardrail.outcome
            rows: list[dict[str, object]] = [
                {
                    "Action": parts[at].label,
                    outcome.heading: outcome.cell(parts[at]),
                    outcome.change_heading(): outcome.cell(parts[at].difference, change=True),
                }
                for at in self._order
            ]
            yield from tables.shortened(f"Guardrail: {outcome.name}", rows, first, [])
        compared = [at for at in self._order[: tables.ROWS_ON_SCREEN] if self.arms[at].versus is not None]
        if compared:
            names = [f"{self.arms[at].action} against {self.arms[at].versus}" for at in compared]
            yield from tables.groups_side_by_side([self._findings[at] for at in compared], names)
        yield from tables.notes_section(question)

    def _charts(self) -> Iterator[Chart]:
        outcome = self.question.outcome
        arms = [self.arms[at] for at in self._order]
        value, lower, upper = outcome.columns(arms)
        yield BarChart("Each action", outcome.axis(), [str(arm.action) for arm in arms], value, lower, upper)
        if self.control is not None and len(arms) > 1:
            arms = [arm for arm in arms if arm.versus is not None]
            value, lower, upper = outcome.columns([arm.difference for arm in arms])
            labels = [str(arm.action) for arm in arms]
            yield BarChart(f"Difference from {self.control}", outcome.axis(change=True), labels, value, lower, upper)

    def document(self) -> Document:
        control = {} if self.control is None else {"control": self.control}
        return Document(
            title=f"Readout of {self.question.outcome.name}",
            verdict=list(self._sentences()),
            warnings=self.warnings,
            sections=list(self._sections()),
            charts=lambda: list(self._charts()),
            settings=control | self.question.settings,
            state=self._state(),
        )
