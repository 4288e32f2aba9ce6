"""Late rewards, returning users, revenue and masks: each figure against the truth that only the world knows."""

import numpy as np
import pytest
from river import drift, linear_model, preprocessing

import banditsim as bs
from banditsim import worlds
from banditsim.online.simulation.replicate import run_replications

watch, COSINE = bs.monitors, worlds.Cosine()
THREE_RATES, SLOW = worlds.Clicks([0.10, 0.18, 0.15]), {"delay": bs.Delay(3000, "fixed"), "batch": 1000}
REVENUE = worlds.Rates([1.0, 1.3], noise=worlds.LogNormal(1.5), features=2)


def runs(world, agent="ucb", count=100, **options):
    return run_replications(world, agent, range(count), **options)


def coverage(table, name, truth=None):
    """A withheld bound claims nothing."""
    truth = table[f"true_{name}"] if truth is None else truth
    return 1 - np.mean((table[f"{name}_lower"] > truth) | (table[f"{name}_upper"] < truth))


def test_nightly_updates_do_not_stop_a_good_experiment():
    assert np.mean(runs(COSINE, "ts", batch=500, stop_below=3.0)["stopped"] != "") <= 0.05
    assert np.mean(runs(THREE_RATES, steps=7000, stop_below=0.17, **SLOW)["stopped"] != "") <= 0.05


def test_current_is_of_the_policies_that_were_used_while_rewards_were_on_their_way():
    assert coverage(runs(THREE_RATES, count=200, steps=7000, **SLOW), "current") >= 0.92


def test_the_order_of_labels_does_not_change_when_a_baseline_is_beaten():
    first, last = (
        runs(worlds.Clicks(rates), count=60, steps=30_000, monitors=[watch.Baseline(rates.index(0.10))], **SLOW)[
            "steps"
        ]
        for rates in ([0.10, 0.18, 0.15], [0.15, 0.18, 0.10])
    )
    assert np.mean(first) == pytest.approx(np.mean(last), rel=0.12)


def test_a_baseline_is_judged_where_it_was_on_offer():
    keen = worlds.Function(
        context=lambda rng, n: 1.0 * (rng.random((n, 1)) < 0.5),
        mean=lambda x: 0.2 + 0.6 * x[:, [0, 0]],
        noise="bernoulli",
    )
    world = worlds.Restricted(keen, lambda x: np.column_stack([x[:, 0] == 0, np.ones(len(x), bool)]))
    table = runs(world, steps=4000, monitors=[watch.Baseline(0)])
    assert np.mean(table["stopped"] != "") <= 0.05
    assert abs(table["gain"].mean()) < 0.005


def test_a_baseline_gets_half_of_the_decisions_until_it_is_beaten():
    run = bs.simulate(worlds.Clicks([0.1, 0.3, 0.2]), steps=5000, monitors=[watch.Baseline(0)])
    assert run.stopped == "baseline"
    assert (run.log.probabilities[30:, 0] == 0.5).all()


def test_rewards_that_miss_the_window_are_counted_and_cannot_cause_futility():
    late = {"delay": bs.Delay(500), "window": 500, "default_reward": 0, "steps": 30_000}
    world = worlds.Clicks([0.05, 0.05])
    assert np.mean(runs(world, count=30, stop_below=0.049, **late)["stopped"] != "") <= 0.05
    assert (runs(world, count=10, stop_below=0.09, **late)["stopped"] == "futility").all()
    run = bs.simulate(world, **late)
    assert run.late == run.to_dict()["late"] == pytest.approx(29_000 / np.e, rel=0.03)
    assert "within the window" in str(run)


def test_late_rewards_that_have_hardly_begun_to_show_cause_no_futility():
    late = {"delay": bs.Delay(1e9, success_mean=2000), "window": 1000, "default_reward": 0, "steps": 15_000}
    assert np.mean(runs(worlds.Rates([0.2, 0.2]), "ts", 60, stop_below=0.196, **late)["stopped"] != "") <= 0.05


def test_every_figure_and_monitor_takes_rewards_in_decision_order():
    quick = {"delay": bs.Delay(1e9, "fixed", success_mean=80), "window": 3000, "default_reward": 0, "steps": 5000}
    table = runs(THREE_RATES, count=60, monitors=[watch.Drift()], **quick)
    assert 0.1 < table["mean_reward"].mean() < 0.18
    assert np.mean(table["stopped"] != "") <= 0.05
    run = bs.simulate(THREE_RATES, **quick)
    assert run.engine.state.defaulted <= run.engine.state.settled


@pytest.mark.parametrize("sticky", [False, True])
def test_returning_users_widen_the_intervals(sticky):
    world = worlds.Returning(worlds.Rates([0.3, 0.3]), users=300, spread=1.0)
    table = runs(world, "ab", 200, steps=6000, sticky=sticky)
    assert 0.92 <= coverage(table, "dream") <= 0.99
    assert coverage(table, "current") >= 0.92
    assert np.mean(table["dream_se"]) == pytest.approx(np.std(table["dream"]), rel=0.2)


