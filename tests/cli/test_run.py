import json

import pandas as pd
import pytest

import banditsim as bs


def test_json_has_the_documented_keys_and_the_librarys_numbers(cli):
    printed = cli("run", "cosine", "--agent", "ts", "--seed", 3, "--delay", 5, "--level", 0.9, "--json").json
    run = bs.simulate(bs.worlds.Cosine(), bs.Thompson(), seed=3, delay=5, level=0.9)
    assert {"steps", "pending", "actions", "mean_reward", "current", "ceiling", "stopped", "regret"} <= set(printed)
    assert (printed["steps"], printed["dream"], printed["truth"]) == (2000, run.dream.to_dict(), vars(run.truth))


def test_out_holds_the_run_and_is_not_replaced_unasked(cli, tmp_path):
    command = ["run", "linear", "--actions", 3, "--features", 2, "--steps", 300, "--out", tmp_path, "--json"]
    printed = cli(*command).json
    log, trace = (pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("log", "trace"))
    assert set(log) >= {"step", "action", "reward", "propensity", "greedy", "p:0", "p:1", "p:2", "x0", "x1"}
    assert list(trace["step"]) == list(log["step"]) == list(range(1, 301))
    assert trace["dream_lower"].iloc[-1] == printed["dream"]["lower"]
    assert json.loads((tmp_path / "summary.json").read_text())["current"] == printed["current"]
    assert (bs.load_policy(tmp_path / "policy.json").predict(log.tail(50)) == log["greedy"].tail(50)).mean() > 0.8
    assert "<svg" in (tmp_path / "report.html").read_text()

    refused = cli(*command)
    assert (refused.code, "--overwrite" in refused.err) == (2, True)
    assert "seed" in cli(*command, "--resume", "--seed", 1).err
    assert cli(*command, "--resume", "--steps", 900).json == cli(*command, "--overwrite", "--steps", 900).json


