"""Worlds given by formulas."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.features import Feature, numbered
from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.jit.compile import kernel
from banditsim.jit.draws import Draws, cosine_of_turns, key_of
from banditsim.jit.structs import Floats, Matrix
from banditsim.worlds.base import World, check_actions
from banditsim.worlds.noise import Array, NoiseOption, as_noise
from banditsim.worlds.rows import Rows, check_outcomes


@kernel(fastmath={"reassoc", "contract"})
def _fill_affine(context: Matrix, slopes: Matrix, intercepts: Floats, out: Matrix) -> None:
    for row in range(len(context)):
        for action in range(len(slopes)):
            mean = intercepts[action]
            for column in range(context.shape[1]):
                mean += slopes[action, column] * context[row, column]
            out[row, action] = mean


def _affine(context: Array, coefficients: Array) -> Array:
    """Not a matrix product, whose last bits would depend on how many rows are drawn at once."""
    out = np.empty((len(context), len(coefficients)))
    _fill_affine(context, coefficients[:, 1:].copy(), coefficients[:, 0].copy(), out)
    return out


class Cosine(World):
    """The two-action world of the DREAM paper: means are linear in cos x1 and cos x2, with x uniform on (0, 2 pi).

    `features` is what the agent sees: "cosines", "spare" (those and x1, x2), "mixed" (cos x1, x2) or "raw" (x1, x2).
    Only the first two let a linear model be right. The optimal value is 3.274128. The paper is
    Shen, Cai and Song, "Doubly robust interval estimation for optimal policy evaluation in online learning".

    >>> value = Cosine(features="raw").optimal
    """

    name = "cosine"
    _is_formula = True
    actions = (0, 1)
    coefficients = np.array([[2.0, -1.0, 1.5], [1.0, 4.0, -1.5]])
    _COLUMNS = ("cos_x1", "cos_x2", "x1", "x2")
    _SEEN = {"cosines": [0, 1], "mixed": [0, 3], "raw": [2, 3], "spare": [0, 1, 2, 3]}  # noqa: RUF012

    def __init__(self, *, features: str = "cosines", noise: NoiseOption = 0.5) -> None:
        self._seen = check_choice("features", features, self._SEEN)
        self.features = tuple(Feature(self._COLUMNS[column]) for column in self._SEEN[features])
        self.noise = as_noise(noise, 2)

    def rows(self, draws: Draws) -> Rows:
        turns = draws.uniform("context", 2)
        cosines = cosine_of_turns(turns).astype(np.float64)
        context = cosines
        if self._seen != "cosines":
            context = np.hstack([cosines, 2 * np.pi * turns]).take(self._SEEN[self._seen], axis=1)
        return Rows(context, _affine(cosines, self.coefficients))

    @functools.cached_property
    def optimal(self) -> float:
        """The gain of action 1 is integrated over x1 in closed form, then over x2 by the midpoint rule."""
        constant, first, second = self.coefficients[1] - self.coefficients[0]
        rest = constant + second * np.cos(np.pi * (np.arange(64) + 0.5) / 64)
        angle = np.arccos(-rest / first)
        return float(self.coefficients[0, 0] + np.mean(first * np.sin(angle) + rest * angle) / np.pi)

    def settings(self) -> dict[str, object]:
        return {**super().settings(), "features": self._seen}


class Linear(World):
    """Features uniform on (-1, 1), and random coefficients that give each action's mean a variance near 1.

    >>> world = Linear(actions=10, features=20, seed=3)
    """

    name = "linear"
    _is_formula = True

    def __init__(self, *, actions: int = 2, features: int = 3, noise: NoiseOption = 0.5, seed: int = 0) -> None:
        self.actions = tuple(range(check_actions(actions)))
        check_count("features", features, at_least=0)
        limits.check_limit("Features", features, limits.ENCODED_FEATURES, "Use fewer features.")
        self.features = numbered(features)
        self.noise = as_noise(noise, actions)
        draws = Draws([key_of("coefficients", check_count("seed", seed, at_least=0))], 0, actions)
        self.coefficients = draws.normal("coefficients", features + 1) * np.sqrt(3 / (features + 3))
        self._seed = seed

    def rows(self, draws: Draws) -> Rows:
        context = draws.uniform("context", len(self.features))
        context *= 2
        context -= 1
        return Rows(context, _affine(context, self.coefficients))

    def settings(self) -> dict[str, object]:
        shape = {"actions": len(self.actions), "features": len(self.features), "world seed": self._seed}
        return super().settings() | shape


class Regions(World):
    """The four-action world of the robust-policies paper: ten uniform features, of which x5 and x7 matter.

    The paper is Si, Zhang, Zhou and Blanchet, "Distributionally robust policy evaluation and learning in offline
    contextual bandits".

    >>> log = Regions().log(3_000)
    """

    name = "regions"
    _is_formula = True
    actions = (0, 1, 2, 3)
    features = numbered(10)
    _LOGGING = np.array([[0.4, 0.2, 0.2, 0.2], [0.2, 0.3, 0.3, 0.2], [0.2, 0.3, 0.3, 0.2], [0.2, 0.2, 0.2, 0.4]])

    def __init__(self, *, noise: NoiseOption = (0.1, 0.3, 0.2, 0.1)) -> None:
        self.noise = as_noise(noise, 4)

    def rows(self, draws: Draws) -> Rows:
        context = draws.uniform("context", 10)
        x5 = context[:, 5]
        x7 = context[:, 7]
        means = np.zeros((len(context), 4))
        means[:, 1] = 1 - np.maximum((1 - x7) / 0.65, x5 / 0.6)
        means[:, 2] = 1 - (x5 / 0.6) ** 2 - (x7 / 0.35) ** 2
        means[:, 3] = 1 - ((x5 - 1) / 0.4) ** 2 - ((x7 - 1) / 0.35) ** 2
        return Rows(context, means)

    def logging_probabilities(self, rows: Rows) -> Array:
        """The paper's Table 1. A region is named after its best action."""
        return self._LOGGING[rows.means.argmax(axis=1)]


