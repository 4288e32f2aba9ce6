"""Which columns of a table play which part in a log."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from banditsim import limits
from banditsim.data import checks, stored
from banditsim.data.features import Feature
from banditsim.data.labels import as_typed
from banditsim.data.table import Table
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


@dataclass(frozen=True)
class Layout:
    action: str
    outcome: str
    is_cost: bool
    propensity: str | None  # a column
    rule: str | float | None  # or "uniform", "estimate" or a number
    context: dict[str, str] | None  # each feature's column
    features: tuple[Feature, ...] | None  # if their types are already known
    actions: tuple[Any, ...] | None  # if they are known without reading the rows
    probabilities: tuple[str | None, ...]  # each action's column
    full_rewards: tuple[str | None, ...]
    greedy: str | None
    step: str | None
    time: str | None
    adaptive: bool
    estimated: bool
    allow_pending: bool
    spare: tuple[str, ...]

    @property
    def columns(self) -> list[str]:
        single = [self.action, self.outcome, self.propensity, self.greedy, self.step, self.time]
        every = [*single, *self.probabilities, *self.full_rewards, *(self.context or {}).values()]
        return list(dict.fromkeys(name for name in every if name is not None))


def choose_columns(table: Table, names: str | Sequence[str], spare: Sequence[str]) -> list[str]:
    """The columns that --context names: a list, "A,B,C", "all" (the spare ones) or "none"."""
    if isinstance(names, str):
        if names.strip().lower() in ("all", "none"):
            return list(spare) if names.strip().lower() == "all" else []
        names = [names] if table.has(names) else [name for name in names.split(",") if name.strip()]
    chosen = []
    for name in map(str, names):
        nested = [] if table.has(name) else [column for column in table.names if column.startswith(f"{name.strip()}.")]
        chosen += nested or [table.find(name)]
    return list(dict.fromkeys(chosen))


def check_width(columns: Sequence[str], table: Table) -> None:
    way_forward = "Name the useful ones with --context (context=)."
    limits.check_limit(f"Context columns of {table.name}", len(columns), limits.ENCODED_FEATURES, way_forward)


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
                f"Its columns are: {listing(table.names, 60)}."
            )
        return table.find("propensity") if table.has("propensity") else None, None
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
    return stored.Stamp(as_typed(actions), None, table.has("greedy"), False)


def _by_action(table: Table, prefix: str, actions: Sequence[Any]) -> tuple[str | None, ...]:
    columns = [f"{prefix}{action}".strip() for action in actions]
    found = tuple(column if column in table.names else None for column in columns)
    return found if any(found) else ()


def _context(
    table: Table, request: Request, marked: Sequence[str] | None, roles: Sequence[str | None]
) -> list[str] | None:
    if request.context is None:
        return None if marked is None else [name for name in marked if name not in roles]
    spare = [name for name in (table.data_names if marked is None else marked) if name not in roles]
    names = request.context
    if marked is not None and not (isinstance(names, str) and names.strip().lower() in ("all", "none")):
        listed = names.split(",") if isinstance(names, str) and not table.has(names) else names
        listed = [listed] if isinstance(listed, str) else listed
        names = [clash if table.has(clash := stored.CLASH + str(name).strip()) else name for name in listed if name]
    chosen = choose_columns(table, names, spare)
    if taken := [name for name in chosen if name in roles]:
        raise InputError(f"Column {taken[0]!r} is the log's action, outcome or propensity, so it cannot be context.")
    return chosen


def _marked(table: Table, stamp: stored.Stamp | None, own: stored.Stamp | None) -> Sequence[str] | None:
    if stamp is not None:
        return stamp.features and [table.find(stored.context_column(feature.name)) for feature in stamp.features]  # type: ignore[return-value]
    if own is not None:
        return [
            name for name in table.data_names if stored.context_column(name) == name or name.startswith(stored.CLASH)
        ]
    return table.source.context


def plan(table: Table, request: Request) -> Layout:
    """Uses only the names of the columns."""
    stamp = stored.read_stamps(table.source.stamps, table.name)
    own = stamp or _exported(table)
    action = _required(table, request.action, "action", "--action COL (action=)")
    outcome, is_cost = _outcome(table, request, own is not None or table.source.actions is not None)
    propensity, rule = _propensity(table, request)
    roles = [action, outcome, propensity]
    if len(set(roles)) < len(roles):
        raise InputError(
            f"The action, the outcome and the propensity need a column each, not {listing(filter(None, roles))}."
        )
    chosen = _context(table, request, _marked(table, stamp, own), roles)
    check_width(chosen or (), table)
    context = None if chosen is None else {name.removeprefix(stored.CLASH) if own else name: name for name in chosen}
    known = {feature.name.strip(): feature for feature in (stamp and stamp.features) or ()}
    as_logged = action.casefold() == "action"
    actions = (own.actions if own else table.source.actions) if as_logged else None
    ours = own is not None and as_logged
    logged_propensity = propensity is not None and propensity.casefold() == "propensity"
    return Layout(
        action=action,
        outcome=outcome,
        is_cost=is_cost,
        propensity=propensity,
        rule=rule,
        context=context,
        features=tuple(known[name] for name in context) if context and set(context) <= set(known) else None,
        actions=None if actions is None else tuple(actions),
        probabilities=_by_action(table, stored.PROBABILITY, actions or ()) if ours and logged_propensity else (),
        full_rewards=_by_action(table, stored.FULL_REWARD, actions or ())
        if ours and outcome == ("cost" if is_cost else "reward")
        else (),
        greedy=table.find("greedy") if ours and table.has("greedy") else None,
        step=table.find("step") if own and table.has("step") else None,
        time=None if request.time is None else table.find(request.time),
        adaptive=bool(own and own.adaptive) if request.adaptive is None else request.adaptive,
        estimated=bool(own and own.propensity_estimated and logged_propensity),
        allow_pending=request.allow_pending or own is not None,
        spare=tuple(name for name in table.data_names if name not in roles),
    )
