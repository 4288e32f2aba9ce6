"""Labels that get codes in the order of their first appearance: units, items, and a feature's categories."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

NewLabels = dict["CodeBook", dict[Hashable, tuple[int, Any]]]  # for each book: the code and label of each new key


class CodeBook:
    """A call that may yet be refused only notes its new labels. They join the book when the call is applied.

    `key` is equal for the spellings of one label.

    >>> book, new = CodeBook("unit", str.strip, ["ann"]), {}
    >>> [book.code(label, new) for label in ("bo", " ann", "bo")], book.labels
    ([1, 0, 1], ['ann'])
    """

    def __init__(self, name: str, key: Callable[[Any], Hashable], labels: Iterable[Any] = ()) -> None:
        self.name = name
        self.labels: list[Any] = []
        self.codes: dict[Any, int] = {}  # by label, and by key where that differs
        self._key = key
        self.extend(0, list(labels))

    def __len__(self) -> int:
        return len(self.labels)

    def find(self, label: Any) -> int | None:
        code = self.codes.get(label)
        return self.codes.get(self._key(label)) if code is None else code

    def code(self, label: Any, new: NewLabels) -> int:
        """The label's code, or the one that it will have."""
        key = self._key(label)
        code = self.codes.get(label if label in self.codes else key)
        if code is not None:
            return code
        own = new.setdefault(self, {})
        return own.setdefault(key, (len(self.labels) + len(own), label))[0]

    def extend(self, first: int, labels: Sequence[Any]) -> None:
        """Give these labels the codes from `first` on. It is safe to repeat."""
        if first > len(self.labels):
            raise ValueError(f"a label of {self.name} is out of place")
        self.labels[first:] = labels
        for code, label in enumerate(labels, first):
            self.codes.setdefault(self._key(label), code)
            self.codes[label] = code

    def codes_of(self, labels: Iterable[Any]) -> list[int]:
        """Codes for labels that join at once."""
        new: NewLabels = {}
        codes = [self.codes[label] if label in self.codes else self.code(label, new) for label in labels]
        self.extend(len(self), [label for _, label in new.get(self, {}).values()])
        return codes


def labels_by_name(new: NewLabels) -> dict[str, tuple[int, list[Any]]]:
    """For the name of each book that has new labels: the first new code, and the labels from there on."""
    named = {}
    for book, own in new.items():
        named[book.name] = (len(book.labels), [label for _, label in own.values()])
    return named
