"""Ready-made SimPy processes, for `simulate(processes=[...])`. Your own is any generator function of the simulation."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

from banditsim.errors import check_number
from banditsim.worlds.base import World, check_world

__all__ = ["Every", "Shift"]

Events = Generator[Any, Any, Any]


@dataclass(frozen=True)
class Shift:
    """At a simulated time, change to another world with the same actions and features.

    >>> from banditsim import worlds
    >>> Shift(at=1_000, world=worlds.Rotated(worlds.Cosine())).at
    1000
    """

    at: float
    world: World

    def __post_init__(self) -> None:
        check_number("at", self.at, at_least=0)
        check_world(self.world)

    def __call__(self, simulation: Any) -> Events:
        yield simulation.env.timeout(self.at)
        simulation.world = self.world


@dataclass(frozen=True)
class Every:
    """Call a function of the simulation at each multiple of a span of simulated time: to look, or to `stop` it.

    >>> daily = Every(1_000, lambda simulation: print(simulation.env.now, simulation.sequence))
    """

    span: float
    action: Callable[[Any], Any]

    def __post_init__(self) -> None:
        check_number("span", self.span, above=0)

    def __call__(self, simulation: Any) -> Events:
        count = round(simulation.env.now / self.span)
        count += count * self.span <= simulation.env.now * (1 + 1e-12)
        while True:
            yield simulation.env.timeout(max(count * self.span - simulation.env.now, 0))
            self.action(simulation)
            count += 1
