"""The simulator. SimPy runs whatever happens at a simulated time; between two of its events, the kernel runs steps."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, Unpack

import simpy

from banditsim import limits
from banditsim.errors import InputError
from banditsim.jit.draws import Draws
from banditsim.jit.lapack import one_thread
from banditsim.jit.rewind import Rewind
from banditsim.online.engine.config import Config
from banditsim.online.engine.decider import agent_key
from banditsim.online.estimators.rules import last_horizon
from banditsim.online.interrupts import Interrupted, deferred_interrupts
from banditsim.online.records import NEVER
from banditsim.online.results.status import Status
from banditsim.online.simulation import setup
from banditsim.online.simulation.checkpoints import config_for, resume_simulation, save_simulation
from banditsim.online.simulation.event_loop import WorldBlock, deliver_due, run_block
from banditsim.online.simulation.processes import Events, Every
from banditsim.online.simulation.run import Run
from banditsim.online.simulation.setup import SimulationOptions
from banditsim.online.simulation.truth import Oracle, RequestOracle
from banditsim.online.timing import Timing
from banditsim.outputs import check_outputs, strict_json
from banditsim.worlds.base import World
from banditsim.worlds.requests import FromRequests
from banditsim.worlds.shifts import Succession

Process = Callable[["Simulation"], Events]

CHECKPOINT_SECONDS = 60.0
_FIRST_SLICE = 256
_LEAST_AHEAD = 2_048  # steps that a run with monitors takes before they are first judged
_SLICE_SECONDS = 0.1  # the longest that a kernel call should keep progress and Ctrl-C waiting


def _digest(*tables: Any) -> str:
    return hashlib.sha256(b"".join(table.astype("f4").tobytes() for table in tables)).hexdigest()


class Simulation(Status):
    """A run in progress, as a user's process or monitor sees it: the intervals so far, `env`, `world` and `stop`."""

    def __init__(
        self,
        world: World,
        config: Config,
        timing: Timing,
        steps: int,
        *,
        log: bool = True,
        replication: int = 0,
        **engine: Any,
    ) -> None:
        super().__init__()
        self.engine = setup.new_engine(world, config, timing, log=log, **engine)
        self.engine.state.key = agent_key(config.seed, replication)
        self._key = setup.world_key(config.seed, replication)
        self._world = world
        self._timing = timing
        self._last_step = steps
        self._check_log_size()
        oracle = RequestOracle if isinstance(world, FromRequests) else Oracle
        self.oracle = oracle(self.engine, setup.new_clock(timing, steps), self._key)
        self._warm = _digest(*self.engine.model.stored().values()) if self.engine.state.head_start else None
        self._block: WorldBlock | None = None
        self._block_start = self._block_stop = 0
        self._slice = _FIRST_SLICE
        self.env = simpy.Environment()

    def _check_log_size(self) -> None:
        """With candidates, the size of a row is known only once some have been drawn."""
        if self.engine.history.in_memory:
            size = self._last_step * self.engine.layout.row_bytes
            hint = "Take fewer steps, or keep no log (--no-log, log=False): the intervals do not need it."
            limits.check_limit(f"Bytes in the log of {self._last_step:,} steps", size, limits.LOG_BYTES, hint)

    @property
    def world(self) -> World:
        """Assigning a world with the same actions and features changes it from the next step on."""
        return self._world

    @world.setter
    def world(self, world: World) -> None:
        self._world = Succession.of(self._world, world, at=self.steps)
        self._block_stop = self.steps

    def stop(self, name: str = "process") -> None:
        self.engine.stop(name)

    def result(self) -> Run:
        return Run(self.oracle, self._world, self._timing)

    def finished(self, step: int) -> bool:
        return self.steps >= step or self.engine.inference.stop is not None

    def start(self, processes: Sequence[Process]) -> None:
        """Start the refreshes, if there are any, and these processes."""
        refreshes = [] if self._timing.refresh is None else [Every(self._timing.refresh, Simulation._refresh)]
        for process in [*refreshes, *processes]:
            events: Any = process(self) if callable(process) else None
            if not isinstance(events, Generator):
                raise InputError(f"A process must be a generator function of the simulation, and {process!r} is not.")
            self.env.process(events)

    def run_to(self, step: int, between: Callable[[], bool] = bool) -> None:
        """`between` runs after each kernel call, and may end the run."""
        self.env.run(until=self.env.process(self._arrivals(step, between)))

    def _arrivals(self, last_step: int, between: Callable[[], bool]) -> Events:
        while True:
            yield self.env.timeout(max(self.oracle.clock.now - self.env.now, 0))
            if self.finished(last_step):
                return
            self._advance(last_step, float(self.env.peek()))
            if between():
                return

    def _advance(self, last_step: int, until: float) -> None:
        """Run the kernel up to a step or a time, the end of a block or of the buffer, or a monitor's turn."""
        engine = self.engine
        step = self.steps
        if self._block is None or step >= self._block_stop:
            draws = Draws([self._key], step, min(step + setup.block_rows(self._world), self._last_step))
            self._block = setup.draw_block(self._world, self._timing, draws, engine)
            self._block_start = step
            self._block_stop = step + len(self._block.means)
            if step == 0:
                self._check_log_size()
            setup.make_heap_room(self.oracle.clock, self._timing, len(draws))
        room = engine.make_room(self._last_step - step)
        engine.drop_rows()
        stop = int(min(last_step, self._block_stop, step + room))
        verdict_at = engine.inference.next_verdict_at()
        if verdict_at <= stop and setup.can_rewind(engine):
            self._run_ahead(min(stop, step + max(3 * step, _LEAST_AHEAD)), until)
        else:
            started = time.monotonic()
            self._run(min(stop, step + self._slice), until, verdict_at)
            pace = (self.steps - step) / (time.monotonic() - started + 1e-6)
            self._slice = max(int(pace * _SLICE_SECONDS), 16)
        engine.watch()
        if self.steps == last_horizon(engine.config.rules) and engine.inference.stop is None:
            self._deliver(math.inf)  # the last user has come, and the experiment waits for the last reward
        engine.stop(engine.consult_own_monitors(self))

    def _run(self, stop: int, until: float, pause_at: int) -> None:
        state = self.engine.state
        offset = self._block_start
        assert self._block is not None
        state.pause_at_settled = pause_at
        run_block(state, self.oracle.clock, self._block, self.steps - offset, stop - offset, until)
        self._after_kernel()

    def _run_ahead(self, stop: int, until: float) -> None:
        """Judging many looks at once is far quicker. If a monitor fired at one, go back and run only that far."""
        engine = self.engine
        clock = self.oracle.clock
        rewind = Rewind([engine.state, clock], setup.OVERWRITTEN)
        changing = (engine.chunk.between(engine.settled, NEVER).decisions, clock.heap[: clock.waiting])
        before = [array.copy() for array in changing]
        late_count = engine.history.late_count
        self._run(stop, until, NEVER)
        engine.watch(until_stop=True)
        if engine.inference.stop is not None:
            rewind()
            for array, earlier in zip(changing, before, strict=True):
                array[:] = earlier
            engine.history.late_count = late_count
            self._run(stop, until, engine.inference.stop.step)

    def _deliver(self, until: float) -> None:
        deliver_due(self.engine.state, self.oracle.clock, until)
        self._after_kernel()
        self.engine.watch()

    def _refresh(self) -> None:
        if self.engine.inference.stop is None:
            self.oracle.clock.refreshed = self.env.now
            self._deliver(float(self.env.now))
            self.engine.stop(self.engine.consult_own_monitors(self))

    def _after_kernel(self) -> None:
        clock = self.oracle.clock
        history = self.engine.history
        if clock.arrived:
            history.add_late(history.late_count, clock.late[: clock.arrived])
            clock.arrived = 0
        self.engine.raise_failure()

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must agree on. The first rows stand for a world's data and formulas."""
        rows = self._world.draw(Draws([0], 0, min(self._world.most_steps or 512, 512)))
        settings = self._world.settings() | self.engine.config.settings() | self._timing.settings()
        settings |= {"data": _digest(*rows), "log": self.engine.history.in_memory}
        return json.loads(strict_json(settings | ({"warm_start": self._warm} if self._warm else {})))