@pytest.mark.parametrize("rule", [{"stop_above": 0.3}, {"monitors": [watch.Guardrail("again", above=0.3)]}])
def test_a_few_long_sessions_cause_no_stop(rule):
    stops = 0
    for rng in map(np.random.default_rng, range(60)):
        unit = np.repeat(np.arange(200), 50)
        reward = 1.0 * (rng.random(10_000) < rng.beta(0.3, 0.7, 200)[unit])
        log = bs.Log(
            action=rng.integers(2, size=10_000), reward=reward, propensity=0.5, unit=unit, metrics={"again": reward}
        )
        stops += bs.monitor_log(log, **rule).stopped is not None
    assert stops <= 4  # 5% of 60, and a standard error


@pytest.mark.parametrize("agent", ["ucb", "eg"])
def test_futility_gets_the_trials_that_it_needs_of_neglected_actions(agent):
    table = runs(worlds.Rates([0.01] * 20), agent, 3, steps=110_000, stop_below=0.02, truth=False)
    assert (table["stopped"] == "futility").all()


def test_the_variance_with_units_is_the_cluster_robust_one():
    import statsmodels.api as sm

    run = bs.simulate(worlds.Returning(worlds.Rates([0.3]), users=200, spread=1.0), steps=4030)
    log = run.log.take(np.arange(30, 4030))
    fit = sm.OLS(log.reward, np.ones(4000)).fit(cov_type="cluster", cov_kwds={"groups": log.unit_index})
    assert run.dream.se == pytest.approx(fit.bse[0], rel=0.04)
    assert bs.monitor_log(run.log).dream.se == pytest.approx(fit.bse[0], rel=0.04)


def test_a_sticky_unit_keeps_its_action_and_its_propensity():
    log = bs.simulate(worlds.Returning(THREE_RATES, users=50), "ts", steps=1000, sticky=True).log
    firsts = np.unique(log.unit_index, return_index=True)[1][log.unit_index]
    assert (log.action_index == log.action_index[firsts]).all()
    assert (log.probabilities == log.probabilities[firsts]).all()


def test_sticky_units_with_changing_offers_still_have_bounds():
    world = worlds.Restricted(worlds.Returning(worlds.Rates([0.2, 0.3, 0.4]), users=400), [0.7] * 3)
    table = runs(world, "ab", 40, steps=6000, sticky=True, arms=True)
    assert np.mean((table["visit_lower"] < [0.2, 0.3, 0.4]) & (table["visit_upper"] > [0.2, 0.3, 0.4])) >= 0.95
    assert np.isfinite(table["difference_lower"]).mean() >= 0.95


def test_sticky_units_are_valued_by_the_actions_that_they_can_get():
    world = worlds.Restricted(worlds.Returning(worlds.Rates([0.1, 0.5]), users=200, visits=5, spread=0.3), [1, 0.5])
    table = runs(world, count=60, steps=6000, sticky=True)
    assert min(coverage(table, "dream"), coverage(table, "current")) >= 0.9
    assert np.mean(table["ceiling"] > table["true_optimal"]) >= 0.9  # a new unit could get any


def test_the_luck_of_sticky_users_does_not_beat_a_baseline():
    world = worlds.Returning(worlds.Rates([1.0] * 10, noise=1.0, features=5), users=2, visits=6, spread=0.5)
    table = runs(world, "toptwo", 60, steps=6000, sticky=True, monitors=[watch.Baseline(0)], truth=False)
    assert np.mean(table["stopped"] != "") <= 0.1


def test_dream_is_about_the_traffic_of_a_small_pool_of_users():
    world = worlds.Returning(worlds.Classification.read("river:Phishing"), users=60)
    assert coverage(runs(world, "ts", 60, steps=1500, batch=200), "dream") >= 0.9


def test_current_covers_under_a_wrong_model_and_a_long_delay():
    world = worlds.Classification.read("river:Bananas")
    assert coverage(runs(world, count=300, steps=2700, delay=bs.Delay(620, "fixed")), "current") >= 0.92


def test_current_covers_under_a_falling_trend_and_a_long_delay():
    world = worlds.Trend(worlds.Rates([1.25, 1.0, 1.0, 0.95], noise=0.5, features=1), 0.45, over=30_000)
    assert coverage(runs(world, "ts", 60, steps=30_000, delay=bs.Delay(3300, "fixed"), batch=330), "current") >= 0.9


def test_dream_is_about_the_traffic_of_a_policy_that_knows_its_users():
    world = worlds.Returning(worlds.Classification.read("river:ImageSegments"), users=3, visits=15)
    assert coverage(runs(world, "eg", steps=800), "dream") >= 0.9


