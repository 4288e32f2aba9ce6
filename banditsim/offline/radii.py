"""Choosing radii, saying what one means, and finding the one at which an advantage is gone."""

import math
from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from banditsim.errors import InputError, check_number
from banditsim.stats.divergences import KL
from banditsim.stats.sample import Sample

_USUAL_RADIUS = 0.1
_SMALLEST_ROOT = 1e-5
LARGEST_BREAK_EVEN = 10.0


def check_radii(delta: Any) -> tuple[float, ...]:
    """One radius or several, as given."""
    radii = [delta] if isinstance(delta, Real | str) else np.ravel(np.asarray(delta, dtype=object)).tolist()
    if not radii:
        raise InputError("delta is empty. Give a radius such as 0.1, or leave it out.")
    return tuple(check_number("delta", radius, at_least=0) for radius in radii)


def saturating_radius(sample: Sample) -> float:
    """The radius from which the robust value is just the lowest reward."""
    return abs(math.log(sample.lowest_share)) if sample.count else math.inf


def radius_for(sample: Sample) -> float:
    """A round radius that is a real shift, yet well short of making the value the lowest reward."""
    most = saturating_radius(sample) / 4
    if most == 0 or most >= _USUAL_RADIUS:
        return _USUAL_RADIUS
    power = math.floor(math.log10(most))
    round_radii = (float(f"{digit}e{power}") for digit in (1, 2, 5))
    return max(radius for radius in round_radii if radius <= most * (1 + 1e-9))


def radii_around(radius: float) -> tuple[float, ...]:
    return tuple(float(f"{radius * factor:.3g}") for factor in (0, 0.1, 0.5, 1, 2))


def default_radius(rewards: ArrayLike) -> float:
    """0.1, or less where most rewards are the lowest one, as with clicks."""
    return radius_for(Sample.of(rewards))


def radius_example(delta: float) -> str:
    """A shift of this size, as the end of a sentence."""
    half = 1 - KL.lowest_rate(0.5, delta)
    digits = max(0, math.ceil(-math.log10(max(half - 0.5, 1e-6))) - 1)
    return f"the worse-off half of the population to grow to {half:.{digits}%} of it"


def radius_in_words(delta: float) -> str:
    return f"A radius measures shift as KL divergence. One of {delta:g} allows, for example, {radius_example(delta)}."


class _UnknownAdvantageError(Exception):
    pass


def break_even(advantage: Callable[[float], float], start: float) -> float | None:
    """The first radius at which `advantage` is no longer positive: 0 if it never is, and None if no shift ends it.

    It is NaN if the advantage becomes unknown before it is gone. The search widens from `start`, which should suit the
    rewards. It runs over the root of the radius, in which an advantage is nearly a line.
    """
    from scipy.optimize import brentq

    @cache
    def at_root(root: float) -> float:
        found = advantage(root * root)
        if math.isnan(found):
            raise _UnknownAdvantageError
        return min(found, 1e300) or -1e-300  # an advantage can fall to exactly 0 and stay there

    try:
        if at_root(0.0) < 0:
            return 0.0
        low = 0.0
        high = math.sqrt(start / 8)
        largest = math.sqrt(LARGEST_BREAK_EVEN)
        while at_root(high) > 0:
            if high >= largest:
                return None
            low = high
            high = min(2 * high, largest)
        root = brentq(at_root, low, high, xtol=_SMALLEST_ROOT / 100, rtol=2e-5)
    except _UnknownAdvantageError:
        return math.nan
    return float(f"{root * root:.4g}") if root > _SMALLEST_ROOT else 0.0
