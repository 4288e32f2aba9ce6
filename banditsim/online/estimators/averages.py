"""Plain averages of one number a decision: the simpler estimates that `dream` is compared with, and users' own."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from banditsim.errors import InputError
from banditsim.jit.calls import Hook, python_hook
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.online.estimators.base import (
    Feed,
    Figures,
    OnlineEstimator,
    Setting,
    is_scored,
    named,
    new_rows,
    unit_group,
)
from banditsim.online.estimators.dream import greedy_score
from banditsim.online.estimators.readings import SIZE, Reading, write_reading
from banditsim.online.estimators.series import Outcomes, Series, add, new_outcomes, new_series, note_outcome

_BASELINES = ("reward", "ipw", "direct")


@struct
class AverageSums(Struct):
    derived = ("feed", "reading")

    feed: Feed
    cursor: int
    reading: Floats
    series: Series
    outcomes: Outcomes


def _new_sums(count: int, setting: Setting) -> AverageSums:
    return AverageSums(
        reading=np.zeros(count * SIZE), series=new_series(count, setting.groups), outcomes=new_outcomes()
    )


@inner()
def _finish(sums: AverageSums) -> None:
    sums.cursor = sums.feed.stop
    for index in range(len(sums.series.sums) if sums.feed.reading else 0):
        write_reading(sums.reading, index * SIZE, sums.feed, sums.series, index, sums.outcomes, 0.0)


def _update_baselines(sums: AverageSums) -> None:
    feed = sums.feed
    for row in range(*new_rows(feed, sums.cursor)):
        if is_scored(feed, row):
            decision, group = feed.buffer.decisions[np.uint64(row)], unit_group(feed, row)
            weight = greedy_score(decision, decision.greedy, decision.mean, decision.greedy_propensity)[1]
            for index, score in enumerate((decision.reward, weight * decision.reward, decision.mean)):
                add(sums.series, index, 1.0, score, 0.0, group)
            note_outcome(sums.outcomes, decision.reward, 0.0)
    _finish(sums)


class Baselines(OnlineEstimator):
    """The mean reward after the warm-up, inverse weighting, and the model alone."""

    update = _update_baselines

    def build(self) -> Struct:
        return _new_sums(len(_BASELINES), self.setting)

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        figures: Figures = {}
        for index, name in enumerate(_BASELINES):
            figures |= named(name, Reading.of(readings, index * SIZE).interval(self.setting.level, at_stop))
        return figures


class Estimator:
    """Subclass this and write `scores`. Its mean then stands beside `dream`, with an interval that allows for units.

    Pass it in `estimators=[...]`, and read it from the result's `estimates`.

    >>> class AlwaysFirst(Estimator):
    ...     def scores(self, log):
    ...         return (log.action_index == 0) * log.reward / log.propensity
    """

    @property
    def name(self) -> str:
        return type(self).__name__

    def scores(self, log: Any) -> ArrayLike:
        """One number for each row of a `Log` of scored decisions. Each must depend on its own row alone."""
        raise InputError(f"{self.name} must implement scores(log).")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@kernel()
def _add_scores(sums: AverageSums, scores: Floats) -> None:
    taken = 0
    for row in range(*new_rows(sums.feed, sums.cursor)):
        if is_scored(sums.feed, row):
            add(sums.series, 0, 1.0, scores[taken], 0.0, unit_group(sums.feed, row))
            note_outcome(sums.outcomes, scores[taken], 0.0)
            taken += 1
    _finish(sums)


class OwnAverage(OnlineEstimator):
    """A user's `Estimator`."""

    def __init__(self, given: Estimator, setting: Setting) -> None:
        self.given = given
        super().__init__(setting)

    def build(self) -> Struct:
        return _new_sums(1, self.setting)

    def connect(self) -> Hook:
        return python_hook(self._take_in, self.setting.fault)

    def _take_in(self) -> None:
        feed, scores = self.setting.feed, np.empty(0)
        log = self.setting.to_log(feed.buffer.chunk.between(max(self.sums.cursor, feed.warmup), feed.stop))
        if len(log):
            answer = self.given.scores(log)
            try:
                scores = np.array(answer, dtype=np.float64).reshape(len(log))
            except (TypeError, ValueError):
                scores = np.full(1, np.nan)
            if not np.isfinite(scores).all():
                raise InputError(
                    f"{self.given.name}.scores must return one finite number for each of {len(log):,} rows."
                )
        _add_scores(self.sums, scores)

    def figures(self, readings: Floats, at_stop: Any) -> Figures:
        reading = Reading.of(readings)._replace(low=-np.inf, high=np.inf)  # scores need not keep to the rewards' range
        return named(self.given.name, reading.interval(self.setting.level, at_stop))
