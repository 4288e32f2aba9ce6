"""Checkpoints that version 2 wrote, with the means that it gave then, and after twenty more rewards."""

import json
from pathlib import Path

import numpy as np
import pytest
from river import linear_model, optim

import banditsim as bs
from tests.driving import Average

STORED = Path(__file__).parent.parent / "stored"
EXPECTED = json.loads((STORED / "models-v2.json").read_text())


def _load(name):
    code = {"own": Average, "river": linear_model.LinearRegression(l2=1.0, optimizer=optim.SGD(1e-4))}
    agent = {"agent": bs.Thompson(model=code[name], half_life=None)} if name in code else {}
    return bs.Experiment.load(STORED / f"model-{name}-v2.npz", **agent)


def _means(live, name):
    return np.array([live.means(context) for context in EXPECTED[name]["contexts"]])


def _true_means(name, actions):
    """Of the world that the checkpoints were made in."""
    ages, shops = np.array([[row["age"], int(row["shop"].split()[1])] for row in EXPECTED[name]["contexts"]]).T
    return np.outer((ages - 50) / 20, np.arange(actions) % 3 - 1) + np.sin(shops[:, None] + np.arange(actions))


def _go_on(live, name):
    for context, action, reward in EXPECTED[name]["later"]:
        live.observe(live.decide(context, available=[action]).id, reward)
    return live


@pytest.mark.parametrize("name", ["flexible", "river", "own"])
def test_a_model_goes_on_as_it_would_have(name):
    live = _load(name)
    assert _means(live, name) == pytest.approx(np.array(EXPECTED[name]["means"]), abs=1e-5)
    assert _means(_go_on(live, name), name) == pytest.approx(np.array(EXPECTED[name]["later_means"]), abs=1e-4)


@pytest.mark.parametrize("name", ["shops", "catalogue"])
def test_coefficients_that_become_effects_are_kept(name):
    live, later = _load(name), np.array(EXPECTED[name]["later_means"])
    assert _means(live, name) == pytest.approx(np.array(EXPECTED[name]["means"]), abs=1e-9)
    truth = _true_means(name, later.shape[1])
    assert np.abs(_means(_go_on(live, name), name) - truth).mean() < 1.1 * np.abs(later - truth).mean()


def test_the_flexible_model_of_a_catalogue_is_fitted_again_to_the_rows_that_it_kept():
    name = "flexible-catalogue"
    live, later = _go_on(_load(name), name), np.array(EXPECTED[name]["later_means"])
    assert live.policy.kind == "boosted-candidates"
    assert np.corrcoef(_means(live, name).ravel(), later.ravel())[0, 1] > 0.9
