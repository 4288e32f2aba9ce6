"""A learned tree's verdict, tables and charts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from banditsim.data.log import Log
from banditsim.errors import listing
from banditsim.interval import Interval, format_number
from banditsim.offline.radii import radius_in_words
from banditsim.offline.results.wording import in_words
from banditsim.offline.sources import log_notes
from banditsim.policies.search.histogram import KEPT_FEATURES
from banditsim.report.document import BarChart, Chart, Grid, Section

if TYPE_CHECKING:
    from banditsim.offline.learning.result import Learned

_MANY_CATEGORIES = 10
_MOVES = {"joint": "contexts and outcomes shift", "covariate": "the mix of contexts shifts"}
_SEARCHES = {
    "exact": "The search was exact: it proved this tree the best for its table of scores.",
    "lookahead": "The search looked two levels ahead, so the tree is not proven the best of its depth.",
    "screened": (
        f"With so many features, only the {KEPT_FEATURES} most promising were searched, so the tree is not proven the "
        "best of its depth. Search exact tries them all."
    ),
    "greedy": "The search was greedy, so the tree is not proven the best of its depth.",
}


def _outcome(learned: "Learned") -> str:
    return ("net " if "action_costs" in learned.settings else "") + ("cost" if learned.is_cost else "reward")


def _measure(learned: "Learned") -> str:
    return f"{'Worst mean' if learned.delta else 'Mean'} {_outcome(learned)}"


def verdict(learned: "Learned") -> Iterator[str]:
    always, gain, level = f"always choosing {learned.best_action}", learned.gain, learned.level
    if learned.fell_back:
        yield f"No tree does clearly better than a single action, so the rule is: always choose {learned.best_action}."
    if not learned.held_out_rows:
        yield (
            f"{_measure(learned)} on the rows it was fitted on: {format_number(learned.in_sample)}. That flatters the "
            "rule, and validation was off."
        )
        return
    where = "in the new population" if learned.distance else "on held-out rows"
    figure = in_words(learned.held_out, level)
    if learned.delta:
        yield (
            f"If {_MOVES[learned.settings['shift']]} by up to radius {learned.delta:g}, the rule's mean "
            f"{_outcome(learned)} {where} is at worst {figure}."
        )
    else:
        yield f"The rule's mean {_outcome(learned)} {where} is {figure}."
    if learned.tree.depth and gain.value is not None:
        clear = gain.lower is not None and gain.lower > 0
        words = "beats" if clear else "probably beats" if gain.value > 0 else "does not beat"
        yield f"The tree {words} {always}: it {'saves' if learned.is_cost else 'gains'} {in_words(gain, level)}."


def _compared(learned: "Learned") -> list[tuple[str, Interval]]:
    rows = []
    for depth, value in reversed(learned.by_depth.items()):
        name = f"Tree of depth {depth}" if depth else "Best single action"
        if value is learned.held_out:
            rows.append((f"{name} (chosen)", value))
        else:
            rows.append((name, value) if depth else (f"Always {learned.best_action}", learned.single_action))
    return [*rows, ("Logging policy", learned.logging_policy)]


def _values(learned: "Learned", log: Log) -> Section:
    method = "Each row is judged by a rule that was fitted without it."
    if log.adaptive:
        method = f"The last {learned.held_out_rows:,} rows are judged, by rules that were fitted on earlier ones."
    notes = [f"{method} On its own rows the chosen rule scores {format_number(learned.in_sample)}."]
    notes += [radius_in_words(learned.delta)] if learned.delta else []
    if learned.distance is not None:
        notes.append(f"The new population lies at KL distance {learned.distance} from the logged one.")
    rows = [[name, value, value.se] for name, value in _compared(learned)]
    return Section("Held-out value", Grid(["Policy", _measure(learned), "Std. error"], rows), notes=notes)


def _category_notes(log: Log) -> Iterator[str]:
    features = log.require_context("a tree").features
    many = [f"{each.name} ({count:,})" for each in features if (count := len(each.categories or ())) > _MANY_CATEGORIES]
    if many:
        yield (
            f"A split sets one category against the rest, so a tree can make little of a column with many: "
            f"{listing(many)}. Group them into a few, or replace the column with numbers that describe each category "
            "and do not come from this log's rewards."
        )


def sections(learned: "Learned", log: Log) -> Iterator[Section]:
    notes = [
        f"Learned from {learned.rows:,} rows. Context: {learned.settings['context']}.",
        *log_notes(log, log.pending),
        *_category_notes(log),
    ]
    if not learned.tree.depth and learned.settings["search"] == "screened":
        notes.append(_SEARCHES["screened"])
    if learned.tree.depth:
        notes.append("Missing cells and unseen categories go to else, unless the condition says otherwise.")
        if learned.tree.optimal or learned.settings["search"] != "exact":
            notes.append(_SEARCHES["exact" if learned.tree.optimal else learned.settings["search"]])
    yield Section("Rule", verbatim=str(learned.tree), notes=notes)
    if learned.held_out_rows:
        yield _values(learned, log)
    if learned.tree.depth:
        gain = "Saving" if learned.is_cost else "Gain"
        rows = [
            [leaf.rule, str(leaf.action), leaf.rows, leaf.matched_rows, leaf.mean, leaf.gain] for leaf in learned.leaves
        ]
        note = (
            f"Matched rows are those on which the log took the leaf's action. The {gain.lower()} is over always "
            f"choosing {learned.best_action}. Means have no shift, and come from the rows that the tree was fitted on, "
            "so they flatter it."
        )
        yield Section("Leaves", Grid(["Leaf", "Action", "Rows", "Matched", "Mean", gain], rows), notes=[note])


def charts(learned: "Learned") -> Iterator[Chart]:
    gain = "saving" if learned.is_cost else "gain"
    yield learned.tree.chart(
        [
            f"{leaf.rows:,} rows" + (f"\n{gain} {format_number(leaf.gain)}" if leaf.gain else "")
            for leaf in learned.leaves
        ]
    )
    if learned.held_out_rows:
        names, intervals = zip(*_compared(learned), strict=True)
        values, lower, upper = np.array([(each.value, each.lower, each.upper) for each in intervals], dtype=float).T
        yield BarChart("Held-out value", _measure(learned), names, values, lower, upper)
