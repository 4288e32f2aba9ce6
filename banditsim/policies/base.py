"""What every policy that can be saved has in common."""

import json
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.candidates import EMPTY, Candidates
from banditsim.data.context import as_candidates, as_context
from banditsim.data.features import UNSEEN, Context, Feature, to_records
from banditsim.data.labels import label_array, match_labels, plain
from banditsim.data.offers import Offers
from banditsim.errors import InputError, listing
from banditsim.outputs import write_text
from banditsim.policies.training import Training

FORMAT = "banditsim-policy"
VERSION = 3

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Labels:
    """Every action or item and every category by name, each at the position that is its code."""

    actions: tuple[Any, ...]
    features: tuple[Feature, ...]
    candidate_features: tuple[Feature, ...] | None = None


class Catalogue(NamedTuple):
    """The items that a policy for candidates chooses among when it is given none: its `actions`, and their features."""

    labels: tuple[Any, ...]
    features: Context  # a row for each item, with the policy's `candidate_features`


def stored_label(label: Any) -> str | int | float:
    """An action as JSON can hold it: a date or a tuple becomes its text."""
    label = plain(label)
    return label if isinstance(label, str | int | float) else str(label)


def position(wanted: Any, known: Sequence[Any], what: str) -> int:
    """Where a policy file lists something that it refers to."""
    if wanted not in known:
        raise ValueError(f"it uses the {what} {wanted!r}, which is not among those listed ({listing(known)})")
    return known.index(wanted)


def best_allowed(means: NDArray[Any], allowed: Mask | None) -> NDArray[np.intp]:
    """The first allowed action with the highest mean, in each row of a rows x actions table."""
    return np.asarray((means if allowed is None else np.where(allowed, means, -np.inf)).argmax(axis=1))


def offer_mask(available: Any, actions: Sequence[Any], rows: int) -> Mask:
    """Rows x actions, from a table of booleans or from the actions that are on offer in every row."""
    offers = Offers(actions)
    is_table = hasattr(available, "columns") or getattr(available, "ndim", 1) > 1
    if isinstance(available, list | tuple) and available:
        is_table = isinstance(available[0], list | tuple | np.ndarray)
    if is_table:
        return offers.table(available, rows)
    return np.broadcast_to(offers.mask(available), (rows, len(actions)))


def check_offers(allowed: Mask) -> Mask:
    empty = np.flatnonzero(~allowed.any(axis=1))
    if len(empty):
        raise InputError(f"No action is on offer in rows {listing(empty[:21] + 1)}. Leave them out, or offer one.")
    return allowed


def _is_blank(context: Any) -> bool:
    """Whether it says nothing at all: None, an empty dict, or a list of those."""
    if isinstance(context, list | tuple):
        return all(map(_is_blank, context))
    return context is None or (isinstance(context, Mapping) and not context)


def _stored_features(features: Sequence[Feature]) -> list[dict[str, Any]]:
    return [
        {"name": feature.name, "categories": feature.categories}
        | ({"column": feature.column} if feature.column else {})
        for feature in features
    ]


