"""Models of the probability that a decision is greedy, which is one minus the probability of exploring."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from banditsim.data.encoding import Encoder, encode, matching_columns, new_encoder, numeric_columns
from banditsim.errors import InputError, check_choice, check_number
from banditsim.jit.calls import Hook, compiled_hook, python_hook
from banditsim.jit.compile import hook
from banditsim.jit.structs import Floats, Integers, Matrix, Struct, struct
from banditsim.models.base import ModelPort, ModelSpec
from banditsim.models.river import river_row

MODELS = ("exact", "share", "logistic", "constant")
_PAPERS_CONSTANT = 0.5
_LEAST_PROPENSITY = 0.02
_LEARNING_RATE = 0.3


@struct
class Exploration(Struct):
    """A model gives `greedy_propensity` from earlier decisions alone, and then learns from `was_greedy`."""

    derived = ("model", "encoder", "numeric", "step", "was_greedy", "greedy_propensity")

    model: ModelPort  # for the context in hand
    encoder: Encoder
    numeric: Integers
    step: float
    was_greedy: float
    greedy_propensity: float
    seen: float
    greedy_seen: float
    weights: Floats  # one for each encoded column, then one for time
    gradients: Floats
    moments: Matrix  # each column's count, mean and sum of squared deviations


def new_exploration(choice: Any, port: ModelPort, spec: ModelSpec, earlier: Exploration | None) -> Exploration:
    """Only the logistic model has any use for the context."""
    encoder = new_encoder(spec.features, spec.has_missing) if choice == "logistic" else new_encoder((), ())
    size = encoder.width + 1
    arrays = {"weights": np.zeros(size), "gradients": np.full(size, 0.25), "moments": np.zeros((size, 3))}
    model = Exploration(model=port, encoder=encoder, numeric=np.zeros(size, dtype=np.int64), **arrays)
    model.numeric[numeric_columns(encoder)] = 1
    if earlier is not None:
        model.seen, model.greedy_seen = earlier.seen, earlier.greedy_seen
        for name, array in arrays.items():
            array[np.append(matching_columns(earlier.encoder, encoder), encoder.width)] = getattr(earlier, name)
    return model


@hook
def _share(model: Exploration) -> None:
    model.greedy_propensity = (model.greedy_seen + 1) / (model.seen + 1)
    model.seen += 1
    model.greedy_seen += model.was_greedy


@hook
def _logistic(model: Exploration) -> None:
    """AdaGrad on the standardised context and log time, as a correction to the running share."""
    encoder = model.encoder
    moments = model.moments
    encode(encoder, model.model.context, 0)
    entries = len(encoder.columns)
    for entry in range(entries):
        column = encoder.columns[entry]
        value = encoder.values[entry]
        if model.numeric[column]:
            moments[column, 0] += 1
            change = value - moments[column, 1]
            moments[column, 1] += change / moments[column, 0]
            moments[column, 2] += change * (value - moments[column, 1])
            scale = math.sqrt(moments[column, 2] / moments[column, 0])
            encoder.values[entry] = min(max((value - moments[column, 1]) / scale, -3.0), 3.0) if scale > 0 else 0.0
    logit = math.log((model.greedy_seen + 1) / (model.seen - model.greedy_seen + 1))
    for learning in (False, True):
        for entry in range(entries + 1):
            column = encoder.width
            value = math.log(model.step) / 10
            if entry < entries:
                column = encoder.columns[entry]
                value = encoder.values[entry]
            if learning:
                gradient = (model.was_greedy - model.greedy_propensity) * value
                model.gradients[column] += gradient * gradient
                rate = _LEARNING_RATE / math.sqrt(model.gradients[column] * (entries + 1))
                model.weights[column] += rate * gradient
            else:
                logit += model.weights[column] * value
        model.greedy_propensity = max(1 / (1 + math.exp(-logit)), _LEAST_PROPENSITY)
    model.seen += 1
    model.greedy_seen += model.was_greedy


@hook
def _constant(model: Exploration) -> None:
    """The propensity was set once."""


def is_river_classifier(choice: Any) -> bool:
    return hasattr(choice, "predict_proba_one") and hasattr(choice, "learn_one")


def check_exploration(choice: Any) -> Any:
    """A model's name, a constant probability of exploring, or a river classifier."""
    if isinstance(choice, str):
        return check_choice("exploration", choice, MODELS)
    if is_river_classifier(choice):
        return choice
    if isinstance(choice, int | float):
        return check_number("exploration", choice, at_least=0, below=1)
    raise InputError(f"exploration must be one of {', '.join(MODELS)}, a number or a river classifier.")


def exploration_hooks(choice: Any) -> Callable[[Exploration, ModelSpec], Hook]:
    """A function that gives the hook of this model, again each time that the features grow."""
    classifier: Any = copy.deepcopy(choice) if is_river_classifier(choice) else None

    def hook(model: Exploration, spec: ModelSpec) -> Hook:
        def consult() -> None:
            row = {**river_row(spec.features, model.model.context[0]), "log step": math.log(model.step)}
            answer = classifier.predict_proba_one(row).get(True, 0.5)
            answer = check_number("The exploration model's probability", answer, at_least=0, at_most=1)
            model.greedy_propensity = max(answer, _LEAST_PROPENSITY)
            classifier.learn_one(row, bool(model.was_greedy))

        if classifier is not None:
            return python_hook(consult, spec.fault)
        if choice in ("exact", "share", "logistic"):
            return Hook() if choice == "exact" else compiled_hook(_share if choice == "share" else _logistic, model)
        model.greedy_propensity = 1 - (_PAPERS_CONSTANT if choice == "constant" else choice)
        return compiled_hook(_constant, model)

    return hook
