"""What every world provides, and what follows from it: logs under a fixed policy, and true values."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.features import Context, Feature
from banditsim.errors import InputError, check_choice, check_count, check_number
from banditsim.jit.draws import Draws, EvenDraws, key_of
from banditsim.worlds.noise import Array, Noise

if TYPE_CHECKING:
    from banditsim.data.log import Log

_REFERENCE_ROWS = 2**17
_REFERENCE_CELLS = 2**23


class Rows(NamedTuple):
    context: Array  # rows x features
    means: Array  # rows x actions


class World(ABC):
    """A population of contexts with a mean reward for each action. It holds no state: runs can share one."""

    name: str
    actions: tuple[Any, ...]
    features: tuple[Feature, ...]
    noise: Noise
    most_steps: int | None = None
    probes_per_step = 8  # reference rows that measure the true value behind each step of a run

    @abstractmethod
    def rows(self, draws: Draws) -> Rows:
        """Contexts and mean rewards for the steps of `draws`."""

    @property
    def has_missing(self) -> tuple[bool, ...]:
        """Which features can be missing."""
        return (False,) * len(self.features)

    @property
    def bounds(self) -> tuple[float, float] | None:
        """The range of rewards, where whoever ran the experiment would know it."""
        return (0.0, 1.0) if self.noise.binary else None

    @property
    def reference_rows(self) -> int:
        return min(_REFERENCE_CELLS // (len(self.features) + len(self.actions)) + 2**14, _REFERENCE_ROWS)

    @functools.cached_property
    def reference(self) -> Rows:
        """Rows that stand for the whole population. Any stretch of them is a fair sample too."""
        return self.rows(EvenDraws([key_of("reference")], 0, self.reference_rows))

    @functools.cached_property
    def shortfalls(self) -> Array:
        """How far each action falls below the best, on each reference row."""
        return self.reference.means.max(axis=1, keepdims=True) - self.reference.means

    @functools.cached_property
    def optimal(self) -> float:
        """The mean reward of always taking the best action."""
        return float(self.reference.means.max(axis=1).mean())

    def mixture(self, steps: NDArray[np.int64]) -> Sequence[tuple["World", Array]]:
        """The unchanging worlds that this one is made of, with their shares at each of the steps."""
        return [(self, np.ones(len(steps)))]

    def settings(self) -> dict[str, object]:
        return {"world": self.name, "noise": self.noise.describe()}

    def logging_probabilities(self, rows: Rows) -> Array:
        return np.full(rows.means.shape, 1 / len(self.actions))

    def log(self, rows: int, policy: Any = None, *, seed: int = 0) -> "Log":
        """A log of a fixed policy: by default the world's own, which is uniform except in `Regions`.

        A policy has `.predict`, or is a function from contexts to actions or to a table of probabilities.
        """
        from banditsim.data.log import Log

        size = 8 * check_count("rows", rows) * (len(self.features) + 4 * len(self.actions))
        limits.check_limit("Bytes in this log", size, limits.LOG_BYTES, "Draw several logs with different seeds.")
        draws = Draws([key_of("log", check_count("seed", seed, at_least=0))], 0, rows)
        drawn = self.rows(draws)
        chances = self.logging_probabilities(drawn) if policy is None else self._probabilities(policy, drawn)
        ladder = chances.cumsum(axis=1)
        action = (ladder < draws.uniform("action") * ladder[:, -1:]).sum(axis=1, dtype=np.int32)
        rewards = self.noise.observed(drawn.means, self.noise.shocks(draws, len(self.actions)))
        played = np.arange(rows), action
        return Log.from_indices(
            actions=self.actions,
            action_index=action,
            reward=rewards[played],
            propensity=chances[played],
            context=Context(self.features, drawn.context),
            probabilities=chances,
            full_rewards=rewards,
        )

    def true_value(self, policy: Any, delta: float = 0.0, shift: str = "joint") -> float:
        """A policy's mean reward, or its lowest one over all populations within KL distance `delta`."""
        check_choice("shift", shift, ("joint", "covariate"))
        means, chances = self.reference.means, self._probabilities(policy, self.reference)
        if check_number("delta", delta, at_least=0) == 0:
            return self.optimal - float((chances * self.shortfalls).sum(axis=1).mean())
        from scipy.optimize import minimize_scalar
        from scipy.special import logsumexp

        expected = (chances * means).sum(axis=1)
        used = chances > 0
        shares = chances[used] / len(means)

        def loss(log_tilt: float) -> float:
            tilt = np.exp(log_tilt)
            if shift == "covariate":
                return (logsumexp(-tilt * expected, b=1 / len(means)) + delta) / tilt
            return (logsumexp(self.noise.log_laplace(means, tilt)[used], b=shares) + delta) / tilt

        centre = -np.log(expected.std() + (shift == "joint") * np.abs(self.noise.deviations).max() + 1e-9)
        return -float(minimize_scalar(loss, bounds=(centre - 15, centre + 15), options={"xatol": 1e-4}).fun)

    def _probabilities(self, policy: Any, rows: Rows) -> Array:
        from banditsim.data.labels import label_indices

        if hasattr(policy, "predict"):
            chosen = policy.predict(Context(self.features, rows.context))
        else:
            chosen = policy(rows.context) if callable(policy) else policy
        if np.ndim(chosen) == 0:
            chosen = np.repeat(chosen, len(rows.means))
        if np.shape(chosen) == rows.means.shape[:1]:
            return np.eye(len(self.actions))[label_indices(self.actions, chosen)]
        table = np.asarray(chosen, dtype=np.float64)
        if table.shape != rows.means.shape or not (table >= 0).all() or not np.allclose(table.sum(axis=1), 1):
            raise InputError("A policy must give each row one action, or probabilities for all actions that sum to 1.")
        return table


def check_actions(count: int) -> int:
    limits.check_limit("Actions", check_count("actions", count), limits.ACTIONS, "Group similar actions.")
    return count
