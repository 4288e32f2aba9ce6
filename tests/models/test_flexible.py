import json
import threading
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import banditsim as bs
from banditsim.data.context import as_context
from banditsim.data.features import Feature
from banditsim.models.flexible import gaussian, refit, trees
from banditsim.models.flexible import model as flexible
from banditsim.models.flexible.inputs import input_table
from banditsim.policies.boosted import KERNEL, TREES
from tests.models.ports import model_for, predict, teach

FLEXIBLE = bs.UCB(model="flexible")


def _rings(count, seed=0):
    """Three classes that no line separates."""
    rng = np.random.default_rng(seed)
    rows = rng.uniform(-1, 1, (count, 2))
    return rows, np.digitize(np.square(rows).sum(axis=1), [0.4, 0.85])


def _uniform_log(kind, count=300):
    (rows, labels), rng = _rings(count), np.random.default_rng(1)
    actions, noise = rng.integers(3, size=count), 0.1 * rng.normal(size=count)
    rewards = {
        "exclusive": 1.0 * (actions == labels),
        "separate": np.sin(4 * rows[:, 0] + 2 * actions) + noise,
        "together": np.sin(4 * rows[:, 0]) + 0.1 * actions + noise,
    }
    return rows, actions, rewards[kind]


def _fitted(kind, count=300):
    """A model that has just been fitted to all its rows, and has learnt none since."""
    rows, actions, rewards = _uniform_log(kind, count)
    model, kept = model_for("flexible", rows, 3), np.column_stack([actions, rewards, np.ones((count, 4)), rows])
    model._adopt(fit := refit.fit(kept, np.array([False, False]), actions=3))
    return model, fit, rows, actions, (rewards - rewards.min()) / np.ptp(rewards)


def _members(model, rows, member):
    return np.array([(predict(model, row), model.flexible.ensemble.members[member].copy())[1] for row in rows])


def _covariance(points, actions, others, other_actions, correlation):
    distance = cdist(points, others)
    return (1 + 2 * distance) / (1 + distance) ** 2 * np.where(actions[:, None] == other_actions, 1, correlation)


@pytest.mark.parametrize(
    ("kind", "outputs", "exclusive"), [("exclusive", 3, 1), ("separate", 3, 0), ("together", 1, 0)]
)
def test_compiled_trees_predict_what_lightgbm_does(monkeypatch, kind, outputs, exclusive):
    boosters, read = [], trees.tree_arrays
    monkeypatch.setattr(trees, "tree_arrays", lambda booster: boosters.append(booster) or read(booster))
    model, probes = _fitted(kind)[0], 1.5 * _rings(200, seed=2)[0]
    probes[::7, 0] = np.nan
    ensemble = model.flexible.ensemble
    assert (ensemble.outputs, ensemble.exclusive) == (outputs, exclusive)
    table = input_table(ensemble.inputs, probes)
    tables = [np.hstack([table, np.tile(row, (200, 1))]) for row in ensemble.action_inputs[: 4 - outputs]]
    sums = np.column_stack([boosters[0].predict(each, raw_score=True) for each in tables])
    expected = np.exp(sums) / np.exp(sums).sum(axis=1, keepdims=True) if exclusive else sums + ensemble.base
    assert _members(model, probes, TREES) == pytest.approx(expected)


def test_trees_with_no_split_are_read():
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(np.eye(3), np.array([1, 2, 6.0])), 2)
    arrays = trees.tree_arrays(booster)
    assert arrays["leaves"][~arrays["roots"]].sum() == pytest.approx(3)


