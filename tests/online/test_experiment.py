import threading
import time
import tracemalloc
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from tests.driving import AGENTS, TEXTBOOK, context_at, drive


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda e: e.observe(49, float("nan")), "nan"),
        (lambda e: e.observe(49, float("inf")), "inf"),
        (lambda e: e.observe(49, None), "must be a number"),
        (lambda e: e.observe(49, 10**400), "must be a number"),
        (lambda e: e.observe(49.5, 1.0), "whole number"),
        (lambda e: e.observe(50, 1.0), "no decision with id 50"),
        (lambda e: e.observe(-1, 1.0), "no decision with id -1"),
        (lambda e: e.observe(3, 1.0), "duplicate"),
        (lambda e: e.observe_batch([48, 49], [1.0, np.nan]), "decision 49"),
        (lambda e: e.observe_batch([49, 49], [1.0, 1.0]), "twice"),
        (lambda e: e.decide([1.0, 2.0]), "length 2"),
        (lambda e: e.decide(np.ones(1)), "length 1"),
        (lambda e: e.decide([1.0, np.nan, 3.0]), "nan at position 1"),
        (lambda e: e.decide(np.array([1.0, 2.0, np.inf])), "inf at position 2"),
        (lambda e: e.decide([1.0, 1e300, 3.0]), "at position 1"),
        (lambda e: e.decide({"x0": 1e300, "x1": 0, "x2": 0}), "'x0', past the limit"),
        (lambda e: e.observe(49, 1e200), "1e\\+200"),
        (lambda e: e.decide([1, 2, 3], available=[False, False, True]), "not a mask"),
        (lambda e: e.decide(["a", "b", "c"]), "sequence of numbers"),
        (lambda e: e.decide({"age": 3}), "new feature, 'age'"),
        (lambda e: e.decide_batch([[1, 2, 3], [1, 2, np.nan]]), "row 1"),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(call, named):
    tried, untouched = bs.Experiment(bs.Thompson(), 3), bs.Experiment(bs.Thompson(), 3)
    for experiment in (tried, untouched):
        drive(experiment, range(50), lag=2)
    with pytest.raises(bs.InputError, match=named):
        call(tried)
    assert drive(tried, range(50, 90), lag=2) == drive(untouched, range(50, 90), lag=2)
    assert tried.to_dict() == untouched.to_dict()


@pytest.mark.parametrize("options", [TEXTBOOK, {}])
def test_the_order_of_rewards_changes_neither_model_nor_propensities(options):
    found = []
    for order in ([0, 1, 2], [2, 0, 1]):
        experiment = bs.Experiment(bs.Thompson(**options), actions=2)
        decisions = [experiment.decide(context_at(step)) for step in range(3)]
        for index in order:
            experiment.observe(decisions[index].id, index + 1.0)
        assert list(experiment.log.propensity) == [decision.propensity for decision in decisions]
        found.append(experiment.means([1, 2, 3]))
    assert found[0] == pytest.approx(found[1])


def test_scores_wait_for_the_oldest_decision_until_it_is_discarded():
    experiment = bs.Experiment(bs.UCB(clipping="none"), actions=2)
    ids = experiment.decide_batch(np.ones((100, 1))).id
    experiment.observe_batch(ids[1:], np.arange(99))
    assert (experiment.scored, experiment.pending_ids) == (0, [0])
    assert "discard" in experiment.warnings[0]
    experiment.discard(0)
    assert (experiment.scored, experiment.pending, len(experiment.log)) == (99, 0, 99)


@pytest.mark.parametrize("agent", AGENTS)
def test_looking_changes_nothing(agent):
    watched, alone = bs.Experiment(agent(), 3), bs.Experiment(agent(), 3)
    for step in range(200):
        chances = watched.probabilities(context_at(step))
        watched.means([5, 5, 5]), watched.probabilities([9, 9, 9], available=[0, 1]), watched.dream, watched.policy
        ((action, propensity),) = drive(watched, [step], lag=1)
        assert propensity == chances[action]
    drive(alone, range(200), lag=1)
    assert watched.log.to_arrow().equals(alone.log.to_arrow())


def test_a_batch_is_its_decisions_one_by_one():
    batched, single = bs.Experiment(bs.Thompson(), ["a", "b", "c"]), bs.Experiment(bs.Thompson(), ["a", "b", "c"])
    for round in range(5):
        rows, available = (
            np.array([context_at(90 * round + row) for row in range(90)]),
            [["a", "c"], ["a", "b", "c"]] * 45,
        )
        batch = batched.decide_batch(rows, available)
        ones = [single.decide(*pair) for pair in zip(rows, available, strict=True)]
        assert [(d.id, d.action, d.propensity, d.greedy) for d in batch] == [(*d[:3], d.greedy) for d in ones]
        rewards = rows[:, 0] * (batch.action == "a")
        batched.observe_batch(batch.id, rewards)
        for decision, reward in zip(ones, rewards, strict=True):
            single.observe(decision.id, reward)
    assert batched.to_dict() == single.to_dict()


def _visitor(rng):
    visitor = {"age": rng.normal(40, 10), "region": str(rng.choice(["north", "NA", "south"]))}
    return visitor | ({"income": rng.normal(1e5, 1e4)} if rng.random() < 0.5 else {})


