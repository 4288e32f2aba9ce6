"""What the compiled step works on."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from banditsim.agents.clipping import Clipper
from banditsim.agents.scores import ActionScores
from banditsim.jit.calls import Fault, Hook
from banditsim.jit.compile import inner
from banditsim.jit.structs import Cube, Integers, Matrix, Struct, struct
from banditsim.models.base import ModelPort
from banditsim.online.engine.exploration import Exploration
from banditsim.online.records import DecisionBuffer, Items

Mask = Annotated[NDArray[np.bool_], np.bool_, 2]
NOTHING = -1


@struct
class Requests(Struct):
    """What is known before each of some decisions. What a run lacks is empty."""

    contexts: Matrix
    available: Mask
    items: Items  # the candidate in each slot, or -1
    candidates: Cube
    units: Integers

    @classmethod
    def of(
        cls, contexts: Any, available: Any = None, items: Any = None, candidates: Any = None, units: Any = None
    ) -> "Requests":
        def table(given: Any, dtype: type, dimensions: int) -> Any:
            return np.empty((0,) * dimensions, dtype) if given is None else np.ascontiguousarray(given, dtype)

        return cls(
            contexts=table(contexts, np.float64, 2),
            available=table(available, np.bool_, 2),
            items=table(items, np.int32, 2),
            candidates=table(candidates, np.float64, 3),
            units=table(units, np.int64, 1),
        )


@struct
class EngineState(Struct):
    """All that the step works on. Arrays that are by action have an entry for each item where there are candidates.

    Decisions before `settled` are final. The next one waits for its reward, and holds back all after it, so that quick
    rewards count no more than slow ones.
    """

    derived = (
        *("model", "ordered", "scores", "buffer", "fault", "rule", "learn", "explore", "has_second_model", "published"),
        *("rescale", "baseline", "share", "futility", "sticky", "pause_at_settled", "pause_at_observed"),
        *("unit", "time", "predicted", "first_best", "forcing"),
    )

    model: ModelPort  # learns each reward as it arrives, and makes the decisions
    ordered: ModelPort  # the in-order model
    scores: ActionScores
    clipper: Clipper
    exploration: Exploration
    buffer: DecisionBuffer
    fault: Fault
    rule: Hook
    learn: Hook
    explore: Hook
    has_second_model: int
    published: int
    rescale: int
    baseline: int  # the action that a `Baseline` monitor needs played, or NOTHING
    share: float  # of decisions that it gets besides the agent's; NaN for half in all
    futility: float  # that monitor's threshold, or minus infinity
    sticky: int
    pause_at_settled: int  # a kernel returns to Python once either count is reached
    pause_at_observed: int
    key: int
    warmup: int
    head_start: int  # rows of a warm start, which count towards the agent's schedules

    decided: int
    observed: int
    discarded: int
    settled: int
    settled_rewards: int
    scored: int
    defaulted: int
    reward_sum: float
    first_rewarded: int  # the step of the first settled reward, and that reward
    origin: float
    changed_at: int  # the decisions made when the model last detected a change
    played: Integers
    learnt: Integers  # each action's settled rewards
    retired_at: Integers
    last_offered: Integers  # the latest step at which each action was among only some, and at which all were on offer
    last_full_offer: int
    assigned: Integers  # each sticky unit's action, or NOTHING, and the probabilities that it was drawn from
    assigned_probabilities: Matrix

    unit: int  # the rest is of the decision in hand
    time: float
    predicted: int  # the step that the model last predicted, if it has not changed since
    first_best: int
    forcing: int


@inner(forceinline=True)
def failed(state: EngineState) -> bool:
    """Whether a user's code went wrong. Python raises the error once the kernel has returned."""
    return (state.fault.raised | state.scores.invalid) != 0


@inner(forceinline=True)
def must_pause(state: EngineState) -> bool:
    return state.settled >= state.pause_at_settled or state.observed >= state.pause_at_observed or failed(state)
