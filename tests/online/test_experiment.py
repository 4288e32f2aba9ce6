import pickle
import threading
import time
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim.errors import DuplicateError, UnknownIdError
from tests.driving import AGENTS, TEXTBOOK, context_at, drive, timeless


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
        (lambda e: e.decide([1, 2, 3], available=[False, True]), "a mask with 2 entries"),
        (lambda e: e.decide(["a", "b", "c"]), "sequence of numbers"),
        (lambda e: e.decide({"age": 3}), "new feature, 'age'"),
        (lambda e: e.decide([1, 2, 3], id=1.5), "An id must be"),
        (lambda e: e.decide([1, 2, 3], id="x" * 300), "limit of 256"),
        (lambda e: e.decide([1, 2, 3], unit=["u"]), "A unit must be"),
        (lambda e: e.decide([1, 2], unit="u", id="x"), "length 2"),
        (lambda e: e.decide_batch(np.ones((2, 3)), ids=["x"]), "1 entries for 2 rows"),
        (lambda e: e.decide_batch(np.ones((2, 3)), ids=["x", "y"], units=["u", True]), "A unit must be"),
        (lambda e: e.observe(49, 1.0, {"returned": "no"}), "'returned' must be a number"),
        (lambda e: e.observe(49, 1.0, {"returned": np.inf}), "'returned' must be a number"),
        (lambda e: e.observe(49, 1.0, 3), "must be a dict"),
        (lambda e: e.observe(3, 1.0, {"returned": 1}), "duplicate"),
        (lambda e: e.observe(10**400, 1.0), "An id must be"),
        (lambda e: e.observe_batch([48, 49], [1.0]), "1 entries for 2 rows"),
        (lambda e: e.observe_batch(49, 1.0), "ids must be a list"),
        (lambda e: e.add_action(1), "already an action"),
        (lambda e: e.add_action("new", {"price": 1}), "have no features"),
        (lambda e: e.retire_action(7), "no action '7'"),
        (lambda e: e.decide_batch([[1, 2, 3], [1, 2, np.nan]]), "row 1"),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(call, named):
    tried, untouched = (bs.Experiment(bs.Thompson(), 3, seed=0) for _ in range(2))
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
        experiment = bs.Experiment(bs.Thompson(**options), actions=2, seed=0)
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
    watched, alone = (bs.Experiment(agent(), 3, seed=0) for _ in range(2))
    for step in range(200):
        chances = watched.probabilities(context_at(step))
        watched.means([5, 5, 5]), watched.probabilities([9, 9, 9], available=[0, 1]), watched.dream, watched.policy
        ((action, propensity),) = drive(watched, [step], lag=1)
        assert propensity == chances[action]
    drive(alone, range(200), lag=1)
    assert timeless(watched.log).equals(timeless(alone.log))


def test_a_batch_is_its_decisions_one_by_one():
    batched, single = (bs.Experiment(bs.Thompson(), ["a", "b", "c"], seed=0) for _ in range(2))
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
    rng, experiment = np.random.default_rng(0), bs.Experiment(actions=["mail", "call"], features=features, seed=0)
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
    with pytest.raises(bs.InputError, match="'age' must be a number"):
        experiment.decide({"age": "old"})


@pytest.mark.parametrize("labels", [["yes", "no"], ["01", "02"], [True, False], [1, 2]])
def test_a_category_is_itself_in_a_dict_a_frame_and_a_frames_row(labels):
    experiment = bs.Experiment(actions=2, features={"group": labels, "flag": bool}, seed=0)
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
    experiment = bs.Experiment(actions=[1, 0], warm_start=earlier, seed=0)
    assert experiment.means([1, -1]) == pytest.approx([6.5, -0.5], abs=0.1)
    assert experiment.decide([1, -1]).probabilities[0] > 0.95
    assert (experiment.steps, experiment.scored) == (1, 0)


def test_the_log_is_ready_for_the_offline_half():
    experiment = bs.Experiment(bs.EpsilonGreedy(), actions=3, seed=0)
    drive(experiment, range(1500), lag=3)
    value = bs.evaluate(experiment.log, experiment.policy, delta=0)
    assert abs(value.value - 0.846) < 4 * value.se  # the mean of the largest of three normals


