"""Where contexts and rewards come from. A world knows true values; agents and estimators never see them."""

from banditsim.worlds.base import World
from banditsim.worlds.catalogue import Catalogue
from banditsim.worlds.classification import Classification, Sea
from banditsim.worlds.fitted.world import FromLog
from banditsim.worlds.function import Function
from banditsim.worlds.noise import LogNormal, Noise, Pareto, Quantile, Student
from banditsim.worlds.requests import FromRequests
from banditsim.worlds.rows import Rows
from banditsim.worlds.shifts import Drift, Rotated, Scaled, ScaledEffects, Shifted, Trend, Weekly
from banditsim.worlds.synthetic import Clicks, Cosine, Linear, Rates, Regions
from banditsim.worlds.traffic import Restricted, Returning, WithMetric

__all__ = [
    "Catalogue", "Classification", "Clicks", "Cosine", "Drift", "FromLog", "FromRequests", "Function", "Linear",
    "LogNormal", "Noise", "Pareto", "Quantile", "Rates", "Regions", "Restricted", "Returning", "Rotated", "Rows",
    "Scaled", "ScaledEffects", "Sea", "Shifted", "Student", "Trend", "Weekly", "WithMetric", "World",
]  # fmt: skip
