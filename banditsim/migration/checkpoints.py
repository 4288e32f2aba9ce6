"""A checkpoint of an earlier version as one of version 3. One of version 1 first becomes one of version 2.

The header keeps its "version", by which the steps that need a model or a world know that there is work for them.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from banditsim import limits
from banditsim.errors import InputError
from banditsim.jit.structs import prefixed, within
from banditsim.migration.models import upgrade_model
from banditsim.migration.rows import DECISION, Rows, joined, logged_rows, remembered_rows, upgraded_tables
from banditsim.migration.settings import earlier_defaults, upgraded_schema
from banditsim.migration.totals import OldSums, late_totals
from banditsim.migration.version1 import NEVER, as_version_2, design_of
from banditsim.stats.late import LATE, NO_LATE
from banditsim.storage import Arrays

Header = dict[str, Any]
Parts = Callable[[Header], Iterator[Any]]  # gives a `Log` of each complete part of the folder that a header describes

VERSION = 3
SCORED_BYTES = 2**29  # the most memory that a folder's rows may take while they are scored again
_STOPS = ("", "futility", "success", "precision", "baseline", "", "winner", "no_winner", "guardrail", "drift")
_OF_GREEDY = ("dream", "sequence", "baselines")
_OF_ACTIONS = ("values", "pairs", "gain")


def upgraded(header: Header, arrays: Arrays, path: Path, parts: Parts | None = None) -> tuple[Header, Arrays]:
    if header["version"] == VERSION:
        return header, arrays
    if header["version"] == 1:
        header, arrays = as_version_2(header, arrays, path)
    is_live = "design" in header
    design = header["design"] if is_live else design_of(header["settings"])
    window = header["window"] if is_live else {"length": header["settings"]["window"], "by_clock": True}
    held = joined(Rows.stored("chunk", header["chunks"], arrays))
    new_header = header | _described(header, arrays, design) | (_live(header, arrays, held.first) if is_live else {})
    new = {name: array for name, array in arrays.items() if not name.startswith(("chunk.", "recent.", "estimator."))}
    if not design["sticky"]:
        new["step.assigned_probabilities"] = np.empty((0, 0))
    if arrays["step.head_start"] and "ordered.port" not in arrays:  # after a warm start there are now two models
        new |= prefixed("ordered", within("model", arrays))
    if is_live:
        new |= {"late_steps": arrays["late"], "progress": arrays["history"]}
    if header["action_features"] is not None:
        new["catalogue"] = arrays["action_features"]

    earlier = remembered_rows(header, arrays, held.first)
    logged = []
    if held.first and parts is not None and new_header.get("folder"):
        logged = _from_folder(parts(new_header["folder"]), header, arrays, held, earlier)
    chunks = [*(logged or earlier), held]
    for index, rows in enumerate(chunks):
        new |= prefixed(f"chunk.{index}", upgraded_tables(rows, arrays, window, new.get("catalogue")))
    new_header["chunks"] = [rows.first for rows in chunks]
    new["step.changed_at"] = np.asarray(0)
    if logged and arrays["step.played"].sum() < held.stop:
        new |= _counts(chunks, arrays)
    if held.first:
        old = OldSums(header, arrays | new, design, _settled_plays(new, held), has_context=held.contexts.shape[1] > 0)
        _go_on_from_sums(new_header, new, old, held, has_all_rows=bool(logged))
    else:
        _score_again(new_header, new, held, window)
    return new_header, new


def model_state(header: Header, stored: Arrays, model: Any, catalogue: Any) -> Arrays:
    """The arrays for `model.restore`. Converting them needs the new model, which has learnt nothing."""
    return stored if header["version"] == VERSION else upgrade_model(stored, model.stored(), model.spec, catalogue)


def _described(header: Header, arrays: Arrays, design: Header) -> Header:
    """The monitors are judged from here on: what they said of the earlier decisions stands."""
    settled = int(arrays["step.settled"])
    retired_at = arrays["step.retired_at"].tolist()
    stop = _stop(header, within("step.stopping", arrays))
    notes = list(header["notes"])
    if stop and stop["monitor"] in ("winner", "no_winner", "baseline") and design["sticky"] and header["units"]:
        notes.append(
            "This verdict was given by an earlier banditsim, which compared the actions by visit. They are now "
            "compared by each unit's total reward, so check that the table of actions agrees."
        )
    if arrays["step.head_start"] and "futility" in design["rules"]:
        notes.append(
            "An earlier banditsim gave this experiment its warm start, and let the ceiling rest on that log too. If "
            "rewards have changed since that log was made, a stop for futility may be wrong."
        )
    return {
        "defaults": earlier_defaults(header, design),
        "judged": settled,
        "stop": stop,
        "retired_after": [[action, min(step, settled)] for action, step in enumerate(retired_at) if step != NEVER],
        "late_count": int(arrays["step.late.count"]),
        "notes": notes,
        "labels": {"unit": header["units"]},
    }


def _stop(header: Header, stopping: Arrays) -> Header | None:
    if not stopping["fired"]:
        return None
    monitor = _STOPS[stopping["fired"]] or header["stopped_by"]
    numbers = {name: None if np.isnan(stopping[name]) else float(stopping[name]) for name in ("bound", "threshold")}
    stop = {"monitor": monitor, "step": int(stopping["decided"]), **numbers}
    if _STOPS[stopping["fired"]] in ("winner", "guardrail") and stopping["action"] >= 0:
        stop["action"] = int(stopping["action"])
    if _STOPS[stopping["fired"]] == "guardrail":
        stop["metric"] = header["metrics"][stopping["metric"]]
    return stop


def _live(header: Header, arrays: Arrays, first_held: int) -> Header:
    """There was no limit on the backlog, so one that is already long gets room to grow."""
    schema, labels = upgraded_schema(header["schema"], "context")
    candidate_schema = None
    described = header["action_features"]
    if described is not None:
        gaps: Any = np.isnan(arrays["action_features"]).any(axis=0).tolist()
        has_missing = [has_gaps and kinds is None for (_, kinds), has_gaps in zip(described, gaps, strict=True)]
        stored = {"features": described, "gappy": has_missing, "levels": {}, "closed": False}
        candidate_schema, _ = upgraded_schema(stored, "action")
    waiting = int(arrays["step.decided"] - arrays["step.settled"])
    return {
        "schema": schema,
        "candidate_schema": candidate_schema,
        "labels": labels | {"unit": header["units"]},
        "may_take_candidates": False,
        "log_in_memory": header["log"] is True,
        "folder": header["folder"] and header["folder"] | {"path": header["log"], "complete_until": first_held},
        "backlog": waiting + limits.BACKLOG if 2 * waiting > limits.BACKLOG else None,
    }


def _from_folder(parts: Iterator[Any], header: Header, arrays: Arrays, held: Rows, known: list[Rows]) -> list[Rows]:
    """All the decisions before the held ones; or none, if they are too many or the folder no longer has them all."""
    if held.first * (DECISION.itemsize + 28 * len(header["actions"])) > SCORED_BYTES:
        return []
    try:
        chunks = list(logged_rows(parts, header, arrays, held.first, known))
    except InputError:
        return []
    settled = held.between(0, int(arrays["step.settled"]))
    rewards = np.concatenate([rows.decisions["reward"][rows.rewarded] for rows in (*chunks, settled)])
    is_whole = len(rewards) == arrays["step.settled_rewards"] and chunks[-1].stop == held.first
    return chunks if is_whole and np.isclose(rewards.sum(), arrays["step.reward_sum"]) else []


def _counts(chunks: list[Rows], arrays: Arrays) -> Arrays:
    """Version 1 did not count each action's decisions. Its folder has all but the discarded ones."""
    *logged, held = chunks
    actions = len(arrays["step.played"])
    earlier = sum(np.bincount(rows.decisions["action"][rows.rewarded], minlength=actions) for rows in logged)
    settled = held.between(0, int(arrays["step.settled"]))
    return {
        "step.played": earlier + np.bincount(held.decisions["action"], minlength=actions),
        "step.learnt": earlier + np.bincount(settled.decisions["action"][settled.rewarded], minlength=actions),
    }


