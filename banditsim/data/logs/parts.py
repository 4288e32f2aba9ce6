"""Making the parts of one log fit together, when later ones have more columns, more actions or candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from banditsim.data.logs.metadata import (
    AVAILABLE,
    BY_SLOT,
    CANDIDATE,
    CANDIDATES,
    CONTEXT,
    PROBABILITY,
    LogMetadata,
    is_reserved,
    merge_metadata,
)


@dataclass
class PartChanges:
    renamed: dict[str, str] = field(default_factory=dict)  # the new name of a column of the part
    constants: dict[str, Any] = field(default_factory=dict)  # the value in every row of a column that the part lacks


def reconcile(parts: Sequence[tuple[LogMetadata | None, list[str]]], name: str) -> list[PartChanges]:
    """What to change in each part, given its metadata and the names of its columns."""
    changes = [PartChanges() for _ in parts]
    whole = merge_metadata([own for own, _ in parts], name) if len(parts) > 1 else None
    if whole is None:
        return changes
    described = [(own, names) for own, names in parts if own is not None]
    needs_mask = any(_limits_the_offer(own, names, whole) for own, names in described)
    for (own, names), change in zip(described, changes, strict=True):
        for feature in own.features or ():  # a feature called unit gives way to another part's units
            if is_reserved(feature.name, whole.optional_columns) and CONTEXT + feature.name not in names:
                change.renamed[feature.name] = CONTEXT + feature.name
        if "weight" in whole.optional_columns:
            change.constants["weight"] = 1.0
        if CANDIDATES in whole.optional_columns:
            if CANDIDATES not in own.optional_columns:
                _actions_as_candidates(own, change)
        elif needs_mask:
            offered = set(own.actions if _lists_every_action(own, names) else whole.actions)
            change.constants |= {f"{AVAILABLE}{action}": action in offered for action in whole.actions}
    return changes


def _lists_every_action(own: LogMetadata, names: Sequence[str]) -> bool:
    """Any other part may list only the actions that happened to be taken."""
    return own.adaptive or any(column.startswith((AVAILABLE, PROBABILITY)) for column in names)


def _limits_the_offer(own: LogMetadata, names: Sequence[str], whole: LogMetadata) -> bool:
    has_mask = any(column.startswith(AVAILABLE) for column in names)
    return has_mask or (_lists_every_action(own, names) and len(own.actions) < len(whole.actions))


def _actions_as_candidates(own: LogMetadata, change: PartChanges) -> None:
    """In a part without candidates, each action gets a slot of its own."""
    for slot, action in enumerate(own.actions, 1):
        change.constants[f"{CANDIDATE}{slot}"] = action
        for feature, value in own.action_records.get(str(action), {}).items():
            change.constants[f"{CANDIDATE}{slot}:{feature}"] = value
        for by_action, by_slot in BY_SLOT.items():
            change.renamed[f"{by_action}{action}"] = f"{by_slot}{slot}"
