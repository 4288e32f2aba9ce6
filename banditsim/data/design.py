"""The check of the design, applied to a `Log`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.log import Log
from banditsim.stats.design import DesignCheck, FailedCheck


def _check_for(log: Log) -> DesignCheck:
    return DesignCheck(log.actions, adaptive=log.adaptive, estimated=log.propensity_estimated)


def _known(log: Log) -> dict[str, Any]:
    return {
        "probabilities": log.probabilities,
        "available": log.available,
        "weights": log.weight,
        "units": log.unit_index,
    }


def add_log(check: DesignCheck, log: Log) -> None:
    """Add a log, or its next piece, to a running check."""
    features = () if log.context is None else log.context.features
    check.add(
        log.action_index,
        log.propensity,
        **_known(log),
        context=None if log.context is None else log.context.values,
        columns=[feature.name for feature in features],
        categorical=[feature.categories is not None for feature in features],
    )


def failed_checks(log: Log | Iterable[Log]) -> list[FailedCheck]:
    """Why a log, given whole or in pieces, can support no verdict. A sound log gives an empty list."""
    check = None
    for piece in [log] if isinstance(log, Log) else log:
        check = check or _check_for(piece)
        add_log(check, piece)
    return [] if check is None else check.failures()


def failed_group_check(log: Log, column: str, groups: Iterable[NDArray[np.intp]]) -> FailedCheck | None:
    """Why actions cannot be compared within these groups of rows, which together are the whole log."""
    codes = np.zeros(len(log), np.int32)
    for code, rows in enumerate(groups):
        codes[rows] = code
    return _check_for(log).group_failure(column, codes, log.action_index, log.propensity, **_known(log))
