"""Which columns of a table play which part in a log."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from banditsim import limits
from banditsim.data import checks
from banditsim.data.features import Context, Feature
from banditsim.data.labels import match_labels
from banditsim.data.log import telling_name
from banditsim.data.logs import log_format
from banditsim.data.logs.log_format import AVAILABLE, CONTEXT, FULL_REWARD, METRIC, PREDICTION, PROBABILITY, LogMetadata
from banditsim.data.shares import parse_share
from banditsim.data.tables.table import Table
from banditsim.errors import InputError, check_choice, check_number, listing

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class ReadOptions:
    """What the user said; see `read_log`."""

    action: str | None = None
    reward: str | None = None
    cost: str | None = None
    propensity: str | float | None = None
    context: Names = None
    exclude: Names = None
    unit: str | None = None
    weight: str | None = None
    metrics: Names = None
    missing_outcome: str | None = None
    time: str | None = None
    adaptive: bool | None = None
    need_propensity: bool = True
    allow_pending: bool = False


@dataclass(frozen=True)
class ColumnRoles:
    action: str
    outcome: str
    propensity: str | None
    unit: str | None
    weight: str | None
    time: str | None  # to sort by
    metrics: dict[str, str]  # each metric's column
    is_cost: bool
    outcome_name: str | None
    propensity_rule: str | float | None  # "uniform", "estimate" or a number, in place of a column
    adaptive: bool
    allow_pending: bool
    missing_outcome: str | None
    context: dict[str, str] | None = None  # each feature's column
    spare: tuple[str, ...] = ()  # columns that could be context
    # The rest is known where the format says so, or from earlier rows.
    actions: tuple[Any, ...] | None = None
    features: tuple[Feature, ...] | None = None
    categorical: tuple[str, ...] = ()  # columns that hold categories, even if they look like numbers
    action_features: Context | None = None
    by_action: dict[str, dict[str, str]] = field(default_factory=dict)  # for a prefix such as p:, each action's column
    greedy: str | None = None
    step: str | None = None
    id: str | None = None
    stored_time: str | None = None  # in seconds, and not sorted by
    propensity_estimated: bool = False

    @property
    def columns(self) -> list[str]:
        every = [self.action, self.outcome, self.propensity, self.unit, self.weight, self.time]
        every += [self.greedy, self.step, self.id, self.stored_time]
        for columns in (self.metrics, *self.by_action.values(), self.context or {}):
            every += columns.values()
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


def _outcome(table: Table, options: ReadOptions, marks_cost: bool) -> tuple[str, bool]:
    if options.reward is not None and options.cost is not None:
        raise InputError("Give --reward or --cost, not both.")
    if options.cost is not None or (options.reward is None and marks_cost and table.has("cost")):
        return table.find(options.cost or "cost"), True
    flags = "--reward COL, or --cost COL if lower is better (reward=, cost=)"
    return _required(table, options.reward, "reward", flags), False


def _propensity(table: Table, options: ReadOptions) -> tuple[str | None, str | float | None]:
    given = options.propensity
    if given is None:
        if not table.has("propensity") and options.need_propensity:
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
    if not table.has(given) and (number := parse_share(given)) is not None:
        return None, check_number("--propensity", number, above=0, at_most=1)
    try:
        return table.find(given), None
    except InputError as error:
        raise InputError(f"{error} --propensity also takes {checks.PROPENSITY_CHOICES}.") from None


def _own_metadata(table: Table) -> LogMetadata | None:
    raw: Sequence[Any] = table.source.metadata
    if not any(raw) and log_format.KEY in table.names:
        cells = table.column(log_format.KEY).text().unique().to_pylist()
        raw = [cell for cell in cells if cell and cell.lstrip().startswith("{")]
    return log_format.read_metadata(raw, table.name) or log_format.infer_metadata(table.names)


def _feature_column(table: Table, name: str) -> str:
    return (CONTEXT + name).strip() if (CONTEXT + name).strip() in table.names else name.strip()


def _marked(table: Table, own: LogMetadata | None) -> Sequence[str] | None:
    """The columns that the format says are context."""
    if own is None:
        return table.source.context
    if own.is_exact:
        return None if own.features is None else [table.find(_feature_column(table, f.name)) for f in own.features]
    names, optional = table.data_names, own.optional_columns
    names = [name for name in names if name.startswith(CONTEXT) or not log_format.is_reserved(name, optional)]
    return names if names or own.features is not None or log_format.KEY not in table.names else None


def _with_context(roles: ColumnRoles, table: Table, options: ReadOptions, own: LogMetadata | None) -> ColumnRoles:
    marked, prefix = _marked(table, own), CONTEXT if own else ""
    excluded = choose_columns(table, options.exclude or [], [], prefix)
    main = [roles.action, roles.outcome, roles.propensity]
    others = [roles.unit, roles.weight, *roles.metrics.values(), *roles.by_action.get(AVAILABLE, {}).values()]
    used = {*main, *others, *excluded}
    own_columns = () if own is None else (log_format.KEY, *own.optional_columns)
    unused = used | {roles.time, *own_columns}
    roles = replace(roles, spare=tuple(name for name in table.data_names if name not in unused))
    if options.context is None and marked is None and not excluded:
        return roles
    offered = [name for name in (table.data_names if marked is None else marked) if name not in used]
    offered = [name for name in offered if name not in own_columns]
    chosen = choose_columns(table, "all" if options.context is None else options.context, offered, prefix)
    chosen = [name for name in chosen if name not in excluded]
    if taken := [name for name in chosen if name in main]:
        raise InputError(f"Column {taken[0]!r} is the log's action, outcome or propensity, so it cannot be context.")
    check_width(chosen, table)
    roles = replace(roles, context={name.removeprefix(prefix): name for name in chosen})
    if own is None or own.features is None:
        return roles
    known = {_feature_column(table, feature.name): feature for feature in own.features}
    if own.is_exact and chosen and set(chosen) <= set(known):
        return replace(roles, features=tuple(known[name] for name in chosen))
    return replace(roles, categorical=tuple(name for name, item in known.items() if item.categories is not None))


def _with_actions(
    roles: ColumnRoles, table: Table, actions: Sequence[Any], features: Context | None, prefixes: Sequence[str]
) -> ColumnRoles:
    """Add what the format says of the actions, as far as the user has not pointed at other columns."""
    stale = {
        PROBABILITY: roles.propensity is None or roles.propensity != _optional(table, "propensity"),
        FULL_REWARD: roles.outcome != ("cost" if roles.is_cost else "reward"),
    }
    stale[PREDICTION] = stale[FULL_REWARD]
    names, by_action = set(table.names), {}
    for prefix in prefixes:
        columns = {str(action): name for action in actions if (name := f"{prefix}{action}".strip()) in names}
        if columns and not stale.get(prefix):
            by_action[prefix] = columns
    return replace(roles, actions=tuple(actions), action_features=features, by_action=by_action)


def _with_own_columns(roles: ColumnRoles, table: Table, own: LogMetadata) -> ColumnRoles:
    optional = {name: _optional(table, name) for name in own.optional_columns}
    metrics = {name.removeprefix(METRIC): name for name in table.names if name.startswith(METRIC)}
    roles = replace(
        roles,
        step=_optional(table, "step"),
        id=optional.get("id"),
        stored_time=optional.get("time"),
        unit=roles.unit or optional.get("unit"),
        weight=roles.weight or optional.get("weight"),
        metrics=metrics | roles.metrics,
        outcome_name=roles.outcome_name or own.outcome_name,
        allow_pending=True,
    )
    if roles.action != _optional(table, "action"):
        return roles
    estimated = own.propensity_estimated and roles.propensity == _optional(table, "propensity")
    roles = replace(roles, greedy=_optional(table, "greedy"), propensity_estimated=estimated)
    return _with_actions(roles, table, own.actions, own.action_context, log_format.BY_ACTION)


def assign_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Uses only the names of the columns, and what the format says of them."""
    own, source = _own_metadata(table), table.source
    prefix = METRIC if own else ""
    if own and options.reward is not None and not table.has(options.reward) and table.has(METRIC + options.reward):
        options = replace(options, reward=METRIC + options.reward)
    action = _required(table, options.action, "action", "--action COL (action=)")
    outcome, is_cost = _outcome(table, options, own is not None or source.actions is not None)
    propensity, rule = _propensity(table, options)
    main = [action, outcome] if propensity is None else [action, outcome, propensity]
    if len(set(main)) < len(main):
        raise InputError(f"The action, the outcome and the propensity need a column each, not {listing(main)}.")
    if options.missing_outcome is not None:
        check_choice("--missing-outcome (missing_outcome=)", options.missing_outcome, ("drop", "reweight"))
    unit, weight, time = (
        None if name is None else table.find(name)
        for name in (options.unit, options.weight or source.weight, options.time)
    )
    roles = ColumnRoles(
        action=action,
        outcome=outcome,
        propensity=propensity,
        unit=unit,
        weight=weight,
        time=time,
        metrics={name.removeprefix(prefix): name for name in choose_columns(table, options.metrics or [], [], prefix)},
        is_cost=is_cost,
        outcome_name=telling_name(outcome.removeprefix(prefix)),
        propensity_rule=rule,
        adaptive=bool(own and own.adaptive) if options.adaptive is None else options.adaptive,
        allow_pending=options.allow_pending,
        missing_outcome=options.missing_outcome,
    )
    if own is not None:
        roles = _with_own_columns(roles, table, own)
    elif source.actions is not None and action == "action":
        roles = _with_actions(roles, table, source.actions, source.action_features, (PROBABILITY, AVAILABLE))
    elif masked := log_format.labels_behind(AVAILABLE, table.names):
        roles = _with_actions(roles, table, masked, None, (AVAILABLE,))
    return _with_context(roles, table, options, own)


