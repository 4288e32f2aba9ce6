"""Classification data as a bandit: the actions are the classes, and naming the right one pays 1."""

import functools
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim import limits
from banditsim.data.context import as_context
from banditsim.data.encoding import check_size, columns_with_missing
from banditsim.data.features import Context, Feature
from banditsim.data.labels import factorize, merge_spellings
from banditsim.errors import InputError, check_choice, check_count, check_number, listing
from banditsim.jit.draws import Draws
from banditsim.worlds.base import World, check_actions
from banditsim.worlds.noise import as_noise
from banditsim.worlds.rows import Rows


class Classification(World):
    """Rows of a table, drawn at random or taken in `order="file"`. A policy's true value is its accuracy on the table.

    The optimal value is that of knowing every label, 1, which no model need be able to reach.

    >>> world = Classification.read("river:Phishing", order="file")
    """

    optimal = 1.0
    probes_per_step = 64

    def __init__(
        self, context: Any, labels: Any, *, noise: float = 0.0, order: str = "sampled", name: str = "classification"
    ) -> None:
        table = as_context(context)
        index, classes = merge_spellings(*factorize(labels, "label"))
        self._set_table(name, table, index, classes, noise=noise, order=order)

    @classmethod
    def read(cls, source: Any, *, noise: float = 0.0, order: str = "sampled", **reading: Any) -> Self:
        """From a file, a data frame, "openml:31", "river:Phishing" or a river stream.

        The other options are `target`, `context`, `decimal` and `openml_server`.
        """
        from banditsim.data.datasets.classification import read_classification

        data = read_classification(source, **reading)
        world = cls.__new__(cls)
        world._set_table(data.name, data.context, data.label_index, data.labels, noise=noise, order=order)
        return world

    def _set_table(
        self, name: str, context: Context, index: NDArray[Any], labels: tuple[Any, ...], *, noise: float, order: str
    ) -> None:
        if len(context) != len(index):
            raise InputError(f"There are {len(context):,} rows of context but {len(index):,} labels.")
        if (index < 0).any():
            raise InputError(f"Labels are missing in rows {listing(np.flatnonzero(index < 0) + 1)} (counted from 1).")
        if len(labels) < 2:
            raise InputError("The labels must have at least two classes.")
        check_size(name, context.values, limits.CONTEXT_SIZE, context.names)
        self.name = name
        self.table = context
        self.label_index = index
        self.actions = tuple(labels)
        self.features = context.features
        self.noise = as_noise(check_number("noise", noise, at_least=0), check_actions(len(labels)))
        self._noisy = noise > 0
        self.most_steps = len(context) if check_choice("order", order, ("sampled", "file")) == "file" else None

    @functools.cached_property
    def has_missing(self) -> tuple[bool, ...]:
        return columns_with_missing(self.table)

    @property
    def bounds(self) -> tuple[float, float] | None:
        return None if self._noisy else (0.0, 1.0)

    def _take(self, rows: NDArray[np.int64]) -> Rows:
        means = np.zeros((len(rows), len(self.actions)))
        means[np.arange(len(rows)), self.label_index[rows]] = 1.0
        return Rows(self.table.values.take(rows, axis=0), means)

    def rows(self, draws: Draws) -> Rows:
        if self.most_steps is None:
            return self._take((draws.uniform("row")[:, 0] * len(self.table)).astype(np.int64))
        if draws.stop > self.most_steps:
            raise InputError(f"{self.name} has {self.most_steps:,} rows, so it cannot give more steps in file order.")
        return self._take(draws.steps)

    @functools.cached_property
    def reference(self) -> Rows:
        return self._take(np.random.default_rng(0).permutation(len(self.table))[: self.reference_rows])

    def settings(self) -> dict[str, object]:
        order = "sampled" if self.most_steps is None else "file"
        return super().settings() | {"rows": len(self.table), "order": order}


class Sea(Classification):
    """River's SEA generator: three features on (0, 10), and a label that says whether the first two sum past a limit.

    `variant` (0 to 3) picks the limit, `label_noise` flips that share of labels, and `noise` is added to rewards.

    >>> world = Sea(variant=2, label_noise=0.1)
    """

    def __init__(self, *, variant: int = 0, label_noise: float = 0.0, noise: float = 0.5, rows: int = 50_000) -> None:
        from river.datasets import synth

        check_number("variant", check_count("variant", variant, at_least=0), at_most=3)
        check_number("label_noise", label_noise, at_least=0, at_most=1)
        check_number("rows", check_count("rows", rows, at_least=100), at_most=10_000_000)
        stream = synth.SEA(variant=variant, noise=label_noise, seed=0).take(rows)
        table = np.array([(*row.values(), label) for row, label in stream], dtype=np.float64)
        context = Context(tuple(Feature(f"x{index}") for index in (1, 2, 3)), table[:, :3].copy())
        self._set_table("sea", context, table[:, 3].astype(np.int32), (0, 1), noise=noise, order="sampled")
        self._options = {"variant": variant, "label noise": label_noise}

    def settings(self) -> dict[str, object]:
        return super().settings() | self._options
