import numpy as np
import pytest

import banditsim as bs

COSINE = bs.worlds.Cosine()


@pytest.mark.parametrize("world", [COSINE, bs.worlds.Regions()])
def test_monitoring_our_own_log_gives_the_runs_intervals(world):
    run = bs.simulate(world, bs.Thompson())
    status = bs.monitor_log(run.log)
    assert (status.dream, status.current, status.ceiling) == (run.dream, run.current, run.ceiling)


def test_an_exploration_model_stands_in_for_propensities():
    log = COSINE.log(5000, lambda rows: np.tile([0.7, 0.3], (len(rows), 1)))
    log.propensity = log.probabilities = None
    for model in ("share", "logistic"):
        status = bs.monitor_log(log, exploration=model)
        assert abs(status.dream.value - COSINE.optimal) < 4 * status.dream.se
        assert "modelled" in status.warnings[0]
    with pytest.raises(bs.InputError, match="no propensities"):
        bs.monitor_log(log)


def test_a_log_that_never_explored_gives_no_interval_and_no_verdict():
    log = COSINE.log(2000, lambda rows: (rows[:, 1] > 0).astype(int))
    status = bs.monitor_log(log, stop_above=0, stop_below=9)
    assert (status.dream.lower, status.ceiling, status.stopped) == (None, None, None)
    assert "cannot support the learnt policy" in status.warnings[0]
    with pytest.raises(bs.InputError, match="cannot support a replay"):
        bs.replay_log(log, bs.UCB())


def test_costs_are_reported_as_costs():
    log = COSINE.log(1000)
    costs = bs.Log(context=log.context, action=log.action, cost=-log.reward, propensity=0.5)
    status, plain = bs.monitor_log(costs, stop_below=-2.8), bs.monitor_log(log, stop_above=2.8)
    assert (status.dream.lower, status.ceiling) == pytest.approx((-plain.dream.upper, -plain.ceiling))
    assert (status.stopped, status.verdict.step) == ("success", plain.verdict.step)
    assert status.trace["dream_upper"].iloc[-1] == status.dream.upper


def test_rows_without_a_reward_hold_back_later_ones_unless_told_otherwise():
    log = bs.simulate(COSINE, delay=bs.Delay(lost=0.01)).log
    assert bs.monitor_log(log).pending == log.pending > 0
    assert bs.monitor_log(log).scored < 1000
    assert bs.monitor_log(log, discard_pending=True).scored >= len(log) - 30
    assert bs.monitor_log(log, default_reward=0).scored == 1970


def test_replay_follows_the_agent_and_the_population_not_the_logger():
    class Fixed(bs.Agent):
        def probabilities(self, means, widths, step):
            return [0.25, 0.75]

    log = COSINE.log(100_000, lambda rows: np.where(rows[:, :1] > 0, [0.9, 0.1], [0.2, 0.8]))
    replay = bs.replay_log(log, Fixed(clipping="none"))
    assert replay.steps == pytest.approx(10_000, rel=0.04)
    assert replay.log.action.mean() == pytest.approx(0.75, abs=0.015)
    assert replay.mean_reward == pytest.approx(0.25 * 2 + 0.75 * 1, abs=0.1)
    assert bs.replay_log(log, bs.UCB(), steps=500).steps == 500


@pytest.mark.parametrize(("shares", "skewed"), [([0.95, 0.05], False), ([0.98, 0.01, 0.01], False), ([0.5, 0.5], True)])
def test_rare_heavy_rows_and_rare_large_costs_seldom_cause_a_success(shares, skewed):
    stops = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        action = rng.choice(len(shares), 2000, p=shares)
        reward = np.exp(0.5) - rng.lognormal(size=2000) if skewed else rng.normal(size=2000)
        log = bs.Log(action=action, reward=reward, propensity=np.take(shares, action))
        stops += bs.monitor_log(log, stop_above=0.002).stopped is not None
    assert stops <= 16  # 5% of 200, and two standard errors


def test_outcomes_must_keep_to_declared_bounds():
    for read in (bs.monitor_log, bs.replay_log):
        with pytest.raises(bs.InputError, match="outside the bounds"):
            read(COSINE.log(100), bounds=(0, 1))


@pytest.mark.parametrize("read", [bs.monitor_log, bs.replay_log])
def test_row_weights_change_the_population(read):
    rng = np.random.default_rng(0)
    rich = rng.random(20_000) < 0.5
    log = bs.Log(
        action=rng.integers(2, size=20_000), reward=rich + rng.normal(size=20_000), propensity=0.5, weight=1 + 3 * rich
    )
    dream = read(log).dream
    assert abs(dream.value - 0.8) < 3.5 * dream.se < 0.15
