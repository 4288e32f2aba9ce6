import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import banditsim as bs
from banditsim.data.context import as_context
from banditsim.data.features import Context, Feature
from banditsim.errors import InputError, LimitError
from banditsim.policies.nodes import Leaf, choices, leaves, row_scores
from banditsim.policies.search import budget, shallow
from banditsim.policies.search.histogram import Histograms
from banditsim.policies.search.local import ShareLimits, refine, within_limits
from banditsim.policies.search.methods import SEARCHES


def all_splits(context):
    masks = []
    for feature, column in zip(context.features, context.values.T, strict=True):
        missing = np.isnan(column)
        masks.append(missing)
        for value in np.unique(column[~missing]):
            masks += [column == value] if feature.categories else [column <= value, (column <= value) | missing]
    return np.unique(masks, axis=0)


def brute_force(context, scores, depth, min_leaf):
    masks = all_splits(context)

    @functools.cache
    def best(key, depth):
        rows = np.frombuffer(key, bool)
        total = scores[rows].sum(axis=0)
        yes = masks & rows
        yes = yes[(yes.sum(axis=1) >= min_leaf) & (rows.sum() - yes.sum(axis=1) >= min_leaf)]
        if depth == 0 or not len(yes):
            return total.max()
        if depth == 1:
            return ((yes @ scores).max(axis=1) + ((rows & ~yes) @ scores).max(axis=1)).max()
        return max(best(side.tobytes(), depth - 1) + best((rows & ~side).tobytes(), depth - 1) for side in yes)

    return best(np.ones(len(scores), bool).tobytes(), depth)


