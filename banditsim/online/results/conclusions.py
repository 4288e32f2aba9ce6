"""What follows from an experiment's figures: its winner, its stop, and whether they still stand."""

from dataclasses import replace
from typing import Any

import numpy as np

from banditsim.online.estimators.rules import WATCHED_BY, Rules, Stop
from banditsim.online.results.estimates import Estimates
from banditsim.stats.plays import FailedCheck


class Conclusions(Estimates):
    def _rules(self, *names: str) -> Rules:
        return self.engine.reading(self._with_gate(["outcomes", *names])).rules

    @property
    def beats_control(self) -> list[Any]:
        """The actions that surely beat the control of a `Winner` monitor, at any look."""
        with self._lock, np.errstate(all="ignore"):
            if self.control is None or len(self.actions) < 2 or self.context_failures:
                return []
            beats = self._rules("pairs").beats_control()[:, -1]
            named = self.winner if self.stopped == "winner" else None
            return [action for action, is_sure in zip(self.actions, beats, strict=True) if is_sure or action == named]

    @property
    def winner(self) -> Any:
        """The action that a `Winner` monitor named, or else the one that is surely the best, at any look; or None.

        An action that breaks a guardrail is no winner, and nor is one that later rows have shown to be worse.
        """
        with self._lock, np.errstate(all="ignore"):
            stop = self.standing_stop
            if stop is not None and stop.monitor == "winner":
                return None if self.contradicted else self.actions[stop.action]
            if self.context_failures or not self.engine.compared_actions or (stop and stop.monitor == "no_winner"):
                return None
            rules = self._rules("pairs")
            best = np.flatnonzero(rules.surely_best()).tolist() if "pair" in rules.figures("pairs") else []
            if not best or (stop is not None and stop.monitor == "guardrail" and stop.action in (None, best[0])):
                return None
            return self.actions[best[0]]

    @property
    def failed_checks(self) -> list[FailedCheck]:
        """The checks of the design that the decisions fail. There is then no verdict, and no bound."""
        with self._lock, np.errstate(all="ignore"):
            labels = self.actions if self.engine.compared_actions else ()
            found = self._rules().gate.failed_checks(labels)
            strongest = min([*found, *self.context_failures], key=lambda check: check.p_value, default=None)
            return [] if strongest is None else [strongest]

    @property
    def gate_cautions(self) -> list[str]:
        """Sentences on the rewards that are late or missing."""
        with self._lock:
            return self._rules().gate.cautions()

    @property
    def is_verdict_held(self) -> bool:
        """Whether the intervals alone would give a verdict, which late or missing rewards could still reverse."""
        with self._lock, np.errstate(all="ignore"):
            gate = self._rules().gate
            if not (gate.may_shift or gate.waits[-1]) or self.stopped not in (None, "horizon"):
                return False
            watched = [name for name in ("success", "futility", "baseline") if name in self.engine.config.rules]
            rules = self._rules(*(WATCHED_BY[name] for name in watched), "pairs")
            excesses = [getattr(rules, name)() for name in watched]
            if any(((each.least > 0) & ~(each.is_sure & rules.is_open)).any() for each in excesses):
                return True
            pairs = rules.figures("pairs")
            if "pair" not in pairs or self.winner is not None or (watched and "winner" not in self.engine.config.rules):
                return False
            contends = pairs["contends"][:, -1]
            beaten = (pairs["pair_lower"][contends][:, contends, -1] > 0).sum(axis=1)
            return bool(len(beaten) > 1 and beaten.max() == len(beaten) - 1)

    def _behind(self, stop: Stop) -> list[str]:
        """The estimators that a verdict rests on."""
        monitor = stop.monitor.removeprefix("no_")
        return [WATCHED_BY[monitor]] if monitor in WATCHED_BY and stop.bound is not None else []

    @property
    def standing_stop(self) -> Stop | None:
        """The engine's stop, unless the gate has since withdrawn it."""
        with self._lock:
            self.engine.watch()
            stop = self.engine.inference.stop
            if stop is None or not self._with_gate([]):
                return stop
            with np.errstate(all="ignore"):
                return (
                    None if self._rules(*self._behind(stop)).is_withdrawn(stop, bool(self.context_failures)) else stop
                )

    @property
    def stopped(self) -> str | None:
        """The name of the first monitor that fired, or "guardrail" once one has broken.

        It is None again if the decisions come to fail a check, or if late or missing rewards now reverse the verdict.
        """
        stop = self.standing_stop
        return None if stop is None else stop.monitor

    @property
    def contradicted(self) -> bool:
        """Whether the decisions since the stop point the other way."""
        with self._lock, np.errstate(all="ignore"):
            stop = self.standing_stop
            if stop is None or stop.step >= self.engine.settled or not self._behind(stop):
                return False
            if any(map(self.engine.inference.since.get, self._behind(stop))):  # they lack the verdict's own rows
                return False
            return self._rules(*self._behind(stop), "lately").is_contradicted(stop)

    @property
    def verdict(self) -> Stop | None:
        stop = self.standing_stop
        if stop is None:
            return None
        if stop.monitor in ("futility", "success") and stop.bound is not None and stop.threshold is not None:
            return replace(stop, bound=self.sign * stop.bound, threshold=self.sign * stop.threshold)
        return stop if stop.action is None else replace(stop, action=self.actions[stop.action])
