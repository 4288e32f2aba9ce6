"""What the reward models of a version 2 checkpoint had learnt, as today's models restore it.

Then, every listed category had a column, nothing detected changes, and actions with features had a hybrid linear model
with sums for each action. The present layouts that are repeated here are those of `banditsim.models`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.structs import within

Array = NDArray[Any]
Arrays = dict[str, Array]

_RIDGE_CATEGORIES = 50
_CANDIDATE_CATEGORIES = 8
_SOURCES = 4_096
_ITEM = 1
_FIRST_FEATURE = 2
_NUMBER = -1
_SPARE = -2
_SAMPLE = 16


def upgrade_model(stored: Mapping[str, Array], blank: Mapping[str, Array], spec: Any, catalogue: Any = None) -> Arrays:
    """The arrays for `RewardModel.restore`, from the checkpoint's `model.*` or `ordered.*` without that prefix.

    `blank` is what `stored()` gives for the new model, which has the `ModelSpec` `spec` and has learnt nothing.
    `catalogue` is the table of the actions' features, a row for each, if they have any.
    """
    noise, lowest, highest, updates = stored["port"]
    upgraded = dict(stored)
    if "linear.port" in blank and "flexible.errors" in blank:
        upgraded = _flexible(stored, blank, spec, catalogue)
    elif "context.axes" in blank:
        upgraded = {**blank, **_candidates(stored, blank, spec, np.asarray(catalogue))}
    elif "ridge.root" in blank:
        upgraded = {**blank, **stored, **_ridge(stored, blank, spec)}
    return upgraded | {"port": np.array([updates, noise, lowest, highest, 0, 0])}


def _prefixed(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    return {f"{prefix}.{name}": np.asarray(array) for name, array in arrays.items()}


@dataclass
class _Columns:
    """The encoded columns of version 2, and where each went once only the first categories kept a column."""

    feature: Array  # each old column's feature; -1 for the intercept
    code: Array  # its category, _NUMBER, or _SPARE, which the intercept has too
    new: Array  # the new column that takes its rows
    is_kept: Array  # whether that is the same column, and not the spare one of its feature

    @classmethod
    def of(cls, features: Sequence[Any], has_missing: Sequence[bool], most: int) -> "_Columns":
        columns = [(-1, _SPARE)]
        for place, (feature, gaps) in enumerate(zip(features, has_missing, strict=True)):
            codes = [_NUMBER] if feature.categories is None else list(range(len(feature.categories)))
            spare = [_SPARE] if gaps or feature.categories is not None else []
            columns += [(place, code) for code in codes + spare]
        feature_of, code_of = np.array(columns).T
        is_kept = code_of < most
        return cls(feature_of, code_of, np.cumsum(is_kept) - is_kept, is_kept)

    @property
    def folding(self) -> Array:
        """Old columns by new ones: an old row times this is the new row."""
        return np.eye(self.is_kept.sum())[self.new]

    @property
    def numbers(self) -> Array:
        return np.flatnonzero(self.code == _NUMBER)

    @property
    def keys(self) -> Array:
        """Each column as a term of an effect."""
        return np.where(self.feature < 0, 0, self.code.clip(0) * _SOURCES + _FIRST_FEATURE + self.feature)

    def by_feature(self, cells: Array, others: Array) -> Array:
        """An entry for each feature: a number's from the cell of its column, and a category's from `others`."""
        entries = np.array(others)
        entries[self.feature[self.numbers]] = cells[self.numbers]
        return entries


def _ranges(blank: Arrays, columns: _Columns, anchor: Array, anchored: Array, ends: Array, rows: int) -> Arrays:
    """`ends` has each column's lowest and highest value, measured from its anchor."""
    is_open = blank["sampled"] < _SAMPLE
    low = np.where(is_open, anchor + columns.by_feature(ends[0], anchor), blank["low"])
    high = np.where(is_open, anchor + columns.by_feature(ends[1], anchor), blank["high"])
    sampled = np.where(~is_open | ((high > low) & (rows >= _SAMPLE)), _SAMPLE, anchored)
    return {"anchor": anchor, "low": low, "high": high, "sampled": sampled, "sample": blank["sample"] + anchor[:, None]}


