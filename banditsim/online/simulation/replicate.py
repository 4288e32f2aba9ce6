"""Many runs of one setting. Replication i depends on the seed and i alone, and replication 0 is `simulate`'s run.

Setting up a run and reading its figures cost as much as twenty thousand steps. So short runs of a compiled engine are
made side by side: one engine is wound back between them, and their rows are scored as one block.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.draws import Draws
from banditsim.jit.lapack import one_thread
from banditsim.jit.rewind import Rewind
from banditsim.online.engine.decider import agent_key
from banditsim.online.engine.engine import Engine
from banditsim.online.estimators.base import Figures, named
from banditsim.online.estimators.block import Block
from banditsim.online.estimators.inference import Reading
from banditsim.online.estimators.rules import Stop, last_horizon
from banditsim.online.records import NEVER, DecisionBuffer, LogChunk
from banditsim.online.results.figures import shown_figures
from banditsim.online.simulation import setup
from banditsim.online.simulation.event_loop import EXPLORATION, REGRET, WorldBlock, deliver_due, run_block
from banditsim.online.simulation.setup import SimulationOptions
from banditsim.online.simulation.simulator import Process, Simulation
from banditsim.online.simulation.truth import Oracle
from banditsim.online.timing import Timing
from banditsim.stats.looks import stretch_start
from banditsim.stats.running import KEPT, Running
from banditsim.worlds.base import World

Columns = dict[str, NDArray[Any]]

FIGURES = ("dream", "sequence", "current", "ceiling", "baselines")
_COUNTS = ("replication", "look", "steps", "settled", "pending", "forced", "late", "winner")
_NUMBERS = ("mean_reward", "regret", "exploration", "true_dream", "true_current", "true_optimal", "true_policy")
_UNKNOWN = (None,) * 4
_SHORT_RUN = 16_384
_TRIED_LENGTHS = (256, 2_048)  # at which runs with monitors are first looked at for a stop
_GROUP_ROWS = 2**15


def _true_values(oracle: Oracle, world: World, start: int | None = None) -> tuple[float | None, ...]:
    truth = oracle.measure(world, start)
    return truth.dream, truth.current, truth.optimal, oracle.policy_value(world, start)


def _counters(replication: int, look: int, oracle: Oracle, stop: Stop | None, true: tuple[Any, ...]) -> tuple[Any, ...]:
    """The values of `_COUNTS` and `_NUMBERS`, the monitor that fired, and each action's count."""
    engine = oracle.engine
    state = oracle.engine.state
    totals = oracle.clock.totals
    winner = stop.action if stop is not None and stop.monitor == "winner" else -1
    counts = (replication, look, state.decided, state.settled, engine.pending, state.clipper.forced)
    mean_reward = state.reward_sum / state.settled_rewards if state.settled_rewards else None
    numbers = (mean_reward, totals[REGRET], totals[EXPLORATION], *true)
    return (*counts, engine.history.late_count, winner), numbers, stop.monitor if stop else "", state.played.copy()


def _columns(counters: Sequence[tuple[Any, ...]], figures: Figures) -> Columns:
    counts, numbers, stopped, played = zip(*counters, strict=True)
    columns = dict(zip(_COUNTS, np.array(counts, np.int64).T, strict=True))
    columns |= dict(zip(_NUMBERS, np.array(numbers, np.float64).T, strict=True))
    if "arm" in figures:
        columns["arm_count"] = np.array(played)
    kept = {name: column for name, column in figures.items() if not name.startswith(("pair", "matched", "contends"))}
    return named("gain", np.full((4, len(counters)), np.nan)) | kept | columns | {"stopped": np.array(stopped, np.str_)}


