"""An experiment's history as charts."""

from typing import TYPE_CHECKING

import numpy as np

from banditsim.online.engine.engine import Trial
from banditsim.online.results.trace import whole_trace
from banditsim.report.document import BarChart, Chart, Line, LineChart

if TYPE_CHECKING:
    from banditsim.online.results.status import Status

_POINTS = 600
_SPANS = 40
_SHORTEST_SPAN = 25


def _intervals(status: "Status", trial: Trial) -> LineChart:
    rules, stop = trial.design.rules, status.stopped
    marks = {f"stop: {stop}": trial.engine.watch.fired_on} if stop else {}
    steps = np.linspace(trial.engine.warmup + 1, max(trial.engine.settled, trial.engine.warmup + 1), _POINTS)
    trace = whole_trace(trial, status.sign, np.unique(np.append(steps, list(marks.values())).astype(np.int64)))
    step = trace["step"]
    lines = [
        Line(name, step, trace[name], trace[f"{name}_lower"], trace[f"{name}_upper"]) for name in ("current", "dream")
    ]
    if "futility" in rules:
        lines.append(Line("ceiling", step, trace["ceiling"], dashed=True))
    if "success" in rules:
        sure = trace["sequence_lower" if status.sign > 0 else "sequence_upper"]
        lines.append(Line("surely reached", step, sure, dashed=True))
    return LineChart(
        f"Value of the greedy policy, with {status.level * 100:g}% intervals",
        "step",
        "mean reward" if status.sign > 0 else "mean cost",
        lines,
        levels={name: status.sign * rules[name].threshold for name in ("futility", "success") if name in rules},
        marks=marks,
    )


def of_trial(status: "Status", trial: Trial) -> list[Chart]:
    if not status.steps or (trial.engine.base and not trial.archive.in_memory):
        return []
    span = max(-(-status.steps // _SPANS), _SHORTEST_SPAN)
    totals, played = np.zeros((3, _SPANS)), np.zeros(len(trial.actions))
    for page in trial.pages():
        rows, spans = page.decisions, np.arange(page.first, page.first + len(page)) // span
        for total, weights in zip(totals, (None, rows["action"] != rows["greedy"], rows["forced"]), strict=True):
            total += np.bincount(spans, weights, _SPANS)
        played += np.bincount(rows["action"], minlength=len(played))
    steps, explored, forced = totals[:, totals[0] > 0]
    lines = [Line("not greedy", steps.cumsum(), explored / steps)]
    if trial.chooses:
        lines.append(Line("forced", steps.cumsum(), forced / steps))
    order = np.argsort(-played, kind="stable")
    return [
        _intervals(status, trial),
        LineChart("Exploration", "step", f"share of each {span:,} steps", lines),
        BarChart(
            "Actions played", "share of steps", [str(trial.actions[i]) for i in order], played[order] / status.steps
        ),
    ]