def _effects(blank: Arrays, left: Array, right: Array, counts: Array, values: Array, rows: int) -> Arrays:
    """Entries whose shrunk means are `values`."""
    penalties = blank["penalties"][left % _SOURCES, right % _SOURCES]
    totals = np.column_stack([counts, values * (counts + penalties)])
    return {"keys": np.column_stack([left, right]), "totals": totals, "estimated_rows": np.asarray(rows)}


def _ridge(stored: Mapping[str, Array], blank: Mapping[str, Array], spec: Any) -> Arrays:
    old = within("ridge", stored)
    columns = _Columns.of(spec.features, spec.has_missing, _RIDGE_CATEGORIES)
    rows = int(old["count"])
    ends = np.array([old["low"][1:], old["high"][1:]])
    ranges = _ranges(within("ridge.ranges", blank), columns, old["anchor"], old["anchored"], ends, rows)
    upgraded = _prefixed("ridge.ranges", ranges)
    upgraded |= _prefixed("ridge.forgetting", {"rows": rows, "faded_at": old["refitted_at"]})
    return upgraded if columns.is_kept.all() else upgraded | _fold_ridge(old, blank, columns, spec.ridge)


def _fold_ridge(old: Arrays, blank: Mapping[str, Array], columns: _Columns, penalty: float) -> Arrays:
    """A category that loses its column gets an effect: its coefficient less that of the spare column."""
    folding = columns.folding
    kept = columns.is_kept
    old_width, width = folding.shape
    coefficients = old["root"][:, :, 0]
    grams = old["sums"][:, :, 1 : 1 + old_width]
    effects = coefficients - coefficients[:, kept] @ folding.T
    explained = np.einsum("ajk,ak->aj", grams, effects)
    sums, root = np.zeros((2, *blank["ridge.sums"].shape))
    sums[:, :, 0] = (old["sums"][:, :, 0] - explained) @ folding
    sums[:, :, 1 : 1 + width] = folding.T @ grams @ folding

    centre = old["centre"] @ folding
    scale = old["scale"][kept]
    prior = penalty * (np.outer(centre, centre) + np.diag(np.append(0, np.where(scale > 0, scale, 1)[1:] ** 2)))
    inverse_roots = np.linalg.inv(np.linalg.cholesky(sums[:, :, 1 : 1 + width] + prior))
    root[:, :, 0] = coefficients[:, kept]
    root[:, :, 1 : 1 + width] = inverse_roots.swapaxes(1, 2) * (scale > 0)[:, None]
    squares = old["squares"] - ((2 * old["sums"][:, :, 0] - explained) * effects).sum(axis=1)

    counts = np.einsum("ajj->aj", grams)
    action, column = np.nonzero((counts > 0) & ~kept)
    entries = columns.keys[column], action * _SOURCES, counts[action, column], effects[action, column]
    ridge = {"root": root, "sums": sums, "squares": squares, "centre": centre, "scale": scale}
    return (
        _prefixed("ridge", ridge)
        | _prefixed("coverage", within("coverage", blank))
        | _prefixed("effects", _effects(within("effects", blank), *entries, rows=int(old["count"])))
    )


def _encoded(columns: _Columns, cells: Array, anchor: Array) -> Array:
    """Rows of cells in the old columns."""
    table = np.ones((len(cells), len(columns.code)))
    for column, (feature, code) in enumerate(zip(columns.feature, columns.code, strict=True)):
        if code >= 0:
            table[:, column] = cells[:, feature] == code
        elif code == _NUMBER:
            table[:, column] = np.nan_to_num(cells[:, feature] - anchor[feature])
        elif feature >= 0 and columns.code[column - 1] == _NUMBER and columns.feature[column - 1] == feature:
            table[:, column] = np.isnan(cells[:, feature])
        elif feature >= 0:
            table[:, column] = ~np.isin(cells[:, feature], columns.code[columns.feature == feature][:-1])
    return table