def test_experiments_with_no_seed_draw_their_own():
    first, second = bs.Experiment(bs.FixedSplit()), bs.Experiment(bs.FixedSplit())
    again = bs.Experiment(bs.FixedSplit(), seed=first.seed)
    actions = [experiment.decide_batch(2000).action for experiment in (first, second, again)]
    assert (actions[0] == actions[2]).all()
    assert 0.4 < (actions[0] == actions[1]).mean() < 0.6  # nine standard errors


def test_a_retry_gets_its_first_decision_however_the_model_has_moved():
    experiment = bs.Experiment(bs.Thompson(), ["a", "b"], seed=0)
    made = []
    for step in range(600):
        made.append(experiment.decide({"x": step % 5}, id=step if step % 2 else f"r{step}"))
        experiment.observe(str(made[-1].id), made[-1].action == "a")
    again = [experiment.decide(id=decision.id) for decision in made]
    batch = experiment.decide_batch(602, ids=[*(decision.id for decision in made), "new", "new"])
    for first, *others in zip(made, again, batch, strict=False):
        assert all((*d[:3], list(d.probabilities)) == (*first[:3], list(first.probabilities)) for d in others)
    assert (experiment.steps, experiment.pending_ids, batch[600][:3]) == (601, ["new"], batch[601][:3])
    assert list(experiment.log.id[:2]) == ["r0", "1"]
    with pytest.raises(DuplicateError):
        experiment.observe("r0", made[0].action == "a")
    assert experiment.observe("r0", made[0].action == "a", allow_repeat=True) is False
    with pytest.raises(DuplicateError):
        experiment.observe("r0", made[0].action == "a", {"returned": 1}, allow_repeat=True)


def test_an_id_from_another_experiment_is_refused(tmp_path):
    ours, theirs = bs.Experiment(seed=0), bs.Experiment(seed=0)
    mine, foreign, batch = ours.decide_batch(5), theirs.decide(), theirs.decide_batch(3)
    ours.save(tmp_path / "saved")
    lost, loaded = ours.decide(), bs.Experiment.load(tmp_path / "saved")
    assert lost.id == loaded.decide().id == 5
    for ids in (
        [foreign.id],
        [pickle.loads(pickle.dumps(foreign.id))],
        batch.id,
        batch.id[1:],
        batch.id.tolist(),
        [batch[0].id],
    ):
        with pytest.raises(UnknownIdError, match="another experiment"):
            ours.observe_batch(ids, np.ones(len(ids)))
    for experiment, id in ((ours, foreign.id), (ours, theirs.decide(id="theirs").id), (loaded, lost.id)):
        with pytest.raises(UnknownIdError):
            experiment.observe(id, 1.0)
    assert [experiment.observe_batch(mine.id, np.ones(5)) for experiment in (ours, loaded)] == [5, 5]


def test_a_number_never_names_a_decision_that_has_its_own_id():
    experiment = bs.Experiment()
    experiment.decide(), experiment.decide(id="x"), experiment.decide(), experiment.decide(id=0)
    with pytest.raises(UnknownIdError):
        experiment.observe(1, 1.0)
    with pytest.raises(bs.InputError, match="both"):
        experiment.observe(0, 1.0)
    experiment.observe(2, 2.0), experiment.observe("0", 3.0)
    assert (list(experiment.log.step), experiment.pending_ids) == ([3, 4], [0, "x"])


