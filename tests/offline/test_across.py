"""`across`: what a new site or period would reach, and the tree for that."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import banditsim as bs
from banditsim.stats.random_effects import RandomEffects


def sites(groups, *, rows=300, levels=0.0, effects=0.0, seed=0, outcome="reward"):
    """The bold action gains 0.3 on average, and is three times as noisy."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(groups), rows)
    bold = rng.integers(2, size=len(site))
    means = rng.normal(0, levels, groups)[site] + bold * rng.normal(0.3, effects, groups)[site]
    values = rng.normal(means, 0.5 + bold) * (1 if outcome == "reward" else -1)
    table = {"site": site, "x": rng.random(len(site)), "action": np.where(bold, "bold", "safe"), outcome: values}
    return pd.DataFrame(table).assign(propensity=0.5)


def test_with_no_noise_the_bound_is_students():
    values = np.random.default_rng(0).normal(size=9)
    expected = values.mean() - stats.t.ppf(0.95, 8) * values.std(ddof=1) * np.sqrt(1 + 1 / 9)
    assert RandomEffects(values, np.zeros(9)).lower_bound(0.95) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("groups", "spread"), [(6, 1.0), (15, 0.7), (40, 3.0)])
def test_the_bound_holds_for_a_new_group_at_its_level(groups, spread):
    rng = np.random.default_rng(groups)
    variances = rng.lognormal(0, 0.5, groups)
    estimates = rng.normal(0, np.sqrt(spread**2 + variances), (200, groups))
    bounds = [RandomEffects(each, variances).lower_bound(0.9) for each in estimates]
    assert stats.norm.sf(bounds, scale=spread).mean() == pytest.approx(0.9, abs=0.03)


def test_the_radius_is_where_the_robust_value_meets_the_bound():
    found = bs.evaluate(sites(40, levels=0.4, effects=0.3), "bold", baseline="safe", across="site")
    across = found.across
    assert (across.column, across.groups, across.differ) == ("site", 40, True)
    assert across.value == pytest.approx(0.3 - 1.645 * 0.5, abs=0.2)
    assert across.difference == pytest.approx(0.3 - 1.645 * 0.3, abs=0.15)
    assert found.at(across.delta).value == pytest.approx(across.value, abs=1e-3)
    assert "It could be worse than always:safe there" in str(found)
    chart = found.document().charts()[0]
    assert (len(chart.labels), chart.marks) == (40, {"bound for a new site": across.value})
    assert "bound for a new site" in found.to_html()


def test_costs_get_an_upper_bound():
    rewards, costs = (
        bs.evaluate(sites(10, levels=0.4, outcome=name), "bold", baseline="safe", across="site", **{name: name}).across
        for name in ("reward", "cost")
    )
    assert (costs.value, costs.difference, costs.delta) == (-rewards.value, -rewards.difference, rewards.delta)


def test_groups_that_do_not_differ_need_hardly_any_radius():
    across = bs.evaluate(sites(20), "bold", across="site").across
    assert (across.differ, across.difference) == (False, None)
    assert across.delta < 0.01


def test_too_few_groups_are_refused_by_name():
    for command in (
        lambda table: bs.evaluate(table, "bold", across="site"),
        lambda table: bs.learn_tree(table, across="site", context="x"),
    ):
        with pytest.raises(bs.InputError, match=r"at least 4 groups .* 'site' has only 3 \(0, 1, 2\)"):
            command(sites(3))


