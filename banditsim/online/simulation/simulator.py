"""The simulator. SimPy keeps the clock and users' processes; between two of its events, the kernel runs the steps."""

import hashlib
import json
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, Unpack

import simpy

from banditsim import limits
from banditsim.errors import InputError
from banditsim.jit.draws import Draws
from banditsim.jit.lapack import one_thread
from banditsim.models.river import RiverPolicy
from banditsim.online.engine.config import Config
from banditsim.online.engine.engine import Trial, agent_key
from banditsim.online.interrupts import Interrupted, deferred_interrupts
from banditsim.online.results.status import Status
from banditsim.online.simulation import setup
from banditsim.online.simulation.event_loop import Block, play
from banditsim.online.simulation.resuming import resume_simulation, save_simulation
from banditsim.online.simulation.run import Run
from banditsim.online.simulation.setup import SimulationOptions
from banditsim.online.timing import Timing
from banditsim.outputs import check_outputs, strict_json
from banditsim.worlds.base import World
from banditsim.worlds.shifts import Drift

Process = Callable[["Simulation"], Generator[Any, Any, Any]]

CHECKPOINT_SECONDS = 60.0
_SLICE_SECONDS = 0.1  # the longest that a kernel call should keep progress and Ctrl-C waiting


class Simulation(Status):
    """A run in progress, as a user's process or monitor sees it: the intervals so far, `env`, `world` and `stop`."""

    def __init__(
        self, world: World, design: Config, timing: Timing, steps: int, *, log: bool = True, replication: int = 0
    ) -> None:
        self._trial = trial = Trial(design, world.actions, world.features, world.has_missing, log=log)
        if log:
            hint = "Take fewer steps, or keep no log (--no-log, log=False): the intervals do not need it."
            limits.check_limit(f"Bytes in the log of {steps:,} steps", steps * trial.row_bytes, limits.LOG_BYTES, hint)
        trial.engine.key, self._key = agent_key(design.seed, replication), setup.world_key(design.seed, replication)
        self._world, self._timing, self._last_step = world, timing, steps
        self._stage = setup.new_stage(trial, timing, steps)
        self._policies: list[RiverPolicy] = []
        self._block: Block | None = None
        self._block_start = self._block_stop = 0
        self._slice = 256
        self.env = simpy.Environment()

    @property
    def world(self) -> World:
        """Assigning a world with the same actions and features changes it from the next step on."""
        return self._world

    @world.setter
    def world(self, world: World) -> None:
        self._world, self._block_stop = Drift(self._world, world, at=self.steps), self.steps

    def stop(self, name: str = "process") -> None:
        self._trial.stop(name)

    def result(self) -> Run:
        return Run(self._trial, self._stage, self._world, self._timing, self._policies)

    def finished(self, step: int) -> bool:
        return self.steps >= step or self.stopped is not None

    def advance(self, last_step: int, until: float = float("inf")) -> None:
        """Make one kernel call: up to a step or a time, the end of a block or page, or a monitor's turn."""
        trial, stage, step = self._trial, self._stage, self.steps
        if self._block is None or step >= self._block_stop:
            self._block_start, self._block_stop = step, min(step + setup.block_rows(self._world), self._last_step)
            self._block = setup.draw_block(self._world, self._timing, Draws([self._key], step, self._block_stop))
            setup.make_heap_room(stage, self._block, self._block_stop - step)
        stop = min(last_step, self._block_stop, step + self._slice, step + trial.make_room(self._last_step - step))
        if trial.models is not None:
            self._note_river_policy()
            stop = min(stop, stage.snapshot_steps[len(self._policies)])
        started = time.monotonic()
        play(trial.engine, stage, self._block, step - self._block_start, int(stop) - self._block_start, until)
        pace = (self.steps - step) / (time.monotonic() - started + 1e-6)
        self._slice = max(int(pace * _SLICE_SECONDS), 16)
        trial.raise_failure()
        trial.consult_monitors(self)

    def _note_river_policy(self) -> None:
        trial = self._trial
        while trial.models is not None and self._stage.snapshot_steps[len(self._policies)] <= self.steps:
            self._policies.append(RiverPolicy(trial.models, trial.actions, trial.features))

    def arrivals(self, between: Callable[[], bool]) -> Generator[simpy.Event, Any, None]:
        """The SimPy process of the contexts. `between` runs after each kernel call, and may end the run."""
        while not self.finished(self._last_step):
            self.advance(self._last_step, float(self.env.peek()))
            if between():
                return
            yield self.env.timeout(max(self._stage.clock - self.env.now, 0))

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must agree on. The first rows stand for a world's data and formulas."""
        rows = self._world.rows(Draws([0], 0, min(self._world.most_steps or 512, 512)))
        digest = hashlib.sha256(b"".join(table.astype("f4").tobytes() for table in rows)).hexdigest()
        settings = self._world.settings() | self._trial.design.settings() | self._timing.settings()
        return json.loads(strict_json(settings | {"data": digest, "log": self._trial.archive.in_memory}))


def simulate(
    world: World,
    agent: Any = None,
    *,
    steps: int | None = None,
    log: bool = True,
    processes: Sequence[Process] = (),
    checkpoint: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[SimulationOptions],
) -> Run:
    """Run an agent (by default UCB) in a world for `steps` (by default 2,000), or until a monitor fires.

    log: keep every decision, for `run.log`, `run.trace` and charts. Without it, memory stays flat.
    processes: SimPy generator functions, each given the `Simulation`. Decision n arrives at time n - 1.
    checkpoint: a file that is saved every minute, on Ctrl-C and at the end. With `resume`, the run goes on from it;
        with `overwrite`, it starts afresh.
    The other options are those of `SimulationOptions` and `ConfigOptions`.

    Ctrl-C raises `Interrupted`, a KeyboardInterrupt whose `run` holds what was done.
    """
    design, timing = setup.plan(world, agent, **options)
    last_step = setup.check_steps(world, steps)
    simulation = Simulation(world, design, timing, last_step, log=bool(log))
    save = _checkpointer(simulation, checkpoint, resume=resume, overwrite=overwrite, processes=processes)
    saved_at = time.monotonic()

    def between() -> bool:
        nonlocal saved_at
        if progress is not None:
            progress(simulation.steps / last_step)
        if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            save()
            saved_at = time.monotonic()
        return interrupt.is_set()

    for process in processes:
        simulation.env.process(process(simulation))
    with deferred_interrupts() as interrupt, one_thread():
        simulation.env.run(until=simulation.env.process(simulation.arrivals(between)))
        save()
    run = simulation.result()
    if interrupt.is_set():
        run.interrupted = not simulation.finished(last_step)
        raise Interrupted(run)
    return run


def _checkpointer(
    simulation: Simulation, path: str | Path | None, *, resume: bool, overwrite: bool, processes: Sequence[Process]
) -> Callable[[], None]:
    """Resume if asked to, and return the function that saves."""
    if path is None:
        if resume:
            raise InputError("resume needs the checkpoint to resume from.")
        return lambda: None
    if processes:
        raise InputError("A SimPy process cannot be saved, so a run that has processes cannot have a checkpoint.")
    check_outputs([path], overwrite=resume or overwrite)
    trial, stage, identity = simulation._trial, simulation._stage, simulation.identity()
    if resume and Path(path).exists():
        resume_simulation(path, trial, stage, identity, simulation._last_step)
        simulation.env = simpy.Environment(stage.clock)
    return lambda: save_simulation(path, trial, stage, identity)
