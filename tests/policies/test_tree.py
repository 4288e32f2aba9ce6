import json
import re
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import banditsim as bs
from banditsim.data.features import Feature
from banditsim.errors import InputError
from banditsim.policies.nodes import Leaf, Split, SplitRule, leaves
from banditsim.policies.rules import path_text
from banditsim.policies.search.prune import prune, short_between
from banditsim.policies.tree import Tree

REGIONS = ["north", "it's", 'a"b', "NA", "<b>x</b>", "x'); DROP TABLE t; --"]
NAMES = ["age", 'spend "net"', "select"]
ACTIONS = ["=1+1", "o'clock", "[red]"]


def learned(seed):
    """A tree over awkward names and labels, and rows on, just below and just above each of its thresholds."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(60, 2)) * 10.0 ** rng.integers(-9, 12, 2)
    numbers[:, 1] = np.where(seed % 3, numbers[:, 1], 0.1 + 0.2 + rng.integers(4, size=60) * 2.0**-54)
    numbers[rng.random((60, 2)) < 0.15] = np.nan
    frame = pd.DataFrame(dict(zip(NAMES, [*numbers.T, rng.choice([*REGIONS, None], 60)], strict=True)))
    found = bs.search_tree(frame, rng.normal(size=(60, 3)), depth=3, search="lookahead")
    tree = Tree(found.root, actions=ACTIONS, features=found.features)
    frames = [frame, frame.assign(select="never seen")]
    rules = {asked for _, path, _ in leaves(tree.root, np.zeros((0, 3)), np.arange(0)) for asked, _ in path}
    for rule in rules - {rule for rule in rules if rule.at_most is None}:
        for value in (rule.at_most, *np.nextafter(rule.at_most, [-np.inf, np.inf])):
            frames.append(frame.assign(**{NAMES[rule.feature]: value}))
    return tree, pd.concat(frames, ignore_index=True)


def records(frame):
    return [[None if pd.isna(cell) else cell for cell in row] for row in frame.to_numpy(object).tolist()]


def holds(condition, row):
    """Read a printed condition as a person would."""
    name, test, wanted, gap = re.fullmatch(r"(.+?) (<=|is) (.+?)( or missing)?", condition).groups()
    cell = row[NAMES.index(name)]
    if cell is None or wanted == "missing":
        return cell is None and (bool(gap) or wanted == "missing")
    if wanted.startswith("in ("):
        return cell in json.loads(f"[{wanted[4:-1]}]")
    return cell <= float(wanted) if test == "<=" else cell == json.loads(wanted)


def follow(lines, row):
    if lines[0].startswith("choose "):
        return lines[0].removeprefix("choose ")
    middle = lines.index("else:")
    side = lines[1:middle] if holds(lines[0][3:-1], row) else lines[middle + 1 :]
    return follow([line[4:] for line in side], row)


@pytest.mark.parametrize("seed", range(9))
def test_rules_file_sql_and_predict_agree_on_every_row(seed, tmp_path):
    tree, frame = learned(seed)
    expected = tree.predict(frame).tolist()
    rows = records(frame)
    assert len(set(expected)) > 1
    assert [follow(str(tree).splitlines(), row) for row in rows] == expected

    tree.save(tmp_path / "tree.json")
    assert bs.load_policy(tmp_path / "tree.json").predict(frame).tolist() == expected

    lite = sqlite3.connect(":memory:")
    lite.execute('CREATE TABLE t (age REAL, "spend ""net""" REAL, "select" TEXT)')
    lite.executemany("INSERT INTO t VALUES (?, ?, ?)", rows)
    duck = duckdb.connect()
    duck.register("t", frame)
    for engine in (lite, duck):
        assert [row[0] for row in engine.execute(f"SELECT {tree.to_sql()} FROM t").fetchall()] == expected
        engine.close()


@pytest.fixture
def tree():
    features = [Feature("age"), Feature("unused"), Feature("region", ("north", "south"))]
    older = Split(SplitRule(2, categories=(0,)), Leaf(1), Split(SplitRule(0, at_most=60.0), Leaf(2), Leaf(0)))
    return Tree(Split(SplitRule(0, at_most=30.5), Leaf(0), older), actions=[10, 20, 30], features=features)


def test_new_rows_are_matched_by_name_and_need_only_the_used_columns(tree):
    rows = {"extra": [1, 2, 3, 4], "Region": ["north", "north", "atlantis", "south"], "age": [20, 40, 40, None]}
    assert tree.predict(rows).tolist() == [10, 20, 30, 10]
    assert tree.predict(pd.DataFrame(rows)).tolist() == [10, 20, 30, 10]


