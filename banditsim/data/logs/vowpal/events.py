"""The events that the readers of text and of JSON collect, and the table that they make."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from banditsim import limits
from banditsim.data.candidates import EMPTY, Candidates, check_size, constant_features
from banditsim.data.features import Context, Floats
from banditsim.data.labels import Codes
from banditsim.data.logs.metadata import AVAILABLE, PROBABILITY
from banditsim.data.logs.vowpal.features import Cells, Features, SparseColumns, as_column, as_dense, count_categories
from banditsim.data.logs.vowpal.items import Actions, Line, identify
from banditsim.data.tables.arrow import Source, from_values
from banditsim.errors import InputError

Builders = dict[str, Callable[[], pa.Array]]  # each column is built when it is asked for

WEIGHT = "_weight"
EVENT_ID = "EventId"

_MOST_FEATURES = 500
_FEWEST_FEATURES = 10
_OTHER_KINDS = {"ccb": "conditional contextual bandit (CCB)", "slates": "slates", "ca": "continuous actions"}


class Label(NamedTuple):
    action: int | str
    cost: float
    probability: float


class _Row(NamedTuple):
    offer: int
    place: int  # of the logged action in the offer
    cost: float
    probability: float


class _Ranking(NamedTuple):
    places: Sequence[int]  # of the row's offer that could be chosen
    probabilities: Sequence[float] | None


def other_kind(name: str, kind: str) -> InputError:
    return InputError(
        f"{name} is a Vowpal Wabbit log of {_OTHER_KINDS[kind]}. Only logs with one action out of a list for each "
        "event can be read: cb, cb_adf, and their JSON and DSJSON."
    )


def _feature_budget(rows: int) -> int:
    """How many features of this many rows are held in memory."""
    return min(_MOST_FEATURES, max(_FEWEST_FEATURES, limits.MODEL_CELLS // rows))


def _padded(lists: Sequence[Sequence[int]]) -> Codes:
    lengths = np.array([len(entries) for entries in lists])
    table = np.full((len(lists), lengths.max()), EMPTY, np.int32)
    table[np.arange(lengths.max()) < lengths[:, None]] = list(itertools.chain.from_iterable(lists))
    return table


@dataclass
class _Offers:
    """What each event offered, in slots."""

    items: Codes
    probabilities: Floats | None
    offers_all: Any  # for each event, whether it bars nothing although it lists only its own action

    def available(self, action: int) -> pa.Array:
        return pa.array((self.items == action).any(axis=1) | self.offers_all)

    def probability(self, action: int) -> pa.Array:
        assert self.probabilities is not None
        return pa.array(np.where(self.items == action, self.probabilities, 0.0).sum(axis=1))

    def columns(self, labels: Sequence[Any]) -> Builders:
        """What was on offer, unless everything always was; and each action's probability, if every event has them."""
        columns: Builders = {}
        if len(labels) > limits.ACTIONS:
            return columns
        if not (((self.items != EMPTY).sum(axis=1) == len(labels)) | self.offers_all).all():
            columns |= {f"{AVAILABLE}{label}": partial(self.available, at) for at, label in enumerate(labels)}
        if self.probabilities is not None:
            columns |= {f"{PROBABILITY}{label}": partial(self.probability, at) for at, label in enumerate(labels)}
        return columns