def problem(seed, rows, features, actions):
    """Columns with ties, duplicates, categories and missing, and scores of several kinds."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, features))
    described = []
    for at in range(features):
        kind = rng.integers(6)
        if kind in (0, 1):
            values[:, at] = rng.integers(rng.integers(1, 6), size=rows)
        if kind == 2:
            values[:, at] = np.round(np.maximum(values[:, at], -0.3), 1)
        if kind == 3 and at:
            values[:, at] = values[:, 0]
        if rng.random() < 0.3:
            values[rng.random(rows) < rng.random(), at] = np.nan
        described.append(Feature(f"f{at}", tuple("abcde") if kind == 0 else None))
    scores = rng.normal(size=(rows, actions))
    kind = rng.integers(5)
    if kind == 0:
        scores = np.round(scores)
    if kind == 1:
        scores *= rng.integers(actions, size=(rows, 1)) == np.arange(actions)
    if kind == 2:
        scores[:, -1] += 1.5
    if kind == 3:
        scores += np.nan_to_num(values) @ rng.normal(size=(features, actions))
    return Context(tuple(described), values), scores


def total(tree, context, scores):
    return scores[np.arange(len(scores)), tree.predict(context)].sum()


def has_sets(node):
    if isinstance(node, Leaf):
        return False
    is_set = node.rule.at_most is None and len(node.rule.categories) + node.rule.missing > 1
    return is_set or has_sets(node.yes) or has_sets(node.no)


def check_exact(context, scores, depth, min_leaf):
    tree = bs.search_tree(context, scores, depth=depth, min_leaf=min_leaf, search="exact")
    assert tree.optimal
    assert tree.depth <= depth
    surplus = total(tree, context, scores) - brute_force(context, scores, depth, min_leaf)
    assert surplus > -1e-8 and (surplus < 1e-8 or has_sets(tree.root))
    sizes = [len(rows) for _, _, rows in leaves(tree.root, context.values, np.arange(len(scores)))]
    assert min(sizes) >= min(min_leaf, len(scores))


seeds = st.integers(0, 2**32)


@settings(max_examples=150)
@given(seeds, st.integers(1, 90), st.integers(1, 4), st.integers(1, 10), st.integers(0, 2), st.sampled_from([1, 2, 9]))
def test_exact_search_equals_brute_force(seed, rows, features, actions, depth, min_leaf):
    check_exact(*problem(seed, rows, features, actions), depth, min_leaf)


@pytest.mark.parametrize("seed", range(10))
def test_exact_search_equals_brute_force_over_several_rounds(seed, monkeypatch):
    monkeypatch.setattr(shallow, "WARM_ROWS", 0 if seed % 3 else 1000)
    check_exact(*problem(seed, 260, 2, 2 + seed % 5), 2, [1, 15][seed % 2])


@settings(max_examples=20)
@given(seeds, st.integers(6, 22), st.integers(1, 3), st.integers(2, 5), st.sampled_from([1, 3]))
def test_exact_depth_three_equals_brute_force(seed, rows, features, actions, min_leaf):
    check_exact(*problem(seed, rows, features, actions), 3, min_leaf)


@pytest.mark.parametrize("seed", range(12))
def test_huge_losses_do_not_drown_small_differences(seed):
    context, scores = problem(seed, 50, 3, 3)
    rng = np.random.default_rng(seed)
    scores[rng.choice(50, 4, replace=False), [0, 1, 2, 0]] = -1e30
    best = brute_force(context, scores, 2, 1)
    assert total(bs.search_tree(context, scores), context, scores) >= best - 1e-8 - 1e-12 * abs(best)


def test_depth_zero_takes_the_largest_column():
    tree = bs.search_tree([[0], [1]], [[1, 0], [0, 3]], depth=0)
    assert tree.root == Leaf(1)
    assert tree.predict([[0], [1]]).tolist() == [1, 1]


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_every_search_finds_a_deciding_flag_and_nothing_more(search, depth):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 4))
    values[:, 2] = rng.random(200) < 0.1
    tree = bs.search_tree(values, np.eye(2)[values[:, 2].astype(int)], depth=depth, search=search)
    assert str(tree) == "if x2 <= 0.5:\n    choose 0\nelse:\n    choose 1"
    assert tree.optimal


def test_missing_cells_get_a_printed_branch():
    values = [[1], [2], [np.nan], [np.nan]]
    tree = bs.search_tree(values, [[1, 0], [1, 0], [0, 1], [0, 1]])
    assert tree.predict(values).tolist() == [0, 0, 1, 1]
    assert str(tree) == "if x0 is missing:\n    choose 1\nelse:\n    choose 0"


def checkerboard(rows, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.random((rows, 5))
    best = np.where(values[:, 3] < 0.5, values[:, 1] < 0.5, values[:, 1] > 0.5).astype(int)
    return values, np.eye(2)[best] + rng.normal(size=(rows, 2)) / 2, best


def test_exact_search_recovers_a_planted_tree_that_greedy_search_misses():
    values, scores, best = checkerboard(5000)
    exact, greedy = (bs.search_tree(values, scores, search=search) for search in ("auto", "greedy"))
    assert (exact.predict(values) == best).mean() > 0.99
    assert (exact.optimal, greedy.optimal) == (True, False)
    assert total(greedy, values, scores) < total(exact, values, scores)


def test_looking_ahead_beats_shallower_and_greedy_trees_without_claiming_optimality():
    context, scores = problem(3, 1500, 6, 3)
    deep = bs.search_tree(context, scores, depth=4)
    assert not deep.optimal
    for rival in (bs.search_tree(context, scores, depth=2), bs.search_tree(context, scores, depth=4, search="greedy")):
        assert total(deep, context, scores) >= total(rival, context, scores)


def test_depth_three_is_exact_by_default_where_that_is_cheap():
    rng = np.random.default_rng(1)
    values = rng.integers(2, size=(500, 5))
    scores = np.eye(2)[values[:, :3].sum(axis=1) % 2] + rng.normal(size=(500, 2)) / 10
    tree = bs.search_tree(values, scores, depth=3)
    assert tree.optimal
    assert (tree.predict(values) == values[:, :3].sum(axis=1) % 2).all()


def test_the_result_does_not_depend_on_threads(monkeypatch):
    monkeypatch.setattr(budget, "WORTH_THREADS", 0)
    context, scores = problem(5, 2000, 6, 4)
    assert len({bs.search_tree(context, np.round(scores), jobs=jobs).root for jobs in (1, 2, 5)}) == 1


@pytest.mark.parametrize("depth", [2, 3])
def test_a_spent_budget_gives_at_least_the_greedy_tree_and_says_so(depth):
    values, scores, _ = checkerboard(500)
    tree = bs.search_tree(values, scores, depth=depth, search="exact", seconds=1e-9)
    assert not tree.optimal
    assert total(tree, values, scores) >= total(
        bs.search_tree(values, scores, depth=depth, search="greedy"), values, scores
    )


@pytest.mark.parametrize(("depth", "search"), [(2, "exact"), (4, "lookahead")])
def test_progress_rises_to_one(depth, search):
    shares = []
    bs.search_tree(*checkerboard(500)[:2], depth=depth, search=search, progress=shares.append)
    assert len(shares) > 3
    assert (np.diff(shares) > -1e-12).all()
    assert shares[-1] == 1


@pytest.mark.parametrize("values", [np.empty((3, 0)), np.ones((3, 2)), np.full((3, 1), np.nan)])
def test_nothing_to_split_on_gives_a_leaf(values):
    tree = bs.search_tree(values, [[1, 0], [0, 3], [1, 0]], depth=3)
    assert (tree.root, tree.optimal) == (Leaf(1), True)


def test_neighbouring_and_extreme_numbers_are_told_apart():
    values = np.array([-1.7e308, 1.0, np.nextafter(1.0, 2), 1.7e308])
    assert bs.search_tree(values, np.eye(4) * 1e308).predict(values).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("scores", "options", "words"),
    [
        ([[1, np.nan], [0, 1]], {}, r"scores\[0, 1\] is nan"),
        ([[1, 0], [-np.inf, 1]], {}, r"scores\[1, 0\] is -inf"),
        ([1, 0], {}, "column for each action"),
        ([[1, 0]], {}, "each of the 2 rows"),
        ([["a", "b"]] * 2, {}, "table of numbers"),
        (np.eye(2), {"depth": -1}, "depth"),
        (np.eye(2), {"min_leaf": 0}, "min_leaf"),
        (np.eye(2), {"search": "gredy"}, "Did you mean 'greedy'"),
        (np.eye(2), {"seconds": 0}, "seconds"),
    ],
)
def test_bad_input_is_named(scores, options, words):
    with pytest.raises(InputError, match=words):
        bs.search_tree([[0], [1]], scores, **options)


def test_depth_has_a_limit():
    with pytest.raises(LimitError, match="Tree depth"):
        bs.search_tree([[0], [1]], np.eye(2), depth=30)


@settings(max_examples=60)
@given(seeds, st.integers(2, 45), st.integers(1, 4), st.integers(1, 10), st.sampled_from([1, 2, 9]))
def test_histograms_equal_brute_force_where_each_value_has_a_bin(seed, rows, features, actions, min_leaf):
    context, scores = problem(seed, rows, features, actions)
    for depth, root in enumerate(Histograms(context).search(scores, 2, min_leaf), start=1):
        surplus = row_scores(root, context.values, scores).sum() - brute_force(context, scores, depth, min_leaf)
        assert surplus > -1e-8 and (surplus < 1e-8 or has_sets(root))
        assert min(len(each) for *_, each in leaves(root, context.values, np.arange(rows))) >= min(min_leaf, rows)


def test_refined_thresholds_reach_the_exact_total():
    values, scores, _ = checkerboard(20_000)
    binned = Histograms(as_context(values))
    root = refine(binned, binned.search(scores, 2, 1), scores, 1)[-1]
    best = total(bs.search_tree(values, scores), values, scores)
    assert row_scores(root, values, scores).sum() == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_set_of_categories_for_two_actions_is_found(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(8, size=200)
    scores = rng.normal(size=(200, 2))
    context = {"shop": np.array([*"abcdefg", None])[codes]}
    sides = (np.array(members)[codes] for members in itertools.product([False, True], repeat=8))
    best = max(scores[yes].sum(axis=0).max() + scores[~yes].sum(axis=0).max() for yes in sides)
    assert total(bs.search_tree(context, scores, depth=1), context, scores) == pytest.approx(best)


def test_sets_are_found_under_a_threshold_among_many_categories():
    rng = np.random.default_rng(0)
    shops = rng.integers(90, size=9000)
    age = rng.random(9000)
    best = np.where(age < 0.3, 2, shops % 3 == 0)
    context = {"shop": [f"s{shop}" for shop in shops], "age": age}
    tree = bs.search_tree(context, np.eye(3)[best] + rng.normal(size=(9000, 3)) / 2)
    assert (tree.predict(context) == best).mean() > 0.99


def test_the_search_allows_for_what_a_leaf_falls_back_on():
    rng = np.random.default_rng(0)
    context = as_context(rng.random((40, 2)))
    scores = rng.normal(size=(40, 3))
    offered = rng.random((40, 3)) < 0.6
    offered[np.arange(40), rng.integers(3, size=40)] = True
    tree = bs.search_tree(context, scores, available=offered)
    played = [[next(b for b in (a, *tree.fallback) if row[b]) for a in range(3)] for row in offered]
    chosen = tree.predict(context, available=offered)
    assert offered[np.arange(40), chosen].all()
    best = brute_force(context, np.take_along_axis(scores, np.array(played), 1), 2, 1)
    assert scores[np.arange(40), chosen].sum() == pytest.approx(best)


@pytest.mark.parametrize("flat", [False, True])
def test_share_limits_are_kept_at_nearly_the_best_total(flat):
    """Where the gain is flat, no price gives the share, and the tree has to be trimmed."""
    values = np.random.default_rng(0).random((4000, 3))
    gains = np.sign(values[:, :2] - 0.4) if flat else values[:, :2] - 0.2
    scores = np.column_stack([np.zeros(4000), gains])
    binned = Histograms(as_context(values))
    limits = ShareLimits(np.array([1, 2]), np.array([0.2, 0.1]), np.full(4000, 1 / 4000))
    root = within_limits(binned, scores, 10, limits, lambda table: binned.search(table, 2, 10))[-1]
    shares = np.bincount(choices(root, values), minlength=3)[1:] / 4000
    assert (shares <= [0.2001, 0.1001]).all()
    assert row_scores(root, values, scores).mean() > 0.95 * (0.3 if flat else 0.2 * 0.7 + 0.1 * 0.74)