class Policy(ABC):
    """A rule that picks one action for each context, among those that are on offer and not `retired`.

    `action_costs` and `training` are saved with it, so that `evaluate` values it net of the costs that it was learnt
    with, and knows the log that it was learnt from.
    """

    kind: ClassVar[str]
    actions: tuple[Any, ...]
    features: tuple[Feature, ...]
    candidate_features: tuple[Feature, ...] | None = None  # None for fixed actions
    catalogue: Catalogue | None = None
    retired: tuple[Any, ...] = ()
    action_costs: Mapping[Any, float] = {}
    training: Training | None = None

    @abstractmethod
    def choose(self, context: Context, allowed: Mask | None) -> NDArray[np.integer]:
        """Each row's position in `actions`. `allowed` is rows x actions, with at least one in each row."""

    @abstractmethod
    def body(self) -> dict[str, Any]:
        """What a policy file holds beside the actions and features, as plain JSON values."""

    @classmethod
    @abstractmethod
    def from_body(cls, body: dict[str, Any], labels: Labels) -> Self:
        """Rebuild a policy from a file's contents, or raise ValueError saying what is wrong with them."""

    @property
    def warnings(self) -> list[str]:
        """The reasons not to use it."""
        return [] if self.training is None else self.training.warnings("This policy")

    def action_index(self, context: Context, available: Any = None) -> NDArray[np.integer]:
        """Each row's position in `actions`. The context has exactly this policy's features."""
        if available is None and not self.retired:
            return self.choose(context, None)
        active = np.array([action not in self.retired for action in self.actions])
        offered = offer_mask(active if available is None else available, self.actions, len(context))
        return self.choose(context, check_offers(offered & active))

    def choose_among(self, context: Context, candidates: Candidates, labels: Sequence[Any]) -> NDArray[np.integer]:
        """Each row's slot. `labels` are the ids that `candidates.items` point into.

        The context has exactly this policy's features. A policy for fixed actions takes its best of those on offer.
        """
        actions = self._known_items(candidates, labels)
        rows, slots = np.nonzero(actions != EMPTY)
        available = np.zeros((len(context), len(self.actions)), dtype=bool)
        available[rows, actions[rows, slots]] = True
        return (actions == self.action_index(context, available)[:, None]).argmax(axis=1)

    def _known_items(self, candidates: Candidates, labels: Sequence[Any]) -> NDArray[np.int64]:
        """Each slot's position in `actions`, or EMPTY."""
        return np.append(match_labels(self.actions, labels), EMPTY).astype(np.int64)[candidates.items]

    def predict(self, context: Any, available: Any = None, *, candidates: Any = None) -> NDArray[Any]:
        """The action for each row. Named columns are matched by name, and a plain array's by position.

        `available` lists the actions on offer, or is a rows x actions table of booleans. `candidates` has a dict
        `{id: features}` for each row, or is one such dict for all rows. The answer is then one id for each row.
        """
        for warning in self.warnings:
            warnings.warn(warning, stacklevel=2)
        policy: Policy = self
        if candidates is not None and available is not None:
            raise InputError("Give candidates or available, not both: the candidates are what is on offer.")
        if candidates is not None and not self.features and _is_blank(context):
            rows = len(candidates) if isinstance(candidates, Sequence) else 1
            context = np.empty((len(context) if isinstance(context, Sequence) and context else rows, 0))
        if isinstance(context, Mapping) or hasattr(context, "columns"):
            from banditsim.data.tables.table import as_table

            context = as_table(context)
            policy = self.narrowed(context.has)
        context = as_context(context, policy.features)
        if candidates is None:
            return label_array(self.actions)[policy.action_index(context, available)]
        offers = [candidates] * len(context) if isinstance(candidates, Mapping) else candidates
        offered, labels = as_candidates(offers, self.candidate_features or ())
        if len(offered) != len(context):
            raise InputError(f"The context has {len(context):,} rows, but there are candidates for {len(offered):,}.")
        slots = policy.choose_among(context, offered, labels)
        return label_array(labels)[offered.items[np.arange(len(slots)), slots]]

    def narrowed(self, has: Callable[[str], bool]) -> "Policy":
        """The same rule, without the features that it does not need from a table that `has` some columns."""
        return self

    def to_dict(self) -> dict[str, Any]:
        """The contents of the policy's file."""
        optional = {
            "retired": [stored_label(label) for label in self.retired],
            "action_costs": [{"action": stored_label(key), "cost": cost} for key, cost in self.action_costs.items()],
            "training": self.training and self.training.to_dict(),
        }
        return {
            "format": FORMAT,
            "version": VERSION,
            "kind": self.kind,
            "actions": [stored_label(label) for label in self.actions],
            "features": _stored_features(self.features),
            **self._stored_candidates(),
            "body": self.body(),
            **{key: value for key, value in optional.items() if value},
        }

    def _stored_candidates(self) -> dict[str, Any]:
        if self.candidate_features is None:
            return {}
        stored = {"candidate_features": _stored_features(self.candidate_features)}
        if self.catalogue is not None:
            stored["catalogue"] = to_records(self.catalogue.features)
        return stored

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a JSON file that `load_policy` and `banditsim predict` read."""
        text = json.dumps(self.to_dict(), indent=2, ensure_ascii=False, allow_nan=False, default=lambda x: x.tolist())
        write_text(path, text + "\n", overwrite=overwrite)

    def __repr__(self) -> str:
        retired = f"; retired: {listing(self.retired)}" if self.retired else ""
        names = listing(feature.name for feature in self.features) or "none"
        return f"<{type(self).__name__}; actions: {listing(self.actions)}{retired}; context: {names}>"


def unseen_categories(context: Context) -> list[str]:
    """A warning for each of a policy's features that has rows outside its categories."""
    counts = np.count_nonzero(context.values == UNSEEN, axis=0)
    return [
        f"{count:,} of {len(context):,} rows have a category of {feature.name!r} that the policy has never seen. "
        "They count as none of the known ones."
        for feature, count in zip(context.features, counts, strict=True)
        if feature.categories is not None and count
    ]
