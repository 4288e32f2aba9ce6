"""All the calls that change a live experiment: decisions, rewards, and here its actions and windows."""

import math
import time
from datetime import timedelta
from typing import Any

import numpy as np

from banditsim.data.labels import find_label, plain
from banditsim.errors import DuplicateError
from banditsim.online.engine.live_kernels import (
    LiveState,
)
from banditsim.online.estimators.base import NEVER
from banditsim.online.live import decisions as inputs
from banditsim.online.live.deciding import Deciding
from banditsim.online.live.engine import LiveEngine, Savepoint
from banditsim.online.live.observing import Observing
from banditsim.online.timing import check_window


def new_live_state(engine: LiveEngine, window: Any, default_reward: float | None) -> LiveState:
    window = window.astype("m8[us]").item() if isinstance(window, np.timedelta64) else window
    length = window.total_seconds() if isinstance(window, timedelta) else window
    check_window(length, default_reward, engine.config.bounds)
    engine.has_window = length is not None
    return LiveState(
        engine=engine.state,
        window=math.inf if length is None else length,
        by_clock=isinstance(window, timedelta),
        default_reward=math.nan if default_reward is None else default_reward,
    )


class Runner(Deciding, Observing):
    def add_action(self, label: Any, features: Any, allow_repeat: bool) -> None:
        engine, label = self.engine, plain(label)
        self.prepare()
        table = engine.action_features
        if not isinstance(label, str | int | float) or label not in engine.actions:
            label, table = inputs.action_labels([*engine.actions, label])[-1], inputs.with_action(table, features)
            self._change_actions(["add", label, table and inputs.last_row(table)])
            return
        place = engine.actions.index(label)
        if self.state.retired_at[place] != NEVER:
            raise DuplicateError(
                f"The action {label!r} was retired for good. Add it under a new name; for a pause, use available=."
            )
        again = None if features is None else inputs.with_action(table, features)
        if again is not None and not np.array_equal(again.values[place], again.values[-1], equal_nan=True):
            raise DuplicateError(f"There is already an action {label!r}, with other features. Choose a new name.")
        if not allow_repeat:
            raise DuplicateError(f"There is already an action {label!r}.")

    def retire_action(self, label: Any, allow_repeat: bool) -> None:
        self.prepare()
        if self.state.retired_at[place := find_label(self.engine.actions, label)] == NEVER:
            self._change_actions(["retire", place])
        elif not allow_repeat:
            raise DuplicateError(f"The action {label!r} is already retired.")

    def _change_actions(self, event: list[Any]) -> None:
        def change(savepoint: Savepoint) -> None:
            if event[0] == "add":
                savepoint.keep_models()
            self.apply_to_actions(*event)
            self._write(["actions", *event])

        self._close_windows(time.time())
        self._whole(change)

    def apply_to_actions(self, kind: str, action: Any, features: Any = None) -> None:
        if kind == "add":
            self.engine.add_action(action, inputs.with_action(self.engine.action_features, features))
        else:
            self.engine.retire_action(action)

    def flush(self, partial: str) -> None:
        """Close the windows that have ended, and bring the log's folder up to date, if this experiment writes there."""
        engine = self.engine
        if not self.refusal and (engine.folder is None or engine.folder.lock is not None):
            self._close_windows(time.time())
            engine.write_log(partial)
            if not engine.log.in_memory:
                engine.note_history()

    def replay_expiry(self, until: int | None) -> None:
        """Up to this step, or as a window of decisions has it."""
        if until is None:
            self._expire_after_deciding()
        else:
            self.live.due = min(int(until), self.state.decided)
            self._expire()
