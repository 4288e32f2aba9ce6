"""Work that an engineer brings: ids, absurd values, free text, and logs to replay."""

import numpy as np
import pytest

import banditsim as bs


def _live_regret(contexts, means):
    live = bs.Experiment(bs.UCB(), actions=means.shape[1])
    paid = np.random.default_rng(1).random((len(means), 1)) < means
    for context, rewards in zip(contexts, paid.tolist(), strict=True):
        decision = live.decide(context)
        live.observe(decision.id, rewards[decision.action])
    return means.max(axis=1) - means[np.arange(len(means)), live.log.action_index]


def test_the_best_of_three_rates_swaps():
    world = bs.worlds.Drift(bs.worlds.Rates([0.2, 0.4, 0.6]), bs.worlds.Rates([0.6, 0.4, 0.2]), at=10_000)
    run = bs.simulate(world, steps=20_000)
    assert run.regret < 335  # half of Vowpal Wabbit's
    assert run.changes["count"] >= 1


def test_five_hundred_shop_ids_are_all_learnt():
    rng = np.random.default_rng(0)
    shops = rng.integers(500, size=30_000)
    regrets = _live_regret([{"shop": f"shop {shop}"} for shop in shops], rng.random((500, 3))[shops])
    assert regrets.sum() < 2_218  # Vowpal Wabbit's


def test_a_timestamp_among_ages_does_no_lasting_harm():
    ages = np.random.default_rng(0).uniform(18, 80, 3_000)
    means = np.column_stack([ages / 100, 1 - ages / 100])
    ages[500] = 1.7e9
    regrets = _live_regret([{"age": age} for age in ages], means)
    assert regrets[1_000:].mean() < 0.1 * np.abs(means[:, 0] - means[:, 1]).mean() / 2  # a tenth of random play's


def test_free_text_is_refused_on_either_side():
    text = "I ordered these boots last week and they came two days late"
    with pytest.raises(bs.InputError, match="'review' is free text"):
        bs.Experiment().decide({"review": text})
    with pytest.raises(bs.InputError, match="'review' is free text"):
        bs.Experiment().decide({}, candidates={"boots": {"review": text}})


def test_replay_learns_from_much_of_our_own_epsilon_greedy_log():
    world = bs.worlds.Cosine()
    replay = bs.replay_log(bs.simulate(world, bs.EpsilonGreedy(), steps=100_000).log, "ts")
    assert replay.steps > 50_000
    assert abs(replay.dream.value - world.optimal) < 3.5 * replay.dream.se < 0.03


def test_replay_covers_on_logs_with_uneven_propensities():
    """One action is far the best, so the greedy policy soon takes it, and its rate is the truth."""
    world = bs.worlds.Rates([0.1, 0.2, 0.7, 0.1])
    covered = 0
    for seed in range(40):
        log = world.log(4_000, lambda rows: np.tile([0.798, 0.1, 0.1, 0.002], (len(rows), 1)), seed=seed)
        replay = bs.replay_log(log, "ts", seed=seed)
        assert replay.steps > 200  # keeping rows by the least propensity gives 8
        covered += replay.current.covers(0.7)
    assert covered >= 35


def test_replay_is_of_use_on_a_real_thompson_log(public_data):
    columns = {"action": "item_id", "reward": "click", "propensity": "propensity_score", "context": ["position"]}
    replay = bs.replay_log(bs.read_log(public_data / "logs" / "obd_men_thompson.csv", **columns))
    assert (replay.rows, replay.steps > 300) == (10_000, True)
    assert replay.dream.upper < 0.1


@pytest.mark.parametrize("bad", [2, 1e30, "oops", ""])
def test_replay_names_the_row_with_a_bad_reward(cli, tmp_path, bad):
    rows = [f"{row % 2},{bad if row == 8 else row % 3 % 2},0.5" for row in range(1, 400)]
    (tmp_path / "log.csv").write_text("\n".join(["action,reward,propensity", *rows]))
    outcome = cli("replay", tmp_path / "log.csv", "--bounds", "0,1")
    assert outcome.code == 2
    assert ": row 8" in outcome.err


def test_a_vowpal_log_with_action_features_is_replayed_and_evaluated(cli, tmp_path):
    """The cheapest of four new items is always bought, and no other."""
    rng = np.random.default_rng(0)
    lines = []
    for event in range(1_500):
        prices = rng.random(4).round(3)
        taken = rng.integers(4)
        lines.append(f"shared |user hour:{event % 24}")
        for slot, price in enumerate(prices):
            label = f"0:{-int(price == prices.min())}:0.25 " * int(slot == taken)
            lines.append(f"{label}|item id=item{4 * event + slot} price:{price}")
        lines.append("")
    path = tmp_path / "log.dat"
    path.write_text("\n".join(lines))
    assert cli("monitor", path, "--json").json["current"]["value"] == pytest.approx(-1, abs=0.15)
    assert cli("replay", path, "--out", tmp_path / "out").code == 0
    policy = bs.load_policy(tmp_path / "out" / "policy.json")
    assert bs.evaluate(bs.read_log(path), policy).value == pytest.approx(-1, abs=0.1)
    (tmp_path / "new.csv").write_text("hour,candidate:1,candidate:1:price,candidate:2,candidate:2:price\n9,a,0.8,b,0.3")
    assert cli("predict", tmp_path / "out" / "policy.json", tmp_path / "new.csv").out.strip().endswith(",b")
