"""Claims that an analyst would act on: leads under shift, units, weights, support, groups, guardrails and costs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import banditsim as bs
from banditsim.offline.reward_models import RewardModels
from banditsim.stats.divergences import KL


def coin_trial(rng, means, noise=1.0, **columns):
    action = rng.integers(2, size=len(means))
    reward = means[np.arange(len(means)), action] + rng.normal(0, noise, len(means))
    return bs.Log(action=action, reward=reward, propensity=0.5, **columns)


@pytest.mark.parametrize("shift", ["joint", "covariate"])
def test_a_lead_ends_once_one_population_can_reverse_it(shift):
    rng = np.random.default_rng(0)
    rich = rng.random(8_000) < 0.2
    log = coin_trial(rng, np.where(rich[:, None], [10, 9], [0, 1]), 0.3, context=rich[:, None] * 1.0)
    found = bs.evaluate(log, 1, baseline=0, delta=[0, 0.1, 0.3], shift=shift)
    radii = found.break_even["baseline"]
    truth = KL.solve([1, -1], [0.8, 0.2], 0.1).value
    assert found.better is True
    assert 0 < radii.confident_delta < min(radii.delta, 0.2231)
    assert found.differences[1].lower < truth
    assert found.differences[2].value < 0
    if shift == "covariate":
        assert radii.delta == pytest.approx(0.2231, rel=0.1)
        assert found.differences[1].covers(truth)


def test_a_tiny_lead_survives_only_a_tiny_shift():
    action = np.arange(20_000) % 2
    log = bs.Log(action=action, reward=np.arange(20_000) // 2 < 2_076 + 4 * action, propensity=0.5)
    found = bs.evaluate(log, 1, baseline=0)
    assert found.better is None
    assert 0 < found.break_even["baseline"].delta < 1e-5


def test_the_joint_bound_is_the_worst_coupling_of_normal_rewards():
    """The policies differ on 30% of rows, where the difference is at worst normal with the two spreads added."""
    rng = np.random.default_rng(0)
    differs = rng.random(200_000) < 0.3
    log = coin_trial(rng, np.tile([0.0, 1.0], (200_000, 1)))
    found = bs.evaluate(log, differs * 1, baseline=0, delta=0.02)

    def dual(alpha):
        return alpha * (special.logsumexp([0, -1 / alpha + 2 / alpha**2], b=[0.7, 0.3]) + 0.02)

    truth = -optimize.minimize_scalar(dual, bounds=(0.1, 100)).fun
    assert found.difference.value == pytest.approx(truth, abs=3 * found.difference.se)
    at_the_end = bs.evaluate(log, differs * 1, baseline=0, delta=found.break_even["baseline"].delta)
    assert at_the_end.difference.value == pytest.approx(0, abs=1e-3)


def test_a_trend_cancels_on_an_adaptive_log():
    """One action is favoured early and the other late, while both rates climb."""
    verdicts = []
    steps = np.linspace(0, 1, 6_000)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        chance = 0.1 + 0.85 * steps
        action = (rng.random(6_000) < chance) * 1
        columns = {"action": action, "reward": rng.random(6_000) < 0.1 + 0.4 * steps, "adaptive": True}
        verdicts.append(
            bs.evaluate(bs.Log(**columns, propensity=np.where(action, chance, 1 - chance)), 1, baseline=0).better
        )
    assert verdicts.count(None) >= 35


@pytest.mark.parametrize("per_unit", [True, False])
@pytest.mark.parametrize("clicks", [True, False])
def test_cluster_errors_equal_statsmodels(per_unit, clicks):
    from statsmodels.regression.linear_model import WLS

    rng = np.random.default_rng(0)
    unit = rng.integers(60, size=3_000)
    weight = rng.uniform(0.5, 2, 3_000)
    action = unit % 2 if per_unit else rng.integers(2, size=3_000)
    reward = rng.normal(size=60)[unit] + rng.normal(size=3_000)
    reward = (reward > 0.5) * 1.0 if clicks else reward
    log = bs.Log(action=action, reward=reward, propensity=0.5, unit=unit, weight=weight)
    design = np.column_stack([np.ones(3_000), 1 - action])
    fit = WLS(reward, design, weights=weight).fit(cov_type="cluster", cov_kwds={"groups": unit})
    found = bs.evaluate(log, 1, baseline=0, delta=0)
    assert (found.value, -found.difference.value) == pytest.approx(fit.params)
    assert (found.se, found.difference.se) == pytest.approx(fit.bse, rel=0.03)


def test_copies_of_a_row_in_one_unit_add_nothing_and_a_weight_counts_as_copies():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 1))
    copies = rng.integers(1, 5, 600)
    log = coin_trial(rng, np.column_stack([x, 2 * x]))
    rows = np.repeat(np.arange(600), copies)
    columns = {"action": log.action, "reward": log.reward, "context": x, "full_rewards": np.tile(log.reward, (2, 1)).T}
    weighted = bs.Log(**columns, propensity=0.5, weight=copies)
    repeated = bs.Log(**{name: column[rows] for name, column in columns.items()}, propensity=0.5, unit=rows)
    for options in ({}, {"estimator": "plain"}, {"estimator": "full"}, {"shift": "covariate"}):
        first, second = (bs.evaluate(each, 1, delta=0.1, **options) for each in (weighted, repeated))
        assert first.value == pytest.approx(second.value, abs=0.5 * first.se if "shift" in options else 1e-6)
        assert first.se == pytest.approx(second.se, rel=0.1)
    for name in ("ips", "snips", "dr"):
        assert second.estimators[name].se == pytest.approx(first.estimators[name].se, rel=0.1)
    folds = RewardModels(repeated).folds.of_row
    assert (folds == folds[np.searchsorted(rows, rows)]).all()


def test_a_failed_check_leaves_no_verdict():
    rng = np.random.default_rng(0)
    log = coin_trial(rng, np.tile([0.0, 1.0], (20_000, 1)), context=rng.integers(2, size=(20_000, 1)))
    found = bs.evaluate(log.take((log.action == 0) | (rng.random(20_000) > 0.15)), 1, baseline=0, threshold=0, by="x0")
    assert (found.better, found.break_even, [each.better for each in found.groups]) == (None, {}, [None, None])
    assert found.to_dict()["failed_checks"][0]["name"] == "counts"
    assert "No verdict" in str(found)
    assert "is better" not in str(found)


def test_missing_support_is_found_with_estimated_propensities():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"land": rng.choice(list("xyz"), 6_000, p=[0.5, 0.42, 0.08]), "age": rng.random(6_000)})
    action = np.where(frame["land"] == "z", "a", rng.choice(["a", "b"], 6_000))
    log = bs.Log(context=frame, action=action, reward=rng.random(6_000) < 0.5, propensity="estimate")
    barred, free = bs.evaluate(log, ["always:b", "always:a"], delta=0)
    assert barred.overlap.unsupported == pytest.approx((frame["land"] == "z").mean(), abs=0.005)
    assert barred[0].covers(0.92 * 0.5)
    assert barred[0].covers(0.92 * 0.5 + 0.08)
    assert (free.overlap.unsupported, free.failed_checks) == (0, [])


def test_an_interaction_that_drives_both_the_action_and_the_reward_is_found():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4_000, 10))
    sign = np.sign(x[:, 0] * x[:, 1])
    action = (rng.random(4_000) < 0.5 + 0.3 * sign) * 1
    log = bs.Log(context=x, action=action, reward=sign + rng.normal(size=4_000), propensity="estimate")
    assert np.abs(log.propensity - (0.5 + 0.3 * sign * (2 * action - 1))).mean() < 0.06
    assert np.abs(RewardModels(log).means(1) - sign).mean() < 0.25
    found = bs.evaluate(log, 1, delta=0)
    assert (found[0].covers(0), found.overlap.unsupported) == (True, 0)
    assert bs.evaluate(log, 1, delta=0.1, shift="covariate")[0].covers(KL.solve([-1, 1], None, 0.1).value)


def test_the_covariate_bound_allows_for_what_the_model_cannot_learn():
    rng = np.random.default_rng(0)
    x = rng.random((3_000, 1))
    means = 0.3 * np.sin(10_000 * x)
    log = coin_trial(rng, np.tile(means, 2), context=x)
    truth = KL.solve(means[:, 0], None, 0.2).value
    (found,) = bs.evaluate(log, 1, delta=0.2, shift="covariate")
    assert found.lower < truth < found.value - 2 * found.se


def test_actions_are_compared_where_both_were_on_offer():
    rng = np.random.default_rng(0)
    keen = rng.random(6_000) < 0.4
    action = np.where(keen, 1, rng.integers(2, size=6_000))
    available = np.column_stack([~keen, np.ones(6_000, bool)])
    log = bs.Log(action=action, reward=rng.random(6_000) < 0.2 + 0.6 * keen, propensity="uniform", available=available)
    found = bs.evaluate(log, 0, baseline=1)
    assert (found.value, found.better, found.failed_checks) == (None, None, [])
    assert found.difference.covers(0)
    assert found.difference.width < 0.07
    assert found.where_available.covers(0.2)
    assert "not available" in found.warnings[0]
    assert bs.evaluate(log, "uniform", delta=0).value == pytest.approx(log.reward.mean())


@pytest.fixture(scope="module")
def shop():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"land": rng.choice(["no", "se", None], 6_000), "age": rng.uniform(18, 80, 6_000)})
    frame["action"] = rng.choice(["call", "none"], 6_000)
    frame["propensity"] = 0.5
    called = frame["action"] == "call"
    frame["sales"] = rng.normal(5, 1, 6_000) + called * np.where(frame["land"] == "se", -0.5, 1.0)
    frame["complaint"] = np.where(rng.random(6_000) < 0.1, np.nan, rng.random(6_000) < 0.05 + 0.1 * called)
    return frame


@pytest.mark.parametrize("shift", ["joint", "covariate"])
def test_groups_guardrails_costs_and_the_status_quo(shop, shift):
    options = {"reward": "sales", "context": "all", "by": "land", "guardrail": "complaint", "shift": shift}
    found = bs.evaluate(shop, "call", baseline="logged", action_costs={"call": 0.2}, **options)
    net = shop["sales"] - 0.2 * (shop["action"] == "call")
    calls = shop["action"] == "call"
    error = 1e-9 if shift == "joint" else 0.02
    assert found.difference.value == pytest.approx(net[calls].mean() - net.mean(), abs=error)
    assert [(each.name, each.better) for each in found.groups] == [("no", True), ("se", False), (None, True)]
    assert found.groups[1].value == pytest.approx(net[calls & (shop["land"] == "se")].mean(), abs=error)
    (guardrail,) = found.guardrails
    assert guardrail.value == pytest.approx(shop["complaint"][calls].mean(), abs=error)
    assert guardrail.baseline.value == pytest.approx(shop["complaint"].mean(), abs=error)
    assert (found.settings["context"], found.failed_checks) == ("land, age", [])
    assert "mean sales net of action costs" in str(found)
    assert pickle.loads(pickle.dumps(found)).to_dict() == found.to_dict()


def test_a_number_is_grouped_by_its_quartiles_and_results_fit_a_screen(shop):
    assert [each.rows for each in bs.evaluate(shop, "call", reward="sales", by="age").groups] == [1_500] * 4
    for policy in ("call", ["always:call", "always:none", "uniform"]):
        found = bs.evaluate(shop, policy, reward="sales", baseline="logged", context="age")
        assert len(str(found).splitlines()) <= 24
        assert "Doubly robust" in found.to_html()
    with pytest.raises(bs.InputError, match="fewer values"):
        bs.evaluate(shop.assign(id=[f"u{row % 300}" for row in range(6_000)]), "call", reward="sales", by="id")


def test_a_saved_tree_keeps_its_costs_and_knows_its_log(shop):
    first, second = (bs.read_log(part, reward="sales", context="land,age") for part in (shop[:3_000], shop[3_000:]))
    tree = bs.learn_tree(first, action_costs={"call": 0.2}, delta=0, depth=1).tree
    assert (
        bs.evaluate(second, tree).value
        == bs.evaluate(second, tree.predict(shop[3_000:]), action_costs={"call": 0.2}).value
    )
    assert bs.evaluate(second, tree, action_costs={}).value > bs.evaluate(second, tree).value
    for log in (first, bs.read_log(shop, reward="sales")):
        with pytest.raises(bs.InputError, match="held-out"):
            bs.evaluate(log, tree)


def test_advice_on_a_far_population_agrees_with_itself():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2_000, 1))
    log = bs.Log(context=x, action=rng.integers(2, size=2_000), reward=rng.random(2_000) < 0.2, propensity=0.5)
    text = str(bs.evaluate(log, 1, population=rng.normal(1.2, 0.5, (500, 1))))
    assert "Allowing only for the new population's mix of contexts" in text
    assert "--delta" not in text
    assert "--across" in text
    assert "so large" not in text


def test_rare_extremes_of_other_actions_widen_a_small_sample():
    covered = []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        cost = rng.normal(size=700) + (rng.random(700) < 0.01) * rng.normal(20, 5, 700)
        covered.append(
            bs.evaluate(bs.Log(action=rng.integers(5, size=700), cost=cost, propensity=0.2), 0, delta=0)[0].covers(0.2)
        )
    assert np.mean(covered) > 0.92


@pytest.mark.parametrize("propensity", [0.5, "estimate"])
def test_groups_that_were_formed_after_the_action_get_no_verdict(propensity):
    rng = np.random.default_rng(0)
    keen = rng.random(8_000)
    mailed = rng.random(8_000) < 0.5
    table = {
        "action": mailed * 1,
        "reward": 10 * keen + mailed,
        "keen": keen > 0.5,
        "visited": keen > 0.7 - 0.3 * mailed,
    }
    log = bs.read_log(table, propensity=propensity, context="none")
    before, after = (bs.evaluate(log, 1, baseline=0, delta=0, by=by) for by in ("keen", "visited"))
    assert (before.failed_group_check, [each.better for each in before.groups]) == (None, [True, True])
    assert (after.better, [each.better for each in after.groups]) == (True, [None, None])
    assert after.to_dict()["failed_group_check"]["columns"] == ["visited"]
    assert "visited predicts the action" in after.warnings[0]
    assert "withheld" in str(after)
    assert "A figure is n/a where" in str(after)


@pytest.mark.parametrize("outcome", ["reward", "cost"])
def test_the_headline_gives_the_new_population_its_own_verdict(outcome):
    rng = np.random.default_rng(0)
    x = rng.random((3_000, 1))
    action = rng.integers(2, size=3_000)
    reward = action * np.where(x[:, 0] < 0.75, 1, -1) + rng.normal(0, 0.5, 3_000)
    log = bs.Log(context=x, action=action, propensity=0.5, **{outcome: reward if outcome == "reward" else -reward})
    asked = {"baseline": 0, "delta": 0, "population": rng.uniform(0.75, 1, (500, 1))}
    found = bs.evaluate(log, 1, **asked)
    assert (found.better, found.population.better) == (True, False)
    here, _, there, mean = found.document().verdict
    assert here == "always:1 is better than always:0 in the logged population."
    assert there.startswith("In the new population, it is worse")
    assert f"the mean {outcome} of always:1 there is" in mean
    several = bs.evaluate(log, ["always:1", "uniform"], **asked)
    assert several.document().verdict[1].startswith("Surely worse than always:0 in the new population")


def test_a_bound_that_is_given_at_one_radius_is_given_at_every_smaller_one():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        action = rng.integers(2, size=400)
        log = bs.Log(action=action, reward=action + rng.standard_t(5, 400), propensity=0.5)
        found = bs.evaluate(log, 1, baseline=0, delta=[0, 1e-8, 1e-6, 1e-4, 1e-3, 0.01, 0.1])
        for figures in (found.values, found.differences):
            given = [each.lower is not None for each in figures]
            assert given == sorted(given, reverse=True)
            assert not given[1] or figures[1].lower == pytest.approx(figures[0].lower, abs=0.005)


def test_learn_and_evaluate_both_judge_a_baseline_where_it_was_on_offer():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3_000)
    offered = rng.random(3_000) < 0.7
    called = offered & (rng.random(3_000) < 0.5)
    log = bs.Log(
        context={"x": x},
        action=np.where(called, "call", "none"),
        reward=called * (x - 0.5) + rng.normal(size=3_000),
        propensity=np.where(offered, 0.5, 1),
        available=np.column_stack([offered, np.ones(3_000, bool)]),
        metrics={"complained": called * 1.0},
    )
    learned = bs.learn_tree(log, baseline="always:call", depth=0, delta=0, guardrail="complained")
    several = bs.evaluate(log, ["always:none", "uniform"], baseline="always:call", delta=0)
    assert learned.better is several[0].better is True
    assert learned.difference.covers(several[0].difference.value)
    assert learned.where_available.rows == learned.guardrails[0].rows == offered.sum()
    assert learned.guardrails[0].difference.value == pytest.approx(-1)
    scope = f"on the {offered.mean():.0%} of rows where the actions were available"
    assert scope in " ".join(learned.document().verdict)
    assert scope in several.document().verdict[0]
    assert scope in several.document().sections[0].notes[0]
