"""What one setting of a scenario file may hold. Only scenario files import this, because pydantic is slow to load."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from banditsim.errors import InputError, listing, near_miss

Count = Annotated[int, Field(lt=2**62)]
Checked = Any  # takes several forms, which the library checks in its own words

STUDY_KEYS = ("title", "replications", "looks", "estimators", "agents", "grid", "cases")


class Table(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, defer_build=True)
    takes_plugin: ClassVar[bool] = False  # a plug-in has options of its own
    also: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _know_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and not (cls.takes_plugin and ":" in str(table.get("name"))):
            known = [*cls.model_fields, *cls.also]
            for key in (key for key in table if key not in cls.model_fields):
                advice = near_miss(key, set(known) - {key}) or f" The keys are: {listing(known, 30)}."
                if key in cls.also:
                    advice = " It belongs to the whole study, so it cannot vary."
                elif key in (*Cell.model_fields, *STUDY_KEYS):
                    advice = " If it is meant for the whole file, move it above the first [table]."
                raise ValueError(f"there is no key {key!r} here.{advice}")
        return table

    def given(self, *but: str) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None and name not in but}


class WorldTable(Table):
    takes_plugin = True
    name: str | None = None
    noise: Checked = None
    features: Checked = None
    actions: Count | None = None
    seed: Count | None = None
    rates: list[float] | None = None
    variant: Count | None = None
    label_noise: float | None = None
    rows: Count | None = None
    data: str | None = None
    target: str | None = None
    context: list[str] | None = None
    order: str | None = None
    decimal: str | None = None


class ClippingTable(Table):
    name: str | None = None
    warmup: Count | None = None
    clip_rate: float | None = None
    clip_decay: float | None = None
    budget: Checked = None
    greedy_share: float | None = None
    floor: float | None = None


class AgentTable(Table):
    takes_plugin = True
    name: str = "ucb"
    label: str | None = None
    optimism: Checked = None
    spread: Checked = None
    epsilon: Checked = None
    ridge: float | None = None
    rescale: bool | None = None
    half_life: float | None = None
    model: str | None = None
    clipping: ClippingTable | None = None


class ArrivalsTable(Table):
    kind: str | None = None
    rate: float | None = None


class DelayTable(Table):
    mean: float | None = None
    kind: str | None = None
    success_mean: float | None = None
    lost: float | None = None


class ShiftTable(Table):
    at: Count
    over: Count = 0
    towards: dict[str, float] | None = None
    rotate: bool = False
    world: WorldTable | None = None


class MonitorsTable(Table):
    precision: float | None = None
    baseline: Checked = None
    margin: float | None = None
    share: float | None = None
    drift: bool = False
    plugins: list[str] = []


class Cell(Table):
    also = STUDY_KEYS
    world: WorldTable
    agent: AgentTable | None = None
    clipping: ClippingTable | None = None
    steps: Count | None = None
    seed: Count | None = None
    level: float | None = None
    exploration: Checked = None
    variance: str | None = None
    sequence: str | None = None
    arrivals: ArrivalsTable | None = None
    delay: DelayTable | None = None
    batch: Count | None = None
    window: float | None = None
    default_reward: float | None = None
    shifts: list[ShiftTable] = []
    stop_below: float | None = None
    stop_above: float | None = None
    monitors: MonitorsTable | None = None


class Whole(Table):
    """The keys that belong to the study and not to a setting."""

    title: str | None = None
    replications: Count | None = None
    looks: Checked = None
    estimators: list[str] | None = None
    agents: list[dict[str, Any]] | None = None
    grid: dict[str, Any] = {}
    cases: dict[str, dict[str, Any]] | None = None


_KINDS = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text in quotes",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
    "less_than": "smaller",
}


def _complaint(error: Any) -> str:
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "missing":
        return f"{key} is missing." + (' Add a line such as world = "cosine".' if key == "world" else "")
    if error["type"] in _KINDS:
        return f"{key} must be {_KINDS[error['type']]}, not {error['input']!r:.60}."
    message = error["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def validated(kind: Any, table: object) -> Any:
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        raise InputError(_complaint(error.errors()[0])) from error
