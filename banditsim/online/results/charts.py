"""An experiment's history as charts."""

import numpy as np

from banditsim.online.estimators.base import Figures
from banditsim.online.results.estimates import Estimates
from banditsim.report.document import BarChart, Chart, Line, LineChart

_POINTS = 600
_SPANS = 40
_SHORTEST_SPAN = 25
_MOST_BARS = 20


def intervals_over_time(status: Estimates, trace: Figures) -> LineChart:
    rules, step = status.engine.config.rules, trace["step"]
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
        marks={f"stop: {status.stopped}": stop.step} if (stop := status.verdict) else {},
    )


def action_values(status: Estimates) -> list[Chart]:
    arms = sorted((arm for arm in status.arms if arm.value is not None), key=lambda arm: -arm.count)[:_MOST_BARS]
    arms.sort(key=lambda arm: -status.sign * (arm.value or 0.0))
    columns = (np.array([getattr(arm, name) for arm in arms], dtype=float) for name in ("value", "lower", "upper"))
    label = "mean reward" if status.sign > 0 else "mean cost"
    return [BarChart("Always taking one action", label, [str(arm.action) for arm in arms], *columns)] if arms else []


def history(status: Estimates) -> list[Chart]:
    engine, state = status.engine, status.engine.state
    if not status.steps:
        return []
    order = np.argsort(-state.played, kind="stable")[: min(len(engine.actions or engine.items), _MOST_BARS)]
    labels = [str((engine.actions or engine.items.labels)[at]) for at in order]
    shares = state.played[order] / max(state.played.sum(), 1)
    by_action = [*action_values(status), BarChart("Actions played", "share of steps", labels, shares)]
    if engine.first_held:
        return by_action
    span, totals = max(-(-status.steps // _SPANS), _SHORTEST_SPAN), np.zeros((3, _SPANS))
    for chunk in (*engine.history.chunks, engine.chunk):
        rows, spans = chunk.decisions, np.arange(chunk.first, chunk.first + len(chunk)) // span
        for total, weights in zip(totals, (None, rows["action"] != rows["greedy"], rows["forced"]), strict=True):
            total += np.bincount(spans, weights, _SPANS)
    steps, explored, forced = totals[:, totals[0] > 0]
    lines = [Line("not greedy", steps.cumsum(), explored / steps)]
    if engine.chooses:
        lines.append(Line("forced", steps.cumsum(), forced / steps))
    looks = np.linspace(state.warmup + 1, max(state.settled, state.warmup + 1), _POINTS)
    trace = status.trace_at(
        np.unique(np.append(looks, max(status.verdict.step if status.verdict else 0, looks[0])).astype(np.int64))
    )
    exploration = LineChart("Exploration", "step", f"share of each {span:,} steps", lines)
    return [intervals_over_time(status, trace), exploration, *by_action]