@pytest.mark.parametrize("features", [None, {"age": float, "region": ["north", "NA"], "income": float}])
def test_dict_contexts_with_categories_and_gaps(features):
    rng, experiment = np.random.default_rng(0), bs.Experiment(actions=["mail", "call"], features=features)
    visitors = [_visitor(rng) for _ in range(600)]
    for visitor in visitors:
        chances = experiment.probabilities(visitor)
        decision = experiment.decide(visitor)
        assert (decision.probabilities == chances).all()
        experiment.observe(decision.id, float((decision.action == "call") == (visitor["region"] == "NA")))
    frame = pd.DataFrame(visitors)
    assert ((experiment.policy.predict(frame) == "call") == (frame["region"] == "NA")).all()
    logged = experiment.log.to_frame()
    assert list(logged["region"]) == list(frame["region"])
    np.testing.assert_array_equal(logged["income"], frame["income"])
    assert list(experiment.decide_batch(frame.head(50)).greedy) == list(experiment.policy.predict(frame.head(50)))
    with pytest.raises(bs.InputError, match="Did you mean 'age'"):
        experiment.decide({"agee": 3})
    with pytest.raises(bs.InputError, match="'age' must be a number"):
        experiment.decide({"age": "old"})


@pytest.mark.parametrize("labels", [["yes", "no"], ["01", "02"], [True, False], [1, 2]])
def test_a_category_is_itself_in_a_dict_a_frame_and_a_frames_row(labels):
    experiment = bs.Experiment(actions=2, features={"group": labels, "flag": bool})
    for step in range(200):
        decision = experiment.decide({"group": labels[step % 2], "flag": step % 3 == 0})
        experiment.observe(decision.id, decision.action == step % 2)
    frame = pd.DataFrame({"flag": [True, False], "group": labels})
    assert list(experiment.decide_batch(frame).greedy) == [0, 1]
    assert [experiment.decide(row).greedy for _, row in frame.iterrows()] == [0, 1]
    assert len(experiment.log.context.features[0].categories) == 2


def test_an_id_in_the_context_does_not_grow_the_model_without_end():
    experiment = bs.Experiment(actions=2)
    for step in range(1200):
        experiment.observe(experiment.decide({"user": f"u{step}"}).id, step % 2)
    assert experiment.policy.coefficients.shape == (2, 52)
    assert experiment.log.to_frame()["user"][700] == "u700"


@pytest.mark.parametrize(("default", "rows"), [(0.0, 15), (None, 0)])
def test_a_window_gives_the_default_only_if_there_is_one(default, rows):
    experiment = bs.Experiment(actions=2, window=5, default_reward=default)
    for _ in range(20):
        experiment.decide([1.0])
    experiment.observe(0, 1.0)
    assert (experiment.pending, len(experiment.log), experiment.log.reward.sum()) == (5, rows, 0)
    with pytest.raises(bs.InputError, match="needs a window"):
        bs.Experiment(actions=2, default_reward=0)


def test_a_window_on_the_wall_clock(monkeypatch):
    experiment, now = bs.Experiment(actions=2, window=timedelta(hours=1), default_reward=-1), time.time()
    for hours in (0, 0.5, 1.2):
        monkeypatch.setattr(time, "time", lambda hours=hours: now + 3600 * hours)
        experiment.decide([1.0])
    experiment.observe(1, 2.0)
    assert list(experiment.log.reward) == [-1, 2]


def test_rewards_must_keep_to_declared_bounds():
    experiment = bs.Experiment(actions=2, bounds=(0, 1))
    with pytest.raises(bs.InputError, match="outside the bounds"):
        experiment.observe(experiment.decide([]).id, 2)


def test_threads_lose_nothing():
    experiment = bs.Experiment(bs.Thompson(), actions=3)

    def work(thread):
        for step in range(3000):
            decision = experiment.decide({"thread": thread, "step": step})
            experiment.observe(decision.id, 1e4 * thread + step)
            assert step % 500 or experiment.dream

    threads = [threading.Thread(target=work, args=(thread,)) for thread in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(experiment.log) == 12_000
    assert (experiment.log.reward == experiment.log.context.values @ [1e4, 1]).all()


def test_a_warm_start_knows_the_world_and_scores_only_its_own_decisions():
    earlier = bs.worlds.Cosine().log(2000)
    experiment = bs.Experiment(actions=[1, 0], warm_start=earlier)
    assert experiment.means([1, -1]) == pytest.approx([6.5, -0.5], abs=0.1)
    assert experiment.decide([1, -1]).probabilities[0] > 0.95
    assert (experiment.steps, experiment.scored) == (1, 0)


@pytest.mark.parametrize("on_disk", [False, True])
def test_memory_stays_flat_without_a_log_in_memory(tmp_path, monkeypatch, on_disk):
    monkeypatch.setattr("banditsim.online.engine.engine._WRITTEN_CHUNK_BYTES", 2**20)
    experiment, rows, held = bs.Experiment(actions=2, log=on_disk and tmp_path / "log"), np.ones((10_000, 2)), []
    tracemalloc.start()
    for _ in range(20):
        experiment.observe_batch(experiment.decide_batch(rows).id, np.arange(10_000))
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[4] < 1e6
    if on_disk:
        assert (experiment.log.step == np.arange(1, 200_001)).all()
        with pytest.raises(bs.InputError, match="new or empty folder"):
            bs.Experiment(actions=2, log=tmp_path / "log")


def test_the_log_is_ready_for_the_offline_half():
    experiment = bs.Experiment(bs.EpsilonGreedy(), actions=3)
    drive(experiment, range(1500), lag=3)
    value = bs.evaluate(experiment.log, experiment.policy, delta=0)
    assert abs(value.value - 0.846) < 4 * value.se  # the mean of the largest of three normals
