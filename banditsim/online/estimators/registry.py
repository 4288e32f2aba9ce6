"""The estimators that every experiment has, by name."""

from collections.abc import Callable

from banditsim.online.estimators.actions import Actions
from banditsim.online.estimators.averages import Baselines
from banditsim.online.estimators.base import OnlineEstimator, Setting
from banditsim.online.estimators.ceiling import Ceiling
from banditsim.online.estimators.current import Current
from banditsim.online.estimators.dream import Dream

Factory = Callable[[Setting], OnlineEstimator]

# A result shows any further one among its `estimates`, by the figures that bear its name.
ESTIMATORS: dict[str, Factory] = {
    "dream": Dream,
    "current": Current,
    "ceiling": Ceiling,
    "baselines": Baselines,
    "actions": Actions,
}
BUILT_IN = ("dream", "current", "ceiling", "baselines", "actions")
