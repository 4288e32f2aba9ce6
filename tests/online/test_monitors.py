import numpy as np
import pytest
from river import drift

import banditsim as bs
from banditsim.online.simulation.replicate import run_replications
from banditsim.stats.looks import looks_between
from tests.driving import AGENTS

COSINE, watch = bs.worlds.Cosine(), bs.monitors


def _share_stopped(world, agent=None, runs=300, steps=2000, **options):
    return np.mean(run_replications(world, agent, range(runs), steps=steps, **options)["stopped"] != "")


@pytest.mark.parametrize(
    ("options", "name", "column"),
    [({"stop_below": 3.55}, "futility", "ceiling"), ({"stop_above": 3.0}, "success", "sequence_lower")],
)
def test_a_monitor_fires_at_the_first_crossing_and_shows_that_bound(options, name, column):
    run, trace = bs.simulate(COSINE, **options), bs.simulate(COSINE).trace
    trace = trace[trace["step"].isin(looks_between(0, 2_000))]
    crossed = trace[trace[column] < 3.55 if name == "futility" else trace[column] > 3.0].iloc[0]
    assert (run.stopped, run.steps, run.verdict.bound) == (
        name,
        crossed["step"],
        pytest.approx(crossed[column], rel=1e-12),
    )
    assert run.dream == run.sequence
    assert f"The verdict came after {run.steps:,} decisions" in str(run)


def test_a_stopped_simulation_reports_the_bound_that_stopped_it_despite_a_backlog():
    run = bs.simulate(COSINE, stop_below=3.55, delay=30, batch=20)
    assert run.ceiling <= run.verdict.bound == pytest.approx(run.trace["ceiling"].iloc[run.verdict.step - 1])


@pytest.mark.parametrize("rules", [{"stop_above": 3.1}, {"stop_below": 3.5, "stop_above": 3.2}])
def test_intervals_cover_at_a_stop(rules):
    table = run_replications(COSINE, bs.UCB(), range(500), **rules)
    for name in ("dream", "current"):
        assert (
            np.mean((table[f"{name}_lower"] < table[f"true_{name}"]) & (table[f"true_{name}"] < table[f"{name}_upper"]))
            > 0.93
        )


@pytest.mark.parametrize("agent", AGENTS)
def test_false_stops_are_rare_and_true_ones_quick(agent):
    assert _share_stopped(COSINE, agent(), stop_below=COSINE.optimal - 0.005, stop_above=COSINE.optimal + 0.002) < 0.05
    for rule in ({"stop_below": COSINE.optimal + 0.3}, {"stop_above": COSINE.optimal - 0.3}):
        assert np.median(run_replications(COSINE, agent(), range(300), **rule)["steps"]) <= 300


@pytest.mark.parametrize("rate", [0.005, 0.995])
def test_rare_events_do_not_cause_stops(rate):
    assert _share_stopped(bs.worlds.Clicks([rate, rate]), stop_below=rate - 1e-4, stop_above=rate + 1e-4) < 0.05


@pytest.mark.parametrize(("bounds", "stopped"), [(None, None), ((0, 1), "futility")])
def test_nothing_but_zeros_stops_only_with_bounds_and_not_early(bounds, stopped):
    experiment = bs.Experiment(actions=2, stop_below=0.002, bounds=bounds)
    experiment.observe_batch(experiment.decide_batch(np.zeros((300, 1))).id, np.zeros(300))
    assert experiment.stopped is None
    experiment.observe_batch(experiment.decide_batch(np.zeros((20_000, 1))).id, np.zeros(20_000))
    assert experiment.stopped == stopped
    assert experiment.decide([0.0]).id == 20_300


def test_the_finite_sample_sequence_holds_and_is_useful():
    world = bs.worlds.Clicks([0.3, 0.3])
    assert _share_stopped(world, sequence="finite", stop_below=0.2999, stop_above=0.3001) < 0.05
    assert _share_stopped(world, sequence="finite", stop_above=0.2) > 0.95
    with pytest.raises(bs.InputError, match="needs bounds"):
        bs.simulate(COSINE, sequence="finite")


def test_precision():
    run = bs.simulate(COSINE, monitors=[watch.Precision(0.15)])
    assert run.stopped == "precision"
    assert run.sequence.width == pytest.approx(0.3, abs=0.002)


def test_the_baseline_monitor_needs_a_real_gain():
    beaten = [watch.Baseline(0)]
    assert _share_stopped(bs.worlds.Clicks([0.3, 0.3]), monitors=beaten) < 0.05
    assert _share_stopped(bs.worlds.Clicks([0.3, 0.5]), monitors=beaten) > 0.9
    gain = bs.simulate(COSINE, steps=20_000, monitors=[watch.Baseline(0, margin=5)]).gain
    assert abs(gain.value - (COSINE.optimal - 2)) < 4 * gain.se


@pytest.mark.parametrize("detector", [None, drift.PageHinkley(mode="up")])
def test_drift_is_found_after_it_happens(detector):
    world = bs.worlds.Drift(COSINE, bs.worlds.Rotated(COSINE), at=1500)
    run = bs.simulate(world, steps=3000, monitors=[watch.Drift(detector)])
    assert run.stopped == "drift"
    assert 1500 < run.steps <= 1800


def test_drift_is_found_when_clicks_stop():
    world = bs.worlds.Drift(bs.worlds.Clicks([0.2, 0.3]), bs.worlds.Clicks([0, 0]), at=2000)
    assert 2000 < bs.simulate(world, steps=4000, monitors=watch.Drift()).steps < 2600


def test_a_users_monitor_stops_a_run_and_an_experiment_alike():
    def narrow(status):
        return status.scored > 10 and status.dream.se < 0.1

    run, experiment = bs.simulate(COSINE, monitors=[narrow]), bs.Experiment(actions=2, monitors=[narrow], seed=0)
    for row, reward in zip(run.log.context.values, run.log.reward, strict=True):
        assert experiment.stopped is None
        experiment.observe(experiment.decide(row).id, reward)
    assert experiment.stopped == run.stopped == "narrow"
