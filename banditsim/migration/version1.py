"""A checkpoint of version 1 as one of version 2. It had one model, one table of sums, and fewer columns in its rows."""

from pathlib import Path
from typing import Any

import numpy as np

from banditsim.jit.structs import prefixed, within
from banditsim.migration import totals
from banditsim.migration.rows import OBSERVED, Rows, blank_decisions, joined, unknown_predictions
from banditsim.storage import Arrays

NEVER = 2**62
_COUNTERS = ("key", "warmup", "head_start", "decided", "settled", "observed", "discarded", "defaulted")
_PART_ROWS = 2**15
# Its table had a row for each of these sums, and a column for each figure.
_SUMS = {
    totals.ORIGIN: 0,
    totals.W: 1,
    totals.WW: 2,
    totals.WY: 3,
    totals.WWY: 4,
    totals.WWYY: 5,
    totals.WWWYYY: 9,
    totals.WWH: 10,
}
_FIGURES = {"dream": [0, 7], "baselines": [2, 3, 4]}
_THRESHOLDS = {
    1: ("futility", "threshold"),
    2: ("success", "threshold"),
    3: ("precision", "radius"),
    4: ("baseline", "margin"),
}


def as_version_2(header: dict[str, Any], arrays: Arrays, path: Path) -> tuple[dict[str, Any], Arrays]:
    is_live = "design" in header
    design = _design(header["design"]) if is_live else design_of(header["settings"])
    pages = [_page(first, within(f"page.{index}", arrays), design) for index, first in enumerate(header["pages"])]
    rows = joined(pages)
    upgraded = prefixed("chunk.0", rows.tables) | prefixed("step", _step(arrays, rows, design))
    model = _model(arrays, rows)
    upgraded |= prefixed("model", model) | prefixed("ordered", model)
    for index, figures in enumerate(_FIGURES.values()):
        upgraded |= prefixed(f"estimator.{index}", _sums(within("tally", arrays), figures, model["port"]))
    header = header | {"chunks": [rows.first], "notes": [], "metrics": [], "units": [], "action_features": None}
    header |= {"estimators": list(_FIGURES), "estimates_from": int(arrays["settled"])}
    if not is_live:
        return header, upgraded | _clock(arrays)
    times = arrays["times"][max(len(arrays["times"]) - len(rows.decisions), 0) :]
    rows.decisions["time"][len(rows.decisions) - len(times) :] = times
    header["design"] = design
    header["folder"] = _folder(header["log"], path) if isinstance(header["log"], str) else None
    header["ids"] = {"experiment": "version 1", "earlier": {}, "keys": [], "listed_from": NEVER}
    return header, upgraded | {"id_steps": np.empty(0, np.int64), "late": np.empty((0, 2)), "history": np.empty(0)}


def _design(old: dict[str, Any]) -> dict[str, Any]:
    """A plain `Drift` was among Python's monitors, as the number of rewards between its checks."""
    own = [monitor for monitor in old["monitors"] if monitor == "your own"]
    drift: dict[str, Any] = {"drift": {}} if own != old["monitors"] else {}
    return old | {"monitors": own, "rules": old["rules"] | drift, "sticky": False, "estimators": []}


def design_of(settings: dict[str, Any]) -> dict[str, Any]:
    """A simulation's settings, as far as they are needed, in the form of a live experiment's design."""
    monitors = ("futility", "success", "precision", "baseline", "guardrail")
    return {
        "agent": "ab" if settings["agent"] == "FixedSplit" else "",
        "agent_options": settings,
        "rules": {name: rule for name, rule in settings.items() if name.startswith(monitors)},
        **{name: settings[name] for name in ("bounds", "sequence", "exploration")},
        "sticky": settings.get("sticky", False),
        "estimators": settings.get("estimators", []),
    }


def _page(first: int, old: Arrays, design: dict[str, Any]) -> Rows:
    decisions = blank_decisions(len(old["decisions"]))
    for name in ("reward", "mean", "headroom", "noise", "variance", "action", "greedy", "status", "forced"):
        decisions[name] = old["decisions"][name]
    for name, source in {"greedy_propensity": "chance", "ordered_mean": "mean", "ordered_greedy": "greedy"}.items():
        decisions[name] = old["decisions"][source]
    predictions = unknown_predictions(old["probabilities"], design)
    return Rows(first, decisions, old["contexts"], old["probabilities"], predictions, np.empty((len(decisions), 0)))


