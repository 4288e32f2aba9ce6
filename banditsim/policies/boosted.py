"""The flexible model's means and greedy policy: a weighted average of a linear model, boosted trees and a kernel."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from banditsim.data.candidates import EMPTY
from banditsim.data.features import Context
from banditsim.jit import vectors as v
from banditsim.jit.compile import inner, kernel
from banditsim.jit.structs import Cube, Floats, IntegerMatrix, Integers, Matrix, Struct, struct
from banditsim.policies.base import Labels
from banditsim.policies.candidates import CandidateLinearPolicy, CandidatePolicy
from banditsim.policies.linear import GreedyPolicy, LinearPolicy

Singles = Annotated[NDArray[np.float32], np.float32, 1]
SingleMatrix = Annotated[NDArray[np.float32], np.float32, 2]

LINEAR, TREES, KERNEL = range(3)  # the members
NUMBER = -1
MISSING = -2  # what an input is, if not the indicator of a category


@struct
class Inputs(Struct):
    """The columns that the trees and the kernel read, each made from one feature."""

    feature: Integers
    category: Integers
    knots: Matrix  # a number is interpolated from its rising knots to `levels`, and is 0 when missing
    levels: Matrix


@struct
class Ensemble(Struct):
    """Trees and kernel predict (reward - offset) / scale. `_SHAPES` has the size of each array."""

    derived = ("corrects_linear", "centre_counts", "row", "point", "similarity", "members")

    inputs: Inputs
    offset: float
    scale: float
    low: float  # each member is kept within the rewards seen
    high: float
    shares: Floats

    outputs: int  # tree t belongs to action t % outputs; with 1, all actions share trees that read `action_inputs`
    exclusive: int  # the sums are log-odds, of actions of which exactly one pays
    base: float
    roots: Integers  # here and in `children`, ~n is leaf n
    columns: Integers
    thresholds: Floats
    children: IntegerMatrix
    leaves: Floats
    action_inputs: SingleMatrix

    projection: SingleMatrix  # from inputs to the space in which distances are measured
    centres: SingleMatrix
    owners: Integers  # each centre's action. It counts for another action by `correlation`
    correlation: float
    weights: Floats
    intercept: float

    corrects_linear: int  # trees and kernel predict the linear model's error, and no member is kept within a range
    centre_counts: Integers  # an action with no centre, such as a new one, is left to the linear model
    row: Singles  # the inputs of the context in hand, then those of an action
    point: Singles
    similarity: Singles
    members: Matrix  # each member's mean for each action


_SHAPES: dict[str, tuple[Any, ...]] = {
    "inputs.feature": (np.int64, "inputs"),
    "inputs.category": (np.int64, "inputs"),
    "inputs.knots": (np.float64, "inputs", "knots"),
    "inputs.levels": (np.float64, "inputs", "knots"),
    "shares": (np.float64, "members"),
    "roots": (np.int64, "trees"),
    "columns": (np.int64, "nodes"),
    "thresholds": (np.float64, "nodes"),
    "children": (np.int64, "sides", "nodes"),
    "leaves": (np.float64, "leaves"),
    "action_inputs": (np.float32, "actions", "action inputs"),
    "projection": (np.float32, "inputs", "directions"),
    "centres": (np.float32, "directions", "centres"),
    "owners": (np.int64, "centres"),
    "weights": (np.float64, "centres"),
    **dict.fromkeys(("outputs", "exclusive"), (np.int64,)),
    **dict.fromkeys(("offset", "scale", "low", "high", "base", "correlation", "intercept"), (np.float64,)),
}


def check_within(name: str, indices: Any, first: int, stop: int) -> None:
    if not np.all((first <= indices) & (indices < stop)):
        raise ValueError(f"{name} points outside its table")


def new_ensemble(arrays: Mapping[str, Any], actions: int, features: int, corrects_linear: bool = False) -> Ensemble:
    """Copy an ensemble from its `state`. Compiled code checks no index, so anything amiss is a ValueError here."""
    sizes = {"actions": actions, "members": 3, "sides": 2}
    parts = {}
    for name, (dtype, *axes) in _SHAPES.items():
        part = np.array(arrays[name], dtype=dtype, order="C")
        parts[name] = part
        expected = tuple(sizes.setdefault(axis, size) for axis, size in zip(axes, part.shape, strict=False))
        if part.ndim != len(axes) or part.shape != expected or not np.isfinite(part).all():
            raise ValueError(f"{name} has the wrong shape, or a number that is not finite")
    width = sizes["inputs"] + sizes["action inputs"]
    children = parts["children"]
    check_within("inputs.feature", parts["inputs.feature"], 0, features)
    check_within("columns", parts["columns"], 0, width)
    check_within("owners", parts["owners"], 0, actions)
    check_within("outputs", parts["outputs"], 1, actions + 1)
    check_within("roots", parts["roots"], -sizes["leaves"], sizes["nodes"])
    check_within("children", children, -sizes["leaves"], sizes["nodes"])
    if sizes["knots"] < 2 or ((children >= 0) & (children <= np.arange(sizes["nodes"]))).any():
        raise ValueError("its trees or knots are out of order")
    inputs = Inputs(**{name: parts.pop(f"inputs.{name}") for name in ("feature", "category", "knots", "levels")})
    return Ensemble(
        inputs=inputs,
        **{name: part if part.ndim else part.item() for name, part in parts.items()},
        corrects_linear=corrects_linear,
        centre_counts=np.bincount(parts["owners"], minlength=actions),
        row=np.zeros(width, dtype=np.float32),
        point=np.zeros(sizes["directions"], dtype=np.float32),
        similarity=np.zeros(sizes["centres"], dtype=np.float32),
        members=np.zeros((3, actions)),
    )


@inner()
def read_inputs(inputs: Inputs, cells: Floats, out: Singles) -> None:
    knots = inputs.knots
    levels = inputs.levels
    for column in range(len(inputs.feature)):
        cell = cells[inputs.feature[column]]
        category = inputs.category[column]
        value = 0.0
        if category != NUMBER:
            value = 1.0 if (cell != cell if category == MISSING else cell == category) else 0.0
        elif cell == cell:
            below = 0
            for knot in range(1, knots.shape[1] - 1):
                below += knots[column, knot] < cell
            gap = knots[column, below + 1] - knots[column, below]
            along = min(max((cell - knots[column, below]) / gap, 0.0), 1.0) if gap > 0 else 0.0
            value = levels[column, below] + along * (levels[column, below + 1] - levels[column, below])
        out[column] = value


@inner(forceinline=True)
def leaf_of(ensemble: Ensemble, tree: int) -> int:
    node = ensemble.roots[tree]
    while node >= 0:
        at = np.uint64(node)
        right = ensemble.row[np.uint64(ensemble.columns[at])] > ensemble.thresholds[at]
        node = ensemble.children[np.uint64(right), at]
    return ~node


@inner(forceinline=True)
def read_action(ensemble: Ensemble, action: int) -> None:
    for column in range(ensemble.action_inputs.shape[1]):
        ensemble.row[len(ensemble.inputs.feature) + column] = ensemble.action_inputs[action, column]


@inner()
def _tree_means(ensemble: Ensemble, allowed: Integers) -> None:
    means = ensemble.members[TREES]
    outputs = ensemble.outputs
    top = -math.inf
    for action in range(len(means) if outputs == 1 else outputs):
        if allowed[action] or ensemble.exclusive:
            read_action(ensemble, action)
            total = ensemble.base
            for tree in range(action % outputs, len(ensemble.roots), outputs):
                total += ensemble.leaves[leaf_of(ensemble, tree)]
            means[action] = total
            top = max(top, total)
    if ensemble.exclusive:
        total = 0.0
        for action in range(outputs):
            means[action] = math.exp(means[action] - top)
            total += means[action]
        for action in range(outputs):
            means[action] /= total


@inner(fastmath={"contract"})
def _squared_distances(point: Singles, centres: SingleMatrix, out: Singles) -> None:
    """A vector of centres at a time. The last vector overlaps the one before, so that no remainder is left."""
    last = len(out) - v.SINGLE_LANES
    for centre in range(len(out) if last < 0 else 0):
        out[centre] = 0
        for direction in range(len(point)):
            out[centre] += (point[direction] - centres[direction, centre]) ** 2
    for start in range(0, len(out) if last >= 0 else 0, v.SINGLE_LANES):
        first = min(start, last)
        squares = v.splat_single(0.0)
        for direction in range(len(point)):
            gaps = v.subtract(v.splat_single(point[direction]), v.load_singles(centres, (direction, first)))
            squares = v.multiply_add(gaps, gaps, squares)
        v.store(out, first, squares)


@inner(fastmath={"contract"})
def _kernel_means(ensemble: Ensemble) -> None:
    point = ensemble.point
    similarity = ensemble.similarity
    means = ensemble.members[KERNEL]
    for direction in range(len(point)):
        point[direction] = 0
    for column in range(len(ensemble.projection)):
        value = ensemble.row[column]
        for direction in range(len(point)):
            point[direction] += value * ensemble.projection[column, direction]
    _squared_distances(point, ensemble.centres, similarity)
    for centre in range(len(similarity)):
        near = np.float32(1) / (np.float32(1) + np.sqrt(similarity[centre]))
        similarity[centre] = near * (np.float32(2) - near)
    total = 0.0
    for action in range(len(means)):
        means[action] = 0.0
    for centre in range(len(similarity)):
        term = similarity[centre] * ensemble.weights[centre]
        means[np.uint64(ensemble.owners[centre])] += term
        total += term
    for action in range(len(means)):
        means[action] = ensemble.intercept + ensemble.correlation * total + (1 - ensemble.correlation) * means[action]


@inner()
def predict_members(ensemble: Ensemble, cells: Floats, allowed: Integers) -> None:
    """Fill in the means of the trees and of the kernel, in their own units."""
    read_inputs(ensemble.inputs, cells, ensemble.row)
    _tree_means(ensemble, allowed)
    _kernel_means(ensemble)


@inner(forceinline=True)
def member_mean(ensemble: Ensemble, member: int, action: int) -> float:
    """A member's mean as a reward."""
    mean = ensemble.members[LINEAR, action]
    if ensemble.corrects_linear:
        return mean if member == LINEAR else mean + ensemble.offset + ensemble.scale * ensemble.members[member, action]
    if member != LINEAR and ensemble.centre_counts[action]:
        mean = ensemble.offset + ensemble.scale * ensemble.members[member, action]
    return min(max(mean, ensemble.low), ensemble.high)


