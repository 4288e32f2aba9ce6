import heapq
import os
import signal

import numpy as np
import pytest

import banditsim as bs
from banditsim.jit.draws import Draws
from banditsim.online.simulation import setup
from banditsim.online.simulation.replicate import run_replications
from tests.driving import AGENTS, Softmax

COSINE = bs.worlds.Cosine()
EVENTFUL = {"arrivals": "poisson", "delay": bs.Delay(20, success_mean=3, lost=0.05), "batch": 7, "window": 40}


def _same(one, other):
    return one.to_dict() == other.to_dict() and one.log.to_arrow().equals(other.log.to_arrow())


@pytest.mark.parametrize("agent", [*AGENTS, Softmax])
def test_a_live_experiment_makes_the_simulators_decisions(agent):
    run = bs.simulate(bs.worlds.Linear(actions=4, features=9), agent(), steps=600, seed=5)
    log, experiment = run.log, bs.Experiment(agent(), actions=4, seed=5)
    for row, action, reward, chances in zip(log.context.values, log.action, log.reward, log.probabilities, strict=True):
        decision = experiment.decide(row)
        assert (decision.action, list(decision.probabilities)) == (action, list(chances))
        experiment.observe(decision.id, reward)
    assert (experiment.dream, experiment.current, experiment.ceiling) == (run.dream, run.current, run.ceiling)


@pytest.mark.parametrize(
    "timing",
    [
        {"delay": 15},
        {"delay": bs.Delay(3, "fixed")},
        {"batch": 10},
        {"arrivals": bs.Arrivals("poisson", 2), "delay": bs.Delay(9, success_mean=1), "batch": 3},
        {"delay": bs.Delay(5, lost=0.2), "window": 8, "default_reward": 0.0},
    ],
)
def test_the_clock_delivers_rewards_as_a_plain_event_queue_would(timing):
    world, steps = bs.worlds.Linear(actions=3, features=2), 400
    run = bs.simulate(world, bs.Thompson(), steps=steps, **timing)
    block = setup.draw_block(world, run._timing, Draws([setup.world_key(0)], 0, steps), run.engine)
    times = np.append(0, np.cumsum(block.gaps if len(block.gaps) else np.ones(steps)))
    window = {name: timing.get(name) for name in ("window", "default_reward")}
    experiment, queue = bs.Experiment(bs.Thompson(), actions=3, seed=0, **window), []
    for step in range(steps):
        action = experiment.decide(block.requests.contexts[step]).action
        delay = block.delays[step, min(action, block.delays.shape[1] - 1)] if len(block.delays) else 0
        heapq.heappush(queue, (times[step] + delay, step, block.means[step, action] + 0.5 * block.shocks[step, 0]))
        while (step + 1) % timing.get("batch", 1) == 0 and queue and queue[0][0] <= times[step + 1]:
            experiment.observe(*heapq.heappop(queue)[1:])
    assert (experiment.log.action == run.log.action).all()
    assert (experiment.pending, experiment.scored) == (run.pending, run.scored)
    assert experiment.dream.value == pytest.approx(run.dream.value)


@pytest.mark.parametrize("options", [{}, EVENTFUL])
def test_blocks_and_pages_change_nothing(monkeypatch, options):
    usual = bs.simulate(COSINE, bs.Thompson(), steps=3000, **options)
    monkeypatch.setattr(setup, "block_rows", lambda world: 37)
    monkeypatch.setattr("banditsim.online.engine.decider.KEPT_CHUNK_BYTES", 1)
    chopped = bs.simulate(COSINE, bs.Thompson(), steps=3000, **options)
    assert _same(usual, chopped)
    assert usual.trace.equals(chopped.trace)
    assert bs.simulate(COSINE, bs.Thompson(), steps=3000, log=False, **options).to_dict() == usual.to_dict()


