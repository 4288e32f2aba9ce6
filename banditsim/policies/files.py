"""Reading policy files: versioned JSON, which holds no code."""

import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from banditsim import limits
from banditsim.data.features import Feature
from banditsim.errors import InputError, listing
from banditsim.interval import Interval
from banditsim.policies.base import FORMAT, VERSION, Policy, position
from banditsim.policies.training import Fingerprint, Training

KINDS = {  # a class is imported only when a file of its kind is read
    "tree": "banditsim.policies.tree:Tree",
    "linear": "banditsim.policies.linear:LinearPolicy",
    "boosted": "banditsim.policies.boosted:BoostedPolicy",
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


def _rebuild(stored: dict[str, Any]) -> Policy:
    from banditsim.policies.schema import PolicyFile

    checked = PolicyFile.model_validate(stored)
    if checked.kind not in KINDS:
        raise ValueError(f"kind must be one of {listing(KINDS)}, not {checked.kind!r}")
    actions = tuple(checked.actions)
    features = tuple(
        Feature(feature.name, None if feature.categories is None else tuple(feature.categories), feature.column)
        for feature in checked.features
    )
    policy: Policy = resolve_name(KINDS[checked.kind]).from_body(checked.body, actions=actions, features=features)
    policy.retired = tuple(actions[position(label, actions, "action")] for label in checked.retired)
    if set(policy.retired) == set(actions):
        raise ValueError("every action is retired")
    policy.action_costs = {
        actions[position(each.action, actions, "action")]: each.cost for each in checked.action_costs
    }
    if (training := checked.training) is not None:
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
