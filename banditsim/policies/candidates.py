"""Greedy policies that choose among candidates, and that of the linear model of candidates."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from banditsim.data.features import Context, Feature
from banditsim.errors import InputError
from banditsim.jit.compile import kernel
from banditsim.jit.structs import Cube, Floats, IntegerMatrix, Matrix
from banditsim.policies.base import Labels
from banditsim.policies.effects import ITEM, Effects, FixedEffects, add_term, add_up
from banditsim.policies.linear import GreedyPolicy
from banditsim.policies.sides import Side, multiply_row, read_side, side_body, side_of_body

EMPTY = -1  # in place of an item's code, a slot that holds none
_BLOCK_CELLS = 2**20


class CandidatePolicy(GreedyPolicy):
    """Takes the candidate with the highest modelled mean. Its `actions` are the items that it knows by id."""

    candidate_features: tuple[Feature, ...]

    def slot_means(self, contexts: Matrix, items: IntegerMatrix, candidates: Cube) -> Matrix:
        """Rows by slots, with minus infinity for an EMPTY one. An item's code past the `actions` is a new item."""
        raise NotImplementedError

    def means(self, context: Context) -> Matrix:
        """A table of rows by the items of the catalogue."""
        if self.catalogue is None:
            raise InputError("This policy chooses among candidates, and has no list of its own. Give candidates=.")
        table = self.catalogue.features.values
        means = np.empty((len(context), len(table)))
        size = max(_BLOCK_CELLS // (table.size + len(table)), 1)
        for start in range(0, len(context), size):
            rows = context.values[start : start + size]
            items = np.tile(np.arange(len(table)), (len(rows), 1))
            means[start : start + size] = self.slot_means(rows, items, np.tile(table, (len(rows), 1, 1)))
        return means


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
    def from_body(cls, body: dict[str, Any], *, actions: Sequence[Any], features: Sequence[Feature]) -> Self:
        raise ValueError("a policy for candidates cannot be read yet")
