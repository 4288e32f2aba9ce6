"""Journals of versions 1 and 2, converted on opening."""

from collections.abc import Iterator
from typing import Any


def upgraded_calls(version: int, calls: Iterator[Any], live: Any) -> Iterator[Any]:
    return calls