def _settled_plays(arrays: Arrays, held: Rows) -> Any:
    """Each action's settled decisions."""
    waiting = held.between(int(arrays["step.settled"]), held.stop).decisions["action"]
    return arrays["step.played"] - np.bincount(waiting, minlength=len(arrays["step.played"]))


def _score_again(header: Header, arrays: Arrays, rows: Rows, window: Header) -> None:
    """The file has every row, so there is no need of its sums, but for late rewards that it does not list."""
    rewarded = np.flatnonzero(rows.between(0, int(arrays["step.settled"])).rewarded)
    arrays["step.first_rewarded"] = np.asarray(rewarded[0] if len(rewarded) else NEVER)
    arrays["step.origin"] = np.asarray(rows.decisions["reward"][rewarded[:1]].sum())
    header |= {"totals": {}, "totals_from": 0, "since": {}}
    arrays["late"] = NO_LATE
    if header["late_count"] == len(arrays.get("late_steps", ())) > 0:
        arrays["late"] = _late_records(arrays, rows, window["default_reward"])
    elif header["late_count"]:
        header["totals"] = {"gate": 0}
        arrays |= prefixed("totals", late_totals(arrays))


def _late_records(arrays: Arrays, rows: Rows, default_reward: float | None) -> Any:
    """When each came was not kept, but their usual lag was."""
    steps, rewards = arrays["late_steps"][arrays["late_steps"][:, 0].argsort()].T
    steps = steps.astype(np.int64)
    decisions = rows.decisions[steps]
    lag = arrays["step.late.lags"] / (arrays["step.late.sums"][:, 1].sum() or np.inf)
    usual = arrays["step.reward_sum"] / max(arrays["step.settled_rewards"], 1)
    late = np.zeros(len(steps), LATE)
    late["after"] = np.clip(steps + np.ceil(lag), 1, max(int(arrays["step.settled"]), 1))
    late["step"] = steps
    late["action"] = decisions["action"]
    late["was_greedy"] = decisions["action"] == decisions["greedy"]
    late["propensity"] = rows.probabilities[steps, decisions["action"]]
    late["reward"] = rewards
    late["change"] = rewards - np.where(rows.rewarded[steps], default_reward or 0.0, usual)
    return late


