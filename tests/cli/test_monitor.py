import json
import threading
import time

import numpy as np
import pandas as pd
import pytest

import banditsim as bs


@pytest.fixture(scope="module")
def trial():
    """Treatment pays 1 where x > 0 and control pays 0.5, so the best policy is worth 0.75."""
    rng = np.random.default_rng(0)
    x, treated = rng.normal(size=3000), rng.random(3000) < 0.5
    reward = np.where(treated, x > 0, 0.5) + rng.normal(0, 0.2, 3000)
    action = np.where(treated, "treat", "control")
    return pd.DataFrame({"when": np.arange(3000), "x": x, "action": action, "reward": reward, "propensity": 0.5})


def test_a_verdict_in_the_order_of_the_time_column(cli, trial, tmp_path):
    trial.to_csv(tmp_path / "log.csv", index=False)
    trial.sort_values("action").to_csv(tmp_path / "sorted.csv", index=False)
    options = ["--context", "x", "--stop-above", 0.6, "--json"]
    printed = cli("monitor", tmp_path / "log.csv", *options).json
    assert (printed["steps"], printed["stopped"]) == (3000, "success")
    assert printed["current"]["lower"] < 0.75 < printed["current"]["upper"]
    assert cli("monitor", tmp_path / "sorted.csv", "--time", "when", *options).json == printed
    assert "--time" in cli("monitor", tmp_path / "sorted.csv", *options).err
    assert "when, x" in cli("monitor", tmp_path / "log.csv").err