@pytest.mark.parametrize(
    ("days", "kind", "first"),
    [(3_000, "year", "2021"), (700, "quarter", "2021-01"), (70, "week", "2021-03-01"), (9, "day", "2021-03-03")],
)
def test_times_are_cut_into_periods_of_the_calendar(tmp_path, days, kind, first):
    table = sites(4)
    table["when"] = pd.Timestamp("2021-03-03") + pd.to_timedelta(np.arange(1_200) * days // 1_200, "D")
    table.to_csv(tmp_path / "log.csv", index=False)
    for source in (table, tmp_path / "log.csv"):
        across = bs.evaluate(source, "bold", across="when", context="all").across
        assert (across.kind, across.by_group[0].name) == (kind, first)
        assert sum(each.rows for each in across.by_group) == 1_200


def test_times_that_are_plain_numbers_are_cut_into_equal_periods():
    across = bs.evaluate(sites(4).assign(second=np.arange(1_200) * 7.5), "bold", across="second").across
    assert (across.kind, [each.rows for each in across.by_group]) == ("period", [100] * 12)


def test_where_the_bold_action_fails_in_some_sites_the_tree_is_the_safe_one():
    learned = bs.learn_tree(sites(24, effects=0.6), across="site", context="all")
    trade_off = learned.to_dict()["trade_off"]
    assert (str(learned.tree), trade_off["plain"]["rules"], trade_off["kept"]) == (
        "choose safe",
        "choose bold",
        "robust",
    )
    assert trade_off["gain_in_worst_groups"] == pytest.approx(1.4 * 0.6 - 0.3, abs=0.3)
    assert trade_off["loss_on_average"] == pytest.approx(0.3, abs=0.25)
    assert learned.delta == learned.across.delta > 0.05
    assert learned.settings["context"] == "x"
    assert "in the worst fifth of groups" in " ".join(str(learned).split())


def test_where_sites_differ_only_in_their_level_the_plain_tree_is_kept():
    learned = bs.learn_tree(sites(24, levels=0.8), across="site", context="x")
    assert (str(learned.tree), learned.trade_off.robust.rules) == ("choose bold", "choose safe")
    assert learned.trade_off.gain_in_worst_groups == pytest.approx(-0.3, abs=0.1)


def test_whole_groups_are_held_out():
    """Each site has its own range of x and its own best action, which says nothing about a new site."""
    table = sites(20, rows=200)
    likes_bold = np.random.default_rng(1).choice([-1, 1], 20)[table.site]
    table["x"] += table.site
    table["reward"] = table.reward / 4 + likes_bold * np.where(table.action == "bold", 0.5, -0.5)
    by_rows, by_sites = (bs.learn_tree(table, context="x", delta=0, across=across) for across in (None, "site"))
    assert by_rows.gain_mean.lower > 0.1 > by_sites.gain_mean.value


def test_the_survey_across_years(cli, public_data):
    log = public_data / "logs/gss_welfare.csv"
    asked = ["--action", "wording", "--reward", "too_much", "--across", "year", "--json"]
    across = cli("evaluate", log, *asked, "--policy", "always:welfare", "--baseline", "always:assistance").json[
        "across"
    ]
    assert across["groups"] == 16
    assert (across["value"], across["difference"], across["delta"]) == pytest.approx((0.28, 0.238, 0.048), abs=0.015)
    learned = cli("learn", log, *asked, "--context", "partyid,polviews", "--depth", 1).json
    assert learned["delta"] == learned["across"]["delta"] == pytest.approx(across["delta"], rel=0.1)


def test_groups_of_a_few_rows_do_not_seem_to_differ():
    found = [bs.evaluate(sites(400, rows=4, seed=seed), "bold", across="site").history.values for seed in range(3)]
    assert min(each.p_value for each in found) > 0.01


def test_an_outcome_that_never_varied_gives_no_bound():
    with pytest.raises(bs.InputError, match="always:bold has the same outcome"):
        bs.evaluate(sites(8).rename(columns={"reward": "cost"}).assign(cost=0), "bold", across="site", cost="cost")


def test_a_bound_below_every_logged_outcome_has_no_radius():
    table = sites(4)
    table["reward"] += 100 * table.site
    found = bs.evaluate(table, "bold", across="site")
    assert (found.across.value < table.reward.min(), found.across.delta) == (True, None)
    assert "No radius of the joint ball" in str(found)
    with pytest.raises(bs.InputError, match=r"no radius of the joint ball .* Give --delta\.$"):
        bs.learn_tree(table, across="site", context="x")


def test_rows_with_no_group_are_counted():
    table = sites(8)
    found = bs.evaluate(table.assign(site=table.site.where(table.site > 0)), "bold", across="site")
    assert (found.across.groups, found.warnings[0][:22]) == (7, "300 rows have no site,")


@pytest.mark.parametrize(("truth", "limits"), [(stats.beta(3, 90), (0, 1)), (stats.gamma(4, 10), (10, np.inf))])
def test_values_near_a_limit_get_the_quantile_of_a_skewed_distribution(truth, limits):
    values = truth.ppf((np.arange(500) + 0.5) / 500)
    bound = RandomEffects(values, np.zeros(500)).lower_bound(0.95, limits)
    assert truth.sf(bound) == pytest.approx(0.95, abs=0.005)


def test_a_low_rate_keeps_a_bound_above_zero():
    table = sites(40, rows=2_000)
    rng = np.random.default_rng(0)
    table["reward"] = rng.random(len(table)) < rng.lognormal(np.log(0.03), 0.6, 40)[table.site]
    assert bs.evaluate(table, "bold", across="site").across.value == pytest.approx(
        0.03 / np.exp(1.645 * 0.6), abs=0.005
    )
