"""Opening a log, and preparing its rows in the one way that `evaluate` and `learn` share."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditsim import limits
from banditsim.data.labels import match_labels
from banditsim.data.log import Log
from banditsim.errors import InputError, listing, near_miss
from banditsim.offline.choices import Choices
from banditsim.offline.outcomes import first_rows_if_sticky, net_of_costs, totals_by_unit, visits_depend_on_action
from banditsim.offline.scanning import pieces_for
from banditsim.offline.slots import by_slot, choices_on
from banditsim.offline.target_policy import TargetPolicy
from banditsim.policies.base import Policy
from banditsim.stats.crossfit import Rows

if TYPE_CHECKING:
    from banditsim.data.streaming import LogScan

# Past either size, a Parquet log stays on disk whenever the question allows.
ROWS_IN_MEMORY = 10_000_000
CELLS_IN_MEMORY = 200_000_000


def _is_large(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    from banditsim.data.tables.formats import is_parquet, open_source

    if not is_parquet(Path(source)):
        return False
    found = open_source(Path(source))
    rows = found.rows or 0
    return rows > ROWS_IN_MEMORY or rows * len(found.names) > CELLS_IN_MEMORY


def check_reading(function: Callable[..., Any], reading: dict[str, Any]) -> None:
    """Options that a function does not take itself must be those of `read_log`."""
    if reading:
        from banditsim.data.logs.reading import read_log

        known = [*(function.__kwdefaults__ or ()), *(read_log.__kwdefaults__ or ())]
        for name in reading.keys() - known:
            raise InputError(f"{function.__name__} has no option {name!r}.{near_miss(name, known)}")


def open_log(source: Any, options: dict[str, Any], *, in_pieces: bool, seed: int) -> "Log | LogScan":
    """`in_pieces` says whether the question can be answered without holding the log in memory."""
    if isinstance(source, Log) and options.keys() == {"missing_outcome"}:
        how = options["missing_outcome"]
        return source if how is None else source.without_missing(how, seed=seed)
    if isinstance(source, Log) or hasattr(source, "chunks"):
        if options:
            raise InputError(f"{listing(options)}: these options are for reading a file, and this log is read already.")
        if not in_pieces and not isinstance(source, Log):
            raise InputError(
                "A log that is read in pieces gives stable joint values of all its rows only. Load it with read_log."
            )
        return source
    needs_all_rows = options.get("time") is not None or options.get("propensity") == "estimate"
    needs_all_rows |= options.get("missing_outcome") == "reweight"
    if in_pieces and not needs_all_rows and _is_large(source):
        from banditsim.data.streaming import scan_log

        return scan_log(source, **options)
    from banditsim.data.logs.reading import read_log

    return read_log(source, seed=seed, **options)


def guardrail_names(guardrail: str | Sequence[str] | None) -> list[str]:
    return list(dict.fromkeys([guardrail] if isinstance(guardrail, str) else guardrail or ()))


def reading_options(log: Any, reading: dict[str, Any], guardrails: Sequence[str], across: str | None) -> dict[str, Any]:
    """Guardrails are no context. Nor is the column of sites or periods, unless propensities are to be estimated."""
    if isinstance(log, Log):
        return reading
    options = {"metrics": guardrails, **reading} if guardrails else dict(reading)
    if across is not None and reading.get("context") == "all" and reading.get("propensity") != "estimate":
        excluded = reading.get("exclude") or []
        options["exclude"] = f"{excluded},{across}" if isinstance(excluded, str) else [*excluded, across]
    return options


@dataclass(frozen=True)
class PreparedLog:
    """`log` has the rows that are analysed: the settled ones, net of action costs, and perhaps one for each unit."""

    whole: Log
    settled: Log  # as they were read
    log: Log
    positions: Rows | None  # of those rows in `whole`, unless they are all of it
    by_visit: Log | None  # where `log` has each unit's totals, the rows that they are the totals of

    @classmethod
    def of(
        cls, whole: Log, action_costs: Mapping[Any, float], guardrails: Sequence[str], *, by_unit: bool = False
    ) -> "PreparedLog":
        """Where actions were drawn for whole units, a mean over rows misses their effect on the number of visits.

        Units' totals are then taken if the visits show such an effect, and with `by_unit` in any case.
        """
        settled = whole.settled()
        if not len(settled):
            raise InputError("The log has no rows with a reward.")
        if settled.propensity is None:
            raise InputError("The log has no propensities. Give a column, a number, uniform or estimate.")
        net = net_of_costs(settled, action_costs)
        positions = whole.settled_rows
        first = first_rows_if_sticky(net)
        if first is None or not (by_unit or visits_depend_on_action(net, first)):
            return cls(whole, settled, net, positions, None)
        totals = totals_by_unit(net, first, guardrails)
        return cls(whole, settled, totals, first if positions is None else positions[first], net)

    def choices(self, target: TargetPolicy) -> Choices:
        """A policy that is given row by row loses the same rows as the log."""
        if target.is_row_by_row and self.positions is not None:
            whole = self.whole if self.log.actions_are_items else by_slot(self.whole)
            return choices_on(target, whole).take(self.positions)
        return choices_on(target, self.log)

    def by_slot(self) -> "PreparedLog":
        return replace(self, log=by_slot(self.log))

    def by_item(self, purpose: str) -> "PreparedLog":
        """Itself, unless it has too many candidates' items for each to be an action."""
        if self.log.actions_are_items:
            hint = f"{purpose} takes each item as an action. Use evaluate with --policy, which has no such limit."
            limits.check_limit("Items among the candidates", len(self.log.actions), limits.ACTIONS, hint)
        return self