def test_the_log_keeps_what_each_call_was_given(monkeypatch):
    experiment, clock = bs.Experiment(actions=["a", "b", "c"], seed=0), iter([10.0, 30.0, 20.0])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: next(clock))
        made = [experiment.decide({"age": "42.17"}, ["b", "c"], unit=17), experiment.decide(unit="17")]
        batch = experiment.decide_batch([{"age": 1, "late": "x"}, None], [None, ["a"]], units=[None, "u"])
    experiment.observe(made[1].id, 1.0, {"returned": True})
    experiment.observe(made[0].id, 2.0)
    experiment.observe_batch(batch.id, [3, 4], {"seconds": [None, 1.5]})
    log = experiment.log
    assert [log.units[code] for code in log.unit_index] == [17, 17, None, "u"]
    assert list(log.time) == [10, 30, 20, 20]
    assert log.available.astype(int).tolist() == [[0, 1, 1], [1, 1, 1], [1, 1, 1], [1, 0, 0]]
    assert np.isfinite(log.predictions).tolist() == log.available.tolist()
    np.testing.assert_array_equal(log.context.values, [[42.17, np.nan], [np.nan] * 2, [1, 0], [np.nan] * 2])
    np.testing.assert_array_equal(list(log.metrics.values()), [[np.nan, 1, np.nan, np.nan], [np.nan] * 3 + [1.5]])


def test_a_sticky_unit_keeps_its_first_action_and_its_propensity():
    experiment, first, rng = bs.Experiment(bs.Thompson(), 3, sticky=True, seed=0), {}, np.random.default_rng(0)
    for units in rng.integers(200, size=(200, 3)):
        chances = experiment.probabilities(unit=units[0])
        made = [experiment.decide(unit=units[0]), *experiment.decide_batch(2, units=units[1:])]
        assert list(made[0].probabilities) == list(chances)
        for unit, decision in zip(units, made, strict=True):
            assert first.setdefault(unit, decision[1:3]) == pytest.approx(decision[1:3])
            experiment.observe(decision.id, rng.random() < 0.3 + 0.1 * decision.action)


@pytest.mark.parametrize("log", [True, False])
def test_each_late_reward_is_counted_once(log):
    experiment = bs.Experiment(window=10, default_reward=0, log=log)
    ids = experiment.decide_batch(5).id
    experiment.observe(ids[0], 1.0)
    for _ in range(3):
        experiment.decide_batch(5000)
    assert [experiment.observe(id, 1.0) for id in (ids[0], ids[1], ids[1])] == [False] * 3
    assert experiment.observe_batch([*ids[1:], experiment.steps - 1], np.ones(5)) == 1
    assert experiment.late == 4
    with pytest.raises(DuplicateError):
        experiment.observe(ids[1], 0.5, allow_repeat=True)


def test_a_batch_of_rewards_reads_the_clock_once(monkeypatch):
    experiment = bs.Experiment(window=timedelta(seconds=100), default_reward=0)
    ticks = iter(range(10**6, 10**7, 60))
    monkeypatch.setattr(time, "time", lambda: next(ticks))
    ids = experiment.decide_batch(30_000).id
    assert (experiment.observe_batch(ids, np.ones(30_000)), experiment.mean_reward) == (30_000, 1)
    assert time.time() == 10**6 + 120


def test_a_new_action_starts_from_similar_ones_and_a_retired_one_is_gone():
    prices = {f"item{price}": {"price": price, "kind": "ab"[price % 2]} for price in range(1, 9)}
    experiment, rng = bs.Experiment(actions=prices, seed=0), np.random.default_rng(0)
    for _ in range(600):
        decision = experiment.decide()
        experiment.observe(decision.id, prices[decision.action]["price"] + rng.normal())
    waiting = experiment.decide(available=["item8"])
    experiment.add_action("new", {"price": 9, "kind": "b"})
    assert experiment.means()[-1] == pytest.approx(9, abs=1)
    experiment.retire_action("new"), experiment.retire_action("item8")
    experiment.observe(waiting.id, 8.0)
    assert not {"new", "item8"} & {*experiment.decide_batch(300).action, *experiment.policy.predict(np.empty((1, 0)))}
    with pytest.raises(bs.InputError, match="retired"):
        experiment.decide(available=["new"])
    with pytest.raises(DuplicateError, match="retired"):
        experiment.add_action("new", {"price": 9, "kind": "b"})
    assert experiment.on_offer == tuple(prices)[:-1]
    assert experiment.log.action_features.to_frame().iloc[-1].tolist() == [9, "b"]
    assert not experiment.log.available[:, -1].any()