def test_the_long_side_of_revenue_is_withheld_and_the_short_side_decides():
    table = runs(worlds.Rates([1.3, 1.3], noise=worlds.LogNormal(1.5)), count=60, steps=20_000, stop_above=0.6 * 1.3)
    assert np.mean(table["stopped"] == "success") > 0.8
    assert np.isnan(table["sequence_upper"]).mean() > 0.9
    assert coverage(table, "sequence", table["true_dream"]) >= 0.95
    run = bs.simulate(REVENUE, steps=5000, stop_below=9.0)
    assert (run.stopped, run.ceiling) == (None, None)
    assert "declare their limits" in run.warnings[-1]


def test_rare_large_losses_cause_no_success():
    world = worlds.Rates([-1.2, -1.2], noise=worlds.Pareto(1.5, losses=True))
    assert np.mean(runs(world, steps=20_000, stop_above=-1.199)["stopped"] != "") <= 0.05


@pytest.mark.parametrize("world", [REVENUE, worlds.Clicks(np.geomspace(0.001, 0.02, 20).tolist())])
def test_drift_keeps_its_error_rate_in_a_long_run(world):
    assert np.mean(runs(world, count=40, steps=50_000, monitors=[watch.Drift()], truth=False)["stopped"] != "") <= 0.05


@pytest.mark.parametrize(
    ("world", "agent", "steps"),
    [
        (worlds.Rates([1.0] * 47, noise=worlds.Student(2.3), features=2), "eg", 2500),
        (worlds.Classification.read("river:ImageSegments"), "ucb", 10_000),
        (worlds.Classification.read("river:Phishing"), "ts", 10_000),
    ],
)
def test_learning_is_not_drift(world, agent, steps):
    assert np.mean(runs(world, agent, 40, steps=steps, monitors=[watch.Drift()], truth=False)["stopped"] != "") <= 0.05


def test_drift_finds_halved_revenue():
    world = worlds.Drift(REVENUE, worlds.Scaled(REVENUE, 0.5), at=25_000)
    table = runs(world, count=30, steps=50_000, monitors=[watch.Drift()], truth=False)
    assert np.mean((table["stopped"] == "drift") & (table["steps"] > 25_000)) >= 0.9


def test_drift_finds_halved_baskets():
    found = 0
    for rng in map(np.random.default_rng, range(30)):
        spend = (rng.random(50_000) < 0.03) * rng.lognormal(3, 1.5, 50_000) * np.repeat([1, 0.5], 25_000)
        log = bs.Log(action=np.zeros(50_000, int), reward=spend, propensity=1.0)
        found += bs.monitor_log(log, monitors=[watch.Drift()]).stopped == "drift"
    assert found >= 27


def test_slower_buyers_do_not_make_a_winner():
    experiment, rng, due = (
        bs.Experiment("ab", 2, window=1000, default_reward=0, monitors=[watch.Winner()], seed=0),
        np.random.default_rng(0),
        {},
    )
    for step in range(8000):
        decision = experiment.decide()
        if rng.random() < 0.3:
            due.setdefault(step + int(rng.exponential((100, 1000)[decision.action])), []).append(decision.id)
        for id in due.pop(step, ()):
            experiment.observe(id, 1.0)
    assert (experiment.stopped, experiment.late > 200) == (None, True)


@pytest.mark.parametrize("detector", [drift.binary.DDM(), drift.binary.FHDDM(), drift.KSWIN(), "ADWIN"])
def test_a_detector_that_cannot_serve_is_refused(detector):
    with pytest.raises(bs.InputError, match="Use Drift"):
        watch.Drift(detector)


def test_current_names_its_stretch_and_covers_it():
    world = worlds.Weekly(worlds.Clicks([0.2, 0.2]), weekend=1.3, per_day=2000)
    run = bs.simulate(world, steps=14_000)
    first, last = run.stretches["current"]
    assert f"{first:,} to {last:,}" in str(run)
    rates = np.where(np.arange(first - 1, last) >= 10_000, 0.26, 0.2)
    assert coverage(runs(world, steps=14_000), "current", rates.mean()) >= 0.9


def test_figures_of_clicks_stay_between_0_and_1_without_bounds():
    rng, experiment = np.random.default_rng(0), bs.Experiment(actions=5, seed=0)
    for _ in range(300):
        experiment.observe(experiment.decide(rng.normal(size=3)).id, rng.random() < 0.9)
    table = experiment.trace.drop(columns=["step", "dream_se", "current_se"]).to_numpy()
    assert 0 <= np.nanmin(table) < np.nanmax(table) <= 1


@pytest.mark.parametrize(
    "model", [linear_model.LogisticRegression(), preprocessing.StandardScaler() | linear_model.LogisticRegression()]
)
def test_a_classifier_gives_its_probability(model):
    run = bs.simulate(worlds.Clicks([0.1, 0.3]), bs.EpsilonGreedy(epsilon=0.5, model=model), steps=8000)
    assert run.means([0.5, 0.5]) == pytest.approx([0.1, 0.3], abs=0.08)
