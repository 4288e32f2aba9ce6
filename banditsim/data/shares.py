"""A share, as people type it."""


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
