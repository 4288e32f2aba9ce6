"""What a policy file may hold. Only reading a file imports this, because pydantic is slow to load."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Discriminator, Field, Tag, field_validator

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


class PolicyFile(_Strict):
    format: str
    version: int = Field(ge=1)
    kind: Literal["tree", "linear"]
    actions: Annotated[list[Label], Field(min_length=1), AfterValidator(_distinct)]
    features: list[StoredFeature]
    body: dict[str, Any]

    @field_validator("features")
    @classmethod
    def _names_differ(cls, features: list[StoredFeature]) -> list[StoredFeature]:
        _distinct([feature.name for feature in features])
        return features


class StoredLeaf(_Strict):
    action: Label


class StoredSplit(_Strict):
    feature: str
    at_most: float | None = None
    category: str | None = None
    missing: bool = False
    yes: "StoredNode"
    no: "StoredNode"


StoredNode = Annotated[
    Annotated[StoredLeaf, Tag("leaf")] | Annotated[StoredSplit, Tag("split")],
    Discriminator(lambda node: "leaf" if isinstance(node, dict) and "action" in node else "split"),
]


class TreeBody(_Strict):
    optimal: bool = False
    root: StoredNode
