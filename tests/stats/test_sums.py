import numpy as np
import pytest
from scipy import stats

from banditsim.interval import Interval
from banditsim.stats.intervals import confidence_bounds, mean_interval, relative_difference, student_quantile
from banditsim.stats.overlap import weights_stray
from banditsim.stats.sums import Sums


def test_merged_sums_equal_the_formulas_on_all_rows():
    rng = np.random.default_rng(0)
    y, w = 1e6 + rng.exponential(size=(50, 2, 3)), rng.random((50, 2, 3))
    merged = Sums.of(y[:20], w[:20]) + Sums.of(y[20:], w[20:])
    mean, rows = np.average(y, 0, w), w.sum(0) ** 2 / (w**2).sum(0)
    errors = w * (y - mean) / w.sum(0)
    variance = (errors**2).sum(0) * rows / (rows - 1)
    for sums, sign in ((merged, 1), (-merged, -1)):
        np.testing.assert_allclose(sums.mean, sign * mean, rtol=1e-12)
        np.testing.assert_allclose(sums.variance, variance, rtol=1e-7)
        np.testing.assert_allclose(sums.skewness, sign * (errors**3).sum(0) / variance**1.5, rtol=1e-6)
        np.testing.assert_allclose(sums.df, rows - 1)
    assert merged[1, 2].mean == merged.mean[1, 2]


def test_the_lift_covers_and_agrees_with_the_difference():
    rng, covered = np.random.default_rng(4), 0
    for _ in range(2000):
        old, new = Sums.of(rng.normal(2, 3, 100)), Sums.of(rng.normal(3, 3, 100))
        difference = Interval.wald(float(new.mean - old.mean), float(np.sqrt(old.variance + new.variance)), 0.95)
        lift = relative_difference(difference, float(old.mean), float(old.variance), -float(old.variance))
        assert (lift.lower > 0) == (difference.lower > 0)
        covered += lift.covers(0.5)
    assert 0.935 < covered / 2000 < 0.965


def test_without_corrections_it_is_students_interval():
    y = np.random.default_rng(1).normal(size=7)
    assert confidence_bounds(Sums.of(y), skew=False) == pytest.approx(stats.t.interval(0.95, 6, y.mean(), stats.sem(y)))


@pytest.mark.parametrize("df", [1, 2, 5.5, 999, 1000, 1e6])
def test_students_quantiles_are_exact(df):
    assert student_quantile(0.95, df) == pytest.approx(stats.t.ppf(0.975, df), rel=1e-8)


def test_cluster_errors_equal_statsmodels():
    from statsmodels.regression.linear_model import WLS

    rng = np.random.default_rng(2)
    units = rng.integers(12, size=300)
    y, w = rng.normal(size=12)[units] + rng.normal(size=300), rng.random(300)
    fit = WLS(y, np.ones(300), weights=w).fit(cov_type="cluster", cov_kwds={"groups": units})
    assert Sums.of(y, w, units).se == pytest.approx(fit.bse[0])


def test_the_corrections_mend_skewed_and_rare_outcomes():
    rng = np.random.default_rng(3)
    for draws, truth, bounds in (
        (rng.lognormal(size=(60, 4000)), np.exp(0.5), (-np.inf, np.inf)),
        (rng.random((200, 4000)) < 0.01, 0.01, (0, 1)),
    ):
        moments = Sums.of(draws)
        plain = confidence_bounds(moments, skew=False, pseudo_rows=False)
        mended = confidence_bounds(moments, bounds=bounds)
        before, after = (np.mean((lower <= truth) & (truth <= upper)) for lower, upper in (plain, mended))
        assert before < 0.92 < after


def test_one_row_gives_no_bounds():
    assert mean_interval(Sums.of([3.0])).to_dict() == {"value": 3, "se": None, "lower": None, "upper": None}


def test_overlap_forgives_chance_and_rounding():
    means, errors = np.array([[0.85, 1.01, 0.9, 1.2], [0.05, 1e-4, 0.01, 0.01]])
    assert weights_stray(means, errors).tolist() == [False, False, True, True]
