"""What a policy file may hold. Only reading a file imports this, because pydantic is slow to load."""

from collections import Counter
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator

from banditsim.policies.training import SAMPLE_ROWS

Label = str | bool | int | float


def _distinct(items: list[Any]) -> list[Any]:
    for item, count in Counter(items).items():
        if count > 1:
            raise ValueError(f"{item!r} is listed twice")
    return items


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StoredFeature(_Strict):
    name: str
    categories: Annotated[list[str], AfterValidator(_distinct)] | None = None
    column: str | None = None


class StoredCost(_Strict):
    action: Label
    cost: float


class StoredInterval(_Strict):
    value: float | None
    se: float | None
    lower: float | None
    upper: float | None


class StoredTraining(_Strict):
    rows: int = Field(ge=1)
    digest: str = Field(pattern="^[0-9a-f]{16}$")
    sample: str = Field(pattern="^([0-9a-f]{32})*$", max_length=32 * SAMPLE_ROWS)
    chance: float = Field(ge=0, le=1)
    delta: float
    shift: str
    level: float
    best_action: Label | None
    figures: dict[str, StoredInterval]
    failed_checks: dict[str, list[str]] = {}


class PolicyFile(_Strict):
    format: str
    version: int = Field(ge=1)
    kind: str
    actions: Annotated[list[Label], AfterValidator(_distinct)]
    features: list[StoredFeature]
    candidate_features: list[StoredFeature] | None = None
    catalogue: list[dict[str, str | float]] | None = None
    body: dict[str, Any]
    retired: list[Label] = []
    action_costs: list[StoredCost] = []
    training: StoredTraining | None = None

    @field_validator("features", "candidate_features")
    @classmethod
    def _names_differ(cls, features: list[StoredFeature] | None) -> list[StoredFeature] | None:
        _distinct([feature.name for feature in features or ()])
        return features


class StoredLeaf(_Strict):
    action: Label


class StoredSplit(_Strict):
    feature: str
    at_most: float | None = None
    category: str | None = None
    categories: list[str] = []
    missing: bool = False
    yes: "StoredNode"
    no: "StoredNode"


StoredNode = Annotated[
    Annotated[StoredLeaf, Tag("leaf")] | Annotated[StoredSplit, Tag("split")],
    Discriminator(lambda node: "leaf" if isinstance(node, dict) and "action" in node else "split"),
]


class TreeBody(_Strict):
    optimal: bool = False
    fallback: Annotated[list[Label], AfterValidator(_distinct)] = []
    root: StoredNode
