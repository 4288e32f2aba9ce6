"""DREAM intervals and a verdict for an experiment that another system runs, from its log."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.agents.base import Agent
from banditsim.agents.clipping import Clipping
from banditsim.data.encoding import gaps_in
from banditsim.data.features import Context
from banditsim.data.labels import match_labels
from banditsim.data.log import Log
from banditsim.data.logs.reading import read_log
from banditsim.errors import InputError, check_number
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import Trial
from banditsim.online.engine.log_kernels import DISCARD, Logged, follow_rows, logged
from banditsim.online.results.status import Status

_SORTED_ROWS = 20
_THIN_SHARE = 0.02  # of rows that took the greedy action


class RidgeModel(Agent):
    """The reward model alone: the log's own system made the decisions."""


def context_of(log: Log, purpose: str) -> Context:
    """A log that has no column to spare has no context, and nobody needs asking."""
    if log.context is None and not log.spare_columns:
        return Context((), np.empty((len(log), 0)))
    return log.require_context(purpose)


def in_cost_terms(options: dict[str, Any], is_cost: bool) -> dict[str, Any]:
    """The engine maximises. With costs, ending up below a threshold is success, and above one futility."""
    if not is_cost:
        return options
    below, above, bounds = (options.get(name) for name in ("stop_below", "stop_above", "bounds"))
    return options | {
        "stop_below": None if above is None else -above,
        "stop_above": None if below is None else -below,
        "bounds": None if bounds is None else [-bound for bound in reversed(bounds)],
    }


def check_bounds(log: Log, design: Config) -> None:
    if design.bounds and len(log) and not design.bounds[0] <= log.reward.min() <= log.reward.max() <= design.bounds[1]:
        outcomes = -log.reward if log.is_cost else log.reward
        raise InputError(f"The log's outcomes run from {outcomes.min():g} to {outcomes.max():g}, outside the bounds.")


def _with_pending(log: Log) -> Logged:
    """All rows, with those that have no reward back in their places."""
    parts = [part for part in (log, log.pending_rows) if part is not None]
    rows = [logged(part, context_of(part, "Monitoring").values) for part in parts]
    if len(rows) == 1:
        return rows[0]
    order = np.argsort(np.concatenate([part.step for part in parts]), kind="stable")
    names = ("contexts", "actions", "rewards", "propensities")
    merged = {name: np.concatenate([getattr(part, name) for part in rows])[order] for name in names}
    tables = np.concatenate([part.probabilities for part in rows])
    return Logged(**merged, probabilities=tables[order] if len(tables) else tables)


def _is_sorted(outcomes: NDArray[np.float64]) -> bool:
    changes = np.diff(outcomes)
    return (changes > 0).any() != (changes < 0).any()


def _refuse_sorted(log: Log) -> None:
    """Randomised rows change action all the time. A file sorted by action would give a confident wrong answer."""
    counts = np.bincount(log.action_index)
    randomised = log.propensity is None or (1 - log.propensity).sum() > _SORTED_ROWS
    changes = np.count_nonzero(np.diff(log.action_index))
    if randomised and np.count_nonzero(counts > _SORTED_ROWS) > 1 and changes < np.count_nonzero(counts):
        raise InputError(
            "The log's rows are grouped by action, so they are not in the order of decision. Name a time column with "
            "--time (time=), or use evaluate, which needs no order."
        )


