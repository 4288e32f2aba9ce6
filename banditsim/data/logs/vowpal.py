"""Vowpal Wabbit's single-action logs as tables: cb and cb_adf text, JSON and DSJSON. Outcomes are costs."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa

from banditsim import limits
from banditsim.data.features import Context, Feature, from_records
from banditsim.data.labels import merge_spellings
from banditsim.data.logs.log_format import AVAILABLE, PROBABILITY
from banditsim.data.tables.arrow import Source, from_numpy, from_values
from banditsim.data.tables.jsonlines import objects
from banditsim.errors import InputError

Name = tuple[str, str]  # a feature's namespace, and its name there
Features = Iterable[tuple[Name, float | str]]
Cells = dict[int, Any]  # by row

_MOST_FEATURES = 500
_CACHED_LINES = 10_000  # the same labels and items come back in event after event
_OTHER_TEXT = {"ccb": "conditional contextual bandit (CCB)", "slates": "slates", "ca": "continuous actions"}
_OTHER_LINE = re.compile(r"\s*(?:(ccb|slates)\s+(?:shared|action|slot)\b|(ca)\s+\S+:)")
_LIKE_NUMBER = re.compile(r"$|[+-]?(\.?\d|inf(inity)?$)|nan$", re.ASCII | re.IGNORECASE)
_BAR_IN_VALUE = re.compile(r":(?![+-]?(\.?\d|inf)|nan)[^\s|]*\|\S*", re.IGNORECASE)  # text runs to the next space
_DSJSON_KEYS = {"a", "c", "p", "o", "pdrop", "Timestamp", "Version", "EventId", "VWState", "DeferredAction"}


class _Label(NamedTuple):
    action: int | str
    cost: float
    probability: float


class _Item(NamedTuple):
    """One line of a multi-line event, or one object of `_multi`."""

    tag: str
    features: tuple[tuple[Name, float | str], ...]

    @classmethod
    def of(cls, tag: str, features: Features) -> "_Item":
        return cls(tag, tuple(sorted(features, key=lambda pair: (pair[0], str(pair[1])))))


class _Columns:
    """Features are kept sparse, since a log of words has far more of them than can be used."""

    def __init__(self) -> None:
        self._cells: dict[Name, Cells] = defaultdict(dict)
        self._more: dict[Name, list[tuple[int, float | str]]] = defaultdict(list)  # a second value in one row

    def add(self, row: int, features: Features) -> None:
        for name, value in features:
            if row in (cells := self._cells[name]):
                self._more[name].append((row, value))
            else:
                cells[row] = value

    def named(self, reserved: Sequence[str] = ()) -> dict[str, Cells]:
        """The commonest first. A feature is categorical only if no row gives it two values or a number."""
        columns: dict[Name, Cells] = defaultdict(dict)
        for (space, name), cells in self._cells.items():
            more = self._more.get((space, name), [])
            if not more and len(set(map(type, cells.values()))) == 1 and (space, name) not in columns:
                columns[space, name] = cells
                continue
            for row, value in (*cells.items(), *more):
                column = columns[space, f"{name}={value}" if isinstance(value, str) else name]
                column[row] = column.get(row, 0.0) + (1.0 if isinstance(value, str) else value)
        uses = Counter([*(name for _, name in columns), *reserved])
        ranked = sorted(columns.items(), key=lambda pair: -len(pair[1]))
        return {
            name if uses[name] == 1 and name.strip() else f"{space}^{name}": cells for (space, name), cells in ranked
        }


def _is_usable(cells: Cells, rows: int) -> bool:
    categories = len({value for value in cells.values() if isinstance(value, str)})
    return categories <= min(limits.CATEGORIES, max(limits.ALL_DISTINCT_LABELS, rows // 2))


def _dense(cells: Cells, rows: int, absent: float) -> pa.Array:
    if isinstance(next(iter(cells.values())), str):
        return from_values([cells.get(row) for row in range(rows)]).dictionary_encode()
    values = np.full(rows, absent)
    values[list(cells)] = list(cells.values())
    return from_numpy(values)


class _Actions(NamedTuple):
    labels: Sequence[Any]
    offers: list[list[int]]  # for each distinct offer, the action in each of its places
    features: Context | None = None
    note: str | None = None


def _by_tag(item: _Item) -> Hashable:
    return item.tag or None


def _by_words(item: _Item) -> Hashable:
    """Without its numbers, such as a price or a score, which may change from event to event."""
    return tuple((name, value if isinstance(value, str) else 1.0) for name, value in item.features)


def _by_features(item: _Item) -> Hashable:
    return tuple(pair for pair in item.features if pair[1] != 0)


def _identify(items: Sequence[_Item], offers: Sequence[Sequence[int]], counts: Sequence[int]) -> _Actions:
    """An item is known by the first of its tag, its words and all its features that tells apart those of each event.

    If items keep their places, the actions are those places, counted from 1 as Vowpal Wabbit counts them.
    """
    lines = sum(len(offer) * count for offer, count in zip(offers, counts, strict=True))
    places = range(1, max(map(len, offers)) + 1)
    by_place = [list(range(len(offer))) for offer in offers]
    for identity in (_by_tag, _by_words, _by_features):
        keys, codes = list(map(identity, items)), dict[tuple[Any, int], int]()
        if None in keys:
            continue
        coded = [[codes.setdefault(key, len(codes)) for key in _numbered(keys[at] for at in offer)] for offer in offers]
        if identity is not _by_features and any(copy for _, copy in codes):
            continue
        if coded == by_place:
            return _Actions(places, coded, _action_features(items, offers, coded))
        recur = len(codes) <= max(0.9 * lines, limits.ALL_DISTINCT_LABELS if identity is _by_words else 0)
        if recur and len(codes) <= limits.ACTIONS:
            names = [key for key, _ in codes] if identity is _by_tag else _item_names([key for key, _ in codes])
            return _Actions(_distinct_labels(names), coded, _action_features(items, offers, coded))
    note = "The items on offer are too many, or differ too much, to be told apart. An action is a position in the list."
    return _Actions(places, by_place, None, note)


def _numbered(keys: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    """Each key, and how often it came before."""
    seen = Counter[Any]()
    for key in keys:
        yield key, seen[key]
        seen[key] += 1


def _item_names(keys: Sequence[Any]) -> list[str]:
    """The value of one feature that tells all items apart, or else the features that not all of them have."""
    for name, _ in keys[0]:
        values = [dict(key).get(name) for key in keys]
        if all(isinstance(value, str) and value.strip() for value in values) and len(set(values)) == len(keys):
            return list(map(str, values))
    common = set.intersection(*map(set, keys))

    def spelled(name: Name, value: float | str) -> str:
        return f"{name[1]}={value}" if isinstance(value, str) else name[1] if value == 1 else f"{name[1]}:{value:.12g}"

    return [" ".join(spelled(*pair) for pair in key if pair not in common) or "item" for key in keys]


def _distinct_labels(names: Sequence[str]) -> list[str]:
    codes = merge_spellings(np.arange(len(names), dtype=np.int32), names)[0].tolist()
    return [
        name.strip() + f" #{copy + 1}" * bool(copy) for name, (_, copy) in zip(names, _numbered(codes), strict=True)
    ]


def _action_features(
    items: Sequence[_Item], offers: Sequence[Sequence[int]], coded: Sequence[Sequence[int]]
) -> Context | None:
    """The features that no action ever changes."""
    versions: dict[int, set[int]] = defaultdict(set)
    for offer, actions in zip(offers, coded, strict=True):
        for at, action in zip(offer, actions, strict=True):
            versions[action].add(at)
    columns = _Columns()
    for at, item in enumerate(items):
        columns.add(at, item.features)
    features, records = [], [dict[str, Any]() for _ in versions]
    for name, cells in itertools.islice(columns.named().items(), _MOST_FEATURES):
        is_text = isinstance(next(iter(cells.values())), str)
        values = [
            {cells.get(at, None if is_text else 0.0) for at in versions[action]} for action in range(len(records))
        ]
        if all(len(found) == 1 for found in values):
            features.append(Feature(name, tuple(dict.fromkeys(cells.values())) if is_text else None))
            for record, found in zip(records, values, strict=True):
                record[name] = found.pop()
    return from_records(features, records) if features else None


class _Events:
    def __init__(self, name: str) -> None:
        self.name, self.skipped = name, 0
        self.context = _Columns()
        self.extras: dict[str, Cells] = defaultdict(dict)
        self._items: dict[Any, int] = {}  # an `_Item`, or the number or name of an action that has no line
        self._offers: dict[tuple[int, ...], int] = {}
        self._rows: list[tuple[int, int, float, float]] = []  # offer, place in it, cost, probability
        self._rankings: dict[int, tuple[Sequence[int], Sequence[float] | None]] = {}

    def code(self, item: _Item | int | str) -> int:
        return self._items.setdefault(item, len(self._items))

    def add(self, offer: Iterable[int], place: int, label: _Label, context: Features) -> int:
        row = len(self._rows)
        self.context.add(row, context)
        codes = tuple(offer)
        if not 0 <= place < len(codes):
            raise ValueError("the action is not one of those on offer")
        self._rows.append((self._offers.setdefault(codes, len(self._offers)), place, label.cost, label.probability))
        return row

    def rank(self, row: int, places: Sequence[int], probabilities: Sequence[float] | None) -> None:
        """Only these places of the row's offer could be chosen."""
        self._rankings[row] = places, probabilities

    def _actions(self, counts: Sequence[int]) -> _Actions:
        items, offers = list(self._items), list(self._offers)
        described = [item for item in items if isinstance(item, _Item)]
        if len(described) == len(items):
            return _identify(items, offers, counts)
        if described:
            raise InputError(f"Some events of {self.name} list their actions' features, and others do not.")
        labels = sorted(items) if all(isinstance(item, int) for item in items) else sorted(map(str, items))
        codes = {str(label): code for code, label in enumerate(labels)}
        return _Actions(labels, [[codes[str(items[at])] for at in offer] for offer in offers])

    def _tables(self, actions: _Actions, offer_index: Any, chosen: Any, logged: Any) -> dict[str, Any]:
        """What was on offer, unless everything always was; and each action's probability, if every event has them."""
        shape = len(self._rows), len(actions.labels)
        numbered = not isinstance(next(iter(self._items)), _Item)
        masks = np.zeros((len(actions.offers), shape[1]), bool)
        for mask, offer in zip(masks, actions.offers, strict=True):
            mask[slice(None) if numbered and len(offer) == 1 else offer] = True  # a lone label bars nothing
        if masks.all() and not self._rankings:
            return {}
        limits.check_limit(f"Cells of {self.name}", shape[0] * shape[1], 4 * limits.MODEL_CELLS, "Use fewer events.")
        available = masks[offer_index]
        known = sum(chances is not None for _, chances in self._rankings.values()) == shape[0]
        table = np.zeros(shape if known else (0, 0))
        for row, (places, chances) in self._rankings.items():
            offer = actions.offers[offer_index[row]]
            ranked = [offer[place] for place in places]
            available[row] = False
            available[row, ranked] = True
            if known:
                table[row, ranked] = chances
        tables: dict[str, Any] = {} if available.all() else {AVAILABLE: available}
        if known and np.abs([table[np.arange(shape[0]), chosen] - logged, table.sum(axis=1) - 1]).max() < 0.005:
            tables[PROBABILITY] = table
        return tables

    def source(self) -> Source:
        rows = len(self._rows)
        if not rows:
            raise InputError(f"{self.name} has no example with an action:cost:probability label, and a space after it.")
        offer_index, _, cost, probability = map(np.array, zip(*self._rows, strict=True))
        actions = self._actions(np.bincount(offer_index).tolist())
        limits.check_limit(f"Actions in {self.name}", len(actions.labels), limits.ACTIONS, "Group similar actions.")
        chosen = np.array([actions.offers[offer][place] for offer, place, _, _ in self._rows])
        columns: dict[str, Callable[[], pa.Array]] = {
            "action": lambda: from_values(list(actions.labels)).take(from_numpy(chosen)),
            "cost": partial(from_numpy, cost),
            "propensity": partial(from_numpy, probability),
        }
        for prefix, table in self._tables(actions, offer_index, chosen, probability).items():
            columns |= {
                f"{prefix}{label}": partial(from_numpy, table[:, at]) for at, label in enumerate(actions.labels)
            }
        weights = self.extras.pop("_weight", {})
        if is_weighted := len({weights.get(row, 1.0) for row in range(rows)}) > 1:
            columns["_weight"] = partial(_dense, weights, rows, 1.0)
        columns |= {name: partial(_dense, cells, rows, np.nan) for name, cells in self.extras.items()}
        features = self.context.named(list(columns))
        columns |= {name: partial(_dense, cells, rows, 0.0) for name, cells in features.items()}
        usable = [name for name, cells in features.items() if _is_usable(cells, rows)]
        context = usable[: min(_MOST_FEATURES, max(10, limits.MODEL_CELLS // rows))]
        builders = list(columns.values())

        def fetch(places: Sequence[int]) -> list[pa.ChunkedArray]:
            cells = len(places) * rows
            limits.check_limit(f"Cells of {self.name}", cells, 4 * limits.MODEL_CELLS, "Name fewer features.")
            return [pa.chunked_array([builders[place]()]) for place in places]

        notes = [
            self.skipped
            and f"{self.skipped:,} events of {self.name} have no label or are marked as skipped, and are left out.",
            actions.note,
            len(context) < len(features)
            and f"The default context is the {len(context):,} commonest of {len(features):,} features in {self.name}.",
        ]
        return Source(
            list(columns),
            fetch,
            rows,
            context=context,
            actions=actions.labels,
            action_features=actions.features,
            weight="_weight" if is_weighted else None,
            notes=tuple(note for note in notes if isinstance(note, str)),
        )


def _other_kind(name: str, kind: str) -> InputError:
    return InputError(
        f"{name} is a Vowpal Wabbit log of {_OTHER_TEXT[kind]}. Only logs with one action out of a list for each "
        "event can be read: cb, cb_adf, and their JSON and DSJSON."
    )


def _number(text: str) -> float:
    try:
        return float(text.replace("_", " "))  # Python alone allows 1_000
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None


def _text_features(text: str) -> Iterator[tuple[Name, float | str]]:
    """From what follows a line's first bar."""
    if ": " in text or ":\t" in text:
        text = re.sub(r":[ \t]+", ":", text)
    if "|" in text:
        text = _BAR_IN_VALUE.sub(lambda match: match[0].replace("|", "\0"), text)
    for section in text.split("|"):
        words = section.replace("\0", "|").split()
        space, colon, weight = (words.pop(0) if section[:1].strip() else "").partition(":")
        scale, nameless = _number(weight) if colon else 1.0, itertools.count()
        for word in words:
            name, colon, value = word.partition(":")
            if not colon:
                key, _, category = name.partition("=")
                yield ((space, key), category) if key and category else ((space, name), scale)
            elif _LIKE_NUMBER.match(value):
                number = 0.0 if value.lower() == "nan" else _number(value)
                yield (space, name or f"{space}{next(nameless)}"), scale * number
            else:
                yield ((space, name), value) if name else ((space, value), 1.0)


def _head(line: str) -> tuple[list[str], str]:
    """The words of a line's label, and its tag: a last word that touches the bar or starts with an apostrophe."""
    head = line.partition("|")[0].split("\t", 1)[-1]
    words = head.split()
    has_tag = words and (words[-1].startswith("'") or not head[-1].isspace())
    return (words[:-1], words[-1].removeprefix("'")) if has_tag else (words, "")


def _text_label(words: Sequence[str]) -> tuple[_Label | None, list[int | str]]:
    """The logged action, if there is one, and all the actions that are listed."""
    parts = [word.split(":") for word in words]
    listed: list[int | str] = [int(name) if name.isascii() and name.isdigit() else name for name, *_ in parts]
    figures = [list(map(_number, part[1:])) for part in parts]
    priced = [_Label(action, *pair) for action, pair in zip(listed, figures, strict=True) if len(pair) == 2]
    logged = [label for label in priced if label.probability] or priced
    if len(logged) > 1 or any(len(pair) > 2 for pair in figures) or (any(figures) and not logged) or "" in listed:
        raise ValueError("expected one action:cost:probability, then | and the features")
    if any(isinstance(action, int) and action >= 2**32 for action in listed):
        raise ValueError("the action is out of range")
    return logged[0] if logged else None, list(dict.fromkeys(listed))


def _is_multiline(text: TextIO) -> bool:
    """cb_adf has shared lines, or blocks of several lines with at most one label in each."""
    lines = labels = blocks = 0
    for line in text:
        words = _head(line)[0]
        if _is_shared(line):
            return True
        lines, labels = (lines + 1, labels + any(":" in word for word in words)) if line.strip() else (0, 0)
        blocks += lines == 2
        if blocks > 20:
            break
        if labels > 1 or len(words) > 1:
            return False
    return blocks > 0


@lru_cache(_CACHED_LINES)
def _single_label(head: str) -> tuple[_Label | None, list[int | str]]:
    return _text_label(_head(head)[0])


@lru_cache(_CACHED_LINES)
def _item_line(line: str) -> tuple[_Item, _Label | None]:
    words, tag = _head(line)
    return _Item.of(tag, _text_features(line.partition("|")[2])), _text_label(words)[0]


def _is_shared(line: str) -> bool:
    return "shared" in line and line.partition("|")[0].split()[:1] == ["shared"]


class _TextReader:
    def __init__(self, name: str) -> None:
        self.events = _Events(name)
        self._lines: list[tuple[_Item, _Label | None]] = []
        self._shared: list[tuple[Name, float | str]] | None = None

    def single(self, line: str) -> None:
        label, listed = _single_label(line.partition("|")[0])
        if label is None:
            self.events.skipped += 1
        else:
            offer = map(self.events.code, listed)
            self.events.add(offer, listed.index(label.action), label, _text_features(line.partition("|")[2]))

    def multiple(self, line: str) -> None:
        """The labelled line's position is the action; the number or name in its label means nothing."""
        if _is_shared(line):
            if self._lines or self._shared is not None:
                raise ValueError("a shared line must start its event (is a blank line missing?)")
            self._shared = list(_text_features(line.partition("|")[2]))
            return
        item, label = _item_line(line)
        if label and any(earlier for _, earlier in self._lines):
            raise ValueError("its event has several labels (is a blank line missing?)")
        self._lines.append((item, label))

    def end_event(self) -> None:
        labelled = [(at, label) for at, (_, label) in enumerate(self._lines) if label]
        if labelled:
            self.events.add((self.events.code(item) for item, _ in self._lines), *labelled[0], self._shared or ())
        self.events.skipped += not labelled and (bool(self._lines) or self._shared is not None)
        self._lines, self._shared = [], None


def read_text(text: TextIO, name: str) -> Source:
    reader = _TextReader(name)
    read = reader.multiple if _is_multiline(text) else reader.single
    text.seek(0)
    for number, line in enumerate(text, 1):
        if not line.strip():
            reader.end_event()
            continue
        if other := _OTHER_LINE.match(line):
            raise _other_kind(name, other[1] or other[2])
        try:
            if "|" not in line:
                raise ValueError("it has no | before its features")
            read(line)
        except ValueError as error:
            raise InputError(f"Cannot read line {number} of {name} ({line[:60].strip()!r}): {error}.") from error
    reader.end_event()
    return reader.events.source()


def _json_features(record: dict[str, Any], space: str = "") -> Iterator[tuple[Name, float | str]]:
    """The key of an object or a list is a namespace. Keys that start with an underscore are not features."""
    for key, value in record.items():
        if key == "_text":
            yield from (((space, word), 1.0) for word in value.split())
        elif key.startswith("_") or value is None:
            continue
        elif isinstance(value, dict):
            yield from _json_features(value, key)
        elif isinstance(value, list):
            for at, entry in enumerate(value):
                yield from _json_features(entry if isinstance(entry, dict) else {f"{key}.{at}": entry}, key)
        else:
            yield (space, key), value if isinstance(value, str) else float(value)


def _json_label(record: dict[str, Any]) -> tuple[_Label | None, list[int | str]]:
    given = record.get("_label")
    if isinstance(given, str):
        return _text_label(given.split())
    spread = {key.removeprefix("_label_"): value for key, value in record.items() if key.startswith("_label_")}
    fields = {key.lower(): value for key, value in (given or spread).items()}
    if not fields:
        return None, []
    action = int(fields.get("action", record.get("_labelIndex", -1) + 1))
    if not 0 <= action < 2**32:
        raise ValueError("the action is out of range")
    return _Label(action, float(fields["cost"]), float(fields["probability"])), [action]


def _add_json(events: _Events, record: dict[str, Any]) -> None:
    keys = {key for key in record if not key.startswith("_")}
    is_dsjson = isinstance(record.get("c"), dict) and (
        "_multi" in record["c"] or keys <= _DSJSON_KEYS or "EventId" in keys
    )
    is_dsjson |= (
        "_multi" not in record
        and isinstance(record.get("a"), list)
        and keys <= _DSJSON_KEYS
        and "_labelIndex" in record
    )
    context = record.get("c", {}) if is_dsjson else record
    if "_label_ca" in record or "_slots" in context or "_outcomes" in record:
        is_slates = any("_slot_id" in item for item in context.get("_multi", ()))
        raise _other_kind(events.name, "ca" if "_label_ca" in record else "slates" if is_slates else "ccb")
    items = context.get("_multi", ())
    label, offer = _json_label(record)
    place = (
        None
        if label is None
        else int(record.get("_labelIndex", label.action - 1 if isinstance(label.action, int) else 0))
    )
    for at, item in enumerate(items):
        if own := _json_label(item)[0]:
            if label is not None:
                raise ValueError("it has several labels")
            label, place = own, at
    if label is None or place is None or record.get("_skipLearn"):
        events.skipped += 1
        return
    if is_dsjson and "_label_Action" in record and place + 1 != label.action:
        raise ValueError("_label_Action, which counts from 1, and _labelIndex, which counts from 0, disagree")
    ranked = [int(action) for action in record.get("a", ())] if is_dsjson else []
    if ranked and (place + 1 not in ranked or len(set(ranked)) < len(ranked) or min(ranked) < 1):
        raise ValueError("a must list each action on offer once, the logged one among them")
    places = [action - 1 for action in ranked]
    lines: list[Any] = [_Item.of(str(item.get("_tag") or ""), _json_features(item)) for item in items]
    if lines:
        lines += [_Item("", ())] * min(max(ranked, default=0) - len(lines), limits.ACTIONS + 1)
        if max(ranked, default=0) > len(lines):
            raise ValueError("a lists an action that is out of range")
    else:
        lines = [*ranked] or offer
        place, places = lines.index(label.action), list(range(len(ranked)))
    row = events.add(map(events.code, lines), place, label, _json_features(context))
    if is_dsjson:
        _add_dsjson_fields(events, row, record, places)


def _add_dsjson_fields(events: _Events, row: int, record: dict[str, Any], places: Sequence[int]) -> None:
    chances = [float(chance) for chance in record.get("p", ())]
    if places:
        events.rank(row, places, chances if len(chances) == len(places) else None)
    if dropped := float(record.get("pdrop", 0)):  # the share of such events that the service did not log
        if not 0 < dropped < 1:
            raise ValueError("pdrop must be at least 0 and below 1")
        events.extras["_weight"][row] = 1 / (1 - dropped)
    for key in ("Timestamp", "EventId"):
        if key in record:
            events.extras[key][row] = str(record[key])


def read_json(text: TextIO, name: str) -> Source:
    events = _Events(name)
    for number, record in objects(text, name):
        try:
            _add_json(events, record)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            problem = f"its label has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"Line {number} of {name} is not a Vowpal Wabbit event: {problem}.") from error
    return events.source()