def test_an_agent_from_the_working_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*__import__("sys").path])
    (tmp_path / "lazy_agent.py").write_text(
        "class First:\n"
        "    def __init__(self, share=1.0): self.share = share\n"
        "    def probabilities(self, means, widths, step): return [self.share, 1 - self.share]\n"
    )
    command = ["run", "cosine", "--agent", "lazy_agent:First", "--set", "clipping=none", "--json"]
    assert cli(*command).json["mean_reward"] == pytest.approx(2, abs=0.15)
    assert cli(*command, "--out", "run").code == 0
    assert "share was 1.0, not 0" in cli(*command, "--out", "run", "--resume", "--set", "share=0").err
    assert cli(*command, "--set", "share=0").json["mean_reward"] == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("run cosin", "'cosine'"),
        ("run rows.csv", "replay rows.csv"),
        ("run rates --rates 0.1;0.2", "--rates"),
        ("run cosine --model flex", "'flexible'"),
        ("run cosine --agent ucbb", "'ucb'"),
        ("run cosine --agent nowhere:Thing", "nowhere"),
        ("run cosine --steps 0", "steps"),
        ("run cosine --steps ten", "--steps"),
        ("run cosine --seed -1", "seed"),
        ("run cosine --level 95", "level"),
        ("run cosine --delay -1", "delay"),
        ("run cosine --batch 0", "batch"),
        ("run cosine --stop-below nan", "stop_below"),
        ("run cosine --actions 3", "--actions"),
        ("run cosine --set ridge=0", "ridge"),
        ("run linear --actions 100000", "limit"),
        ("run cosine --resume", "--out"),
        ("replay nowhere.csv --target y", "nowhere.csv"),
    ],
)
def test_bad_input_exits_2_and_names_its_cause(cli, arguments, named):
    outcome = cli(*arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert named in outcome.err


def test_replay_learns_a_river_set(cli):
    printed = cli("replay", "river:Phishing", "--json").json
    assert printed["actions"] == [False, True]
    assert printed["truth"]["current"] > 0.85


def test_replay_reads_a_table_without_a_target_as_a_log(cli, tmp_path):
    bs.worlds.Cosine().log(2000).save(tmp_path / "log.parquet")
    printed = cli("replay", tmp_path / "log.parquet", "--json").json
    assert (printed["rows"], printed["steps"]) == (2000, pytest.approx(1000, abs=80))
    (tmp_path / "flowers.csv").write_text("size,kind\n1,a\n2,b\n")
    assert "--target" in cli("replay", tmp_path / "flowers.csv").err


@pytest.mark.parametrize("agent", ["ab", "toptwo"])
def test_stop_winner_names_the_better_action(cli, agent):
    printed = cli("run", "rates", "--rates", "0.2,0.6", "--agent", agent, "--stop-winner", "--json").json
    assert (printed["stopped"], printed["winner"]) == ("winner", 1)


@pytest.mark.parametrize("more", [(), ("--delay", 20)])
def test_a_horizon_alone_sets_the_length_and_compares_actions(cli, more):
    printed = cli("run", "rates", "--rates", "0.2,0.2", "--agent", "ab", "--horizon", 3000, *more, "--json").json
    assert (printed["stopped"], printed["verdict"]["step"]) == ("horizon", 3000)


def test_any_better_stops_without_knowing_the_best(cli):
    command = ["run", "rates", "--rates", "0.2,0.5,0.5", "--agent", "ab", "--control", 0, "--json"]
    printed = cli(*command).json
    assert (printed["stopped"], printed["beats_control"]) == (None, [1, 2])
    assert cli(*command, "--any-better").json["stopped"] == "winner"
    study = cli(*command, "--any-better", "--replications", 10, "--jobs", 1).json
    assert (study["stopped"]["winner"], study["false_stop"]["winner"]) == (1, 0)


def test_flags_go_on_top_of_a_files_monitors(cli, tmp_path):
    (tmp_path / "test.toml").write_text(
        'world = { name = "rates", rates = [0.2, 0.2] }\nagent = "ab"\nmonitors.winner = { horizon = 900, control = 0 }'
    )
    printed = cli("run", tmp_path / "test.toml", "--horizon", 500, "--json").json
    assert (printed["stopped"], printed["steps"], printed["beats_control"]) == ("horizon", 500, [])


def test_the_newer_options_of_agents_can_be_typed(cli):
    printed = cli("run", "cosine", "--set", "half_life=auto", "--set", "clipping=earn", "--json").json
    assert printed["dream"] == bs.simulate(bs.worlds.Cosine(), bs.UCB(clipping="earn")).dream.to_dict()


def test_replay_of_a_log_takes_a_horizon_and_blames_the_right_row(cli, tmp_path):
    frame = bs.worlds.Rates([0.2, 0.2]).log(1_000).to_frame()[["action", "reward"]]
    frame.to_csv(tmp_path / "log.csv", index=False)
    command = ["replay", tmp_path / "log.csv", "--propensity", 0.5, "--json"]
    assert cli(*command, "--control", 0, "--horizon", 600, "--bounds", "0,1").json["stopped"] == "horizon"
    for bad in (1e30, "oops"):
        frame.assign(reward=frame.reward.astype(object).mask(frame.index == 7, bad)).to_csv(command[1], index=False)
        assert "row 8" in cli(*command).err.lower()


def test_replay_of_a_log_takes_the_options_of_reading(cli, tmp_path):
    frame = bs.worlds.Rates([0.2, 0.6], features=2).log(4_000).to_frame()[["action", "reward", "x0", "x1"]]
    frame = frame.assign(user=frame.index // 2, reward=frame.reward.mask(frame.index % 10 == 0))
    frame.to_csv(tmp_path / "log.csv", index=False)
    command = ["replay", tmp_path / "log.csv", "--propensity", 0.5, "--context", "all", "--exclude", "x1", "--json"]
    printed = cli(*command, "--unit", "user", "--missing-outcome", "drop", "--agent", "ab", "--stop-winner").json
    assert (printed["context"], printed["stopped"], printed["winner"]) == (["x0"], "winner", 1)
    assert "--unit is for a bandit log" in cli(*command[:2], "--target", "action", "--unit", "user").err
