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
    target, folds = np.abs(design[:, 77]), Folds.split(1000)
    model = pickle.loads(pickle.dumps(fit_in_folds(design, target, folds, np.arange(1000))[0]))
    assert (model(design) - target)[folds.of_row == 0].std() < 0.3 * target.std()
