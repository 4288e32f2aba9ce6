"""The running sums of a version 2 checkpoint that no longer had its rows, as the totals of today's estimators.

This is the one place that knows the names of those totals. A sum is carried over only if it means the same today.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from banditsim.jit.structs import within
from banditsim.stats.late import LATE, add_late
from banditsim.stats.running import KEPT, Running
from banditsim.stats.sums import POWERS, Sums
from banditsim.storage import Arrays

Array = NDArray[Any]
Totals = dict[str, Any]  # without the last axis, along which `Running` has its ends

# The columns of a series. Its scores y were measured from the first, and H is the variance that weighting adds.
W, WW, WY, WWY, WWYY, WWWYYY, WWH, COUNT, ORIGIN, SCATTER_BEFORE_UNITS = range(10)
_DEGREES = np.array([0 if name == "count" else len(name) for name in POWERS])
_GAIN_WEIGHT = 0.5


def _ratio(numerator: Any, denominator: Any) -> Any:
    """0 where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


@dataclass(frozen=True)
class _Series:
    """Weighted means, along the first axis if there are several, and their weight and total in each group of units."""

    sums: Array
    groups: Array

    @classmethod
    def of(cls, old: Arrays, name: str, places: Any = slice(None)) -> "_Series":
        return cls(old[f"{name}.sums"][places], old[f"{name}.groups"][places])

    def __getitem__(self, column: int) -> Any:
        return self.sums[..., column]

    def powers(self, origin: float) -> Array:
        """Three of the ten were not kept. They follow from the others, exactly so where the weights are equal."""
        usual = _ratio(self[WW], self[W])
        weights = [self[COUNT], self[W], self[WW], self[WW] * usual]
        totals = [self[WY], self[WWY], self[WWY] * usual, self[WWYY], self[WWYY] * usual, self[WWWYYY]]
        return Sums(np.array(weights + totals), self[ORIGIN]).about(origin).table

    def as_mean(self, name: str, origin: float, scale: Any = 1.0) -> Totals:
        """What `Running.add_mean` would have added, had each weight been `scale` times as large."""
        scale = np.broadcast_to(scale, self[W].shape)
        factors = (scale[..., None] ** _DEGREES).T
        whole = self.powers(origin)
        if not self.groups.any():
            return {f"{name} rows": whole * factors}
        weights = self.groups[..., 0]
        totals = self.groups[..., 1] + weights * (self[ORIGIN] - origin)[..., None]
        # The rows from before the first unit are what the groups lack.
        share = _ratio(self[W] - weights.sum(axis=-1), self[W]).round(12)
        early = np.zeros_like(whole)
        early[: POWERS.index("t")] = share * whole[: POWERS.index("t")]
        early[POWERS.index("tt")] = self[SCATTER_BEFORE_UNITS] * (share > 0)
        early[POWERS.index("wtt")] = early[POWERS.index("tt")] * _ratio(self[WW], self[W])
        mean = _ratio(whole[POWERS.index("t")] - totals.sum(axis=-1), share * self[W])
        early = np.where(share == 1, whole, Sums(early, mean).about(0.0).table)
        return {
            f"{name} rows": early * factors,
            f"{name} group weights": weights * scale[..., None],
            f"{name} group totals": totals * scale[..., None],
        }

    def as_value(self, name: str, origin: float) -> Totals:
        """The same for `add_value`."""
        totals = self.as_mean(name, origin)
        if len(totals) > 1:
            totals[f"{name} unit rows"] = self.powers(origin) - totals[f"{name} rows"]
        return totals


def _even_sums(count: Any, total: Any, squares: Any, cubes: Any, origin: Any) -> Sums:
    return Sums(np.array([count, count, count, count, total, total, total, squares, squares, cubes]), origin)


def _outcomes(name: str, old: Arrays, origin: float) -> Totals:
    seen = within("outcomes", old)
    sums = _even_sums(*(seen[part] for part in ("count", "total", "squares", "cubes", "origin")))
    return {
        f"{name} highest": seen["highest"],
        f"{name} negated lowest": -seen["lowest"],
        f"{name} events": seen["events"],
        f"{name} ones": seen["events"] * (not seen["unlike_clicks"]),
        f"{name} rows": sums.about(origin).table,
    }


def _with_ends(totals: Totals) -> Arrays:
    return {
        name: np.array(total) if name.endswith(KEPT) else np.array(total, np.float64)[..., None]
        for name, total in totals.items()
    }