class Rates(World):
    """A fixed mean reward for each action, as a list or by name: the world of a plain A/B test.

    Rewards are 0 or 1 unless `noise` says otherwise. `features` adds uniform features that tell nothing.

    >>> from banditsim.worlds import LogNormal
    >>> world = Rates({"old": 1.0, "new": 1.2}, noise=LogNormal(1.5, basket=50))
    """

    name = "rates"
    _is_formula = True

    def __init__(
        self, rates: Sequence[float] | Mapping[Any, float], *, noise: NoiseOption = "bernoulli", features: int = 0
    ) -> None:
        if isinstance(rates, str) or not hasattr(rates, "__iter__"):
            raise InputError(f"rates must give a number for each action, not {rates!r}.")
        named = dict(rates) if isinstance(rates, Mapping) else dict(enumerate(rates))
        self.actions = tuple(named)
        self.noise = as_noise(noise, check_actions(len(named)))
        values = [check_number("rates", rate) for rate in named.values()]
        self.rates = check_outcomes("rates", values, (len(named),), self.bounds)
        self.features = Linear(actions=1, features=features).features

    def rows(self, draws: Draws) -> Rows:
        return Rows(draws.uniform("context", len(self.features)), np.tile(self.rates, (len(draws), 1)))

    def settings(self) -> dict[str, object]:
        noise = {} if self.noise.binary else super().settings()
        return {"world": self.name, "rates": self.rates.tolist(), "features": len(self.features)} | noise


class Clicks(Rates):
    """0/1 rewards at a fixed rate for each action, beside uniform features that tell nothing.

    >>> world = Clicks([0.05, 0.06])
    """

    name = "clicks"
    _is_formula = True

    def __init__(self, rates: Sequence[float] = (0.004, 0.005), *, features: int = 2) -> None:
        super().__init__(rates, features=features)