def _go_on_from_sums(header: Header, arrays: Arrays, old: OldSums, held: Rows, has_all_rows: bool) -> None:
    """An estimator goes on from its sums, or scores the folder's rows, or else starts with the rows that are held."""
    settled = int(arrays["step.settled"])
    carried = old.carried()
    guardrails = [name for name in carried if name.startswith("guardrail")]
    afresh = [name for name in (*_OF_GREEDY, *_OF_ACTIONS) if name not in carried] + ["current", "personalising"]
    if has_all_rows:
        afresh = [*afresh, *_OF_ACTIONS, *guardrails]
    since = dict.fromkeys(afresh, 0 if has_all_rows else held.first) | {"ceiling": held.first}
    header["totals"] = dict.fromkeys(carried, settled) | since
    for totals in (old.ceiling(), *(totals for name, totals in carried.items() if name not in since)):
        arrays |= prefixed("totals", totals)
    if old.is_by_unit and not has_all_rows:
        arrays |= prefixed("first_visits", old.first_visits()) | prefixed("totals", old.later_visits())
    if not old.has_bets:
        late_starters = ("values", "sequence") if old.design["sequence"] == "finite" else ("values",)
        since = {name: int(header["estimates_from"]) for name in late_starters} | since
    header |= {"totals_from": settled, "since": since}
    arrays |= {"late": NO_LATE, "step.first_rewarded": np.asarray(0), "step.origin": np.asarray(old.origin)}
    if not has_all_rows:
        header["notes"].append(_note(old, held.first))


def _note(old: OldSums, first_held: int) -> str:
    saved = f"An earlier banditsim saved this experiment without its first {first_held:,} decisions."
    if old.is_by_unit:
        return (
            f"{saved} Sticky units are now judged by their total rewards, which it did not keep. So the intervals rest "
            "on the units that are new since it was saved."
        )
    if "actions" not in old.header["estimators"]:
        return f"{saved} dream and the mean reward cover them. The other figures rest on the later decisions."
    return (
        f"{saved} dream, the mean reward and the values of the actions cover them. current, the ceiling, the gain from "
        "personalising and any figure that it did not keep rest on the later decisions."
    )