class Events:
    def __init__(self, name: str) -> None:
        self.name = name
        self.skipped = 0
        self.notes: list[str] = []
        self.extras: dict[str, Cells] = defaultdict(dict)  # columns that are not features, such as EventId
        self._context = SparseColumns()
        self._lines: dict[Any, int] = {}  # a `Line`, or the number or name of an action that has none
        self._offers: dict[tuple[int, ...], int] = {}
        self._rows: list[_Row] = []
        self._rankings: dict[int, _Ranking] = {}

    def add(self, offer: Iterable[Line | int | str], place: int, label: Label, context: Features) -> int:
        """Add an event, and give its row."""
        row = len(self._rows)
        self._context.add(row, context)
        codes = tuple(self._lines.setdefault(line, len(self._lines)) for line in offer)
        if not 0 <= place < len(codes):
            raise ValueError("the action is not one of those on offer")
        self._rows.append(_Row(self._offers.setdefault(codes, len(self._offers)), place, label.cost, label.probability))
        return row

    def rank(self, row: int, places: Sequence[int], probabilities: Sequence[float] | None) -> None:
        """Only these places of the row's offer could be chosen."""
        self._rankings[row] = _Ranking(places, probabilities)

    @property
    def _has_lines(self) -> bool:
        return isinstance(next(iter(self._lines)), Line)

    def _actions(self, counts: Sequence[int]) -> Actions:
        lines = list(self._lines)
        if any(isinstance(line, Line) != self._has_lines for line in lines):
            raise InputError(f"Some events of {self.name} list their actions' features, and others do not.")
        if self._has_lines:
            return identify(lines, list(self._offers), counts)
        labels = sorted(lines) if all(isinstance(line, int) for line in lines) else sorted(map(str, lines))
        limits.check_limit(f"Actions in {self.name}", len(labels), limits.ACTIONS, "Group similar actions.")
        codes = {str(label): code for code, label in enumerate(labels)}
        return Actions(labels, [[codes[str(lines[at])] for at in offer] for offer in self._offers])

    def _offered(self, actions: Actions, offer_index: Any, place: Any, logged: Floats) -> _Offers:
        check_size(len(offer_index), max(map(len, actions.offers)), 0, f"the offers in {self.name}")
        items = _padded(actions.offers)[offer_index]
        offers_all = ((items != EMPTY).sum(axis=1) == 1) & (not self._has_lines)
        is_ranked = sum(ranking.probabilities is not None for ranking in self._rankings.values()) == len(items)
        probabilities = np.zeros(items.shape) if is_ranked else None
        for row, ranking in self._rankings.items():
            ranked = items[row, ranking.places]
            items[row] = EMPTY
            items[row, ranking.places] = ranked
            offers_all[row] = False
            if probabilities is not None:
                probabilities[row, ranking.places] = ranking.probabilities
        if probabilities is not None:
            misfits = [probabilities[np.arange(len(items)), place] - logged, probabilities.sum(axis=1) - 1]
            if not np.abs(misfits).max() < 0.005:  # more than rounding to two decimals explains
                probabilities = None
        return _Offers(items, probabilities, offers_all)

    def _line_features(self) -> Context:
        """A row for each distinct line. A feature with too many categories is an id, and describes nothing."""
        columns = SparseColumns()
        for at, line in enumerate(self._lines):
            columns.add(at, line.features)
        usable = [(name, cells) for name, cells in columns.named().items() if count_categories(cells) <= limits.ACTIONS]
        return as_dense(dict(usable[: _feature_budget(len(self._lines))]), len(self._lines))

    def _with_candidates(self, source: Source, actions: Actions, offers: _Offers, offer_index: Any) -> Source:
        described = self._line_features()
        if not described.features and len(actions.labels) <= limits.ACTIONS:
            return source
        lines = _padded(list(self._offers))
        if len(actions.labels) <= limits.ACTIONS:
            filled = lines != EMPTY
            line_of, item_of = np.unique([lines[filled], _padded(actions.offers)[filled]], axis=1)
            constant = constant_features(described.take(line_of), item_of, len(actions.labels))
            source = replace(source, action_features=constant)
        features = described.features[: _feature_budget(offers.items.size)]
        if len(features) < len(described.features):
            note = f"Candidates have the {len(features):,} commonest of the items' features in {self.name}."
            source = replace(source, notes=(*source.notes, note))
        check_size(len(offers.items), lines.shape[1], len(features), f"the candidates in {self.name}")
        values = described.values[:, : len(features)][lines[offer_index]]
        values[offers.items == EMPTY] = np.nan
        return replace(source, candidates=Candidates(offers.items, features, values, offers.probabilities))

    def source(self) -> Source:
        rows = len(self._rows)
        if not rows:
            raise InputError(f"{self.name} has no example with an action:cost:probability label, and a space after it.")
        offer_index, place, cost, probability = map(np.array, zip(*self._rows, strict=True))
        actions = self._actions(np.bincount(offer_index).tolist())
        offers = self._offered(actions, offer_index, place, probability)
        chosen = offers.items[np.arange(rows), place]
        columns: Builders = {
            "action": lambda: from_values(list(actions.labels)).take(chosen),
            "cost": partial(pa.array, cost),
            "propensity": partial(pa.array, probability),
            **offers.columns(actions.labels),
        }
        weights = self.extras.pop(WEIGHT, {})
        if len({weights.get(row, 1.0) for row in range(rows)}) > 1:
            columns[WEIGHT] = partial(as_column, weights, rows, 1.0)
        columns |= {name: partial(as_column, cells, rows, np.nan) for name, cells in self.extras.items()}
        marked = {"weight": WEIGHT if WEIGHT in columns else None, "id": EVENT_ID if EVENT_ID in columns else None}

        features = self._context.named(list(columns))
        columns |= {name: partial(as_column, cells, rows, 0.0) for name, cells in features.items()}
        most_categories = min(limits.CATEGORIES, max(limits.ALL_DISTINCT_LABELS, rows // 2))
        usable = [name for name, cells in features.items() if count_categories(cells) <= most_categories]
        context = usable[: _feature_budget(rows)]
        source = Source(
            list(columns),
            partial(_fetch, list(columns.values()), rows, self.name),
            rows,
            context=context,
            actions=actions.labels,
            weight=marked["weight"],
            id=marked["id"],
            notes=self._notes(actions, len(context), len(features)),
        )
        return self._with_candidates(source, actions, offers, offer_index) if self._has_lines else source

    def _notes(self, actions: Actions, used: int, features: int) -> tuple[str, ...]:
        notes = list(self.notes)
        if self.skipped:
            notes.append(
                f"{self.skipped:,} events of {self.name} have no label or are marked as skipped, and are left out."
            )
        if actions.note:
            notes.append(actions.note)
        if used < features:
            notes.append(f"The default context is the {used:,} commonest of {features:,} features in {self.name}.")
        return tuple(notes)


def _fetch(builders: Sequence[Callable[[], pa.Array]], rows: int, name: str, places: Sequence[int]) -> list[Any]:
    limits.check_limit(f"Cells of {name}", len(places) * rows, 4 * limits.MODEL_CELLS, "Name fewer features.")
    return [pa.chunked_array([builders[place]()]) for place in places]
