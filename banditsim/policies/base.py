"""What every policy that can be saved has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.context import as_context
from banditsim.data.features import UNSEEN, Context, Feature
from banditsim.data.labels import label_array, plain


def stored_label(label: Any) -> str | int | float:
    """An action as JSON can hold it: a date or a tuple becomes its text."""
    label = plain(label)
    return label if isinstance(label, str | int | float) else str(label)


class Policy(ABC):
    """A rule that picks one action for each context."""

    kind: ClassVar[str]
    actions: tuple[Any, ...]
    features: tuple[Feature, ...]

    @abstractmethod
    def action_index(self, context: Context) -> NDArray[np.integer]:
        """Each row's position in `actions`. The context has exactly this policy's features."""

    @abstractmethod
    def body(self) -> dict[str, Any]:
        """What a policy file holds beside the actions and features, as plain JSON values."""

    @classmethod
    @abstractmethod
    def from_body(cls, body: dict[str, Any], *, actions: Sequence[Any], features: Sequence[Feature]) -> Self:
        """Rebuild a policy from a file's contents, or raise ValueError saying what is wrong with them."""

    def predict(self, context: Any) -> NDArray[Any]:
        """The action for each row. Named columns are matched by name, and a plain array's by position."""
        policy: Policy = self
        if isinstance(context, Mapping) or hasattr(context, "columns"):
            from banditsim.data.tables.table import as_table

            context = as_table(context)
            policy = self.narrowed(context.has)
        return label_array(self.actions)[policy.action_index(as_context(context, policy.features))]

    def narrowed(self, has: Callable[[str], bool]) -> "Policy":
        """The same rule, without the features that it does not need from a table that `has` some columns."""
        return self

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a JSON file that `load_policy` and `banditsim predict` read."""
        from banditsim.policies.files import save_policy

        save_policy(self, path, overwrite=overwrite)


def unseen_categories(context: Context) -> list[str]:
    """A warning for each of a policy's features that has rows outside its categories."""
    return [
        f"{count:,} of {len(context):,} rows have a category of {feature.name!r} that the policy has never seen. "
        "They count as none of the known ones."
        for feature, column in zip(context.features, context.values.T, strict=True)
        if feature.categories is not None and (count := np.count_nonzero(column == UNSEEN))
    ]
