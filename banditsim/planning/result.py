"""A plan: the designs side by side, and the one to run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.errors import check_choice
from banditsim.interval import Interval, format_number
from banditsim.planning.designs import DESCRIPTIONS, Design
from banditsim.report.document import BarChart, Chart, Document, Grid, Point, ScatterChart, Section
from banditsim.report.result import Result
from banditsim.worlds import FromLog
from banditsim.worlds.noise import Array

if TYPE_CHECKING:
    import pandas as pd

TARGET_POWER = 0.8
_ABOUT_AS_SOON = 1.25  # times the days of the quickest design
_MATCH_ROWS = 16


def _days(days: float) -> str:
    return "1 day" if days <= 1 else f"{math.ceil(days - 1e-9):,} days"


def _amount(number: float) -> str:
    """Simulation gives about three digits."""
    return format_number(float(f"{number:.3g}"))


@dataclass(frozen=True, repr=False, eq=False)
class Plan(Result):
    """The result of `plan`. `plan["toptwo"]` is one of its `designs`.

    values: each action's mean outcome, as simulated.
    pairwise_power: of one test at the horizon, in an even split, of each action against the `reference`.
    fitted: the world that was fitted to the log, if there is one.
    personalising: how much better the best action for each context is than the best single one.
    days_needed: for 80% power in an even split with one test; None if no action is best.
    detectable: the lead that such a test finds with 80% power at the horizon.
    group: the visitors that one simulated step stood for.
    """

    designs: Sequence[Design]
    actions: tuple[Any, ...]
    values: Array
    reference: int
    pairwise_power: Array
    fitted: FromLog | None
    personalising: float | None
    days_needed: float | None
    detectable: float
    group: int
    settings: Mapping[str, Any]

    def __getitem__(self, design: str) -> Design:
        by_name = {each.design: each for each in self.designs}
        return by_name[check_choice("The design", design, by_name)]

    def __repr__(self) -> str:
        return f"Plan({self.recommendation})"

    @property
    def recommended(self) -> str:
        """Of the designs with 80% power that finish about as soon as any, the one that loses least.

        If none has that power, the one with the most.
        """
        if able := [design for design in self.designs if design.power >= TARGET_POWER]:
            soonest = min(design.median_days or 0.0 for design in able)
            prompt = [design for design in able if (design.median_days or 0.0) <= _ABOUT_AS_SOON * soonest]
            return min(prompt, key=lambda design: design.regret).design
        return max(self.designs, key=lambda design: design.power).design

    @property
    def recommendation(self) -> str:
        best, horizon = self[self.recommended], _days(self.settings["max days"])
        name = f"{DESCRIPTIONS[best.design]} ({best.design})"
        if best.power >= TARGET_POWER:
            cost = (
                f"loses {_amount(best.regret)} against" if best.regret >= 0 else f"gains {_amount(-best.regret)} over"
            )
            return (
                f"Run {name}: {best.power:.0%} of runs reach the right verdict within {horizon}, typically in "
                f"{_days(best.median_days or 0.0)}, and it {cost} the best single action."
            )
        if self.days_needed is None:
            shown = (
                "The log shows no sure difference" if self.fitted and self.fitted.effect else "There is no difference"
            )
            return (
                f"{shown} between the best actions, so expect no winner; in {horizon} an even split with one test "
                f"would find a lead of {_amount(self.detectable)} with {TARGET_POWER:.0%} power."
            )
        longer = f"allow about {_days(self.days_needed)} for an even split with one test"
        advice = longer if self.days_needed > self.settings["max days"] else "allow more days, or plan ab_fixed"
        most = f"the most is {best.power:.0%}, by {best.design}"
        return f"No design has {TARGET_POWER:.0%} power in {horizon} ({most}), so {advice}."

    @property
    def effects(self) -> list[dict[str, Any]]:
        """Each action's difference from the reference: the log's interval, the simulated value, and a test's power."""
        rows = []
        for at, action in enumerate(self.actions):
            if at != self.reference:
                planned, power = self.values[at] - self.values[self.reference], self.pairwise_power[at]
                row = {"action": action, "against": self.actions[self.reference], **self._logged(at).to_dict()}
                rows.append(row | {"planned": float(planned), "power_at_horizon": float(power)})
        return rows

    def _logged(self, action: int) -> Interval:
        if self.fitted is None or self.fitted.effects.reference != self.reference:
            return Interval()
        difference = self.fitted.effects.differences[action]
        return -difference if self.fitted.source.is_cost else difference

    @property
    def warnings(self) -> list[str]:
        if self.fitted is None:
            return []
        backlog = self.fitted.source.backlog
        return [*([] if backlog is None else [str(backlog)]), *self.fitted.warnings]

    def _designs_section(self) -> Section:
        columns = "design", "power", "false winner", "days to a verdict", "regret", "shipped"
        rows = []
        for each in self.designs:
            days = f"over {self.settings['max days']:g}" if each.median_days is None else f"{each.median_days:.3g}"
            shares = f"{each.power:.0%} of {each.runs:,}", f"{each.false_winner:.1%} of {each.null_runs:,}"
            rows.append([each.design, *shares, days, _amount(each.regret), each.shipped_value])
        notes = [
            "; ".join(f"{each.design}: {DESCRIPTIONS[each.design]}" for each in self.designs) + ".",
            "Power and false winners are shares of runs; a false winner is one named when all actions are alike. Days "
            "are medians. Regret is what is lost over the whole horizon, "
            "after shipping too, against the best single action.",
            "Shipped is the mean outcome of the winner or, with no verdict, of the control or else the leader.",
        ]
        if self.group > 1:
            notes.append(f"For speed, each simulated step stood for {self.group:,} visitors.")
        return Section("Designs", Grid(columns, rows), notes=notes)

    def _actions_section(self) -> Section:
        columns = ["action", "mean", "difference", "power of one test", "difference in the log"]
        rows: list[list[object]] = []
        for at, (action, value) in enumerate(zip(self.actions, self.values.tolist(), strict=True)):
            compared = [value - self.values[self.reference], f"{self.pairwise_power[at]:.0%}", self._logged(at)]
            rows.append([action, value, *(["", "", ""] if at == self.reference else compared)])
        notes = [f"Differences are from {self.actions[self.reference]}. The test is of that pair, after an even split."]
        if self.fitted is None:
            columns, rows = columns[:-1], [row[:-1] for row in rows]
        else:
            notes.append("The plan is only as sure as the log's differences. Try --effect 0.5 for a cautious one.")
        if self.personalising is not None:
            gain = _amount(self.personalising) if self.personalising > 1e-6 * np.abs(self.values).max() else "nothing"
            caveat = " A log shows only part of what there is to gain." if self.fitted else ""
            notes.append(f"In this world, personalising gains {gain} a decision over the best single action.{caveat}")
        return Section("Actions", Grid(columns, rows), notes=notes)

    def _charts(self) -> list[Chart]:
        horizon, points = self.settings["max days"], []
        for each in self.designs:
            label = each.design + (" (no verdict)" if each.median_days is None else "")
            bounds = each.regret - 1.96 * each.regret_se, each.regret + 1.96 * each.regret_se
            chosen = each.design == self.recommended
            points.append(Point(label, each.median_days or horizon, each.regret, each.days_range, bounds, chosen))
        x_label, names = "days to a verdict: median, and the middle 80% of runs", [each.design for each in self.designs]
        return [
            ScatterChart("Time against regret", x_label, "regret by the horizon", points),
            BarChart(
                "Power", "share of runs with the right verdict", names, [round(each.power, 2) for each in self.designs]
            ),
            *(self.fitted.match.document().charts() if self.fitted else ()),
        ]

    def document(self) -> Document:
        sections = [self._designs_section(), self._actions_section()]
        if self.fitted is not None:
            sections.append(self.fitted.match.section(_MATCH_ROWS))
        return Document("Experiment plan", [self.recommendation], self.warnings, sections, self._charts, self.settings)

    def to_dict(self) -> dict[str, Any]:
        return {
            "recommended": self.recommended,
            "recommendation": self.recommendation,
            "designs": [asdict(design) for design in self.designs],
            "actions": [{"action": a, "value": v} for a, v in zip(self.actions, self.values.tolist(), strict=True)],
            "effects": self.effects,
            "personalising": self.personalising,
            "days_needed": self.days_needed,
            "detectable": self.detectable,
            "match": None if self.fitted is None else self.fitted.match.to_dict()["figures"],
            "group": self.group,
            "warnings": self.warnings,
            "settings": dict(self.settings),
        }

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame([asdict(design) for design in self.designs])
