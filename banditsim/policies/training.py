"""What a policy remembers of the log that it was learnt from: enough to recognise it, and its held-out figures."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from banditsim import tuning
from banditsim.data.context import as_context
from banditsim.data.features import Context, Feature
from banditsim.data.log import Log
from banditsim.errors import InputError, listing
from banditsim.interval import Interval

Hashes = NDArray[np.uint64]

SAMPLE_ROWS = 256
_BLOCK_ROWS = 1 << 15


def _mixed(hashes: Hashes, more: NDArray[Any]) -> Hashes:
    hashes = (hashes ^ more) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray(hashes ^ (hashes >> np.uint64(29)))


def _bits(numbers: NDArray[np.float64]) -> NDArray[np.uint32]:
    """Single precision, so that a trip through a text file changes nothing."""
    with np.errstate(over="ignore"):
        return np.where(np.isnan(numbers), np.float32(np.inf), numbers.astype(np.float32) + np.float32(0)).view(
            np.uint32
        )


def _row_hashes(log: Log, context: Context) -> tuple[Hashes, Hashes]:
    """A hash of each row's context, and one of its action and outcome."""
    contexts = np.empty(len(log), np.uint64)
    for start in range(0, len(log), _BLOCK_ROWS):
        block = _bits(context.values[start : start + _BLOCK_ROWS])
        hashes = np.ones(len(block), np.uint64)
        for column in block.T:
            hashes = _mixed(hashes, column)
        contexts[start : start + _BLOCK_ROWS] = hashes
    names = b"".join(hashlib.sha256(ascii(str(label)).encode()).digest()[:8] for label in log.actions)
    return contexts, _mixed(np.frombuffer(names, "<u8")[log.action_index], _bits(log.reward))


def _total(contexts: Hashes, outcomes: Hashes) -> int:
    return int(_mixed(_mixed(contexts, outcomes), outcomes).sum())


@dataclass(frozen=True)
class Fingerprint:
    """Hashes that do not depend on the order of rows: one of the whole log, and those of a sample of its rows.

    The sample is the rows with the smallest hashes among those whose context occurs once (a bottom-k sketch; Broder,
    1997). The same people in a later trial share contexts with it, but their actions and outcomes agree only by chance.
    """

    rows: int
    digest: str
    sample: str  # in hexadecimal: the hashes of the contexts in rising order, then those of their outcomes
    chance: float  # that a row has the action and outcome of another

    @classmethod
    def of(cls, log: Log, context: Context | None = None) -> Self:
        """`context` has the policy's features, if they are not all of the log's."""
        contexts, outcomes = _row_hashes(log, log.require_context("a policy") if context is None else context)
        distinct, counts = np.unique(contexts, return_counts=True)
        single = distinct[counts == 1][:SAMPLE_ROWS]
        rows = np.flatnonzero(contexts <= single.max(initial=0))
        rows = rows[np.isin(contexts[rows], single)]
        rows = rows[contexts[rows].argsort()]
        chance = np.square(np.unique(outcomes, return_counts=True)[1] / len(log)).sum()
        sample = np.concatenate([contexts[rows], outcomes[rows]]).astype(">u8").tobytes().hex()
        return cls(len(log), f"{_total(contexts, outcomes):016x}", sample, float(chance))

    def could_miss(self, rows: int) -> bool:
        """Whether a log of this size could be made of training rows, and yet hold too few of the sample to be known."""
        sampled = len(self.sample) // 32
        share = min(rows, self.rows - 1) / self.rows
        too_few = (hits for hits in range(sampled + 1) if self.chance**hits > tuning.FALSE_MATCH_RATE)
        missed = sum(math.comb(sampled, hits) * share**hits * (1 - share) ** (sampled - hits) for hits in too_few)
        return missed > tuning.MISSED_MATCH_RATE

    def shared_rows(self, logs: Iterable[Log], features: Sequence[Feature]) -> int:
        """About how many training rows are among these pieces of a log."""
        sampled, expected = np.frombuffer(bytes.fromhex(self.sample), ">u8").astype(np.uint64).reshape(2, -1)
        total = 0
        seen = np.zeros(len(sampled))
        agrees = np.zeros(len(sampled), bool)
        for log in logs:
            context = _context(log, features)
            if context is None:
                return 0
            contexts, outcomes = _row_hashes(log, context)
            total += _total(contexts, outcomes)
            rows = np.flatnonzero(contexts <= sampled.max(initial=0))
            rows = rows[np.isin(contexts[rows], sampled)]
            places = np.searchsorted(np.sort(sampled), contexts[rows])
            seen += np.bincount(places, minlength=len(sampled))
            agrees[places[outcomes[rows] == expected[places]]] = True
        if total % 2**64 == int(self.digest, 16):
            return self.rows
        by_chance = np.prod(1 - (1 - self.chance) ** seen[agrees])
        if by_chance > tuning.FALSE_MATCH_RATE or agrees.sum() < tuning.LEAST_AGREEMENT * np.count_nonzero(seen):
            return 0
        return min(round(self.rows * float(agrees.mean())), self.rows - 1)  # all of them would claim the same log


def _context(log: Log, features: Sequence[Feature]) -> Context | None:
    if not features:
        return Context((), np.empty((len(log), 0)))
    for source in (log.context, log.table):
        try:
            if source is not None:
                return as_context(source, features)
        except InputError:
            continue  # it lacks a column that the policy was learnt with
    return None


@dataclass(frozen=True)
class Training:
    """`figures` are the held-out ones of `learn_tree`, in the log's units and net of action costs.

    `failed_checks` has the name of each check of the design that the log failed, with the columns at fault.
    """

    fingerprint: Fingerprint
    delta: float
    shift: str
    level: float
    best_action: Any
    figures: Mapping[str, Interval]
    failed_checks: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.fingerprint.rows

    def shared_rows(self, logs: Iterable[Log], features: Sequence[Feature]) -> int:
        """0 for a fresh log, `rows` for the training log in any order, and otherwise about how many rows they share."""
        return self.fingerprint.shared_rows(logs, features)

    def warnings(self, name: str) -> list[str]:
        """What whoever uses the policy of this name must be told."""
        return [
            f"{name} was learnt from a log that failed the check of its design ({check}"
            f"{f': {listing(columns)}' if columns else ''}). Do not use it: mend the log and learn again."
            for check, columns in self.failed_checks.items()
        ]

    def advice(self, *, has_splits: bool) -> str:
        """What to quote instead of an in-sample figure. `gain_mean` is the best tree's, even if that was not kept."""
        mean, gain = (self.figures.get(name, Interval()) for name in ("held_out_mean", "gain_mean"))
        if mean.value is None:
            return "It has no held-out figures, so evaluate it on rows that it has not seen."
        lead = ""
        if has_splits and gain.value is not None:
            lead = f", and its gain over always choosing {self.best_action} was {gain}"
        return f"On held-out rows its mean was {mean}{lead}. Quote that, or evaluate it on rows that it has not seen."

    def to_dict(self) -> dict[str, Any]:
        figures = {name: figure.to_dict() for name, figure in self.figures.items()}
        settings = {"delta": self.delta, "shift": self.shift, "level": self.level, "best_action": self.best_action}
        failed = {"failed_checks": {name: list(columns) for name, columns in self.failed_checks.items()}}
        return {**settings, "figures": figures, **(failed if self.failed_checks else {}), **asdict(self.fingerprint)}
