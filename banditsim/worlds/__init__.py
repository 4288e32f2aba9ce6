"""Where contexts and rewards come from. A world knows true values; agents and estimators never see them."""

from banditsim.worlds.base import World
from banditsim.worlds.classification import Classification, Sea
from banditsim.worlds.shifts import Drift, Rotated, Shifted
from banditsim.worlds.synthetic import Clicks, Cosine, Function, Linear, Regions

__all__ = [
    "Classification",
    "Clicks",
    "Cosine",
    "Drift",
    "Function",
    "Linear",
    "Regions",
    "Rotated",
    "Sea",
    "Shifted",
    "World",
]
