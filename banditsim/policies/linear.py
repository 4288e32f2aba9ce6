"""Greedy policies, and that of a linear reward model."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.encoding import Encoder, encode, new_encoder
from banditsim.data.features import Context, Feature
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Matrix
from banditsim.policies.base import Labels, Policy, best_allowed
from banditsim.policies.effects import (
    FIRST_FEATURE,
    Effects,
    FixedEffects,
    Terms,
    add_term,
    add_up,
    new_terms,
    start_terms,
)

_BLOCK_CELLS = 2**18


@inner(forceinline=True)
def linear_mean(encoder: Encoder, coefficients: Matrix, action: int) -> float:
    """An action's mean at the encoded row."""
    mean = 0.0
    for entry in range(len(encoder.columns)):
        mean += encoder.values[entry] * coefficients[action, np.uint64(encoder.columns[entry])]
    return mean


@kernel()
def _means(encoder: Encoder, coefficients: Matrix, rows: Matrix, means: Matrix) -> None:
    for row in range(len(rows)):
        encode(encoder, rows, row)
        for action in range(len(coefficients)):
            means[row, action] = linear_mean(encoder, coefficients, action)


@inner()
def read_sparse(encoder: Encoder, terms: Terms, rows: Matrix, row: int) -> bool:
    """Make a term of each of a row's categories that has no column, and say whether there is one."""
    start_terms(terms, 0)
    for feature in range(len(encoder.levels)):
        if 0 <= encoder.levels[feature] <= rows[row, feature]:
            add_term(terms, FIRST_FEATURE + feature, int(rows[row, feature]), 1.0, True)
    return terms.sparse > 0


@kernel()
def _add_effects(encoder: Encoder, effects: Effects, context: Terms, other: Terms, rows: Matrix, means: Matrix) -> None:
    for row in range(len(rows)):
        if read_sparse(encoder, context, rows, row):
            for action in range(means.shape[1]):
                start_terms(other, action)
                effect, _ = add_up(effects, context, other)
                means[row, action] += effect


class GreedyPolicy(Policy):
    """Takes the action with the highest modelled mean."""

    def means(self, context: Context) -> Matrix:
        """A table of rows by actions."""
        raise NotImplementedError

    def choose(self, context: Context, allowed: NDArray[np.bool_] | None) -> NDArray[np.integer]:
        chosen = np.empty(len(context), dtype=np.int32)
        size = max(_BLOCK_CELLS // len(self.actions), 1)
        for start in range(0, len(context), size):
            rows = slice(start, start + size)
            chosen[rows] = best_allowed(self.means(context.take(rows)), None if allowed is None else allowed[rows])
        return chosen


class LinearPolicy(GreedyPolicy):
    """Picks the action whose linear function of the encoded context is highest.

    `columns` says how many of each feature's categories have a column. Later ones share the feature's spare column, and
    may have `effects` beside it.
    """

    kind: ClassVar[str] = "linear"

    def __init__(
        self,
        actions: Sequence[Any],
        features: Sequence[Feature],
        *,
        has_missing: Sequence[bool],
        columns: Any,
        anchor: Any,
        coefficients: Any,
        effects: FixedEffects,
    ) -> None:
        self.actions = tuple(actions)
        self.features = tuple(features)
        self.has_missing = tuple(map(bool, has_missing))
        self.columns = np.array(columns, dtype=np.int64).clip(0)
        self.anchor = np.array(anchor, dtype=np.float64)
        self.coefficients = np.array(coefficients, dtype=np.float64, order="C")
        self.effects = effects
        if not self.anchor.shape == self.columns.shape == (len(features),) == (len(has_missing),):
            raise ValueError("anchor, columns and has_missing need one entry for each feature")
        if self.coefficients.shape != (len(actions), self._encoder().width):
            raise ValueError("coefficients need a row for each action and a column for each encoded feature")
        if not (np.isfinite(self.coefficients).all() and np.isfinite(self.anchor).all()):
            raise ValueError("coefficients and anchor must be finite numbers")

    def _encoder(self) -> Encoder:
        """A new one each time: it holds the row in hand, so threads cannot share one."""
        encoder = new_encoder(self.features, self.has_missing, self.columns)
        encoder.anchor[:] = self.anchor
        return encoder

    @functools.cached_property
    def _effects(self) -> Effects:
        return self.effects.table(len(self.features), 0)

    def means(self, context: Context) -> Matrix:
        encoder = self._encoder()
        means = np.empty((len(context), len(self.actions)))
        _means(encoder, self.coefficients, context.values, means)
        if len(self.effects.values):
            _add_effects(encoder, self._effects, new_terms(len(self.features)), new_terms(0), context.values, means)
        return means

    def body(self) -> dict[str, Any]:
        return {
            "has_missing": list(self.has_missing),
            "columns": self.columns.tolist(),
            "anchor": self.anchor.tolist(),
            "coefficients": self.coefficients.tolist(),
            "effects": self.effects.body(),
        }

    @classmethod
    def from_body(cls, body: dict[str, Any], labels: Labels) -> Self:
        parts: dict[str, Any] = body | {"effects": FixedEffects(**body["effects"])}
        return cls(labels.actions, labels.features, **parts)
