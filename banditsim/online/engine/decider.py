"""What the step works on: the agent, the models, the compiled state that joins them, and the rows of decisions."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np

from banditsim import limits
from banditsim.agents.base import AgentLink
from banditsim.agents.clipping import Clipping, new_clipper
from banditsim.agents.scores import new_scores, show
from banditsim.data.codebook import CodeBook
from banditsim.data.features import Floats
from banditsim.data.labels import match_labels
from banditsim.data.names import label_key
from banditsim.data.schema import Schema
from banditsim.errors import InputError
from banditsim.jit.calls import Fault, Hook
from banditsim.jit.draws import key_of
from banditsim.models.base import RewardModel
from banditsim.models.forgetting import AUTOMATIC
from banditsim.models.registry import new_model
from banditsim.online.engine.config import Config
from banditsim.online.engine.exploration import exploration_hooks, new_exploration
from banditsim.online.engine.history import History
from banditsim.online.engine.state import NOTHING, EngineState
from banditsim.online.records import NEVER, NO_UNIT, DecisionBuffer, Layout, LogChunk
from banditsim.stats.running import padded

KEPT_CHUNK_BYTES = 2**27  # large enough for the system's huge pages, which halve the cost of fresh memory
DROPPED_CHUNK_BYTES = 2**22
_BY_ACTION = {"played": 0, "learnt": 0, "retired_at": NEVER, "last_offered": 0}


def agent_key(seed: int, replication: int = 0) -> int:
    return key_of("agent", seed, replication)


def unit_key(label: Any) -> Any:
    """17 and "17" are one unit, since a form or a database may turn either into the other."""
    if type(label) is str and label.isascii() and label.removeprefix("-").isdecimal() and str(int(label)) == label:
        return int(label)
    return label


class Decider:
    """One that `chooses` makes its own decisions; any other follows a log.

    With a `candidate_schema`, each decision has its own list of items. Those of a `catalogue` are `actions` with one
    row of features each. Without `actions` they come and go, and are not compared one by one.
    """

    def __init__(
        self,
        config: Config,
        actions: Sequence[Any],
        schema: Schema,
        *,
        candidate_schema: Schema | None = None,
        catalogue: Floats | None = None,
        log: bool = True,
        metrics: Sequence[str] = (),
        chooses: bool = True,
        live: bool = False,
    ) -> None:
        if config.variance == "published" and (not log or not len(actions)):
            raise InputError(
                "The published variance looks back over all contexts, so it needs the log in memory, and fixed actions."
            )
        self.config = config
        self.chooses = chooses
        self.agent = copy.deepcopy(config.agent)
        if config.stops_on_drift and self.agent.half_life == AUTOMATIC:
            self.agent.half_life = None
        self.actions = tuple(actions)
        self.schema = schema
        self.candidate_schema = candidate_schema
        self.catalogue = catalogue
        self.metrics = tuple(dict.fromkeys([*(rule.metric for rule in config.guardrails), *metrics]))
        self.units = CodeBook("unit", unit_key)
        self.items = CodeBook("item", label_key)  # of candidates that come and go
        self.history = History(log)
        self.retired_after: dict[int, int] = {}  # the decisions settled when each action was retired
        self._check_actions()
        if chooses:
            config.check_named(self.actions)

        fault = Fault()
        self.model = new_model(
            self.agent.model,
            actions=self.actions,
            ridge=self.agent.ridge,
            rescale=self.agent.rescale,
            half_life=self.agent.half_life,
            live=live,
            keeps_log=log,
            fault=fault,
            **self._columns(),
        )
        if candidate_schema is not None:
            self.model.use_slots(1)
        self.ordered: RewardModel | None = None
        self.state = self._new_state(fault)
        self._exploration_hook = exploration_hooks(config.exploration)
        self._link(None)
        self.state.buffer = DecisionBuffer.of(LogChunk.blank(0, 0, self.layout))

    def _check_actions(self) -> None:
        config = self.config
        count = len(self.actions)
        if self.candidate_schema is None:
            limits.check_limit("Actions", count, limits.ACTIONS, "Group similar actions, or give them features.")
        if "winner" in config.rules:
            limits.check_limit("Actions for a Winner monitor", count, limits.COMPARED_ACTIONS, "Group similar actions.")
        if self.compared_actions:
            return
        needs = [f"the {name} monitor" for name in ("winner", "baseline") if name in config.rules]
        needs += ["sticky"] * config.sticky + [self.agent.name] * self.agent.needs_actions * (not count)
        if needs:
            raise InputError(
                f"Candidates that come and go are not compared one by one, and {needs[0]} needs a list of at most "
                f"{limits.ACTIONS:,} actions. Give those as actions=, or leave it out."
            )

    def _columns(self) -> dict[str, Any]:
        candidates = self.candidate_schema
        return {
            "features": self.schema.modelled,
            "has_missing": self.schema.has_missing,
            "candidate_features": candidates and candidates.modelled,
            "candidate_has_missing": () if candidates is None else candidates.has_missing,
        }

    def _new_state(self, fault: Fault) -> EngineState:
        config = self.config
        baseline = self.config.rules.get("baseline")
        clipping = Clipping.of(self.agent.clipping)
        explores = self.chooses and not self.agent.fixed_shares
        futility = config.rules.get("futility") if explores and clipping.floor and self.actions else None
        return EngineState(
            **{name: np.zeros(0, dtype=np.int64) for name in (*_BY_ACTION, "assigned")},
            assigned_probabilities=np.zeros((0, 0)),
            buffer=DecisionBuffer.of(LogChunk.blank(0, 0, Layout(0, 0, 0))),
            clipper=new_clipper(clipping, 1),
            fault=fault,
            rescale=self.agent.rescale,
            baseline=self.named().get("baseline", NOTHING) if explores else NOTHING,
            share=math.nan if baseline is None or baseline.share is None else baseline.share,
            futility=-math.inf if futility is None else futility.threshold,
            sticky=config.sticky and self.chooses,
            pause_at_settled=NEVER,
            pause_at_observed=NEVER,
            key=agent_key(config.seed),
            warmup=clipping.warmup_for(len(self.actions) if self.candidate_schema is None else 1),
            first_rewarded=NEVER,
            last_full_offer=NOTHING,
            unit=NO_UNIT,
            time=math.nan,
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("A run or experiment cannot be pickled or copied. Use its save(), to_dict(), log or policy.")

    def _link(self, exploration: Any) -> None:
        """Connect the step to the agent and the models, and size whatever has an entry for each action."""
        state = self.state
        model = self.model
        schema = self.schema
        scores = new_scores(0)
        show(scores, model.port.means, model.port.items)
        link = AgentLink(scores, state.fault, self.actions, lambda: (schema.features, model.port.context[0]))
        if self.chooses:
            self.agent.attach(link)
        clipper = new_clipper(
            Clipping.of(self.agent.clipping), len(self.actions) if self.candidate_schema is None else 1
        )
        clipper.forced = state.clipper.forced
        if self.config.variance == "published":
            model.offer_residual_variance()
        state.scores = scores
        state.rule = link.rule
        state.learn = link.learn
        state.clipper = clipper
        state.model = model.port
        state.ordered = (self.ordered or model).port
        state.has_second_model = self.ordered is not None
        state.published = self.config.variance == "published" and model.port.residual_variance.address != 0
        state.predicted = NOTHING
        state.exploration = new_exploration(self.config.exploration, model.port, model.spec, exploration)
        is_exact = self.config.exploration == "exact"
        state.explore = Hook() if is_exact else self._exploration_hook(state.exploration, model.spec)
        self.make_room_for_actions(len(self.actions))

    def make_room_for_actions(self, count: int) -> None:
        state = self.state
        if count <= len(state.played) and not state.sticky:
            return
        for name, fill in (_BY_ACTION | {"last_offered": state.decided}).items():
            if len(getattr(state, name)) < count:
                setattr(state, name, padded(getattr(state, name), (count if self.actions else 2 * count,), fill))
        state.assigned_probabilities = padded(state.assigned_probabilities, (0, len(self.actions) * state.sticky))

    def make_room_for_units(self, count: int) -> None:
        state = self.state
        if state.sticky and count > len(state.assigned):
            state.assigned_probabilities = padded(state.assigned_probabilities, (2 * count,))
            state.assigned = padded(state.assigned, (2 * count,), NOTHING)

    def use_slots(self, count: int) -> None:
        """Get ready for decisions with this many candidates."""
        if count > self.state.buffer.items.shape[1]:
            buffer = self.state.buffer.chunk
            self.move_buffer(self.state.settled, buffer.stop - self.state.settled, count)
        if count != len(self.state.scores.means) or self.state.scores.means is not self.model.port.means:
            self.state.predicted = NOTHING
            self.model.use_slots(count)
            show(self.state.scores, self.model.port.means, self.model.port.items)

    def branch(self) -> Self:
        """An engine whose shape can be changed, and which can then take this one's place, or be thrown away.

        It has its own agent, models and counters. It shares the decisions, their labels and their figures.
        """
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.agent = copy.copy(self.agent)
        twin.model = self.model.copy()
        twin.ordered = self.ordered and self.ordered.copy()
        twin.retired_after = dict(self.retired_after)
        twin.state = EngineState(**dict(self.state.fields()))
        twin.state.retired_at = self.state.retired_at.copy()
        twin._link(self.state.exploration)
        twin._fit_second_model()
        return twin

    def reshape(self, **changes: Any) -> None:
        """Take on a grown `schema`, `candidate_schema`, `actions`, `catalogue` or `metrics`."""
        vars(self).update(changes)
        self._check_actions()
        spec = self.model.spec
        columns = self._columns()
        if self.actions != spec.actions or tuple(columns.values()) != spec.columns:
            for model in (self.model, self.ordered):
                if model is not None:
                    model.extend(actions=self.actions, **columns)
        self._link(self.state.exploration)
        buffer = self.state.buffer.chunk
        if buffer.layout != self.layout:
            self.move_buffer(buffer.first, len(buffer))

    def start_second_model(self) -> None:
        """Call it before a warm start, or before the first decision that is made while an earlier one waits."""
        if not self.state.has_second_model:
            self.ordered = self.model.copy()
            buffer = self.state.buffer.chunk
            self.move_buffer(self.state.settled, buffer.stop - self.state.settled)
            self.state.ordered = self.ordered.port
            self.state.has_second_model = 1

    def _fit_second_model(self) -> None:
        slots = self.state.buffer.items.shape[1]
        if self.ordered is not None and slots and slots != len(self.ordered.port.means):
            self.ordered.use_slots(slots)

    def retire_action(self, action: int) -> None:
        """It is safe to repeat."""
        self.retired_after.setdefault(action, self.state.settled)
        self.state.retired_at[action] = self.state.decided

    @property
    def layout(self) -> Layout:
        candidates = self.candidate_schema
        slots = len(self.actions) if candidates is None else len(self.model.port.means)
        if candidates is not None:
            slots = max(slots, self.state.buffer.items.shape[1])
        features = None if candidates is None else len(candidates.names)
        return Layout(len(self.schema.names), slots, len(self.metrics), features, self.ordered is not None)

    @property
    def chunk_rows(self) -> int:
        return max((KEPT_CHUNK_BYTES if self.history.in_memory else DROPPED_CHUNK_BYTES) // self.layout.row_bytes, 256)

    @property
    def chunk(self) -> LogChunk:
        """The buffer's rows that are in use."""
        return self.state.buffer.chunk.between(0, self.state.decided)

    def rows(self, start: int, stop: int) -> LogChunk:
        return self.history.rows(start, stop, self.chunk, self.layout)

    @property
    def first_held(self) -> int:
        return self.history.chunks[0].first if self.history.chunks else self.state.buffer.first

    def move_buffer(self, first: int, rows: int, slots: int = 0) -> None:
        """Give the buffer room for so many rows from step `first` on. The earlier ones join the history."""
        held = self.chunk.between(first, NEVER)
        leaving = self.chunk.between(0, first)
        layout = self.layout
        if self.candidate_schema is not None:  # one request with very many candidates does not widen all later rows
            used = np.flatnonzero((held.items >= 0).any(axis=0))
            layout = layout._replace(slots=max(slots, len(self.model.port.means), int(used.max(initial=0)) + 1))
            rows = max(min(rows, len(held) + KEPT_CHUNK_BYTES // layout.row_bytes), len(held))
        fresh = LogChunk.blank(first, rows, layout)
        fresh.paste(held)
        if len(leaving):
            is_small = 2 * len(leaving) < len(self.state.buffer.decisions)  # a view would keep the whole buffer alive
            earlier = [chunk for chunk in self.history.chunks if chunk.first < leaving.first]
            self.history.chunks = [*earlier, leaving.copy() if is_small else leaving]
        self.state.buffer = DecisionBuffer.of(fresh)
        self._fit_second_model()

    def make_room(self, wanted: int, at_least: int = 1) -> int:
        """Return the buffer's free rows. If too few, move what is settled out of it, and make room for `wanted`."""
        state = self.state
        if state.decided + at_least > state.buffer.chunk.stop:
            held = state.decided - state.settled
            self.move_buffer(state.settled, held + max(min(wanted, self.chunk_rows), held // 4, at_least))
        return state.buffer.chunk.stop - state.decided

    @property
    def settled(self) -> int:
        return self.state.settled

    @property
    def pending(self) -> int:
        return self.state.decided - self.state.observed - self.state.discarded

    @property
    def held_back(self) -> int:
        """Rewards that have come, but wait behind an earlier decision that has none."""
        return self.state.decided - self.state.settled - self.pending

    @property
    def has_units(self) -> bool:
        return len(self.units) > 0

    @property
    def compared_actions(self) -> int:
        return len(self.actions) if len(self.actions) <= limits.ACTIONS else 0

    def named(self) -> dict[str, int]:
        """The places of the baseline and the control. In a log that is still growing, they may not have appeared."""
        places = {
            role: int(match_labels(self.actions, [label])[0]) for role, label in self.config.named_actions().items()
        }
        return {role: place for role, place in places.items() if place >= 0}

    def raise_failure(self) -> None:
        """Raise whatever a user's agent or model raised inside the last kernel call."""
        invalid, self.state.scores.invalid = self.state.scores.invalid, 0
        self.state.fault.check()
        if invalid:
            raise self.agent.invalid_answer()