@inner(forceinline=True)
def stacked_mean(ensemble: Ensemble, action: int) -> float:
    mean = 0.0
    for member in range(len(ensemble.shares)):
        mean += ensemble.shares[member] * member_mean(ensemble, member, action)
    return mean


@kernel()
def _stack_rows(ensemble: Ensemble, rows: Matrix, allowed: Integers, means: Matrix) -> None:
    """Replace the linear model's means by the ensemble's."""
    for row in range(len(rows)):
        predict_members(ensemble, rows[row], allowed)
        for action in range(len(allowed)):
            ensemble.members[LINEAR, action] = means[row, action]
            means[row, action] = stacked_mean(ensemble, action)


def _ensemble_body(linear: GreedyPolicy, ensemble: Mapping[str, Any]) -> dict[str, Any]:
    return {"linear": linear.body(), "ensemble": {name: array.tolist() for name, array in ensemble.items()}}


class BoostedPolicy(GreedyPolicy):
    """Picks the action with the highest mean under `model="flexible"`. It predicts without LightGBM."""

    kind: ClassVar[str] = "boosted"

    def __init__(self, linear: LinearPolicy, ensemble: Mapping[str, Any]) -> None:
        self.actions = linear.actions
        self.features = linear.features
        self.linear = linear
        self._arrays = ensemble

    def means(self, context: Context) -> NDArray[np.float64]:
        ensemble = new_ensemble(self._arrays, len(self.actions), len(self.features))  # threads cannot share its scratch
        means = self.linear.means(context)
        _stack_rows(ensemble, context.values, np.ones(len(self.actions), dtype=np.int64), means)
        return means

    def body(self) -> dict[str, Any]:
        return _ensemble_body(self.linear, self._arrays)

    @classmethod
    def from_body(cls, body: dict[str, Any], labels: Labels) -> Self:
        ensemble = new_ensemble(body["ensemble"], len(labels.actions), len(labels.features))
        return cls(LinearPolicy.from_body(body["linear"], labels), ensemble.state())