def _new_labels(table: Table, column: str, known: Sequence[Any], limit: int) -> list[Any]:
    found = table.column(column).labels(limit, in_pieces=True)[1]
    new = [label for label, at in zip(found, match_labels(known, found, loosely=False), strict=True) if at < 0]
    what = f"Different values in {table.location(column).what}"
    limits.check_limit(what, len(known) + len(new), limit, "It looks like an id. Leave it out, or group its values.")
    return new


def with_new_actions(roles: ColumnRoles, table: Table) -> ColumnRoles:
    """For a log in pieces: the actions that this piece adds go at the end of the list."""
    known = roles.actions or ()
    new = _new_labels(table, roles.action, known, limits.ACTIONS)
    return replace(roles, actions=(*known, *new), action_features=None if new else roles.action_features)


def with_new_categories(roles: ColumnRoles, table: Table) -> ColumnRoles:
    """For a log in pieces: the first decides which columns are numbers, and later ones can add categories."""
    if roles.context is None:
        return roles
    columns = list(roles.context.values())
    if roles.features is None:
        typed = table.context(columns, roles.categorical).features
        return replace(
            roles, features=tuple(replace(f, name=name) for f, name in zip(typed, roles.context, strict=True))
        )
    features = [
        item
        if item.categories is None
        else item.extended(map(str, _new_labels(table, column, item.categories, limits.CATEGORIES)))
        for item, column in zip(roles.features, columns, strict=True)
    ]
    return replace(roles, features=tuple(features))
