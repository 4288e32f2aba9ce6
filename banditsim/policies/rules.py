"""A tree in words and in SQL. Thresholds are written in full, so both forms decide exactly as the tree does."""

import json
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.data.features import Feature
from banditsim.policies.nodes import Leaf, Node, Path, Question

INDENT = "    "
PLAIN_DIGITS = 15
_FLAGS = (("yes", "true", "1"), ("no", "false", "0"))


def _number(number: float) -> str:
    return repr(float(number)).removesuffix(".0")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _word(label: Any) -> str:
    """Quoted only where it would break a line, vanish, or drive a terminal."""
    text = str(label)
    return text if text and text.isprintable() and text == text.strip() else _quoted(text)


def condition(question: Question, features: Sequence[Feature], answer: bool = True) -> str:
    """A question as a statement, or its opposite."""
    feature = features[question.feature]
    name = _word(feature.name)
    if question.at_most is not None:
        test = f"{'<=' if answer else '>'} {_number(question.at_most)}"
    elif question.category is not None and feature.categories is not None:
        test = f"{'is' if answer else 'is not'} {_quoted(feature.categories[question.category])}"
    else:
        return f"{name} is {'' if answer else 'not '}missing"
    return f"{name} {test}{' or missing' if question.missing and answer else ''}"


def path_text(path: Path, features: Sequence[Feature], gaps: NDArray[np.bool_]) -> str:
    """Who reaches a leaf. `gaps` says which features have missing cells among its rows."""
    parts = {}
    for question, answer in path:
        part = condition(question, features, answer)
        if question.at_most is None:
            parts[part] = part
        else:  # a later threshold on the same side of the same feature is the tighter one
            gap = " or missing" if gaps[question.feature] and not answer else ""
            parts[f"{question.feature} {answer}"] = part + gap
    words = [f"({part})" if len(parts) > 1 and part.endswith(" or missing") else part for part in parts.values()]
    return " and ".join(words) or "everyone"


def text(node: Node, features: Sequence[Feature], actions: Sequence[Any]) -> str:
    def lines(node: Node) -> list[str]:
        if isinstance(node, Leaf):
            return [f"choose {_word(actions[node.action])}"]
        yes, no = ([INDENT + line for line in lines(side)] for side in (node.yes, node.no))
        return [f"if {condition(node.question, features)}:", *yes, "else:", *no]

    return "\n".join(lines(node))


def _sql_text(text: Any) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def _sql_number(number: float) -> str:
    """Some engines read a plain literal as a decimal and round it differently; an exponent makes it a double."""
    written = _number(number)
    return f"{written}e0" if len(written) > PLAIN_DIGITS and "e" not in written else written


def _sql_is(column: str, category: str, categories: Sequence[str]) -> str:
    """A database may hold a yes-or-no column as words, as booleans, or as 0 and 1."""
    for alike in _FLAGS:
        if category.lower() in alike[:2] and sum(other.lower() in alike for other in categories) == 1:
            return f"LOWER(CAST({column} AS VARCHAR)) IN ({', '.join(map(_sql_text, alike))})"
    trimmed = f"TRIM({column})" if any(character.isalpha() for character in category) else column  # not for numbers
    return f"{trimmed} = {_sql_text(category)}"


def _sql_condition(question: Question, feature: Feature) -> str:
    column = '"' + feature.name.replace('"', '""') + '"'
    tests = []
    if question.at_most is not None:
        tests.append(f"{column} <= {_sql_number(question.at_most)}")
    if question.category is not None and feature.categories is not None:
        tests.append(_sql_is(column, feature.categories[question.category], feature.categories))
    if question.missing:
        blank = "" if feature.categories is None else f" OR TRIM(CAST({column} AS VARCHAR)) = ''"
        tests.append(f"{column} IS NULL{blank}")
    return " OR ".join(tests)


def sql(node: Node, features: Sequence[Feature], actions: Sequence[Any]) -> str:
    numeric = all(isinstance(label, Real) and not isinstance(label, bool) for label in actions)
    literal: Callable[[Any], str] = str if numeric else _sql_text

    def expression(node: Node, margin: str) -> str:
        if isinstance(node, Leaf):
            return literal(actions[node.action])
        inside = margin + INDENT
        return (
            f"CASE\n{inside}WHEN {_sql_condition(node.question, features[node.question.feature])} "
            f"THEN {expression(node.yes, inside)}\n{inside}ELSE {expression(node.no, inside)}\n{margin}END"
        )

    return expression(node, "")
