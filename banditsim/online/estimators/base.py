"""What an estimator is shown, and the class that every estimator extends."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.jit.calls import Fault, Hook, compiled_hook
from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.online.records import DecisionBuffer, has_reward
from banditsim.storage import Arrays

STOP_NAMES = ("", "futility", "success", "precision", "baseline", "", "winner", "no_winner", "guardrail", "drift")
RUNNING, FUTILITY, SUCCESS, PRECISION, BASELINE, CUSTOM, WINNER, NO_WINNER, GUARDRAIL, DRIFT = range(10)
NEVER = 2**62
UNIT_GROUPS = 512  # units are summed in this many groups, so that memory does not grow with them

Figures = dict[str, NDArray[Any]]


@struct
class Stopping(Struct):
    """The first monitor that fired."""

    derived = ("final",)

    final: int  # a stop ends the run, so no later score may move the bounds that it was based on
    fired: int
    decided: int  # decisions made by then
    settled: int  # and those settled
    bound: float
    threshold: float
    action: int  # that the stop is about, or -1
    metric: int


@struct
class LateRewards(Struct):
    """Rewards that came after their window, measured from what the figures took in their place."""

    count: int
    lags: float  # the decisions that settled between each one's decision and itself, times its square
    sums: Matrix  # for each action, and last for those whose action is no longer known: their sum and sum of squares


@struct
class Feed(Struct):
    """What every estimator is shown: it takes in the buffer's rows from its own cursor to `stop`."""

    buffer: DecisionBuffer
    stopping: Stopping
    late: LateRewards
    stop: int
    reading: int  # then write the reading
    watching: int  # the row has just settled, so monitors may fire
    unanswered: int  # while watching: decisions that got a default or were discarded
    learnt: int  # rewards that today's policy has learnt from
    parameters: float  # of the reward model
    warmup: int
    units_from: int  # the first step that had a unit
    played: Integers  # how often each action has been
    retired_at: Integers  # for each action, the step from which it is no longer offered, or NEVER
    error: float  # one less the confidence level
    low: float  # the declared range of rewards, or infinite
    high: float
    futility: float  # that monitor's threshold, or minus infinity
    betting_only: int
    sticky: int
    exact: int  # the greedy action's propensity is not from an exploration model


@inner(forceinline=True)
def new_rows(feed: Feed, cursor: int) -> tuple[int, int]:
    """The buffer's rows that an estimator has yet to take in."""
    return cursor - feed.buffer.first, feed.stop - feed.buffer.first


@inner(forceinline=True)
def is_scored(feed: Feed, row: int) -> bool:
    return has_reward(feed.buffer.decisions[np.uint64(row)]) and feed.buffer.first + row >= feed.warmup


@inner(forceinline=True)
def unit_group(feed: Feed, row: int) -> int:
    """The group in which the row is summed, or -1 before any row had a unit. A row without one is its own."""
    step, unit = feed.buffer.first + row, feed.buffer.decisions[np.uint64(row)].unit
    return -1 if step < feed.units_from else (unit if unit >= 0 else step) & (UNIT_GROUPS - 1)


@inner(forceinline=True)
def ordered_propensity(feed: Feed, row: int) -> float:
    """The propensity of the action that is greedy for the model that has learnt all earlier decisions."""
    decision = feed.buffer.decisions[np.uint64(row)]
    if decision.ordered_greedy == decision.greedy:
        return decision.greedy_propensity
    return feed.buffer.probabilities[row, decision.ordered_greedy]


@inner(forceinline=True)
def fire(feed: Feed, rule: int, bound: float, threshold: float) -> None:
    stopping = feed.stopping
    if not stopping.fired:
        stopping.fired, stopping.bound, stopping.threshold, stopping.settled = rule, bound, threshold, feed.stop


@inner()
def late_change(feed: Feed, action: int, sign: float) -> float:
    """How far late rewards could still move an action's mean up (sign 1) or down (sign -1); for -1, any action's.

    Recent decisions cannot have shown theirs yet. While the mean lag is a good part of the run's age, late rewards are
    still coming as fast as ever, and nothing limits them.
    """
    late, change, actions = feed.late, 0.0, len(feed.played)
    total = squares = decided = 0.0
    for other in range(actions + 1 if feed.unanswered else 0):
        total, squares = total + late.sums[other, 0], squares + late.sums[other, 1]
        decided += feed.played[other] if other < actions else 0
    if decided > 2 * feed.stop:  # no late reward has yet had as long again as its window
        return math.inf
    if squares == 0:
        return 0.0
    lag = late.lags / squares * (1 + 2 / math.sqrt(max(total * total / squares, 1.0)))
    matured = max(feed.stop - tuning.LATE_LAGS * lag, 0.0) / decided  # the share of decisions that have shown theirs
    for other in range(actions + 1):
        if late.sums[other, 1] > 0 and (action < 0 or other in (action, actions)):
            reach = sign * late.sums[other, 0] + math.sqrt(-2 * math.log(feed.error) * late.sums[other, 1])
            rows = feed.played[other if other < actions else action] if action >= 0 or other < actions else decided
            change = max(change, reach / (max(rows, 1) * matured))
    return change


@dataclass(frozen=True)
class Setting:
    """All that an estimator is built from."""

    feed: Feed
    fault: Fault
    level: float
    actions: tuple[Any, ...]
    metrics: tuple[str, ...]
    rules: Mapping[str, Any]  # the built-in monitors, by name
    to_log: Callable[..., Any]  # a chunk as a `Log`

    @property
    def groups(self) -> int:
        return 0 if self.feed.units_from == NEVER else UNIT_GROUPS

    def threshold(self, rule: str, name: str = "threshold") -> float:
        """NaN, which nothing passes, if that monitor is off."""
        return getattr(self.rules.get(rule), name, math.nan)


class OnlineEstimator:
    """Sums over settled decisions, and the figures that follow from them. It joins by one line in `registry.py`.

    `sums` is a struct with the fields `feed`, `cursor` and `reading`, and `update` is the function of it that takes in
    new rows. The step calls it after each row only while a monitor watches it. Otherwise it catches up when someone
    reads it, so a figure that nobody asks for costs nothing.
    """

    update: ClassVar[Callable[[Any], None]]

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.sums: Any = self.build()
        self.sums.feed = setting.feed
        self.hook = self.connect()

    def build(self) -> Struct:
        raise NotImplementedError

    def connect(self) -> Hook:
        return compiled_hook(type(self).update, self.sums)

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        """Named figures from readings along the last axis. Where `at_stop`, they must hold at any look."""
        raise NotImplementedError

    def state(self) -> Arrays:
        return self.sums.state()

    def load_state(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.sums.load_state(arrays)

    def take_over(self, earlier: "OnlineEstimator") -> None:
        """Go on from an estimator that had fewer actions, or no units. Each array only ever grows at its ends."""
        arrays, given = {name: np.array(array) for name, array in self.state().items()}, earlier.state()
        for name, array in arrays.items():
            shared = tuple(slice(min(sizes)) for sizes in zip(array.shape, given[name].shape, strict=True))
            array[shared] = given[name][shared]
        self.load_state(arrays)


def named(name: str, columns: Iterable[Any]) -> Figures:
    """A value, its standard error and its bounds under the names that figures have."""
    return dict(zip((name, f"{name}_se", f"{name}_lower", f"{name}_upper"), columns, strict=True))
