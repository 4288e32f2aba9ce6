"""A live experiment: ask for decisions, report rewards, and look at the intervals as often as you like."""

import math
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine import previews
from banditsim.online.engine.config import Config, ConfigOptions
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.schema import Schema
from banditsim.online.live import persistence
from banditsim.online.live.decisions import (
    Decision,
    Decisions,
    action_labels,
    availability,
    id_and_reward,
    ids_and_rewards,
    is_plain_number,
)
from banditsim.online.live.runner import Runner
from banditsim.online.live.windows import Window
from banditsim.online.records import PENDING
from banditsim.online.results.status import Status
from banditsim.outputs import atomic

if TYPE_CHECKING:
    from banditsim.data.log import Log


class Experiment(Status):
    """Safe to call from several threads. A call that is refused changes nothing.

    actions: labels, or how many there are.
    features: a count, names, or a dict from names to `float` or a list of categories. By default, what contexts bring.
    window: how long a reward may take: a number of later decisions, or a timedelta. After that the decision gets
        `default_reward` or, without one, is discarded.
    log: True keeps the log in memory, a folder keeps it on disk, and False keeps none.
    journal: a new file that gets every decision and reward before the call returns, for `recover`. With `sync`, it
        outlives a power cut too, and not only the process.
    warm_start: an earlier log for the model to learn from. Its rows do not enter the intervals.
    The other options are those of `ConfigOptions`.
    """

    def __init__(
        self,
        agent: Any = None,
        actions: int | Sequence[Any] = 2,
        *,
        features: Any = None,
        window: float | timedelta | None = None,
        default_reward: float | None = None,
        log: bool | str | Path = True,
        journal: str | Path | None = None,
        sync: bool = False,
        warm_start: "Log | None" = None,
        **options: Unpack[ConfigOptions],
    ) -> None:
        config, schema = Config.of(agent, **options), Schema.declared(features)
        log = False if log is None else log
        engine = Engine(
            config,
            action_labels(actions),
            schema.features,
            schema.has_missing,
            log=log,
            levels=schema.levels,
            live=True,
        )
        engine.log.claim()
        runner = Runner(engine, schema, Window(window, default_reward, config.bounds))
        if warm_start is not None:
            persistence.warm_start(runner, warm_start)
        self._take_over(persistence.with_journal(runner, journal, sync=sync))

    def _take_over(self, runner: Runner) -> Self:
        self._runner, self.engine, self._lock = runner, runner.engine, runner.engine.lock
        return self

    def decide(self, context: Any = None, available: Sequence[Any] | None = None) -> Decision:
        """Choose an action for a sequence of numbers or a dict of named values, from all actions or those listed."""
        with self._lock:
            return self._runner.decide(context, available)

    def decide_batch(self, contexts: Any, available: Sequence[Sequence[Any]] | None = None) -> Decisions:
        """`decide` for each row of an array, a data frame or a list. `available` has a list of actions for each."""
        with self._lock:
            return self._runner.decide_batch(contexts, available)

    def observe(self, id: int, reward: float) -> None:
        """Report a decision's reward, once, at any later time. One that comes after the window is ignored."""
        runner, outcome = self._runner, kernels.NOT_PENDING
        with self._lock:
            if runner.plain and type(id) is int and 0 <= id < 2**62 and is_plain_number(reward):
                outcome = runner.observe_one(runner.state, id, reward, False)
                if outcome == kernels.DONE:
                    return
            if outcome not in (kernels.LOOK_DUE, kernels.FAILED) and runner.accepts(
                *(pair := id_and_reward(id, reward))
            ):
                runner.settle(*pair)
            runner.after_rewards(self)

    def observe_batch(self, ids: ArrayLike, rewards: ArrayLike) -> None:
        """`observe` for each pair. If any is refused, none is taken."""
        with self._lock:
            self._runner.settle_all(*ids_and_rewards(ids, rewards))
            self._runner.after_rewards(self)

    def discard(self, id: int) -> None:
        """Give up on a decision's reward, so that it no longer holds the intervals back."""
        with self._lock:
            if self._runner.accepts(step := id_and_reward(id, 0)[0], 0.0, discarding=True):
                self._runner.settle(step, math.nan)
            self._runner.after_rewards(self)

    @property
    def pending_ids(self) -> list[int]:
        """The decisions that wait for a reward, oldest first."""
        with self._lock:
            page = self.engine.chunk
            return (page.first + np.flatnonzero(page.decisions["status"] == PENDING)).tolist()

    def probabilities(self, context: Any = None, available: Sequence[Any] | None = None) -> NDArray[np.float64]:
        """The probabilities that `decide` would draw from now. Nothing changes."""
        mask = None if available is None else availability(self._runner.places, available)
        with self._lock:
            return previews.look(
                self.engine, self._runner.schema, context, mask, kernels.PREVIEW
            ).state.scores.probabilities.copy()

    def _context_schema(self) -> Schema:
        return self._runner.schema

    @property
    def log(self) -> "Log":
        if self.engine.log.folder is None or not self.steps:
            return super().log
        with self._lock:
            self.flush()
            return self.engine.log.read(self.engine.to_log(self.engine.chunk), self.steps)

    def flush(self) -> None:
        """Write the latest decisions to the log's folder, if it has one."""
        with self._lock:
            self.engine.flush()

    def save(self, path: str | Path) -> None:
        """Write a checkpoint, atomically. It replaces an earlier checkpoint, but no other kind of file."""
        with self._lock, atomic(path, overwrite=persistence.may_replace(path)) as scratch, scratch.open("wb") as file:
            persistence.write(self._runner, file)

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        agent: Any = None,
        monitors: Sequence[Any] | None = None,
        log: str | Path | None = None,
        journal: str | Path | None = None,
        sync: bool = False,
    ) -> Self:
        """Go on exactly where a checkpoint was saved. Files hold no code, so give your own agent or monitors again.

        A log that was on disk is found by `log` if it has moved. `journal` starts a new one.
        """
        runner = persistence.read(path, path, agent=agent, monitors=monitors, log=log)
        return cls.__new__(cls)._take_over(persistence.with_journal(runner, journal, sync=sync))

    @classmethod
    def recover(
        cls,
        journal: str | Path,
        *,
        agent: Any = None,
        monitors: Sequence[Any] | None = None,
        log: str | Path | None = None,
        sync: bool = False,
    ) -> Self:
        """Rebuild an experiment from its journal, with every decision and reward it acknowledged, and go on."""
        return cls.__new__(cls)._take_over(persistence.recover(journal, sync, agent=agent, monitors=monitors, log=log))

    def close(self) -> None:
        """Flush the log and let go of the journal. The experiment can still be read."""
        with self._lock:
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