def test_a_time_column_is_no_candidate_for_context(cli, trial, tmp_path):
    trial.drop(columns=["x", "propensity"]).to_csv(tmp_path / "log.csv", index=False)
    assert "--exploration" in cli("monitor", tmp_path / "log.csv", "--time", "when").err
    assert (
        cli("monitor", tmp_path / "log.csv", "--time", "when", "--exploration", "share", "--json").json["context"] == []
    )


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
@pytest.mark.parametrize(("rule", "code"), [(("--stop-above", 0.68), 10), (("--stop-below", 0.95), 11)])
def test_following_a_file_written_in_ragged_pieces(cli, trial, tmp_path, name, rule, code):
    text = trial.to_csv(index=False) if name.endswith("csv") else trial.to_json(orient="records", lines=True)
    path, cuts = tmp_path / name, [0, 10, 150, 3001, 9002, len(text) // 2 + 3, len(text)]
    path.touch()

    def write():
        for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            with path.open("a") as file:
                file.write(text[start:stop])
            time.sleep(0.12)

    writer = threading.Thread(target=write)
    writer.start()
    followed = cli("monitor", path, "--follow", "--idle", 20, "--context", "x", *rule, "--json")
    writer.join()
    assert followed.code == code, followed.err
    whole = cli("monitor", path, "--context", "x", *rule, "--json").json
    assert json.loads(followed.out)["verdict"] == pytest.approx(whole["verdict"])


def test_following_ends_with_0_when_the_file_goes_quiet(cli, trial, tmp_path):
    trial.to_csv(tmp_path / "log.csv", index=False)
    printed = cli("monitor", tmp_path / "log.csv", "--follow", "--idle", 0.1, "--context", "x", "--json").json
    assert (printed["steps"], printed["stopped"]) == (3000, None)


def test_following_keeps_a_page_up_to_date(cli, trial, tmp_path, monkeypatch):
    monkeypatch.setattr("banditsim.cli.following.NEWS_SECONDS", 1e-6)
    path, report, pages = tmp_path / "log.csv", tmp_path / "status.html", []
    lines = trial.to_csv(index=False).splitlines(keepends=True)
    pieces = iter([lines[:1235], lines[1235:]])
    path.touch()

    def write_while_it_waits(_):
        if report.exists() and report.read_text() not in pages:
            pages.append(report.read_text())
            with path.open("a") as file:
                file.writelines(next(pieces, ["not,a,row,of,numbers\n"]))

    monkeypatch.setattr("banditsim.data.streaming.sleep", write_while_it_waits)
    assert cli("monitor", path, "--follow", "--idle", 20, "--context", "x", "--report", report).code == 2
    assert all('http-equiv="refresh"' in page for page in pages)
    assert all(text in page for text, page in zip(("Waiting for", "1,234", "3,000"), pages, strict=True))
    last = report.read_text()
    assert "no longer followed" in last and "<title>Ended · ✕" in last and 'http-equiv="refresh"' not in last


@pytest.mark.parametrize(
    ("rule", "code", "action"), [(["--stop-winner"], 15, "treat"), (["--guardrail-above", "returned=0.2"], 16, "treat")]
)
def test_following_exits_on_a_winner_or_a_guardrail(cli, trial, tmp_path, rule, code, action):
    treated = trial["action"] == "treat"
    table = trial.assign(reward=trial["reward"] + 0.3 * treated, returned=(treated & (trial["when"] % 3 == 0)) * 1)
    table.assign(user=trial["when"] // 2).to_csv(tmp_path / "log.csv", index=False)
    reading = ["--context", "all", "--exclude", "when,returned", "--unit", "user"]
    followed = cli("monitor", tmp_path / "log.csv", "--follow", "--idle", 1, *reading, *rule, "--json")
    printed = json.loads(followed.out)
    assert (followed.code, printed["verdict"]["action"], printed["context"]) == (code, action, ["x"])


@pytest.fixture
def plain_ab(tmp_path):
    """An export with columns to spare, and no effect."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"action": rng.choice(["old", "new"], 6000), "reward": (rng.random(6000) < 0.1) * 1})
    table.assign(country=rng.choice(["no", "it"], 6000)).to_csv(tmp_path / "ab.csv", index=False)
    return ["monitor", tmp_path / "ab.csv", "--propensity", 0.5]


def test_a_plain_ab_file_needs_no_context(cli, plain_ab):
    assert cli(*plain_ab, "--stop-winner", "--json").json["context"] == []
    assert cli(*plain_ab, "--control", "old", "--json").json["beats_control"] == []
    assert cli(*plain_ab, "--baseline", "old", "--json").json["stopped"] is None
    assert "needs context" in cli(*plain_ab, "--baseline", "old", "--stop-below", 0.05).err
    assert cli("replay", *plain_ab[1:], "--agent", "ab", "--json").json["rows"] == 6000
    assert "needs context" in cli("replay", *plain_ab[1:], "--agent", "ucb").err
    assert "needs a control" in cli(*plain_ab, "--any-better").err
    assert "no action 'olde'" in cli(*plain_ab, "--control", "olde").err


@pytest.mark.parametrize("doubt", ["Do not act", "Do not ship"])
def test_following_does_not_exit_with_a_winner_that_is_in_doubt(cli, tmp_path, doubt):
    rng = np.random.default_rng(0)
    rows = np.arange(8000)
    action = rng.choice(["old", "new"], 8000)
    has_turned = (rows > 1500) & (doubt == "Do not act")
    reward = rng.random(8000) < np.where((action == "new") != has_turned, 0.3, 0.1)
    returned = (action == "new") & (np.cumsum(action == "new") % 10 == 0)
    table = pd.DataFrame({"action": action, "reward": 1 * reward, "returned": 1 * returned})
    table.to_csv(tmp_path / "ab.csv", index=False)
    rules = ["--control", "old", "--guardrail-above", "returned=0.097"]
    followed = cli("monitor", tmp_path / "ab.csv", "--propensity", 0.5, *rules, "--follow", "--idle", 0.1)
    assert (followed.code, doubt in followed.out) == (0, True)


def test_following_to_the_horizon(cli, plain_ab, tmp_path):
    command = [*plain_ab, "--control", "old", "--horizon", 5000, "--follow", "--idle", 5]
    followed = cli(*command, "--json", "--report", tmp_path / "page.html")
    printed = json.loads(followed.out)
    assert (followed.code, printed["stopped"], printed["verdict"]["step"]) == (17, "horizon", 5000)
    assert "Watching ended. The monitor has its verdict." in (tmp_path / "page.html").read_text()


def test_finite_sequences_take_declared_bounds(cli, plain_ab):
    command = [*plain_ab, "--stop-winner", "--sequence", "finite", "--json"]
    assert "needs bounds" in cli(*command).err
    assert cli(*command, "--bounds", "0,1").json["stopped"] is None


@pytest.mark.parametrize("agent", [bs.UCB(model="flexible"), bs.Thompson(half_life=50, clipping="earn")], ids=repr)
def test_our_own_log_gives_the_live_figures(cli, tmp_path, agent):
    rng = np.random.default_rng(0)
    with bs.Experiment(agent, ["a", "b"], log=tmp_path / "log", bounds=(0, 1), seed=0) as live:
        for x in rng.random(700):
            made = live.decide({"x": x})
            live.observe(made.id, rng.random() < (x if made.action == "a" else 0.5))
    printed = cli("monitor", tmp_path / "log", "--json").json
    for name in ("dream", "current", "sequence", "ceiling"):
        assert printed[name] == pytest.approx(live.to_dict()[name])
    for half_life in ("auto", "none", 20):
        assert cli("monitor", tmp_path / "log", "--half-life", half_life).code == 0


def test_following_an_experiments_own_folder(cli, tmp_path, monkeypatch):
    with bs.Experiment(log=tmp_path / "log", seed=0) as live:
        rounds, waiting = iter(range(3)), []

        def go_on(_):
            if next(rounds, None) is not None:
                live.observe_batch(waiting, np.arange(len(waiting)) % 2)
                waiting[:] = live.decide_batch(100).id
                live.flush()

        monkeypatch.setattr("banditsim.data.streaming.sleep", go_on)
        printed = cli("monitor", tmp_path / "log", "--follow", "--idle", 1, "--json").json
    assert (printed["steps"], printed["mean_reward"]) == (200, 0.5)


def test_weights_and_missing_outcomes_reach_the_figures(cli, trial, tmp_path):
    table = trial.assign(w=np.where(trial["x"] > 0, 9.0, 1.0), reward=trial["reward"].where(trial["when"] % 10 > 0))
    table.to_csv(tmp_path / "log.csv", index=False)
    options = ["monitor", tmp_path / "log.csv", "--context", "x", "--weight", "w", "--missing-outcome", "drop"]
    printed = cli(*options, "--json").json
    assert printed["pending"] == 0 and printed["current"]["value"] == pytest.approx(0.9 + 0.1 * 0.5, abs=0.06)
    assert cli(*options, "--follow", "--idle", 0.1).code == 2
