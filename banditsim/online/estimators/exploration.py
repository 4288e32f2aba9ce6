"""Models of the probability that a decision is greedy, which is one minus the probability of exploring."""

import copy
import math
from typing import Any

import numpy as np

from banditsim.errors import InputError, check_choice, check_number
from banditsim.jit.calls import Hook, compiled_hook, python_hook
from banditsim.jit.structs import Floats, Struct, struct
from banditsim.models.ridge import Ridge

MODELS = ("exact", "share", "logistic", "constant")
_PAPERS_CONSTANT = 0.5
_LEAST_CHANCE = 0.02
_LEARNING_RATE = 0.3


@struct
class Exploration(Struct):
    """A model gives `chance` from earlier decisions alone, and then learns from `was_greedy`."""

    ridge: Ridge
    step: float
    was_greedy: float
    chance: float
    seen: float
    greedy_seen: float
    weights: Floats  # one for each encoded column, then one for time
    gradients: Floats


def new_exploration(ridge: Ridge) -> Exploration:
    size = ridge.encoder.width + 1
    return Exploration(ridge=ridge, weights=np.zeros(size), gradients=np.full(size, 0.25))


def _share(model: Exploration) -> None:
    model.chance = (model.greedy_seen + 1) / (model.seen + 1)
    model.seen += 1
    model.greedy_seen += model.was_greedy


def _logistic(model: Exploration) -> None:
    """AdaGrad on the standardised context and log time, as a correction to the running share."""
    ridge, encoder = model.ridge, model.ridge.encoder
    entries = len(encoder.columns)
    logit = math.log((model.greedy_seen + 1) / (model.seen - model.greedy_seen + 1))
    for learning in (False, True):
        for entry in range(entries + 1):
            column, value = encoder.width, math.log(model.step) / 10
            if entry < entries:
                column, value = encoder.columns[entry], encoder.values[entry]
                if ridge.numeric[column] and ridge.scale[column] > 0:
                    value = min(max((value - ridge.centre[column]) / ridge.scale[column], -3.0), 3.0)
                elif ridge.numeric[column]:
                    value = 0.0
            if learning:
                gradient = (model.was_greedy - model.chance) * value
                model.gradients[column] += gradient * gradient
                rate = _LEARNING_RATE / math.sqrt(model.gradients[column] * (entries + 1))
                model.weights[column] += rate * gradient
            else:
                logit += model.weights[column] * value
        model.chance = max(1 / (1 + math.exp(-logit)), _LEAST_CHANCE)
    model.seen += 1
    model.greedy_seen += model.was_greedy


def _constant(model: Exploration) -> None:
    """The chance was set once."""


def is_river_model(choice: Any) -> bool:
    return hasattr(choice, "predict_proba_one") and hasattr(choice, "learn_one")


def check_exploration(choice: Any) -> Any:
    """A model's name, a constant probability of exploring, or a river classifier."""
    if isinstance(choice, str):
        return check_choice("exploration", choice, MODELS)
    if is_river_model(choice):
        return choice
    if isinstance(choice, int | float):
        return check_number("exploration", choice, at_least=0, below=1)
    raise InputError(f"exploration must be one of {', '.join(MODELS)}, a number or a river classifier.")


def exploration_hook(choice: Any, current: Any, named_context: Any) -> Hook:
    """The hook that runs a model. `current()` is its state, and `named_context()` the row in hand as a dict."""
    if choice == "exact":
        return Hook()
    if is_river_model(choice):
        classifier = copy.deepcopy(choice)

        def consult() -> None:
            model = current()
            row = {**named_context(), "log step": math.log(model.step)}
            model.chance = max(classifier.predict_proba_one(row).get(True, 0.5), _LEAST_CHANCE)
            classifier.learn_one(row, bool(model.was_greedy))

        return python_hook(consult)
    if choice in ("share", "logistic"):
        return compiled_hook(_share if choice == "share" else _logistic, Exploration)
    current().chance = 1 - (_PAPERS_CONSTANT if choice == "constant" else choice)
    return compiled_hook(_constant, Exploration)
