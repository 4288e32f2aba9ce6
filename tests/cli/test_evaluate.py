import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim.offline import sources
from banditsim.policies.tree import Tree
from banditsim.stats import sample

INTERVAL = {"value", "se", "lower", "upper"}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    age = rng.random(1_500)
    action = rng.choice(["call", "mail", "NA"], 1_500)
    rule = np.where(age < 0.5, "mail", "call")
    reward = (action == rule) + age + rng.normal(0, 0.3, 1_500)
    return pd.DataFrame({"age": age, "action": action, "reward": reward, "propensity": 1 / 3, "rule": rule})


@pytest.fixture
def path(frame, tmp_path):
    frame.to_csv(tmp_path / "log.csv", index=False)
    return tmp_path / "log.csv"


@pytest.fixture
def saved_tree(frame, tmp_path):
    rule = bs.search_tree(frame[["age"]], np.eye(2)[(frame.rule == "mail") * 1], depth=1)
    Tree(rule.root, actions=["call", "mail"], features=rule.features).save(tmp_path / "tree.json")
    return tmp_path / "tree.json"


def test_json_has_the_promised_keys(cli, path, frame):
    found = cli(
        "evaluate", path, "--policy", "column:rule", "--baseline", "always:NA", "--delta", "0,0.1", "--json"
    ).json
    matched = frame[frame.action == frame.rule]
    assert (found["rows"], found["effective_rows"]) == (1_500, pytest.approx(len(matched)))
    assert [set(each) for each in found["values"] + found["difference"]] == [INTERVAL | {"delta"}] * 4
    assert found["values"][0]["value"] == found["estimators"]["snips"]["value"] == pytest.approx(matched.reward.mean())
    assert set(found["estimators"]["ips"]) == INTERVAL
    assert found["estimators"]["dm"] is found["estimators"]["dr"] is None
    assert found["difference"][0]["lower"] < 1 < found["difference"][0]["upper"]


def test_several_policies_with_context_and_a_report(cli, path, saved_tree, tmp_path):
    arguments = ["evaluate", path, "--policy", "uniform", "--policy", saved_tree, "--context", "age", "--json"]
    first, second = cli(*arguments, "--report", tmp_path / "report.html").json["policies"]
    assert first["estimators"]["dr"]["value"] == pytest.approx(0.5 + 1 / 3, abs=0.05)
    assert second["values"][0]["value"] == pytest.approx(1.5, abs=0.07)
    assert "tree.json" in (tmp_path / "report.html").read_text()
    assert "--overwrite" in cli(*arguments, "--report", tmp_path / "report.html").err


def test_a_saved_policy_names_its_own_columns(cli, path, saved_tree):
    assert cli("evaluate", path, "--policy", saved_tree, "--json").json["values"][0]["value"] > 1.4


def test_a_new_population(cli, path, frame, tmp_path):
    frame[frame.age > 0.5][["age"]].to_csv(tmp_path / "older.csv", index=False)
    options = ["--policy", "always:call", "--population", tmp_path / "older.csv"]
    there = cli("evaluate", path, *options, "--context", "age", "--json").json["population"]
    assert there["value"] == pytest.approx(1.75, abs=0.07)
    assert there["suggested_delta"] == pytest.approx(np.log(2), abs=0.1)
    assert "age, rule" in cli("evaluate", path, *options).err


def test_results_and_warnings_go_to_their_own_streams(cli, path):
    outcome = cli("evaluate", path, "--policy", "always:mail", "--delta", "0.1,20", "--context", "age")
    assert "grow to 72%" in outcome.out
    assert "Context: age" in outcome.out
    assert "minimum" in outcome.err
    assert "Warning" not in outcome.out


@pytest.mark.parametrize("typed", ["1", "1.0", "01"])
def test_actions_match_as_a_person_would(cli, tmp_path, typed):
    (tmp_path / "log.csv").write_text("action,reward,propensity\n01,1,0.5\n02,0,0.5\n01,0,0.5\n")
    found = cli("evaluate", tmp_path / "log.csv", "--policy", f"always:{typed}", "--json").json
    assert (found["policy"], found["values"][0]["value"]) == (f"always:{typed}", 0.5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--policy", "always:fax"], "call, mail"),
        (["--policy", "column:rules"], "rule"),
        (["--policy", "column:age"], "age"),
        (["--policy", "missing.json"], "missing.json"),
        (["--policy", "unifrom"], "always:ACTION"),
        (["--policy", "uniform", "--delta", "0,x"], "--delta"),
        (["--policy", "uniform", "--delta=-1"], "delta"),
        (["--policy", "uniform", "--shift", "covariate"], "age, rule"),
    ],
)
def test_bad_input_is_named(cli, path, options, words):
    outcome = cli("evaluate", path, *options)
    assert outcome.code == 2
    assert words in outcome.err