def simulate(
    world: World,
    agent: Any = None,
    *,
    steps: int | None = None,
    log: bool = True,
    processes: Sequence[Process] = (),
    checkpoint: str | Path | None = None,
    checkpoint_every: float | None = None,
    warm_start: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[SimulationOptions],
) -> Run:
    """Run an agent (by default UCB) in a world, for some steps or until a monitor fires.

    steps: by default a monitor's horizon, or else 2,000.
    log: keep every decision, for `run.log`, `run.trace` and charts. Without it, memory stays flat.
    processes: SimPy generator functions, each given the `Simulation`. Decision n arrives at time n - 1.
    checkpoint: a file that is saved every minute, on Ctrl-C and at the end. With `resume`, the run goes on from it;
        with `overwrite`, it starts afresh. `checkpoint_every` also saves it after each such span of simulated time.
    warm_start: an earlier log for the model to learn from. Its rows do not enter the intervals.
    The other options are those of `ConfigOptions`, as for a live experiment, and those of the clock:
    arrivals: "fixed", "poisson" or an `Arrivals`.
    delay: a mean for exponential delays, or a `Delay`.
    batch: rewards are taken in after every this many decisions.
    refresh: or after every this much simulated time.
    window: how long to wait for a reward. After that the decision gets `default_reward`, or without one is discarded.

    Ctrl-C raises `Interrupted`, a KeyboardInterrupt whose `run` holds what was done.

    >>> from banditsim import worlds
    >>> run = simulate(worlds.Cosine(), "ts", steps=500)
    >>> run.dream.covers(run.truth.dream)
    True
    """
    config, timing = setup.plan(world, agent, **options)
    last_step = setup.check_steps(world, steps, config)
    if checkpoint is None and (resume or checkpoint_every is not None):
        raise InputError(f"{'resume' if resume else 'checkpoint_every'} needs the checkpoint's file.")
    if checkpoint is not None and processes:
        raise InputError("A SimPy process cannot be saved, so a run that has processes cannot have a checkpoint.")
    check_outputs([checkpoint], overwrite=resume or overwrite)
    stored = checkpoint if resume and checkpoint is not None and Path(checkpoint).exists() else None
    config = config if stored is None else config_for(stored, config)
    simulation = Simulation(world, config, timing, last_step, log=bool(log), warm_start=warm_start)
    identity = {} if checkpoint is None else simulation.identity()
    saved_at = time.monotonic()
    if stored is not None:
        resume_simulation(stored, simulation.oracle, world, identity, last_step)
        clock = simulation.oracle.clock
        simulation.env = simpy.Environment(clock.now if timing.refresh is None else clock.refreshed)

    def save(_: object = None) -> None:
        nonlocal saved_at
        if checkpoint is not None:
            save_simulation(checkpoint, simulation.oracle, world, identity)
        saved_at = time.monotonic()

    def between() -> bool:
        if progress is not None:
            progress(simulation.steps / last_step)
        if time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            save()
        return interrupt.is_set()

    simulation.start([*processes, *([] if checkpoint_every is None else [Every(checkpoint_every, save)])])
    with deferred_interrupts() as interrupt, one_thread():
        simulation.run_to(last_step, between)
        save()
    run = simulation.result()
    if interrupt.is_set():
        run.interrupted = not simulation.finished(last_step)
        raise Interrupted(run)
    return run
