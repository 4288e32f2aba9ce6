"""Open Bandit Pipeline's feedback dict as a table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.tables.frames import frame_source
from banditsim.data.tables.table import Table
from banditsim.errors import InputError, check_count

_COLUMNS = {"action": "action", "reward": "reward", "pscore": "propensity", "position": "position"}


def feedback_table(feedback: Mapping[str, Any]) -> Table:
    """Actions count from 0. The position in a slate is a column that can be named as context."""
    count = check_count("n_actions", feedback["n_actions"])
    limits.check_limit("n_actions", count, limits.ACTIONS, "Group similar actions.")
    columns = {name: np.asarray(feedback[key]) for key, name in _COLUMNS.items() if feedback.get(key) is not None}
    marked = None
    if feedback.get("context") is not None:
        matrix = np.asarray(feedback["context"])
        if matrix.ndim != 2:
            raise InputError(f"The feedback's context must have rows and columns, not shape {matrix.shape}.")
        marked = [f"x{at}" for at in range(matrix.shape[1])]
        columns |= zip(marked, matrix.T, strict=True)
    slates = "position" in columns and len(np.unique(columns["position"])) > 1
    notes = ("The feedback has several positions. Each row counts as one decision, whatever its position.",) * slates
    return Table("the feedback", replace(frame_source(columns), context=marked, actions=range(count), notes=notes))