def late_totals(arrays: Arrays) -> Arrays:
    """The gate's totals of late rewards, from each action's sum and sum of squares, and their usual lag.

    An action's share of the decisions stands for its propensities. The greedy policies get the largest change.
    """
    running = Running({}, 0, np.array([1]))
    sums, squares = arrays["step.late.sums"].T
    shares = np.append(_ratio(arrays["step.played"], arrays["step.decided"]), 1.0)
    places = np.flatnonzero(squares)
    late = np.zeros(len(places), LATE)
    late["after"] = 1 + _ratio(arrays["step.late.lags"], squares.sum())
    late["action"] = places  # the last is past the actions, and stands for those that were forgotten
    late["propensity"] = shares[places]
    sizes = np.abs(sums[places]) / shares[places]
    late["was_greedy"] = sizes == sizes.max(initial=0.0)
    for power, change in enumerate((sums, np.sqrt(squares))):  # each pass is right in its own power
        late["change"] = change[places]
        once = Running({}, 0, running.ends)
        add_late(once, late, len(sums) - 1)
        if "gate.late" in once:
            once["gate.late"][1 - power] = 0.0
            running.totals["gate.late"] = running.get("gate.late") + once["gate.late"]
    if arrays["step.late.count"]:
        running.add_segments("gate.late count", np.array([arrays["step.late.count"]], np.float64))
    return running.totals


