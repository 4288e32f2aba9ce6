"""Shares, as people type them."""

import re


def parse_share(text: str) -> float | None:
    """None for anything but a number, a percentage or a fraction.

    >>> [parse_share(text) for text in ("0.25", "0,25", "25%", "1/4", "half")]
    [0.25, 0.25, 0.25, 0.25, None]
    """
    above, _, below = text.replace(",", ".").replace("%", "/100").partition("/")
    try:
        return float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        return None


def parse_shares(text: str) -> dict[str, float] | None:
    """None for anything but LABEL=SHARE pairs, with commas between them and each label once.

    >>> parse_shares("mail=94%, none=0,06")
    {'mail': 0.94, 'none': 0.06}
    """
    shares: dict[str, float] = {}
    for pair in re.split(r"[,;](?=[^=,;]*=)", text):
        label, _, typed = pair.rpartition("=")
        share = parse_share(typed)
        if not label.strip() or label.strip() in shares or share is None:
            return None
        shares[label.strip()] = share
    return shares