def test_the_kernel_is_a_batch_regression_and_stays_near_one_as_it_learns():
    model, fit, rows, actions, targets = _fitted("separate")
    ensemble, probes = model.flexible.ensemble, _rings(40, seed=2)[0]

    def design(cells, taken):
        points = input_table(ensemble.inputs, cells) @ fit["projection"]
        table = _covariance(points, taken, fit["centres"].T, fit["owners"], fit["correlation"])
        return np.column_stack([table, np.ones(len(cells))])

    def batch(cells, taken, values):
        centres, table, at = (fit["centres"].T, fit["owners"]), design(cells, taken), design(probes, np.full(40, 2))
        prior = _covariance(*centres, *centres, fit["correlation"]) + 1e-3 * np.eye(len(fit["owners"]))
        covariance = np.linalg.inv(table.T @ table + fit["noise_ratio"] * np.pad(prior, (0, 1)))
        return at @ covariance @ table.T @ values, np.diag(at @ covariance @ at.T)

    means, leverages = batch(rows, actions, targets)
    assert _members(model, probes, KERNEL)[:, 2] == pytest.approx(means, abs=1e-4)
    assert [(predict(model, row), model.flexible.leverages[2])[1] for row in probes] == pytest.approx(leverages, 1e-2)

    model.flexible.next_event, later = 10**6, _rings(60, seed=3)[0]
    teach(model, later, [2] * 60, [fit["offset"] + 0.9 * fit["scale"]] * 60)
    moved = batch(np.vstack([rows, later]), np.append(actions, [2] * 60), np.append(targets, [0.9] * 60))[0]
    assert np.abs(_members(model, probes, KERNEL)[:, 2] - moved).mean() < 0.3 * np.abs(means - moved).mean()


def test_the_kernels_loss_is_the_marginal_likelihood():
    rows, actions, rewards = _uniform_log("separate", 40)
    sample = gaussian.Sample(rows.astype(np.float32), actions, rewards, np.ones(40), np.arange(40))
    regression, gaps = gaussian._Regression(sample, np.eye(2), 15, 40, lambda: None), []
    centres = regression.centres, regression.owners
    for correlation, ratio in [(0, 0.1), (-0.5, 0.1), (0.7, 3.0)]:
        cross = _covariance(rows @ regression.projection, actions, *centres, correlation)
        prior = _covariance(*centres, *centres, correlation) + 1e-3 * np.eye(15)
        covariance = cross @ np.linalg.solve(prior, cross.T) / ratio + np.eye(40) + 1e5  # the last is a free intercept
        spread = rewards @ np.linalg.solve(covariance, rewards) / 40
        likelihood = multivariate_normal(cov=spread * covariance).logpdf(rewards)
        gaps.append(regression.solve([correlation], [ratio]).loss + likelihood)
    assert np.ptp(gaps) < 1e-2


def test_it_learns_what_ridge_cannot_and_its_saved_policy_agrees(tmp_path):
    world = bs.worlds.Classification(*_rings(1500), order="file")
    run = bs.simulate(world, FLEXIBLE, steps=1500)
    assert run.regret < 0.4 * bs.simulate(world, bs.UCB(), steps=1500).regret
    run.policy.save(tmp_path / "policy.json")
    probes, labels = _rings(300, seed=2)
    loaded = bs.load_policy(tmp_path / "policy.json")
    assert (loaded.predict(probes) == labels).mean() > 0.9
    stepped = [predict(run.engine.model, row)[0] for row in probes]
    assert loaded.means(as_context(probes)) == pytest.approx(np.array(stepped), abs=1e-4)


def test_it_costs_little_where_ridge_is_right():
    world = bs.worlds.Linear(actions=3, features=4)
    flexible_regret, ridge_regret = (
        sum(bs.simulate(world, agent, steps=700, seed=seed).regret for seed in range(3))
        for agent in (FLEXIBLE, bs.UCB())
    )
    assert flexible_regret < 1.25 * ridge_regret


@pytest.mark.parametrize("scale", [1e-20, 1e15])
def test_categories_missing_cells_and_any_scale(scale):
    rng = np.random.default_rng(0)
    sizes, towns, actions = rng.lognormal(0, 3, 500), rng.choice(list("abcd"), 500), rng.integers(2, size=500)
    sizes[rng.random(500) < 0.4] = np.nan
    context = as_context(pd.DataFrame({"size": sizes * scale, "town": towns, "constant": 1.0}))
    best = np.isnan(sizes) ^ np.isin(towns, ["a", "c"])
    model = teach(model_for("flexible", context, 2), context.values, actions, scale * (3 + (actions == best)))
    assert (model.policy().predict(context) == best).mean() > 0.97


@pytest.mark.parametrize(("actions", "features", "rewards"), [(1, 2, 2), (2, 0, 2), (3, 2, 1), (70, 2, 2)])
def test_degenerate_experiments_keep_finite_means(actions, features, rewards):
    rng = np.random.default_rng(0)
    rows = rng.integers(2, size=(120, features)).astype(float)
    model = model_for("flexible", rows, actions)
    teach(model, rows, rng.integers(actions, size=120), rng.integers(rewards, size=120))
    means, leverages = predict(model, rows[0])
    assert ((means >= 0) & (means <= 1) & (leverages > 0)).all()


