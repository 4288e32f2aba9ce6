import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import banditsim as bs
from banditsim.errors import InputError

STORED = Path(__file__).parents[1] / "stored" / "tree-v1.json"
ROWS = {
    "âge": [30, 31, 31, None, 50],
    "region": ["south", "north", "west", "north", None],
    "visits": [1, 2, None, 3, 4],
}
EXPECTED = ["call", "mail", "call", "call", "none"]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("policies") / "policy.json"


def test_the_first_format_still_opens():
    assert bs.load_policy(STORED).predict(ROWS).tolist() == EXPECTED


def test_the_second_format_opens_whole(tmp_path):
    stored = STORED.with_name("tree-v2.json")
    tree = bs.load_policy(stored)
    assert tree.predict({"age": [50, 51, 30], "region": ["isles", "north", "west"]}).tolist() == [
        "call",
        "letter",
        "letter",
    ]
    assert (tree.retired, tree.action_costs, tree.training.rows) == (("visit",), {"call": 0.4}, 1500)
    tree.save(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_bytes()) == json.loads(stored.read_bytes()) | {"version": 3}


def test_saving_again_gives_the_same_file_and_replaces_only_when_asked(tmp_path):
    tree = bs.load_policy(STORED)
    tree.save(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_bytes()) == json.loads(STORED.read_bytes()) | {"version": 3}
    with pytest.raises(InputError, match="already exists"):
        tree.save(tmp_path / "copy.json")
    tree.save(tmp_path / "copy.json", overwrite=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_files_open_as_editors_save_them(scratch, encoding, line_end):
    scratch.write_bytes((STORED.read_text("utf-8") + "\n\n").replace("\n", line_end).encode(encoding))
    assert bs.load_policy(scratch).predict(ROWS).tolist() == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 4', "newer banditsim"),
        ("banditsim-policy", "other", "not a policy file"),
        ('"tree"', '"forest"', "kind"),
        ("30.5", "NaN", "finite"),
        ("30.5", "1e999", "finite"),
        ("30.5", '"30.5"', "at_most"),
        ('"at_most"', '"at_mots"', "at_mots"),
        ('"action": "mail"', '"action": "fax"', "action 'fax'"),
        ('"feature": "region"', '"feature": "area"', "feature 'area'"),
        ('"category": "north"', '"category": "east"', "category 'east'"),
        ('"feature": "âge"', '"feature": "region"', "cannot be compared"),
        ('"south"', '"north"', "listed twice"),
        ('"body"', "body", "not valid JSON"),
    ],
)
def test_damage_is_refused_by_name(scratch, old, new, words):
    scratch.write_text(STORED.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(InputError, match=rf"policy\.json .*{words}"):
        bs.load_policy(scratch)


@pytest.mark.parametrize("depth", [9, 400, 5000])
def test_endless_nesting_is_refused(scratch, depth):
    root = '{"feature": "visits", "at_most": 1, "no": {"action": "call"}, "yes": ' * depth + '{"action": "call"}'
    stored = json.loads(STORED.read_bytes()) | {"body": {"root": "ROOT"}}
    scratch.write_text(json.dumps(stored).replace('"ROOT"', root + "}" * depth))
    with pytest.raises(InputError, match="damaged") as refusal:
        bs.load_policy(scratch)
    assert len(str(refusal.value)) < 500


def test_absent_files_and_folders_are_named(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(InputError, match="Cannot read the policy file"):
            bs.load_policy(path)


def works_or_is_refused(path):
    """Whatever opens must print, export, predict and save again."""
    try:
        tree = bs.load_policy(path)
    except InputError as error:
        assert path.name in str(error)
        return
    rows = np.full((2, len(tree.features)), np.nan)
    assert str(tree) and tree.to_sql()
    tree.save(path, overwrite=True)
    assert bs.load_policy(path).predict(rows).tolist() == tree.predict(rows).tolist()


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "north", "\ud800", 10**400])
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.just("action"), inner), max_leaves=3)


@settings(max_examples=300)
@given(st.integers(0, 10**6), values, st.booleans())
def test_any_changed_value_works_or_is_refused(scratch, place, value, remove):
    stored = json.loads(STORED.read_bytes())
    every = list(places(stored))
    holder, key = every[place % len(every)]
    if remove:
        del holder[key]
    else:
        holder[key] = value
    scratch.write_text(json.dumps(stored))
    works_or_is_refused(scratch)


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(0, 5), st.binary(max_size=3))
def test_any_changed_bytes_work_or_are_refused(scratch, place, cut, put):
    data = STORED.read_bytes()
    place %= len(data)
    scratch.write_bytes(data[:place] + put + data[place + cut :])
    works_or_is_refused(scratch)


def test_only_reading_loads_pydantic_and_nothing_compiles(tmp_path):
    script = f"""
import sys
from banditsim.policies.nodes import Leaf
from banditsim.policies.tree import Tree
from banditsim.policies.files import load_policy
Tree(Leaf(0), actions=["a"], features=[]).save({str(tmp_path / "leaf.json")!r})
assert "pydantic" not in sys.modules
assert load_policy({str(tmp_path / "leaf.json")!r}).predict([[1.0]]).tolist() == ["a"]
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
