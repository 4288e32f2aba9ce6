import io
import sqlite3

import numpy as np
import pandas as pd
import pytest

import banditsim as bs

HILLSTROM = ["--action", "segment", "--reward", "visit", "--propensity", "uniform"]


@pytest.fixture
def customers(tmp_path):
    """Calls pay off in the north, and letters elsewhere. `spend` is another outcome."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(18, 80, 600), "region": rng.choice(["<b>north</b>", "NA", "south"], 600)})
    frame["action"] = rng.choice(["=call", "[red]"], 600)
    frame["propensity"] = 0.5
    right = (frame.region == "<b>north</b>") == (frame.action == "=call")
    frame["reward"] = (right + rng.normal(size=600) / 4).round(3)
    frame["spend"] = frame.reward * 10
    frame.to_csv(tmp_path / "log.csv", index=False)
    return frame, tmp_path / "log.csv"


def test_a_tree_is_learned_saved_exported_applied_and_evaluated(cli, customers, tmp_path):
    frame, log = customers
    tree, sql, report = (tmp_path / name for name in ("tree.json", "tree.sql", "report.html"))
    files = ["--out", tree, "--sql", sql, "--report", report]
    found = cli("learn", log, "--context", "age,region", "--delta", 0.1, "--depth", 1, "--json", *files).json
    assert found["rows"] == 600
    assert found["tree"]["body"]["root"]["category"] == "<b>north</b>"
    assert found["held_out"]["lower"] < 1 - 0.25 * 0.2**0.5 < found["held_out"]["upper"]
    assert "<b>north" not in report.read_text()

    wanted = np.where(frame.region == "<b>north</b>", "=call", "[red]").tolist()
    applied = pd.read_csv(io.StringIO(cli("predict", tree, log).out))
    assert applied.action.str.removeprefix("'").tolist() == wanted
    database = sqlite3.connect(":memory:")
    frame.to_sql("customers", database)
    assert [row[0] for row in database.execute(f"SELECT {sql.read_text()} FROM customers")] == wanted
    database.close()
    refused = cli("evaluate", log, "--policy", tree)
    assert refused.code == 2
    assert f"{found['held_out_mean']['value']:.2f}"[:3] in refused.err


def test_context_is_asked_for_and_always_printed(cli, customers):
    asked = cli("learn", customers[1])
    assert asked.code == 2
    assert "age, region, spend" in asked.err
    told = cli("learn", customers[1], "--context", "age,region").out
    assert "Context: age, region." in told
    assert "spend" not in told
    assert "Context: none." in cli("learn", customers[1], "--context", "none").out


@pytest.mark.parametrize("spread", [0, 0.05])
def test_costs_are_minimised_and_reported_as_costs(cli, tmp_path, spread):
    outcome = np.tile([0.1 - spread, 0.3, 0.1 + spread, 0.3], 25)
    pd.DataFrame({"x": 1, "action": ["A", "B"] * 50, "outcome": outcome}).to_csv(tmp_path / "log.csv", index=False)
    command = ["learn", tmp_path / "log.csv", "--cost", "outcome", "--propensity", 0.5, "--context", "x", "--json"]
    plain = cli(*command, "--delta", 0).json
    robust = cli(*command, "--delta", 0.1).json
    assert plain["rules"] == robust["rules"] == "choose A"
    assert (plain["held_out"]["value"], plain["in_sample"]) == pytest.approx((0.1, 0.1), abs=spread / 10 + 1e-9)
    assert robust["held_out"]["value"] >= 0.1 + spread / 3 - 1e-9


def test_action_costs_and_a_population_are_read(cli, customers, tmp_path):
    frame, log = customers
    frame[frame.region != "south"].to_csv(tmp_path / "new.csv", index=False)
    more = ["--action-cost", "=call=2", "--population", tmp_path / "new.csv", "--json"]
    found = cli("learn", log, "--context", "age,region", *more).json
    assert found["rules"] == "choose [red]"
    assert found["held_out"]["value"] == pytest.approx(0.5, abs=0.08)


def test_a_budget_a_baseline_a_guardrail_and_units_are_read(cli, customers):
    frame, log = customers
    frame.assign(user=np.arange(600) // 2, note=1).to_csv(log, index=False)
    columns = ["--context", "all", "--exclude", "note", "--unit", "user", "--guardrail", "spend", "--depth", 1]
    found = cli("learn", log, *columns, "--budget", "[red]=0.5", "--baseline", "always:=call", "--json").json
    assert found["settings"]["context"] == "age, region"
    assert found["shares"]["[red]"] <= 0.5
    assert (found["better"], found["failed_checks"]) == (True, [])
    assert found["guardrails"][0]["value"] == pytest.approx(10 * found["held_out_mean"]["value"], abs=0.6)
    assert found["budget_curve"][-1]["share"] == pytest.approx(2 / 3, abs=0.06)


@pytest.mark.parametrize(
    ("more", "words"),
    [(["--action-cost", "call"], "ACTION=AMOUNT"), (["--depth", "-1"], "depth"), (["--depth", "40"], "limit")],
)
def test_bad_options_exit_with_a_message(cli, customers, more, words):
    refused = cli("learn", customers[1], "--context", "age", *more)
    assert refused.code == 2
    assert words in refused.err


def test_neither_the_log_nor_an_earlier_tree_is_replaced_unasked(cli, customers, tmp_path):
    (tmp_path / "tree.json").write_text("earlier")
    assert "already exists" in cli("learn", customers[1], "--context", "age", "--out", tmp_path / "tree.json").err
    assert "is an input" in cli("learn", customers[1], "--context", "age", "--out", customers[1], "--overwrite").err
    assert (tmp_path / "tree.json").read_text() == "earlier"


def test_hillstrom_asks_for_context_and_then_targets_by_past_purchases(cli, public_data):
    log = public_data / "logs" / "hillstrom.csv"
    assert "spend" in cli("learn", log, *HILLSTROM).err
    costs = ["--action-cost", "Mens E-Mail=0.06", "--action-cost", "Womens E-Mail=0.03", "--delta", 0]
    found = cli("learn", log, *HILLSTROM, "--context", "recency,mens,womens,zip_code", *costs, "--json").json
    assert "mens <= 0.5" in found["rules"]
    assert found["gain"]["lower"] > 0


def test_nsw_offers_the_programme(cli, public_data):
    columns = ["--action", "treat", "--reward", "re78", "--context", "age,educ,black,hisp,marr,nodegree,re74,re75"]
    found = cli("learn", public_data / "logs" / "nsw.csv", *columns, "--propensity", "estimate", "--delta", 0, "--json")
    assert float(found.json["best_action"]) == 1
    assert found.json["held_out"]["lower"] < 6349 < found.json["held_out"]["upper"]


@pytest.mark.parametrize("name", ["obd_men_random.csv", "obd_men_thompson.csv"])
def test_sparse_clicks_give_no_wild_claim(cli, public_data, name):
    columns = ["--action", "item_id", "--reward", "click", "--propensity", "propensity_score", "--delta", 0]
    context = ",".join(f"user_feature_{number}" for number in range(4))
    found = cli("learn", public_data / "logs" / name, *columns, "--context", context, "--json").json
    assert found["fell_back"]
    assert found["held_out"]["lower"] < 0.01


def test_a_tree_from_a_log_that_fails_its_check_says_so_wherever_it_goes(cli, customers, tmp_path):
    frame, _ = customers
    log, fresh, tree, sql = (tmp_path / name for name in ("leak.csv", "fresh.csv", "tree.json", "tree.sql"))
    frame["answered"] = (frame.action == "=call") & (frame.index % 2 == 0)
    frame.to_csv(log, index=False)
    frame.assign(reward=frame.reward + 1).to_csv(fresh, index=False)
    assert cli("learn", log, "--context", "age,answered", "--out", tree, "--sql", sql).code == 0
    said = "failed the check of its design (context: answered)"
    assert said in cli("predict", tree, fresh).err
    assert said in cli("evaluate", fresh, "--policy", tree, "--json").json["warnings"][0]
    assert said in cli("evaluate", log, "--policy", tree).err
    with pytest.warns(UserWarning, match="Do not use it"):
        wanted = bs.load_policy(tree).predict(frame)[0]
    assert sql.read_text().startswith("/* Do not use")
    database = sqlite3.connect(":memory:")
    assert database.execute(f"SELECT {sql.read_text()} AS action").fetchone() == (wanted,)
    database.close()


def test_shares_are_typed_as_propensities_are(cli, customers):
    asked = "learn", customers[1], "--context", "age", "--depth", 0, "--budget"
    assert cli(*asked, "[red]=20%", "--json").json["settings"]["budget"] == {"[red]": 0.2}
    assert "ACTION=SHARE" in cli(*asked, "[red]=few").err
    plans = [
        cli("plan", "--rates", rates, "--designs", "ab_fixed", "--json").json for rates in ("10%,1/8", "0.1,0.125")
    ]
    assert plans[0] == plans[1]
