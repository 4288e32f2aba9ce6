"""A world from a user's own functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from banditsim.data.context import as_context
from banditsim.data.features import UNSEEN, Context, Feature, numbered
from banditsim.errors import InputError, listing
from banditsim.jit.draws import Draws
from banditsim.worlds.base import World, check_actions
from banditsim.worlds.noise import Array, NoiseOption, Quantile, as_noise, midpoints
from banditsim.worlds.rows import Rows, as_array, check_outcomes

_TRIAL_ROWS = 7
_CATEGORY_ROWS = 2**14  # drawn to find the categories of named columns
_NOISE_POINTS = 2**12


class Function(World):
    """Your own world.

    `context(rng, n)` draws n rows from a numpy generator, and `mean(rows)` gives their n x K mean rewards. Rows are an
    array of numbers. Or `context` returns a dict of columns, or a data frame with some text, and `mean` gets a data
    frame. `features` names the columns; as a dict it also lists each one's categories (None for a number), which an
    array holds by position. `noise` is a standard deviation, one for each action, "bernoulli", a `Noise` such as
    `LogNormal`, or the function of a `Quantile`. Categories that are not listed are found in 16,384 trial rows.

    >>> from banditsim.worlds import LogNormal
    >>> world = Function(
    ...     context=lambda rng, n: {"country": rng.choice(["de", "uk"], n)},
    ...     mean=lambda rows: np.where(rows[["country"]] == "uk", [1.0, 2.0], [1.5, 1.0]),
    ...     noise=LogNormal(1.5, basket=50),
    ... )
    """

    probes_per_step = 64

    def __init__(
        self,
        *,
        context: Callable[[np.random.Generator, int], Any],
        mean: Callable[[Any], Any],
        noise: NoiseOption = 1.0,
        actions: int | Sequence[Any] | None = None,
        features: Sequence[str] | Mapping[str, Sequence[str] | None] | None = None,
        name: str = "function",
    ) -> None:
        if not callable(context) or not callable(mean):
            raise InputError("context must be a function of (rng, n), and mean a function of the rows that it draws.")
        self._context = context
        self._mean = mean
        self.name = name
        with self._naming_errors():
            self._find_features(features)
            means = self._means(self._draw(np.random.default_rng(0), _TRIAL_ROWS))
            if means.ndim != 2:
                raise InputError(f"mean must return a table of rows x actions, not an array of shape {means.shape}.")
            actions = means.shape[1] if actions is None else actions
            if isinstance(actions, int | np.integer):
                actions = range(check_actions(int(actions)))
            self.actions = tuple(actions)
            self.noise = as_noise(noise, len(self.actions))
            if isinstance(self.noise, Quantile):
                self._check_noise(check_outcomes("means", means, (_TRIAL_ROWS, len(self.actions)), self.bounds))

    def _find_features(self, given: Sequence[str] | Mapping[str, Sequence[str] | None] | None) -> None:
        trial = self._context(np.random.default_rng(0), _TRIAL_ROWS)
        kinds = getattr(trial, "dtypes", ()) if hasattr(trial, "columns") else ()
        self._named = isinstance(trial, Mapping) or any(getattr(kind, "kind", "O") not in "biuf" for kind in kinds)
        if isinstance(given, Mapping):
            self.features = tuple(Feature(name, tuple(map(str, kind or ())) or None) for name, kind in given.items())
        elif self._named:
            found = as_context(self._context(np.random.default_rng(0), _CATEGORY_ROWS)).features
            self.features = tuple(feature for feature in found if given is None or feature.name in given)
        else:
            width = _numbers(trial, _TRIAL_ROWS).shape[1]
            self.features = numbered(width) if given is None else tuple(map(Feature, given))
            if len(self.features) != width:
                raise InputError(f"features names {len(self.features)} columns, but context draws {width}.")

    def _check_noise(self, means: Array) -> None:
        """True values rest on the noise keeping the means, so a function that plainly does not is refused."""
        table = np.repeat(means[:, None], _NOISE_POINTS, axis=1)
        points = np.broadcast_to(midpoints(_NOISE_POINTS)[:, None], table.shape)
        flat = (-1, means.shape[1])
        drawn = self.noise.quantile(table.reshape(flat), points.reshape(flat))
        rewards = check_outcomes("rewards", drawn, table.reshape(flat).shape, self.bounds).reshape(table.shape)
        slack = 5 * np.ptp(rewards, axis=1) / _NOISE_POINTS + 0.05 * rewards.std(axis=1) + 1e-9 * np.abs(means)
        averages = rewards.mean(axis=1)
        wrong = np.abs(averages - means) > slack + 1 / _NOISE_POINTS
        if wrong.any():
            mean = means[wrong][0]
            average = averages[wrong][0]
            raise InputError(
                f"noise must keep the mean, but at a mean of {mean:.4g} its rewards average {average:.4g}."
            )

    def _draw(self, rng: np.random.Generator, count: int) -> Array:
        drawn = self._context(rng, count)
        values = as_context(drawn, self.features).values if self._named else _numbers(drawn, count)
        values = as_array(f"context(rng, {count})", values, (count, len(self.features)))
        for feature, column in zip(self.features, values.T, strict=True):
            if feature.categories is not None and (column == UNSEEN).any():
                raise InputError(
                    f"context drew a {feature.name!r} other than {listing(feature.categories)}. "
                    f"List them all with features={{{feature.name!r}: [...]}}."
                )
        return values

    def _means(self, context: Array) -> Array:
        means = self._mean(Context(self.features, context).to_frame() if self._named else context.copy())
        try:
            return np.array(means, dtype=np.float64, order="C")
        except (TypeError, ValueError) as error:
            raise InputError(f"mean must return a table of numbers ({error}).") from error

    def rows(self, draws: Draws) -> Rows:
        context = np.ascontiguousarray(draws.from_generator("context", self._draw))
        return Rows(context, self._means(context))


def _numbers(drawn: Any, count: int) -> Array:
    wanted = f"context(rng, {count}) must return {count} rows of finite numbers, or a dict of columns."
    try:
        rows = np.asarray(drawn, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(wanted) from error
    if rows.ndim not in (1, 2) or len(rows) != count or not np.isfinite(rows).all():
        raise InputError(wanted)
    return rows[:, None] if rows.ndim == 1 else rows
