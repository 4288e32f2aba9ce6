"""The lines of a journal of version 1 or 2, as those of version 3. Version 1 first becomes version 2."""

import base64
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.migration.checkpoints import VERSION
from banditsim.migration.rows import side_by_side
from banditsim.migration.settings import upgraded_schema
from banditsim.stats.late import LATE

Array = NDArray[Any]
Event = list[Any]

_ACTION, _FORCED, _UNIT, _TIME, _PROBABILITIES = range(5)  # the columns of a choice
_STEP, _REWARD, _KIND = range(3)  # those of a reward, before its metrics. The kind of a late one is -1 or more
_ON_TIME = -2
_DISCARD = -3


def after_head(head: dict[str, Any], values: Iterator[Any]) -> Iterator[Any]:
    """Version 1 had its checkpoint in its first line."""
    return itertools.chain([head["checkpoint"]], values) if "checkpoint" in head else values


def upgraded_events(
    version: int, calls: Iterator[Any], live: Any, late_record: Callable[[int, float], tuple[Any, ...]]
) -> Iterator[Event]:
    """Each must be applied before the next is asked for: the tables of one have the shape of `live.engine` by then."""
    for call in calls:
        if version == VERSION:
            yield from call
            continue
        for event in [_as_version_2(*call)] if version == 1 else call:
            yield from _as_version_3(live.engine, late_record, *event)
    if version < VERSION:
        _warn_of_new_methods(live.engine)


def _warn_of_new_methods(engine: Any) -> None:
    """A built-in monitor's verdict was no event, so there is no telling whether one fired during the calls."""
    engine.watch()
    if engine.config.rules and engine.settled and engine.inference.stop is None:
        logging.getLogger("banditsim").warning(
            "Warning: this journal is from an earlier banditsim. Its latest calls were judged again by today's "
            "methods, and no monitor has fired. If one had fired before, that verdict needs more decisions now."
        )


def _text(*tables: Array) -> str:
    return base64.b64encode(b"".join(table.tobytes() for table in tables)).decode()


def _as_version_2(kind: str, *values: Any) -> Event:
    if kind == "decision":
        step, action, probabilities, forced, context, mask, time = values
        numbers = np.array([*context, action, forced, -1, time, *probabilities], "<f8")
        return ["decisions", step, True, _text(numbers, np.array(mask or [True] * len(probabilities), "?")), None, []]
    if kind == "reward":
        step, reward = values
        return ["rewards", _text(np.array([step, reward, _DISCARD if reward is None else _ON_TIME], "<f8"))]
    return [kind, *values]


def _as_version_3(engine: Any, late_record: Any, kind: str, *values: Any) -> Iterator[Event]:
    if kind == "decisions":
        yield _decisions(engine, *values)
    elif kind == "rewards":
        yield _rewards(engine, late_record, *values)
    elif kind == "features":
        schema, labels = upgraded_schema(values[0], "context")
        yield ["features", {"schema": schema}]
        yield _labels(engine, {book: [0, kinds] for book, kinds in labels.items()})
    elif kind == "categories":
        for place, code, label in values[0]:
            yield _labels(engine, {f"context:{engine.schema.names[place]}": [code, [label]]})
    elif kind == "actions":
        if values[0] == "add" and values[2]:
            yield from _describe(engine, values[2])
        yield list(values)
    else:
        yield [kind, *values]


def _labels(engine: Any, labels: dict[str, Any]) -> Event:
    """Code books grow only with decisions, so these are none."""
    return ["decisions", engine.state.decided, 0, 1, 0.0, "", None, labels]


def _describe(engine: Any, features: dict[str, Any]) -> Iterator[Event]:
    """List a new action's categories beforehand. Version 2 took free text for one, which would now be refused."""
    books = engine.candidate_schema.books
    new = {
        name: label for name, label in features.items() if name in books and label not in (None, *books[name].labels)
    }
    yield _labels(engine, {books[name].name: [len(books[name]), [label]] for name, label in new.items()})


def _decisions(engine: Any, first: int, is_masked: bool, text: str, ids: Any, new_units: list[Any]) -> Event:
    features = len(engine.schema.names)
    actions = len(engine.actions)
    memory = base64.b64decode(text)
    count = len(memory) // (8 * (features + _PROBABILITIES + actions) + actions)
    numbers = np.frombuffer(memory, "<f8", count * (features + _PROBABILITIES + actions))
    contexts = numbers[: count * features]
    choices = numbers[count * features :].reshape(count, _PROBABILITIES + actions)
    offered = np.frombuffer(memory, "?", offset=numbers.nbytes).reshape(count, actions) | (not is_masked)
    played = choices[:, _ACTION]
    probabilities = choices[:, _PROBABILITIES:]
    offers = [offered]
    if engine.catalogue is not None:
        offered[:, list(engine.retired_after)] = False
        order, items = side_by_side(offered)
        played = (items == played[:, None]).argmax(axis=1)
        probabilities = np.take_along_axis(probabilities, order, axis=1)
        offers = [engine.catalogue[items], items]
    chosen = np.column_stack([played, _greedy(engine, probabilities), choices[:, _FORCED], probabilities])
    text = _text(contexts, chosen, choices[:, _UNIT].astype("<i8"), *offers)
    labels = {"unit": [len(engine.units), new_units]} if new_units else None
    time = float(choices[0, _TIME]) if count else 0.0
    return ["decisions", first, count, probabilities.shape[1], time, text, ids, labels]


def _greedy(engine: Any, probabilities: Array) -> Array:
    """The greedy action was not kept, and -1 leaves it to today's model. But that of a catalogue is another model.

    Clipping gave the greedy action a share of its own. So it is one of the likely ones, and for UCB the less likely.
    """
    share = engine.state.clipper.greedy_share
    if engine.catalogue is None or not share or engine.agent.fixed_shares or engine.state.sticky:
        return np.full(len(probabilities), -1)
    is_ucb = engine.agent.name == "UCB"
    less_likely = np.where(probabilities > share / 2, probabilities, np.inf).argmin(axis=1)
    greedy = less_likely if is_ucb else probabilities.argmax(axis=1)
    steps = engine.state.decided + np.arange(len(greedy))
    return np.where((steps >= engine.state.warmup) & (probabilities.max(axis=1) > share / 2), greedy, -1)


def _rewards(engine: Any, late_record: Any, text: str) -> Event:
    rows = np.frombuffer(base64.b64decode(text), "<f8").reshape(-1, _KIND + 1 + len(engine.metrics)).copy()
    rows[rows[:, _KIND] == _DISCARD, _REWARD] = np.nan
    is_late = rows[:, _KIND] > _ON_TIME
    if not ((rows[:, _STEP] >= 0) & (rows[:, _STEP] < engine.state.decided)).all():
        raise ValueError("a reward has no decision")
    late = np.array([late_record(int(row[_STEP]), row[_REWARD]) for row in rows[is_late]], LATE).tolist()
    return ["rewards", _text(np.delete(rows[~is_late], _KIND, axis=1)), late]
