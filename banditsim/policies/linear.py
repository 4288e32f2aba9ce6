"""The greedy policy of a linear reward model."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.encoding import Encoder, encode, new_encoder
from banditsim.data.features import Context, Feature
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Floats, Matrix
from banditsim.policies.base import Policy


@inner(forceinline=True)
def best_action(encoder: Encoder, coefficients: Matrix, rows: Matrix, row: int) -> tuple[int, float]:
    """The first action with the highest mean, and that mean."""
    encode(encoder, rows, row)
    best, highest = 0, -np.inf
    for action in range(len(coefficients)):
        mean = 0.0
        for entry in range(len(encoder.columns)):
            mean += encoder.values[entry] * coefficients[action, np.uint64(encoder.columns[entry])]
        best = action if mean > highest else best
        highest = max(mean, highest)
    return best, highest


@kernel()
def _best_actions(
    encoder: Encoder, coefficients: Matrix, rows: Matrix, actions: NDArray[np.int32], means: Floats
) -> None:
    for row in range(len(rows)):
        actions[row], means[row] = best_action(encoder, coefficients, rows, row)


class LinearPolicy(Policy):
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

    def action_index(self, context: Context) -> NDArray[np.int32]:
        return self.best(context)[0]

    def best(self, context: Context) -> tuple[NDArray[np.int32], Floats]:
        """Each row's best action and its modelled mean."""
        encoder = new_encoder(self.features, self.has_missing)  # it holds the row in hand, so threads cannot share one
        encoder.anchor[:] = self.anchor
        actions, means = np.empty(len(context), dtype=np.int32), np.empty(len(context))
        _best_actions(encoder, self.coefficients, context.values, actions, means)
        return actions, means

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
