import numpy as np
import pandas as pd
import pytest
from scipy import stats

import banditsim as bs
from banditsim.jit.draws import Draws

worlds = bs.worlds


def _fixed_tree(rows):
    return np.where(rows[:, 5] < 0.6, np.where(rows[:, 7] < 0.3, 2, 1), np.where(rows[:, 7] < 0.8, 0, 3))


def test_cosines_optimal_value():
    assert worlds.Cosine().optimal == pytest.approx(3.274128, abs=1e-6)
    assert worlds.Cosine(features="raw").reference.means.max(axis=1).mean() == pytest.approx(3.274128, abs=1e-3)


def test_regions_reference_values():
    world = worlds.Regions()
    joint = [world.true_value(_fixed_tree, delta) for delta in (0, 0.1, 0.2, 0.4, 0.6, 0.8)]
    assert joint == pytest.approx([0.2494, 0.0887, 0.0267, -0.0573, -0.1198, -0.1721], abs=3e-4)
    assert world.true_value(_fixed_tree, 0.2, "covariate") == pytest.approx(0.0753, abs=3e-4)


def test_true_robust_values_match_closed_forms():
    normal = worlds.Function(
        context=lambda rng, n: rng.random(n), mean=lambda rows: rows * 0 + [1, 0.8], noise=[1, 0.1]
    )
    assert [normal.true_value(action, 0.1) for action in (0, 1)] == pytest.approx([0.5528, 0.7553], abs=1e-4)
    rate = worlds.Clicks([0.2, 0.3]).true_value(1, 0.1)
    assert stats.entropy([rate, 1 - rate], [0.3, 0.7]) == pytest.approx(0.1)


def test_regions_logs_follow_table_one():
    log = worlds.Regions().log(40_000, seed=1)
    assert set(np.unique(log.propensity)) == {0.2, 0.3, 0.4}
    assert np.bincount(log.action_index) / len(log) == pytest.approx(log.probabilities.mean(0), abs=0.01)
    assert log.full_rewards[:, 0].std() == pytest.approx(0.1, rel=0.02)


def test_draws_have_their_distributions_and_do_not_depend_on_the_block():
    whole = Draws([7], 0, 50_000)
    assert stats.kstest(whole.normal("a")[:, 0], "norm").pvalue > 0.001
    assert stats.kstest(whole.exponential("a")[:, 0], "expon").pvalue > 0.001
    assert abs(np.corrcoef(whole.uniform("a", 2).T, whole.uniform("b").T) - np.eye(3)).max() < 0.02
    assert (Draws([3, 7], 1000, 1003).normal("a", 2)[3:] == whole.normal("a", 2)[1000:1003]).all()


def test_a_policys_true_value_on_a_table_is_its_accuracy():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(1e6, 1e5, 500), "colour": rng.choice(["red", "NA", "blue"], 500)})
    labels = np.where(frame["colour"] == "NA", "odd", np.where(frame["size"] > 1e6, "big", "small"))
    frame.loc[::10, "size"] = np.nan
    run = bs.simulate(worlds.Classification(frame, labels), steps=3000)
    assert run.policy_value == pytest.approx(np.mean(run.policy.predict(frame) == labels), abs=0.005)
    assert run.truth.current > 0.9
    assert run.actions == ("big", "odd", "small")


def test_file_order_takes_each_row_once():
    rows = np.arange(100.0)[:, None]
    world = worlds.Classification(rows, rows[:, 0] % 2, order="file")
    run = bs.simulate(world)
    assert (run.log.context.values == rows).all()
    assert run.truth.dream == pytest.approx(np.mean(run.log.greedy_index[30:] == rows[30:, 0] % 2))
    with pytest.raises(bs.InputError, match="100 rows"):
        bs.simulate(world, steps=101)


def test_dreams_truth_is_the_mean_value_of_the_policies_used():
    world = worlds.Classification.read("river:Phishing")
    run, experiment, values = bs.simulate(world, steps=600), bs.Experiment(actions=world.actions, seed=0), []
    for row, reward in zip(run.log.context.values, run.log.reward, strict=True):
        values.append(
            np.mean(experiment.policy.predict(world.table.values) == np.array(world.actions)[world.label_index])
        )
        experiment.observe(experiment.decide(row).id, reward)
    assert run.truth.dream == pytest.approx(np.mean(values[30:]), abs=run.dream.se / 4)


def test_a_shift_moves_contexts_and_keeps_their_rewards():
    world = worlds.Shifted(worlds.Regions(), {"x5": 1.0})
    rows = world.rows(Draws([1], 0, 20_000))
    tilt = 12**0.5
    assert rows.context[:, 5].mean() == pytest.approx(1 / (1 - np.exp(-tilt)) - 1 / tilt, abs=0.01)
    assert rows.means[:, 2] == pytest.approx(1 - (rows.context[:, 5] / 0.6) ** 2 - (rows.context[:, 7] / 0.35) ** 2)


def test_gradual_drift_mixes_two_worlds():
    world = worlds.Drift(worlds.Clicks([0, 0]), worlds.Clicks([1, 1]), at=1000, over=4000)
    run = bs.simulate(world, steps=6000)
    assert run.log.reward.reshape(6, -1).mean(1) == pytest.approx([0, 0.125, 0.375, 0.625, 0.875, 1], abs=0.05)
    assert (run.truth.dream, world.optimal) == pytest.approx((3000 / 5970, 1), abs=0.002)


def test_forgetting_follows_a_concept_drift():
    world = worlds.Drift(worlds.Cosine(), worlds.Rotated(worlds.Cosine()), at=5000)
    keeping, forgetting = (bs.simulate(world, bs.Thompson(half_life=life), steps=6500) for life in (None, 100))
    assert world.true_value(forgetting.policy) > 3.2 > world.true_value(keeping.policy)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: worlds.Cosine(features="cosine"), "'cosines'"),
        (lambda: worlds.Linear(actions=5000), "limit"),
        (lambda: worlds.Linear(noise=-1), "noise"),
        (lambda: worlds.Classification(np.eye(3), ["a", None, "b"]), "rows 2"),
        (lambda: worlds.Classification(np.eye(3), ["a", "b"]), "3 rows"),
        (lambda: worlds.Drift(worlds.Cosine(), worlds.Regions(), at=1), "cannot follow"),
        (lambda: worlds.Function(context=lambda rng, n: [1], mean=abs), "7 rows"),
        (lambda: bs.simulate(worlds.Linear(actions=1000, features=1000)), "limit"),
    ],
)
def test_bad_worlds_are_refused(build, named):
    with pytest.raises(bs.InputError, match=named):
        build()
