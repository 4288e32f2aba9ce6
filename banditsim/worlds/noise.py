"""How a reward scatters about its mean."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, check_number
from banditsim.jit.compile import inner, kernel
from banditsim.jit.draws import Draws
from banditsim.limits import REWARD_SIZE

Array = NDArray[np.float64]
NoiseOption = float | Sequence[float] | str

_BERNOULLI = -1.0  # in place of a standard deviation


@inner(forceinline=True)
def reward_of(mean: float, deviation: float, shock: float) -> float:
    return 1.0 * (shock < mean) if deviation == _BERNOULLI else mean + deviation * shock


@kernel()
def _fill_rewards(means: Array, deviations: Array, shocks: Array, out: Array) -> None:
    for row in range(len(means)):
        for action in range(len(deviations)):
            shock = shocks[row, min(action, shocks.shape[1] - 1)]
            out[row, action] = reward_of(means[row, action], deviations[action], shock)


@dataclass(frozen=True, eq=False)
class Noise:
    """Normal with a standard deviation for each action, or 0/1 outcomes."""

    deviations: Array

    @property
    def binary(self) -> bool:
        return bool(self.deviations[0] == _BERNOULLI)

    @classmethod
    def of(cls, option: NoiseOption, actions: int) -> "Noise":
        if isinstance(option, str) and option == "bernoulli":
            return cls(np.full(actions, _BERNOULLI))
        given = [
            check_number("noise", size, at_least=0, at_most=REWARD_SIZE)
            for size in np.ravel(np.array(option, dtype=object))
        ]
        if len(given) not in (1, actions):
            raise InputError(
                f"noise must be one standard deviation, one for each of {actions} actions, or 'bernoulli'."
            )
        return cls(np.resize(given, actions))

    def shocks(self, draws: Draws, columns: int) -> Array:
        """What `observed` turns into rewards: one column shared by all actions, or one for each."""
        if self.binary:
            return draws.uniform("noise", columns)
        return draws.normal("noise", columns) if self.deviations.any() else np.zeros((len(draws), columns))

    def observed(self, means: Array, shocks: Array) -> Array:
        out = np.empty_like(means)
        _fill_rewards(means, self.deviations, shocks, out)
        return out

    def log_laplace(self, means: Array, tilt: float) -> Array:
        """log E exp(-tilt reward), for each mean."""
        if self.binary:
            with np.errstate(divide="ignore"):
                return np.logaddexp(np.log1p(-means), np.log(means) - tilt)
        return (tilt * self.deviations) ** 2 / 2 - tilt * means

    def describe(self) -> str:
        return "bernoulli" if self.binary else ", ".join(f"{size:g}" for size in np.unique(self.deviations))
