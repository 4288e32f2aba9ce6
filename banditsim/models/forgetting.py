"""When a model forgets, and how much: never, by a fixed half-life, or whenever it detects a change in the world."""

import math
from typing import Any

from banditsim import tuning
from banditsim.errors import check_choice, check_number
from banditsim.jit.calls import Fault, Hook, call, python_hook
from banditsim.jit.compile import inner
from banditsim.jit.structs import Struct, struct
from banditsim.models.changes import Detector, new_detector, review, rows_since_change, start_again

AUTOMATIC = "auto"


@struct
class Forgetting(Struct):
    """Rows are counted as the model learns them. A row's weight halves with each half-life on the `clock`."""

    derived = ("automatic", "declare", "action", "age", "fitted_rows", "parameters")

    automatic: int
    half_life: float  # in rows; infinite for none
    rows: int
    clock: float
    faded_at: int  # the row up to which the clock has run, and the model has forgotten
    due: float  # the half-lives that a change has added since

    detector: Detector
    changes: int
    start: int  # the row at which the latest was detected
    lasted: float  # about how many rows it had lasted by then

    declare: Hook  # into Python, to take note of a change that `action` has shown for `age` of its rows
    action: int
    age: float
    fitted_rows: float  # the weight of the rows in that action's fit
    parameters: float  # and the size of that fit


def check_half_life(given: Any) -> float | str | None:
    """TOML has no None, so the word stands for it."""
    if given is None:
        return None
    if isinstance(given, str):
        word = check_choice("half_life, unless it is a number,", given, (AUTOMATIC, "none"))
        return AUTOMATIC if word == AUTOMATIC else None
    check_number("half_life", given, at_least=1)
    return given


def new_forgetting(half_life: float | str | None, actions: int, fault: Fault) -> Forgetting:
    forgetting = Forgetting(
        automatic=half_life == AUTOMATIC,
        half_life=math.inf if half_life is None or isinstance(half_life, str) else half_life,
        detector=new_detector(actions),
    )
    forgetting.declare = python_hook(lambda: _declare_change(forgetting), fault)
    return forgetting


@inner(forceinline=True)
def memory(forgetting: Forgetting) -> float:
    """How many rows a running mean should rest on: the later half of those since the last change, or a half-life."""
    return min((forgetting.rows - forgetting.start) / 2, forgetting.half_life)


@inner(forceinline=True)
def clock_now(forgetting: Forgetting) -> float:
    return forgetting.clock + forgetting.due + (forgetting.rows - forgetting.faded_at) / forgetting.half_life


@inner()
def fade(forgetting: Forgetting) -> float:
    """The factor by which the model must now multiply the weights of all its rows."""
    rows = forgetting.rows - forgetting.faded_at
    half_lives = forgetting.due + rows / forgetting.half_life
    forgetting.clock += half_lives
    forgetting.due = 0.0
    forgetting.faded_at = forgetting.rows
    if forgetting.changes:
        forgetting.half_life += tuning.HALF_LIFE_GROWTH * rows / forgetting.changes
    return 0.5**half_lives


@inner(forceinline=True)
def look_for_change(forgetting: Forgetting, action: int, noise: float, fitted_rows: float, parameters: float) -> None:
    """Call it when the detector asks for a review. After a change, `due` is above 0 until the model calls `fade`."""
    age = review(forgetting.detector, action, noise, fitted_rows, forgetting.rows)
    if age >= 0:
        forgetting.action = action
        forgetting.age = age
        forgetting.fitted_rows = fitted_rows
        forgetting.parameters = parameters
        call(forgetting.declare)


def _declare_change(forgetting: Forgetting) -> None:
    """Old rows lose at least half of their weight, and nearly all if the change was quickly seen."""
    detector = forgetting.detector
    stretch = forgetting.rows - forgetting.start
    kept_rows = tuning.KEPT_AFTER_CHANGE * forgetting.age + forgetting.parameters / 2
    half_life = min(tuning.HALF_LIFE_AFTER_CHANGE * stretch, forgetting.half_life)
    forgetting.due += math.log2(max(forgetting.fitted_rows / kept_rows, 2.0))
    forgetting.half_life = max(half_life, forgetting.parameters * len(detector.tallies))
    forgetting.lasted = stretch * forgetting.age / rows_since_change(detector, forgetting.action)
    forgetting.faded_at = forgetting.rows
    forgetting.start = forgetting.rows
    forgetting.changes += 1
    start_again(detector, forgetting.changes)
