"""One log gives the same figures and the same verdict, whichever way it comes in."""

import heapq

import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim import worlds
from banditsim.jit.draws import Draws
from banditsim.online.monitors import Baseline, Drift, Guardrail, Precision, Winner
from banditsim.online.simulation import setup

STEPS = 1_500
SHARED = ("dream", "current", "sequence", "ceiling", "arms", "stopped", "verdict", "winner", "late", "failed_checks")


def _draw_setting(seed):
    """A world, an agent, the options of any experiment, and those of its clock."""
    rng = np.random.default_rng(seed)
    actions, has_context = int(rng.integers(2, 5)), rng.random() < 0.6
    world = worlds.Rates(rng.uniform(0.1, 0.5, actions).tolist(), features=2 * has_context)
    if has_context and rng.random() < 0.5:
        world = worlds.Linear(actions=actions, features=2, seed=seed)
    options = {"seed": seed}
    if rng.random() < 0.3:
        world = worlds.Returning(world, users=20, visits=3, spread=0.3)
        options["sticky"] = bool(rng.random() < 0.6)
    if rng.random() < 0.3:
        world = worlds.Restricted(world, 0.8)
    world = worlds.WithMetric(world, "returned", mean=rng.uniform(0.02, 0.2, actions).tolist())
    monitors = [Winner(), Winner(control=0, horizon=STEPS - 100), Baseline(0), Precision(0.1), Drift()]
    options["monitors"] = [monitors[rng.integers(len(monitors))], Guardrail("returned", above=0.12)]
    options |= {"stop_above": world.optimal - 0.1} if rng.random() < 0.3 else {}
    options |= {"stop_below": world.optimal + 0.2} if rng.random() < 0.3 else {}
    timing = [{}, {"delay": 15}, {"delay": 15, "window": 40}, {"delay": 15, "window": 40, "default_reward": 0.0}]
    return world, ["ucb", "ts", "eg", "ab", "toptwo"][rng.integers(5)], options, timing[rng.integers(len(timing))]


def _live(world, agent, options, timing, steps, to_the_end):
    """The simulation's traffic and rewards, through the live calls."""
    draws = Draws([setup.world_key(options["seed"])], 0, steps)
    rows = world.draw(draws)
    rewards = world.noise.observed(rows.means, world.noise.shocks(draws, 1))
    delays = setup.plan(world, agent, **timing)[1].delay.draw(draws, lambda: rewards)
    window = {name: timing.get(name) for name in ("window", "default_reward")}
    live = bs.Experiment(agent, world.actions, features=len(world.features), bounds=world.bounds, **window, **options)
    queue = []
    for step in range(steps):
        available = None if rows.available is None else rows.available[step]
        made = live.decide(rows.context[step], available, unit=None if rows.unit is None else rows.unit[step])
        heapq.heappush(queue, (step + (delays[step, 0] if len(delays) else 0), step, made.action))
        while queue and (queue[0][0] <= step + 1 or (to_the_end and step + 1 == steps)):
            _, id, action = heapq.heappop(queue)
            live.observe(id, rewards[id, action], {"returned": rows.metrics["returned"][id, action]})
    return live


def _same(one, other):
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return one == (pytest.approx(other, rel=1e-6, abs=1e-9) if isinstance(other, float) else other)


def _differences(one, other):
    one, other = one.to_dict(), other.to_dict()
    return {name: (one[name], other[name]) for name in SHARED if not _same(one[name], other[name])}


@pytest.mark.parametrize("seed", range(24))
def test_simulated_live_and_monitored_agree(seed, tmp_path):
    world, agent, options, timing = _draw_setting(seed)
    run = bs.simulate(world, agent, steps=STEPS, **options, **timing)
    run.log.save(tmp_path / "log.parquet")
    watching = {name: value for name, value in options.items() if name != "sticky"}
    assert not _differences(run, bs.monitor_log(tmp_path / "log.parquet", **watching))

    live = _live(world, agent, options, timing, run.steps, to_the_end=run.steps == STEPS - 100)
    assert not _differences(live, bs.monitor_log(live.log, **watching))
    assert live.log.decisions().action_index.tolist() == run.log.decisions().action_index.tolist()
    assert live.to_dict()["verdict"] == run.to_dict()["verdict"]
    if "delay" not in timing:  # a simulation ends at its stop, with rewards still on their way that the live one takes
        assert not _differences(run, live)


def _spoilt(how, seed):
    rng, experiment = np.random.default_rng(seed), bs.Experiment("ab", ["a", "b"], seed=seed)
    made = experiment.decide_batch(6_000)
    is_b, is_chosen = made.action == "b", rng.random(6_000) < 0.3
    rewards = 1.0 * (rng.random(6_000) < np.where(is_b, 0.2, 0.1))
    is_lost = is_b & is_chosen & (rewards == 0) & (how == "unanswered")
    experiment.observe_batch(made.id[~is_lost], rewards[~is_lost])
    for id in made.id[is_lost]:
        experiment.discard(id)
    frame = experiment.log.to_frame()
    if how == "filtered":
        return frame[~(is_b & is_chosen)].drop(columns="step")
    if how == "mixed":
        return pd.concat([frame, frame[100:200].assign(reward=lambda rows: 1 - rows["reward"])])
    return frame


@pytest.mark.parametrize("how", ["sound", "filtered", "mixed", "unanswered"])
@pytest.mark.parametrize("seed", range(2))
def test_evaluate_agrees_on_the_gate(how, seed):
    frame = _spoilt(how, seed)
    monitored = bs.monitor_log(frame, monitors=[Winner()]).to_dict()
    evaluated = bs.evaluate(frame, "always:b", baseline="always:a").to_dict()
    failed = [[check["name"] for check in result["failed_checks"]] for result in (monitored, evaluated)]
    assert failed[0] == failed[1] and bool(failed[0]) == (how != "sound")
    assert (monitored["winner"] == "b") == (evaluated["better"] is True) == (how == "sound")
