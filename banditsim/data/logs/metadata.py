"""The names of the columns of banditsim's own log, and the metadata that says what they mean."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from banditsim.data.features import Context, Feature, from_records, merge_features
from banditsim.data.labels import as_typed
from banditsim.data.names import column_key
from banditsim.errors import InputError
from banditsim.migration.logs import upgrade_metadata
from banditsim.storage import check_version

VERSION = 3
KEY = "banditsim"  # of the metadata in Parquet, and of the column that holds it in a text file

STATUS = "reward_status"
WAITED = "reward_waited"
LATE = "late_rewards"
CANDIDATES = "candidates"  # stands for all the columns about candidates
# Where a log lists these as its own, they stand between step and propensity. Otherwise they are names like any other.
OPTIONAL_COLUMNS = ("id", "time", "unit", "weight", STATUS, WAITED, LATE, CANDIDATES)

# Followed by an action's label.
PROBABILITY = "p:"
FULL_REWARD = "reward:"
AVAILABLE = "available:"
PREDICTION = "prediction:"
BY_ACTION = (PROBABILITY, FULL_REWARD, AVAILABLE, PREDICTION)

# Followed by a slot, counted from 1. A slot's item is in candidate:1, and its price in candidate:1:price.
CANDIDATE = "candidate:"
BY_SLOT = {PROBABILITY: "candidate_p:", AVAILABLE: "candidate_available:", PREDICTION: "candidate_prediction:"}

# Followed by a name.
METRIC = "metric:"
CONTEXT = "context:"

_OWN_COLUMNS = ("step", "action", "reward", "cost", "propensity", "greedy", KEY)


@dataclass(frozen=True)
class LogMetadata:
    actions: tuple[Any, ...]  # with candidates, the cells may hold more items than these
    features: tuple[Feature, ...] | None = None
    adaptive: bool = False
    propensity_estimated: bool = False
    optional_columns: tuple[str, ...] = ()
    outcome_name: str | None = None
    action_features: tuple[Feature, ...] | None = None
    action_records: dict[str, dict[str, Any]] = field(default_factory=dict)  # the features of each action
    candidate_features: tuple[Feature, ...] | None = None  # the cells may hold more categories than these list
    design: dict[str, Any] | None = None
    missing_outcome: str | None = None
    cap: float | None = None
    is_exact: bool = True  # False for text, which people edit: its other columns are context, typed by their cells

    @property
    def action_context(self) -> Context | None:
        if self.action_features is None:
            return None
        return from_records(self.action_features, [self.action_records.get(str(each), {}) for each in self.actions])


def is_reserved(name: str, optional_columns: Collection[str]) -> bool:
    """Whether a feature of this name could be taken for one of the log's own columns."""
    folded = name.strip().casefold()
    if CANDIDATES in optional_columns and folded.startswith((CANDIDATE, *BY_SLOT.values())):
        return True
    own = map(column_key, (*_OWN_COLUMNS, *optional_columns))
    return column_key(name) in own or folded.startswith((*BY_ACTION, METRIC, CONTEXT))


def _features_in(pairs: Any) -> tuple[Feature, ...] | None:
    if pairs is None:
        return None
    return tuple(Feature(str(name), None if levels is None else tuple(map(str, levels))) for name, levels in pairs)


def _from_json(stored: dict[str, Any], *, is_exact: bool) -> LogMetadata:
    actions = tuple(dict.fromkeys(stored["actions"]))
    return LogMetadata(
        actions=actions,
        features=_features_in(stored["features"]),
        adaptive=bool(stored["adaptive"]),
        propensity_estimated=bool(stored["propensity_estimated"]),
        optional_columns=tuple(column for column in OPTIONAL_COLUMNS if column in stored["columns"]),
        outcome_name=stored["outcome_name"] and str(stored["outcome_name"]),
        action_features=_features_in(stored["action_features"]),
        action_records=dict(zip(map(str, actions), stored["action_values"] or (), strict=False)),
        candidate_features=_features_in(stored["candidate_features"]),
        design=None if stored["design"] is None else dict(stored["design"]),
        missing_outcome=stored["missing_outcome"] and str(stored["missing_outcome"]),
        cap=None if stored["cap"] is None else float(stored["cap"]),
        is_exact=is_exact,
    )


