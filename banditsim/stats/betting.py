"""Lower confidence sequences by betting, for a mean of terms that cannot be negative. They assume nothing else.

A row's term X has conditional mean mu. With a stake s and a centre c that are fixed before the row,

    log(1 + s (X - c)) + s c - s mu

has an exponential with mean at most 1, since 1 + x <= exp(x). So the average over 24 stakes of the exponential of its
sum is a supermartingale, and Ville's inequality bounds the stake-weighted mean of mu from below at every row at once.
Off-policy terms with a truncated model are those of Waudby-Smith, Wu, Ramdas, Karampatziakis and Mineiro.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from banditsim.jit.compile import kernel
from banditsim.jit.structs import Cube, Integers, Matrix
from banditsim.stats.running import Running, padded
from banditsim.stats.sums import Floats

_SIZES = 0.4 * 2.0 ** np.arange(-12, 12)  # of the stakes, over the scale of the terms
_MOST_LOST = 0.8  # the share of a bet's wealth that one row may cost
_MOST_STAKED = 0.7  # the part of that which rides on the centre
_COUNT, _TOTAL, _SCALE = range(3)
_NEWTON_STEPS = 3


class Terms(NamedTuple):
    """Each row's term is `weighted` plus a share of `control`. Arrays broadcast to series x rows."""

    weighted: Any  # the importance-weighted outcome, at least 0
    control: Any  # the model's part, which has mean 0
    worst: Any  # how far below 0 the model's part could have been
    stake: Any  # multiplies the stakes, and 0 passes the row over
    offset: Any = 0.0  # is known before the row, and is taken off its term
    scale: Any = 0.0  # of the terms; by default, the first that is above 0
    largest: Any = math.inf  # of a stake times the centre, for stakes that would grow without end


@kernel(fastmath={"contract"})
def _place_bets(terms: Cube, ends: Integers, memory: Matrix, gains: Cube, stakes: Cube) -> None:
    """Sum each bet's log wealth and stakes by segment. A Padé approximant bounds the logarithm from below."""
    for series in range(terms.shape[1]):
        segment = 0
        for row in range(terms.shape[2]):
            while row >= ends[segment]:
                segment += 1
            weighted = terms[0, series, row]
            control = terms[1, series, row]
            size = terms[3, series, row]
            if size == 0:
                continue
            if memory[series, _SCALE] == 0:
                memory[series, _SCALE] = terms[5, series, row]
            if memory[series, _SCALE] > 0:
                size /= memory[series, _SCALE]
                centre = max(memory[series, _TOTAL] / max(memory[series, _COUNT], 1.0), 0.0)
                room = 1 / max(terms[2, series, row], 1e-300)
                largest = terms[6, series, row] / centre
                for bet in range(len(_SIZES)):
                    stake = min(_SIZES[bet] * size, largest)
                    against = min(stake * centre, _MOST_STAKED)
                    gain = stake * weighted + min(stake, (_MOST_LOST - against) * room) * control - against
                    loss = min(gain, 0.0)
                    logarithm = gain * (2 + loss) / (2 + gain + loss)
                    gains[series, segment, bet] += logarithm + against - stake * terms[4, series, row]
                    stakes[series, segment, bet] += stake
            else:
                memory[series, _SCALE] = weighted
            memory[series, _COUNT] += 1
            memory[series, _TOTAL] += weighted + control


def add_bets(running: Running, name: str, terms: Terms) -> None:
    shape = np.broadcast_shapes(*map(np.shape, terms))
    series = shape[:-1]
    table = np.empty((len(terms), *shape))
    for row, values in zip(table, terms, strict=True):
        row[...] = values
    earlier = running.kept(name)
    memory = np.zeros((*series, 3)) if earlier is None else padded(earlier, series).copy()
    gains, stakes = np.zeros((2, math.prod(series), len(running.ends), len(_SIZES)))
    rows = table.reshape(len(terms), len(gains), shape[-1])
    _place_bets(rows, running.ends - running.first, memory.reshape(-1, 3), gains, stakes)
    running.keep(name, memory)
    for part, segments in (("gains", gains), ("stakes", stakes)):
        running.add_segments(f"{name} {part}", segments.reshape(*series, *segments.shape[1:]).swapaxes(-1, -2))


def betting_bound(running: Running, name: str, error: Any, design_effect: Any = 1.0) -> Floats:
    """The mean at which the bets' average wealth is 1 / `error`; minus infinity before any bet.

    Rows of returning units count `design_effect` times less. Newton's steps stay on the safe side of the root.
    """
    effect = np.asarray(design_effect)[..., None]
    gains = np.ascontiguousarray(running[f"{name} gains"].swapaxes(-1, -2)) / effect
    stakes = np.ascontiguousarray(running[f"{name} stakes"].swapaxes(-1, -2)) / effect
    surplus = gains - np.log(len(_SIZES) / np.asarray(error))[..., None]
    with np.errstate(all="ignore"):
        bound = np.max(surplus / stakes, axis=-1)
        for _ in range(_NEWTON_STEPS):
            wealths = np.exp(np.minimum(surplus - stakes * bound[..., None], 1.0))
            wealth = wealths.sum(axis=-1)
            bound = bound + np.fmax(np.log(wealth) * wealth / (wealths * stakes).sum(axis=-1), 0.0)
    return np.where(stakes[..., 0] > 0, bound, -np.inf)
