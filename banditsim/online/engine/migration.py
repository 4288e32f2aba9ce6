"""Reading version 1 of the checkpoint, which had one model, one table of sums, and fewer columns in its log."""

from collections.abc import Callable
from typing import Any

import numpy as np

from banditsim.jit.compile import kernel
from banditsim.jit.structs import prefixed, within
from banditsim.migration.models import upgrade_model
from banditsim.online.engine.decision_log import join
from banditsim.online.engine.engine import Engine
from banditsim.online.engine.step import EngineState, rate_in_order
from banditsim.online.estimators import series
from banditsim.online.estimators.base import BASELINE, FUTILITY, PRECISION, SUCCESS
from banditsim.online.records import NO_UNIT, OBSERVED, DecisionBuffer, LogChunk, has_reward
from banditsim.storage import Arrays

_COUNTERS = ("key", "warmup", "head_start", "decided", "settled", "observed", "discarded", "defaulted")
# Version 1's table had a row for each of these sums, and a column for each figure.
_SUMS = {series.ORIGIN: 0, series.W: 1, series.WW: 2, series.WY: 3, series.WWY: 4, series.WWYY: 5, series.WWWYYY: 9}
_FIGURES = {"dream": (0, 7), "baselines": (2, 3, 4)}


def _chunk(first: int, old: Arrays, engine: Engine) -> LogChunk:
    rows, probabilities = old["decisions"], old["probabilities"]
    chunk = LogChunk.blank(first, len(rows), old["contexts"].shape[1], probabilities.shape[1], 0)
    renamed = {"greedy_propensity": "chance", "ordered_mean": "mean", "ordered_greedy": "greedy"}
    absent = {"unit": NO_UNIT, "time": np.nan, "staleness": 0}
    for name in chunk.decisions.dtype.names or ():
        chunk.decisions[name] = absent[name] if name in absent else rows[renamed.get(name, name)]
    chunk.contexts[:], chunk.probabilities[:] = old["contexts"], probabilities
    # With a floor, every action on offer had some probability. Predictions were not kept.
    chunk.predictions[:] = np.where((probabilities == 0) & (engine.state.clipper.floor > 0), -np.inf, np.nan)
    return chunk


def restore_version_1(
    engine: Engine, header: dict[str, Any], arrays: Arrays, adopt_chunks: Callable[[Engine, list[LogChunk]], None]
) -> None:
    state, untaught = engine.state, engine.model.copy()
    for name in _COUNTERS:
        setattr(state, name, int(arrays[name]))
    state.clipper.forced, state.scored = int(arrays["clipper.forced"]), int(arrays["tally.count"])
    state.exploration.seen, state.exploration.greedy_seen = (
        float(arrays[f"exploration.{n}"]) for n in ("seen", "greedy_seen")
    )
    if engine.config.exploration == "logistic":
        state.exploration.weights[:], state.exploration.gradients[:] = (
            arrays["exploration.weights"],
            arrays["exploration.gradients"],
        )
    _restore_stop(engine, within("watch", arrays))
    chunks = [_chunk(first, within(f"page.{index}", arrays), engine) for index, first in enumerate(header["pages"])]
    adopt_chunks(engine, chunks)
    whole = join(chunks, engine.columns)
    _restore_model(engine, arrays, whole)

    rows = whole.between(state.settled, state.decided).decisions
    waiting = rows["reward"][rows["status"] == OBSERVED]  # version 1 counted rewards as they arrived
    state.settled_rewards, state.reward_sum = state.observed - len(waiting), float(arrays["reward_sum"] - waiting.sum())
    state.played[:] = np.bincount(whole.decisions["action"], minlength=len(engine.actions))
    state.last_full_offer = -1 if len(whole) else state.decided - 1
    state.last_offered[:] = np.where(
        whole.predictions != -np.inf, whole.first + np.arange(len(whole))[:, None], -1
    ).max(axis=0, initial=-1)

    if whole.first == 0 and not state.head_start:
        engine.ordered, state.ordered, state.ordered_from = untaught, untaught.port, 0
        buffer = DecisionBuffer()
        buffer.show(whole)
        _rate_settled(state, buffer)
        state.fault.check()
        adopt_chunks(engine, [whole])
    else:
        engine.start_ordered_model()
        state.ordered_from, state.learnt[:] = state.decided, arrays["ridge.sums"][:, 0, 1]
    if whole.first:
        engine.estimators.start = state.settled
        engine.estimators.built.clear()
    engine.estimators.rebuild()
    if whole.first:
        _carry_over_sums(engine, within("tally", arrays))
        engine.notes.append(
            "banditsim 0.1 saved this experiment with no log in memory. dream and the baselines cover all of it; "
            f"the sequences, the other figures and the counts of actions start at decision {state.settled + 1:,}."
        )
    for name in engine.estimators.watched:
        engine.estimators.update(name)


def _restore_stop(engine: Engine, watch: Arrays) -> None:
    stopping, rules = engine.state.stopping, engine.config.rules
    stopping.fired, stopping.bound, stopping.action = int(watch["fired"]), float(watch["bound"]), -1
    stopping.decided, stopping.settled = int(watch["fired_at"]), int(watch["fired_on"])
    options = {FUTILITY: "threshold", SUCCESS: "threshold", PRECISION: "radius", BASELINE: "margin"}
    stopping.threshold = (
        getattr(rules[engine.stopped or ""], options[stopping.fired]) if stopping.fired in options else np.nan
    )


def _restore_model(engine: Engine, arrays: Arrays, whole: LogChunk) -> None:
    ridge = within("ridge", arrays)
    stored = prefixed("ridge", ridge | {"anchor": ridge["encoder.anchor"]}) | prefixed(
        "coverage", within("clipper", arrays)
    )
    if "taught" in arrays:  # a river model
        rows = whole.decisions[arrays["taught"]]
        stored["learnt"] = np.column_stack([rows["action"], rows["reward"], whole.contexts[arrays["taught"]]])
    low, high = (
        (ridge["reward_anchor"] + ridge[side][0] for side in ("low", "high")) if ridge["count"] else (np.inf, -np.inf)
    )
    stored["port"] = np.array([ridge["noise"], low, high, 0])
    engine.model.restore(upgrade_model(stored, engine.model.stored(), engine.model.spec))


def _carry_over_sums(engine: Engine, tally: Arrays) -> None:
    for name, figures in _FIGURES.items():
        sums = engine.estimators[name].sums
        for index, figure in enumerate(figures):
            sums.series.sums[index, list(_SUMS)] = tally["sums"][list(_SUMS.values()), figure]
            sums.series.sums[index, [series.COUNT, series.WWH]] = (
                tally["count"],
                tally["sums"][10, 0] * (name == "dream"),
            )
        outcomes, matched = sums.outcomes, float(tally["matched"])
        outcomes.lowest, outcomes.highest = float(tally["lowest"]), float(tally["highest"])
        outcomes.events, outcomes.residuals, outcomes.residual_squares = (
            matched - tally["at_zero"],
            matched,
            tally["surprise"],
        )
        clicks = {outcomes.lowest, outcomes.highest} <= {-1, 0, 1} and tally["at_lowest"] + tally[
            "at_highest"
        ] >= matched
        outcomes.unlike_clicks = not clicks and matched > 0


@kernel()
def _rate_settled(state: EngineState, buffer: DecisionBuffer) -> None:
    for row in range(state.settled):
        if has_reward(buffer.decisions[row]) and not state.fault.raised:
            rate_in_order(state, buffer, row)
            state.learnt[buffer.decisions[row].action] += 1
