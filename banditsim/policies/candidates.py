"""Greedy policies that choose among candidates, and that of the linear model of candidates."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.candidates import EMPTY, Candidates
from banditsim.data.context import as_context
from banditsim.data.features import Context, Feature
from banditsim.data.labels import match_labels
from banditsim.errors import InputError
from banditsim.jit.compile import kernel
from banditsim.jit.structs import Cube, Floats, IntegerMatrix, Matrix
from banditsim.policies.base import Labels, check_offers
from banditsim.policies.effects import ITEM, Effects, FixedEffects, add_term, add_up
from banditsim.policies.linear import GreedyPolicy
from banditsim.policies.sides import Side, multiply_row, read_side, side_body, side_of_body

_BLOCK_CELLS = 2**20


class CandidatePolicy(GreedyPolicy):
    """Takes the candidate with the highest modelled mean. Its `actions` are the items that it knows by id."""

    candidate_features: tuple[Feature, ...]

    def slot_means(self, contexts: Matrix, items: IntegerMatrix, candidates: Cube) -> Matrix:
        """Rows by slots, with minus infinity for an EMPTY one. An item's code past the `actions` is a new item."""
        raise NotImplementedError

    def means(self, context: Context) -> Matrix:
        """A table of rows by the items of the catalogue."""
        table = self._catalogue_values()
        means = np.empty((len(context), len(table)))
        for rows in _blocks(len(context), table.size + len(table)):
            contexts = context.values[rows]
            items = np.tile(np.arange(len(table)), (len(contexts), 1))
            means[rows] = self.slot_means(contexts, items, np.tile(table, (len(contexts), 1, 1)))
        return means

    def action_index(self, context: Context, available: Any = None) -> NDArray[np.integer]:
        self._catalogue_values()
        return super().action_index(context, available)

    def _catalogue_values(self) -> Matrix:
        if self.catalogue is None:
            raise InputError(
                "This policy chooses among candidates, and has no list of items of its own. Give each row's "
                "candidates: as candidates=[{id: features}, ...], or in a file's columns candidate:1 for the first "
                "one's id, candidate:1:price for its price, candidate:2, and so on."
            )
        return self._conformed(self.catalogue.features)

    def _conformed(self, described: Context) -> Matrix:
        """Rows of items in this policy's features and codes. A feature that they lack is missing."""
        places = match_labels(described.names, [feature.name for feature in self.candidate_features])
        present = np.flatnonzero(places >= 0)
        values = np.full((len(described), len(places)), np.nan)
        if len(present):
            values[:, present] = as_context(described, [self.candidate_features[at] for at in present]).values
        return values

    def choose_among(self, context: Context, candidates: Candidates, labels: Sequence[Any]) -> NDArray[np.integer]:
        """A new item is judged by its features alone. The catalogue, if any, fills in what a known item leaves out."""
        known = self._known_items(candidates, labels)
        retired = match_labels(self.actions, self.retired)
        allowed = check_offers(candidates.offered & ~np.isin(known, retired))
        items = np.where(allowed, np.where(known == EMPTY, len(self.actions), known), EMPTY)
        stored = None if self.catalogue is None else self._catalogue_values()
        chosen = np.empty(len(context), dtype=np.int32)
        for rows in _blocks(len(context), candidates.slots * (1 + len(self.candidate_features))):
            given = candidates.values[rows].reshape(items[rows].size, len(candidates.features))
            values = self._conformed(Context(candidates.features, given))
            if stored is not None:
                positions = known[rows].ravel()
                np.copyto(values, stored[positions], where=np.isnan(values) & (positions != EMPTY)[:, None])
            values = values.reshape(*items[rows].shape, len(self.candidate_features))
            chosen[rows] = self.slot_means(context.values[rows], items[rows], values).argmax(axis=1)
        return chosen


def _blocks(rows: int, cells_in_a_row: int) -> Iterator[slice]:
    size = max(_BLOCK_CELLS // cells_in_a_row, 1)
    return (slice(start, start + size) for start in range(0, rows, size))


@kernel()
def _linear_means(
    context: Side,
    candidate: Side,
    coefficients: Matrix,
    effects: Effects,
    contexts: Matrix,
    items: IntegerMatrix,
    candidates: Cube,
    slopes: Floats,
    means: Matrix,
) -> None:
    encoder = candidate.encoder
    for row in range(len(contexts)):
        read_side(context, contexts, row)
        multiply_row(context.encoder, coefficients, slopes)
        for slot in range(items.shape[1]):
            if items[row, slot] != EMPTY:
                read_side(candidate, candidates[row], slot)
                add_term(candidate.terms, ITEM, items[row, slot], 1.0, True)
                mean, _ = add_up(effects, context.terms, candidate.terms)
                for entry in range(len(encoder.columns)):
                    mean += encoder.values[entry] * slopes[encoder.columns[entry]]
                means[row, slot] = mean


class CandidateLinearPolicy(CandidatePolicy):
    """A candidate's mean is x'Wz, for the encoded context x and its own encoded features z, plus its effects."""

    kind: ClassVar[str] = "linear-candidates"

    def __init__(
        self,
        labels: Labels,
        *,
        context: Mapping[str, Any],
        candidate: Mapping[str, Any],
        coefficients: Any,
        effects: FixedEffects,
    ) -> None:
        self.actions = tuple(labels.actions)
        self.features = tuple(labels.features)
        self.candidate_features = tuple(labels.candidate_features or ())
        self._side_bodies = {"context": context, "candidate": candidate}
        self.coefficients = np.array(coefficients, dtype=np.float64, order="C")
        self.effects = effects
        if self.coefficients.shape != tuple(side.encoder.width for side in self._sides()):
            raise ValueError("coefficients need a row for each column of the context, and a column for a candidate's")
        if not np.isfinite(self.coefficients).all():
            raise ValueError("coefficients must be finite numbers")

    @classmethod
    def of_model(cls, labels: Labels, *, sides: Sequence[Side], coefficients: Matrix, effects: FixedEffects) -> Self:
        context, candidate = map(side_body, sides)
        return cls(labels, context=context, candidate=candidate, coefficients=coefficients, effects=effects)

    def _sides(self) -> tuple[Side, Side]:
        """New ones each time: they hold the row in hand, so threads cannot share them."""
        return (
            side_of_body(self._side_bodies["context"], self.features),
            side_of_body(self._side_bodies["candidate"], self.candidate_features),
        )

    @functools.cached_property
    def _effects(self) -> Effects:
        return self.effects.table(len(self.features), len(self.candidate_features))

    def slot_means(self, contexts: Matrix, items: IntegerMatrix, candidates: Cube) -> Matrix:
        means = np.full(items.shape, -np.inf)
        slopes = np.empty(self.coefficients.shape[1])
        _linear_means(*self._sides(), self.coefficients, self._effects, contexts, items, candidates, slopes, means)
        return means

    def body(self) -> dict[str, Any]:
        return self._side_bodies | {"coefficients": self.coefficients.tolist(), "effects": self.effects.body()}

    @classmethod
    def from_body(cls, body: dict[str, Any], labels: Labels) -> Self:
        parts: dict[str, Any] = body | {"effects": FixedEffects(**body["effects"])}
        return cls(labels, **parts)
