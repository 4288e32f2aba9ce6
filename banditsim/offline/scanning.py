"""Setting policies against a log that is too large for memory, in one pass over its pieces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from banditsim.data.log import Log
from banditsim.errors import InputError
from banditsim.offline.adaptive import Stabiliser, row_weights
from banditsim.offline.choices import Choices, disagreement, importance_weights
from banditsim.offline.outcomes import net_of_costs
from banditsim.offline.slots import by_slot, choices_on
from banditsim.offline.target_policy import TargetPolicy, predicts
from banditsim.offline.weights import Gaps, Pairing, WeightedPolicy, extremes_of, matched_block, probed_gaps
from banditsim.policies.base import Policy
from banditsim.stats.predictors import Mask
from banditsim.stats.running import padded
from banditsim.stats.sample import Accumulator, Block, Sample, Spool
from banditsim.stats.sums import Floats, Sums
from banditsim.stats.tails import Extremes

if TYPE_CHECKING:
    from banditsim.data.streaming import LogScan


class ScannedPolicy(WeightedPolicy):
    """A policy's running sums, and its matching rows in a temporary file."""

    def __init__(self, target: TargetPolicy, share_of_memory: float) -> None:
        self.target = target
        self.row_count = 0
        self.total_mass = 0.0
        self._extremes = Extremes()
        self._gaps = Gaps()
        self._takes = np.zeros(0, bool)
        self._weights = Accumulator()
        self._weighted_rewards = Accumulator()
        self._matched = Spool(share_of_memory)
        self._ours = Spool(share_of_memory)
        self._theirs = Spool(share_of_memory)
        self._common = Spool(share_of_memory)
        self._differing_mass = 0.0

    def add(self, piece: Log, choices: Choices, mass: Floats, baseline: Choices | None) -> None:
        self.has_probabilities = piece.probabilities is not None
        self.row_count += len(piece)
        self.total_mass += float(mass.sum())
        self._extremes = extremes_of(piece, self._extremes)
        self._gaps = Gaps(*np.add(self._gaps, probed_gaps(piece, choices, mass)).tolist())
        self._takes = padded(self._takes, (len(piece.actions),))
        self._takes[: len(piece.actions)] |= choices.takes(len(piece.actions))
        self._matched.append(matched_block(piece, choices, mass))
        weights = mass * importance_weights(choices, piece.action_index, piece.propensity)
        self._weights.add(mass, weights, piece.unit_index)
        self._weighted_rewards.add(mass, weights * piece.reward, piece.unit_index)
        if baseline is not None:
            theirs = mass * importance_weights(baseline, piece.action_index, piece.propensity)
            self._differing_mass += float(np.sum(mass * disagreement(choices, baseline, piece)))
            self._ours.append(Block(piece.reward, weights - theirs, piece.unit_index, piece.weight))
            self._theirs.append(Block(piece.reward, theirs - weights, piece.unit_index, piece.weight))
            self._common.append(Block(piece.reward, weights * theirs))

    @property
    def extremes(self) -> Extremes:
        return self._extremes

    @cached_property
    def matched(self) -> Sample:
        return self._matched.sample()

    @property
    def takes(self) -> Mask:
        return self._takes

    @property
    def gaps(self) -> Gaps:
        return self._gaps

    @property
    def weight_sums(self) -> Sums:
        return self._weights.sums

    @property
    def weighted_reward_sums(self) -> Sums:
        return self._weighted_rewards.sums

    def paired_with(self, baseline: WeightedPolicy) -> Pairing:
        """With the baseline that it was scanned with."""
        share = self._differing_mass / self.total_mass
        return Pairing(share, self._ours.sample(), self._theirs.sample(), self._common.sample())


def pieces_for(scan: "LogScan", targets: Sequence[TargetPolicy]) -> Iterator[Log]:
    """The pieces that have rows, with only the columns that the policies look at."""
    columns = []
    needs_context = False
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
            needs_context |= predicts(target.policy)
    return filter(len, scan.chunks(columns=columns, context=needs_context))


def scan_policies(
    scan: "LogScan",
    targets: Sequence[TargetPolicy],
    action_costs: Mapping[Any, float],
    *,
    paired: bool,
    on_piece: Callable[[Log], None],
) -> list[ScannedPolicy]:
    """One pass over the file for all policies. If `paired`, the last is the baseline."""
    spools = len(targets) * (4 if paired else 1)
    policies = [ScannedPolicy(target, 1 / spools) for target in targets]
    stabiliser = Stabiliser()
    for gross in pieces_for(scan, targets):
        piece = by_slot(net_of_costs(gross, action_costs))
        all_choices = [choices_on(target, piece) for target in targets]
        mass = row_weights(piece, all_choices, stabiliser)
        mass = np.ones(len(piece)) if mass is None else mass
        for policy, choices in zip(policies, all_choices, strict=True):
            policy.add(piece, choices, mass, all_choices[-1] if paired and policy is not policies[-1] else None)
        on_piece(gross)
    return policies
