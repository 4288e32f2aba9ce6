"""Setting policies against a log: held in memory, or read in pieces if it is too large for that."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from banditsim.data.log import Log
from banditsim.errors import InputError, listing
from banditsim.offline.choices import importance_weights
from banditsim.offline.evidence import Evidence, Tally
from banditsim.offline.sample import Floats, weighted_rows
from banditsim.offline.spool import Spool
from banditsim.offline.targets import Target
from banditsim.offline.trial import Trial

if TYPE_CHECKING:
    from banditsim.data.streaming import LogScan

CELLS_IN_MEMORY = 30_000_000


def open_log(source: Any, options: dict[str, Any], *, in_pieces: bool) -> "Log | LogScan":
    """`in_pieces` says whether the question allows a large Parquet log to stay on disk."""
    if isinstance(source, Log) or hasattr(source, "chunks"):
        if options:
            raise InputError(f"{listing(options)}: these options are for reading a file, and this log is read already.")
        if not in_pieces and not isinstance(source, Log):
            raise InputError("A log that is read in pieces gives stable joint values only. Load it with read_log.")
        return source
    from banditsim.data.logfiles import read_log

    return read_log(source, **options)


def _weights(target: Target, piece: Log, tally: Tally) -> Floats:
    weights = importance_weights(target.choices(piece), piece.action_index, piece.propensity)
    return weights if tally.stabilisers is None else weights * tally.stabilisers


def scan_trials(
    scan: "LogScan", targets: Sequence[Target], baseline: Target | None, progress: Callable[[float], None] | None
) -> tuple[list[Trial], Log]:
    """One pass over the file for all policies, the baseline last. Also gives a piece, which shows the kind of log."""
    everyone = [*targets, baseline] if baseline else list(targets)
    for target in everyone:
        if not target.is_rule and target.column is None:
            raise InputError("A log this large is read in pieces, so give the policy as column:COL or with .predict.")
    tallies = [Tally() for _ in everyone]
    own, shared = ([Spool(1 / len(everyone)) for _ in everyone] for _ in range(2))
    sample = None
    for piece in filter(len, scan.chunks()):
        for target, tally, spool in zip(everyone, tallies, own, strict=True):
            spool.append(tally.add(piece, target.choices(piece)))
        if baseline:
            theirs = _weights(baseline, piece, tallies[-1])
            for target, tally, spool in zip(targets, tallies, shared, strict=False):
                spool.append(weighted_rows(piece.reward, theirs * _weights(target, piece, tally)))
        sample = sample or piece.take([0])
        if progress:
            progress(tallies[0].rows / scan.rows)
    if sample is None:
        raise InputError("The log has no rows with a reward.")
    parts = zip(everyone, tallies, own, shared, strict=True)
    return [Trial(target, Evidence(tally, a.sample()), None, b.sample()) for target, tally, a, b in parts], sample
