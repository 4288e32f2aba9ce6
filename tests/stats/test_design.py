import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim.data.design import failed_checks
from banditsim.stats.design import group_failure
from banditsim.stats.plays import Plays


def trial(rng, rows, *, actions=2, varied=False, visits=1, per_unit=True, whole=False, discrete=False):
    """The columns of a sound log with no effect, and its units."""
    unit = np.arange(rows) // visits
    context = rng.normal(size=(unit[-1] + 1, 3))
    context = (np.round(context) if discrete else context)[unit]
    table = np.exp(varied * context[:, :1] * np.linspace(-1, 1, actions))
    table /= table.sum(axis=1, keepdims=True)
    draw = rng.random(rows)[unit if per_unit else slice(None)]
    action = np.minimum((draw[:, None] > table.cumsum(axis=1)).sum(axis=1), actions - 1)
    columns = {"context": context, "action": action, "reward": rng.random(rows) < 0.1, "actions": range(actions)}
    return columns | {"propensity": table[np.arange(rows), action], "probabilities": table if whole else None}, unit


def names(log):
    return [check.name for check in failed_checks(log)]


def test_counts_by_position_among_candidates_name_the_position_and_no_item():
    rng = np.random.default_rng(0)
    offers = [
        {item: {"price": rng.random()} for item in rng.permutation(list("abcdef"))[:2].tolist()} for _ in range(3_000)
    ]
    slots = rng.permutation([0] * 1_800 + [1] * 1_200)
    played = [list(offer)[slot] for offer, slot in zip(offers, slots, strict=True)]
    (check,) = failed_checks(bs.Log(action=played, reward=rng.random(3_000), propensity=0.5, candidates=offers))
    assert "action number 1 among a request's candidates has 1,800 rows where 1,500 were due" in check.message


def test_at_most_one_sound_log_in_a_hundred_fails():
    failed = 0
    for seed in range(600):
        rng = np.random.default_rng(seed)
        options = {name: rng.random() < 0.5 for name in ("varied", "per_unit", "whole", "discrete")}
        visits = rng.choice([1, 1, 5])
        columns, unit = trial(
            rng, rng.choice([30, 300, 2000]), actions=rng.choice([2, 3, 12]), visits=visits, **options
        )
        log = bs.Log(**columns, unit=unit if visits > 1 and options["per_unit"] else None)
        failed += bool(failed_checks(log.take(np.argsort(log.action_index, kind="stable"))))
    assert failed <= 6


@pytest.mark.parametrize("agent", [bs.Thompson, bs.EpsilonGreedy])
def test_adaptive_logs_pass_with_either_kind_of_propensity(agent):
    for world in (bs.worlds.Regions(), bs.worlds.Clicks((0.2, 0.3, 0.3))):
        log = bs.simulate(world, agent(), steps=5_000, seed=0).log
        assert not failed_checks(log)
        log.probabilities = None
        assert not failed_checks(log)


@pytest.mark.parametrize(("actions", "varied"), [(2, False), (2, True), (5, False), (3, True)])
def test_lost_rows_contradict_the_propensities(actions, varied):
    lost = (
        0.1 if varied and actions > 2 else 0.05
    )  # the other actions' propensities are then unknown, which costs power
    rng = np.random.default_rng(0)
    log = bs.Log(**trial(rng, 400_000, actions=actions, varied=varied)[0])
    kept = log.take((log.action_index != 1) | (log.reward > 0) | (rng.random(len(log)) > lost))
    assert (names(log), names(kept)) == ([], ["counts"])
    assert names(kept.take(rows) for rows in np.array_split(np.arange(len(kept)), 7)) == ["counts"]


@pytest.mark.parametrize(("actions", "varied"), [(2, False), (3, True)])
def test_a_column_measured_after_the_action_is_named(actions, varied):
    rng = np.random.default_rng(0)
    columns, _ = trial(rng, 4_000, actions=actions, varied=varied)
    frame = pd.DataFrame(columns["context"], columns=["a", "b", "c"])
    frame["opened"] = np.where(rng.random(4_000) < 0.1 + 0.25 * (columns["action"] == 1), "yes", "no")
    (failure,) = failed_checks(bs.Log(**columns | {"context": frame}))
    assert (failure.name, failure.columns) == ("context", ("opened",))
    assert "--exclude" in failure.message


@pytest.mark.parametrize("propensity", [None, "estimate"])
def test_rows_that_share_their_action_need_a_unit(propensity):
    columns, unit = trial(np.random.default_rng(0), 4_000, visits=5)
    columns["propensity"] = propensity or columns["propensity"]
    assert names(bs.Log(**columns)) == ["independence"]
    assert names(bs.Log(**columns, unit=unit)) == []


def test_a_schools_column_gives_a_cluster_trial_away():
    rng = np.random.default_rng(0)
    school = rng.integers(40, size=3_000)
    context = pd.DataFrame({"age": rng.normal(size=3_000), "size": rng.random(40)[school]})
    (failure,) = failed_checks(bs.Log(context=context, action=school % 2, reward=school, propensity=0.5))
    assert (failure.name, failure.columns) == ("independence", ("size",))


def test_rounding_left_out_actions_and_weighted_sampling_are_no_fault():
    rng = np.random.default_rng(0)
    action = (rng.random(1_000_000) < 1 / 3) * 1
    assert not failed_checks(bs.Log(action=action, reward=action, propensity=np.where(action, 0.33, 0.67)))
    log = bs.Log(**trial(rng, 30_000, actions=3)[0])
    assert not failed_checks(
        bs.Log(action=log.action[log.action < 2], reward=log.reward[log.action < 2], propensity=1 / 3)
    )
    action = rng.integers(2, size=100_000)
    sale = rng.random(100_000) < 0.02 + 0.03 * action
    kept = sale | (rng.random(100_000) < 0.1)
    columns = {"action": action[kept], "reward": sale[kept], "propensity": 0.5}
    assert names(bs.Log(**columns)) == ["counts"]
    assert names(bs.Log(**columns, weight=np.where(sale[kept], 1, 10))) == []


def test_rough_estimates_do_not_make_repeated_contexts_look_dependent(monkeypatch):
    rng = np.random.default_rng(0)
    context = rng.integers(20, size=(30_000, 1))
    action = (rng.random(30_000) < 0.35 + 0.3 * (context[:, 0] % 2)) * 1
    log = bs.Log(context=context, action=action, reward=action, propensity=0.5)
    log.propensity_estimated = True
    assert names(log) == []
    monkeypatch.setattr("banditsim.tuning.ESTIMATED_PROPENSITY_SLACK", 0.0)
    assert names(log) == ["independence"]


def test_a_group_is_set_against_the_rest_and_sound_groups_pass():
    def failure(groups, action):
        plays = Plays(2, action, np.full(len(action), 0.5), np.full(2, 0.5), None, None)
        return group_failure(plays, "visited", groups, estimated=False)

    counts = [4_870, 5_130, 5_130, 4_870]  # neither group is far enough from a half on its own
    assert failure(np.repeat([0, 0, 1, 1], counts), np.repeat([0, 1, 0, 1], counts)).columns == ("visited",)
    rng = np.random.default_rng(0)
    sound = [failure(rng.geometric(0.3, 1_000), rng.integers(2, size=1_000)) for _ in range(1_000)]
    assert sum(each is not None for each in sound) <= 6
