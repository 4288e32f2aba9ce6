"""`search_tree`, and the choice among the methods of search."""

from typing import Any

import numpy as np

from banditsim import limits
from banditsim.data.context import as_context
from banditsim.data.features import Context
from banditsim.errors import InputError, check_choice, check_count
from banditsim.policies.base import Mask, check_offers, offer_mask
from banditsim.policies.nodes import Floats, Node, played_actions, row_scores
from banditsim.policies.search.binning import BinnedFeatures
from banditsim.policies.search.budget import Progress, SearchBudget
from banditsim.policies.search.deep import depth_two_seconds, exact, exact_seconds, top_down
from banditsim.policies.search.histogram import Histograms
from banditsim.policies.search.local import refine
from banditsim.policies.search.prune import prune
from banditsim.policies.search.shallow import TIE
from banditsim.policies.tree import Tree
from banditsim.tuning import AFFORDABLE_SECONDS, KEPT_FEATURES

SEARCHES = ("auto", "exact", "lookahead", "greedy")
HUGE = 1e150


def search_tree(
    context: Any,
    scores: Any,
    *,
    depth: int = 2,
    min_leaf: int = 1,
    search: str = "auto",
    available: Any = None,
    seconds: float | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Tree:
    """The tree whose actions have the largest total in a rows x actions table of scores.

    Its `predict` gives column numbers of `scores`, and its `optimal` says whether no tree of thresholds and single
    categories of this depth does better. Sets of categories are tried too, by a search that carries no such proof.

    depth: levels of splits; 0 is a single action.
    min_leaf: the fewest rows a leaf may hold.
    search: "exact" tries every threshold and category. "lookahead" picks each split as the root of the best tree of
        depth 2, so it is exact to that depth. "greedy" picks each split on its own. "auto" is exact to depth 2, and
        deeper while that is affordable; otherwise it looks ahead.
    available: rows x actions, true where an action is on offer. A row whose leaf names another gets the first on offer
        in the tree's `fallback`, which ranks the actions by their mean advantage, and the search allows for that.
    seconds: a time budget. When it runs out, the best tree so far is returned, which is at least the greedy one.
    jobs: threads, by default one a core. The result does not depend on them.
    progress: called with the share of the work that is done.

    >>> print(search_tree([[1], [2], [3]], [[1, 0], [1, 0], [0, 1]]))
    if x0 <= 2.5:
        choose 0
    else:
        choose 1
    """
    check_search(depth, min_leaf, search)
    budget = SearchBudget.allow(jobs=jobs, seconds=seconds, progress=progress)
    context = as_context(context)
    table = _score_table(scores, len(context))
    actions = range(table.shape[1])
    fallback = []
    if available is not None:
        offered = check_offers(offer_mask(available, actions, len(table)))
        fallback = fallback_order(table, offered)
        table = np.take_along_axis(table, played_actions(offered, fallback), axis=1)
    method = settle_search(search, context, actions=len(actions), depth=depth)
    root, optimal = best_tree(
        BinnedFeatures(context), table, depth=depth, min_leaf=min_leaf, search=method, budget=budget
    )
    if depth and any(len(feature.categories or ()) >= 3 for feature in context.features):
        root = _or_with_sets(root, context, table, 1 if method == "greedy" else depth, min_leaf)
    budget.report(1.0)
    return Tree(root, actions=actions, features=context.features, optimal=optimal, fallback=fallback)


def fallback_order(scores: Floats, offered: Mask) -> list[int]:
    """Actions by their mean lead over the others that were on offer with them. Those never on offer come last."""
    leads = (scores - scores.mean(axis=1, where=offered, keepdims=True)).sum(axis=0, where=offered)
    counts = offered.sum(axis=0)
    return list(np.argsort(np.where(counts, -leads / np.maximum(counts, 1), np.inf), kind="stable").tolist())


def _or_with_sets(root: Node, context: Context, scores: Floats, depth: int, min_leaf: int) -> Node:
    binned = Histograms(context)
    if not binned.set_axes(scores):
        return root
    rival = refine(binned, binned.search(scores, depth, min_leaf), scores, min_leaf)[-1]
    change = row_scores(rival, context.values, scores) - row_scores(root, context.values, scores)
    return prune(rival, context.values, scores) if change.sum() > TIE * np.abs(change).sum() else root


def check_search(depth: int, min_leaf: int, search: str) -> None:
    limits.check_limit(
        "Tree depth", check_count("depth", depth, at_least=0), limits.TREE_DEPTH, "Ask for a shallower tree."
    )
    check_count("min_leaf", min_leaf)
    check_choice("search", search, SEARCHES)


def settle_search(search: str, context: Context, *, actions: int, depth: int, searches: int = 1) -> str:
    """What "auto" means for so many searches of this size."""
    if search != "auto":
        return search
    return (
        "exact"
        if depth <= 2 or searches * exact_seconds(context, actions, depth) <= AFFORDABLE_SECONDS
        else "lookahead"
    )


def needs_screening(context: Context, *, actions: int, depth: int, searches: int) -> bool:
    """Whether so many searches of all features would be too dear, and searches of a few much cheaper."""
    wide = depth >= 2 and len(context.features) >= 2 * KEPT_FEATURES
    return wide and searches * depth_two_seconds(context, actions) > AFFORDABLE_SECONDS


def best_tree(
    axes: BinnedFeatures, scores: Floats, *, depth: int, min_leaf: int, search: str, budget: SearchBudget
) -> tuple[Node, bool]:
    """`search_tree` for checked input and a settled search: the root, and whether it is proven optimal."""
    if search == "exact":
        root, optimal = exact(axes, scores, depth, min_leaf, budget)
    else:
        root, optimal = top_down(axes, scores, depth, min_leaf, budget, lookahead=1 if search == "greedy" else 2)
    if not optimal:
        ours = row_scores(root, axes.values, scores)
        optimal = bool((scores <= ours[:, None]).all())
        if search != "greedy" and not optimal:
            greedy, _ = top_down(axes, scores, depth, min_leaf, budget.quiet(), lookahead=1)
            root = greedy if (row_scores(greedy, axes.values, scores) - ours).sum() > 0 else root
    return prune(root, axes.values, scores), optimal


def _score_table(scores: Any, rows: int) -> Floats:
    try:
        table = np.ascontiguousarray(scores, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"scores must be a table of numbers: {error}.") from error
    if table.ndim != 2 or len(table) != rows or not table.size:
        raise InputError(
            f"scores must have a line for each of the {rows:,} rows of context and a column for each action, "
            f"with at least one of each. Its shape is {table.shape}."
        )
    limits.check_limit("Columns of scores", table.shape[1], limits.ACTIONS, "Group similar actions.")
    peak = max(table.max(), -table.min())
    if not np.isfinite(peak):
        row, column = np.argwhere(~np.isfinite(table))[0]
        raise InputError(
            f"scores[{row}, {column}] is {table[row, column]}. Scores must be finite; "
            "to forbid an action, give it a very low one."
        )
    return table * 2.0**-128 if peak > HUGE else table  # keeps sums finite, and rounds nothing
