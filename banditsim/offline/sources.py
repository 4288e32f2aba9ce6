"""Setting policies against a log: held in memory, or read in pieces if it is too large for that."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.data.design import LogGate, failed_checks
from banditsim.data.labels import find_label, match_labels
from banditsim.data.log import Log
from banditsim.errors import InputError, check_number, listing, near_miss
from banditsim.offline.adaptive import Stabiliser, row_weights
from banditsim.offline.target_policy import TargetPolicy, disagreement, importance_weights, predicts
from banditsim.offline.weights import Overlap, Pairing, PolicyWeights, WeightSums
from banditsim.policies.base import Policy
from banditsim.stats.plays import FailedCheck
from banditsim.stats.sample import Spool, weighted_rows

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


def on_settled_rows(source: "Log | LogScan", targets: Sequence[TargetPolicy]) -> list[TargetPolicy]:
    """The policies for `source.settled()`. One that is given row by row loses the same rows as the log."""
    if not isinstance(source, Log) or (rows := source.settled_rows) is None:
        return list(targets)
    return [replace(each, policy=each.choices(source).take(rows)) if each.is_row_by_row else each for each in targets]


def _pieces(scan: "LogScan", targets: Sequence[TargetPolicy]) -> Iterator[Log]:
    """Read only the columns that the policies look at."""
    columns, context = [], False
    for target in targets:
        named = [feature.name for feature in target.policy.features] if isinstance(target.policy, Policy) else None
        if target.column is not None:
            columns.append(target.column)
        elif target.is_row_by_row:
            raise InputError(
                "A log this large is read in pieces, so the policy cannot come row by row. Give column:COL or an "
                "object with .predict, or load the log with read_log first."
            )
        elif named is not None and not any(f"context:{name}" in scan.columns for name in named):
            columns += named
        else:
            context |= predicts(target.policy)
    return scan.chunks(columns=columns, context=context)


def scan_weights(
    scan: "LogScan",
    targets: Sequence[TargetPolicy],
    action_costs: Mapping[Any, float],
    *,
    paired: bool,
    progress: Callable[[float], None] | None,
) -> tuple[list[PolicyWeights], Log, list[FailedCheck]]:
    """One pass over the file for all policies; if `paired`, the last is the baseline.

    Also gives one row of the log, and the failed checks. Context is checked on the first piece alone.
    """
    first = next(filter(len, scan.chunks()), None)
    if first is None:
        raise InputError("The log has no rows with a reward.")
    example, failed, check = first.take([0]), failed_checks(first), LogGate()
    example.backlog = scan.backlog
    del first
    all_sums, stabiliser, apart = [WeightSums() for _ in targets], Stabiliser(), np.zeros(len(targets))
    own, ours, theirs, common = ([Spool(1 / len(targets) / (1 + 3 * paired)) for _ in targets] for _ in range(4))
    for gross in filter(len, _pieces(scan, targets)):
        piece = net_of_costs(gross, action_costs)
        check.add(gross)
        policies, units = [target.choices(piece) for target in targets], piece.unit_index
        mass = row_weights(piece, policies, stabiliser)
        for choices, sums, spool in zip(policies, all_sums, own, strict=True):
            spool.append(sums.add(piece, choices, mass))
        factor, played = 1.0 if mass is None else mass, (piece.action_index, piece.propensity)
        base = importance_weights(policies[-1], *played) * factor if paired else 0.0
        for at, choices in enumerate(policies[:-1] if paired else ()):
            weights = importance_weights(choices, *played) * factor
            apart[at] += np.sum(factor * disagreement(choices, policies[-1], piece))
            ours[at].append(weighted_rows(piece.reward, weights - base, units))
            theirs[at].append(weighted_rows(piece.reward, base - weights, units))
            if units is None:
                common[at].append(weighted_rows(piece.reward, weights * base))
        if progress:
            progress(all_sums[0].rows / scan.rows)
    found = []
    for at, (target, sums) in enumerate(zip(targets, all_sums, strict=True)):
        both = common[at].sample() if sums.unit_mass is None else None
        pairing = Pairing(float(apart[at] / sums.mass), ours[at].sample(), theirs[at].sample(), both)
        found.append(PolicyWeights(target, Overlap(sums, own[at].sample()), None, pairing))
    return found, example, [each for each in failed if each.name != "counts"] or check.failed_checks


def check_training(source: "Log | LogScan", targets: Iterable[TargetPolicy]) -> list[str]:
    """Refuse the rows that a policy was learnt from, on which it looks better than it is. Gives any doubts left."""
    doubts = []
    for target in targets:
        if isinstance(target.policy, Policy) and (training := target.policy.training) is not None:
            pieces = [source] if isinstance(source, Log) else _pieces(source, [target])
            advice = training.advice(has_splits=bool(getattr(target.policy, "depth", 0)))
            advice = " ".join(training.warnings("It")) or advice
            if shared := training.shared_rows(pieces, target.policy.features):
                rows = "this very log" if shared == training.rows else f"about {shared:,} of this log's rows"
                raise InputError(f"{target.name} was learnt from {rows}, which would flatter it. {advice}")
            doubts += training.warnings(target.name)
            if training.fingerprint.could_miss(len(source) if isinstance(source, Log) else source.rows):
                doubts.append(
                    f"Overlap with the log that {target.name} was learnt from could not be checked: too few of that "
                    "log's contexts are unique, or this one is too small. If they share rows, the figures flatter it."
                )
    return doubts


def carried_costs(targets: Iterable[TargetPolicy], actions: Sequence[Any]) -> dict[Any, float]:
    """The action costs that saved policies were learnt with, for the actions that the log has."""
    costs: dict[Any, float] = {}
    for target in targets:
        own = target.policy.action_costs if isinstance(target.policy, Policy) else {}
        for at, cost in zip(match_labels(actions, list(own)).tolist() if own else (), own.values(), strict=True):
            if at >= 0 and costs.setdefault(actions[at], cost) != cost:
                raise InputError(
                    f"The policies were learnt with different costs for {actions[at]}: {costs[actions[at]]:g} and "
                    f"{cost:g}. Say which holds, with --action-cost."
                )
    return costs


def net_of_costs(log: Log, action_costs: Mapping[Any, float]) -> Log:
    """The log with each action's cost taken from its reward, or added to its cost."""
    if not isinstance(action_costs, Mapping):
        raise InputError(f"action_costs must be a dict from action to cost, such as {{{log.actions[0]!r}: 0.1}}.")
    costs = np.zeros(len(log.actions))
    for label, cost in action_costs.items():
        costs[find_label(log.actions, label)] = check_number(f"The cost of action {label}", cost)
    if not costs.any():
        return log
    net = copy.copy(log)
    net.reward = log.reward - costs[log.action_index]
    net.full_rewards = None if log.full_rewards is None else log.full_rewards - costs
    return net


def outcome_log(log: Log, name: str) -> Log:
    """The log with another outcome in place of the reward, with no change of sign. It is NaN where that is missing."""
    other = copy.copy(log)
    other.reward, other.is_cost, other.outcome_name, other.full_rewards = log.metric(name), False, name, None
    if np.isinf(other.reward).any() or np.isnan(other.reward).all():
        raise InputError(f"Guardrail {name!r} must hold finite numbers.")
    return other


def log_notes(log: Log) -> Iterator[str]:
    yield from log.notes
    if log.adaptive:
        yield "The log is adaptive, so rows count less where the earlier rows' weights were heavy."
    if log.backlog is not None and not log.backlog.is_most:
        yield str(log.backlog)


def log_cautions(log: Log) -> list[str]:
    return [f"Most rewards are left out. {log.backlog}"] if log.backlog is not None and log.backlog.is_most else []
