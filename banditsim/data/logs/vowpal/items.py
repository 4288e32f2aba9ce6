"""Which lines of different events are about the same item, and what to call it."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from banditsim import limits
from banditsim.data.labels import merge_spellings
from banditsim.data.logs.vowpal.features import Features, Name

_RECURRING = 0.9  # items come back if there are at most this many for each line


class Line(NamedTuple):
    """One action's line in a multi-line event, or one object of `_multi`."""

    tag: str
    features: tuple[tuple[Name, float | str], ...]

    @classmethod
    def of(cls, tag: str, features: Features) -> "Line":
        return cls(tag, tuple(sorted(features, key=lambda pair: (pair[0], str(pair[1])))))


class Actions(NamedTuple):
    labels: Sequence[Any]
    offers: list[list[int]]  # for each distinct offer, the action in each of its places
    note: str | None = None


def _by_tag(line: Line) -> Hashable:
    return line.tag or None


def _by_words(line: Line) -> Hashable:
    """Without its numbers, such as a price or a score, which may change from event to event."""
    return tuple((name, value if isinstance(value, str) else 1.0) for name, value in line.features)


def _by_features(line: Line) -> Hashable:
    return tuple((name, value) for name, value in line.features if value != 0)


def identify(lines: Sequence[Line], offers: Sequence[Sequence[int]], counts: Sequence[int]) -> Actions:
    """An item is known by the first of its tag, its words and all its features that tells apart those of each event.

    If items keep their places, the actions are those places, counted from 1 as Vowpal Wabbit counts them. `offers`
    hold positions in `lines`, and `counts` say how many events made each offer.
    """
    total_lines = sum(len(offer) * count for offer, count in zip(offers, counts, strict=True))
    places = range(1, max(map(len, offers)) + 1)
    by_place = [list(range(len(offer))) for offer in offers]
    for identity in (_by_tag, _by_words, _by_features):
        keys = list(map(identity, lines))
        if None in keys:
            continue
        codes: dict[tuple[Any, int], int] = {}
        coded = [[codes.setdefault(key, len(codes)) for key in _numbered(keys[at] for at in offer)] for offer in offers]
        has_twins = any(copies_before for _, copies_before in codes)
        if has_twins and identity is not _by_features:
            continue
        if coded == by_place:
            return Actions(places, coded)
        # Numbers that hardly recur are measurements, and name no item.
        if identity is _by_features and len(codes) > min(_RECURRING * total_lines, limits.ACTIONS):
            continue
        distinct = [key for key, _ in codes]
        return Actions(_distinct_labels(distinct if identity is _by_tag else _item_names(distinct)), coded)
    note = "The items on offer have no tag or word that tells them apart. An action is a position in the list."
    return Actions(places, by_place, note)


def _numbered(keys: Iterable[Any]) -> Iterator[tuple[Any, int]]:
    """Each key, and how often it came before."""
    seen = Counter[Any]()
    for key in keys:
        yield key, seen[key]
        seen[key] += 1


def _spelled(name: Name, value: float | str) -> str:
    _, word = name
    if isinstance(value, str):
        return f"{word}={value}"
    return word if value == 1 else f"{word}:{value:.12g}"


def _item_names(keys: Sequence[Any]) -> list[str]:
    """The value of one feature that tells all items apart, or else the features that not all of them have."""
    for name, _ in keys[0]:
        values = [dict(key).get(name) for key in keys]
        if all(isinstance(value, str) and value.strip() for value in values) and len(set(values)) == len(keys):
            return list(map(str, values))
    common = set.intersection(*map(set, keys))
    return [" ".join(_spelled(*pair) for pair in key if pair not in common) or "item" for key in keys]


def _distinct_labels(names: Sequence[str]) -> list[str]:
    """Names that would be taken for one label get a number."""
    codes, _ = merge_spellings(np.arange(len(names), dtype=np.int32), names, keep_order=True)
    return [
        f"{name.strip()} #{copies_before + 1}" if copies_before else name.strip()
        for name, (_, copies_before) in zip(names, _numbered(codes.tolist()), strict=True)
    ]
