"""Blocks for a world of requests. They are read as a live experiment reads them, so features may appear at any step."""

import numpy as np

from banditsim.errors import InputError
from banditsim.jit.draws import Draws
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.requests import Batch, Staged, Staging
from banditsim.online.live.decisions import add_labels
from banditsim.online.simulation.event_loop import WorldBlock
from banditsim.online.timing import Timing
from banditsim.worlds.requests import FromRequests, RequestRows

BLOCK_REQUESTS = 64


def _batch(rows: RequestRows, count: int) -> Batch:
    return Batch(rows.contexts[:count], count, None, None, rows.offers[:count])


def _fitting(engine: Engine, batch: Batch) -> Staged | None:
    """None if any of the requests needs new columns, or is refused."""
    try:
        staged = Staging().write(engine, batch)
    except InputError:
        return None
    return staged if staged is not None and staged.is_usable() else None


def _staged(engine: Engine, rows: RequestRows) -> Staged:
    """Some of the first requests. The engine grows only for the very first, so that blocks cannot change a run."""
    count = len(rows.offers)
    while count:
        staged = _fitting(engine, _batch(rows, count))
        if staged is not None:
            return staged
        count //= 2
    first = _batch(rows, 1)
    engine.reshape(**Staging().covering(engine, first))
    staged = Staging().write(engine, first)
    assert staged is not None
    return staged


def draw_requests(world: FromRequests, timing: Timing, draws: Draws, engine: Engine) -> WorldBlock:
    """A block for the steps of one run. It may end before they do."""
    rows = world.draw(draws)
    try:
        staged = _staged(engine, rows)
    except InputError as error:
        raise type(error)(f"The world {world.name!r}, at step {draws.start:,}: {error}") from error
    staged.make_room(engine)
    add_labels(staged.new)
    rewards = world.rewards(rows, draws)
    delays = timing.delay.draw(draws, lambda: rewards)
    tables = {"means": rows.means, "rewards": rewards, "delays": delays}
    return WorldBlock(
        requests=staged.requests,
        gaps=timing.arrivals.gaps(draws),
        **{name: np.ascontiguousarray(table[: staged.count, : staged.slots]) for name, table in tables.items()},
    )
