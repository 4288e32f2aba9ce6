"""Every online estimator by name. Another joins by one line here."""

from banditsim.online.estimators import actions, averages, ceiling, checks, dream, gains, outcomes, pairs, table
from banditsim.online.estimators.base import OnlineEstimator

ESTIMATORS: dict[str, OnlineEstimator] = {
    "outcomes": outcomes.OUTCOMES,
    "gate": checks.GATE,
    "dream": dream.DREAM,
    "sequence": dream.SEQUENCE,
    "current": dream.CURRENT,
    "lately": dream.LATELY,
    "baselines": averages.BASELINES,
    "values": actions.VALUES,
    "pairs": pairs.PAIRS,
    "actions": table.ACTIONS,
    "personalising": gains.PERSONALISING,
    "ceiling": ceiling.CEILING,
}
BUILT_IN = frozenset(ESTIMATORS)
