"""Reading policy files: versioned JSON, which holds no code."""

import json
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from banditsim import limits
from banditsim.data.features import Feature, from_records
from banditsim.errors import InputError, listing
from banditsim.interval import Interval
from banditsim.migration.policies import upgrade_policy
from banditsim.policies.base import FORMAT, VERSION, Catalogue, Labels, Policy, position
from banditsim.policies.training import Fingerprint, Training

KINDS = {  # a class is imported only when a file of its kind is read
    "tree": "banditsim.policies.tree:Tree",
    "linear": "banditsim.policies.linear:LinearPolicy",
    "boosted": "banditsim.policies.boosted:BoostedPolicy",
    "linear-candidates": "banditsim.policies.candidates:CandidateLinearPolicy",
    "boosted-candidates": "banditsim.policies.boosted:BoostedCandidatePolicy",
}


def load_policy(path: str | Path) -> Policy:
    """Read a policy that `save`, `banditsim learn` or `banditsim run` wrote.

    >>> load_policy("tree.json").predict({"age": [25, 60]})  # doctest: +SKIP
    array(['call', 'letter'], dtype='<U6')
    """
    stored = _read(Path(path))
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InputError(f"{path} is not a policy file. `banditsim learn --out FILE` and `policy.save` write them.")
    if isinstance(stored.get("version"), int) and stored["version"] > VERSION:
        raise InputError(
            f"{path} was written by a newer banditsim (policy format {stored['version']}, and this one reads "
            f"{VERSION}). Upgrade banditsim."
        )
    try:
        return _rebuild(stored)
    except ValueError as error:
        raise InputError(f"{path} is a damaged policy file: {_reason(error)}. Save the policy again.") from error


def _read(path: Path) -> Any:
    try:
        limits.check_limit(f"Bytes in {path}", path.stat().st_size, limits.POLICY_BYTES, "Is it a policy file?")
        return json.loads(path.read_bytes())  # given bytes, json knows UTF-8, -16 and -32 and byte order marks
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read the policy file {path}: {error.strerror or error}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a policy file, or is damaged: it is not valid JSON ({error}).") from error


def _features(stored: Sequence[Any]) -> tuple[Feature, ...]:
    return tuple(
        Feature(feature.name, None if feature.categories is None else tuple(feature.categories), feature.column)
        for feature in stored
    )


def _from_body(kind: str, body: dict[str, Any], labels: Labels) -> Policy:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {listing(KINDS)}, not {kind!r}")
    try:
        policy: Policy = resolve_name(KINDS[kind]).from_body(body, labels)
    except KeyError as error:
        raise ValueError(f"the body of a {kind} policy needs {error}") from error
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"the body of a {kind} policy holds something that it should not, or lacks a part") from error
    if (policy.candidate_features is None) != (labels.candidate_features is None):
        raise ValueError(f"candidate_features do not go with the kind {kind!r}")
    return policy


def _rebuild(stored: dict[str, Any]) -> Policy:
    from banditsim.policies.schema import PolicyFile

    checked = PolicyFile.model_validate(upgrade_policy(stored))
    actions = tuple(checked.actions)
    candidate_features = None if checked.candidate_features is None else _features(checked.candidate_features)
    if not actions and (candidate_features is None or checked.catalogue is not None):
        raise ValueError("actions must list at least 1 item")
    policy = _from_body(checked.kind, checked.body, Labels(actions, _features(checked.features), candidate_features))
    if checked.catalogue is not None:
        if candidate_features is None or len(checked.catalogue) != len(actions):
            raise ValueError("a catalogue needs candidate_features, and an entry for each action")
        policy.catalogue = Catalogue(actions, from_records(candidate_features, checked.catalogue))
    policy.retired = tuple(actions[position(label, actions, "action")] for label in checked.retired)
    if actions and set(policy.retired) == set(actions):
        raise ValueError("every action is retired")
    policy.action_costs = {
        actions[position(each.action, actions, "action")]: each.cost for each in checked.action_costs
    }
    training = checked.training
    if training is not None:
        fingerprint = Fingerprint(training.rows, training.digest, training.sample, training.chance)
        figures = {name: Interval(**dict(figure)) for name, figure in training.figures.items()}
        settings = training.delta, training.shift, training.level
        policy.training = Training(fingerprint, *settings, training.best_action, figures, training.failed_checks)
    return policy


def _reason(error: ValueError) -> str:
    """One line: pydantic's own text is long and ends in a web address."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return str(error).rstrip(".")
    deepest = max(error.errors(), key=lambda problem: len(problem["loc"]))
    place = [str(step) for step in deepest["loc"] if step not in ("leaf", "split")][-limits.TREE_DEPTH - 2 :]
    return f"{'.'.join(place)}: {deepest['msg'].removeprefix('Value error, ')}"
