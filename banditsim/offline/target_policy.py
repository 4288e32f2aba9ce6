"""The many forms in which a policy can be given, each turned into its choices on the rows of a log."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.context import as_context
from banditsim.data.features import Context, numbered
from banditsim.data.labels import find_label, label_indices, match_labels
from banditsim.data.log import Log
from banditsim.errors import InputError, listing
from banditsim.offline.choices import (
    Choices,
    Deterministic,
    Logged,
    Stochastic,
    always,
    check_shares,
    fixed_shares,
    pick,
    uniform,
)
from banditsim.policies.base import Policy, unseen_categories

_FORMS = "always:ACTION, uniform, logged, column:COL or a saved policy file"


@dataclass(frozen=True)
class TargetPolicy:
    """A policy to evaluate, under the name that results give it."""

    name: str
    policy: Any

    @property
    def column(self) -> str | None:
        """The column of the log's table that holds this policy's actions."""
        named = isinstance(self.policy, str) and self.policy.startswith("column:")
        return self.policy.removeprefix("column:") if named else None

    @property
    def is_logged(self) -> bool:
        return isinstance(self.policy, str) and self.policy == "logged"

    @property
    def is_rule(self) -> bool:
        """Whether it can act on rows that are not in the log."""
        return (
            self.column is None
            and not self.is_logged
            and (isinstance(self.policy, str | Real | Mapping) or predicts(self.policy))
        )

    @property
    def is_row_by_row(self) -> bool:
        return self.column is None and not self.is_logged and not self.is_rule

    def choices(self, log: Log) -> Choices:
        if isinstance(self.policy, Choices):
            return self.policy
        if self.is_logged:
            return Logged(log.action_index, log.propensity)
        if self.column is not None:
            return _from_column(self.column, log)
        if not self.is_rule:
            return _from_rows(self.policy, log.actions, len(log))
        if isinstance(self.policy, Policy) and log.candidates is not None:
            context = as_context(_context_for(self.policy, log), self.policy.features)
            return Deterministic(
                pick(log.candidates.items, self.policy.choose_among(context, log.candidates, log.actions))
            )
        if isinstance(self.policy, Policy):
            return self.choices_at(_context_for(self.policy, log), log.actions, log.available)
        if predicts(self.policy):
            return self.choices_at(log.require_context("a policy that predicts from context"), log.actions)
        return _among_available(_fixed(self.policy, log.actions, len(log)), log.available)

    def cautions(self, log: Log) -> list[str]:
        if not isinstance(self.policy, Policy) or all(feature.categories is None for feature in self.policy.features):
            return []
        return unseen_categories(as_context(_context_for(self.policy, log), self.policy.features))

    def choices_at(self, context: Context, actions: Sequence[Any], available: Any = None) -> Choices:
        """What a rule does in these contexts."""
        if isinstance(self.policy, Policy):
            offered = None if available is None else _offered_to(self.policy, actions, available)
            own = self.policy.action_index(as_context(context, self.policy.features), offered)
            return _relabelled(own, self.policy.actions, actions)
        if predicts(self.policy):
            return _from_rows(_predict(self.policy, context), actions, len(context))
        return _fixed(self.policy, actions, len(context))


def predicts(policy: Any) -> bool:
    return hasattr(policy, "predict") or callable(policy)


def _is_named_form(text: str) -> bool:
    return text in ("uniform", "logged") or text.startswith(("always:", "column:"))


def _unwrapped(policy: Any) -> Any:
    """The result of `learn_tree` stands for its tree."""
    tree = getattr(policy, "tree", None)
    return tree if isinstance(tree, Policy) else policy


def as_target(policy: Any, name: str | None = None, *, unnamed: str = "the policy") -> TargetPolicy:
    if policy is None:
        raise InputError(f"No policy was given. Give {_FORMS}, an object with .predict, or one action for each row.")
    if isinstance(policy, str | os.PathLike):
        text = os.fspath(policy)
        if _is_named_form(text):
            return TargetPolicy(name or text, text)
        if (os.path.exists(text) and not os.path.isdir(text)) or Path(text).suffix == ".json":
            from banditsim.policies.files import load_policy

            return TargetPolicy(name or text, load_policy(text))
        return TargetPolicy(name or f"always:{text}", text)
    return TargetPolicy(name or (f"always:{policy}" if isinstance(policy, Real) else unnamed), _unwrapped(policy))


def as_targets(policy: Any, rows: int) -> list[TargetPolicy] | None:
    """Each policy of a list or a dict of them, or None if this is a single policy."""
    if isinstance(policy, Mapping) and not all(isinstance(share, Real) for share in policy.values()):
        return [as_target(each, str(name)) for name, each in policy.items()]
    if not isinstance(policy, list | tuple) or not policy:
        return None
    # A list as long as the log holds one action or one set of probabilities a row, unless its items say otherwise.
    if all(_is_whole_policy(each) or (len(policy) != rows and _could_be_policy(each, rows)) for each in policy):
        return [as_target(each, unnamed=f"policy {number}") for number, each in enumerate(policy, start=1)]
    return None


def _is_whole_policy(item: Any) -> bool:
    if isinstance(item, str):
        return _is_named_form(item)
    return isinstance(item, os.PathLike) or predicts(_unwrapped(item))


def _could_be_policy(item: Any, rows: int) -> bool:
    if isinstance(item, str):
        return item.endswith(".json")
    return isinstance(item, Mapping) or (hasattr(item, "__len__") and len(item) == rows)


def _fixed(policy: Any, actions: Sequence[Any], rows: int) -> Choices:
    if isinstance(policy, Mapping):
        shares = np.zeros(len(actions))
        for label, share in policy.items():
            shares[find_label(actions, label)] += share
        check_shares(shares[None])
        return fixed_shares(shares, rows)
    if policy == "uniform":
        return uniform(len(actions), rows)
    if not isinstance(policy, str):
        return always(find_label(actions, policy), rows)
    if policy.startswith("always:"):
        return always(find_label(actions, policy.removeprefix("always:")), rows)
    try:
        return always(find_label(actions, policy), rows)
    except InputError as error:
        message = f"Policy {policy!r} is no file and no action. Give {_FORMS}. The actions are {listing(actions)}."
        raise InputError(message) from error


def _among_available(choices: Choices, available: NDArray[np.bool_] | None) -> Choices:
    """Fixed probabilities are shared out among the actions on offer, wherever any of theirs is."""
    if available is None or not isinstance(choices, Stochastic):
        return choices
    table = np.where(available @ choices.table[0][:, None] > 0, choices.table * available, choices.table)
    return Stochastic(table / table.sum(axis=1, keepdims=True))


def _offered_to(policy: Policy, actions: Sequence[Any], available: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The mask in the policy's order. Where none of its actions is on offer it picks freely, and so lacks support."""
    places = match_labels(actions, policy.actions)
    offered = available[:, places] & (places >= 0) & [action not in policy.retired for action in policy.actions]
    return np.asarray(offered | ~offered.any(axis=1, keepdims=True))


