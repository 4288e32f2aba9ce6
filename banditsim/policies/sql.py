"""A tree as a SQL expression that decides as `predict` does, whatever types a database gives its columns."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from banditsim.data.features import Feature
from banditsim.data.labels import match_labels
from banditsim.policies.nodes import Leaf, Node, SplitRule, features_of
from banditsim.policies.rules import INDENT, number_text

_PLAIN_DIGITS = 15
_FLAGS = ("yes", "true", "1", "1.0", "no", "false", "0", "0.0")


def _string(text: Any) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def _number(number: float) -> str:
    """Some engines read a plain literal as a decimal and round it differently; an exponent makes it a double."""
    written = number_text(number)
    return f"{written}e0" if len(written) > _PLAIN_DIGITS and "e" not in written else written


def _name(feature: Feature) -> str:
    return feature.column or feature.name


def _column(feature: Feature) -> str:
    return '"' + _name(feature).replace('"', '""') + '"'


def _as_text(feature: Feature) -> str:
    """Enums, UUIDs, dates and booleans have no TRIM of their own."""
    return f"TRIM(CAST({_column(feature)} AS VARCHAR))"


def _is_among(feature: Feature, categories: Sequence[str], chosen: Sequence[int]) -> str:
    """A database may hold a category in another case, or as a number or a boolean."""
    names = [categories[at] for at in chosen]
    whole = [int(name) for name in names if name.isdecimal()]
    others = [*map(str, whole), *(f"{number}.0" for number in whole)]
    others += _FLAGS if any(name.lower() in _FLAGS and name.isalpha() for name in names) else ()
    names += [other for other, at in zip(others, match_labels(categories, others), strict=True) if at in chosen]
    if len({category.lower() for category in categories}) < len(categories):
        return f"{_as_text(feature)} IN ({', '.join(map(_string, dict.fromkeys(names)))})"
    # SQLite lowers only ASCII, so other text is left to the engine on both sides.
    lowered = (_string(name.lower()) if name.isascii() else f"LOWER({_string(name)})" for name in names)
    return f"LOWER({_as_text(feature)}) IN ({', '.join(dict.fromkeys(lowered))})"


def _condition(rule: SplitRule, feature: Feature) -> str:
    tests = []
    if rule.at_most is not None:
        tests.append(f"{_column(feature)} <= {_number(rule.at_most)}")
    if rule.categories and feature.categories is not None:
        tests.append(_is_among(feature, feature.categories, rule.categories))
    if rule.missing:
        blank = "IN ('', 'nan', 'NaN')" if feature.categories is None else "= ''"
        tests.append(f"{_column(feature)} IS NULL OR {_as_text(feature)} {blank}")
    return " OR ".join(tests)


def _absent_columns(features: Sequence[Feature]) -> list[str]:
    """SQLite takes a quoted name that is no column for a string, and would send every row to ELSE."""
    tests = [
        f"CAST({_column(feature)} AS VARCHAR) = {_string(_name(feature))}"
        for feature in features
        if match_labels(feature.categories or (), [feature.name])[0] < 0
    ]
    return [f"WHEN {' OR '.join(tests)} THEN NULL /* no such column, in SQLite */"] if tests else []


def case_expression(root: Node, features: Sequence[Feature], actions: Sequence[Any]) -> str:
    numeric = all(isinstance(label, Real) and not isinstance(label, bool) for label in actions)

    def expression(node: Node, margin: str, first: Sequence[str] = ()) -> str:
        if isinstance(node, Leaf):
            return str(actions[node.action]) if numeric else _string(actions[node.action])
        inside = margin + INDENT
        when = f"WHEN {_condition(node.rule, features[node.rule.feature])} THEN {expression(node.yes, inside)}"
        return f"\n{inside}".join(["CASE", *first, when, f"ELSE {expression(node.no, inside)}"]) + f"\n{margin}END"

    return expression(root, "", _absent_columns([features[at] for at in sorted(set(features_of(root)))]))
