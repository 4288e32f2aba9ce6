"""The step's state with all that Python keeps around it: the agent, models, estimators, monitors, log and lock."""

import copy
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from banditsim.agents.base import AgentLink
from banditsim.agents.clipping import Clipping, new_clipper
from banditsim.agents.scores import new_scores
from banditsim.data.encoding import columns_with_missing
from banditsim.data.features import Context, Feature
from banditsim.data.labels import find_label
from banditsim.data.log import Log
from banditsim.errors import InputError
from banditsim.jit.calls import Fault, Hook
from banditsim.jit.draws import key_of
from banditsim.models.base import RewardModel
from banditsim.models.registry import new_model
from banditsim.online.engine.config import Config
from banditsim.online.engine.decision_log import DecisionLog, LogLabels
from banditsim.online.engine.estimates import Estimators
from banditsim.online.engine.exploration import exploration_hooks, new_exploration
from banditsim.online.engine.step import NOTHING, EngineState
from banditsim.online.estimators.base import CUSTOM, NEVER, STOP_NAMES, Feed, Figures, LateRewards, Setting, Stopping
from banditsim.online.monitors import own_copy
from banditsim.online.records import DECISION, NO_UNIT, DecisionBuffer, LogChunk
from banditsim.policies.base import Catalogue
from banditsim.policies.linear import GreedyPolicy

_KEPT_CHUNK_BYTES = 2**27  # large enough for the system's huge pages, which halve the cost of fresh memory
_DROPPED_CHUNK_BYTES = 2**20


def agent_key(seed: int, replication: int = 0) -> int:
    return key_of("agent", seed, replication)


def _padded(array: Any, shape: tuple[int, ...], fill: float = 0) -> Any:
    out = np.full(shape, fill, dtype=array.dtype)
    out[tuple(map(slice, array.shape))] = array
    return out


