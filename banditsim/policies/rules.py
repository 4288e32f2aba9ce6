"""A tree in words. Thresholds are written in full, so the text decides exactly as the tree does."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Feature
from banditsim.policies.nodes import Leaf, Node, Path, SplitRule

INDENT = "    "


def number_text(number: float) -> str:
    return repr(float(number)).removesuffix(".0")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _word(label: Any) -> str:
    """Quoted only where it would break a line, vanish, or drive a terminal."""
    text = str(label)
    return text if text and text.isprintable() and text == text.strip() else _quoted(text)


def condition(rule: SplitRule, features: Sequence[Feature], answer: bool = True) -> str:
    """A rule as a statement, or its opposite."""
    feature = features[rule.feature]
    name = _word(feature.name)
    if rule.at_most is not None:
        test = f"{'<=' if answer else '>'} {number_text(rule.at_most)}"
    elif rule.categories and feature.categories is not None:
        names = ", ".join(_quoted(feature.categories[category]) for category in rule.categories)
        test = f"is {'' if answer else 'not '}{names if len(rule.categories) == 1 else f'in ({names})'}"
    else:
        return f"{name} is {'' if answer else 'not '}missing"
    return f"{name} {test}{' or missing' if rule.missing and answer else ''}"


def path_text(path: Path, features: Sequence[Feature], missing: NDArray[np.bool_]) -> str:
    """Who reaches a leaf. `missing` says which features have missing cells among its rows."""
    parts = {}
    for rule, answer in path:
        part = condition(rule, features, answer)
        if rule.at_most is None:
            parts[part] = part
        else:  # a later threshold on the same side of the same feature is the tighter one
            gap = " or missing" if missing[rule.feature] and not answer else ""
            parts[f"{rule.feature} {answer}"] = part + gap
    words = [f"({part})" if len(parts) > 1 and part.endswith(" or missing") else part for part in parts.values()]
    return " and ".join(words) or "everyone"


def text(node: Node, features: Sequence[Feature], actions: Sequence[Any], fallback: Sequence[Any]) -> str:
    def lines(node: Node) -> list[str]:
        if isinstance(node, Leaf):
            return [f"choose {_word(actions[node.action])}"]
        yes, no = ([INDENT + line for line in lines(side)] for side in (node.yes, node.no))
        return [f"if {condition(node.rule, features)}:", *yes, "else:", *no]

    last = [f"where that is not on offer, the first on offer of: {', '.join(map(_word, fallback))}"] if fallback else []
    return "\n".join(lines(node) + last)
