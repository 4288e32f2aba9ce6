"""An engine with all that Python keeps around it: the ledger's pages, users' models and monitors, and a lock."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from banditsim import limits
from banditsim.agents.clipping import Clipping, new_clipper
from banditsim.agents.scores import new_menu
from banditsim.data.encoding import Encoder, matching_columns, new_encoder
from banditsim.data.features import Context, Feature
from banditsim.errors import InputError
from banditsim.jit.calls import Hook, python_hook, raise_failure
from banditsim.jit.draws import key_of
from banditsim.jit.structs import Matrix
from banditsim.models.ridge import new_ridge, widened
from banditsim.models.river import RiverModels, RiverPolicy, named
from banditsim.online.engine.config import Config
from banditsim.online.engine.decision_log import Archive, Page, join
from banditsim.online.engine.step import NOTHING, Engine
from banditsim.online.engine.stopping import CUSTOM, RULE_NAMES
from banditsim.online.estimators.dream import DECISION, OBSERVED, Tally, new_tally
from banditsim.online.estimators.exploration import exploration_hook, new_exploration
from banditsim.online.estimators.readings import read
from banditsim.online.estimators.sequences import new_sequence
from banditsim.online.monitors import own_copy
from banditsim.policies.linear import LinearPolicy

if TYPE_CHECKING:
    from banditsim.online.results.status import Status

NEVER = 2**62
_KEPT_PAGE_BYTES = 2**27  # large enough for the system's huge pages, which halve the cost of fresh memory
_WRITTEN_PAGE_BYTES = 2**24
_DROPPED_PAGE_BYTES = 2**20


def agent_key(seed: int, replication: int = 0) -> int:
    return key_of("agent", seed, replication)


class Trial:
    """`features` describe the log. `levels` caps, by name, how many of a feature's categories get a model column.

    A trial that `chooses` makes its own decisions; any other follows a log, and knows only the played action's chance.
    """

    def __init__(
        self,
        design: Config,
        actions: Sequence[Any],
        features: Sequence[Feature],
        has_missing: Sequence[bool],
        *,
        log: bool | str | Path = True,
        levels: Mapping[str, int] | None = None,
        chooses: bool = True,
    ) -> None:
        agent, count = design.agent, len(actions)
        self.design, self.actions, self.chooses = design, tuple(actions), chooses
        self.archive, self.lock = Archive(log), threading.RLock()
        if design.variance == "published" and log is not True:
            raise InputError("The published variance looks back over all contexts, so it needs the log in memory.")
        self.monitors = [own_copy(monitor) for monitor in design.monitors]
        self.monitored = self.looked_at = 0  # settled steps and rewards that the monitors know of
        self.stopped_by, self.flushed = "", 0
        self.models = None if agent.model is None else RiverModels(agent.model, count)

        encoder = self._lay_out(features, has_missing, levels or {})
        clipping, menu = Clipping.of(agent.clipping), new_menu(count)
        ridge = new_ridge(encoder, count, penalty=agent.ridge, rescale=agent.rescale, half_life=agent.half_life)
        self.engine = engine = Engine(
            ridge=ridge,
            menu=menu,
            clipper=new_clipper(clipping, count, encoder.width),
            exploration=new_exploration(ridge),
            tally=self.new_tally(),
            sequence=new_sequence(
                level=design.level, finite=design.sequence == "finite", parameters=self._parameters()
            ),
            watch=design.new_watch(actions),
            rule=agent.attach(menu) if chooses else Hook(),
            predict=Hook() if self.models is None else python_hook(self._predict),
            teach=Hook() if self.models is None else python_hook(self._teach),
            key=agent_key(design.seed),
            warmup=clipping.warmup_for(count),
            next_look=min((monitor.every for monitor in self.monitors), default=NEVER),
            projected=NOTHING,
            allowed=np.ones(count, dtype=np.int64),
        )
        engine.explore = exploration_hook(design.exploration, lambda: engine.exploration, self._row_in_hand)
        self.open_page(Page.blank(0, 0, len(features), count))

    def __reduce__(self) -> NoReturn:
        raise TypeError("A run or experiment cannot be pickled or copied. Use its save(), to_dict(), log or policy.")

    def _lay_out(self, features: Sequence[Feature], has_missing: Sequence[bool], levels: Mapping[str, int]) -> Encoder:
        modelled = tuple(Feature(f.name, f.categories and f.categories[: levels.get(f.name)]) for f in features)
        encoder = new_encoder(modelled, has_missing)
        cells, hint = len(self.actions) * encoder.width**2, "Use fewer actions or context columns."
        limits.check_limit("Actions times encoded features squared", cells, limits.MODEL_CELLS, hint)
        self.features, self.modelled, self.has_missing, self.levels = (
            tuple(features),
            modelled,
            tuple(has_missing),
            dict(levels),
        )
        return encoder

    def _parameters(self) -> int:
        free = sum(1 if f.categories is None else max(len(f.categories) - 1, 0) for f in self.modelled)
        return len(self.actions) * (1 + free)

    def new_tally(self) -> Tally:
        """The finite-sample sequence may use the model only where the greedy action's chance is always known."""
        design = self.design
        known = self.chooses or design.exploration != "exact"
        return new_tally(
            level=design.level,
            published=design.variance == "published",
            bounds=design.bounds,
            truncation=max(2, len(self.actions)) if known else 0,
        )

    def widen(self, features: Sequence[Feature], has_missing: Sequence[bool], levels: Mapping[str, int]) -> None:
        """Take on features, categories or gaps that no earlier context had."""
        engine, old = self.engine, self.engine.ridge.encoder
        encoder = self._lay_out(features, has_missing, levels)
        if encoder.width > old.width:
            places, before = np.append(matching_columns(old, encoder), encoder.width), engine.exploration
            engine.ridge = widened(engine.ridge, encoder)
            engine.exploration = after = new_exploration(engine.ridge)
            after.chance, after.seen, after.greedy_seen = before.chance, before.seen, before.greedy_seen
            after.weights[places], after.gradients[places] = before.weights, before.gradients
            engine.clipper.direction, engine.clipper.scales_of = np.zeros(encoder.width), -1
            engine.sequence.parameters, engine.projected = self._parameters(), NOTHING
        if len(features) > engine.contexts.shape[1]:
            self.rewrite_page(engine.base, len(engine.decisions))

    @property
    def row_bytes(self) -> int:
        return DECISION.itemsize + 8 * (len(self.features) + len(self.actions))

    @property
    def page_rows(self) -> int:
        size = _WRITTEN_PAGE_BYTES if self.archive.folder else _DROPPED_PAGE_BYTES
        return max((_KEPT_PAGE_BYTES if self.archive.in_memory else size) // self.row_bytes, 256)

    @property
    def page(self) -> Page:
        """The ledger's rows that are in use."""
        engine = self.engine
        return Page(engine.base, engine.decisions, engine.contexts, engine.probabilities).between(0, engine.decided)

    def open_page(self, page: Page) -> None:
        engine = self.engine
        engine.decisions, engine.contexts, engine.probabilities = page.decisions, page.contexts, page.probabilities
        engine.base = page.first

    def rewrite_page(self, first: int, rows: int) -> None:
        fresh = Page.blank(first, rows, len(self.features), len(self.actions))
        fresh.paste(self.page.between(first, self.engine.decided))
        self.open_page(fresh)

    def make_room(self, wanted: int, at_least: int = 1) -> int:
        """Return the ledger's free rows. If too few, archive what is settled and make room for `wanted`."""
        engine = self.engine
        if engine.decided + at_least > engine.base + len(engine.decisions):
            self._feed_monitors()
            # Rows that a flush has written stay on disk, though the part that held them is about to be cut short.
            self.archive.write(self.page.between(engine.settled, engine.decided), self.actions, self.features)
            self.archive.add(self.page.between(engine.base, engine.settled), self.actions, self.features)
            held = engine.decided - engine.settled
            self.rewrite_page(engine.settled, held + max(min(wanted, self.page_rows), held, at_least))
        return engine.base + len(engine.decisions) - engine.decided

    @property
    def pending(self) -> int:
        return self.engine.decided - self.engine.observed - self.engine.discarded

    @property
    def mean_reward(self) -> float | None:
        return self.engine.reward_sum / self.engine.observed if self.engine.observed else None

    @property
    def stopped(self) -> str | None:
        fired = self.engine.watch.fired
        return RULE_NAMES.get(fired, self.stopped_by) if fired else None

    @property
    def events(self) -> int:
        return self.engine.decided + self.engine.observed + self.engine.discarded

    def flush(self) -> None:
        """Write the open page, if it has changed. Looking at a loaded checkpoint must not touch a live log."""
        if self.events != self.flushed:
            self.archive.write(self.page, self.actions, self.features)
            self.flushed = self.events

    def pages(self) -> Iterator[Page]:
        """Every decision so far."""
        if not self.archive.in_memory and self.engine.base:
            raise InputError("This needs the earlier decisions, and they were not kept in memory (log=True).")
        yield from self.archive.pages
        yield self.page

    def policy(self) -> LinearPolicy | RiverPolicy:
        if self.models is not None:
            return RiverPolicy(self.models, self.actions, self.features)
        ridge = self.engine.ridge
        fit = {"has_missing": self.has_missing, "anchor": ridge.encoder.anchor, "coefficients": ridge.root[:, :, 0]}
        return LinearPolicy(self.actions, self.modelled, **fit)  # type: ignore[arg-type]

    def read_into(self, readings: Matrix, row: int) -> None:
        engine = self.engine
        if engine.tally.published and engine.tally.count:
            scored = join([page.between(engine.warmup, engine.settled) for page in self.pages()])
            engine.tally.model_variance = self.policy().best(Context(self.features, scored.contexts))[1].var()
        settled = engine.tally.count + min(engine.warmup, engine.settled)
        read(engine.sequence, engine.tally, readings, row, max(1 - settled / max(engine.observed, 1), 0.0))

    def _row_in_hand(self) -> dict[str, float]:
        return named(self.features, self.engine.contexts[self.engine.row])

    def _predict(self) -> None:
        assert self.models is not None
        self.engine.menu.means[:] = self.models.means(self._row_in_hand())

    def _teach(self) -> None:
        assert self.models is not None
        decision = self.engine.decisions[self.engine.row]
        step = self.engine.base + self.engine.row
        self.models.learn(step, self._row_in_hand(), int(decision["action"]), float(decision["reward"]))

    def raise_failure(self) -> None:
        """Raise whatever a user's agent or model raised inside the last kernel call."""
        engine = self.engine
        invalid, engine.menu.invalid = engine.menu.invalid, 0
        try:
            raise_failure(engine.predict, engine.rule, engine.explore, engine.teach)
        finally:
            engine.rule.failed = 0
        if invalid:
            raise self.design.agent.invalid_answer()

    def _feed_monitors(self) -> None:
        engine = self.engine
        if self.monitors and not engine.watch.fired:
            self.show_monitors(self.page.between(self.monitored, engine.settled))
        self.monitored = engine.settled

    def show_monitors(self, page: Page) -> None:
        rows = page.between(self.engine.warmup, NEVER).decisions
        rows = rows[(rows["action"] == rows["greedy"]) & (rows["status"] == OBSERVED) & (rows["noise"] > 0)]
        for monitor in self.monitors:
            monitor.take_residuals((rows["reward"] - rows["mean"]) / rows["noise"])

    def consult_monitors(self, status: "Status") -> None:
        """Run those of Python's monitors that are due."""
        engine, observed = self.engine, self.engine.observed
        if observed < engine.next_look:
            return
        self._feed_monitors()
        before, self.looked_at = self.looked_at, observed
        engine.next_look = min((observed // monitor.every + 1) * monitor.every for monitor in self.monitors)
        for monitor in self.monitors:
            if observed // monitor.every > before // monitor.every and not engine.watch.fired and monitor.check(status):
                self.stop(monitor.name)
        if engine.watch.fired:
            engine.next_look = NEVER

    def stop(self, name: str) -> None:
        watch = self.engine.watch
        if not watch.fired:
            watch.fired, watch.fired_at, watch.bound, watch.armed = CUSTOM, self.engine.decided, math.nan, 0
            watch.fired_on, self.stopped_by = self.engine.settled, name
