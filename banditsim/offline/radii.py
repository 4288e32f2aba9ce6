"""Choosing radii, saying what one means, and finding the one at which an advantage is gone."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from banditsim.errors import InputError, check_number
from banditsim.stats.divergences import KL
from banditsim.stats.sample import Sample

_USUAL_RADIUS = 0.1
LARGEST_BREAK_EVEN = 10.0


def check_radii(delta: Any) -> tuple[float, ...]:
    """One radius or several, as given."""
    radii = [delta] if isinstance(delta, Real | str) else np.ravel(np.asarray(delta, dtype=object)).tolist()
    if not radii:
        raise InputError("delta is empty. Give a radius such as 0.1, or leave it out.")
    return tuple(check_number("delta", radius, at_least=0) for radius in radii)


def saturating_radius(sample: Sample) -> float:
    """The radius from which the robust value is just the lowest reward."""
    return abs(math.log(sample.lowest_share)) if sample.totals.count else math.inf


def radius_for(sample: Sample) -> float:
    """A round radius that is a real shift, yet well short of making the value the lowest reward."""
    most = saturating_radius(sample) / 4
    if most == 0 or most >= _USUAL_RADIUS:
        return _USUAL_RADIUS
    power = math.floor(math.log10(most))
    return max(radius for digit in (1, 2, 5) if (radius := float(f"{digit}e{power}")) <= most * (1 + 1e-9))


def radii_around(radius: float) -> tuple[float, ...]:
    return tuple(float(f"{radius * factor:.3g}") for factor in (0, 0.1, 0.5, 1, 2))


def default_radius(rewards: ArrayLike) -> float:
    """0.1, or less where most rewards are the lowest one, as with clicks."""
    return radius_for(Sample.of(rewards))


def radius_in_words(delta: float) -> str:
    half, tenth = (1 - KL.lowest_rate(1 - share, delta) for share in (0.5, 0.1))
    digits = max(0, math.ceil(-math.log10(max(half - 0.5, 1e-6))) - 1)
    return (
        f"A radius of {delta:g} allows, for example, the worse-off half of the population to grow to "
        f"{half:.{digits}%} of it, or the worst-off tenth to {tenth:.{digits}%}."
    )


def break_even(advantage: Callable[[float], float], start: float) -> float | None:
    """The first radius at which `advantage` is no longer positive: 0 if it never is, None if no shift ends it.

    The search widens from `start`, a radius that suits the rewards.
    """
    low, high = 0.0, start / 8
    if not (above := advantage(low)) > 0:
        return 0.0
    while (below := advantage(high)) > 0:
        if high >= LARGEST_BREAK_EVEN:
            return None
        low, above, high = high, below, min(4 * high, LARGEST_BREAK_EVEN)
    # An advantage is nearly a line in the root of the radius, so a secant comes close at once. It can also fall to
    # exactly 0 and stay there, or be withheld, so a bisection follows every two secants that gained little.
    widths = [math.inf, math.inf]
    while high - low > 1e-4 * high and high > 1e-10:
        is_slow = high - low > widths[-2] / 2 or not -math.inf < below < 0 or above == math.inf
        widths.append(high - low)
        share = 0.5 if is_slow else above / (above - below)
        middle = (math.sqrt(low) + share * (math.sqrt(high) - math.sqrt(low))) ** 2
        middle = min(max(middle, low + 4e-5 * middle), high * (1 - 4e-5))
        if (found := advantage(middle)) > 0:
            low, above = middle, found
        else:
            high, below = middle, found
    return float(f"{high:.4g}") if low else 0.0
