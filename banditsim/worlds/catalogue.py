"""A shop's catalogue: many items with features, of which a few are on offer at each visit."""

import copy
import functools

import numpy as np

from banditsim.data.features import Context, Feature
from banditsim.errors import check_count, check_number
from banditsim.jit.draws import Draws, key_of
from banditsim.worlds.base import Mixture
from banditsim.worlds.noise import NoiseOption
from banditsim.worlds.rows import Codes, Rows
from banditsim.worlds.synthetic import Linear

_SEASONS = 6  # in which the half of the catalogue that is in stock moves from its first items to its last


class Catalogue(Linear):
    """Items whose mean reward is bilinear in (1, context) and (1, item features), plus an effect of their own.

    Means have a variance near 1, and `item_effect` is the deviation of the part that features do not explain. With
    `noise="bernoulli"` they are log-odds about those of 0.1. Each visit offers `on_offer` items at random. With
    `season`, half of the items are in stock, and every `season` steps the oldest fifth of those make way for new ones,
    five times in all; `optimal` and `true_value` then speak of the last stock.

    >>> items = Catalogue(items=100, on_offer=20, season=1_000).action_features.to_frame()
    """

    name = "catalogue"
    reference_rows = 2**14
    probes_per_step = 2

    def __init__(
        self,
        *,
        items: int = 100,
        on_offer: int = 20,
        features: int = 5,
        item_features: int = 5,
        item_effect: float = 0.1,
        season: int | None = None,
        noise: NoiseOption = 0.5,
        seed: int = 0,
    ) -> None:
        super().__init__(actions=items, features=features, noise=noise, seed=seed)
        self.season = None if season is None else check_count("season", season)
        self._stock = items if season is None else (items + 1) // 2
        self._first = 0
        self.on_offer = int(check_number("on_offer", check_count("on_offer", on_offer), at_most=self._stock))
        width = int(check_number("item_features", check_count("item_features", item_features), at_most=1_000))
        by_item = Draws([key_of("catalogue", seed)], 0, items)
        by_feature = Draws(by_item.keys, 0, width + 1)
        table = 2 * by_item.uniform("item", width) - 1
        self.action_features = Context(tuple(Feature(f"z{index}") for index in range(width)), table)
        weights = by_feature.normal("weights", features + 1) * 3 / np.sqrt((features + 3) * (width + 3))
        self.coefficients = weights[0] + table @ weights[1:]
        self.coefficients[:, :1] += check_number("item_effect", item_effect, at_least=0) * by_item.normal("effect")
        self._options = {"on offer": on_offer, "item features": width, "item effect": item_effect, "season": season}

    def _first_in_stock(self, steps: Codes) -> Codes:
        if self.season is None:
            return np.full(len(steps), self._first)
        season = np.minimum(steps // self.season, _SEASONS - 1)
        return season * (len(self.actions) - self._stock) // (_SEASONS - 1)

    def rows(self, draws: Draws) -> Rows:
        context, means = super().rows(draws)
        offered = draws.uniform("offer", self._stock).argpartition(self.on_offer - 1, axis=1)[:, : self.on_offer]
        available = np.zeros(means.shape, bool)
        np.put_along_axis(available, offered + self._first_in_stock(draws.steps)[:, None], True, axis=1)
        if self.noise.binary:
            means = 1 / (1 + 9 * np.exp(-means))
        return Rows(context, means, available=available)

    @functools.cached_property
    def _seasons(self) -> dict[int, "Catalogue"]:
        """The unchanging catalogue of each season, by its first item in stock."""
        seasons = {}
        for first in self._first_in_stock(np.arange(_SEASONS) * (self.season or 0)).tolist():
            part = copy.copy(self)
            part.season = None
            part._first = first
            seasons[first] = part
        return seasons

    @functools.cached_property
    def reference(self) -> Rows:
        return super().reference if self.season is None else self._seasons[max(self._seasons)].reference

    def mixture(self, steps: Codes) -> Mixture:
        if self.season is None:
            return super().mixture(steps)
        return [(part, 1.0 * (self._first_in_stock(steps) == first)) for first, part in self._seasons.items()]

    def settings(self) -> dict[str, object]:
        return super().settings() | self._options
