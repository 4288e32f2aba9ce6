"""Vowpal Wabbit's logs as tables: cb and cb_adf text, and DSJSON. Outcomes are costs, and actions count from 1."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TextIO

import numpy as np
import pyarrow as pa

from banditsim import limits
from banditsim.data.tables.arrow import Source, from_numpy, from_values
from banditsim.data.tables.jsonlines import leaves, objects
from banditsim.errors import InputError

Label = tuple[int, float, float]  # action, cost, probability
Key = tuple[str, str]  # namespace, name
Line = tuple[int, str]

_MOST_FEATURES = 500


@dataclass
class _Events:
    """Features are kept sparse, since a log of words has far more of them than can be used."""

    name: str
    labels: list[Label] = field(default_factory=list)
    features: dict[Key, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    extras: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    offers: set[tuple[Any, ...]] = field(default_factory=set)  # the different lists of actions, up to two
    actions: set[int] = field(default_factory=set)
    skipped: int = 0
    dropped: float = 0.0  # the share of events that the service did not log, which must be the same throughout

    def add(self, label: Label, features: Iterable[tuple[Key, Any]], actions: Iterable[int], offer: Any = ()) -> None:
        row = len(self.labels)
        self.labels.append(label)
        self.actions.update(actions, label[:1])
        if len(self.offers) < 2:
            self.offers.add(tuple(offer))
        for key, value in features:
            cells = self.features[key]
            if isinstance(value, str) and row in cells:  # a second value: the feature is not one category
                key, value = (key[0], f"{key[1]}={value}"), 1.0
                cells = self.features[key]
            cells[row] = cells[row] + value if row in cells and not isinstance(cells[row], str) else value

    def source(self) -> Source:
        rows = len(self.labels)
        if not rows:
            raise InputError(f"{self.name} has no example with an action:cost:probability label.")
        limits.check_limit(f"Actions in {self.name}", len(self.actions), limits.ACTIONS, "Group similar actions.")
        own = ["action", "cost", "propensity", *self.extras]
        uses = Counter([*(name for _, name in self.features), *own])
        keys = sorted(self.features, key=lambda key: -len(self.features[key]))
        names = [name if uses[name] == 1 and name.strip() else f"{space}^{name}" for space, name in keys]
        usable = [name for name, key in zip(names, keys, strict=True) if _is_usable(self.features[key], rows)]
        context = usable[: min(_MOST_FEATURES, max(10, limits.MODEL_CELLS // rows))]

        def column(place: int) -> pa.Array:
            if place < 3:
                return from_numpy(np.array([label[place] for label in self.labels]))
            if place < len(own):
                return _dense(self.extras[own[place]], rows, np.nan)
            return _dense(self.features[keys[place - len(own)]], rows, 0.0)

        def fetch(places: Sequence[int]) -> list[pa.ChunkedArray]:
            limits.check_limit(
                f"Cells of {self.name}", len(places) * rows, 4 * limits.MODEL_CELLS, "Name fewer features."
            )
            return [pa.chunked_array([column(place)]) for place in places]

        notes = tuple(self._notes(len(context)))
        return Source([*own, *names], fetch, rows, context=context, actions=sorted(self.actions), notes=notes)

    def _notes(self, kept: int) -> Iterator[str]:
        if self.skipped:
            yield f"{self.skipped:,} events of {self.name} have no label or are marked as skipped, and are left out."
        if len(self.offers) > 1:
            yield f"The actions on offer differ between the events of {self.name}. An action is a position in the list."
        if kept < len(self.features):
            yield f"The default context is the {kept:,} commonest of {len(self.features):,} features in {self.name}."


def _is_usable(cells: dict[int, Any], rows: int) -> bool:
    categories = len({value for value in cells.values() if isinstance(value, str)})
    return categories <= min(limits.CATEGORIES, max(limits.ALL_DISTINCT_LABELS, rows // 2))


def _dense(cells: dict[int, Any], rows: int, absent: float) -> pa.Array:
    if any(isinstance(value, str) for value in cells.values()):
        return from_values([cells.get(row) for row in range(rows)]).dictionary_encode()
    values = np.full(rows, absent)
    values[list(cells)] = list(cells.values())
    return from_numpy(values)


def _features(line: str) -> Iterator[tuple[Key, Any]]:
    for section in line.split("|")[1:]:
        words = section.split()
        space, _, weight = (words.pop(0) if section[:1].strip() else "").partition(":")
        scale = float(weight or 1)
        for at, word in enumerate(words):
            name, colon, value = word.partition(":")
            if not colon and "=" in name.strip("="):
                name, _, category = name.partition("=")
                yield (space, name), category
            else:
                yield (space, name or f"{space}{at}"), scale * float(value) if colon else scale


def _label(line: str) -> tuple[Label | None, list[int]]:
    """The logged action, if the line has one, and the other actions that it lists."""
    head = line.partition("|")[0]
    words = head.split()
    if words and (words[-1].startswith("'") or ("|" in line and not head[-1].isspace() and ":" not in words[-1])):
        words.pop()  # a tag
    parts = [word.split(":") for word in words]
    logged = [(int(part[0]), float(part[1]), float(part[2])) for part in parts if len(part) == 3]
    if len(logged) > 1 or any(len(part) not in (1, 3) for part in parts) or "|" not in line:
        raise ValueError("expected one action:cost:probability, then | and the features")
    if logged and not 0 <= logged[0][0] < 2**31:
        raise ValueError("the action is out of range")
    return logged[0] if logged else None, [int(part[0]) for part in parts if len(part) == 1]


def _at(line: Line, name: str, parse: Any) -> Any:
    try:
        return parse(line[1])
    except ValueError as error:
        raise InputError(f"Cannot read line {line[0]} of {name} ({line[1][:60].strip()!r}): {error}.") from error


def _add_single(events: _Events, line: Line) -> None:
    label, listed = _at(line, events.name, _label)
    if label is None:
        events.skipped += 1
    else:
        events.add(label, _at(line, events.name, lambda text: list(_features(text))), listed)


def _add_multiline(events: _Events, lines: list[Line]) -> None:
    """The labelled line's position is the action; the number in its label means nothing."""
    shared = lines.pop(0) if _is_shared(lines[0]) else (0, "")
    labels = [(at, label) for at, line in enumerate(lines, 1) if (label := _at(line, events.name, _label)[0])]
    if len(labels) > 1:
        raise InputError(
            f"The event at line {lines[0][0]} of {events.name} has several labels. Is a blank line missing?"
        )
    if not labels:
        events.skipped += 1
        return
    action, (_, cost, probability) = labels[0]
    features = _at(shared, events.name, lambda text: list(_features(text)))
    offer = [text.partition("|")[2].strip() for _, text in lines]
    events.add((action, cost, probability), features, range(1, len(lines) + 1), offer)