def _step(old: Arrays, rows: Rows, design: dict[str, Any]) -> Arrays:
    actions = rows.probabilities.shape[1]
    waiting = rows.between(int(old["settled"]), rows.stop).decisions
    waiting = waiting[waiting["status"] == OBSERVED]  # rewards were counted as they arrived
    rewarded = np.bincount(rows.decisions["action"][rows.rewarded], minlength=actions)
    unrewarded = np.bincount(rows.decisions["action"][~rows.rewarded], minlength=actions)
    if rows.first and old["ridge.sums"][:, 0, 1].sum() == old["observed"]:  # the model has counted the dropped rows
        rewarded = old["ridge.sums"][:, 0, 1].astype(np.int64)
    steps = np.arange(rows.first, rows.stop)[:, None]
    step: dict[str, Any] = {
        **{name: old[name] for name in _COUNTERS},
        **prefixed("exploration", _exploration(within("exploration", old), design["exploration"])),
        **prefixed("stopping", _stopping(within("watch", old), design["rules"])),
        "clipper.forced": old["clipper.forced"],
        "scored": old["tally.count"],
        "settled_rewards": old["observed"] - len(waiting),
        "reward_sum": old["reward_sum"] - waiting["reward"].sum(),
        "played": rewarded + unrewarded,
        "learnt": rewarded - np.bincount(waiting["action"], minlength=actions),
        "retired_at": np.full(actions, NEVER),
        "last_offered": np.where(rows.predictions != -np.inf, steps, -1).max(axis=0, initial=-1),
        "last_full_offer": rows.first - 1,
        "assigned": np.empty(0, np.int64),
        "assigned_probabilities": np.empty((0, actions)),
        "late.count": 0,
        "late.lags": 0.0,
        "late.sums": np.zeros((actions + 1, 2)),
    }
    return {name: np.asarray(array) for name, array in step.items()}


def _exploration(old: Arrays, model: Any) -> Arrays:
    """Every model had weights for the context, and the logistic one kept no moments."""
    used = slice(None if model == "logistic" else 2)
    weights = {name: old[name][used] for name in ("weights", "gradients")}
    return old | weights | {"moments": np.zeros((len(weights["weights"]), 3))}


def _stopping(watch: Arrays, rules: dict[str, Any]) -> dict[str, Any]:
    threshold = np.nan
    if int(watch["fired"]) in _THRESHOLDS:
        rule, option = _THRESHOLDS[int(watch["fired"])]
        threshold = rules[rule][option]
    return {"fired": watch["fired"], "decided": watch["fired_at"], "bound": watch["bound"], "threshold": threshold}


def _model(old: Arrays, rows: Rows) -> Arrays:
    ridge = within("ridge", old)
    model = prefixed("ridge", ridge | {"anchor": ridge["encoder.anchor"]})
    model |= prefixed("coverage", within("clipper", old))
    if "taught" in old:  # the steps that a river model learnt, in their order
        taught = rows.decisions[old["taught"]]
        model["learnt"] = np.column_stack([taught["action"], taught["reward"], rows.contexts[old["taught"]]])
    ends = ridge["reward_anchor"] + [ridge["low"][0], ridge["high"][0]] if ridge["count"] else [np.inf, -np.inf]
    return model | {"port": np.array([ridge["noise"], *ends, 0.0])}


def _sums(tally: Arrays, figures: list[int], port: Any) -> Arrays:
    """Only greedy decisions' rewards were counted by kind, and their moments are those of the scored rewards."""
    sums = np.zeros((len(figures), totals.SCATTER_BEFORE_UNITS + 1))
    sums[:, list(_SUMS)] = tally["sums"][list(_SUMS.values())][:, figures].T
    sums[:, totals.COUNT] = tally["count"]
    rewards = tally["sums"][:, _FIGURES["baselines"][0]]
    _, lowest, highest, _ = port
    are_extremes = tally["at_lowest"] + tally["at_highest"] >= tally["matched"]
    outcomes = {
        "count": tally["count"],
        "origin": rewards[_SUMS[totals.ORIGIN]],
        "total": rewards[_SUMS[totals.WY]],
        "squares": rewards[_SUMS[totals.WWYY]],
        "cubes": rewards[_SUMS[totals.WWWYYY]],
        "lowest": lowest,
        "highest": highest,
        "events": tally["matched"] - tally["at_zero"],
        "unlike_clicks": not (are_extremes and {lowest, highest} <= {-1, 0, 1}),
        "residuals": tally["matched"],
        "residual_squares": tally["surprise"],
    }
    series = {"series.sums": sums, "series.groups": np.empty((len(figures), 0, 2))}
    return series | prefixed("outcomes", {name: np.asarray(number) for name, number in outcomes.items()})


def _folder(original: str, path: Path) -> dict[str, Any]:
    """Only its full path was kept. A folder of that name beside the file is the one that was copied with it."""
    name = Path(original).name
    is_beside = any((path.parent / name).glob("steps-*.parquet"))
    return {"relative": name if is_beside else None, "named_in": None, "part_rows": _PART_ROWS}


def _clock(old: Arrays) -> Arrays:
    """An event in the heap was a plain step. There are no shortfalls: the policies themselves were kept."""
    clock = {
        "now": old["clock"],
        "refreshed": np.asarray(0.0),
        "waiting": np.asarray(len(old["heap"])),
        "taken": np.asarray(len(old["snapshots"])),
        "totals": old["totals"],
    }
    return prefixed("clock", clock) | {"heap": old["heap"] * [1, 2, 1], "snapshot_totals": old["snapshot_totals"]}