class _SideBySide:
    """Runs of at most `length` steps."""

    def __init__(self, engine: Engine, world: World, timing: Timing, length: int) -> None:
        self.engine = engine
        self.world = world
        self.timing = timing
        self.length = length
        self.is_published = engine.config.variance == "published"
        # With delays, runs have settled different counts. Totals are then kept at every row, or each run is read alone,
        # so that no bit of a run's figures depends on the others in its group.
        self.at_every_row = not timing.is_immediate and length <= _TRIED_LENGTHS[-1]
        self.size = max(_GROUP_ROWS // length, 1) if timing.is_immediate or self.at_every_row else 1
        engine.state.buffer = DecisionBuffer.of(LogChunk.blank(0, self.size * length, engine.layout))
        self.oracle = Oracle(engine, setup.new_clock(timing, length))
        setup.make_heap_room(self.oracle.clock, timing, length)
        self.rewind = Rewind([engine.state, self.oracle.clock], setup.OVERWRITTEN)

    def draw(self, group: Sequence[int]) -> WorldBlock:
        keys = [setup.world_key(self.engine.config.seed, replication) for replication in group]
        return setup.draw_block(self.world, self.timing, Draws(keys, 0, self.length), self.engine)

    def run(
        self, block: WorldBlock, place: int, replication: int, looks: Sequence[int], pause_at: int
    ) -> Iterator[int]:
        """Make one run into its own rows of the buffer, and pause at each look."""
        state = self.engine.state
        clock = self.oracle.clock
        first = place * self.length
        self.rewind()
        state.key = agent_key(self.engine.config.seed, replication)
        state.buffer.first = -first
        state.pause_at_settled = pause_at
        for look in looks:
            run_block(state, clock, block, first + state.decided, first + min(look, self.length), np.inf)
            if state.decided == last_horizon(self.engine.config.rules) and state.settled < pause_at:
                deliver_due(state, clock, np.inf)
            yield look

    def reading(self, runs: int, names: Sequence[str], wanted: NDArray[np.int64], stopped_at: Any = NEVER) -> Reading:
        """The figures of the first runs in the buffer, after each of these numbers of settled decisions."""
        inference = self.engine.inference
        rows = int(wanted[-1])
        tables = self.engine.state.buffer.chunk.tables.values()
        chunk = LogChunk(
            0, *(table.reshape(self.size, self.length, *table.shape[1:])[:runs, :rows] for table in tables)
        )
        origin = np.nan_to_num(chunk.decisions["reward"][:, :1])
        setting = replace(self.engine.setting(), origin=origin, first_rewarded=0, stopped_at=stopped_at)
        ends = np.arange(1, rows + 1) if self.at_every_row else np.union1d(inference.looks(0, rows), wanted)
        whole = inference.add_block(inference.with_needs(names), {}, Block(chunk, setting), ends)
        places = ends.searchsorted(wanted)
        running = Running({}, 0, wanted)
        running.totals = {name: array[..., places] for name, array in whole.totals.items() if not name.endswith(KEPT)}
        return Reading(running, setting, inference.estimators)

    def stops(self, group: Sequence[int], block: WorldBlock) -> list[Stop | None]:
        """The first monitor to fire in each run, or a guardrail that breaks before the run has paused."""
        inference = self.engine.inference
        settled = []
        for place, replication in enumerate(group):
            for _ in self.run(block, place, replication, [self.length], NEVER):
                settled.append(self.engine.settled)
        looks = inference.looks(0, max(settled))
        if not len(looks):
            return [None] * len(group)
        with np.errstate(all="ignore"):
            claims = list(self.reading(len(group), inference.watched(), looks).rules.claims())
        shape = (len(group), len(looks))
        claims = [claim._replace(holds=np.broadcast_to(claim.holds, shape)) for claim in claims]
        holds = np.array([claim.holds for claim in claims]) & (looks <= np.array(settled)[:, None])
        stops: list[Stop | None] = [None] * len(group)
        for place in np.flatnonzero(holds.any(axis=(0, 2))).tolist():
            look = int(holds[:, place].any(axis=0).argmax())
            stops[place] = claims[holds[:, place, look].argmax()].stop_at((place, look), int(looks[look]))
        return stops

    def columns(self, ends: dict[int, Stop | None], looks: Sequence[int], names: Sequence[str], truth: bool) -> Columns:
        """`ends` has the stop of each replication in a group."""
        group = list(ends)
        stops = list(ends.values())
        block = self.draw(group)
        counters = []
        state = self.engine.state
        starts = stretch_start(np.arange(self.length + 1)).tolist()
        variances = []
        for place, (replication, stop) in enumerate(zip(group, stops, strict=True)):
            for look in self.run(block, place, replication, looks, NEVER if stop is None else stop.step):
                known = _true_values(self.oracle, self.world, starts[state.settled]) if truth else _UNKNOWN
                has_stopped = stop is not None and state.settled >= stop.step
                counters.append(_counters(replication, look, self.oracle, stop if has_stopped else None, known))
                variances.append(self._model_variance(place) if self.is_published else np.nan)
        settled = np.maximum([counts[_COUNTS.index("settled")] for counts, *_ in counters], 1).reshape(len(group), -1)
        stopped_at = np.array([[NEVER if stop is None or stop.monitor == "horizon" else stop.step] for stop in stops])
        # The last look is read by itself, so that no bit of its figures depends on which others were asked for.
        spans = (slice(-1), slice(-1, None)) if len(looks) > 1 else (slice(None),)
        model_variance = np.reshape(variances, settled.shape)
        parts = [self._figures(names, settled[:, span], stopped_at, model_variance[:, span]) for span in spans]
        figures = {name: np.concatenate([part[name] for part in parts], axis=1) for name in parts[0]}
        return _columns(counters, {name: table.reshape(-1, *table.shape[2:]) for name, table in figures.items()})

    def _model_variance(self, place: int) -> float:
        """The second term of the published variance, for the run that has paused."""
        state = self.engine.state
        contexts = state.buffer.contexts[place * self.length :]
        return self.engine.variance_of_highest_mean(contexts[state.warmup : state.settled])

    def _figures(self, names: Sequence[str], settled: NDArray[np.int64], stopped_at: Any, variances: Any) -> Figures:
        """Each figure with the runs along its first axis and the looks along its second, as `settled` has them."""
        wanted = np.unique(settled)
        runs = len(settled)
        reading = self.reading(runs, ["gate", *names, *["published"] * self.is_published], wanted, stopped_at)
        model_variance = np.zeros((runs, len(wanted)))
        np.put_along_axis(model_variance, wanted.searchsorted(settled), variances, axis=1)
        figures = {}
        for name, table in shown_figures(reading, names, model_variance if self.is_published else None).items():
            table = np.broadcast_to(table, (*table.shape[:-2], runs, len(wanted)))
            table = table[..., np.arange(runs)[:, None], wanted.searchsorted(settled)]
            figures[name] = np.moveaxis(table, (-2, -1), (0, 1))
        return figures


def _in_groups(runs: Sequence[Any], size: int) -> Iterator[Sequence[Any]]:
    return (runs[start : start + size] for start in range(0, len(runs), size))


def run_replications(
    world: World,
    agent: Any,
    replications: range,
    *,
    steps: int | None = None,
    looks: Sequence[int] = (),
    processes: Sequence[Process] = (),
    warm_start: Any = None,
    figures: Sequence[str] = FIGURES,
    arms: bool = False,
    truth: bool = True,
    **options: Unpack[SimulationOptions],
) -> Columns:
    """A row for each replication at each look and at the end. A run that has stopped stays as it was.

    `stopped` is empty for a run that has not, and `winner` -1 unless a `Winner` monitor named an action. `exploration`
    sums the probability of exploring over all steps so far. `figures` are the estimators to read. With `arms`, the
    columns `arm`, `difference`, their errors and bounds, `arm_count` and `reference` have an entry for each action, and
    `leader` is the one that seems best. Without `truth`, true values are not measured.
    """
    config, timing = setup.plan(world, agent, **options)
    last = setup.check_steps(world, steps, config)
    looks = sorted({*(int(look) for look in looks if 0 < look < (steps or last)), steps or last})
    names = [*figures, *(estimator.name for estimator in config.estimators)]
    names += ["gain"] * ("baseline" in config.rules)
    if arms:
        names += ["actions", "personalising"] if world.features else ["actions"]
    shared: dict[str, Any] = {"warm_start": warm_start, "wanted": [*names, "gate"]}
    parts = []
    left = list(replications)
    with one_thread():
        for length in _lengths(last, has_monitors=bool(config.rules)):
            if not left or processes:
                break
            engine = setup.new_engine(world, config, timing, log=True, **shared)
            if not _fits_side_by_side(engine, world, timing):
                break
            runner = _SideBySide(engine, world, timing, length)
            stops: list[Stop | None] = [None] * len(left)
            if config.rules:
                stops = [
                    stop for group in _in_groups(left, runner.size) for stop in runner.stops(group, runner.draw(group))
                ]
            ended = [(run, stop) for run, stop in zip(left, stops, strict=True) if stop is not None or length == last]
            parts += [runner.columns(dict(group), looks, names, truth) for group in _in_groups(ended, runner.size)]
            left = sorted(set(left) - {run for run, _ in ended})
        for replication in left:
            keeps_log = config.variance == "published"
            simulation = Simulation(world, config, timing, last, log=keeps_log, replication=replication, **shared)
            simulation.start(processes)
            for look in looks:
                simulation.run_to(min(look, last))
                known = _true_values(simulation.oracle, simulation.world) if truth else _UNKNOWN
                counters = _counters(replication, look, simulation.oracle, simulation.standing_stop, known)
                shown = {name: column[None, ..., 0] for name, column in simulation.figures(*names).items()}
                parts.append(_columns([counters], shown))
    return _joined(parts)


def _lengths(last: int, *, has_monitors: bool) -> list[int]:
    tried = [length for length in _TRIED_LENGTHS if has_monitors and 4 * length <= last]
    return tried + [last] * (last <= _SHORT_RUN)


def _fits_side_by_side(engine: Engine, world: World, timing: Timing) -> bool:
    """The rows of such runs must have nothing that is scored by code of their own: no units, windows or drift test."""
    config = engine.config
    if config.variance == "published" and not timing.is_immediate:  # the model can then change while no row settles
        return False
    is_plain = not (config.estimators or "drift" in config.rules or world.has_units)
    return setup.can_rewind(engine) and is_plain and timing.refresh is None and timing.window is None


def _joined(parts: Sequence[Columns]) -> Columns:
    """In the order of the replications. A figure that only some runs have is NaN in the others."""
    models = {name: column for part in parts for name, column in part.items()}
    columns = {
        name: np.concatenate([part.get(name, np.full((len(part["look"]), *model.shape[1:]), np.nan)) for part in parts])
        for name, model in models.items()
    }
    order = np.argsort(columns["replication"], kind="stable")
    return {name: column[order] for name, column in columns.items()}
