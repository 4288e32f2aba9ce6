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
from banditsim.online.engine.engine import Trial, agent_key
from banditsim.online.estimators.exploration import is_river_model
from banditsim.online.estimators.readings import COLUMN, FIGURES, new_readings
from banditsim.online.simulation import setup
from banditsim.online.simulation.event_loop import EXPLORATION, REGRET, Stage, play
from banditsim.online.simulation.setup import SimulationOptions
from banditsim.online.simulation.simulator import Simulation
from banditsim.online.simulation.truth import Oracle
from banditsim.online.timing import Timing
from banditsim.worlds.base import World

Columns = dict[str, NDArray[Any]]

_NOTED = (
    *("replication", "look", "steps", "pending", "forced", "stopped", "mean_reward", "regret", "exploration"),
    *("true_dream", "true_current", "true_optimal"),
)
_COUNTS = _NOTED[:5]
_SHORT_RUN = 20_000  # steps; past it, setting up each run afresh costs next to nothing


class _Sheet:
    def __init__(self, world: World, rows: int) -> None:
        self.oracle, self.readings, self.rows = Oracle(world), new_readings(rows), list[tuple[Any, ...]]()

    def note(self, replication: int, look: int, trial: Trial, stage: Stage, policies: Sequence[Any] = ()) -> None:
        engine, totals = trial.engine, stage.totals.tolist()
        trial.read_into(self.readings, len(self.rows))
        truth = self.oracle.measure(trial, stage, policies)
        self.rows.append((
            *(replication, look, engine.decided, trial.pending, engine.clipper.forced),
            *(trial.stopped or "", trial.mean_reward),
            *(totals[REGRET], totals[EXPLORATION], truth.dream, truth.current, truth.optimal),
        ))  # fmt: skip

    def columns(self) -> Columns:
        kinds = {**dict.fromkeys(_NOTED, np.float64), **dict.fromkeys(_COUNTS, np.int64), "stopped": np.str_}
        noted: Columns = {name: np.array([row[at] for row in self.rows], kinds[name]) for at, name in enumerate(_NOTED)}
        return noted | {name: self.readings[:, COLUMN[name]].copy() for name in FIGURES}


def _one_by_one(
    sheet: _Sheet, world: World, design: Config, timing: Timing, replications: range, looks: Sequence[int]
) -> None:
    for replication in replications:
        simulation = Simulation(
            world, design, timing, looks[-1], log=design.variance == "published", replication=replication
        )
        for look in looks:
            while not simulation.finished(look):
                simulation.advance(look)
            sheet.note(replication, look, simulation._trial, simulation._stage, simulation._policies)


def _in_groups(
    sheet: _Sheet, world: World, design: Config, timing: Timing, replications: range, looks: Sequence[int]
) -> None:
    """Short runs share one draw of the world and one engine, which is wound back between them."""
    steps, trial = looks[-1], Trial(design, world.actions, world.features, world.has_missing)
    trial.rewrite_page(0, steps)
    engine, stage = trial.engine, setup.new_stage(trial, timing, steps)
    stage.heap = np.empty((steps, 3))
    rewind = Rewind([engine, stage], skip=("decisions", "contexts", "probabilities", "heap", "snapshots", "work"))
    group_size = max(setup.block_rows(world) // steps, 1)
    for start in range(0, len(replications), group_size):
        group = replications[start : start + group_size]
        keys = [setup.world_key(design.seed, replication) for replication in group]
        block = setup.draw_block(world, timing, Draws(keys, 0, steps))
        for place, replication in enumerate(group):
            rewind()
            engine.key, first = agent_key(design.seed, replication), place * steps
            for look in looks:
                play(engine, stage, block, first + engine.decided, first + look, np.inf)
                sheet.note(replication, look, trial, stage)


def run_replications(
    world: World,
    agent: Any,
    replications: range,
    *,
    steps: int | None = None,
    looks: Sequence[int] = (),
    **options: Unpack[SimulationOptions],
) -> Columns:
    """A row for each replication at each look and at the end. A run that has stopped stays as it was.

    `stopped` is empty for a run that has not. `exploration` sums the probability of exploring over all steps so far.
    """
    design, timing = setup.plan(world, agent, **options)
    last = setup.check_steps(world, steps)
    looks = sorted({*(int(look) for look in looks if 0 < look < last), last})
    sheet = _Sheet(world, len(replications) * len(looks))
    compiled = built_in_name(design.agent) and not design.monitors and not is_river_model(design.exploration)
    with one_thread():
        (_in_groups if compiled and last <= _SHORT_RUN else _one_by_one)(
            sheet, world, design, timing, replications, looks
        )
    return sheet.columns()