def _hybrid_coefficients(old: Mapping[str, Array]) -> tuple[Array, Array]:
    """Each action's coefficients of the old columns: the part that follows from its features, and the whole."""
    passed = np.einsum("ajk,ak->aj", old["own_covariance"], old["own_penalty"] * old["shared_mean"])
    plain = np.array([old["shared_mean"], old["own_mean"] + passed]) * old["inverse_scale"]
    plain[:, :, 0] += old["level"] - plain @ old["centre"]
    return plain[0], plain[1]


def _candidates(old: Mapping[str, Array], blank: Mapping[str, Array], spec: Any, catalogue: Array) -> Arrays:
    """What an item's features explain of its coefficients stays shared, and the rest becomes its effects."""
    rows = int(old["count"])
    if rows == 0:
        return {}
    left = _Columns.of(spec.features, spec.has_missing, _CANDIDATE_CATEGORIES)
    right = _Columns.of(spec.candidate_features, spec.candidate_has_missing, _CANDIDATE_CATEGORIES)
    lowest = np.nan_to_num(np.fmin.reduce(catalogue))
    highest = np.nan_to_num(np.fmax.reduce(catalogue))
    anchor = np.where([feature.categories is None for feature in spec.candidate_features], lowest, 0.0)
    items = _encoded(right, catalogue, anchor) @ right.folding
    lengths = np.where(np.ptp(items, axis=0) > 0, np.ptp(items, axis=0), 1.0)

    shared, whole = _hybrid_coefficients(old)
    weights = np.linalg.lstsq(items / lengths, shared[:, left.is_kept])[0].T / lengths
    own, effects = _item_effects(old, within("effects", blank), left, whole - items @ weights.T @ left.folding.T)
    grams = left.folding.T @ old["grams"] @ left.folding
    gram = np.einsum("ajk,al,am->jlkm", grams, items, items, optimize=True).reshape(weights.size, weights.size)
    moments = (old["moments"] - np.einsum("ajk,ak->aj", old["grams"], own)) @ left.folding

    context_ends = old["centre"] + np.outer([-3, 3], _inverse(old["inverse_scale"]))  # its ranges were not kept
    context = _factor(within("context", blank), left, old["anchor"], old["anchored"], context_ends, rows)
    context["side.centre"] = left.by_feature(old["centre"], blank["context.side.centre"])
    context["side.inverse_scale"] = left.by_feature(old["inverse_scale"], blank["context.side.inverse_scale"])
    item_ends = np.outer([0, 1], np.append(highest - lowest, 0)[right.feature])
    is_known = np.count_nonzero(~np.isnan(catalogue), axis=0) > 0
    candidate = _factor(within("candidate", blank), right, anchor, np.where(is_known, 1, 0), item_ends, _SAMPLE)
    upgraded = {  # `solved_at` stays 0, so that the model is soon solved from its sums
        "forgetting.rows": rows,
        "forgetting.faded_at": old["solved_at"],
        "absorbed": rows,
        "next_absorb": rows + 1,
        "reward_anchor": old["reward_anchor"],
        "group_variances": np.array([len(items.T), len(weights), weights.size]) / old["penalties"][0],
        "gram": gram,
        "moments": (moments.T @ items).ravel(),
        "means": weights,
        "solved_means": weights,
        "variances": _inverse(gram.diagonal()).reshape(weights.shape),
    }
    parts = _prefixed("context", context) | _prefixed("candidate", candidate) | _prefixed("effects", effects)
    return {name: np.asarray(array) for name, array in upgraded.items()} | parts


def _inverse(numbers: Array) -> Array:
    """0 for 0."""
    return 1 / np.where(numbers > 0, numbers, np.inf)


def _factor(blank: Arrays, columns: _Columns, anchor: Array, anchored: Array, ends: Array, rows: int) -> Arrays:
    """One side of the products, whose axes are its plain columns."""
    ranges = _ranges(within("ranges", blank), columns, anchor, anchored, ends, rows)
    width = columns.is_kept.sum()
    side = {"side.low": ranges["low"], "side.high": ranges["high"]}
    return side | _prefixed("ranges", ranges) | {"columns": np.arange(width), "axes": np.eye(width)}


