import pickle

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV

from banditsim.stats.crossfit import Folds, fit_in_folds
from banditsim.stats.predictors import ridge


@pytest.mark.parametrize(("rows", "columns"), [(200, 5), (20, 50)])
def test_the_ridge_is_scikit_learns(rows, columns):
    rng = np.random.default_rng(0)
    design = 100 + rng.normal(size=(rows, columns))
    target = design[:, 0] + rng.normal(size=rows)
    theirs = RidgeCV(alphas=np.logspace(-1, 4, 6)).fit(design, target)
    np.testing.assert_allclose(ridge(design, target, np.ones(rows))(design), theirs.predict(design))


def test_a_curve_is_found_among_many_columns_and_the_model_pickles():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(1000, 100))
    target = np.abs(design[:, 77])
    folds = Folds.split(1000)
    model = pickle.loads(pickle.dumps(fit_in_folds(design, target, folds, np.arange(1000))[0]))
    assert (model(design) - target)[folds.of_row == 0].std() < 0.3 * target.std()


def test_trees_find_a_corner_that_no_product_describes():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(4000, 10))
    mean = 2.0 * ((design[:, 0] > 0.5) & (design[:, 3] < 0) & (design[:, 7] > -0.5))
    folds = Folds.split(4000)
    model = fit_in_folds(design, mean + rng.normal(size=4000), folds)[0]
    assert (model(design) - mean)[folds.of_row == 0].std() < 0.5 * mean.std()


def test_a_few_rows_give_the_mean_and_classes_their_shares():
    design = np.arange(5.0)[:, None]
    folds = Folds.split(5)
    seen = folds.training(0)
    assert fit_in_folds(design, design[:, 0], folds)[0](design) == pytest.approx(np.full(5, seen.mean()))
    shares = fit_in_folds(design, np.arange(5), folds, classes=5)[0](design)
    assert shares[0] == pytest.approx(np.bincount(seen, minlength=5) / 4)


@pytest.mark.parametrize("forward", [False, True])
def test_a_unit_stays_in_one_fold(forward):
    units = np.random.default_rng(0).integers(100, size=1000) * 3
    folds = Folds.split(1000, forward=forward, units=units)
    assert len({*zip(units, folds.of_row, folds.aside, strict=True)}) == len({*units})
    assert len({*folds.of_row}) >= 5


@pytest.mark.parametrize("cuts", [(0.3, -0.3), (0.9, 0.5), (0.0, 0.0, 0.0), (0.5, -0.4, 0.2)])
def test_the_thresholds_of_a_sharp_interaction_are_found_wherever_they_lie(cuts):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8_000, 10))
    chance = 0.2 + 0.6 * ((x[:, 3 : 3 + len(cuts)] > cuts).sum(axis=1) % 2)
    model = fit_in_folds(x[:4_000], (rng.random(4_000) < chance[:4_000]) * 1, Folds.split(4_000), classes=2)[0]
    assert np.mean(np.square(model(x[4_000:])[:, 1] - chance[4_000:])) < 0.05 * chance.var()
