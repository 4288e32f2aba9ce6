"""How a reward scatters about its mean. Whatever the noise, the reward's expectation is the world's mean."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import InputError, check_number
from banditsim.jit.compile import inner, kernel
from banditsim.jit.draws import Draws
from banditsim.jit.structs import Floats, Matrix
from banditsim.limits import REWARD_SIZE

Array = NDArray[np.float64]
Bounds = tuple[float, float] | None

_BERNOULLI = -1.0  # in place of a standard deviation
_QUADRATURE_MEANS = 128
_QUADRATURE_POINTS = 2**13


@inner(forceinline=True)
def reward_of(mean: float, deviation: float, shock: float) -> float:
    return 1.0 * (shock < mean) if deviation == _BERNOULLI else mean + deviation * shock


@kernel()
def _fill_rewards(means: Matrix, deviations: Floats, shocks: Matrix, out: Matrix) -> None:
    for row in range(len(means)):
        for action in range(len(deviations)):
            shock = shocks[row, min(action, shocks.shape[1] - 1)]
            out[row, action] = reward_of(means[row, action], deviations[action], shock)


def midpoints(count: int) -> Array:
    """Evenly spread probabilities, for tabulating a distribution."""
    return (np.arange(count) + 0.5) / count


class Noise(ABC):
    """A family of reward distributions, one for each mean. A subclass gives `quantile`.

    `bounds` is the range of rewards: None, or a pair of which one side may be infinite.
    """

    bounds: Bounds = None
    binary = False
    deviations: Array = np.zeros(0)  # read only where `in_kernel`

    @property
    def in_kernel(self) -> bool:
        """Whether `reward_of` gives the rewards, so that the simulator need not tabulate them for every action."""
        return type(self) is Standard

    @abstractmethod
    def quantile(self, means: Array, probabilities: Array) -> Array:
        """The reward below which that share of rewards falls, for tables of equal shape."""

    def shocks(self, draws: Draws, columns: int) -> Array:
        """What `observed` turns into rewards: one column shared by all actions, or one for each."""
        return draws.uniform("noise", columns)

    def observed(self, means: Array, shocks: Array) -> Array:
        return self.quantile(means, np.broadcast_to(shocks, means.shape))

    def log_laplace(self, means: Array, tilt: float) -> Array:
        """log E exp(-tilt reward) for each mean: by quadrature on a grid of means, and interpolated between them."""
        from scipy.special import logsumexp

        if self.bounds is None or self.bounds[0] == -math.inf:
            raise InputError(f"The joint worst case of {self!r} is unknown or infinite: its rewards have no floor.")
        grid = np.unique(np.quantile(means, np.linspace(0, 1, _QUADRATURE_MEANS), method="nearest"))
        rewards = self.quantile(*np.meshgrid(grid, midpoints(_QUADRATURE_POINTS), indexing="ij"))
        return np.interp(means, grid, logsumexp(-tilt * rewards, axis=1, b=1 / _QUADRATURE_POINTS))

    def describe(self) -> str:
        return repr(self)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in getattr(self, "_options", {}).items())
        return f"{type(self).__name__}({options})"


class Standard(Noise):
    """Normal noise with a standard deviation for each action, or 0/1 outcomes."""

    def __init__(self, deviations: Array) -> None:
        self.deviations = deviations
        self.binary = bool(deviations[0] == _BERNOULLI)
        self.bounds = (0.0, 1.0) if self.binary else None

    def quantile(self, means: Array, probabilities: Array) -> Array:
        from scipy.special import ndtri

        return self.observed(means, 1 - probabilities if self.binary else ndtri(probabilities))

    def shocks(self, draws: Draws, columns: int) -> Array:
        if self.binary:
            return draws.uniform("noise", columns)
        return draws.normal("noise", columns) if self.deviations.any() else np.zeros((len(draws), columns))

    def observed(self, means: Array, shocks: Array) -> Array:
        if means.shape != (len(shocks), len(self.deviations)) or not shocks.shape[1]:
            raise InputError(f"Noise for {len(self.deviations)} actions cannot serve means of shape {means.shape}.")
        out = np.empty(means.shape)
        _fill_rewards(np.ascontiguousarray(means), self.deviations, np.ascontiguousarray(shocks), out)
        return out

    def log_laplace(self, means: Array, tilt: float) -> Array:
        if self.binary:
            with np.errstate(divide="ignore"):
                return np.logaddexp(np.log1p(-means), np.log(means) - tilt)
        return (tilt * self.deviations) ** 2 / 2 - tilt * means

    def describe(self) -> str:
        return "bernoulli" if self.binary else ", ".join(f"{size:g}" for size in np.unique(self.deviations))

    def __repr__(self) -> str:
        return f"Standard({self.describe()})"


class ZeroInflated(Noise):
    """Revenue: most visitors pay nothing, and a buyer pays `basket` on average.

    The share of buyers is the mean over `basket`. Where the mean is larger than that, everyone buys and baskets grow.
    With `losses`, means and rewards are negative. A subclass gives `size`.
    """

    def __init__(self, basket: float, losses: bool, largest: float = math.inf) -> None:
        self.basket = check_number("basket", basket, above=0)
        self._sign = -1.0 if losses else 1.0
        self.bounds = (-largest, 0.0) if losses else (0.0, largest)

    @abstractmethod
    def size(self, above: Array) -> Array:
        """The basket that this share of baskets exceeds, as a multiple of the mean basket."""

    def quantile(self, means: Array, probabilities: Array) -> Array:
        above = probabilities if self._sign < 0 else 1 - probabilities
        bought = np.nonzero(above * self.basket < self._sign * means)
        amounts = self._sign * means[bought]
        rewards = np.zeros(means.shape)
        buyers = np.minimum(amounts / self.basket, 1.0)
        rewards[bought] = self._sign * np.maximum(amounts, self.basket) * self.size(above[bought] / buyers)
        return rewards


class LogNormal(ZeroInflated):
    """Zero-inflated revenue with log-normal baskets, whose logarithm has the standard deviation `sigma`.

    >>> from banditsim.worlds import Rates
    >>> world = Rates([1.0, 1.5], noise=LogNormal(1.5, basket=50))  # 2% and 3% buy
    """

    def __init__(self, sigma: float = 1.0, *, basket: float = 50.0, losses: bool = False) -> None:
        super().__init__(basket, losses)
        self.sigma = check_number("sigma", sigma, at_least=0, at_most=4)
        self._options = {"sigma": sigma, "basket": basket} | ({"losses": True} if losses else {})

    def size(self, above: Array) -> Array:
        from scipy.special import ndtri

        return np.exp(-self.sigma * ndtri(above) - self.sigma**2 / 2)


class Pareto(ZeroInflated):
    """Zero-inflated revenue with Pareto baskets. The variance is infinite for an `alpha` of 2 or less.

    >>> from banditsim.worlds import Rates
    >>> world = Rates([-1.0, -1.5], noise=Pareto(1.5, basket=50, losses=True))
    """

    def __init__(self, alpha: float = 2.5, *, basket: float = 50.0, losses: bool = False) -> None:
        super().__init__(basket, losses)
        self.alpha = check_number("alpha", alpha, above=1)
        self._options = {"alpha": alpha, "basket": basket} | ({"losses": True} if losses else {})

    def size(self, above: Array) -> Array:
        return (1 - 1 / self.alpha) * above ** (-1 / self.alpha)


class Student(Noise):
    """Heavy tails on both sides: the mean plus `scale` times Student's t with `df` degrees of freedom.

    >>> from banditsim.worlds import Linear
    >>> world = Linear(noise=Student(3, scale=0.5))
    """

    def __init__(self, df: float = 3.0, *, scale: float = 1.0) -> None:
        self.df = check_number("df", df, above=1)
        self.scale = check_number("scale", scale, above=0)
        self._options = {"df": df, "scale": scale}

    def quantile(self, means: Array, probabilities: Array) -> Array:
        from scipy.special import stdtrit

        return means + self.scale * stdtrit(self.df, probabilities)

    def shocks(self, draws: Draws, columns: int) -> Array:
        """By Bailey's polar transform, which is far quicker than the quantile function."""
        radius = np.sqrt(self.df * np.expm1(2 * draws.exponential("noise", columns) / self.df))
        return radius * np.cos(2 * np.pi * draws.uniform("noise angle", columns))

    def observed(self, means: Array, shocks: Array) -> Array:
        return means + self.scale * shocks


