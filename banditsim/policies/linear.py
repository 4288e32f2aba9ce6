"""Greedy policies, and that of a linear reward model."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.encoding import Encoder, encode, new_encoder
from banditsim.data.features import Context, Feature
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Matrix
from banditsim.policies.base import Policy, best_allowed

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


class GreedyPolicy(Policy):
    """Takes the action with the highest modelled mean."""

    def means(self, context: Context) -> Matrix:
        """A table of rows by actions."""
        raise NotImplementedError

    def choose(self, context: Context, allowed: NDArray[np.bool_] | None) -> NDArray[np.integer]:
        chosen, size = np.empty(len(context), dtype=np.int32), max(_BLOCK_CELLS // len(self.actions), 1)
        for start in range(0, len(context), size):
            rows = slice(start, start + size)
            chosen[rows] = best_allowed(self.means(context.take(rows)), None if allowed is None else allowed[rows])
        return chosen


class LinearPolicy(GreedyPolicy):
    """Picks the action whose linear function of the encoded context is highest."""

    kind: ClassVar[str] = "linear"

    def __init__(
        self,
        actions: Sequence[Any],
        features: Sequence[Feature],
        *,
        has_missing: Sequence[bool],
        anchor: Any,
        coefficients: Any,
    ) -> None:
        self.actions, self.features, self.has_missing = tuple(actions), tuple(features), tuple(map(bool, has_missing))
        self.anchor = np.array(anchor, dtype=np.float64)
        self.coefficients = np.array(coefficients, dtype=np.float64, order="C")
        if self.anchor.shape != (len(features),) or len(has_missing) != len(features):
            raise ValueError("anchor and has_missing need one entry for each feature")
        if self.coefficients.shape != (len(actions), new_encoder(features, has_missing).width):
            raise ValueError("coefficients need a row for each action and a column for each encoded feature")
        if not (np.isfinite(self.coefficients).all() and np.isfinite(self.anchor).all()):
            raise ValueError("coefficients and anchor must be finite numbers")

    def means(self, context: Context) -> Matrix:
        encoder = new_encoder(self.features, self.has_missing)  # it holds the row in hand, so threads cannot share one
        encoder.anchor[:] = self.anchor
        means = np.empty((len(context), len(self.actions)))
        _means(encoder, self.coefficients, context.values, means)
        return means

    def body(self) -> dict[str, Any]:
        return {
            "gappy": list(self.has_missing),
            "anchor": self.anchor.tolist(),
            "coefficients": self.coefficients.tolist(),
        }

    @classmethod
    def from_body(cls, body: dict[str, Any], *, actions: Sequence[Any], features: Sequence[Feature]) -> Self:
        try:
            renamed = {"has_missing" if name == "gappy" else name: value for name, value in body.items()}
            return cls(actions, features, **renamed)
        except (TypeError, OverflowError) as error:
            raise ValueError("a linear policy needs exactly the lists gappy, anchor and coefficients") from error
