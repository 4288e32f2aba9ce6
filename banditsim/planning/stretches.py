"""Runs that are simulated a stretch at a time, for designs to which all visitors are alike.

An agent's probabilities hold still within a stretch, so only the count of each action's rewards is drawn. The cost
hardly grows with the traffic.
"""

import math
from collections.abc import Callable

import numpy as np

from banditsim.agents.base import AgentLink
from banditsim.agents.clipping import Clipping
from banditsim.agents.loading import load_agent
from banditsim.agents.scores import find_greedy, new_scores
from banditsim.jit.calls import Fault, run_hook
from banditsim.planning.counts import CountedRuns, first_verdicts
from banditsim.planning.designs import FEWEST_RUNS, NO_VERDICT, Question, Runs, Schedule
from banditsim.planning.outcomes import Outcomes
from banditsim.stats.looks import SHORTEST_GAP, Counts
from banditsim.worlds.noise import Array

STRETCHES = 64  # their ends are then about as far apart as a monitor's looks near its horizon
_EARLY_GROWTH = 1.5  # the first stretches are shorter, since an agent and a model learn most in them
MOST_RUNS = 640  # a share of so many has a standard error below two points
_BUDGET = 2e7  # rows times series, for one design
_GROUP_CELLS = 2**18  # rows times series that are judged at once


def _stretch_ends(answered: int, batch: float) -> Counts:
    """Where updates are far apart, each of them ends a stretch."""
    gap = max(answered / STRETCHES, SHORTEST_GAP)
    if batch > gap:
        gap = batch / round(batch / gap)
    early = np.geomspace(SHORTEST_GAP, gap, math.ceil(abs(math.log(gap / SHORTEST_GAP, _EARLY_GROWTH))) + 1)
    ends = np.concatenate([early, np.arange(gap, answered, gap), [answered]])
    return np.unique(np.minimum(ends.round(), answered).astype(np.int64))


class _Learnt:
    """What each run's rewards come to after each number of stretches."""

    def __init__(self, outcomes: Outcomes, runs: int, stretches: int) -> None:
        self._outcomes = outcomes
        self._origin = outcomes.means.mean()
        self._sums = np.zeros((stretches + 1, 6, runs, len(outcomes.means)))

    def add(self, stretch: int, counts: Counts, probabilities: Array) -> None:
        values = self._outcomes.values - self._origin
        plays, total, squares = (np.einsum("rav,av->ra", counts, values**power) for power in range(3))
        weight = 1 / np.sqrt(probabilities)
        sums = [plays, total, squares, weight * plays, weight * weight * plays, weight * total]
        self._sums[stretch + 1] = self._sums[stretch] + sums

    def means(self, stretches: int) -> Array:
        """Each action has one more reward at the mean of all, as in the ridge model."""
        plays, total = self._sums[stretches, :2]
        overall = total.sum(axis=1, keepdims=True) / np.maximum(plays.sum(axis=1, keepdims=True), 1)
        return np.asarray(self._origin + (total + overall) / (plays + 1))

    def tallies(self, stretches: int) -> tuple[Array, Array]:
        """Each action's count, mean and scatter, and its weighted sums, as `TopTwo` keeps them."""
        plays, total, squares, *weighted = self._sums[stretches]
        mean = total / np.maximum(plays, 1)
        return np.stack([plays, mean, np.maximum(squares - total * mean, 0)], axis=-1), np.stack(weighted, axis=-1)


class _Agent:
    """A built-in agent, asked for its probabilities in many runs."""

    def __init__(self, name: str, count: int) -> None:
        self._agent = load_agent(name)
        self._scores = new_scores(count)
        self._link = AgentLink(self._scores, Fault(), tuple(range(count)), lambda: ((), np.empty(0)))
        self._agent.attach(self._link)
        self.clipping = Clipping.of(self._agent.clipping)

    def probabilities(self, learnt: _Learnt, stretches: int) -> Array:
        """With the greedy action's share, and before the floor."""
        scores = self._scores
        means = learnt.means(stretches)
        totals, weighted = learnt.tallies(stretches)
        plays, _, scatter = totals.transpose(2, 0, 1)
        widths = np.sqrt((scatter.sum(axis=1) / plays.sum(axis=1))[:, None] / (plays + 1))
        has_tallies = bool(self._agent.state())
        answers = np.empty(means.shape)
        for run in range(len(means)):
            if has_tallies:
                self._agent.load_state({"totals": totals[run], "weighted": weighted[run]})
            else:
                scores.means[:] = means[run]
                scores.widths[:] = widths[run]
                find_greedy(scores)
            run_hook(self._link.rule)
            answers[run] = scores.probabilities
        is_greedy = means == means.max(axis=1, keepdims=True)
        share = self.clipping.greedy_share
        return np.asarray((1 - share) * answers + share * is_greedy / is_greedy.sum(axis=1, keepdims=True))