def parse_metadata(raw: bytes | str | None, name: str) -> LogMetadata | None:
    """From Parquet's bytes or a text file's cell. None unless it describes a log."""
    try:
        stored = raw and json.loads(raw)
        if not stored or stored["format"] != "log":
            return None
        check_version(name, "log", stored["version"], VERSION)
        metadata = _from_json(upgrade_metadata(stored), is_exact=isinstance(raw, bytes))
        _ = metadata.action_context  # fails here if the records are damaged
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"{name} is damaged: its description of the log cannot be read ({error!r}).") from error
    return metadata


def read_metadata(raw: Sequence[bytes | str | None], name: str) -> LogMetadata | None:
    """One description of all parts, or None unless banditsim wrote them all as logs."""
    parsed = {text: parse_metadata(text, name) for text in dict.fromkeys(raw)}
    return merge_metadata([parsed[text] for text in raw], name)


def merge_metadata(each: Sequence[LogMetadata | None], name: str) -> LogMetadata | None:
    parts = [part for part in each if part is not None]
    if not parts or len(parts) < len(each):
        return None

    def merged(lists: list[tuple[Feature, ...] | None]) -> tuple[Feature, ...] | None:
        given = [features for features in lists if features is not None]
        return merge_features(given, name) if given else None

    def shared(values: set[Any]) -> Any:
        return values.pop() if len(values) == 1 else None

    optional_columns = tuple(dict.fromkeys(column for part in parts for column in part.optional_columns))
    described = [part.candidate_features or part.action_features or () for part in parts]
    has_candidate_features = any(part.candidate_features is not None for part in parts)
    return LogMetadata(
        actions=tuple(dict.fromkeys(action for part in parts for action in part.actions)),
        features=merged([part.features for part in parts]),
        adaptive=any(part.adaptive for part in parts),
        propensity_estimated=any(part.propensity_estimated for part in parts),
        optional_columns=optional_columns,
        outcome_name=parts[-1].outcome_name,
        action_features=merged([part.action_features for part in parts]),
        action_records={action: record for part in parts for action, record in part.action_records.items()},
        candidate_features=merge_features(described, name) if has_candidate_features else None,
        design=parts[-1].design,
        missing_outcome=shared({part.missing_outcome for part in parts}),
        cap=shared({part.cap for part in parts}),
        is_exact=parts[0].is_exact,
    )


def labels_behind(prefix: str, names: Sequence[str]) -> tuple[Any, ...]:
    return as_typed([name.removeprefix(prefix) for name in names if name.startswith(prefix)])


def count_slots(names: Sequence[str]) -> int:
    return sum(bool(re.fullmatch(rf"{CANDIDATE}[1-9][0-9]*", name)) for name in names)


def infer_metadata(names: Sequence[str]) -> LogMetadata | None:
    """A log of ours that lost its metadata on the way through a data frame still has our columns, in our order."""
    folded = [name.casefold() for name in names]
    actions = labels_behind(PROBABILITY, names)
    has_candidates = count_slots(names) > 0
    if not (actions or has_candidates) or not {"step", "action", "propensity"} <= set(folded):
        return None
    optional = [CANDIDATES] if has_candidates else []
    for first, last in (("step", "action"), ("action", "propensity")):
        between = [name for name in folded[folded.index(first) + 1 : folded.index(last)] if name not in _OWN_COLUMNS]
        if set(between) <= set(OPTIONAL_COLUMNS):
            optional += between
    return LogMetadata(actions, adaptive="greedy" in folded, optional_columns=tuple(optional), is_exact=False)