class LogMonitor(Status):
    """Follows a log in order, and scores the greedy policy of a linear model fitted to the rows before each one.

    warmup: first rows, which only train the model. By default 30, or 5 for each action if that is more.
    half_life: forget old rows in the model.
    default_reward, discard_pending: what to do with rows that have no reward. By default they hold back later rows.
    growing: more rows will come through `extend`, so a baseline action need not have appeared yet.
    The other options are those of `ConfigOptions`. Without propensities, `exploration` must name a model.
    """

    title = "Monitor"

    def __init__(
        self,
        log: Log,
        *,
        warmup: int | None = None,
        half_life: float | None = None,
        default_reward: float | None = None,
        discard_pending: bool = False,
        growing: bool = False,
        **options: Unpack[ConfigOptions],
    ) -> None:
        self.sign, self._notes, self._growing = -1 if log.is_cost else 1, log.notes, growing
        if len(log) > 2 * _SORTED_ROWS and _is_sorted(log.reward):
            self._notes += (
                "The outcomes only ever move one way. If the file was sorted by them, no figure here holds.",
            )
        model = RidgeModel(half_life=half_life, clipping=Clipping(warmup=warmup))
        self._design = design = Config.of(model, **in_cost_terms(dict(options), log.is_cost))
        if log.propensity is None and (design.exploration == "exact" or "baseline" in design.rules):
            raise InputError("The log has no propensities. Name them, or an exploration model and no baseline.")
        if design.variance == "published" and design.exploration == "exact":
            raise InputError("The published variance needs an exploration model, such as exploration='share'.")
        if default_reward is not None and discard_pending:
            raise InputError("Rows without a reward can get a default or be discarded, not both.")
        self._silence = DISCARD if discard_pending else np.nan
        if default_reward is not None:
            self._silence = self.sign * check_number("default_reward", default_reward)
        _refuse_sorted(log)
        self._pieces: list[Logged] = []
        self._start(log)
        self.extend(log)

    def _start(self, log: Log) -> None:
        features = context_of(log, "Monitoring").features
        design, baseline = self._design, self._design.rules.get("baseline")
        if self._growing and baseline is not None and match_labels(log.actions, [baseline.action])[0] < 0:
            design = replace(design, rules={name: rule for name, rule in design.rules.items() if rule is not baseline})
        self._trial = Trial(design, log.actions, features, [False] * len(features), chooses=False)
        self._latest = np.zeros(len(log.actions))

    def extend(self, log: Log) -> None:
        """Take in the next rows. Their actions and categories must continue the lists of the earlier ones."""
        check_bounds(log, self._design)
        rows = _with_pending(log)
        size = (self.steps + len(rows.actions)) * self._trial.row_bytes
        limits.check_limit("Bytes in the monitored log", size, limits.LOG_BYTES, "Use fewer context columns or rows.")
        self._pieces.append(rows)
        again = log.actions != self.actions  # a new action changes every earlier greedy choice
        if again:
            self._start(log)
            for piece in self._pieces[:-1]:
                piece.probabilities = np.empty((0, 0))  # they lack the new action's column
        features = context_of(log, "Monitoring").features
        for piece in self._pieces if again else [rows]:
            gaps = gaps_in(Context(features, piece.contexts))
            self._trial.widen(
                features, [old or new for old, new in zip(self._trial.has_missing, gaps, strict=True)], {}
            )
            self._follow(piece)

    def _follow(self, rows: Logged) -> None:
        trial, row, rewards = self._trial, 0, rows.rewards
        rows.latest, rows.rewards = self._latest, np.where(np.isnan(rewards), self._silence, rewards)
        trial.engine.defaulted += int(np.isnan(rewards).sum() * np.isfinite(self._silence))
        while row < len(rewards):
            room = trial.make_room(max(len(rewards) - row, 4096))
            row = follow_rows(trial.engine, rows, row, min(row + room, len(rewards)))
            trial.raise_failure()
            trial.consult_monitors(self)
        rows.rewards = rewards

    @property
    def warnings(self) -> list[str]:
        found, tally = [*self._notes, *super().warnings], self._trial.engine.tally
        if self._design.exploration != "exact":
            found.append(
                "The chance of a greedy decision is modelled, not logged. The intervals hold if that model or the "
                "linear reward model is right, and only if the context holds all that the log's system acted on."
            )
        if self._design.rules.keys() - self._trial.design.rules.keys():
            found.append(f"The baseline action {self._design.rules['baseline'].action} has not appeared in the log.")
        if self.supported and tally.count >= 50 and tally.matched < _THIN_SHARE * tally.count:
            found.append(f"Only {tally.matched:,} of {tally.count:,} scored rows took the greedy action.")
        return found


def monitor_log(log: Any, **options: Any) -> LogMonitor:
    """The intervals and verdict after the last row of a `Log` or file. The options are those of `LogMonitor`."""
    return LogMonitor(read_log(log, need_propensity=False, allow_pending=True), **options)
