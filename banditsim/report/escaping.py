"""Keeping users' text as text."""

import re

# Control characters, line separators, marks that reorder the text after them, and what UTF-8 or XML cannot hold.
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey. Line breaks stay."""
    return _CONTROL.sub(lambda match: repr(match.group())[1:-1], text)


def one_line(label: object) -> str:
    """A label with its line breaks spelled out too, so that it cannot pass for two rows."""
    return printable(str(label)).replace("\n", "\\n")