def _item_effects(old: Mapping[str, Array], blank: Arrays, columns: _Columns, rest: Array) -> tuple[Array, Arrays]:
    """Each item's own coefficients as effects, and as much of them as the effects hold.

    A missing cell has no effect. So a category's is measured from that of the spare column, and a missing number's is
    left to the shared coefficients.
    """
    rest = rest.copy()
    numbers = columns.numbers
    is_spare = (columns.code == _SPARE) & (columns.feature >= 0)
    for spare in np.flatnonzero(is_spare & ~np.isin(columns.feature, columns.feature[numbers])):
        baseline = rest[:, [spare]]
        rest[:, :1] += baseline
        rest[:, columns.feature == columns.feature[spare]] -= baseline
    rest[:, is_spare] = 0.0

    # The effects read standardised numbers.
    centre = old["centre"][numbers]
    inverse_scale = old["inverse_scale"][numbers]
    values = rest.copy()
    values[:, 0] += rest[:, numbers] @ centre
    values[:, numbers] *= _inverse(inverse_scale)
    counts = np.einsum("ajj->aj", old["grams"]).copy()
    counts[:, numbers] += centre * (centre * counts[:, :1] - 2 * old["grams"][:, 0, numbers])
    counts[:, numbers] *= np.square(inverse_scale)
    item, column = np.nonzero(values)
    entries = columns.keys[column], item * _SOURCES + _ITEM, counts[item, column].clip(1), values[item, column]
    return rest, _effects(blank, *entries, rows=int(old["count"]))


def _candidate_rows(old: Mapping[str, Array], rows: Array, spec: Any, catalogue: Array) -> Array:
    """The kept rows with one action, their item's features, the linear member's mean, and its error for a reward."""
    linear = within("linear", old)
    items = rows[:, 0].astype(np.intp)
    columns = _Columns.of(spec.features, spec.has_missing, _CANDIDATE_CATEGORIES)
    _, coefficients = _hybrid_coefficients(linear)
    means = (_encoded(columns, old["rows"][:, 5:], linear["anchor"]) * coefficients[items]).sum(axis=1)
    return np.column_stack([np.zeros(len(rows)), rows[:, 1] - means, rows[:, 2:], catalogue[items], means])


def _flexible(old: Mapping[str, Array], blank: Mapping[str, Array], spec: Any, catalogue: Any) -> Arrays:
    """A row was its action, reward, error, priority and number, then its context."""
    linear = upgrade_model(within("linear", old), within("linear", blank), spec, catalogue)
    half_life = spec.half_life or np.inf
    rows = np.insert(old["rows"], 5, old["rows"][:, 4] / half_life, axis=1)
    forgetting = "ridge.forgetting" if catalogue is None else "forgetting"
    linear[f"{forgetting}.clock"] = linear["effects.clock"] = linear[f"{forgetting}.faded_at"] / half_life
    names = ("shares", "errors", "scored", "count", "next_event", "used", "behind", "switched")
    upgraded = {**blank, **_prefixed("flexible", {name: old[name] for name in names}), **_prefixed("linear", linear)}
    if catalogue is not None:  # the trees and the kernel read other columns now, so the next row starts a refit
        rows = _candidate_rows(old, rows, spec, np.asarray(catalogue))
        restart = _prefixed("flexible", {"behind": 0, "switched": 0, "next_event": old["count"] + 1})
        return upgraded | restart | {"rows": rows, "start": np.maximum(old["count"] + 1, blank["start"])}
    upgraded |= {"rows": rows, "start": old["start"]} | _prefixed("fit", within("fit", old))
    if "flight.rows" in old:
        categories = old["flight.categories"]
        flight = {
            "rows": old["flight.rows"],
            "actions": old["flight.action_categories"][0],
            "is_category": categories >= 0,
            "ends": np.outer([-np.inf, np.inf], np.ones(len(categories))),
            "gap": int(min(old["start"] / 2, 65_536, max(half_life, 20))),
        }
        upgraded |= _prefixed("flight", flight)
    return upgraded
