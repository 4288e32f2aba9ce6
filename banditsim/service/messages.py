"""The service's requests and replies, from which its OpenAPI description is made, and how a body is read."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import from_json

from banditsim.errors import InputError, near_miss
from banditsim.limits import check_limit

BATCH_ROWS = 10_000
BATCH_SLOTS = 500_000  # every row of a batch gets room for as many candidates as its widest has
CONTAINERS = 250_000  # an empty object takes two bytes to send, and forty times that to hold
_SMALLER = "Send smaller batches."

Id = Annotated[str | int, Field(description="Text or a whole number.")]
Label = Annotated[str | int | float | bool, Field(description="An action's label.")]

_KINDS = {
    "context": "an object, a list of numbers or null",
    "id": "text or a whole number",
    "unit": "text or a whole number",
    "available": "a list of actions, or true or false for each action",
    "candidates": "an object from each item's id to its features",
    "reward": "a number",
    "metrics": "an object of names and numbers",
    "action": "text or a number",
    "features": "an object",
}


class _Request(BaseModel):
    """What a field holds is left to the experiment, which stops at the first fault. Pydantic would list them all."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _stop_at_a_stray_field(cls, given: Any) -> Any:
        known = cls.__pydantic_fields__
        for name in given if isinstance(given, dict) else ():
            if name not in known:
                raise InputError(f"This request has no field {name!r:.60}.{near_miss(name[:60], known)}")
        return given


class DecisionRequest(_Request):
    context: dict[str, Any] | list[Any] | None = Field(None, description="Named numbers and categories, or numbers.")
    id: Id | None = Field(None, description="By default one is drawn. A repeated id gets its first reply.")
    unit: Id | None = Field(None, description="Who the decision is for, if they may come back.")
    available: list[Any] | dict[str, Any] | None = Field(
        None, description="The actions to choose from: their labels, or true or false for each. By default, all."
    )
    candidates: dict[str, Any] | None = Field(
        None, description="For an experiment with no actions: from the id of each item on offer to its features."
    )


class RewardRequest(_Request):
    id: Id
    reward: float | bool
    metrics: dict[str, Any] | None = Field(None, description="Other outcomes as numbers, such as guardrails watch.")


class DiscardRequest(_Request):
    id: Id


class RetireRequest(_Request):
    action: Label


class AddRequest(RetireRequest):
    features: dict[str, Any] | None = Field(None, description="Needed if the other actions have features.")


DecisionBatch = Annotated[list[DecisionRequest], Field(fail_fast=True, description=f"At most {BATCH_ROWS:,}.")]
RewardBatch = Annotated[list[RewardRequest], Field(fail_fast=True, description=f"At most {BATCH_ROWS:,}.")]


class DecisionReply(BaseModel):
    id: Id
    action: Label
    propensity: float = Field(description="The probability with which the action was drawn.")


class RewardReply(BaseModel):
    taken: int = Field(description="How many rewards were taken: not those after their window, nor exact repeats.")


class ActionsReply(BaseModel):
    actions: list[Label] = Field(description="The actions now on offer.")


class ErrorReply(BaseModel):
    error: str = Field(description="The cause. Nothing was changed.")
    type: str = Field(description="InputError, LimitError, UnknownIdError, DuplicateError or StorageError.")


def read_body(body: bytes, kind: TypeAdapter[Any]) -> Any:
    """The request that a body holds, or an error that names its first fault."""
    check_limit("Objects and lists in the request", body.count(b"{") + body.count(b"["), CONTAINERS, _SMALLER)
    try:
        content = from_json(body or b"null")
    except ValueError as error:
        raise InputError(f"The body is not valid JSON: {error}.") from None
    if isinstance(content, list):
        check_limit("Rows in the batch", len(content), BATCH_ROWS, _SMALLER)
    try:
        return kind.validate_python(content)
    except ValidationError as error:
        raise InputError(_complaint(error.errors()[0])) from None


def _complaint(fault: Any) -> str:
    place = list(fault["loc"])
    row = f"Row {place.pop(0)}: " if place and isinstance(place[0], int) else ""
    if fault["type"] == "value_error":
        return f"{row}{fault['ctx']['error']}"
    if not place:
        return f"{row}The request must be a JSON {'list' if fault['type'] == 'list_type' else 'object'}."
    field = place[0]
    if fault["type"] == "missing":
        return f"{row}{field} is missing."
    return f"{row}{field} must be {_KINDS[field]}, not {fault['input']!r:.60}."


def candidates_of(batch: list[DecisionRequest]) -> list[Any] | None:
    """Each row's candidates, or None if no row has any."""
    offers = [request.candidates for request in batch]
    if all(offer is None for offer in offers):
        return None
    widest = max(len(offer or ()) for offer in offers)
    check_limit("Rows of the batch times the most candidates in one", len(offers) * widest, BATCH_SLOTS, _SMALLER)
    return offers
