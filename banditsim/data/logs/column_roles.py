"""Which columns of a table play which part in a log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from banditsim import limits
from banditsim.data import checks
from banditsim.data.features import Context, Feature
from banditsim.data.log import telling_name
from banditsim.data.logs import metadata
from banditsim.data.logs.candidate_columns import CandidateColumns
from banditsim.data.logs.metadata import AVAILABLE, CONTEXT, FULL_REWARD, METRIC, PREDICTION, PROBABILITY, LogMetadata
from banditsim.data.logs.missing import check_missing_outcome
from banditsim.data.names import suggests_ids
from banditsim.data.shares import parse_share, parse_shares
from banditsim.data.tables.table import Table
from banditsim.errors import InputError, check_number, listing

Names = str | Sequence[str] | None
PropensityRule = str | float | Mapping[Any, float]  # "uniform", "estimate", one number, or each action's share


@dataclass(frozen=True)
class ReadOptions:
    """What the user said; see `read_log`."""

    action: str | None = None
    reward: str | None = None
    cost: str | None = None
    propensity: PropensityRule | None = None
    context: Names = None
    exclude: Names = None
    unit: str | None = None
    weight: str | None = None
    id: str | None = None
    metrics: Names = None
    missing_outcome: str | None = None
    cap: float | str | None = None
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
    unique_id: str | None  # ids that no two decisions share
    time: str | None  # to sort by
    metrics: dict[str, str]  # each metric's column
    is_cost: bool
    outcome_name: str | None
    propensity_rule: PropensityRule | None  # in place of a column
    adaptive: bool
    allow_pending: bool
    missing_outcome: str | None
    cap: float | str | None
    context: dict[str, str] | None = None  # each feature's column
    spare: tuple[str, ...] = ()  # columns that could be context

    # The rest is known where the format says so, or from earlier rows.
    actions: tuple[Any, ...] | None = None
    features: tuple[Feature, ...] | None = None
    categorical: tuple[str, ...] = ()  # columns that hold categories, even if they look like numbers
    action_features: Context | None = None
    by_action: dict[str, dict[str, str]] = field(default_factory=dict)  # for a prefix such as p:, each action's column
    has_candidates: bool = False
    candidate_columns: CandidateColumns | None = None  # None where the table's source holds the candidates
    outdated: frozenset[str] = frozenset()  # prefixes whose values are about another outcome or propensity
    greedy: str | None = None
    step: str | None = None
    stored_id: str | None = None
    stored_time: str | None = None  # in seconds, and not sorted by
    status: str | None = None
    waited: str | None = None
    late: str | None = None
    propensity_estimated: bool = False
    own: LogMetadata | None = None  # of a log that banditsim wrote

    @property
    def id(self) -> str | None:
        return self.unique_id or self.stored_id

    @property
    def spare_ids(self) -> list[str]:
        """Columns with no role that may name users or events, and so may show that rows are not independent."""
        if self.unit is not None or self.own is not None:
            return []
        context = set((self.context or {}).values())
        return [name for name in self.spare if suggests_ids(name) and name not in context]

    @property
    def decision_columns(self) -> list[str]:
        """The columns that say what a decision was, and what came of it."""
        every = [self.action, self.outcome, self.propensity, self.unit, self.weight, self.time, self.greedy]
        every += [self.step, self.id, self.stored_time, *self.metrics.values(), *(self.context or {}).values()]
        return list(dict.fromkeys(name for name in every if name is not None))

    @property
    def columns(self) -> list[str]:
        """Every column that is read."""
        every = [*self.decision_columns, self.status, self.waited, self.late]
        for columns in self.by_action.values():
            every += columns.values()
        if self.candidate_columns is not None:
            every += self.candidate_columns.names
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


def _named(table: Table, name: str | None) -> str | None:
    return None if name is None else table.find(name)


def _required(table: Table, given: str | None, default: str, flags: str) -> str:
    if given is None and not table.has(default):
        raise InputError(
            f"{table.name} has no column called {default}. Name it with {flags}. "
            f"Its columns are: {listing(table.names, 60)}."
        )
    return table.find(default if given is None else given)


def _outcome(table: Table, options: ReadOptions, marks_cost: bool) -> tuple[str, bool]:
    """The column, and whether it holds costs."""
    if options.reward is not None and options.cost is not None:
        raise InputError("Give --reward or --cost, not both.")
    if options.cost is not None or (options.reward is None and marks_cost and table.has("cost")):
        return table.find(options.cost or "cost"), True
    flags = "--reward COL, or --cost COL if lower is better (reward=, cost=)"
    return _required(table, options.reward, "reward", flags), False


def _propensity(table: Table, options: ReadOptions) -> tuple[str | None, PropensityRule | None]:
    """A column, or else a rule."""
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
    if isinstance(given, Mapping):
        return None, given
    if not isinstance(given, str):
        return None, check_number("--propensity", given, above=0, at_most=1)
    if given.strip().lower() in ("uniform", "estimate"):
        return None, given.strip().lower()
    if table.has(given):
        return table.find(given), None
    if (number := parse_share(given)) is not None:
        return None, check_number("--propensity", number, above=0, at_most=1)
    if "=" in given:
        if (shares := parse_shares(given)) is None:
            raise InputError(f"--propensity takes each action once, as in mail=0.94,none=0.06, and not {given!r}.")
        return None, shares
    try:
        return table.find(given), None
    except InputError as error:
        raise InputError(f"{error} --propensity also takes {checks.PROPENSITY_CHOICES}.") from None


def _own_metadata(table: Table) -> LogMetadata | None:
    raw: Sequence[Any] = table.source.metadata
    if not any(raw) and metadata.KEY in table.names:
        cells = table.column(metadata.KEY).text().unique().to_pylist()
        raw = [cell for cell in cells if cell and cell.lstrip().startswith("{")]
    return metadata.read_metadata(raw, table.name) or metadata.infer_metadata(table.names)


def _feature_column(table: Table, name: str) -> str:
    return (CONTEXT + name).strip() if (CONTEXT + name).strip() in table.names else name.strip()


def _marked(table: Table, own: LogMetadata | None) -> Sequence[str] | None:
    """The columns that the format says are context."""
    if own is None:
        return table.source.context
    if own.is_exact:
        return None if own.features is None else [table.find(_feature_column(table, f.name)) for f in own.features]
    names = [
        name
        for name in table.data_names
        if name.startswith(CONTEXT) or not metadata.is_reserved(name, own.optional_columns)
    ]
    return names if names or own.features is not None or metadata.KEY not in table.names else None


def _with_context(roles: ColumnRoles, table: Table, options: ReadOptions) -> ColumnRoles:
    own = roles.own
    prefix = CONTEXT if own else ""
    marked = _marked(table, own)
    excluded = choose_columns(table, options.exclude or [], [], prefix)
    main = [roles.action, roles.outcome, roles.propensity]
    used = {*main, *excluded, roles.unit, roles.weight, roles.unique_id, *roles.metrics.values()}
    used |= set(roles.by_action.get(AVAILABLE, {}).values())
    if own is not None:
        used |= {metadata.KEY, *own.optional_columns}
    if roles.candidate_columns is not None:
        used |= set(roles.candidate_columns.names)
    roles = replace(roles, spare=tuple(name for name in table.data_names if name not in used and name != roles.time))
    if options.context is None and marked is None and not excluded:
        return roles

    offered = [name for name in (table.data_names if marked is None else marked) if name not in used]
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


def _outdated(roles: ColumnRoles, table: Table) -> frozenset[str]:
    """What the format says of each action stops holding where the user has pointed at other columns."""
    prefixes = set()
    if roles.propensity is None or roles.propensity != _optional(table, "propensity"):
        prefixes.add(PROBABILITY)
    if roles.outcome != ("cost" if roles.is_cost else "reward"):
        prefixes |= {FULL_REWARD, PREDICTION}
    return frozenset(prefixes)


def _with_actions(
    roles: ColumnRoles, table: Table, actions: Sequence[Any], features: Context | None, prefixes: Sequence[str]
) -> ColumnRoles:
    names = set(table.names)
    by_action = {}
    for prefix in prefixes:
        columns = {str(action): name for action in actions if (name := f"{prefix}{action}".strip()) in names}
        if columns and prefix not in roles.outdated:
            by_action[prefix] = columns
    return replace(roles, actions=tuple(actions), action_features=features, by_action=by_action)


def _with_own_columns(roles: ColumnRoles, table: Table, own: LogMetadata) -> ColumnRoles:
    optional = {name: _optional(table, name) for name in own.optional_columns}
    metrics = {name.removeprefix(METRIC): name for name in table.names if name.startswith(METRIC)}
    roles = replace(
        roles,
        own=own,
        step=_optional(table, "step"),
        stored_id=optional.get("id"),
        stored_time=optional.get("time"),
        status=optional.get(metadata.STATUS),
        unit=roles.unit or optional.get("unit"),
        weight=roles.weight or optional.get("weight"),
        metrics=metrics | roles.metrics,
        outcome_name=roles.outcome_name or own.outcome_name,
        allow_pending=True,
    )
    if FULL_REWARD not in roles.outdated:
        roles = replace(roles, waited=optional.get(metadata.WAITED), late=optional.get(metadata.LATE))
    if roles.action != _optional(table, "action"):
        return roles
    estimated = own.propensity_estimated and PROBABILITY not in roles.outdated
    roles = replace(roles, greedy=_optional(table, "greedy"), propensity_estimated=estimated)
    if metadata.CANDIDATES not in own.optional_columns:
        return _with_actions(roles, table, own.actions, own.action_context, metadata.BY_ACTION)
    columns = CandidateColumns.among(table.names, own.candidate_features)
    if not columns.items:
        raise InputError(f"{table.name} is a log with candidates, but it has no column {metadata.CANDIDATE}1.")
    roles = replace(roles, has_candidates=True, candidate_columns=columns)
    return _with_actions(roles, table, own.actions, own.action_context, [FULL_REWARD])


def assign_roles(table: Table, options: ReadOptions) -> ColumnRoles:
    """Uses only the names of the columns, and what the format says of them."""
    own = _own_metadata(table)
    source = table.source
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
        check_missing_outcome(options.missing_outcome)
    roles = ColumnRoles(
        action=action,
        outcome=outcome,
        propensity=propensity,
        unit=_named(table, options.unit),
        weight=_named(table, options.weight or source.weight),
        unique_id=_named(table, options.id or source.id),
        time=_named(table, options.time),
        metrics={name.removeprefix(prefix): name for name in choose_columns(table, options.metrics or [], [], prefix)},
        is_cost=is_cost,
        outcome_name=telling_name(outcome.removeprefix(prefix)),
        propensity_rule=rule,
        adaptive=bool(own and own.adaptive) if options.adaptive is None else options.adaptive,
        allow_pending=options.allow_pending,
        missing_outcome=options.missing_outcome,
        cap=options.cap,
    )
    roles = replace(roles, outdated=_outdated(roles, table))
    if own is not None:
        roles = _with_own_columns(roles, table, own)
    elif source.actions is not None and action == "action":
        roles = replace(roles, has_candidates=source.candidates is not None)
        prefixes = () if roles.has_candidates else (PROBABILITY, AVAILABLE)
        roles = _with_actions(roles, table, source.actions, source.action_features, prefixes)
    elif masked := metadata.labels_behind(AVAILABLE, table.names):
        roles = _with_actions(roles, table, masked, None, (AVAILABLE,))
    return _with_context(roles, table, options)