def test_memory_is_bounded_and_keeps_the_rare_action(monkeypatch):
    monkeypatch.setattr(flexible, "KEPT_ROWS", 100)
    monkeypatch.setattr(flexible, "_LONGEST_LAG", 10)
    monkeypatch.setattr(flexible, "_ROOM", 40)
    rows = _rings(3000)[0]
    actions = (np.arange(3000) % 100 == 0).astype(int)
    model = teach(model_for("flexible", rows, 2), rows, actions, np.sin(4 * rows[np.arange(3000), actions]))
    assert len(model.flexible.rows) <= 100 + 40 + 10
    assert model.state()["rows"][:, refit.ACTION].sum() >= 5  # an even sample would have one


def test_a_half_life_follows_a_change():
    rows, actions, rewards = _uniform_log("separate", 600)
    model = model_for("flexible", rows, 3, half_life=60)
    teach(teach(model, rows, actions, rewards), rows, actions, 10 - rewards)
    assert np.abs(model.policy().means(as_context(rows))[np.arange(600), actions] - (10 - rewards)).mean() < 0.25


def test_it_takes_a_new_action_and_feature_while_a_refit_runs():
    rows, actions, rewards = _uniform_log("exclusive", 225)
    model = teach(model_for("flexible", rows, 3, live=True), rows[:152], actions[:152], rewards[:152])
    assert model._refit is not None
    before = predict(model, rows[0])
    model.extend(
        actions=(0, 1, 2, 3), features=(*model.spec.features, Feature("late")), has_missing=(False, False, True)
    )
    after = predict(model, [*rows[0], np.nan])
    assert after[0, :3] == pytest.approx(before[0])
    assert after[1, 3] > after[1, :3].max()
    resumed = type(model)(model.spec)
    resumed.restore(model.stored())
    for each in (model, resumed):
        teach(each, np.column_stack([rows, rows[:, 0]]), np.full(225, 3), np.ones(225))
    assert (predict(model, [0, 0, 0]) == predict(resumed, [0, 0, 0])).all()
    assert predict(model, [0, 0, 0])[0, 3] > 0.9


def test_live_calls_go_on_while_a_refit_runs(monkeypatch):
    rows, actions, rewards = _uniform_log("separate", 160)
    model = teach(model_for("flexible", rows, 3, live=True), rows[:149], actions[:149], rewards[:149])
    release, fit = threading.Event(), refit.fit

    def slow(*arguments):
        for _ in range(refit.STAGES // 2):
            arguments[-1]()
        assert release.wait(30)
        return fit(*arguments)

    monkeypatch.setattr(refit, "fit", slow)
    teach(model, rows[149:155], actions[149:155], rewards[149:155])  # it starts at 150 rows, and is due at 162
    assert not model._refit._future.done()
    release.set()
    assert len(teach(model, rows[:7], actions[:7], rewards[:7]).flexible.ensemble.weights) == 150


STORED = Path(__file__).parent.parent / "stored" / "boosted-v2.json"


def test_a_stored_policy_opens():
    assert bs.load_policy(STORED).predict([[-0.9], [0.0], [0.9]]).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "damage",
    [
        lambda body: body.pop("leaves"),
        lambda body: body["leaves"].pop(),
        lambda body: body["children"][0].__setitem__(0, 0),
        lambda body: body["columns"].__setitem__(0, 99),
        lambda body: body["owners"].__setitem__(0, -1),
        lambda body: body["inputs.feature"].__setitem__(0, 10**30),
        lambda body: body.update(outputs=0),
        lambda body: body.update(centres="many"),
        lambda body: body.update(scale=None),
    ],
)
def test_a_damaged_policy_is_refused(tmp_path, damage):
    stored = json.loads(STORED.read_text())
    damage(stored["body"]["ensemble"])
    (tmp_path / "policy.json").write_text(json.dumps(stored))
    with pytest.raises(bs.InputError, match="damaged"):
        bs.load_policy(tmp_path / "policy.json")
