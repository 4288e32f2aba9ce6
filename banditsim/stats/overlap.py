"""The one check of overlap: importance weights average 1 when the log can speak for the policy."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from banditsim.stats import tuning


def weights_average_one(mean: ArrayLike, se: ArrayLike) -> NDArray[np.bool_]:
    """False where the mean weight is too far from 1 both for chance and for rounded propensities. NaN passes.

    A mean below 1 says that some of the policy's actions were never open to the logging policy; a mean above 1, that
    the propensities are wrong.

    >>> weights_average_one([0.9, 0.9], [0.05, 0.01]).tolist()
    [True, False]
    """
    gap = np.abs(np.asarray(mean, dtype=np.float64) - 1)
    return np.asarray(~((gap > tuning.OVERLAP_ERRORS * np.asarray(se)) & (gap > tuning.OVERLAP_TOLERANCE)))
