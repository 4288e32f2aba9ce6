import numpy as np
import pytest
from scipy import stats

from banditsim.stats.intervals import confidence_bounds, mean_interval, student_quantile
from banditsim.stats.moments import POWER_SUMS, Moments
from banditsim.stats.overlap import weights_stray


def test_sums_and_rows_agree_for_any_shape():
    rng = np.random.default_rng(0)
    y, w = rng.exponential(size=(50, 2, 3)), rng.random((50, 2, 3))
    sums = [(w ** name.count("w") * (y - 7) ** name.count("y")).sum(axis=0) for name in POWER_SUMS]
    a, b = Moments.from_sums(sums, origin=7), Moments.from_rows(y, w)
    for field in ("mean", "variance", "skewness", "df"):
        np.testing.assert_allclose(getattr(a, field), getattr(b, field), rtol=1e-7)


def test_without_corrections_it_is_students_interval():
    y = np.random.default_rng(1).normal(size=7)
    assert confidence_bounds(Moments.from_rows(y), skew=False) == pytest.approx(
        stats.t.interval(0.95, 6, y.mean(), stats.sem(y))
    )


@pytest.mark.parametrize("df", [1, 2, 5.5, 999, 1000, 1e6])
def test_students_quantiles_are_exact(df):
    assert student_quantile(0.95, df) == pytest.approx(stats.t.ppf(0.975, df), rel=1e-8)


def test_cluster_errors_equal_statsmodels():
    from statsmodels.regression.linear_model import WLS

    rng = np.random.default_rng(2)
    units = rng.integers(12, size=300)
    y, w = rng.normal(size=12)[units] + rng.normal(size=300), rng.random(300)
    fit = WLS(y, np.ones(300), weights=w).fit(cov_type="cluster", cov_kwds={"groups": units})
    assert Moments.from_rows(y, w, units).se == pytest.approx(fit.bse[0])


def test_the_corrections_mend_skewed_and_rare_outcomes():
    rng = np.random.default_rng(3)
    for draws, truth, bounds in (
        (rng.lognormal(size=(60, 4000)), np.exp(0.5), (-np.inf, np.inf)),
        (rng.random((200, 4000)) < 0.01, 0.01, (0, 1)),
    ):
        moments = Moments.from_rows(draws)
        plain = confidence_bounds(moments, skew=False, pseudo_rows=False)
        mended = confidence_bounds(moments, bounds=bounds)
        before, after = (np.mean((lower <= truth) & (truth <= upper)) for lower, upper in (plain, mended))
        assert before < 0.92 < after


def test_one_row_gives_no_bounds():
    assert mean_interval(Moments.from_rows([3.0])).to_dict() == {"value": 3, "se": None, "lower": None, "upper": None}


def test_overlap_forgives_chance_and_rounding():
    means, errors = np.array([[0.85, 1.01, 0.9, 1.2], [0.05, 1e-4, 0.01, 0.01]])
    assert weights_stray(means, errors).tolist() == [False, False, True, True]
