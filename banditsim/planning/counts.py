"""The monitor's verdicts on runs that are given as counts: how often each action had each reward in each stretch.

One row stands for all the decisions of a stretch that had one action and one reward. The estimators and the rule are
those of a running experiment. Only their sums differ, in counting each row as often as it came.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.logs.base import DISCARDED
from banditsim.online.estimators.base import Setting
from banditsim.online.estimators.block import Block
from banditsim.online.estimators.inference import Inference, Reading
from banditsim.online.records import Layout, LogChunk
from banditsim.planning.designs import NO_VERDICT, Question
from banditsim.planning.outcomes import Outcomes
from banditsim.stats.looks import Counts
from banditsim.stats.running import Running
from banditsim.worlds.noise import Array


@dataclass(frozen=True)
class CountedRuns:
    """Tables have the runs along their first axis, then the stretches, the actions and the rewards."""

    ends: Counts  # the decisions up to the end of each stretch
    probabilities: Array
    means: Array  # of the earlier stretches' rewards, which is all that a model without context learns
    counts: NDArray[np.int64]

    def take(self, runs: slice) -> "CountedRuns":
        return CountedRuns(self.ends, self.probabilities[runs], self.means[runs], self.counts[runs])


class _CountingRunning(Running):
    def __init__(self, runs: CountedRuns) -> None:
        super().__init__({}, 0, runs.ends)
        self._counts = runs.counts.reshape(*runs.counts.shape[:2], -1).astype(np.float64)
        self.rows = self._counts[0].size
        self.starts = np.arange(0, self.rows, self._counts.shape[-1])

    def segments(self, terms: NDArray[Any]) -> Array:
        by_stretch = terms.reshape(*terms.shape[:-1], *self._counts.shape[1:])
        return np.asarray(np.einsum("...c,...c->...", by_stretch, self._counts))


def _block(runs: CountedRuns, outcomes: Outcomes, setting: Setting) -> Block:
    shape = runs.counts.shape
    blank = LogChunk.blank(0, runs.counts.size, Layout(features=0, slots=setting.actions, metrics=0))
    chunk = LogChunk(0, *(table.reshape(*shape, *table.shape[1:]) for table in blank.tables.values()))
    chunk.probabilities[...] = runs.probabilities[:, :, None, None]
    chunk.predictions[...] = runs.means[:, :, None, None]
    decisions = chunk.decisions
    decisions["action"] = np.arange(setting.actions)[:, None]
    decisions["reward"] = np.where(runs.counts > 0, outcomes.values, np.nan)
    decisions["status"][runs.counts == 0] = DISCARDED
    decisions["unit"] = -1
    decisions["played_mean"] = runs.means[..., None]
    decisions["greedy_mean"] = runs.means.max(axis=-1)[..., None, None]
    decisions["greedy_propensity"] = 1.0  # no figure of a comparison of actions uses it
    rows = shape[0], runs.counts[0].size
    block = Block(LogChunk(0, *(table.reshape(*rows, *table.shape[4:]) for table in chunk.tables.values())), setting)
    block.steps = np.repeat(runs.ends - 1, outcomes.values.size)
    return block


def first_verdicts(runs: CountedRuns, outcomes: Outcomes, question: Question) -> tuple[Counts, Counts]:
    """For each run, the action that `Winner` names or `NO_VERDICT`, and the stretch after which the run stops."""
    count = len(outcomes.means)
    low, high = outcomes.bounds or (-np.inf, np.inf)
    rules = {"winner": question.monitor(range(count), int(runs.ends[-1]))}
    named = {} if question.control is None else {"control": question.control}
    origin = float(outcomes.means.mean())
    setting = Setting(
        count, question.level, low, high, rescale=False, origin=origin, first_rewarded=0, rules=rules, named=named
    )
    estimators = Inference(rules, ()).estimators
    running = _CountingRunning(runs)
    block = _block(runs, outcomes, setting)
    with np.errstate(all="ignore"):
        for name in (*estimators["pairs"].needs, "pairs"):
            estimators[name].add(block, running, setting)
        claims = list(Reading(running, setting, estimators).rules.claims())
    verdicts = np.full(runs.counts.shape[:2], NO_VERDICT)
    for claim in reversed(claims):
        if claim.monitor != "horizon":
            action = named["control"] if claim.monitor == "no_winner" else claim.action
            verdicts = np.where(claim.holds, action, verdicts)
    is_over = verdicts != NO_VERDICT
    is_over[:, -1] = True
    stretch = is_over.argmax(axis=1)
    return verdicts[np.arange(len(stretch)), stretch], stretch