def test_a_missing_column_is_named(tree):
    with pytest.raises(InputError, match="no column 'region'"):
        tree.predict({"age": [1]})


def test_numeric_actions_are_numbers_in_sql(tree):
    query = f"SELECT {tree.to_sql()} FROM (SELECT 45 AS age, 'south' AS region)"
    assert duckdb.sql(query).fetchall() == [(30,)]


@pytest.mark.parametrize("cells", [("'Yes'", "'No'"), ("TRUE", "FALSE"), ("1", "0")])
def test_a_yes_or_no_category_matches_however_a_database_holds_it(cells):
    root = Split(SplitRule(0, categories=(1,)), Leaf(0), Leaf(1))
    tree = Tree(root, actions=["a", "b"], features=[Feature("member", ("No", "Yes"))])
    for engine in (sqlite3.connect(":memory:"), duckdb.connect()):
        found = [engine.execute(f"SELECT {tree.to_sql()} FROM (SELECT {cell} AS member)").fetchone() for cell in cells]
        assert found == [("a",), ("b",)]
        engine.close()
    assert tree.predict({"member": [True, False]}).tolist() == ["a", "b"]


def test_a_leaf_is_described_by_its_tightest_conditions(tree):
    *_, (_, path, _) = leaves(tree.root, np.zeros((0, 3)), np.arange(0))
    assert path_text(path, tree.features, [False] * 3) == 'age > 60 and region is not "north"'
    assert path_text(path, tree.features, [True] * 3) == '(age > 60 or missing) and region is not "north"'


def test_control_characters_are_spelled_out():
    tree = Tree(Split(SplitRule(0, 1.0), Leaf(0), Leaf(1)), actions=["a\nb", ""], features=[Feature("\x1b[31m")])
    assert str(tree) == 'if "\\u001b[31m" <= 1:\n    choose "a\\nb"\nelse:\n    choose ""'


def test_a_tree_draws_its_questions_and_actions(tree):
    from matplotlib.text import Text

    drawn = " ".join(text.get_text() for text in tree.plot().findobj(Text))
    assert all(words in drawn for words in ("age", "30.5", "north", "20"))


def test_a_split_whose_sides_act_alike_is_pruned():
    values = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], dtype=float)
    side = Split(SplitRule(1, at_most=0.0), Leaf(0), Leaf(1))
    pruned = prune(Split(SplitRule(0, at_most=0.0), side, side), values, np.eye(2)[[0, 1, 0, 1]])
    assert pruned == Split(SplitRule(1, at_most=0.5), Leaf(0), Leaf(1))


@pytest.mark.parametrize(("low", "high", "expected"), [(3, 4, 3.5), (0.5981, 0.6032, 0.6), (-1, 1, 0), (10, 90, 50)])
def test_thresholds_are_short(low, high, expected):
    assert short_between(low, high) == expected


@settings(max_examples=200)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2, unique=True))
def test_a_threshold_separates_its_neighbours(pair):
    assert min(pair) <= short_between(min(pair), max(pair)) < max(pair)


def test_a_leaf_that_is_not_on_offer_falls_back_in_the_stated_order(tree):
    rows = {"region": ["north"] * 3, "age": [20, 20, 40]}
    tree.fallback = (30,)
    offered = np.array([[0, 1, 1], [0, 1, 0], [1, 1, 1]], bool)
    assert tree.predict(rows, available=offered).tolist() == [30, 20, 20]
    assert tree.predict(rows, available=[10, 30]).tolist() == [10, 10, 30]
    assert str(tree).endswith("the first on offer of: 30")
    with pytest.raises(InputError, match="No action is on offer in rows 2"):
        tree.predict(rows, available=offered & [True, False, True])
    with pytest.raises(InputError, match="available must"):
        tree.predict(rows, available=offered[:2])


def test_a_retired_action_is_never_played_or_exported(tree, tmp_path):
    tree.retired = (10,)
    tree.save(tmp_path / "tree.json")
    tree = bs.load_policy(tmp_path / "tree.json")
    assert tree.predict({"region": ["south"], "age": [20]}).tolist() == [20]
    assert duckdb.sql(f"SELECT {tree.to_sql()} FROM (SELECT 20 AS age, 'south' AS region)").fetchall() == [(20,)]
