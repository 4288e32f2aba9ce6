"""Many runs of one setting. Replication i depends on the seed and i alone, and replication 0 is `simulate`'s run."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from banditsim.agents.loading import built_in_name
from banditsim.jit.draws import Draws
from banditsim.jit.lapack import one_thread
from banditsim.jit.rewind import Rewind
from banditsim.online.engine.config import Config
from banditsim.online.engine.engine import Engine, agent_key
from banditsim.online.engine.estimates import EstimatorGroup
from banditsim.online.engine.exploration import is_river_classifier
from banditsim.online.estimators.base import WINNER, named
from banditsim.online.estimators.current import FIRST
from banditsim.online.simulation import setup
from banditsim.online.simulation.event_loop import EXPLORATION, REGRET, run_block
from banditsim.online.simulation.setup import SimulationOptions
from banditsim.online.simulation.simulator import Process, Simulation
from banditsim.online.simulation.truth import Oracle, Truth
from banditsim.online.timing import Timing
from banditsim.worlds.base import World

Columns = dict[str, NDArray[Any]]

_COUNTS = ("replication", "look", "steps", "pending", "forced", "late", "winner")
_NOTED = (*_COUNTS, "stopped", "mean_reward", "regret", "exploration", "true_dream", "true_current", "true_optimal")
_SHORT_RUN = 20_000  # steps; past it, setting up each run afresh costs next to nothing
_OVERWRITTEN = ("decisions", "contexts", "probabilities", "predictions", "metrics", "heap", "snapshots", "work")


class _Results:
    """A row for each replication at each look. Readings are turned into figures at the end, all at once."""

    def __init__(self, engine: Engine, names: Sequence[str], rows: int, *, truth: bool) -> None:
        self.measures_truth = truth
        self.engine, self.names, self.noted, self.played = engine, names, list[tuple[Any, ...]](), list[Any]()
        self.group = EstimatorGroup(engine.state.feed, [engine.estimators[name] for name in names])
        self.readings, self.at_stop, self.model_variance = (
            np.empty((rows, self.group.width)),
            np.zeros(rows, bool),
            np.zeros(rows),
        )

    def note(self, replication: int, look: int, oracle: Oracle, world: World) -> None:
        engine, state, row, totals = oracle.engine, oracle.engine.state, len(self.noted), oracle.clock.totals.tolist()
        if engine is self.engine:
            state.feed.learnt = state.observed
            self.group.read(np.array([state.settled]), self.readings[row:], state.settled)
        else:
            self.readings[row] = np.concatenate([engine.estimators.reading(name) for name in self.names])
        stopping, first = state.stopping, engine.estimators["current"].sums.reading[FIRST]
        self.at_stop[row] = stopping.fired and stopping.settled == state.settled
        self.model_variance[row] = engine.model_variance() or 0.0
        truth = oracle.measure(world, first) if self.measures_truth else Truth(None, np.nan, np.nan)
        self.played.append(state.played.copy())
        self.noted.append((
            *(replication, look, state.decided, engine.pending, state.clipper.forced, state.late.count),
            *(stopping.action if stopping.fired == WINNER else -1, engine.stopped or "", engine.mean_reward),
            *(totals[REGRET], totals[EXPLORATION], truth.dream, truth.current, truth.optimal),
        ))  # fmt: skip

    def columns(self) -> Columns:
        kinds = {**dict.fromkeys(_NOTED, np.float64), **dict.fromkeys(_COUNTS, np.int64), "stopped": np.str_}
        noted: Columns = {
            name: np.array([row[at] for row in self.noted], kinds[name]) for at, name in enumerate(_NOTED)
        }
        published = {"model_variance": self.model_variance} if self.engine.config.variance == "published" else {}
        figures = self.group.figures(self.readings, self.at_stop, **published)
        if "actions" in self.names:
            figures |= {"arm_count": np.array(self.played), "sure_best": figures.pop("winner")}
        no_gain = named("gain", np.full((4, len(self.noted)), np.nan)) | {
            "gain_sequence_lower": np.full(len(self.noted), np.nan)
        }
        return noted | no_gain | {name: np.array(column) for name, column in figures.items() if name != "matched"}


def _in_groups(results: _Results, world: World, timing: Timing, replications: range, looks: Sequence[int]) -> None:
    """Short runs share one draw of the world and one engine, which is wound back between them."""
    steps, engine = looks[-1], results.engine
    engine.rewrite_buffer(0, steps)
    state, seed, clock = engine.state, engine.config.seed, setup.new_clock(timing, steps)
    oracle, clock.heap = Oracle(engine, clock), np.empty((2 * steps, 3))
    rewind = Rewind([state, clock, *(estimator.sums for estimator in engine.estimators.built.values())], _OVERWRITTEN)
    group_size = max(setup.block_rows(world) // steps, 1)
    for start in range(0, len(replications), group_size):
        group = replications[start : start + group_size]
        keys = [setup.world_key(seed, replication) for replication in group]
        block = setup.draw_block(world, timing, Draws(keys, 0, steps), engine)
        for place, replication in enumerate(group):
            rewind()
            state.key, first = agent_key(seed, replication), place * steps
            for look in looks:
                run_block(state, clock, block, first + state.decided, first + look, np.inf)
                results.note(replication, look, oracle, world)


def _is_all_compiled(world: World, config: Config, timing: Timing) -> bool:
    in_python = config.monitors or config.estimators or config.sticky or is_river_classifier(config.exploration)
    ridge = config.agent.model == "ridge" and world.action_features is None
    return bool(built_in_name(config.agent) and ridge and not in_python and timing.refresh is None)


def run_replications(
    world: World,
    agent: Any,
    replications: range,
    *,
    steps: int | None = None,
    looks: Sequence[int] = (),
    processes: Sequence[Process] = (),
    warm_start: Any = None,
    arms: bool = False,
    truth: bool = True,
    **options: Unpack[SimulationOptions],
) -> Columns:
    """A row for each replication at each look and at the end. A run that has stopped stays as it was.

    `stopped` is empty for a run that has not, and `winner` -1 unless a `Winner` monitor named an action. `exploration`
    sums the probability of exploring over all steps so far. With `arms`, the columns `arm`, `difference`, their errors
    and bounds, `arm_count` and `reference` have an entry for each action, and `leader` is the one that seems best.
    Without `truth`, true values are not measured.
    """
    config, timing = setup.plan(world, agent, **options)
    last = setup.check_steps(world, steps)
    looks = sorted({*(int(look) for look in looks if 0 < look < last), last})
    names = ["dream", "current", "ceiling", "baselines", *(estimator.name for estimator in config.estimators)]
    names += ["gain"] * ("baseline" in config.rules) + ["actions"] * arms
    shared: dict[str, Any] = {"warm_start": warm_start, "wanted": names}
    with one_thread():
        results = _Results(
            setup.new_engine(world, config, timing, log=True, **shared),
            names,
            len(replications) * len(looks),
            truth=truth,
        )
        if (
            _is_all_compiled(world, config, timing)
            and results.engine.model.rewinds
            and not processes
            and last <= _SHORT_RUN
        ):
            _in_groups(results, world, timing, replications, looks)
            return results.columns()
        for replication in replications:
            simulation = Simulation(
                world, config, timing, last, log=config.variance == "published", replication=replication, **shared
            )
            simulation.start(processes)
            for look in looks:
                simulation.run_to(look)
                results.note(replication, look, simulation.oracle, simulation.world)
    return results.columns()
