"""Decisions, one at a time and in batches."""

import time
from binascii import b2a_base64
from contextlib import suppress
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.errors import DuplicateError, InputError
from banditsim.jit.structs import Matrix
from banditsim.online.engine import live_kernels as kernels
from banditsim.online.engine.live_kernels import (
    DECIDE,
    PROPOSE,
    RECORD,
    WINDOW_DUE,
    Requests,
)
from banditsim.online.engine.schema import Schema
from banditsim.online.estimators.base import NEVER
from banditsim.online.interrupts import to_the_end
from banditsim.online.live import decisions as inputs
from banditsim.online.live.calls import Calls, as_text
from banditsim.online.live.decisions import Decision, Decisions
from banditsim.online.live.engine import Savepoint
from banditsim.online.live.ids import id_key, unit_label
from banditsim.online.live.journal import encode
from banditsim.online.records import NO_UNIT

_new_tuple = tuple.__new__
_KEPT_BATCH_BYTES = 2**18


class Deciding(Calls):
    _last_batch: tuple[Any, Any] = (None, None)

    def decide(self, context: Any, available: Any, unit: Any, id: Any) -> Decision:
        ids, journal, key = self.ids, self.journal, None
        if id is not None and (earlier := ids.steps.get(key := id_key(id))) is not None:
            return self._reply(id, earlier)
        step, size, action = self.state.decided, 0 if journal is None else journal.size, kernels.NOT_READY
        try:
            if (
                self._quick
                and self._pack(context, self._context)
                and (available is None or self._offer(available))
                and (code := NO_UNIT if unit is None else self._unit_code(unit)) is not None
                and (key is None or step >= ids.listed_from)
            ):
                if step >= ids.listed_from:
                    ids.steps[step if key is None else key] = step
                masked, now, mode = available is not None, time.time(), DECIDE if journal is None else PROPOSE
                action, greedy, propensity, due = self._decide(self._request, mode, masked, code, now)
                if action == WINDOW_DUE:
                    try:
                        self._expire()
                    finally:
                        size = self._journal_size()
                    action, greedy, propensity, due = self._decide(self._request, mode, masked, code, now)
                if journal is not None and action >= 0:
                    if size >= journal.compact_at:
                        action = kernels.NOT_READY
                    else:
                        journal.append(self._decision_line(step, masked, key, code))
                        action, greedy, propensity, due = self._decide(self._request, RECORD, masked, code, now)
            if action >= 0:
                labels, number = self._labels, ids.number_type(step) if id is None else id
                self._added.clear()
                if due:
                    self._expire_after_deciding()
                return _new_tuple(
                    Decision, (number, labels[action], propensity, self._probabilities.copy(), labels[greedy])
                )
            self._take_back(step, size)
            self.engine.raise_failure()
        except BaseException:
            to_the_end(self._after_failure, step, size)
            raise
        return self._decide_rows([context], available if available is None else [available], [unit], [id], one=True)[0]

    def _after_failure(self, step: int, journal_size: int) -> None:
        if self.state.decided == step:
            self._take_back(step, journal_size)
            with suppress(BaseException):
                self.engine.raise_failure()  # an interrupt came first, and this error must not wait for the next call
        self._after_deciding(self.engine.schema, step)

    def _offer(self, available: Any) -> bool:
        mask, places, kind = self._mask, self.places, type(available)
        if kind is np.ndarray and available.ndim == 1:
            available = available.tolist()
        elif kind is not list and (isinstance(available, str) or not hasattr(available, "__len__")):
            return False
        mask[:], label = self._no_action, None
        try:
            for label in available:
                mask[places[label]] = 1
        except (KeyError, TypeError):
            return False
        return type(label) is not bool and type(label) is not np.bool_

    def _unit_code(self, unit: Any) -> int | None:
        """None if the engine must first make room for a new unit."""
        units = self.engine.units
        if (type(unit) is str or type(unit) is int) and (code := units.get(unit)) is not None:
            return code
        if (label := unit_label(units, unit)) is None:
            return NO_UNIT
        if label not in units and (not units or (self.state.sticky and len(units) >= len(self.state.assigned))):
            return None
        return units.setdefault(label, len(units))

    def _decision_line(self, step: int, masked: bool, key: str | None, unit: int) -> bytes:
        """As `_decide_new` writes it, in a third of the time."""
        ids = "null" if key is None else f"[{encode_basestring_ascii(key)}]"
        label = next(reversed(self.engine.units)) if unit == self.live.units else ""
        units = encode_basestring_ascii(label) if label and type(label) is str else label
        added = f'["categories",{encode(self._added)}],' if self._added else ""
        rows = b2a_base64(self._memory, newline=False).decode()
        return f'[{added}["decisions",{step},{masked:d},"{rows}",{ids},[{units}]]]'.encode()

    def _reply(self, id: Any, step: int) -> Decision:
        """A decision that was made earlier."""
        if (row := self.engine.row_of(step)) is None:
            raise DuplicateError(f"The id {id!r} was used before, and its decision is too old to be given again.")
        action, greedy, labels = row.decisions["action"][0], row.decisions["greedy"][0], self.engine.actions
        probabilities = np.zeros(len(labels))
        probabilities[: row.probabilities.shape[1]] = row.probabilities[0]
        return Decision(id, labels[action], float(probabilities[action]), probabilities, labels[greedy])

    def decide_batch(self, contexts: Any, available: Any, units: Any, ids: Any) -> Decisions:
        if isinstance(contexts, int | np.integer):
            contexts = [None] * contexts
        elif isinstance(contexts, dict):  # of columns
            from banditsim.data.context import as_context

            contexts = as_context(contexts)
        elif not hasattr(contexts, "__len__") and hasattr(contexts, "__next__"):
            contexts = list(contexts)
        return self._decide_rows(contexts, available, units, ids, one=False)

    def _decide_rows(self, contexts: Any, available: Any, units: Any, ids: Any, *, one: bool) -> Decisions:
        engine, now = self.engine, time.time()
        self.prepare()
        self._close_windows(now)
        first, schema = self.state.decided, engine.schema
        try:
            grown, rows = schema.read(contexts[0], first) if one else schema.read_many(contexts, first)
            count = len(rows)
            masks = None if available is None else self._masks(inputs.one_each("available", available, count))
            units = None if units is None else inputs.one_each("units", units, count)
            ids = None if ids is None else inputs.one_each("ids", ids, count)
            keys = None if ids is None or all(i is None for i in ids) else [i if i is None else id_key(i) for i in ids]
            fresh = _first_uses(keys, self.ids.steps) if keys else None
            if fresh is not None:  # the others are retries
                rows, masks = rows[fresh], None if masks is None else masks[fresh]
                units, keys = units and [units[at] for at in fresh], [keys[at] for at in fresh]  # type: ignore[index]
            if len(rows):
                self._decide_new(grown, rows, masks, units, keys, now)
                self._after_deciding(schema, first)
        except BaseException:
            to_the_end(self._after_deciding, schema, first)
            raise
        schema.undo()  # what only retries brought
        self._resume_quick_way()
        return self._replies(first, ids if keys is not None else None, fresh)

    def _after_deciding(self, schema: Schema, first: int) -> None:
        """Keep the categories that joined a schema in place if decisions were made since this step, else drop them."""
        if self.state.decided == first:
            schema.undo()
        else:
            self.engine.schema.added.clear()
            self._expire_after_deciding()

    def _masks(self, available: list[Any]) -> NDArray[np.bool_]:
        places = {label: place for place, label in enumerate(self.engine.actions)}
        listed = [[True] * len(places) if each is None else inputs.availability(places, each) for each in available]
        masks = np.array(listed, dtype=bool).reshape(len(listed), len(places))
        if not (masks & (self.state.retired_at == NEVER)).any(axis=1).all():
            raise InputError("Every action in available has been retired.")
        return masks

    def mask(self, available: Any) -> NDArray[np.bool_] | None:
        return None if available is None else self._masks([available])[0]

    def _decide_new(self, schema: Schema, rows: Matrix, masks: Any, units: Any, keys: Any, now: float) -> None:
        engine, known = self.engine, self.engine.units
        self.make_room(len(rows))

        def change(savepoint: Savepoint | None) -> None:
            before = self.live.units
            events: list[Any] = [["categories", schema.added.copy()] if schema.added else None]
            if savepoint is not None and schema is not engine.schema:
                savepoint.keep_models()
                engine.adopt(schema)
                events = [["features", schema.to_json()]]
            requests = self._blank_requests(len(rows))
            requests.contexts[:], requests.masks[:] = rows, True if masks is None else masks
            labels = (unit_label(known, unit) for unit in units or ())
            codes = [NO_UNIT if label is None else known.setdefault(label, len(known)) for label in labels]
            requests.choices[:, kernels.UNIT] = codes or NO_UNIT
            requests.choices[:, kernels.TIME] = max(now, self.live.latest_time)
            first = self.record(requests, kernels.DECIDE_CHECKED, masks is not None, keys)
            if self.journal is not None:
                new_units = [label for label, _ in zip(reversed(known), range(len(known) - before), strict=False)][::-1]
                self._write(
                    *events, ["decisions", first, int(masks is not None), as_text(requests.memory), keys, new_units]
                )

        state, first = self.state, self.state.decided
        if (
            self.journal is not None
            or not engine.is_compiled
            or schema is not engine.schema
            or (engine.ordered is None and state.settled < first + len(rows) - 1)
            or (any(unit is not None for unit in units or ()) and (state.sticky or not known))
        ):
            self._whole(change)
            return
        try:  # nothing but the kernel changes the engine, and it cannot fail
            change(None)
        except BaseException:
            to_the_end(self._after_failure, first, 0)
            raise

    def make_room(self, rows: int) -> None:
        if self.state.decided + rows > self.live.upkeep_at:
            self.live.upkeep_at = 0  # should this be interrupted
            self.live.upkeep_at = self.engine.keep_up(rows, self.live.closed)

    def record(self, requests: Requests, mode: int, masked: bool, keys: list[str | None] | None) -> int:
        """Enter decisions for which there is room, and return the first one's step."""
        engine, first, count = self.engine, self.state.decided, len(requests.choices)
        if engine.units:
            engine.use_units(len(engine.units))
        if self.state.settled < first + count - 1:
            engine.start_ordered_model()
        self.ids.add(first, keys or [None] * (count if first >= self.ids.listed_from else 0))
        self._decide(requests, mode, masked, NO_UNIT, 0.0)
        engine.raise_failure()
        return first

    def requests_for(self, size: int) -> Requests:
        """Blank ones, whose memory has this size."""
        self._relink_if_needed()
        return self._blank_requests(size // len(self._memory))

    def _blank_requests(self, rows: int) -> Requests:
        """Batches often have one size, so the last small one is used again."""
        shape = (rows, *self.engine.columns)
        if shape == self._last_batch[0]:
            return self._last_batch[1]
        requests = Requests.blank(self.live, rows)
        if len(requests.memory) < _KEPT_BATCH_BYTES:
            self._last_batch = shape, requests
        return requests

    def _replies(self, first: int, ids: list[Any] | None, fresh: list[int] | None) -> Decisions:
        labels, buffer = self._label_array, self.state.buffer
        rows = slice(first - buffer.first, self.state.decided - buffer.first)
        made = buffer.decisions[rows]
        if ids is None:
            names = self.ids.numbers(np.arange(first, first + len(made)))
        else:
            steps = dict(zip(range(len(ids)) if fresh is None else fresh, range(first, first + len(made)), strict=True))
            names = np.array(
                [self.ids.number_type(steps[at]) if id is None else id for at, id in enumerate(ids)], object
            )
            if fresh is not None:
                each = [
                    self._reply(id, steps[at] if at in steps else self.ids.steps[id_key(id)])
                    for at, id in enumerate(names)
                ]
                _, actions, propensities, probabilities, greedy = zip(*each, strict=True)
                played, best = (np.array(column, dtype=labels.dtype) for column in (actions, greedy))
                return Decisions(names, played, np.array(propensities), np.array(probabilities), best)
        action, probabilities = made["action"], buffer.probabilities[rows].copy()
        propensity = probabilities[np.arange(len(made)), action]
        return Decisions(names, labels[action], propensity, probabilities, labels[made["greedy"]])


def _first_uses(keys: list[str | None], known: dict[Any, int]) -> list[int] | None:
    """The rows whose ids are new, or None if all are."""
    seen: dict[Any, int] = {}
    fresh = [at for at, key in enumerate(keys) if key is None or (key not in known and seen.setdefault(key, at) == at)]
    return fresh if len(fresh) < len(keys) else None
