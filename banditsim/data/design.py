"""The check of the design, applied to a `Log`."""

from collections.abc import Iterable

from banditsim.data.log import Log
from banditsim.stats.design import DesignCheck, FailedCheck


def add_log(check: DesignCheck, log: Log) -> None:
    """Add a log, or its next piece, to a running check."""
    features = () if log.context is None else log.context.features
    check.add(
        log.action_index,
        log.propensity,
        probabilities=log.probabilities,
        available=log.available,
        weights=log.weight,
        units=log.unit_index,
        context=None if log.context is None else log.context.values,
        columns=[feature.name for feature in features],
        categorical=[feature.categories is not None for feature in features],
    )


def failed_checks(log: Log | Iterable[Log]) -> list[FailedCheck]:
    """Why a log, given whole or in pieces, can support no verdict. A sound log gives an empty list."""
    check = None
    for piece in [log] if isinstance(log, Log) else log:
        check = check or DesignCheck(piece.actions, adaptive=piece.adaptive, estimated=piece.propensity_estimated)
        add_log(check, piece)
    return [] if check is None else check.failures()
