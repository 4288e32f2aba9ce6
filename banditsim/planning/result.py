"""A plan: the designs side by side, and the one to run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.errors import check_choice, listing
from banditsim.interval import Interval, format_number
from banditsim.planning.designs import DESCRIPTIONS, TARGET_POWER, Design, Schedule
from banditsim.planning.launch import Launch
from banditsim.report.document import BarChart, Chart, Document, Grid, Point, ScatterChart, Section, State
from banditsim.report.result import Result
from banditsim.worlds import FromLog
from banditsim.worlds.noise import Array

if TYPE_CHECKING:
    import pandas as pd

_ABOUT_AS_SOON = 1.25  # times the days of the quickest design
_MATCH_ROWS = 16


def _days(days: float) -> str:
    return "1 day" if days <= 1 else f"{math.ceil(days - 1e-9):,} days"


def _chance(share: float) -> str:
    """A simulation cannot show certainty."""
    return f"{min(share, 0.99):.0%}"


def _named(action: Any) -> str:
    return action if isinstance(action, str) else f"action {action}"


def _amount(number: float) -> str:
    """Simulation gives about three digits."""
    return format_number(float(f"{number:.3g}"))


@dataclass(frozen=True)
class Duration:
    """How long it takes to find one effect with 80% power. None stands for a figure that cannot be given.

    difference, lift: of the most promising action from the reference, and that as a share of the reference's mean.
    days_needed: for an even split with one test, by the normal approximation.
    days: the most that `design`, which may stop early, must be allowed. It is worked out for a pilot's own effect, and
        where `max_days` is too short.
    """

    difference: float
    lift: float | None
    days_needed: float | None
    design: str | None
    days: float | None

    @property
    def effect(self) -> str:
        amount = f"{'+' * (self.difference > 0)}{_amount(self.difference)}"
        return amount if self.lift is None else f"{amount} ({100 * self.lift:+.3g}%)"


@dataclass(frozen=True, repr=False, eq=False)
class Plan(Result):
    """The result of `plan`. `plan["toptwo"]` is one of its `designs`.

    values: each action's mean outcome, as simulated.
    pairwise_power: of one test at the horizon, in an even split, of each action against the `reference`.
    fitted: the world that was fitted to the log, if there is one.
    personalising: how much better the best action for each context is than the best single one.
    durations: how long the planned effect takes to find and, for a pilot's own effect, how long half of it takes.
    detectable: the lead that an even split with one test finds with 80% power by the last day.
    group: about how many visitors were drawn at once.
    """

    designs: Sequence[Design]
    actions: tuple[Any, ...]
    values: Array
    reference: int
    pairwise_power: Array
    fitted: FromLog | None
    personalising: float | None
    durations: Sequence[Duration]
    detectable: float
    group: int
    schedule: Schedule
    traffic_source: str  # "given", "pilot" or "default"
    settings: Mapping[str, Any]

    def __getitem__(self, design: str) -> Design:
        by_name = {each.design: each for each in self.designs}
        return by_name[check_choice("The design", design, by_name)]

    def __repr__(self) -> str:
        return f"Plan({self.recommendation})"

    @property
    def days_needed(self) -> float | None:
        """For 80% power in an even split with one test; None if no verdict would be true."""
        return self.durations[0].days_needed

    @property
    def _able(self) -> list[Design]:
        return [design for design in self.designs if design.power >= TARGET_POWER]

    @property
    def recommended(self) -> str:
        """Of the designs with 80% power that finish about as soon as any, the one that loses least.

        If none has that power, the one for which the plan gives more days, or else the one with the most power.
        """
        if not self._able:
            return self.durations[0].design or max(self.designs, key=lambda design: design.power).design
        soonest = min(design.median_days or 0.0 for design in self._able)
        prompt = [design for design in self._able if (design.median_days or 0.0) <= _ABOUT_AS_SOON * soonest]
        return min(prompt, key=lambda design: design.regret).design

    @property
    def launch(self) -> Launch | None:
        """The settings of the recommended design, with more days than `max_days` if it needs them."""
        days = self.settings["max days"]
        horizon = self.schedule.answered
        if not self._able:
            needed = self.days_needed if self.recommended == "ab_fixed" else self.durations[0].days
            if needed is None:
                return None
            days = max(math.ceil(needed), math.floor(days) + 1)
            horizon = int(days * self.schedule.per_day - self.schedule.delay)
        control = None if self.settings["control"] is None else self.actions[self.reference]
        options = {name: self.settings[name] for name in ("best", "margin", "sticky", "level")}
        return Launch(self.recommended, self.actions, days, horizon, control, **options)

    @property
    def _aim(self) -> str:
        """What a right verdict is."""
        reference = _named(self.actions[self.reference])
        effect = self.durations[0].effect
        if not self.settings["best"]:
            return f"show whether an action beats {reference}, where the largest difference is {effect},"
        if len(self.actions) > 2 or self.settings["margin"]:
            return f"reach the right verdict, where the best rival of {reference} differs from it by {effect},"
        return f"find a difference of {effect} from {reference}"

    @property
    def recommendation(self) -> str:
        best = self[self.recommended]
        name = f"{DESCRIPTIONS[best.design]} ({best.design})"
        allowed = _days(self.settings["max days"])
        launch = self.launch
        if self._able and best.design == "ab_fixed":
            return f"Run {name}, for {allowed}. Its chance to {self._aim} is {_chance(best.power)}."
        if self._able:
            return (
                f"Run {name}, for at most {allowed}. Its chance to {self._aim} is {_chance(best.power)}, and "
                f"it typically stops after {_days(best.median_days or 0.0)}."
            )
        most = max(design.power for design in self.designs)
        too_short = f"In {allowed}, the best chance of any design is {_chance(most)}."
        if launch is not None:
            chance = f"Its chance to {self._aim} then reaches {TARGET_POWER:.0%}."
            return f"Allow about {_days(launch.days)} for {name}. {chance} {too_short}"
        if self.days_needed is not None:
            return f"Allow about {_days(self.days_needed)} for an even split with one test. {too_short}"
        tie = "The best actions do not differ, so expect no winner. Give the lift that is worth finding (--lift)."
        if not self.detectable:
            return tie
        lead = f"a lead of {_amount(self.detectable)} with {TARGET_POWER:.0%} power"
        return f"{tie} In {allowed}, an even split with one test would find {lead}."

    def _further_advice(self) -> list[str]:
        sentences = []
        if not self.settings["best"] and self.fitted is None:
            control = _named(self.actions[self.reference])
            gains = self.values - self.values[self.reference]
            better = [action for action, gain in zip(self.actions, gains, strict=True) if gain > 0]
            if len(better) > 1:
                sentences.append(f"In this plan, these actions beat {control}: {listing(better)}.")
        if not self.settings["best"]:
            sentences.append("It is enough that one action surely beats the control. To find the best, use --best.")
        if len(self.durations) > 1 and self.days_needed is not None:
            whole, half = (_days(each.days or each.days_needed or 0.0) for each in self.durations)
            sentences.append(
                f"That rests on the pilot's own effect, which chance may have inflated. For {TARGET_POWER:.0%} power "
                f"it needs {whole}, and half of it needs {half}. Use --lift to plan for the lift that is worth finding."
            )
        traffic = f"{_amount(self.schedule.per_day)} decisions a day"
        if self.traffic_source == "pilot":
            sentences.append(f"The traffic is the pilot's: {traffic}.")
        elif self.traffic_source == "default":
            sentences.append(f"This supposes {traffic}. Give your own traffic with --per-day.")
        return sentences

    @property
    def effects(self) -> list[dict[str, Any]]:
        """Each action's difference from the reference: the log's interval, the simulated value, and a test's power."""
        rows = []
        for at, action in enumerate(self.actions):
            if at != self.reference:
                planned = self.values[at] - self.values[self.reference]
                power = self.pairwise_power[at]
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

    def _launch_sections(self) -> list[Section]:
        launch = self.launch
        if launch is None:
            return []
        when = "as often as you like" if launch.stops_early else f"once, after {launch.horizon:,} decisions"
        notes = [f"Run the command on the experiment's log {when}."]
        if launch.design == "ts_context":
            notes.append("Give each decision its context.")
        elif self.personalising is not None:
            notes.append(
                "This plan does not use the context. Context that predicts the reward brings a verdict sooner."
            )
        return [Section("To run it", verbatim=f"{launch.python}\n\n{launch.command}", notes=notes)]

    def _durations_section(self) -> Section:
        columns = ["effect", "with one test at the end"]
        rows = [[each.effect, _days(each.days_needed) if each.days_needed else None] for each in self.durations]
        if design := self.durations[0].design:
            columns.append(f"at most, with early stopping ({design})")
            for row, each in zip(rows, self.durations, strict=True):
                row.append(_days(each.days) if each.days else None)
        return Section(f"Days for {TARGET_POWER:.0%} power", Grid(columns, rows))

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
        return Section("Designs", Grid(columns, rows), notes=notes)

    def _actions_section(self) -> Section:
        columns = ["action", "mean", "difference", "power of one test", "difference in the log"]
        rows: list[list[object]] = []
        for at, (action, value) in enumerate(zip(self.actions, self.values.tolist(), strict=True)):
            compared = [value - self.values[self.reference], f"{self.pairwise_power[at]:.0%}", self._logged(at)]
            rows.append([action, value, *(["", "", ""] if at == self.reference else compared)])
        notes = [f"Differences are from {self.actions[self.reference]}. The test is of that pair, after an even split."]
        if self.fitted is None:
            columns = columns[:-1]
            rows = [row[:-1] for row in rows]
        if self.personalising is not None:
            gain = _amount(self.personalising) if self.personalising > 1e-6 * np.abs(self.values).max() else "nothing"
            caveat = " A log shows only part of what there is to gain." if self.fitted else ""
            notes.append(f"In this world, personalising gains {gain} a decision over the best single action.{caveat}")
        return Section("Actions", Grid(columns, rows), notes=notes)

    def _charts(self) -> list[Chart]:
        horizon = self.settings["max days"]
        points = []
        for each in self.designs:
            label = each.design + (" (no verdict)" if each.median_days is None else "")
            bounds = each.regret - 1.96 * each.regret_se, each.regret + 1.96 * each.regret_se
            chosen = each.design == self.recommended
            points.append(Point(label, each.median_days or horizon, each.regret, each.days_range, bounds, chosen))
        x_label = "days to a verdict: median, and the middle 80% of runs"
        names = [each.design for each in self.designs]
        return [
            ScatterChart("Time against regret", x_label, "regret by the horizon", points),
            BarChart(
                "Power", "share of runs with the right verdict", names, [round(each.power, 2) for each in self.designs]
            ),
            *(self.fitted.match.document().charts() if self.fitted else ()),
        ]

    def document(self) -> Document:
        sections = [*self._launch_sections(), self._designs_section()]
        if self.days_needed is not None:
            sections.append(self._durations_section())
        sections.append(self._actions_section())
        if self.fitted is not None:
            sections.append(self.fitted.match.section(_MATCH_ROWS))
        verdict = [self.recommendation, *self._further_advice()]
        state = State("settled", "Enough traffic") if self._able else State("doubt", "No verdict is likely in time")
        return Document("Experiment plan", verdict, self.warnings, sections, self._charts, self.settings, state)

    def to_dict(self) -> dict[str, Any]:
        return {
            "recommended": self.recommended,
            "recommendation": self.recommendation,
            "launch": None if self.launch is None else self.launch.to_dict(),
            "designs": [asdict(design) for design in self.designs],
            "actions": [{"action": a, "value": v} for a, v in zip(self.actions, self.values.tolist(), strict=True)],
            "effects": self.effects,
            "personalising": self.personalising,
            "days_needed": self.days_needed,
            "durations": [asdict(duration) for duration in self.durations],
            "detectable": self.detectable,
            "match": None if self.fitted is None else self.fitted.match.to_dict()["figures"],
            "group": self.group,
            "warnings": self.warnings,
            "settings": dict(self.settings),
        }

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame([asdict(design) for design in self.designs])