class BoostedCandidatePolicy(CandidatePolicy):
    """The same among candidates. The ensemble has one action, and reads the context, a candidate and its mean."""

    kind: ClassVar[str] = "boosted-candidates"

    def __init__(self, linear: CandidateLinearPolicy, ensemble: Mapping[str, Any]) -> None:
        self.actions = linear.actions
        self.features = linear.features
        self.candidate_features = linear.candidate_features
        self.linear = linear
        self._arrays = ensemble

    def slot_means(self, contexts: Matrix, items: IntegerMatrix, candidates: Cube) -> Matrix:
        means = self.linear.slot_means(contexts, items, candidates)
        rows, slots = np.nonzero(items != EMPTY)
        stacked = means[rows, slots][:, None]
        cells = np.hstack([contexts[rows], candidates[rows, slots], stacked])
        ensemble = new_ensemble(self._arrays, 1, cells.shape[1], corrects_linear=True)
        _stack_rows(ensemble, cells, np.ones(1, dtype=np.int64), stacked)
        means[rows, slots] = stacked[:, 0]
        return means

    def body(self) -> dict[str, Any]:
        return _ensemble_body(self.linear, self._arrays)

    @classmethod
    def from_body(cls, body: dict[str, Any], labels: Labels) -> Self:
        linear = CandidateLinearPolicy.from_body(body["linear"], labels)
        cells = len(linear.features) + len(linear.candidate_features) + 1
        return cls(linear, new_ensemble(body["ensemble"], 1, cells).state())