@dataclass(frozen=True)
class OldSums:
    """`plays` counts each action's settled decisions."""

    header: dict[str, Any]
    arrays: Arrays
    design: dict[str, Any]
    plays: Array
    has_context: bool

    @cached_property
    def _estimators(self) -> dict[str, Arrays]:
        names = self.header["estimators"]
        return {name: within(f"estimator.{index}", self.arrays) for index, name in enumerate(names)}

    @cached_property
    def _rewards(self) -> Arrays:
        return within("outcomes", self._estimators["dream"])

    @property
    def origin(self) -> float:
        return float(self._rewards["origin"])

    @property
    def is_by_unit(self) -> bool:
        """Sticky units were judged by their visits, and are now judged by their totals."""
        return self.design["sticky"] and bool(self.header["units"])

    @property
    def has_bets(self) -> bool:
        """Version 1 placed none."""
        return not self.header["estimates_from"]

    def carried(self) -> dict[str, Arrays]:
        """By the name of today's estimator."""
        old = self._estimators
        totals = {"outcomes": _outcomes("outcomes.rewards", old["dream"], self.origin)}
        if not self.is_by_unit:
            totals["dream"] = self._dream()
            totals["sequence"] = self._bets()
            totals["baselines"] = _Series.of(old["baselines"], "series").as_value("baselines.scores", self.origin)
        if not self.is_by_unit and "actions" in old:
            totals["values"] = self._values()
            totals["pairs"] = self._pairs()
        if not self.is_by_unit and "gain" in old:
            gains = _Series.of(old["gain"], "series", [0])
            totals["gain"] = _differences("gain.differences", gains, _GAIN_WEIGHT, 0.5) | self._range("gain")
        if "drift" in old:
            totals["drift"] = _drift(old["drift"])
        for place, name in enumerate(name for name in self.design["rules"] if name.startswith("guardrail")):
            totals[name] = self._guardrail(f"guardrail{place}", old[name])
        for place, name in enumerate(self.design["estimators"]):
            scores = _Series.of(old[name], "series", 0).as_value(f"own{place}.scores", 0.0)
            totals[name] = scores | _outcomes(f"own{place}.outcomes", old[name], 0.0)
        carried = {name: _with_ends(each) for name, each in totals.items()}
        return carried | {"gate": _with_ends(self._gate()) | late_totals(self.arrays)}

    def ceiling(self) -> Arrays:
        """It starts afresh, but for the range of the rewards, which limits its headroom."""
        return _with_ends(self._range("ceiling"))

    def _range(self, name: str) -> Totals:
        return {f"{name}.range": [self.origin - self._rewards["lowest"], self._rewards["highest"] - self.origin]}

    def _residuals(self, name: str, old: Arrays) -> Totals:
        """Each was weighted by its place among them, and is now weighted by its step."""
        count = old["outcomes.residuals"]
        steps_apart = (self.arrays["step.settled"] + 1) / (count + 1)
        return {
            f"{name}.recency": count * (count + 1) / 2 * steps_apart,
            f"{name}.squared residuals": old["outcomes.residual_squares"] * steps_apart,
        }

    def _dream(self) -> Totals:
        old = self._estimators["dream"]
        scores = _Series.of(old, "series", 0)
        excess = dict(zip(POWERS, _Series.of(old, "series", 1).powers(1.0), strict=True))
        return {
            **scores.as_value("dream.scores", self.origin),
            **self._residuals("dream", old),
            "dream.scores inflation": scores[WWH],
            "dream.drawn": excess["count"],
            "dream.excess weight": excess["t"],
            "dream.squared excess weight": excess["tt"],
            "dream.matched": old["outcomes.residuals"],
        }

    def _limit(self, side: int, sign: int) -> float:
        """That from which the bets on one side were measured, if there were any."""
        declared = (self.design["bounds"] or (None, None))[side]
        furthest = self._rewards["highest" if sign > 0 else "lowest"]
        if declared is not None:
            return float(declared)
        return 0.0 if sign * furthest <= 0 else np.nan if self._rewards["unlike_clicks"] else float(sign)

    def _bets(self) -> Totals:
        """Bets on the later rows alone would not bound the whole run, so they go on only if nothing else can."""
        old = self._estimators["dream"]
        totals = Totals()
        scores = _Series.of(old, "series", 0)
        for side, sign in enumerate((-1, 1)):
            limit = self._limit(side, sign)
            name = f"sequence.bets {sign} {limit}"
            if np.isnan(limit):
                continue
            if not self.has_bets:
                totals[f"{name} past"] = self.design["sequence"] != "finite"
            elif old["bets.scales"][0, side] > 0:
                distance = sign * (limit * scores[COUNT] - scores.powers(0.0)[POWERS.index("t")])
                totals[f"{name} gains"], totals[f"{name} stakes"] = old["bets.totals"][side]
                totals[name + KEPT] = [scores[COUNT], distance, old["bets.scales"][0, side]]
        return totals

    def _values(self) -> Totals:
        old = self._estimators["actions"]
        scores = _Series.of(old, "values")
        weights = _Series.of(old, "weights").powers(0.0)[POWERS.index("t")]
        steadiness = np.sqrt(_ratio(scores[COUNT], scores[WWH]))
        offered = np.maximum(self.arrays["step.last_offered"], self.arrays["step.last_full_offer"])
        return {
            **scores.as_mean("values.scores", self.origin),
            **self._residuals("values", old),
            **self._range("values"),
            **self._observed(),
            "values.residuals rows": self._own_residuals(scores),
            "values.scores draws": old["outcomes.count"],
            "values.rewarded": self.arrays["step.settled_rewards"],
            "values.rewards": self.arrays["step.reward_sum"] - self.origin * self.arrays["step.settled_rewards"],
            "values.weights": weights,
            "values.inverses": scores[WWH],
            "values.negated first offer": np.where(scores[COUNT] > 0, 0.0, -np.inf),
            "values.last offer": np.where(scores[COUNT] > 0, offered, -np.inf),
            "values.units": self.arrays["step.learnt"],
            "values.steady": steadiness * scores[COUNT],
            "values.steady weights": steadiness * weights,
            "values.steady inverses": steadiness**2 * np.maximum(scores[WWH] - scores[COUNT], 0.0),
        }

    def _own_residuals(self, scores: _Series) -> Array:
        """Only pooled residuals were kept. But a score has 1 / p times the variance of its action's residual, and
        1 / p^2 times the third moment, if the modelled mean is constant. Otherwise this errs on the wide side.
        """
        centred = Sums(scores.powers(0.0), 0.0)
        centred = centred.about(_ratio(centred.table[POWERS.index("t")], scores[COUNT]))
        inverse = _ratio(scores[WWH], scores[COUNT])
        variance = _ratio(centred.table[POWERS.index("tt")], scores[WWH])
        third_moment = _ratio(centred.table[POWERS.index("ttt")], scores[WWH] * inverse)
        count = self.arrays["step.learnt"]
        return _even_sums(count, 0 * count, count * variance, count * third_moment, 0.0).table

    def _observed(self) -> Totals:
        """Each action's plain sums were not kept, but a ridge model that has learnt just the settled rows has them."""
        count = self.arrays["step.learnt"]
        models = [
            within(f"{name}{part}.ridge", self.arrays) for name in ("ordered", "model") for part in ("", ".linear")
        ]
        for ridge in models:
            if "sums" in ridge and np.array_equal(ridge["sums"][:, 0, 1], count):
                total = ridge["sums"][:, 0, 0]
                squares = ridge["squares"]
                mean = _ratio(total, count)
                symmetric_cubes = mean * (3 * squares - 2 * mean * total)
                sums = _even_sums(count, total, squares, symmetric_cubes, ridge["reward_anchor"])
                plain = dict(zip(POWERS, sums.about(0.0).table, strict=True))
                fewest_events = np.floor(_ratio(plain["t"] ** 2, plain["tt"]).round(6))  # by Cauchy and Schwarz
                return {"values.observed rows": sums.about(self.origin).table, "values.events": fewest_events}
        return {}

    def _pairs(self) -> Totals:
        """The stored weights are half of today's."""
        old = self._estimators["actions"]
        if not len(old["pairs.sums"]) or len(self.plays) < 2:
            return {}
        later, earlier = np.tril_indices(len(self.plays), -1)
        pairs = _Series.of(old, "pairs", (later + 1) * later // 2 + earlier + 1)  # the greedy policy came first
        values = _Series.of(old, "values")
        inverses = _ratio(values[WWH], values[COUNT])
        share = _ratio(inverses[later], inverses[later] + inverses[earlier])
        return _differences("pairs.differences", pairs, 2.0, share) | self._range("pairs")

    def _guardrail(self, key: str, old: Arrays) -> Totals:
        """An action's plain mean is that of always taking it only if the agent gave it no contexts of its own."""
        is_blind = self.design["agent"] == "ab" or not self.has_context
        series = _Series.of(old, "series", slice(None if is_blind else 1))
        scale = np.sqrt(_ratio(series[COUNT][0], series[COUNT]))
        return {
            **series.as_mean(f"{key}.means", 0.0, scale),
            **_outcomes(f"{key}.outcomes", old, 0.0),
            f"{key}.count": series[COUNT],
            f"{key}.squared weights": series[COUNT] * scale**2,
        }

    def _gate(self) -> Totals:
        """Under a fixed split, the shares of the decisions say how many discards each action was due."""
        totals: Totals = {"gate.decisions": self.plays}
        count = self.arrays["step.settled"] - self.arrays["step.settled_rewards"]
        if count:
            shares = _ratio(self.plays, self.plays.sum())
            known = np.maximum(self.plays - self.arrays["step.learnt"], 0)
            discards = totals["gate.discards"] = known + shares * (count - known.sum())
            if self.design["agent"] == "ab" and not self.is_by_unit:
                totals["gate.discarded plays"] = [discards, count * shares, count * shares * (1 - shares)]
        return totals

    def later_visits(self) -> Arrays:
        """The units that are not scored still come back. So the mean of later rewards must count their draws too."""
        units = len(self.header["units"])
        rewards = self.arrays["step.settled_rewards"]
        later = _ratio(self.arrays["step.reward_sum"], rewards) * np.maximum(rewards - units, 0)
        totals: Totals = {}
        for name in ("values.scores", "pairs.differences", "gain.differences", "personalising.differences"):
            totals |= {f"{name} draws": units, f"{name} later rewards": later}
        return _with_ends(totals)

    def first_visits(self) -> Arrays:
        """Sticky units whose first visits are gone have no greedy action, and had none on offer. So none is scored."""
        drawn = self.arrays["step.assigned"] >= 0
        usual = _ratio(self.arrays["step.reward_sum"], self.arrays["step.settled_rewards"])
        return {
            "step": np.full(drawn.sum(), -1),
            "greedy": np.full(drawn.sum(), -1, np.int32),
            "mean": np.full(drawn.sum(), usual - self.origin),
            "typical inverses": _ratio(1.0, self.arrays["step.assigned_probabilities"][drawn]),
        }


def _differences(name: str, series: _Series, scale: Any, share_of_one: Any) -> Totals:
    variance = series[WWH] * scale**2
    return {
        **series.as_mean(name, 0.0, scale),
        f"{name} one": variance * share_of_one,
        f"{name} other": variance * (1 - share_of_one),
        f"{name} count": series[COUNT],
    }


def _drift(old: Arrays) -> Totals:
    seen = within("outcomes", old)
    shift = _ratio(seen["total"], seen["count"])
    kept = {name: old[name] for name in ("counts", "scales", "visits", "wealth")}
    kept["moments"] = np.array([seen["count"], seen["origin"] + shift, seen["squares"] - shift * seen["total"]])
    kept["started"] = old["started"][None]
    return {f"drift.{name}{KEPT}": array for name, array in kept.items()}