def _draw(
    outcomes: Outcomes, name: str, ends: Counts, known: Counts, runs: int, rng: np.random.Generator
) -> tuple[CountedRuns, Array]:
    """`known` is how many stretches the agent has learnt before each. Also gives each run's means after each."""
    count = len(outcomes.means)
    agent = None if name == "ab" else _Agent(name, count)
    learnt = _Learnt(outcomes, runs, len(ends))
    wishes = np.full((runs, count), 1 / count)
    probabilities = np.full((runs, len(ends), count), 1 / count)
    counts = np.empty((runs, len(ends), *outcomes.values.shape), np.int64)
    for stretch, length in enumerate(np.diff(ends, prepend=0).tolist()):
        if agent is not None and known[stretch]:
            if known[stretch] > known[stretch - 1] and ends[known[stretch] - 1] >= agent.clipping.warmup_for(count):
                wishes = agent.probabilities(learnt, known[stretch])
            floor = min(agent.clipping.floor / math.sqrt(ends[stretch] - length / 2), 1.0)
            probabilities[:, stretch] = (1 - floor) * wishes + floor / count
        counts[:, stretch] = rng.multinomial(rng.multinomial(length, probabilities[:, stretch]), outcomes.odds)
        learnt.add(stretch, counts[:, stretch], probabilities[:, stretch])
    means = np.stack([learnt.means(stretches) for stretches in range(len(ends) + 1)], axis=1)
    return CountedRuns(ends, probabilities, means[:, :-1], counts), means[:, 1:]


def runs_by_stretch(
    outcomes: Outcomes,
    agent: str,
    schedule: Schedule,
    question: Question,
    *,
    replications: int | None,
    seed: int,
    most_runs: int = MOST_RUNS,
    tick: Callable[[float], None] = lambda share: None,
) -> Runs:
    """Run an agent until `Winner` stops it. Returning users and missing offers count as fewer independent rows."""
    count = len(outcomes.means)
    steps_per_row = outcomes.design_effect / max(count * outcomes.shares.min(), 1e-12)
    ends = _stretch_ends(max(round(schedule.answered / steps_per_row), 2), schedule.batch / steps_per_row)
    bounds = np.append(0, ends) * schedule.answered / ends[-1]  # of the stretches, in steps
    middles = (bounds[:-1] + bounds[1:]) / 2
    arrived = middles // schedule.batch * schedule.batch - schedule.delay
    known = np.minimum(middles.searchsorted(arrived), np.arange(len(ends)))

    cells = len(ends) * outcomes.values.size * count * (count + 1) // 2
    runs = replications or int(np.clip(_BUDGET // cells, FEWEST_RUNS, most_runs))
    rng = np.random.default_rng(seed)
    parts = []
    for first in range(0, runs, MOST_RUNS):
        drawn, means = _draw(outcomes, agent, ends, known, min(runs - first, MOST_RUNS), rng)
        size = max(_GROUP_CELLS // cells, 1)
        for start in range(0, len(means), size):
            some = drawn.take(slice(start, start + size))
            named, stretch = first_verdicts(some, outcomes, question)
            leader = means[start + np.arange(len(stretch)), stretch].argmax(axis=1)
            steps = _next_update(bounds[stretch + 1] + schedule.delay, schedule)
            parts.append((named, leader, steps, _regret_until(steps, some.probabilities, bounds, outcomes)))
            tick((first + start + len(named)) / runs)
    named, leader, steps, regret = map(np.concatenate, zip(*parts, strict=True))
    fallback = leader if question.control is None else question.control
    shipped = outcomes.shipped[np.where(named == NO_VERDICT, fallback, named)]
    return Runs(named, steps, regret + (outcomes.shipped.max() - shipped) * (schedule.horizon - steps), shipped)


def _next_update(steps: Array, schedule: Schedule) -> Array:
    return np.minimum(np.ceil(steps.round() / schedule.batch) * schedule.batch, schedule.horizon)


def _regret_until(steps: Array, probabilities: Array, bounds: Array, outcomes: Outcomes) -> Array:
    """The last stretch goes on while its rewards are awaited."""
    lengths = np.clip(steps[:, None] - bounds[:-1], 0, np.append(np.diff(bounds)[:-1], np.inf))
    return np.asarray(np.vecdot(lengths, probabilities @ (outcomes.shipped.max() - outcomes.shipped)))
