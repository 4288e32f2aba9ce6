"""What callers give for some decisions, written into the tables that the step reads. No engine is changed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from banditsim import limits
from banditsim.data.codebook import NewLabels
from banditsim.data.names import as_id, clean_label, plain
from banditsim.data.offers import Offers
from banditsim.data.schema import Columns, Schema
from banditsim.errors import InputError
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Integers, Matrix, Struct, struct
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.state import Requests
from banditsim.online.records import NEVER, NO_UNIT

ACTION, GREEDY, FORCED, PROBABILITIES = range(4)  # the columns of a choice
_KEPT_BYTES = 2**18
_KEPT_SHAPES = 64
_KEPT_OFFERS = 1_024
_ID_TYPES = (str, int)
_CANDIDATES = "candidates must be a dict from each item's id to its features, such as {'film 12': {'rating': 4.1}}"


class Batch(NamedTuple):
    """Each of the last three has an entry for each decision, or is None."""

    contexts: Sequence[Any] | Columns
    rows: int
    available: Sequence[Any] | None
    units: Sequence[Any] | None
    candidates: Sequence[Any] | None


@struct
class Proposal(Struct):
    """Some requests, and the choice for each."""

    requests: Requests
    choices: Matrix
    may_be_missing: Integers
    candidate_may_be_missing: Integers


@inner(forceinline=True)
def _is_usable(cell: float, may_be_missing: int) -> bool:
    return abs(cell) <= limits.CONTEXT_SIZE or (may_be_missing != 0 and cell != cell)


@inner()
def are_usable(proposal: Proposal) -> bool:
    """Whether every number is within the limit, and missing only where the model has a column for that."""
    requests = proposal.requests
    usable = True
    for row in range(len(requests.contexts)):
        for column in range(requests.contexts.shape[1]):
            usable &= _is_usable(requests.contexts[row, column], proposal.may_be_missing[column])
        for slot in range(requests.items.shape[1] if len(requests.items) else 0):
            for column in range(requests.candidates.shape[2] if requests.items[row, slot] >= 0 else 0):
                usable &= _is_usable(requests.candidates[row, slot, column], proposal.candidate_may_be_missing[column])
    return usable


@kernel()
def _check(proposal: Proposal) -> bool:
    return are_usable(proposal)


class Staged:
    """The tables for some decisions. They lie in one block of `memory`, which is what a journal stores."""

    def __init__(self, engine: Engine, count: int, slots: int) -> None:
        candidates = engine.candidate_schema
        listed = 0 if candidates is None else count
        shapes = {
            "contexts": ("<f8", (count, len(engine.schema.names))),
            "choices": ("<f8", (count, PROBABILITIES + slots)),
            "units": ("<i8", (count,)),
            "candidates": ("<f8", (listed, slots, 0 if candidates is None else len(candidates.names))),
            "items": ("<i4", (listed, slots)),
            "available": ("?", (count - listed, slots)),
        }
        size = sum(np.dtype(kind).itemsize * int(np.prod(shape)) for kind, shape in shapes.values())
        limits.check_limit("Bytes in these decisions", size, limits.BACKLOG_BYTES, "Send smaller batches.")
        self.memory = np.zeros(size, np.uint8)
        tables = {}
        offset = 0
        for name, (kind, shape) in shapes.items():
            tables[name] = np.ndarray(shape, kind, self.memory, offset)
            offset += tables[name].nbytes
        self.count = count
        self.slots = slots
        self.choices = tables.pop("choices")
        self.requests = Requests(**tables)
        self.proposal = Proposal(
            requests=self.requests,
            choices=self.choices,
            may_be_missing=np.array(engine.schema.may_be_missing, np.int64),
            candidate_may_be_missing=np.array(() if candidates is None else candidates.may_be_missing, np.int64),
        )
        self.new: NewLabels = {}
        tables["contexts"][:] = np.nan
        tables["units"][:] = NO_UNIT
        tables["items"][:] = -1
        if candidates is None:
            tables["available"][:] = engine.state.retired_at[:slots] == NEVER
        self.blank = self.memory.tobytes()  # no values, no units, no candidates, and every action that is in use
        # Python writes single cells several times faster through these than through NumPy.
        self.bytes = self.memory.data
        self.context_rows = [row.data for row in tables["contexts"]]
        self.candidate_rows = [[row.data for row in table] for table in tables["candidates"]]
        self.item_rows = [row.data for row in tables["items"]]
        self.mask_rows = [row.view(np.uint8).data for row in tables["available"]]
        self.unit_codes = tables["units"].data
        self.first_choice = self.choices[:1].ravel().data
        self.first_probabilities = self.choices[:1, PROBABILITIES:].ravel()

    def is_usable(self) -> bool:
        return _check(self.proposal)

    def make_room(self, engine: Engine) -> None:
        """For these candidates and units. No figure changes."""
        if self.item_rows:
            engine.use_slots(self.slots)
            engine.make_room_for_actions(len(engine.items) + len(self.new.get(engine.items, ())))
        if engine.state.sticky:
            engine.make_room_for_units(len(engine.units) + len(self.new.get(engine.units, ())))


class Staging:
    """Writes batches for one shape of engine, and uses the tables of small ones again."""

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._kept: dict[tuple[int, int], Staged] = {}

    def _prepare(self, engine: Engine) -> None:
        self._engine = None
        self._kept = {}
        self._offers = Offers(engine.actions)
        self._in_use = engine.state.retired_at[: len(engine.actions)] == NEVER
        self._has_retired = not self._in_use.all()
        self._mask_of_list = functools.lru_cache(_KEPT_OFFERS, typed=True)(lambda *cells: self._mask(list(cells)))
        self._engine = engine

    def blank(self, engine: Engine, count: int, slots: int) -> Staged:
        if engine is not self._engine:
            self._prepare(engine)
        staged = self._kept.get((count, slots))
        if staged is None:
            staged = Staged(engine, count, slots)
            if len(staged.memory) < _KEPT_BYTES and len(self._kept) < _KEPT_SHAPES:
                self._kept[count, slots] = staged
        staged.bytes[:] = staged.blank
        return staged

    def write(self, engine: Engine, batch: Batch) -> Staged | None:
        """None if the engine must first take on the schemas that `covering` gives."""
        contexts, count, available, units, candidates = batch
        new: NewLabels = {}
        if engine.candidate_schema is None:
            if candidates is not None:
                raise InputError(_NO_CANDIDATES)
            staged = self.blank(engine, count, len(engine.actions))
            if available is not None:
                self._write_offers(staged, available)
        else:
            listed = self._write_candidates(engine, batch, new)
            if listed is None:
                return None
            staged = listed
        if type(contexts) is tuple or type(contexts) is list:
            row = 0
            for context in contexts:
                if not engine.schema.write(context, staged.context_rows[row], new):
                    return None
                row += 1
        elif not engine.schema.write_columns(contexts, staged.requests.contexts, new):  # type: ignore[arg-type]
            return None
        if units is not None:
            row = 0
            for unit in units:
                staged.unit_codes[row] = unit_code(engine, unit, new)
                row += 1
        staged.new = new
        return staged

    def _write_offers(self, staged: Staged, available: Sequence[Any]) -> None:
        row = 0
        for offer in available:
            if offer is not None:
                try:
                    mask = self._mask_of_list(*offer) if type(offer) is list else self._mask(offer)
                except TypeError:  # a list of dicts or lists cannot be looked up, and the rule says why it is wrong
                    mask = self._mask(offer)
                staged.mask_rows[row][:] = mask
            row += 1

    def _mask(self, available: Any) -> bytes:
        mask = self._offers.mask(available)
        if self._has_retired and not (self._in_use & mask).any():
            raise InputError("Every action in available has been retired.")
        return bytes(mask)

    def _write_candidates(self, engine: Engine, batch: Batch, new: NewLabels) -> Staged | None:
        schema = engine.candidate_schema
        assert schema is not None
        if engine.catalogue is not None:
            return self._write_catalogue(engine, engine.catalogue, batch)
        offers = _checked_offers(batch)
        slots = max(map(len, offers), default=1)
        limits.check_limit("Candidates for one decision", slots, limits.CANDIDATES, "Offer a short list.")
        staged = self.blank(engine, batch.rows, slots)
        book = engine.items
        known = engine.items.codes
        write = schema.write
        for offer, items, rows in zip(offers, staged.item_rows, staged.candidate_rows, strict=True):
            slot = 0
            for label, features in offer.items():
                is_known = type(label) in _ID_TYPES and label in known
                items[slot] = known[label] if is_known else book.code(_item_label(label), new)
                if not write({} if features is None else features, rows[slot], new):
                    return None
                slot += 1
            if len(set(items[:slot])) < slot:
                raise InputError("One item is among the candidates twice, in two spellings. Give each its own id.")
        return staged

    def _write_catalogue(self, engine: Engine, catalogue: Matrix, batch: Batch) -> Staged:
        """A catalogue is a store of features: its items on offer become the candidates."""
        if batch.candidates is not None:
            raise InputError(_NO_CANDIDATES)
        if engine is not self._engine:
            self._prepare(engine)
        lists = [self._listed(None if batch.available is None else batch.available[row]) for row in range(batch.rows)]
        staged = self.blank(engine, batch.rows, max(map(len, lists), default=1))
        items = staged.requests.items
        for row, places in enumerate(lists):
            items[row, : len(places)] = places
        catalogue.take(items, axis=0, out=staged.requests.candidates, mode="clip")
        return staged

    def _listed(self, available: Any) -> Any:
        places = np.flatnonzero(self._in_use) if available is None else np.sort(self._offers.places(available))
        places = places[self._in_use[places]]
        if not len(places):
            raise InputError("Every action in available has been retired.")
        limits.check_limit(
            "Items on offer for one decision", len(places), limits.CANDIDATES, "List fewer in available=."
        )
        return places

    def covering(self, engine: Engine, batch: Batch) -> dict[str, Schema]:
        """Schemas that the batch fits, or an error that says why there are none."""
        has_rows = engine.state.decided + engine.state.head_start > 0
        schemas = {"schema": engine.schema.covering(batch.contexts, batch.rows, has_rows=has_rows)}
        if engine.candidate_schema is not None and engine.catalogue is None:
            described: list[Any] = [
                {} if features is None else features for offer in _checked_offers(batch) for features in offer.values()
            ]
            schemas["candidate_schema"] = engine.candidate_schema.covering(described, len(described), has_rows=has_rows)
        return schemas


_NO_CANDIDATES = (
    "This experiment chooses among its own actions, so it takes available=, and not candidates=. For items that come "
    "and go, start an experiment with no actions=, and give candidates from its first decision on."
)


def _checked_offers(batch: Batch) -> Sequence[Mapping[Any, Any]]:
    if batch.candidates is None or (batch.available is not None and any(each is not None for each in batch.available)):
        raise InputError(
            "This experiment has no actions of its own. Give each decision its candidates=, and no available=."
        )
    for offer in batch.candidates:
        if (type(offer) is not dict and not isinstance(offer, Mapping)) or not offer:
            raise InputError(f"{_CANDIDATES}, not {offer!r:.80}.")
    return batch.candidates


def _item_label(label: Any) -> Any:
    label = clean_label(label, "A candidate's id")
    if not isinstance(label, str | int) or isinstance(label, bool):
        raise InputError(f"A candidate's id must be text or a whole number, not {label!r:.80}.")
    limits.check_limit("Characters in a candidate's id", len(str(label)), limits.ID_CHARACTERS, "Use a hash of it.")
    return label


def checked_id(value: Any, what: str) -> str | int | None:
    """An id or a unit as text or a whole number, or None if it names nobody."""
    if type(value) is not str:
        if type(value) is int and abs(value) < 10**40:
            return value
        value = str(value) if type(value).__name__ == "UUID" else plain(value)
        if isinstance(value, float) and abs(value) < 2**53 and value.is_integer():
            return int(value)
        if isinstance(value, int) and not isinstance(value, bool) and abs(value) < 10**40:
            return int(value)
        if not isinstance(value, str) and (isinstance(value, int) or as_id(value, what) is not None):
            shown = "so long a number" if type(value) is int else f"{value!a:.80}"
            raise InputError(f"{what} must be text or a whole number, not {shown}.")
    text = as_id(value, what)
    if text is not None and len(text) > limits.ID_CHARACTERS:
        limits.check_limit(f"Characters in {what.lower()}", len(text), limits.ID_CHARACTERS, "Use a hash of it.")
    return text


def unit_code(engine: Engine, unit: Any, new: NewLabels) -> int:
    if type(unit) in _ID_TYPES and unit in engine.units.codes:
        return engine.units.codes[unit]
    label = checked_id(unit, "A unit")
    return NO_UNIT if label is None else engine.units.code(label, new)
