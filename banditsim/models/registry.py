"""Reward models by name. Each is imported when it is first used."""

from pkgutil import resolve_name
from typing import Any

from banditsim.errors import InputError, check_choice
from banditsim.models.base import ModelSpec, RewardModel

MODELS = {
    "ridge": "banditsim.models.ridge:RidgeModel",
    "flexible": "banditsim.models.flexible.model:FlexibleModel",
}
_RIVER = "banditsim.models.river:RiverModel"
_WITH_CANDIDATES = MODELS | {"ridge": "banditsim.models.candidates:CandidateModel"}  # what the names then mean


def check_model(choice: Any) -> Any:
    """An agent's `model`: a name, a subclass of `RewardModel`, or a river model."""
    if choice is None or isinstance(choice, str):
        return check_choice("model", "ridge" if choice is None else choice, MODELS)
    if isinstance(choice, type):
        if issubclass(choice, RewardModel):
            return choice
    elif hasattr(choice, "learn_one") and hasattr(choice, "predict_one"):
        return choice
    raise InputError(
        f"model must be one of {', '.join(MODELS)}, a subclass of RewardModel, or a river model: an object with "
        f"learn_one and predict_one. It is {choice!r}."
    )


def new_model(choice: Any, **spec: Any) -> RewardModel:
    choice = check_model(choice)
    if isinstance(choice, type):
        return choice(ModelSpec(**spec))
    if isinstance(choice, str):
        path = (MODELS if spec.get("candidate_features") is None else _WITH_CANDIDATES)[choice]
    else:
        path = _RIVER
        spec["given"] = choice
    return resolve_name(path)(ModelSpec(**spec))
