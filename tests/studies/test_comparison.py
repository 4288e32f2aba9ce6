from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import banditsim as bs
from banditsim.studies import metrics
from banditsim.studies.comparison import Group, regret_ratios

COSINE = bs.worlds.Cosine()
CAREFUL, WASTEFUL = (bs.EpsilonGreedy(epsilon=epsilon) for epsilon in (0.05, 0.6))
SIZE = {"steps": 200, "replications": 12}


def test_the_answer_comes_first_and_agents_are_named_by_what_differs():
    result = bs.replicate(COSINE, grid={"agent": [WASTEFUL, CAREFUL], "batch": [5]}, **SIZE)
    regret = result.runs.pivot(index="replication", columns="agent", values="regret")
    wasteful, careful = regret["EpsilonGreedy epsilon=0.6"], regret["EpsilonGreedy epsilon=0.05"]
    low, high = stats.ttest_rel(wasteful, careful).confidence_interval()
    answer = result.document().verdict[0]
    assert answer.startswith(f"EpsilonGreedy epsilon=0.05 lost least, {1 - careful.mean() / wasteful.mean():.0%} below")
    assert f"({low:.1f} to {high:.1f})" in result.document().verdict[1]

    reference, other = result.document().charts()[0].lines
    assert reference.lower is None and reference.y[-1] == pytest.approx(wasteful.mean())
    assert (other.lower[-1], other.upper[-1]) == pytest.approx((wasteful.mean() - high, wasteful.mean() - low))
    axes = Figure().subplots()
    assert result.plot(ax=axes) is axes.figure and len(axes.lines) == 2


def test_each_world_has_its_own_panel_and_ranking():
    worlds = [bs.worlds.Linear(actions=actions) for actions in (2, 3, 4, 5)]
    result = bs.replicate(grid={"world": worlds, "agent": {"wasteful": WASTEFUL, "careful": CAREFUL}}, **SIZE)
    regret = result.runs.pivot_table(index="world", columns="agent", values="regret")
    ratio, document = stats.gmean(regret.careful / regret.wasteful), result.document()
    assert document.verdict[0].startswith("careful lost least in 4 of 4 worlds.")
    assert f"relative to wasteful, as a geometric mean, is {ratio:.2f}"[:-1] in document.verdict[1]
    assert document.charts()[0].values == pytest.approx([ratio])
    assert [chart.title for chart in document.charts()[1:5]] == [f"Regret: linear actions={n}" for n in (2, 3, 4, 5)]
    assert [row[-1] for row in document.sections[0].grid.rows] == ["careful"] * 4


@pytest.mark.parametrize("grid", [{"world": [COSINE, bs.worlds.Linear()]}, {"steps": [100, 200]}])
def test_regret_is_not_ranked_across_worlds_or_lengths(grid):
    assert "lost least" not in str(bs.replicate(COSINE, grid=grid, **SIZE))


def test_runs_that_stop_are_ranked_by_their_length():
    result = bs.replicate(COSINE, steps=2_000, replications=10, grid={"stop_above": [3.1, 2.0]})
    assert result.document().verdict[0].startswith("stop_above 2.0 stopped soonest")


def test_a_run_that_nothing_can_stop_is_not_ranked_by_its_length():
    cases = {"watched": {"stop_above": 2.0}, "wasteful": {"agent": WASTEFUL}, "careful": {"agent": CAREFUL}}
    result = bs.replicate(COSINE, cases=cases, **SIZE)
    assert result.document().verdict[0].startswith("careful lost least") and "stopped soonest" not in str(result)
    assert set(result.compare().against) == {"watched"}


def member(regrets):
    known = {"final": {"regret": regrets}, "run": {"regret": metrics.mean(regrets)}}
    return SimpleNamespace(**known, config=SimpleNamespace(level=0.95), setting=SimpleNamespace(labels={"agent": "a"}))


def test_the_interval_of_the_overall_ratio_covers():
    rng, means, held = np.random.default_rng(0), np.array([[10, 5], [200, 400], [3, 1.5]]), []
    for _ in range(1_000):
        runs = means[..., None] * rng.gamma(20, 1 / 20, (3, 2, 10)) * rng.gamma(20, 1 / 20, 10)
        held.append(
            regret_ratios([Group("", "agent", list(map(member, pair))) for pair in runs])["a"].covers(0.5 ** (1 / 3))
        )
    assert np.mean(held) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize("count", [2, 6])
def test_equals_are_seldom_told_apart(count):
    rng, clear = np.random.default_rng(0), []
    for _ in range(1_000):
        runs = rng.normal(size=8) + rng.normal(size=(count, 8))
        clear.append(Group("", "agent", list(map(member, runs))).ranking("regret").clear)
    assert np.mean(clear) < 0.05 + 2 * 0.007
    assert count > 2 or np.mean(clear) > 0.05 - 2 * 0.007
