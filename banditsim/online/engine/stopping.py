"""The built-in stopping rules, as the step kernel checks them after every score."""

from banditsim.jit.compile import inner
from banditsim.jit.structs import Struct, struct
from banditsim.online.estimators import sequences
from banditsim.online.estimators.dream import CEILING, DREAM, GAIN, Tally, mean_of
from banditsim.online.estimators.sequences import Sequence

RUNNING, FUTILITY, SUCCESS, PRECISION, BASELINE, CUSTOM = range(6)
RULE_NAMES = {FUTILITY: "futility", SUCCESS: "success", PRECISION: "precision", BASELINE: "baseline"}
NO_BASELINE = -1


@struct
class Watch(Struct):
    """Thresholds, NaN where a rule is off, and the first rule that fired with the bound that made it fire."""

    armed: int
    futility: float
    success: float
    precision: float
    baseline: int
    share: float  # of decisions that go to the baseline
    margin: float
    final: int  # a stop ends the run, so no later score may move the bounds that it was based on
    fired: int
    fired_at: int  # decisions made by then
    fired_on: int  # decisions settled by then
    bound: float


@inner(forceinline=True)
def _fire(watch: Watch, tally: Tally, rule: int, bound: float) -> None:
    tally.stopped_on = 0 if rule == PRECISION else tally.count
    watch.fired, watch.bound, watch.armed = rule, bound, 0


@inner(forceinline=True)
def check(watch: Watch, sequence: Sequence, tally: Tally) -> None:
    """A bound lies beyond its mean, so most steps are settled by comparing the mean."""
    if mean_of(tally, DREAM) > watch.success:
        bound = sequences.value_bound(sequence, tally, -1.0)
        if bound > watch.success:
            return _fire(watch, tally, SUCCESS, bound)
    if min(mean_of(tally, CEILING), tally.high) < watch.futility:
        bound = sequences.ceiling(sequence, tally)
        if bound < watch.futility:
            return _fire(watch, tally, FUTILITY, bound)
    if mean_of(tally, GAIN) > watch.margin:
        bound = sequences.gain_bound(sequence, tally)
        if bound > watch.margin:
            return _fire(watch, tally, BASELINE, bound)
    if watch.precision > 0:
        bound = (sequences.value_bound(sequence, tally, 1.0) - sequences.value_bound(sequence, tally, -1.0)) / 2
        if bound <= watch.precision:
            return _fire(watch, tally, PRECISION, bound)
    return None
