"""The one check of overlap: importance weights average 1 when the log can speak for the policy."""

from typing import Any

from banditsim import tuning


def weights_stray(mean: Any, se: Any) -> Any:
    """Whether the mean weight is too far from 1 both for chance and for rounded propensities. NaN does not stray.

    A mean below 1 says that some of the policy's actions were never open to the logging policy; a mean above 1, that
    the propensities are wrong. It takes floats or arrays, and uses only operators, so that kernels can compile it.

    >>> weights_stray(0.9, 0.05), weights_stray(0.9, 0.01)
    (False, True)
    """
    gap = abs(mean - 1)
    return (gap > tuning.OVERLAP_ERRORS * se) & (gap > tuning.OVERLAP_TOLERANCE)