def _relabelled(index: Any, labels: Sequence[Any], actions: Sequence[Any]) -> Deterministic:
    """Positions among `labels` as positions among `actions`. Only labels that occur have to be actions."""
    if tuple(labels) == tuple(actions):
        return Deterministic(index)
    places = match_labels(actions, labels)
    if (places < 0).any():
        for used in np.flatnonzero(np.bincount(index)).tolist():
            find_label(actions, labels[used])
    return Deterministic(places.take(index))


def _from_column(column: str, log: Log) -> Deterministic:
    if log.table is None:
        raise InputError(f"Policy column:{column} needs a log read from a table. Pass the actions themselves instead.")
    codes, labels = log.table.labels(log.table.find(column))
    empty = np.flatnonzero(codes < 0)
    if len(empty):
        raise InputError(f"Policy column {column!r} is empty in rows {listing(empty + 1)}. Give every row an action.")
    return _relabelled(codes, labels, log.actions)


def _context_for(policy: Policy, log: Log) -> Context:
    """A saved policy names its columns, so it needs no --context."""
    needed = {feature.name for feature in policy.features}
    if not needed:
        return Context((), np.empty((len(log), 0)))
    if log.table is not None and (log.context is None or not needed <= set(log.context.names)):
        return as_context(log.table, policy.features)
    return log.require_context("this policy")


def _predict(policy: Any, context: Context) -> Any:
    """Hand the context over as the policy is likely to expect it: named columns as a frame, and otherwise an array."""
    predict = getattr(policy, "predict", policy)
    if hasattr(policy, "feature_names_in_"):
        absent = [name for name in policy.feature_names_in_ if name not in context.names]
        if absent:
            raise InputError(f"The policy needs {listing(absent)}, but the log's context has {listing(context.names)}.")
        return predict(context.to_frame()[list(policy.feature_names_in_)])
    numeric = all(feature.categories is None for feature in context.features)
    if context.features == numbered(len(context.features)) or (numeric and hasattr(policy, "n_features_in_")):
        return predict(context.values)
    from pandas.errors import InvalidIndexError

    try:
        return predict(context.to_frame())
    except (InvalidIndexError, KeyError) as error:
        if not numeric or not isinstance(error.args[0], tuple):
            raise
        return predict(context.values)  # it indexes by position, as in X[:, 0]


def _is_row(item: Any) -> bool:
    return hasattr(item, "__len__") and not isinstance(item, str | bytes) and not hasattr(item, "as_py")


def _shape_of(given: Any) -> tuple[int, ...]:
    if hasattr(given, "shape"):
        return tuple(given.shape)
    is_list = hasattr(given, "__getitem__") and not isinstance(given, str | Mapping)
    if is_list and len(given) > 0 and not _is_row(given[0]):
        return (len(given),)  # turning a long list into an array just for its shape would take longer than all the rest
    try:
        return np.shape(given)
    except ValueError as error:
        message = "The policy's rows differ in length. Give each row one probability for each action."
        raise InputError(message) from error


def _from_rows(given: Any, actions: Sequence[Any], rows: int) -> Choices:
    shape = _shape_of(given)
    if shape[:1] != (rows,) or len(shape) > 2:
        raise InputError(
            f"The policy has shape {shape}, but the log has {rows:,} rows and {len(actions)} actions. Give one action "
            "for each row, a table of probabilities with a column for each action, or an object with .predict."
        )
    if len(shape) == 1:
        return Deterministic(label_indices(actions, given))
    if shape[1] == 1 < len(actions):
        return Deterministic(label_indices(actions, np.asarray(given)[:, 0]))
    return Stochastic(_probability_table(given, actions))


def _probability_table(given: Any, actions: Sequence[Any]) -> Any:
    """Columns follow the order of the log's actions, unless a frame's columns are named after them."""
    try:
        table = np.asarray(given)
        table = table if table.dtype.kind == "f" else table.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"The policy's table must hold probabilities: {error}.") from error
    names = list(getattr(given, "columns", ()))
    if names and names != list(range(len(names))):
        places = [find_label(actions, str(name).removeprefix("p:")) for name in names]
        if places == list(range(len(actions))):
            return table
        ordered = np.zeros((len(actions), len(table))).T
        ordered[:, places] = table
        return ordered
    if table.shape[1] != len(actions):
        raise InputError(
            f"The policy's table has {table.shape[1]} columns. It needs one for each action: {listing(actions)}."
        )
    return table