def check_training(source: "Log | LogScan", targets: Iterable[TargetPolicy]) -> list[str]:
    """Refuse the rows that a policy was learnt from, on which it looks better than it is. Gives any warnings left."""
    warnings = []
    for target in targets:
        policy = target.policy
        if not isinstance(policy, Policy) or policy.training is None:
            continue
        training = policy.training
        pieces = [source] if isinstance(source, Log) else pieces_for(source, [target])
        shared = training.shared_rows(pieces, policy.features)
        if shared:
            rows = "this very log" if shared == training.rows else f"about {shared:,} of this log's rows"
            advice = " ".join(training.warnings("It")) or training.advice(has_splits=bool(getattr(policy, "depth", 0)))
            raise InputError(f"{target.name} was learnt from {rows}, which would flatter it. {advice}")
        warnings += training.warnings(target.name)
        if training.fingerprint.could_miss(len(source) if isinstance(source, Log) else source.rows):
            warnings.append(
                f"Overlap with the log that {target.name} was learnt from could not be checked: too few of that "
                "log's contexts are unique, or this one is too small. If they share rows, the figures flatter it."
            )
    return warnings


def carried_costs(targets: Iterable[TargetPolicy], actions: Sequence[Any]) -> dict[Any, float]:
    """The action costs that saved policies were learnt with, for the actions that the log has."""
    costs: dict[Any, float] = {}
    for target in targets:
        if not isinstance(target.policy, Policy) or not target.policy.action_costs:
            continue
        own = target.policy.action_costs
        for at, cost in zip(match_labels(actions, list(own)).tolist(), own.values(), strict=True):
            if at >= 0 and costs.setdefault(actions[at], cost) != cost:
                raise InputError(
                    f"The policies were learnt with different costs for {actions[at]}: {costs[actions[at]]:g} and "
                    f"{cost:g}. Say which holds, with --action-cost."
                )
    return costs


def log_notes(log: Log) -> list[str]:
    notes = list(log.notes)
    if log.adaptive:
        notes.append("The log is adaptive, so rows count less where the earlier rows' weights were heavy.")
    if log.backlog is not None and not log.backlog.is_most:
        notes.append(str(log.backlog))
    return notes


def log_warnings(log: Log) -> list[str]:
    return [f"Most rewards are left out. {log.backlog}"] if log.backlog is not None and log.backlog.is_most else []