@pytest.mark.parametrize(
    "options",
    [
        {},
        EVENTFUL,
        {"stop_above": 2.9, "exploration": "logistic"},
        {"variance": "published"},
        {"variance": "published", "stop_above": 2.5, "batch": 7},
    ],
)
def test_a_replication_depends_on_its_number_alone(monkeypatch, options):
    together = run_replications(COSINE, bs.UCB(), range(6), steps=300, looks=[100], **options)
    for name, column in run_replications(COSINE, bs.UCB(), range(4, 6), steps=300, looks=[100], **options).items():
        np.testing.assert_array_equal(column, together[name][8:], name)
    monkeypatch.setattr("banditsim.online.simulation.replicate._SHORT_RUN", 0)
    alone = run_replications(COSINE, bs.UCB(), range(4, 6), steps=300, looks=[100], **options)
    for name, column in alone.items():
        expected = together[name][8:].tolist()
        assert column.tolist() == (expected if name == "stopped" else pytest.approx(expected, 1e-12, nan_ok=True)), name
    assert together["dream"][1] == pytest.approx(
        bs.simulate(COSINE, bs.UCB(), steps=300, **options).dream.value, rel=1e-12
    )
    assert len(set(together["dream"][1::2])) == 6


def test_quick_successes_do_not_inflate_the_estimate():
    world = bs.worlds.Clicks([0.3, 0.3])
    table = run_replications(world, bs.UCB(), range(300), steps=1500, delay=bs.Delay(150, success_mean=1))
    assert table["mean_reward"].mean() == pytest.approx(0.3, abs=0.006)
    assert table["dream"].mean() == pytest.approx(0.3, abs=0.006)


def test_lost_rewards_hold_the_intervals_back_until_there_is_a_window():
    stuck = bs.simulate(COSINE, delay=bs.Delay(lost=0.05))
    assert stuck.pending == pytest.approx(100, abs=35)
    assert "window" in stuck.warnings[0]
    assert bs.simulate(COSINE, delay=bs.Delay(lost=0.05), window=10).scored > 1800


def test_a_process_reads_intervals_changes_the_world_and_stops():
    seen = []

    def process(simulation):
        yield simulation.env.timeout(500)
        seen.append((simulation.steps, simulation.dream))
        simulation.world = bs.worlds.Rotated(COSINE)
        yield simulation.env.timeout(250)
        simulation.stop("funding")

    run = bs.simulate(COSINE, processes=[process])
    assert seen == [(500, bs.simulate(COSINE, steps=500).dream)]
    assert (run.steps, run.stopped) == (750, "funding")
    drifted = bs.simulate(bs.worlds.Drift(COSINE, bs.worlds.Rotated(COSINE), at=500), steps=750)
    assert (run.sequence, run.truth) == (drifted.sequence, drifted.truth)


def test_a_process_may_change_the_world_any_number_of_times():
    week = [bs.worlds.Rates([weekday, weekday], noise=0.0) for weekday in range(7)]

    def process(simulation):
        for day in range(1, 331):
            yield simulation.env.timeout(3)
            simulation.world = week[day % 7]

    run = bs.simulate(week[0], steps=993, processes=[process])
    assert run.log.reward.tolist() == [step // 3 % 7 for step in range(993)]
    assert run.to_dict()["regret"] == 0


@pytest.mark.parametrize("options", [{}, EVENTFUL])
def test_a_resumed_run_is_the_straight_one(tmp_path, options):
    saving = {"checkpoint": tmp_path / "run.npz", **options}
    bs.simulate(COSINE, steps=700, **saving)
    assert _same(bs.simulate(COSINE, steps=1500, resume=True, **saving), bs.simulate(COSINE, steps=1500, **options))
    with pytest.raises(bs.InputError, match="already exists"):
        bs.simulate(COSINE, **saving)
    with pytest.raises(bs.InputError, match="seed was 0, not 1"):
        bs.simulate(COSINE, seed=1, resume=True, **saving)


def test_ctrl_c_keeps_what_was_done(tmp_path):
    def press(share):
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt) as caught:
        bs.simulate(COSINE, steps=50_000, progress=press, checkpoint=tmp_path / "run.npz")
    assert caught.value.run.interrupted
    assert 0 < len(caught.value.run.log) < 50_000
    resumed = bs.simulate(COSINE, steps=50_000, checkpoint=tmp_path / "run.npz", resume=True)
    assert _same(resumed, bs.simulate(COSINE, steps=50_000))


def test_a_log_too_large_for_memory_is_refused_at_once():
    with pytest.raises(bs.InputError, match="log=False"):
        bs.simulate(COSINE, steps=10**10)
