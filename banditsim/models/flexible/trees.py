"""The tree member: LightGBM (Ke et al., 2017) grows the trees, and their leaves go on learning a row at a time."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.compile import inner
from banditsim.jit.structs import Floats, Matrix
from banditsim.models.flexible.gaussian import Sample, Tick
from banditsim.policies.boosted import TREES, Ensemble, leaf_of, read_action
from banditsim.stats.boosting import load_lightgbm

ROUNDS = 20
_MOST_OUTPUTS = 32  # more actions than this share their trees
_RATE = 0.2
_EXCLUSIVE_RATE = 0.5
_PENALTY = 20.0  # rows' worth of shrinkage in a leaf, for each unit of the noise ratio
_LEAST_CURVATURE = 0.02
_SETTINGS = {
    "objective": "none",
    "num_leaves": 12,
    "min_data_in_leaf": 4,
    "min_data_in_bin": 1,
    "max_bin": 127,
    "bin_construct_sample_cnt": 4_096,
    "feature_fraction_bynode": 0.4,
    "feature_pre_filter": False,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
_FIELDS = ("split_feature", "threshold", "left_child", "right_child", "leaf_value", "leaf_weight")

Objective = Callable[[Matrix, Any], tuple[Matrix, Matrix]]


def _squared_error(sample: Sample, outputs: int) -> Objective:
    weights = (sample.actions[:, None] % outputs == np.arange(outputs)) * sample.weights[:, None]
    targets = sample.targets[:, None] - sample.mean
    if outputs == 1:
        weights = weights.ravel()
        targets = targets.ravel()
    return lambda sums, _: ((sums - targets) * weights, weights)


def _one_pays(sample: Sample, outputs: int) -> Objective:
    """The softmax likelihood. A reward names the action that pays; no reward rules out only the one taken."""
    taken = np.asfortranarray(sample.actions[:, None] == np.arange(outputs))
    possible = taken == (sample.targets[:, None] > 0)
    weights = sample.weights[:, None]

    def objective(sums: Matrix, _: Any) -> tuple[Matrix, Matrix]:
        odds = np.exp(sums - sums.max(axis=1, keepdims=True))
        chances = odds / odds.sum(axis=1, keepdims=True)
        known = odds * possible
        curvature = np.maximum(chances * (1 - chances), _LEAST_CURVATURE) * (outputs / (outputs - 1))
        return (chances - known / known.sum(axis=1, keepdims=True)) * weights, curvature * weights

    return objective


def tree_arrays(booster: Any) -> dict[str, NDArray[Any]]:
    """All trees as one table of nodes and one of leaves. The text form is read five times as fast as the JSON one."""
    text = booster.model_to_string()
    lines = {name: re.findall(rf"\n{name}=(.*)", text) for name in _FIELDS}
    table = {name: np.array(" ".join(found).split(), dtype=np.float64) for name, found in lines.items()}
    nodes = np.array([len(line.split()) for line in lines["threshold"]], dtype=np.int64)
    first_node = np.cumsum(nodes) - nodes
    first_leaf = first_node + np.arange(len(nodes))
    tree = np.repeat(np.arange(len(nodes)), nodes)
    children = np.array([table["left_child"], table["right_child"]])
    curvatures = np.zeros(len(table["leaf_value"]))
    for start, count, line in zip(first_leaf, nodes, lines["leaf_weight"], strict=True):
        curvatures[start : start + count + 1] = line.split() if count else np.inf
    return {
        "roots": np.where(nodes > 0, first_node, ~first_leaf),
        "columns": table["split_feature"],
        "thresholds": table["threshold"],
        "children": np.where(children < 0, children - first_leaf[tree], children + first_node[tree]),
        "leaves": table["leaf_value"],
        "curvatures": curvatures,
    }


def fit_trees(sample: Sample, kernel: dict[str, Any], action_inputs: NDArray[np.float32], tick: Tick) -> dict[str, Any]:
    """The trees' part of an `Ensemble`, and `curvatures`, which set how far a later row moves each leaf.

    The kernel's correlation says how actions relate. Those that rise and fall together share trees. Where one's gain
    is the others' loss and rewards take two values, exactly one pays.
    """
    shared = kernel["correlation"] > 0 or len(action_inputs) > _MOST_OUTPUTS
    outputs = 1 if shared else len(action_inputs)
    table = sample.inputs
    exclusive = outputs > 1 and kernel["correlation"] < 0 and bool(np.isin(sample.targets, (0, 1)).all())
    if shared:
        table = np.hstack([table, action_inputs[sample.actions]])
    penalty, rate = (1.0, _EXCLUSIVE_RATE) if exclusive else (_PENALTY * kernel["noise_ratio"], _RATE)
    settings = _SETTINGS | {"num_class": outputs, "learning_rate": rate, "lambda_l2": penalty}
    lightgbm = load_lightgbm()
    booster = lightgbm.Booster(settings, lightgbm.Dataset(table, sample.targets, params=settings))
    objective = (_one_pays if exclusive else _squared_error)(sample, outputs)
    for _ in range(ROUNDS):
        tick()
        booster.update(fobj=objective)
    arrays = tree_arrays(booster)
    return arrays | {
        "curvatures": arrays["curvatures"] + penalty,
        "outputs": outputs,
        "exclusive": exclusive,
        "base": 0.0 if exclusive else sample.mean,
        "action_inputs": action_inputs if shared else action_inputs[:, :0],
    }


@inner()
def _move_leaves(ensemble: Ensemble, curvatures: Floats, action: int, error: float, curvature: float) -> None:
    """A Newton step in each of an action's leaves, shared out among its trees."""
    read_action(ensemble, action)
    for tree in range(action % ensemble.outputs, len(ensemble.roots), ensemble.outputs):
        leaf = leaf_of(ensemble, tree)
        curvatures[leaf] += curvature
        ensemble.leaves[leaf] += _RATE * error / curvatures[leaf]


@inner()
def update_trees(ensemble: Ensemble, curvatures: Floats, action: int, target: float) -> None:
    """Learn from the row in hand, by the same loss as the fit."""
    means = ensemble.members[TREES]
    outputs = ensemble.outputs
    if 1 < outputs <= action:
        return
    if not ensemble.exclusive:
        _move_leaves(ensemble, curvatures, action, target - means[action], 1.0)
        return
    paid = min(max(target, 0.0), 1.0)
    rest = 0.0
    for other in range(outputs):
        rest += means[other] if other != action else 0.0
    for other in range(outputs if rest > 0 else 0):
        chance = means[other]
        known = paid if other == action else (1 - paid) * chance / rest
        curvature = max(chance * (1 - chance), _LEAST_CURVATURE) * (outputs / (outputs - 1))
        _move_leaves(ensemble, curvatures, other, known - chance, curvature)
