"""Which columns of a table play which part in a log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from banditsim import limits
from banditsim.data import checks
from banditsim.data.features import Feature
from banditsim.data.labels import as_typed
from banditsim.data.logs import log_format as stored
from banditsim.data.tables.table import Table
from banditsim.errors import InputError, check_number, listing

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Request:
    """What the user said; see `read_log`."""

    action: str | None = None
    reward: str | None = None
    cost: str | None = None
    propensity: str | float | None = None
    context: Names = None
    time: str | None = None
    adaptive: bool | None = None
    need_propensity: bool = True
    allow_pending: bool = False
    unit: str | None = None
    weight: str | None = None
    exclude: Names = None
    metrics: Names = None
    missing_outcome: str | None = None


@dataclass(frozen=True)
class Layout:
    action: str
    outcome: str
    is_cost: bool
    propensity: str | None  # a column
    rule: str | float | None  # or "uniform", "estimate" or a number
    context: dict[str, str] | None  # each feature's column
    spare: tuple[str, ...]
    time: str | None
    adaptive: bool
    allow_pending: bool
    actions: tuple[Any, ...] | None  # if they are known without reading the rows
    features: tuple[Feature, ...] | None = None  # likewise
    probabilities: tuple[str | None, ...] = ()  # each action's column
    full_rewards: tuple[str | None, ...] = ()
    greedy: str | None = None
    step: str | None = None
    estimated: bool = False
    unit: str | None = None
    weight: str | None = None
    metrics: tuple[str, ...] = ()
    missing_outcome: str | None = None

    @property
    def columns(self) -> list[str]:
        single = [self.action, self.outcome, self.propensity, self.greedy, self.step, self.time, self.unit, self.weight]
        every = [*single, *self.metrics, *self.probabilities, *self.full_rewards, *(self.context or {}).values()]
        return list(dict.fromkeys(name for name in every if name is not None))


def choose_columns(table: Table, names: str | Sequence[str], spare: Sequence[str], prefix: str = "") -> list[str]:
    """The columns that --context names: a list, "A,B,C", "all" (the spare ones) or "none".

    A column that has the name behind `prefix` is preferred. The key of a nested value stands for all its columns.
    """
    if isinstance(names, str):
        if names.strip().lower() in ("all", "none"):
            return list(spare) if names.strip().lower() == "all" else []
        names = [names] if table.has(names) else [name for name in names.split(",") if name.strip()]
    chosen = []
    for name in (str(name).strip() for name in names):
        name = prefix + name if table.has(prefix + name) else name
        nested = [] if table.has(name) else [column for column in table.names if column.startswith(f"{name}.")]
        chosen += nested or [table.find(name)]
    return list(dict.fromkeys(chosen))


def check_width(columns: Sequence[str], table: Table) -> None:
    hint = "Name the useful ones with --context (context=)."
    limits.check_limit(f"Context columns of {table.name}", len(columns), limits.ENCODED_FEATURES, hint)


def _optional(table: Table, name: str) -> str | None:
    return table.find(name) if table.has(name) else None


def _required(table: Table, given: str | None, default: str, flags: str) -> str:
    if given is None and not table.has(default):
        raise InputError(
            f"{table.name} has no column called {default}. Name it with {flags}. "
            f"Its columns are: {listing(table.names, 60)}."
        )
    return table.find(default if given is None else given)


def _outcome(table: Table, request: Request, marks_cost: bool) -> tuple[str, bool]:
    if request.reward is not None and request.cost is not None:
        raise InputError("Give --reward or --cost, not both.")
    if request.cost is not None or (request.reward is None and marks_cost and table.has("cost")):
        return table.find(request.cost or "cost"), True
    flags = "--reward COL, or --cost COL if lower is better (reward=, cost=)"
    return _required(table, request.reward, "reward", flags), False


def _propensity(table: Table, request: Request) -> tuple[str | None, str | float | None]:
    given = request.propensity
    if given is None:
        if not table.has("propensity") and request.need_propensity:
            raise InputError(
                f"{table.name} has no column called propensity. Say how likely each logged action was with "
                f"--propensity (propensity=): a column, {checks.PROPENSITY_CHOICES}. "
                "The monitor command can take --exploration logistic instead. "
                f"Its columns are: {listing(table.names, 60)}."
            )
        return _optional(table, "propensity"), None
    if not isinstance(given, str):
        return None, check_number("--propensity", given, above=0, at_most=1)
    if given.strip().lower() in ("uniform", "estimate"):
        return None, given.strip().lower()
    if not table.has(given) and (number := _fraction(given)) is not None:
        return None, check_number("--propensity", number, above=0, at_most=1)
    try:
        return table.find(given), None
    except InputError as error:
        raise InputError(f"{error} --propensity also takes {checks.PROPENSITY_CHOICES}.") from None


def _fraction(text: str) -> float | None:
    """0.25, 0,25, 25% or 1/4."""
    above, _, below = text.replace(",", ".").replace("%", "/100").partition("/")
    try:
        return float(above) / float(below or 1)
    except (ValueError, ZeroDivisionError):
        return None


def _exported(table: Table) -> stored.Stamp | None:
    """A log of ours that lost its stamp on the way through CSV or a data frame still has our columns."""
    actions = [name.removeprefix(stored.PROBABILITY) for name in table.names if name.startswith(stored.PROBABILITY)]
    if not actions or not all(map(table.has, ("step", "action", "propensity"))):
        return None
    return stored.Stamp(
        as_typed(actions), None, adaptive=table.has("greedy"), propensity_estimated=False, is_inferred=True
    )


def _by_action(table: Table, prefix: str, actions: Sequence[Any]) -> tuple[str | None, ...]:
    columns = [f"{prefix}{action}".strip() for action in actions]
    found = tuple(column if column in table.names else None for column in columns)
    return found if any(found) else ()


def _marked(table: Table, own: stored.Stamp | None) -> Sequence[str] | None:
    """The columns that the format says are context."""
    if own is None:
        return table.source.context
    if own.is_inferred:
        names = table.data_names
        return [name for name in names if stored.context_column(name) == name or name.startswith(stored.CLASH)]
    return None if own.features is None else [table.find(stored.context_column(item.name)) for item in own.features]


def _context(
    table: Table,
    names: Names,
    own: stored.Stamp | None,
    roles: Sequence[str],
    unwanted: Sequence[str],
    excluded: Sequence[str],
) -> dict[str, str] | None:
    marked, prefix = _marked(table, own), stored.CLASH if own else ""
    if names is None and marked is None:
        return None
    spare = [name for name in (table.data_names if marked is None else marked) if name not in (*roles, *unwanted)]
    chosen = choose_columns(table, "all" if names is None else names, spare, prefix)
    chosen = [name for name in chosen if name not in excluded]
    if taken := [name for name in chosen if name in roles]:
        raise InputError(f"Column {taken[0]!r} is the log's action, outcome or propensity, so it cannot be context.")
    check_width(chosen, table)
    return {name.removeprefix(prefix): name for name in chosen}


def _with_own_columns(layout: Layout, table: Table, own: stored.Stamp) -> Layout:
    """Add what a log of ours says, as far as the user has not pointed at other columns."""
    known, wanted = {feature.name.strip(): feature for feature in own.features or ()}, layout.context or {}
    features = tuple(known[name] for name in wanted) if wanted and set(wanted) <= set(known) else None
    layout = replace(layout, features=features, step=_optional(table, "step"), allow_pending=True)
    if layout.action != _optional(table, "action"):
        return layout
    logged = layout.propensity is not None and layout.propensity == _optional(table, "propensity")
    same_outcome = layout.outcome == ("cost" if layout.is_cost else "reward")
    return replace(
        layout,
        actions=own.actions,
        greedy=_optional(table, "greedy"),
        probabilities=_by_action(table, stored.PROBABILITY, own.actions) if logged else (),
        full_rewards=_by_action(table, stored.FULL_REWARD, own.actions) if same_outcome else (),
        estimated=own.propensity_estimated and logged,
    )


def plan(table: Table, request: Request) -> Layout:
    """Uses only the names of the columns."""
    own = stored.read_stamps(table.source.stamps, table.name) or _exported(table)
    action = _required(table, request.action, "action", "--action COL (action=)")
    outcome, is_cost = _outcome(table, request, own is not None or table.source.actions is not None)
    propensity, rule = _propensity(table, request)
    roles = [action, outcome] if propensity is None else [action, outcome, propensity]
    if len(set(roles)) < len(roles):
        raise InputError(f"The action, the outcome and the propensity need a column each, not {listing(roles)}.")
    offered = table.source.actions if action == "action" else None
    time = None if request.time is None else table.find(request.time)
    unit, weight = (None if name is None else table.find(name) for name in (request.unit, request.weight))
    metrics = choose_columns(table, request.metrics or [], [])
    excluded = choose_columns(table, request.exclude or [], [], stored.CLASH if own else "")
    unwanted = [*filter(None, (unit, weight)), *metrics, *excluded]
    layout = Layout(
        unit=unit,
        weight=weight,
        metrics=tuple(metrics),
        missing_outcome=request.missing_outcome,
        action=action,
        outcome=outcome,
        is_cost=is_cost,
        propensity=propensity,
        rule=rule,
        context=_context(table, request.context, own, roles, unwanted, excluded),
        spare=tuple(name for name in table.data_names if name not in (*roles, time, *unwanted)),
        time=time,
        adaptive=bool(own and own.adaptive) if request.adaptive is None else request.adaptive,
        allow_pending=request.allow_pending,
        actions=None if offered is None else tuple(offered),
    )
    return layout if own is None else _with_own_columns(layout, table, own)