class Engine:
    """`features` describe the log. `levels` caps, by name, how many of a feature's categories the model is shown.

    An engine that `chooses` makes its own decisions; any other follows a log. `wanted` names the estimators that may be
    read when no log is kept in memory; by default, all.
    """

    def __init__(
        self,
        config: Config,
        actions: Sequence[Any],
        features: Sequence[Feature],
        has_missing: Sequence[bool],
        *,
        log: bool = True,
        levels: Mapping[str, int] | None = None,
        action_features: Context | None = None,
        metrics: Sequence[str] = (),
        chooses: bool = True,
        live: bool = False,
        wanted: Sequence[str] | None = None,
        fault: Fault | None = None,
    ) -> None:
        if config.variance == "published" and log is not True:
            raise InputError("The published variance looks back over all contexts, so it needs the log in memory.")
        self.config, self.chooses, self.agent = config, chooses, copy.deepcopy(config.agent)
        self.log, self.lock = DecisionLog(log), threading.RLock()
        self.features, self.has_missing, self.levels = tuple(features), tuple(has_missing), dict(levels or {})
        self.metrics = tuple(dict.fromkeys([*(rule.metric for rule in config.guardrails), *metrics]))
        self.units: dict[Any, int] = {}  # each label's code; empty where the codes are their own labels
        self.monitors = [own_copy(monitor) for monitor in config.monitors]
        self.monitored = self.looked_at = 0  # settled steps and rewards that they have seen
        self.stopped_by, self.notes = "", list[str]()

        agent, fault = self.agent, Fault() if fault is None else fault
        self.action_features = action_features
        self.model = new_model(
            agent.model,
            **{"actions": tuple(actions), **_described(action_features), "live": live, "fault": fault},
            **{"features": _modelled(features, self.levels), "has_missing": self.has_missing, "keeps_log": log is True},
            **{"ridge": agent.ridge, "rescale": agent.rescale, "half_life": agent.half_life},
        )
        self.ordered: RewardModel | None = None
        self.state = state = self._new_state(fault)
        self._exploration_hook = exploration_hooks(config.exploration)
        self._link_actions(self._attached(self.actions))
        self._link_models(None)
        state.buffer.show(LogChunk.blank(0, 0, *self.columns))
        self.estimators = Estimators(state, self.log, self._setting, config, wanted)

    def _new_state(self, fault: Fault) -> EngineState:
        config, rule = self.config, self.config.rules.get("baseline")
        shared = {"buffer": DecisionBuffer(), "stopping": Stopping(), "late": LateRewards(sums=np.zeros((1, 2)))}
        described = self.action_features
        low, high = config.bounds or (-math.inf, math.inf)
        feed = Feed(**shared, error=1 - config.level, low=low, high=high, units_from=NEVER)
        feed.betting_only, feed.exact = config.sequence == "finite", config.exploration == "exact"
        feed.sticky = config.sticky and self.chooses
        favoured = rule is not None and self.chooses and not self.agent.fixed_shares
        return EngineState(
            **shared,
            **{
                name: np.zeros(0, dtype=np.int64)
                for name in ("played", "learnt", "retired_at", "last_offered", "assigned")
            },
            assigned_probabilities=np.zeros((0, 0)),
            feed=feed,
            fault=fault,
            rescale=self.agent.rescale,
            baseline=find_label(self.actions, rule.action) if rule and favoured else NOTHING,
            share=math.nan if rule is None or rule.share is None else rule.share,
            sticky=feed.sticky,
            next_look=min((monitor.every for monitor in self.monitors), default=NEVER),
            key=agent_key(config.seed),
            warmup=Clipping.of(self.agent.clipping).warmup_for(len(self.actions) if described is None else 1),
            ordered_from=NEVER,
            last_full_offer=NOTHING,
            unit=NO_UNIT,
            time=math.nan,
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("A run or experiment cannot be pickled or copied. Use its save(), to_dict(), log or policy.")

    def _attached(self, actions: tuple[Any, ...]) -> tuple[AgentLink, Any]:
        link = AgentLink(
            new_scores(len(actions)), self.state.fault, actions, lambda: (self.features, self.model.port.context[0])
        )
        clipper = new_clipper(Clipping.of(self.agent.clipping), len(actions))
        if self.chooses:
            self.agent.attach(link)
        return link, clipper

    def _link_actions(self, attached: tuple[AgentLink, Any]) -> None:
        """Size whatever has an entry for each action."""
        state, (link, clipper), count, known = self.state, attached, len(self.actions), len(self.state.played)
        clipper.forced = state.clipper.forced if known else 0
        state.scores, state.rule, state.learn, state.clipper = link.scores, link.rule, link.learn, clipper
        state.played = state.feed.played = _padded(state.played, (count,))
        state.learnt = _padded(state.learnt, (count,))
        state.retired_at = state.feed.retired_at = _padded(state.retired_at, (count,), NEVER)
        state.last_offered = _padded(state.last_offered, (count,), state.decided)
        state.assigned_probabilities = _padded(state.assigned_probabilities, (len(state.assigned), count))
        state.late.sums = np.insert(state.late.sums, [known] * (count - known), 0.0, axis=0)

    def _link_models(self, exploration: Any) -> None:
        state, model = self.state, self.model
        self._fill_slots()
        if self.config.variance == "published":
            model.offer_residual_variance()
        state.model, state.ordered = model.port, (self.ordered or model).port
        state.published, state.predicted = model.port.residual_variance.address != 0, NOTHING
        state.scores.means, state.feed.parameters = model.port.means, model.parameters
        state.exploration = new_exploration(self.config.exploration, model.port, model.spec, exploration)
        state.explore = self._exploration_hook(state.exploration, model.spec) if not state.feed.exact else Hook()
        self.offer(None)

    def _fill_slots(self) -> None:
        for model in (self.model, self.ordered):
            if model is not None and self.action_features is not None:
                table = self.action_features.values[: len(self.actions)]
                if len(model.port.items) != len(table):
                    model.use_slots(len(table))
                model.port.items[:], model.port.candidates[:] = np.arange(len(table)), table

    def greedy_policy(self) -> GreedyPolicy:
        policy = self.model.policy(replace(self.model.spec.labels, features=self.features))
        if self.action_features is not None:
            policy.catalogue = Catalogue(self.actions, self.action_features)
        return policy

    def _setting(self, feed: Feed) -> Setting:
        return Setting(
            feed=feed,
            fault=self.state.fault,
            level=self.config.level,
            actions=self.actions,
            metrics=self.metrics,
            rules=self.config.rules,
            to_log=self.to_log,
        )

    @property
    def actions(self) -> tuple[Any, ...]:
        return self.model.spec.actions

    @property
    def columns(self) -> tuple[int, int, int]:
        return len(self.features), len(self.actions), len(self.metrics)

    def offer(self, mask: Sequence[int] | None) -> None:
        """Allow these actions from now on, or all. A retired one never is."""
        state = self.state
        state.model.allowed[:] = (
            (state.retired_at == NEVER) if mask is None else (state.retired_at == NEVER) & np.array(mask, bool)
        )
        state.scores.available = state.model.allowed.sum()
        state.offered = int(np.count_nonzero(state.retired_at == NEVER))

    def start_ordered_model(self) -> None:
        """Call it before the first decision that is made while an earlier one waits for its reward."""
        if self.ordered is None:
            self.ordered = self.model.copy()
            self._fill_slots()
            self.state.ordered, self.state.ordered_from = self.ordered.port, self.state.settled

    def relink(self) -> None:
        """Connect the step to the agent and the models that there are now."""
        self._link_actions(self._attached(self.actions))
        self._link_models(self.state.exploration)

    def use_model(self, model: RewardModel) -> None:
        self.model = model
        model.port.predicted = 0
        self._link_models(self.state.exploration)

    def _extend_models(self, **changes: Any) -> None:
        for model in (self.model, self.ordered):
            if model is not None:
                model.extend(**changes)

    def widen(self, features: Sequence[Feature], has_missing: Sequence[bool], levels: Mapping[str, int]) -> None:
        """Take on features, categories or missing cells that no earlier context had."""
        modelled, spec = (_modelled(features, levels), tuple(has_missing)), self.model.spec
        if modelled != (spec.features, spec.has_missing):
            self._extend_models(features=modelled[0], has_missing=modelled[1])
            self._link_models(self.state.exploration)
        self.features, self.has_missing, self.levels = tuple(features), tuple(has_missing), dict(levels)
        self._fit_buffer()

    def add_action(self, label: Any, action_features: Context | None = None) -> None:
        """`action_features` is the whole table, with the new action's row last."""
        actions = (*self.actions, label)
        self.estimators.check_actions(len(actions))
        attached = self._attached(actions)
        try:
            self._extend_models(actions=actions, **_described(action_features))
            self.action_features = action_features
        except BaseException:
            self.relink()
            raise
        self._link_actions(attached)
        self._link_models(self.state.exploration)
        self._fit_buffer()
        self.estimators.rebuild()

    def retire_action(self, action: int) -> None:
        if self.state.retired_at[action] == NEVER:
            if self.state.offered == 1:
                raise InputError(f"{self.actions[action]!r} is the last action, and cannot be retired.")
            self.state.retired_at[action] = self.state.decided
            self.offer(None)

    def add_metrics(self, names: Sequence[str]) -> None:
        self.metrics = tuple(dict.fromkeys([*self.metrics, *names]))
        self._fit_buffer()

    def use_units(self, count: int = 0) -> None:
        """Call it before a decision that has a unit. Sticky units must have codes below `count`."""
        state = self.state
        if state.feed.units_from == NEVER:
            state.feed.units_from = state.decided
            self.estimators.rebuild()
        if state.sticky and count > len(state.assigned):
            state.assigned = _padded(state.assigned, (2 * count,), NOTHING)
            state.assigned_probabilities = _padded(state.assigned_probabilities, (2 * count, len(self.actions)))

    def unit_codes(self, labels: Sequence[Any]) -> list[int]:
        """Codes count from 0 in the order of first appearance. None has no unit."""
        units = self.units
        codes = [NO_UNIT if label is None else units.setdefault(label, len(units)) for label in labels]
        if units:
            self.use_units(len(units))
        return codes

    @property
    def row_bytes(self) -> int:
        features, actions, metrics = self.columns
        return DECISION.itemsize + 8 * (features + 2 * actions + metrics)

    @property
    def chunk_rows(self) -> int:
        return max((_KEPT_CHUNK_BYTES if self.log.in_memory else _DROPPED_CHUNK_BYTES) // self.row_bytes, 256)

    @property
    def chunk(self) -> LogChunk:
        """The buffer's rows that are in use."""
        return self.state.buffer.chunk.between(0, self.state.decided)

    def _fit_buffer(self) -> None:
        if (whole := self.state.buffer.chunk).columns != self.columns:
            self.rewrite_buffer(whole.first, len(whole))

    def rewrite_buffer(self, first: int, rows: int) -> None:
        fresh = LogChunk.blank(first, rows, *self.columns)
        fresh.paste(self.chunk.between(first, self.state.decided))
        self.state.buffer.show(fresh)

    def make_room(self, wanted: int, at_least: int = 1) -> int:
        """Return the buffer's free rows. If too few, move what is settled to the log and make room for `wanted`."""
        state, buffer = self.state, self.state.buffer
        if state.decided + at_least > buffer.first + len(buffer.decisions):
            self._feed_monitors()
            if state.settled > buffer.first and self.log.in_memory:
                self.log.chunks.append(self.chunk.between(buffer.first, state.settled))
            elif state.settled > buffer.first:
                self.estimators.update_all()
            held = state.decided - state.settled
            self.rewrite_buffer(state.settled, held + max(min(wanted, self.chunk_rows), held, at_least))
        return buffer.first + len(buffer.decisions) - state.decided

    def to_log(self, chunk: LogChunk) -> Log:
        return self.labels().to_log(chunk)

    def labels(self) -> LogLabels:
        return LogLabels(self.actions, self.features, self.metrics, self.units, self.action_features)

    @property
    def pending(self) -> int:
        return self.state.decided - self.state.observed - self.state.discarded

    @property
    def mean_reward(self) -> float | None:
        return self.state.reward_sum / self.state.settled_rewards if self.state.settled_rewards else None

    @property
    def stopped(self) -> str | None:
        fired = self.state.stopping.fired
        return (STOP_NAMES[fired] or self.stopped_by) if fired else None

    def chunks(self) -> Iterator[LogChunk]:
        """Every decision so far."""
        if not self.log.in_memory and self.state.buffer.first:
            raise InputError("This needs the earlier decisions, and they were not kept in memory (log=True).")
        yield from self.log.chunks
        yield self.chunk

    def retired(self) -> list[int]:
        """Actions that were retired, or were never on offer in the stretch that `current` speaks of."""
        state = self.state
        gone = state.retired_at != NEVER
        if state.last_full_offer < state.decided - 1:
            first = self.estimators.figures("current")["current_from"] - 1
            gone = gone | (np.maximum(state.last_offered, state.last_full_offer) < first)
        return [] if gone.all() else np.flatnonzero(gone).tolist()

    def action_figures(self) -> Figures:
        """The comparison of the actions. One that is no longer offered is no winner and no rival, until it returns."""
        gone, retired_at = self.retired(), self.state.retired_at
        figures, kept = self.estimators.figures("actions"), retired_at.copy()  # which also brings the sums up to date
        try:
            retired_at[gone] = np.minimum(kept[gone], self.state.decided)
            if (retired_at != kept).any():
                figures = self.estimators.figures("actions")
            return figures | {"retired": retired_at != NEVER}
        finally:
            retired_at[:] = kept

    def policy(self) -> GreedyPolicy:
        policy = self.greedy_policy()
        policy.retired = tuple(self.actions[action] for action in self.retired())
        return policy

    def model_variance(self) -> float | None:
        """The second term of the published variance: that of today's highest mean over past contexts."""
        if self.config.variance != "published" or not self.state.scored:
            return None
        policy, features = self.greedy_policy(), len(self.features)
        rows = (chunk.between(self.state.warmup, self.state.settled).contexts for chunk in self.chunks())
        tables = (Context(self.features, _padded(table, (len(table), features), np.nan)) for table in rows)
        return float(np.concatenate([policy.means(table).max(axis=1) for table in tables]).var())

    def raise_failure(self) -> None:
        """Raise whatever a user's agent or model raised inside the last kernel call."""
        invalid, self.state.scores.invalid = self.state.scores.invalid, 0
        self.state.fault.check()
        if invalid:
            raise self.agent.invalid_answer()

    def _feed_monitors(self) -> None:
        state = self.state
        if self.monitors and not state.stopping.fired:
            self.show_monitors(self.chunk.between(self.monitored, state.settled))
        self.monitored = state.settled

    def show_monitors(self, chunk: LogChunk) -> None:
        rows = chunk.between(self.state.warmup, NEVER).decisions
        rows = rows[(rows["action"] == rows["ordered_greedy"]) & (rows["status"] % 2 == 1) & (rows["noise"] > 0)]
        for monitor in self.monitors:
            monitor.take_residuals((rows["reward"] - rows["ordered_mean"]) / rows["noise"])

    def consult_monitors(self, status: Any) -> None:
        """Run those of Python's monitors that are due."""
        state, observed = self.state, self.state.observed
        if observed < state.next_look:
            return
        self._feed_monitors()
        before, self.looked_at = self.looked_at, observed
        state.next_look = min((observed // monitor.every + 1) * monitor.every for monitor in self.monitors)
        for monitor in self.monitors:
            if (
                observed // monitor.every > before // monitor.every
                and not state.stopping.fired
                and monitor.check(status)
            ):
                self.stop(monitor.name)
        if state.stopping.fired:
            state.next_look = NEVER

    def stop(self, name: str) -> None:
        stopping = self.state.stopping
        if not stopping.fired:
            stopping.fired, stopping.bound, stopping.threshold, self.stopped_by = CUSTOM, math.nan, math.nan, name
            stopping.decided, stopping.settled = self.state.decided, self.state.settled


def _described(table: Context | None) -> dict[str, Any]:
    if table is None:
        return {}
    return {"candidate_features": table.features, "candidate_has_missing": columns_with_missing(table)}


def _modelled(features: Sequence[Feature], levels: Mapping[str, int]) -> tuple[Feature, ...]:
    return tuple(Feature(f.name, f.categories and f.categories[: levels.get(f.name)]) for f in features)
