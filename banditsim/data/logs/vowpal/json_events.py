"""Vowpal Wabbit's JSON, and the DSJSON that its decision service writes."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from banditsim import limits
from banditsim.data.logs.vowpal.events import EVENT_ID, WEIGHT, Events, Label, other_kind
from banditsim.data.logs.vowpal.features import Name
from banditsim.data.logs.vowpal.items import Line
from banditsim.data.logs.vowpal.text import text_label
from banditsim.data.tables.arrow import Source
from banditsim.data.tables.jsonlines import is_filler
from banditsim.errors import InputError, listing

Record = dict[str, Any]

_DSJSON_KEYS = {"a", "c", "p", "o", "pdrop", "Timestamp", "Version", EVENT_ID, "VWState", "DeferredAction"}


def _features(record: Record, space: str = "") -> Iterator[tuple[Name, float | str]]:
    """The key of an object or a list is a namespace. Keys that start with an underscore are not features."""
    for key, value in record.items():
        if key == "_text":
            yield from (((space, word), 1.0) for word in value.split())
        elif key.startswith("_") or value is None:
            continue
        elif isinstance(value, dict):
            yield from _features(value, key)
        elif isinstance(value, list):
            for at, entry in enumerate(value):
                yield from _features(entry if isinstance(entry, dict) else {f"{key}.{at}": entry}, key)
        else:
            yield (space, key), value if isinstance(value, str) else float(value)


def _label(record: Record) -> tuple[Label | None, list[int | str]]:
    """The logged action, if there is one, and all the actions that the label lists."""
    given = record.get("_label")
    if isinstance(given, str):
        return text_label(given.split())
    spread = {key.removeprefix("_label_"): value for key, value in record.items() if key.startswith("_label_")}
    fields = {key.lower(): value for key, value in (given or spread).items()}
    if not fields:
        return None, []
    action = int(fields.get("action", record.get("_labelIndex", -1) + 1))
    if not 0 <= action < 2**32:
        raise ValueError("the action is out of range")
    return Label(action, float(fields["cost"]), float(fields["probability"])), [action]


def _is_dsjson(record: Record) -> bool:
    keys = {key for key in record if not key.startswith("_")}
    if isinstance(record.get("c"), dict) and ("_multi" in record["c"] or keys <= _DSJSON_KEYS or EVENT_ID in keys):
        return True
    is_ranked = isinstance(record.get("a"), list) and "_labelIndex" in record
    return is_ranked and "_multi" not in record and keys <= _DSJSON_KEYS


def _refuse_other_kinds(name: str, record: Record, context: Record) -> None:
    if "_label_ca" in record:
        raise other_kind(name, "ca")
    if "_slots" in context or "_outcomes" in record:
        is_slates = any("_slot_id" in item for item in context.get("_multi", ()))
        raise other_kind(name, "slates" if is_slates else "ccb")


def _logged(record: Record, items: Sequence[Record], label: Label | None, first: int) -> tuple[Label, int] | None:
    """The label and the place of the logged item. The label is the event's own, or stands on that item."""
    found = []
    if label is not None:
        by_number = label.action - first if isinstance(label.action, int) else 0
        found.append((label, int(record.get("_labelIndex", by_number))))
    for place, item in enumerate(items):
        own, _ = _label(item)
        if own is not None:
            found.append((own, place))
    if len(found) > 1:
        raise ValueError("it has several labels")
    return found[0] if found else None


def _ranked_places(record: Record, label: Label, place: int, first: int) -> list[int]:
    """The places, counted from 0, that `a` lists."""
    if "_label_Action" in record and label.action not in (place + 1, place + first):
        raise ValueError("_label_Action, which counts from 1, and _labelIndex, which counts from 0, disagree")
    places = [int(action) - first for action in record.get("a", ())]
    if places and (place not in places or len(set(places)) < len(places) or min(places) < 0):
        raise ValueError("a must list each action on offer once, the logged one among them")
    return places


def _add(events: Events, record: Record, first: int) -> None:
    """`first` is the number that `a` gives to the first item."""
    is_dsjson = _is_dsjson(record)
    context = record.get("c", {}) if is_dsjson else record
    _refuse_other_kinds(events.name, record, context)
    items = context.get("_multi", ())
    own_label, listed = _label(record)
    logged = _logged(record, items, own_label, first)
    if logged is None or record.get("_skipLearn"):
        events.skipped += 1
        return
    label, place = logged
    places = _ranked_places(record, label, place, first) if is_dsjson else []
    offer: list[Any] = [Line.of(str(item.get("_tag") or ""), _features(item)) for item in items]
    if offer:
        undescribed = max(places, default=0) + 1 - len(offer)
        if undescribed > limits.ACTIONS:
            raise ValueError("a lists an action that is out of range")
        offer += [Line("", ())] * undescribed
    elif places:
        offer = [each + 1 for each in places]
        place = places.index(place)
        places = list(range(len(offer)))
    else:
        offer = listed
        place = listed.index(label.action)
    row = events.add(offer, place, label, _features(context))
    if is_dsjson:
        _add_service_fields(events, row, record, places)


def _add_service_fields(events: Events, row: int, record: Record, places: Sequence[int]) -> None:
    chances = [float(chance) for chance in record.get("p", ())]
    if places:
        events.rank(row, places, chances if len(chances) == len(places) else None)
    dropped = float(record.get("pdrop", 0))  # the share of such events that the service did not log
    if not 0 <= dropped < 1:
        raise ValueError("pdrop must be at least 0 and below 1")
    if dropped:
        events.extras[WEIGHT][row] = 1 / (1 - dropped)
    for key in ("Timestamp", EVENT_ID):
        if key in record:
            events.extras[key][row] = str(record[key])


def _records(text: TextIO) -> Iterator[tuple[int, Record | None]]:
    """Each line's number and object, or None for a line that holds none."""
    text.seek(0)
    for number, line in enumerate(text, 1):
        if is_filler(line):
            continue
        try:
            record = json.loads(line.strip().removesuffix(","))
        except (ValueError, RecursionError):
            record = None
        yield number, record if isinstance(record, dict) else None


def _counts_from_zero(record: Record | None) -> bool:
    return record is not None and isinstance(record.get("a"), list) and 0 in record["a"] and _is_dsjson(record)


def read_json(text: TextIO, name: str) -> Source:
    """Like Vowpal Wabbit, this passes over lines that are not JSON, such as the service's checkpoints."""
    events = Events(name)
    first = 0 if any(_counts_from_zero(record) for _, record in _records(text)) else 1
    unread = []
    for number, record in _records(text):
        if record is None:
            unread.append(number)
            continue
        try:
            _add(events, record, first)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            problem = f"its label has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"Line {number} of {name} is not a Vowpal Wabbit event: {problem}.") from error
    if unread:
        events.notes.append(f"Lines of {name} that are not JSON objects are left out: {listing(unread, 8)}.")
    return events.source()
