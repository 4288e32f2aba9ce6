"""An axis: where a value falls along it, and its round-numbered ticks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from banditsim.report.curves import Floats


def tick_text(value: float) -> str:
    if 1e6 <= abs(value) < 1e12 and value % 1e4 == 0:
        return f"{value / 1e6:,.12g}M"
    return f"{value + 0.0:,.12g}"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    log: bool = False
    whole: bool = False  # it counts something, so ticks are whole numbers

    def share(self, values: ArrayLike) -> Floats:
        """0 at the low end and 1 at the high end. What lies far outside is brought nearer, but stays outside."""
        scale = np.log if self.log else np.asarray
        inside = np.maximum(values, self.low * 1e-30) if self.log else values
        return np.clip((scale(inside) - scale(self.low)) / (scale(self.high) - scale(self.low)), -50, 50)

    def ticks(self, *, room: float = math.inf) -> list[float]:
        """Up to seven round values, and fewer if their labels would take more characters than there is room for."""
        for most in range(7, 1, -1):
            ticks = self._log_ticks(most) if self.log and self.high > 8 * self.low else self._even_ticks(most)
            if len(ticks) * max((len(tick_text(tick)) for tick in ticks), default=0) <= room:
                break
        return ticks

    def _even_ticks(self, most: int) -> list[float]:
        least = max((self.high - self.low) / most, float(self.whole))
        power = math.floor(math.log10(least))
        step = next(size * 10.0**power for size in (1, 2, 5, 10) if size * 10.0**power >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [round(count * step, -power) for count in counts]

    def _log_ticks(self, most: int) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for sizes in ((1, 2, 5), (1, 3), (1,)):
            ticks = [
                tick for power in powers for size in sizes if self.low <= (tick := size * 10.0**power) <= self.high
            ]
            if len(ticks) <= most:
                return ticks
        return ticks[:: math.ceil(len(ticks) / most)]
