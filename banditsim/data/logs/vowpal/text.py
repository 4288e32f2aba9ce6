"""Vowpal Wabbit's text formats: cb, with a line for each event, and cb_adf, with a block of lines."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TextIO

from banditsim.data.logs.vowpal.events import Events, Label, other_kind
from banditsim.data.logs.vowpal.features import Name
from banditsim.data.logs.vowpal.items import Line
from banditsim.data.tables.arrow import Source
from banditsim.errors import InputError

_CACHED_LINES = 10_000  # the same labels and items come back in event after event
_TELLING_BLOCKS = 20  # of several lines with one label at most, which show that a file is cb_adf
_OTHER_LINE = re.compile(r"\s*(?:(ccb|slates)\s+(?:shared|action|slot)\b|(ca)\s+\S+:)")
_LIKE_NUMBER = re.compile(r"$|[+-]?(\.?\d|inf(inity)?$)|nan$", re.ASCII | re.IGNORECASE)
_BAR_IN_VALUE = re.compile(r":(?![+-]?(\.?\d|inf)|nan)[^\s|]*\|\S*", re.IGNORECASE)  # text runs to the next space


def _number(text: str) -> float:
    try:
        return float(text.replace("_", " "))  # Python alone allows 1_000
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None


def _text_features(line: str) -> Iterator[tuple[Name, float | str]]:
    """From what follows the line's first bar."""
    _, _, text = line.partition("|")
    if ": " in text or ":\t" in text:
        text = re.sub(r":[ \t]+", ":", text)
    if "|" in text:
        text = _BAR_IN_VALUE.sub(lambda match: match[0].replace("|", "\0"), text)
    for section in text.split("|"):
        words = section.replace("\0", "|").split()
        space, colon, weight = (words.pop(0) if section[:1].strip() else "").partition(":")
        scale = _number(weight) if colon else 1.0
        nameless = itertools.count()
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


def text_label(words: Sequence[str]) -> tuple[Label | None, list[int | str]]:
    """The logged action, if there is one, and all the actions that are listed."""
    parts = [word.split(":") for word in words]
    listed: list[int | str] = [int(name) if name.isascii() and name.isdigit() else name for name, *_ in parts]
    figures = [list(map(_number, part[1:])) for part in parts]
    priced = [Label(action, *pair) for action, pair in zip(listed, figures, strict=True) if len(pair) == 2]
    logged = [label for label in priced if label.probability] or priced
    if len(logged) > 1 or any(len(pair) > 2 for pair in figures) or (any(figures) and not logged) or "" in listed:
        raise ValueError("expected one action:cost:probability, then | and the features")
    if any(isinstance(action, int) and action >= 2**32 for action in listed):
        raise ValueError("the action is out of range")
    return logged[0] if logged else None, list(dict.fromkeys(listed))


def _is_multiline(text: TextIO) -> bool:
    """cb_adf has shared lines, or blocks of several lines with at most one label in each."""
    blocks = 0
    lines = 0  # of the current block
    labels = 0
    for line in text:
        if _is_shared(line):
            return True
        if not line.strip():
            lines = labels = 0
            continue
        words, _ = _head(line)
        lines += 1
        labels += any(":" in word for word in words)
        blocks += lines == 2
        if blocks > _TELLING_BLOCKS:
            break
        if labels > 1 or len(words) > 1:
            return False
    return blocks > 0


@lru_cache(_CACHED_LINES)
def _single_label(head: str) -> tuple[Label | None, list[int | str]]:
    words, _ = _head(head)
    return text_label(words)


@lru_cache(_CACHED_LINES)
def _item_line(line: str) -> tuple[Line, Label | None]:
    words, tag = _head(line)
    label, _ = text_label(words)
    return Line.of(tag, _text_features(line)), label


def _is_shared(line: str) -> bool:
    return "shared" in line and line.partition("|")[0].split()[:1] == ["shared"]


class _TextReader:
    def __init__(self, name: str) -> None:
        self.events = Events(name)
        self._lines: list[tuple[Line, Label | None]] = []
        self._shared: list[tuple[Name, float | str]] | None = None

    def single(self, line: str) -> None:
        label, listed = _single_label(line.partition("|")[0])
        if label is None:
            self.events.skipped += 1
        else:
            self.events.add(listed, listed.index(label.action), label, _text_features(line))

    def multiple(self, line: str) -> None:
        """The labelled line's position is the action; the number or name in its label means nothing."""
        if _is_shared(line):
            if self._lines or self._shared is not None:
                raise ValueError("a shared line must start its event (is a blank line missing?)")
            self._shared = list(_text_features(line))
            return
        item, label = _item_line(line)
        if label and any(earlier for _, earlier in self._lines):
            raise ValueError("its event has several labels (is a blank line missing?)")
        self._lines.append((item, label))

    def end_event(self) -> None:
        labelled = [(place, label) for place, (_, label) in enumerate(self._lines) if label]
        if labelled:
            place, label = labelled[0]
            self.events.add((line for line, _ in self._lines), place, label, self._shared or ())
        elif self._lines or self._shared is not None:
            self.events.skipped += 1
        self._lines = []
        self._shared = None


def read_text(text: TextIO, name: str) -> Source:
    reader = _TextReader(name)
    read = reader.multiple if _is_multiline(text) else reader.single
    text.seek(0)
    for number, line in enumerate(text, 1):
        if not line.strip():
            reader.end_event()
            continue
        if other := _OTHER_LINE.match(line):
            raise other_kind(name, other[1] or other[2])
        try:
            if "|" not in line:
                raise ValueError("it has no | before its features")
            read(line)
        except ValueError as error:
            raise InputError(f"Cannot read line {number} of {name} ({line[:60].strip()!r}): {error}.") from error
    reader.end_event()
    return reader.events.source()