class Quantile(Noise):
    """Your own noise. `function(means, u)` turns means and uniform numbers, tables of one shape, into rewards.

    The rewards must average the means. `bounds` is their range, of which one side may be infinite.

    >>> exponential = Quantile(lambda means, u: -means * np.log1p(-u), bounds=(0, math.inf))
    """

    def __init__(self, function: Callable[[Array, Array], Any], *, bounds: Bounds = None) -> None:
        if not callable(function):
            raise InputError(f"Quantile needs a function of (means, u), not {function!r}.")
        self._function = function
        self.bounds = check_bounds(bounds)
        self._options = {"function": getattr(function, "__name__", type(function).__name__), "bounds": self.bounds}

    def quantile(self, means: Array, probabilities: Array) -> Array:
        try:
            return np.asarray(self._function(means.copy(), probabilities.copy()), dtype=np.float64)
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"A noise function takes (means, u) and returns a table of rewards: {error}") from error


NoiseOption = float | Sequence[float] | str | Noise | Callable[[Array, Array], Any]


def as_noise(option: NoiseOption, actions: int) -> Noise:
    """From a standard deviation, one for each action, "bernoulli", a `Noise`, or the function of a `Quantile`."""
    if isinstance(option, Noise):
        return option
    if callable(option):
        return Quantile(option)
    if isinstance(option, str) and option == "bernoulli":
        return Standard(np.full(actions, _BERNOULLI))
    sizes = np.ravel(np.array(option, dtype=object))
    given = [check_number("noise", size, at_least=0, at_most=REWARD_SIZE) for size in sizes]
    if len(given) not in (1, actions):
        raise InputError(f"noise must be one standard deviation, one for each of {actions} actions, or 'bernoulli'.")
    return Standard(np.resize(given, actions))


def check_bounds(bounds: Any) -> Bounds:
    if bounds is None:
        return None
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        low = math.nan
        high = math.nan
    if not low < high:
        raise InputError(f"bounds must be the lowest and the highest reward, such as (0, inf), not {bounds!r}.")
    return None if (low, high) == (-math.inf, math.inf) else (low, high)