def test_bad_and_missing_propensities(cli, tmp_path):
    (tmp_path / "bad.csv").write_text("action,reward,propensity\na,1,0.5\nb,1,0\na,0,1.2\nb,0,-0.1\na,1,\n")
    (tmp_path / "none.csv").write_text("action,reward\na,1\nb,0\n")
    bad, none = (cli("evaluate", tmp_path / name, "--policy", "uniform") for name in ("bad.csv", "none.csv"))
    assert bad.code == none.code == 2
    assert all(cell in bad.err for cell in ("1.2", "-0.1"))
    assert all(word in none.err for word in ("uniform", "number", "estimate"))


@pytest.mark.parametrize("adaptive", ["--adaptive", "--no-adaptive"])
@pytest.mark.parametrize(
    "more", [[], ["--unit", "user", "--weight", "size"], ["--baseline", "logged", "--action-cost", "mail=0.1"]]
)
def test_a_log_read_in_pieces_gives_the_same_figures(cli, frame, saved_tree, tmp_path, monkeypatch, adaptive, more):
    frame.assign(user=np.arange(1_500) % 400, size=1 + frame["age"]).to_parquet(tmp_path / "log.parquet")
    arguments = ["evaluate", tmp_path / "log.parquet", "--policy", "uniform", "--policy", saved_tree, adaptive]
    arguments += ["--baseline", "column:rule", "--delta", "0,0.1", "--threshold", "0.7", "--json", *more]
    whole = cli(*arguments).json["policies"]
    monkeypatch.setattr(sources, "ROWS_IN_MEMORY", 100)
    monkeypatch.setattr(sample, "_BYTES_IN_MEMORY", 1_000)
    monkeypatch.setattr("banditsim.data.streaming._CHUNK_ROWS", 256)
    monkeypatch.delattr("banditsim.data.logs.reading.as_table")
    for ours, theirs in zip(cli(*arguments).json["policies"], whole, strict=True):
        for key in ("values", "difference"):
            assert ours[key] == [pytest.approx(each, abs=1e-6) for each in theirs[key]]
        assert ours["estimators"]["ips"] == pytest.approx(theirs["estimators"]["ips"])
        assert ours["break_even"] == {kind: pytest.approx(each) for kind, each in theirs["break_even"].items()}
        assert (ours["better"], ours["failed_checks"]) == (theirs["better"], [])


def values(found):
    return [each["value"] for each in found["values"]]


def test_hillstrom(cli, public_data):
    columns = ["--action", "segment", "--reward", "visit", "--propensity", "uniform", "--policy", "always:Mens E-Mail"]
    outcome = cli(
        "evaluate", public_data / "logs/hillstrom.csv", *columns, "--delta", "0,0.001,0.01,0.1,0.21", "--json"
    )
    assert values(outcome.json) == pytest.approx([0.182757, 0.165689, 0.130357, 0.036405, 0], abs=1e-6)
    assert "from 0.2018" in outcome.err


def test_open_bandit_dataset(cli, public_data):
    columns = ["--action", "item_id", "--reward", "click", "--propensity", "propensity_score", "--policy", "uniform"]
    found = cli("evaluate", public_data / "logs/obd_men_thompson.csv", *columns, "--json").json
    estimates = [found["estimators"][name]["value"] for name in ("ips", "snips")]
    assert estimates == pytest.approx([0.00300863, 0.00318942], abs=1e-8)
    assert found["effective_rows"] == pytest.approx(655.7, abs=0.05)
    assert found["values"][0]["lower"] < 0.0046 < found["values"][0]["upper"]
    assert min(values(found)) > 0


def test_national_supported_work(cli, public_data):
    columns = ["--action", "treat", "--reward", "re78", "--propensity", "estimate", "--context", "none"]
    found = cli(
        "evaluate", public_data / "logs/nsw.csv", *columns, "--policy", "always:1", "--baseline", "always:0", "--json"
    ).json
    assert values(found)[0] == pytest.approx(6349.14, abs=0.01)
    assert found["difference"][0]["value"] == pytest.approx(6349.14 - 4554.80, abs=0.02)


def test_vowpal_wabbit_logs(cli, public_data):
    options = ["--policy", "always:1", "--policy", "always:2", "--context", "none", "--json"]
    policies = cli("evaluate", public_data / "vw/rcv1_raw_cb_small.vw", *options).json["policies"]
    assert [each["estimators"]["ips"]["value"] for each in policies] == pytest.approx([0.448, 0.506])
    for name, rows in (("cb_load.dat", 113), ("dsjson_cb.json", 23)):
        assert cli("evaluate", public_data / "vw" / name, "--policy", "uniform", "--json").json["rows"] == rows
