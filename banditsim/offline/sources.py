"""Setting policies against a log: held in memory, or read in pieces if it is too large for that."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditsim.data.log import Log
from banditsim.errors import InputError, listing, near_miss
from banditsim.offline.target_policy import Choices, TargetPolicy, importance_weights, predicts
from banditsim.offline.weights import Overlap, PolicyWeights, WeightSums
from banditsim.policies.base import Policy
from banditsim.stats.sample import Floats, Spool, weighted_rows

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
    if isinstance(source, Log) or hasattr(source, "chunks"):
        if options:
            raise InputError(f"{listing(options)}: these options are for reading a file, and this log is read already.")
        if not in_pieces and not isinstance(source, Log):
            raise InputError("A log that is read in pieces gives stable joint values only. Load it with read_log.")
        return source
    needs_all_rows = options.get("time") is not None or options.get("propensity") == "estimate"
    if in_pieces and not needs_all_rows and _is_large(source):
        from banditsim.data.streaming import scan_log

        return scan_log(source, **options)
    from banditsim.data.logs.reading import read_log

    return read_log(source, seed=seed, **options)


def _pieces(scan: "LogScan", targets: Sequence[TargetPolicy]) -> Iterator[Log]:
    """Read only the columns that the policies look at."""
    columns, context = [], False
    for target in targets:
        named = [feature.name for feature in target.policy.features] if isinstance(target.policy, Policy) else None
        if target.column is not None:
            columns.append(target.column)
        elif not target.is_rule:
            raise InputError(
                "A log this large is read in pieces, so the policy cannot come row by row. Give column:COL or an "
                "object with .predict, or load the log with read_log first."
            )
        elif named is not None and not any(f"context:{name}" in scan.columns for name in named):
            columns += named
        else:
            context |= predicts(target.policy)
    return scan.chunks(columns=columns, context=context)


def _weights(choices: Choices, piece: Log, sums: WeightSums) -> Floats:
    weights = importance_weights(choices, piece.action_index, piece.propensity)
    return weights if sums.stabilisers is None else weights * sums.stabilisers


def scan_weights(
    scan: "LogScan", targets: Sequence[TargetPolicy], *, paired: bool, progress: Callable[[float], None] | None
) -> tuple[list[PolicyWeights], Log]:
    """One pass over the file for all policies; if `paired`, the last is the baseline. Also gives one row of the log."""
    all_sums = [WeightSums() for _ in targets]
    own, shared = ([Spool(1 / len(targets)) for _ in targets] for _ in range(2))
    example = None
    for piece in filter(len, _pieces(scan, targets)):
        choices = [target.choices(piece) for target in targets]
        for chosen, sums, spool in zip(choices, all_sums, own, strict=True):
            spool.append(sums.add(piece, chosen))
        if paired:
            theirs = _weights(choices[-1], piece, all_sums[-1])
            for chosen, sums, spool in zip(choices[:-1], all_sums, shared, strict=False):
                spool.append(weighted_rows(piece.reward, theirs * _weights(chosen, piece, sums)))
        example = example or piece.take([0])
        if progress:
            progress(all_sums[0].rows / scan.rows)
    if example is None:
        raise InputError("The log has no rows with a reward.")
    parts = zip(targets, all_sums, own, shared, strict=True)
    return [PolicyWeights(target, Overlap(sums, a.sample()), None, b.sample()) for target, sums, a, b in parts], example


def log_notes(log: Log, pending: int) -> Iterator[str]:
    yield from log.notes
    if log.adaptive:
        yield "The log is adaptive, so rows count less where the earlier rows' weights were heavy."
    if pending:
        yield f"{pending:,} decisions await a reward and are left out, so quick outcomes are over-represented."
