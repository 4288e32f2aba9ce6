import io
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import banditsim as bs

TREE = Path(__file__).parents[1] / "stored" / "tree-v1.json"


@pytest.fixture
def rows(tmp_path):
    def write(text):
        (tmp_path / "rows.csv").write_text(text, encoding="utf-8")
        return tmp_path / "rows.csv"

    return write


def test_cells_stay_as_typed_and_columns_are_matched_by_name(cli, rows):
    done = cli("predict", TREE, rows("id,Visits,region,âge\n007,1,north,30.50\n008,2,north,31\n009,3,mars,40\n"))
    assert done.out == "id,Visits,region,âge,action\n007,1,north,30.50,call\n008,2,north,31,mail\n009,3,mars,40,none\n"
    assert "1 of 3 rows have a category of 'region'" in done.err


def test_an_action_column_is_kept_beside_the_new_one(cli, rows):
    done = cli("predict", TREE, rows("action,visits,region,âge\nold,1,north,20\n"))
    assert done.out == "input:action,visits,region,âge,action\nold,1,north,20,call\n"


def test_output_goes_to_parquet_and_replaces_nothing_unasked(cli, rows, tmp_path):
    command = ["predict", TREE, rows("visits,region,âge\n1,north,50\n"), "--out", tmp_path / "out.parquet"]
    assert cli(*command).out == ""
    assert pd.read_parquet(tmp_path / "out.parquet").action.tolist() == ["mail"]
    assert "already exists" in cli(*command).err


@pytest.mark.parametrize(
    ("text", "words"), [("visits,âge\n1,50\n", "no column 'region'"), ("visits,region,âge\n1,north,old\n", "'âge'")]
)
def test_unusable_rows_are_named(cli, rows, text, words):
    done = cli("predict", TREE, rows(text))
    assert (done.code, done.out) == (2, "")
    assert words in done.err


def test_swapped_arguments_are_explained(cli, rows):
    assert "rows.csv is not a policy file" in cli("predict", rows("a,b\n1,2\n"), TREE).err


def test_a_linear_policy_is_applied_too(cli, tmp_path):
    run = bs.simulate(bs.worlds.Linear(actions=3, features=2), bs.UCB(), steps=200)
    run.policy.save(tmp_path / "policy.json")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)).round(3), columns=["x0", "x1"])
    frame[["x1", "x0"]].to_csv(tmp_path / "rows.csv", index=False)
    applied = pd.read_csv(io.StringIO(cli("predict", tmp_path / "policy.json", tmp_path / "rows.csv").out))
    assert applied.action.nunique() > 1
    assert applied.action.tolist() == run.policy.predict(frame.to_numpy()).tolist()


@pytest.mark.parametrize("spelling", [("no", "yes"), ("FALSE", "TRUE")])
def test_a_yes_or_no_column_reads_as_such_in_rules_sql_and_predictions(cli, tmp_path, spelling):
    rows = "".join(f"{spelling[n % 2]},{'ab'[n // 2 % 2]},{int(n % 2 == n // 2 % 2)},0.5\n" for n in range(400))
    log, tree, sql = tmp_path / "log.csv", tmp_path / "tree.json", tmp_path / "tree.sql"
    log.write_text("member,action,reward,propensity\n" + rows)
    learned = cli("learn", log, "--context", "member", "--delta", 0, "--out", tree, "--sql", sql)
    assert "0.5:" not in learned.out
    assert duckdb.sql(f"SELECT {sql.read_text()} FROM '{log}' LIMIT 2").fetchall() == [("a",), ("b",)]
    for cells, actions in (("0\n1\n", ["a", "b"]), ("", [])):
        (tmp_path / "new.csv").write_text("member\n" + cells)
        assert [line[-1] for line in cli("predict", tree, tmp_path / "new.csv").out.split()[1:]] == actions
