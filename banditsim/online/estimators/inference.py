"""An experiment's totals, kept at the latest look and brought up to date whenever a figure is read.

Totals are stored only at looks. A reading adds the rows since then to a copy, so it changes nothing, and no figure
depends on when or how often anyone has looked.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from banditsim.errors import InputError
from banditsim.online.estimators.averages import Estimator, own_average
from banditsim.online.estimators.base import Figures, OnlineEstimator, Setting
from banditsim.online.estimators.block import Block, FirstVisits
from banditsim.online.estimators.dream import PUBLISHED
from banditsim.online.estimators.gains import GAIN
from banditsim.online.estimators.guardrails import guardrail
from banditsim.online.estimators.registry import ESTIMATORS
from banditsim.online.estimators.rules import WATCHED_BY, Rules, Stop, horizons
from banditsim.online.records import NEVER
from banditsim.stats.looks import Counts, last_look, looks_between, next_look
from banditsim.stats.running import UNIT_GROUPS, Running, State

_BLOCK_CELLS = 2**17  # rows times actions, so that a block's tables stay in the processor's cache
_TOTAL_CELLS = 2**20  # series times ends


class Source(Protocol):
    """Where the rows come from."""

    @property
    def has_units(self) -> bool: ...
    @property
    def settled(self) -> int: ...
    def setting(self) -> Setting: ...
    def block(
        self, start: int, stop: int, setting: Setting, first_visits: FirstVisits, is_last: bool = False
    ) -> Block: ...


class Reading:
    """The totals at some ends, and the figures that follow from them, each worked out once."""

    def __init__(self, running: Running, setting: Setting, estimators: dict[str, OnlineEstimator]) -> None:
        self.running = running
        self.setting = setting
        self._estimators = estimators
        self._figures: dict[str, Figures] = {}

    def figures(self, name: str) -> Figures:
        if name not in self._figures:
            with np.errstate(all="ignore"):
                self._figures[name] = self._estimators[name].figures(self.running, self.setting)
        return self._figures[name]

    @property
    def rules(self) -> Rules:
        return Rules(self.running, self.setting, self.figures)


class Inference:
    """`wanted` names the estimators that may be read once rows have been dropped; by default, all."""

    def __init__(
        self,
        rules: dict[str, Any],
        own: Sequence[Estimator],
        *,
        published: bool = False,
        wanted: Iterable[str] | None = None,
    ) -> None:
        self.rules = rules
        self.estimators = dict(ESTIMATORS)
        self._keys: dict[str, str] = {}  # what the totals' names start with, where that is not the estimator's name
        if published:
            self.estimators["published"] = PUBLISHED
        if "baseline" in rules:
            self.estimators["gain"] = GAIN
        if "drift" in rules:
            from banditsim.online.estimators.drift import DRIFT

            self.estimators["drift"] = DRIFT
        self.guardrails = [name for name in rules if name.startswith("guardrail")]
        for place, name in enumerate(self.guardrails):
            self._keys[name] = f"guardrail{place}"
            self.estimators[name] = guardrail(self._keys[name], rules[name])
        for place, given in enumerate(own):
            if not isinstance(given.name, str) or given.name in self.estimators:
                raise InputError(f"Each estimator needs a name of its own, and {given.name!r} is not one.")
            self._keys[given.name] = f"own{place}"
            self.estimators[given.name] = own_average(self._keys[given.name], copy.deepcopy(given))
        self.wanted = list(self.estimators if wanted is None else wanted)
        self.horizons = horizons(rules)
        self.first_visits = FirstVisits()
        self.totals: dict[str, tuple[int, State]] = {}  # by estimator: the look that they stand at, and the totals
        self.start = 0  # the first row that an estimator without totals takes in
        self.since: dict[str, int] = {}  # the first row in the totals of those that lack the earliest
        self.judged = 0  # the latest look at which the monitors were judged
        self.due = 0  # no monitor can fire before so many decisions are settled
        self.stop: Stop | None = None  # its action is a position
        self._latest: tuple[Any, set[str], Reading] | None = None

    def key(self, name: str) -> str:
        return self._keys.get(name, name)

    def with_needs(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(each for name in names for each in (*self.estimators[name].needs, name)))

    def watched(self) -> list[str]:
        """The estimators behind the monitors that could still change the verdict."""
        if self.stop is not None and (self.stop.monitor == "guardrail" or not self.guardrails):
            return []
        others = [WATCHED_BY[name] for name in self.rules if name in WATCHED_BY and self.stop is None]
        return self.with_needs(["outcomes", "gate", *self.guardrails, *others]) if self.rules else []

    def cursor(self, name: str) -> int:
        return self.totals[name][0] if name in self.totals else self.start

    def looks(self, after: int, until: int) -> Counts:
        """Those of the schedule, and the horizons."""
        looks = looks_between(after, until)
        extra = [horizon for horizon in self.horizons if after < horizon <= until]
        return np.union1d(looks, extra) if extra else looks

    def next_verdict_at(self) -> int:
        """The count of settled decisions at which a monitor could next fire."""
        if not self.watched():
            return NEVER
        return min([next_look(self.judged), *(horizon for horizon in self.horizons if horizon > self.judged)])

    def last_look(self, settled: int) -> int:
        return max([last_look(settled), self.start, *(horizon for horizon in self.horizons if horizon <= settled)])

    def _blocks(self, source: Source, names: Sequence[str], first: int, ends: Counts) -> Iterator[tuple[int, Counts]]:
        """Cut the ends into runs, so that neither a block nor its totals are large."""
        actions = max(source.setting().actions, 2)
        series = actions * (actions // 2 if "pairs" in names else 1)
        most_ends = max(_TOTAL_CELLS // (series * (UNIT_GROUPS if source.has_units else 64)), 1)
        while len(ends):
            count = min(max(int(ends.searchsorted(first + _BLOCK_CELLS // actions, "right")), 1), most_ends)
            yield first, ends[:count]
            first = int(ends[count - 1])
            ends = ends[count:]

    def add_block(self, names: Sequence[str], before: State, block: Block, ends: Counts) -> Running:
        running = Running(before, block.chunk.first, ends)
        with np.errstate(all="ignore"):
            block.remember_first_visits()
            for name in names:
                self.estimators[name].add(block, running, block.setting)
        return running

    def _after(
        self, source: Source, setting: Setting, names: Sequence[str], first: int, ends: Counts, is_last: bool = False
    ) -> Running:
        """The stored totals, which stand at `first`, with the rows up to each end."""
        before = {key: array for name in names if name in self.totals for key, array in self.totals[name][1].items()}
        return self.add_block(
            names, before, source.block(first, int(ends[-1]), setting, self.first_visits, is_last), ends
        )

    def _stored(self, names: Sequence[str], running: Running) -> dict[str, tuple[int, State]]:
        states: dict[str, State] = {self.key(name): {} for name in names}
        for key, array in running.carried().items():
            states[key.partition(".")[0]][key] = array
        return self.totals | {name: (int(running.ends[-1]), states[self.key(name)]) for name in names}

    def _advance(self, source: Source, names: Sequence[str], look: int) -> None:
        """Bring these estimators' totals to a look. Those that stand at one place share their blocks."""
        while any(self.cursor(name) < look for name in names):
            first = min(map(self.cursor, names))
            behind = [name for name in names if self.cursor(name) == first]
            until = min([look, *(self.cursor(name) for name in names if name not in behind)])
            setting = source.setting()
            for start, ends in self._blocks(source, behind, first, np.union1d(self.looks(first, until), [until])):
                self.totals = self._stored(behind, self._after(source, setting, behind, start, ends))

    def watch(self, source: Source, *, until_stop: bool = False) -> None:
        """Judge the monitors at every look that has passed. Safe to interrupt."""
        if source.settled < self.due:
            return
        while self.next_verdict_at() <= source.settled:
            names = self.watched()
            looks = self.looks(self.judged, source.settled)
            self._advance(source, names, self.judged)
            setting = source.setting()
            first, ends = next(self._blocks(source, names, self.judged, looks))
            running = self._after(source, setting, names, first, ends)
            stop = self._first_stop(running, setting)
            if stop is not None and len(ends) > 1:  # again with that look alone, so that no bit depends on the others
                ends = ends[ends <= stop.step]
                running = self._after(source, setting, names, first, ends)
                stop = self._first_stop(Running(running.carried(), stop.step, ends[-1:]), setting) or stop
            # One statement, so that an interrupt cannot come between the totals and the verdict.
            self.totals, self.judged, self.stop = self._stored(names, running), int(ends[-1]), stop or self.stop
            if stop is not None and until_stop:
                return
        self.due = self.next_verdict_at()

    def _first_stop(self, running: Running, setting: Setting) -> Stop | None:
        rules = Reading(running, setting, self.estimators).rules
        with np.errstate(all="ignore"):
            claims = list(rules.claims() if self.stop is None else rules.guardrail_claims())
        found = [(int(claim.holds.argmax()), order) for order, claim in enumerate(claims) if claim.holds.any()]
        if not found:
            return None
        place, order = min(found)
        return claims[order].stop_at(place, int(running.ends[place]))

    def catch_up(self, source: Source) -> int:
        """Bring every wanted estimator to the latest look, and return that. Call it before rows are dropped."""
        self.watch(source)
        look = self.last_look(source.settled)
        self._advance(source, self.with_needs([*self.wanted, *self.watched(), *self.totals]), look)
        return look

    def reading(self, source: Source, names: Iterable[str], version: Any) -> Reading:
        """The totals of these estimators after all settled rows. `version` changes whenever a figure might."""
        self.watch(source)
        wanted = self.with_needs(names)
        setting = replace(source.setting(), stopped_at=self.stopped_at(source))
        version = (version, self.stop)
        known: State = {}
        have: set[str] = set()
        if self._latest is not None and self._latest[0] == version:
            _, have, reading = self._latest
            if have.issuperset(wanted):
                return reading
            known = reading.running.totals
        missing = [name for name in wanted if name not in have]
        look = self.last_look(source.settled)
        self._advance(source, missing, look)
        running = self._after(source, setting, missing, look, np.array([source.settled]), is_last=True)
        running.totals = {**known, **running.before, **running.totals}
        self._latest = (version, have.union(missing), Reading(running, setting, self.estimators))
        return self._latest[2]

    def stopped_at(self, source: Source) -> int:
        """The settled decisions at a stop that the data chose."""
        return NEVER if self.stop is None or self.stop.monitor == "horizon" else min(self.stop.step, source.settled)

    def trace(self, source: Source, names: Sequence[str], steps: Counts) -> Iterator[tuple[Reading, Any]]:
        """Readings from fresh totals, each with the ends that are wanted: the given steps, which rise."""
        self.watch(source)
        setting = replace(source.setting(), stopped_at=self.stopped_at(source))
        wanted = self.with_needs(names)
        steps = steps[(steps > 0) & (steps <= source.settled)]
        ends = np.union1d(steps, self.looks(0, int(steps.max(initial=0))))
        before: State = {}
        for first, some in self._blocks(source, (), 0, ends) if len(ends) else [(0, np.array([0]))]:
            running = self.add_block(
                wanted, before, source.block(first, int(some[-1]), setting, self.first_visits), some
            )
            before = running.carried()
            shown = np.isin(some, steps[steps.searchsorted(some[0]) : steps.searchsorted(some[-1], "right")])
            yield Reading(running, setting, self.estimators), shown
