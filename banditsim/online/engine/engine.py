"""A `Decider` with all that is worked out from its decisions: figures, verdicts, the log and the policy."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from banditsim import tuning
from banditsim.data.features import Context
from banditsim.data.log import Log
from banditsim.data.schema import Schema
from banditsim.errors import InputError
from banditsim.online.engine.config import Config
from banditsim.online.engine.decider import Decider
from banditsim.online.engine.decision_log import LogLabels
from banditsim.online.engine.history import NOT_KEPT
from banditsim.online.engine.own_monitors import OwnMonitors
from banditsim.online.engine.state import NOTHING
from banditsim.online.estimators.base import Setting
from banditsim.online.estimators.block import Block, FirstVisits
from banditsim.online.estimators.inference import Inference, Reading
from banditsim.online.estimators.rules import Stop
from banditsim.online.records import NEVER, LogChunk
from banditsim.policies.base import Catalogue, Labels
from banditsim.policies.linear import GreedyPolicy
from banditsim.stats.looks import stretch_start


class Engine(Decider):
    """`wanted` names the estimators that may be read when no log is kept in memory; by default, all."""

    def __init__(
        self,
        config: Config,
        actions: Sequence[Any],
        schema: Schema,
        *,
        wanted: Sequence[str] | None = None,
        **shape: Any,
    ) -> None:
        super().__init__(config, actions, schema, **shape)
        self.own_monitors = OwnMonitors(config.monitors)
        self.state.pause_at_observed = self.own_monitors.due_at
        self.notes: list[str] = []
        self.ids: Callable[[int, int], Any] | None = None  # gives the callers' own ids of some steps
        self.of_log: dict[str, bool] = {}  # what `Setting` is told of a log that is followed
        self.gaps: Any = None  # the steps that such a log lacks before each row
        published = config.variance == "published"
        self.inference = Inference(config.rules, config.estimators, published=published, wanted=wanted)

    @property
    def has_all_rows(self) -> bool:
        """Rows from before the totals' start may be held without their contexts, for retries and late rewards."""
        return not self.first_held and not self.inference.start

    def check_all_rows(self) -> None:
        if not self.has_all_rows:
            raise InputError(NOT_KEPT)

    def drop_rows(self, needed_from: int = NEVER) -> None:
        """With no log in memory, bring all figures up to date, and let go of the rows that nothing needs any more."""
        if not self.history.in_memory and self.history.chunks:
            self.show_own_monitors()
            self.history.drop_before(min(self.inference.catch_up(self) - tuning.WEIGHT_MEMORY, needed_from))

    def setting(self) -> Setting:
        config = self.config
        state = self.state
        low, high = config.bounds or (-math.inf, math.inf)
        return Setting(
            actions=self.compared_actions,
            level=config.level,
            low=low,
            high=high,
            finite=config.sequence == "finite",
            sticky=config.sticky,
            exact=config.exploration == "exact",
            rescale=self.agent.rescale,
            warmup=state.warmup,
            warm_started=state.head_start > 0,
            origin=state.origin,
            first_rewarded=state.first_rewarded,
            parameters=(self.ordered or self.model).parameters,
            rules=config.rules,
            named=self.named(),
            retired_after=self.retired_after,
            metrics=self.metrics,
            to_log=self.to_log,
            **self.of_log,
        )

    def block(self, start: int, stop: int, setting: Setting, first_visits: FirstVisits, is_last: bool = False) -> Block:
        """A late reward counts from the first look after it came, and at once in a block that `is_last`."""
        return Block(
            self.rows(start, stop),
            setting,
            first_visits,
            earlier=lambda: self.rows(max(start - tuning.WEIGHT_MEMORY, self.first_held), start),
            late=self.history.late_between(start, stop + is_last),
            gaps=None if self.gaps is None else self.gaps[start:stop],
        )

    def reading(self, names: Iterable[str]) -> Reading:
        version = (self.settled, self.history.late_count, self.actions, len(self.retired_after), self.state.warmup)
        return self.inference.reading(self, names, version)

    def watch(self, *, until_stop: bool = False) -> None:
        """Judge the built-in monitors. A baseline that is beaten no longer needs half of the decisions."""
        self.inference.watch(self, until_stop=until_stop)
        stop = self.inference.stop
        if stop is not None and math.isnan(self.state.share):
            self.state.baseline = NOTHING

    def show_own_monitors(self) -> None:
        if self.own_monitors and self.inference.stop is None:
            self.own_monitors.show(self.rows(self.own_monitors.shown, self.settled), self.state.warmup)

    def consult_own_monitors(self, status: Any) -> str | None:
        """Run those of Python's monitors that are due, and give the name of one that fires."""
        state = self.state
        fired = None
        if state.observed >= state.pause_at_observed:
            self.watch()
            try:
                if self.inference.stop is None:
                    self.show_own_monitors()
                    fired = self.own_monitors.first_to_fire(state.observed, status)
            finally:
                state.pause_at_observed = self.own_monitors.due_at if self.inference.stop is None else NEVER
        return fired

    def stop(self, name: str | None) -> None:
        """In the name of one of Python's monitors or processes, unless a monitor has fired."""
        if name is not None:
            self.watch()
            self.inference.stop = self.inference.stop or Stop(name, self.state.decided)

    def design(self) -> dict[str, Any]:
        """What a monitor of the log needs in order to find the same figures."""
        agent = self.agent
        stored = self.config.to_json()
        model = {"ridge": agent.ridge, "rescale": agent.rescale, "half_life": agent.half_life}
        return {
            "warmup": self.state.warmup,
            "sticky": self.config.sticky,
            "bounds": stored["bounds"],
            "model": model | ({"model": agent.model} if isinstance(agent.model, str) else {}),
            "levels": self.schema.levels,
            "candidate_levels": self.candidate_schema and self.candidate_schema.levels,
            "has_actions": bool(self.actions),
            "retired": [[self.actions[action], settled] for action, settled in self.retired_after.items()],
        }

    def late_of(self, start: int, stop: int) -> Any:
        """The late rewards that a log keeps with these rows: each with the next row to settle, or else the last."""
        return self.history.late_between(start, stop + (start < stop == self.state.decided))

    def to_log(self, chunk: LogChunk, *, is_part: bool = False) -> Log:
        labels = LogLabels(
            actions=self.actions or self.items.labels,
            schema=self.schema,
            candidate_schema=self.candidate_schema,
            catalogue=self.catalogue,
            metrics=self.metrics,
            units=self.units.labels,
            design=self.design() if self.chooses else None,
            ids=self.ids,
        )
        late = self.late_of(chunk.first, chunk.stop)
        return labels.to_log(chunk, late, is_part=is_part)

    def retired(self) -> list[int]:
        """Actions that were retired, or were never on offer in the stretch that `current` speaks of."""
        state = self.state
        gone = (state.retired_at != NEVER)[: len(self.actions)]
        gone |= np.maximum(state.last_offered[: len(gone)], state.last_full_offer) < stretch_start(state.settled)
        return [] if gone.all() else np.flatnonzero(gone).tolist()

    def policy(self) -> GreedyPolicy:
        candidates = None if self.candidate_schema is None else self.candidate_schema.features
        policy = self.model.policy(Labels(self.actions or tuple(self.items.labels), self.schema.features, candidates))
        if self.catalogue is not None and candidates is not None:
            policy.catalogue = Catalogue(self.actions, Context(candidates, self.catalogue))
        policy.retired = tuple(self.actions[action] for action in self.retired())
        return policy

    def model_variance(self) -> float:
        """The second term of the published variance: that of today's highest mean over past contexts."""
        return self.variance_of_highest_mean(self.rows(min(self.state.warmup, self.settled), self.settled).contexts)

    def variance_of_highest_mean(self, contexts: np.ndarray) -> float:
        if not len(contexts):
            return 0.0
        return float(self.policy().means(Context(self.schema.features, contexts)).max(axis=1).var())