def _is_shared(line: Line) -> bool:
    return line[1].lstrip().startswith("shared")


def _groups(text: TextIO) -> Iterator[Iterator[Line]]:
    runs = itertools.groupby(enumerate(text, 1), key=lambda line: bool(line[1].strip()))
    return (lines for filled, lines in runs if filled)


def _is_multiline(text: TextIO) -> bool:
    """cb_adf has shared lines, or several blocks of lines with at most one label in each."""
    groups = [list(itertools.islice(lines, limits.ACTIONS)) for lines in itertools.islice(_groups(text), 20)]
    text.seek(0)
    labelled = [[line for _, line in lines if ":" in line.partition("|")[0]] for lines in groups]
    one_each = all(len(lines) <= 1 for lines in labelled) and all(len(lines) > 1 for lines in groups)
    return one_each or any(_is_shared(lines[0]) for lines in groups)


def read_text(text: TextIO, name: str) -> Source:
    events, multiline = _Events(name), _is_multiline(text)
    for lines in _groups(text):
        if multiline:
            _add_multiline(events, list(lines))
        else:
            for line in lines:
                _add_single(events, line)
    return events.source()


def _shared_features(context: dict[str, Any]) -> Iterator[tuple[Key, Any]]:
    """Keys that start with an underscore, such as _multi, describe the actions or nothing."""
    for path, value in leaves({key: value for key, value in context.items() if not key.startswith("_")}):
        parts = path.split(".")
        if value is not None and not any(part.startswith("_") for part in parts):
            split = max(at for at, part in enumerate(parts) if at == 0 or not part.isdigit())
            key = (".".join(parts[:split]), ".".join(parts[split:]))
            yield key, value if isinstance(value, str) else float(value)


def _add_decision(events: _Events, record: dict[str, Any]) -> None:
    ranked, context = [int(action) for action in record.get("a", ())], record.get("c", {})
    action = int(record["_label_Action"]) if "_label_Action" in record else int(record["_labelIndex"]) + 1
    if "_labelIndex" in record and record["_labelIndex"] + 1 != action:
        raise ValueError("_label_Action, which counts from 1, and _labelIndex, which counts from 0, disagree")
    if not 0 < action < 2**31 or not math.isclose(record.get("pdrop", 0), events.dropped):
        raise ValueError("the action is out of range, or pdrop differs between events")
    row = len(events.labels)
    offer = [*(item.get("_tag") for item in context.get("_multi", ())), *sorted(ranked)]
    label = (action, float(record["_label_cost"]), float(record["_label_probability"]))
    events.add(label, _shared_features(context), ranked, offer)
    for key in ("Timestamp", "EventId"):
        if key in record:
            events.extras[key][row] = str(record[key])


def read_dsjson(text: TextIO, name: str) -> Source:
    events = _Events(name)
    for number, record in objects(text, name):
        if record.get("_skipLearn") or not any(key.startswith("_label") for key in record):
            events.skipped += 1
            continue
        if not events.labels:
            events.dropped = record.get("pdrop", 0)
        try:
            _add_decision(events, record)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"Line {number} of {name} is not a DSJSON decision: {problem}.") from error
    return events.source()
