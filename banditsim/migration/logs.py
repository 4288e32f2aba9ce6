"""The metadata of logs of versions 1 and 2. Their columns mean what they do now, so only keys are added."""

from typing import Any

_ADDED_IN_VERSION: dict[int, dict[str, Any]] = {
    2: {"columns": [], "outcome_name": None, "action_features": None, "action_values": None},
    3: {"design": None, "missing_outcome": None, "cap": None, "candidate_features": None},
}


def upgrade_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    """A log's metadata with every key of the present version."""
    upgraded = dict(stored)
    for version, added in _ADDED_IN_VERSION.items():
        if stored["version"] < version:
            upgraded = added | upgraded
    return upgraded
