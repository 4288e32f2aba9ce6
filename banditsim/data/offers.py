"""One rule for `available`, the actions that are on offer: in logs, in live calls and for policies."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data import checks
from banditsim.data.labels import find_label, match_labels
from banditsim.errors import InputError, listing

_FORMS = "available must list the actions on offer, or hold true or false for each action"
_FLAG_TYPES = (bool, int, float, np.bool_, np.number)


def _is_flag(cell: Any) -> bool:
    return isinstance(cell, _FLAG_TYPES) and cell in (0, 1)


class Offers:
    """Reads what is on offer among these actions.

    An offer is a list or set of labels, a mask of true and false (or 1 and 0) in the order of the actions, or a dict
    from label to true or false, in which an absent action is not on offer. A list is a mask unless it names each of
    its entries once as an action. So with the actions 0 and 1, [0, 1] offers both, and [False, True] only the second.

    >>> offers = Offers([0, 1, 2])
    >>> offers.mask([0, 1]), offers.mask([0, 0, 1]), offers.mask({1: True, 2: False})
    ([True, True, False], [False, False, True], [False, True, False])
    """

    def __init__(self, actions: Sequence[Any]) -> None:
        self.actions = tuple(actions)
        self._places = {label: place for place, label in enumerate(self.actions)}
        self._labels_are_truths = any(isinstance(label, bool) for label in self.actions)

    def mask(self, available: Any) -> list[bool]:
        """For each action, whether one decision has it on offer. None offers all."""
        if available is None:
            return [True] * len(self.actions)
        mask = [False] * len(self.actions)
        for place in self.places(available):
            mask[place] = True
        return mask

    def places(self, available: Any) -> list[int]:
        """The positions of the actions that one decision has on offer, in no order. Its time grows with those alone."""
        cells: Any = available if type(available) is list else self._cells(available)
        if type(cells) is not list:
            places = self._from_dict(cells)
        elif self._is_mask(cells) and not isinstance(available, Set):
            places = self._from_flags(cells)
        else:
            places = [*{*map(self._place, cells)}]
        if not places:
            raise InputError("available is empty: it offers no action, and must list at least one.")
        return places

    def table(self, available: Any, rows: int) -> NDArray[np.bool_]:
        """A row for each decision and a column for each action, from such a table or from each decision's offer."""
        if isinstance(available, Mapping):
            return self._from_columns(available, rows)
        if getattr(available, "ndim", 1) != 1 or hasattr(available, "columns"):
            return self._from_table(available, rows)
        if isinstance(available, str) or not hasattr(available, "__len__"):
            raise InputError(f"{_FORMS}, for each row.")
        offers = list(checks.same_length("available", available, rows))
        if self._are_masks(offers):
            return self._from_table(offers, rows)
        table = np.empty((rows, len(self.actions)), bool)
        for row, offer in enumerate(offers):
            try:
                table[row] = self.mask(offer)
            except InputError as error:
                raise InputError(f"In row {row + 1} of available: {error}") from None
        return table

    def _cells(self, available: Any) -> Any:
        if type(available) is list or isinstance(available, Mapping):
            return available
        if isinstance(available, str | bytes) or not hasattr(available, "__iter__"):
            raise InputError(f"{_FORMS}, not {available!r:.80}.")
        cells = list(available)
        is_row_of_frame = hasattr(available, "iloc") and (match_labels(self.actions, available.index) >= 0).all()
        if is_row_of_frame and self._is_mask(cells):
            return dict(zip(available.index, cells, strict=True))
        return cells

    def _is_mask(self, cells: Sequence[Any]) -> bool:
        if not cells or not all(map(_is_flag, cells)):
            return False
        if isinstance(cells[0], np.bool_) or (isinstance(cells[0], bool) and not self._labels_are_truths):
            return True
        if isinstance(cells[0], bool) and len(set(cells)) == len(cells) == len(self.actions) > 1:
            raise InputError(
                f"The actions are called True and False, so available={list(cells)} could be their labels or a mask. "
                "Give a set of labels, or a dict such as {True: True, False: False}."
            )
        if len(set(cells)) < len(cells):
            return True
        if all(cell in self._places for cell in cells):
            return False
        return bool((match_labels(self.actions, cells, loosely=False) < 0).any())

    def _are_masks(self, offers: Sequence[Any]) -> bool:
        """One row that can only be a mask, such as [1, 1], shows that [0, 1] in another row is one too."""
        is_shaped = all(
            isinstance(offer, list | tuple | np.ndarray)
            and len(offer) == len(self.actions)
            and all(map(_is_flag, offer))
            for offer in offers
        )
        return is_shaped and any(isinstance(offer[0], bool) or self._is_mask(list(offer)) for offer in offers)

    def _from_flags(self, flags: Sequence[Any]) -> list[int]:
        if len(flags) != len(self.actions):
            raise InputError(
                f"available looks like a mask with {len(flags):,} entries, but there are {len(self.actions):,} "
                f"actions: {listing(self.actions)}. List the labels of those on offer, each once."
            )
        return [place for place, flag in enumerate(flags) if flag]

    def _from_dict(self, flags: Mapping[Any, Any]) -> list[int]:
        places = {}
        for label, flag in flags.items():
            if isinstance(flag, Mapping):
                raise _features_refused()
            if not _is_flag(flag):
                raise InputError(f"{_FORMS}, and has {flag!r:.80} for {label!r:.80}.")
            places[self._place(label)] = flag
        return [place for place, flag in places.items() if flag]

    def _place(self, label: Any) -> int:
        try:
            return self._places[label]
        except KeyError:
            return find_label(self.actions, label)
        except TypeError:
            if isinstance(label, Mapping):
                raise _features_refused() from None
            raise InputError(f"{_FORMS}, and cannot hold {label!r:.80}.") from None

    def _from_columns(self, columns: Mapping[Any, Any], rows: int) -> NDArray[np.bool_]:
        if any(isinstance(column, Mapping) for column in columns.values()):
            raise _features_refused()
        table = np.zeros((rows, len(self.actions)), object)
        for label, column in columns.items():
            table[:, self._place(label)] = (
                column if np.ndim(column) == 0 else checks.same_length("available", column, rows)
            )
        return self._from_table(table, rows)

    def _from_table(self, table: Any, rows: int) -> NDArray[np.bool_]:
        if isinstance(table, np.ndarray) and table.dtype == bool and table.shape == (rows, len(self.actions)):
            return np.require(table, bool, ["C", "W", "E"])
        values = checks.by_action("available", table, rows, self.actions)
        if not ((values == 0) | (values == 1)).all():
            raise InputError(
                "A table given as available must hold only true and false. Give labels as a list of lists."
            )
        return values == 1


def _features_refused() -> InputError:
    return InputError(
        "available says only which actions are on offer, and cannot hold their features. Give items with features as "
        "candidates={id: {feature: value}}."
    )
