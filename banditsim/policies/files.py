"""The one file format of policies: versioned JSON, which holds no code."""

import importlib
import json
from pathlib import Path
from typing import Any

from banditsim import limits
from banditsim.data.features import Feature
from banditsim.errors import InputError
from banditsim.outputs import write_text
from banditsim.policies.base import Policy, stored_label

FORMAT = "banditsim-policy"
VERSION = 1
_KINDS = {"tree": ("banditsim.policies.tree", "Tree"), "linear": ("banditsim.policies.linear", "LinearPolicy")}


def policy_dict(policy: Policy) -> dict[str, Any]:
    """The contents of a policy's file."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "kind": policy.kind,
        "actions": [stored_label(label) for label in policy.actions],
        "features": [{"name": feature.name, "categories": feature.categories} for feature in policy.features],
        "body": policy.body(),
    }


def save_policy(policy: Policy, path: str | Path, *, overwrite: bool = False) -> None:
    text = json.dumps(
        policy_dict(policy), indent=2, ensure_ascii=False, allow_nan=False, default=lambda value: value.tolist()
    )
    write_text(path, text + "\n", overwrite=overwrite)


def load_policy(path: str | Path) -> Policy:
    """Read a tree or linear policy that `save`, `banditsim learn` or `banditsim run` wrote."""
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
    features = tuple(
        Feature(feature.name, None if feature.categories is None else tuple(feature.categories))
        for feature in checked.features
    )
    module, name = _KINDS[checked.kind]
    policy_class: type[Policy] = getattr(importlib.import_module(module), name)
    return policy_class.from_body(checked.body, actions=tuple(checked.actions), features=features)


def _reason(error: ValueError) -> str:
    """One line: pydantic's own text is long and ends in a web address."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return str(error).rstrip(".")
    deepest = max(error.errors(), key=lambda problem: len(problem["loc"]))
    place = [str(step) for step in deepest["loc"] if step not in ("leaf", "split")][-limits.TREE_DEPTH - 2 :]
    return f"{'.'.join(place)}: {deepest['msg'].removeprefix('Value error, ')}"
