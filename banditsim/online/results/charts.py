"""An experiment's charts: its actions, its policy over time, and how it explored."""

import numpy as np

from banditsim.interval import Interval
from banditsim.online.estimators.base import Figures
from banditsim.online.results.arms import Arm
from banditsim.online.results.summary import ROWS_ON_SCREEN, Summary, name_of
from banditsim.report.document import BarChart, Chart, Line, LineChart

POLICY_TITLE = "Value of the learnt policy"
_POINTS = 300
_SPANS = 40
_SHORTEST_SPAN = 25


def charts(summary: Summary, trace: Figures | None) -> list[Chart]:
    """The one that supports the verdict comes first. Without the `trace`, the policy's history is left out."""
    if not summary.status.steps:
        return []
    actions = _actions(summary)
    policy = [] if trace is None or not summary.status.scored else [_policy(summary, trace)]
    if summary.leads_with_actions:
        return [*actions, _shares(summary), *policy, *_exploration(summary)]
    return [*policy, *actions, _shares(summary), *_exploration(summary)]


def charted_steps(summary: Summary) -> np.ndarray:
    """Even ones after the warm-up, and that of the stop."""
    first = summary.engine.state.warmup + 1
    steps = np.linspace(first, max(summary.engine.settled, first), _POINTS).astype(np.int64)
    return np.union1d(steps, [max(summary.stop.step, first) if summary.stop else first])


def _policy(summary: Summary, trace: Figures) -> LineChart:
    rules = summary.rules
    step = trace["step"]
    scale = summary.outcome.scale
    lines = [
        Line(words, step, scale * trace[name], scale * trace[f"{name}_lower"], scale * trace[f"{name}_upper"])
        for name, words in (("current", "lately"), ("dream", "whole run so far"))
    ]
    levels = {}
    if "futility" in rules:
        lines.append(Line("best in reach, by the model", step, scale * trace["ceiling"], dashed=True))
        levels["give up past this"] = scale * summary.sign * rules["futility"].threshold
    if "success" in rules:
        sure = trace["sequence_lower" if summary.sign > 0 else "sequence_upper"]
        lines.append(Line("surely reached", step, scale * sure, dashed=True))
        levels["target"] = scale * summary.sign * rules["success"].threshold
    return LineChart(
        f"{POLICY_TITLE}, with {100 * summary.level:g}% intervals",
        "Decisions",
        summary.outcome.axis(),
        lines,
        levels=levels,
        marks={} if summary.stop is None else {"verdict": summary.stop.step},
    )


def _bar(summary: Summary, arm: Arm) -> Interval:
    """The whiskers are those of the difference, so one that clears the reference's line is a sure difference."""
    if summary.reference is None or summary.reference.value is None or not summary.is_compared(arm):
        return Interval(summary.adjusted(arm) if summary.shows_adjusted else arm.observed)
    base = summary.reference.value
    lower, upper = (None if bound is None else base + bound for bound in (arm.difference.lower, arm.difference.upper))
    return Interval(summary.adjusted(arm), None, lower, upper)


def _actions(summary: Summary) -> list[Chart]:
    arms = [arm for arm in summary.ranked[:ROWS_ON_SCREEN] if _bar(summary, arm).value is not None]
    if len(arms) < 2:
        return []
    outcome = summary.arm_outcome
    bars = [_bar(summary, arm) for arm in arms]
    title = "Each action"
    marks = {}
    if summary.reference is not None and summary.reference.value is not None and summary.compared:
        title += f". A whisker clear of the line is a sure difference from {name_of(summary.reference.action)}"
        marks = {"": outcome.scale * summary.reference.value}
    values, lower, upper = outcome.columns(bars)
    labels = [summary.label(arm) for arm in arms]
    texts = [outcome.number(bar.value, summary.error) for bar in bars]
    return [BarChart(title, outcome.axis(), labels, values, lower, upper, marks=marks, texts=texts)]


def _shares(summary: Summary) -> BarChart:
    engine = summary.status.acting_engine
    names = engine.actions or engine.items.labels
    played = engine.state.played[: len(names)]
    order = np.argsort(-played, kind="stable")[:ROWS_ON_SCREEN]
    shares = 100 * played[order] / max(played.sum(), 1)
    title = "Actions played" if len(names) <= ROWS_ON_SCREEN else f"Actions played most, of {len(names):,}"
    labels = [str(names[place]) for place in order]
    return BarChart(title, "Share of decisions (%)", labels, shares, texts=[f"{share:.1f}%" for share in shares])


def _exploration(summary: Summary) -> list[Chart]:
    """It needs every row, and says nothing of a split that was fixed."""
    engine = summary.status.acting_engine
    if not engine.has_all_rows or engine.agent.fixed_shares or (summary.leads_with_actions and not engine.chooses):
        return []
    width = max(-(-engine.state.decided // _SPANS), _SHORTEST_SPAN)
    counts = np.zeros(_SPANS)
    explored = np.zeros(_SPANS)
    buffer = engine.chunk
    for chunk in (*engine.history.chunks_before(buffer), buffer):
        spans = np.arange(chunk.first, chunk.first + len(chunk)) // width
        counts += np.bincount(spans, minlength=_SPANS)
        explored += np.bincount(spans, chunk.decisions["action"] != chunk.decisions["greedy"], _SPANS)
    used = counts > 0
    line = Line("", counts[used].cumsum(), 100 * explored[used] / counts[used])
    return [LineChart("Exploration: decisions that did not follow the learnt policy", "Decisions", "Share (%)", [line])]
