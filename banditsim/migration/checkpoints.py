"""Checkpoints of versions 1 and 2, converted on opening."""

from typing import Any

from banditsim.storage import Arrays


def upgraded(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    return header, arrays
