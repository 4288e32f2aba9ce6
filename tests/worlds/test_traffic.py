import numpy as np
import pandas as pd
import pytest
from scipy import stats

import banditsim as bs
from banditsim.data.features import Feature
from banditsim.jit.draws import Draws
from banditsim.worlds.noise import as_noise

worlds = bs.worlds


def _rewards(world, count=400_000):
    draws = Draws([5], 0, count)
    return world.rewards(world.draw(draws), draws)


def _everything():
    world = worlds.Returning(worlds.Linear(actions=3, noise=worlds.Student(4)), users=7, visits=3)
    world = worlds.WithMetric(worlds.Restricted(world, 0.5), "returned", mean=[0.1, 0.2, 0.3])
    world = worlds.Weekly(worlds.Trend(world, 2, over=900), weekend=1.3, per_day=50)
    return worlds.Drift(world, worlds.Rotated(world), at=1000, over=100)


@pytest.mark.parametrize("build", [_everything, lambda: worlds.Catalogue(items=30, on_offer=4, season=250)])
def test_draws_depend_on_key_and_step_alone(build):
    world, whole, part = build(), Draws([7], 0, 1500), Draws([3, 7], 990, 1040)
    all_rows, some = world.draw(whole), world.draw(part)
    for name in ("context", "means", "unit", "available"):
        if getattr(some, name) is not None:
            assert (getattr(some, name)[50:] == getattr(all_rows, name)[990:1040]).all()
    assert (world.rewards(some, part)[50:] == world.rewards(all_rows, whole)[990:1040]).all()
    for name in world.metric_names:
        assert (some.metrics[name][50:] == all_rows.metrics[name][990:1040]).all()


@pytest.mark.parametrize("build", [_everything, lambda: worlds.Catalogue(items=30, on_offer=4, season=250)])
@pytest.mark.parametrize("step", [0, 280, 1050])
def test_the_mixture_gives_the_true_value_at_each_step(build, step):
    world = build()
    best = world.draw(Draws(range(40_000), step, step + 1)).best
    stated = sum(share[0] * part.optimal for part, share in world.mixture(np.array([step])) if share[0])
    assert stated == pytest.approx(best.mean(), abs=5 * best.std() / 200 + 0.01)


@pytest.mark.parametrize(
    ("noise", "sizes"),
    [
        (worlds.LogNormal(1.5, basket=50), stats.lognorm(1.5, scale=50 * np.exp(-1.125))),
        (worlds.Pareto(1.5, basket=50), stats.pareto(1.5, scale=50 / 3)),
        (worlds.Pareto(3, basket=50, losses=True), stats.pareto(3, scale=100 / 3)),
    ],
)
def test_revenue_has_its_buyers_and_baskets(noise, sizes):
    sign = 1 if noise.bounds[0] == 0 else -1
    rewards = sign * _rewards(worlds.Rates([sign * 1.0, sign * 1.5], noise=noise))
    assert sizes.mean() == pytest.approx(50)
    assert (rewards > 0).mean(axis=0) == pytest.approx([0.02, 0.03], rel=0.04)
    assert stats.kstest(rewards[rewards[:, 1] != 0, 1], sizes.cdf).pvalue > 0.001


def test_student_noise_has_students_distribution():
    rewards = _rewards(worlds.Rates([1.0], noise=worlds.Student(2.5, scale=2)), 50_000)
    assert stats.kstest(rewards[:, 0], stats.t(2.5, 1, 2).cdf).pvalue > 0.001


def test_a_users_noise_has_the_worst_case_of_its_closed_form():
    noise = worlds.Quantile(lambda means, u: -means * np.log1p(-u), bounds=(0, np.inf))
    worst = worlds.Rates([2.0], noise=noise).true_value(0, delta=0.1)
    assert worst / 2 - 1 - np.log(worst / 2) == pytest.approx(0.1, abs=1e-3)  # KL between two exponentials
    with pytest.raises(bs.InputError, match="no floor"):
        worlds.Rates([0.0], noise=worlds.Student()).true_value(0, delta=0.1)


def test_returning_users_keep_their_context_and_rate():
    world = worlds.Returning(worlds.Clicks([0.3, 0.15]), users=3000, spread=0.6**-0.5)
    rows = world.draw(Draws([1], 0, 60_000))
    first = np.unique(rows.unit, return_index=True)[1]
    assert (rows.means == rows.means[first][rows.unit]).all()
    assert (rows.context == rows.context[first][rows.unit]).all()
    assert stats.kstest(rows.means[first, 0], stats.beta(0.6, 1.4).cdf).pvalue > 0.001
    assert world.true_value(1) == pytest.approx(0.15)


def test_sessions_bring_new_users():
    unit = worlds.Returning(worlds.Cosine(), users=1, visits=5).draw(Draws([1], 0, 20)).unit
    assert unit.tolist() == np.repeat(range(4), 5).tolist()


def test_true_values_keep_to_the_offer():
    world = worlds.Restricted(worlds.Rates([0.1, 0.2, 0.5]), [1, 1, 0.25])
    assert world.optimal == pytest.approx(0.25 * 0.5 + 0.75 * 0.2, abs=2e-3)
    assert world.true_value(2) == pytest.approx(0.25 * 0.5 + 0.75 * 0.15, abs=2e-3)
    assert (np.isinf(world.shortfalls) == ~world.reference.available).all()


def test_a_week_and_a_trend_move_the_base_rate():
    weekly = worlds.Weekly(worlds.Rates([0.1]), weekend=1.7, per_day=2)
    assert weekly.draw(Draws([0], 0, 15)).means[:, 0] == pytest.approx([0.1] * 10 + [0.17] * 4 + [0.1])
    assert weekly.optimal == pytest.approx(0.12)
    trend = worlds.Trend(worlds.Rates([0.1]), 3, over=4)
    assert trend.draw(Draws([0], 0, 6)).means[:, 0] == pytest.approx([0.1, 0.15, 0.2, 0.25, 0.3, 0.3])


def test_a_catalogue_is_bilinear_and_its_items_come_and_go():
    world = worlds.Catalogue(items=40, on_offer=5, item_effect=0, season=100)
    rows = world.draw(Draws([0], 0, 700))
    items = np.column_stack([np.ones(40), world.action_features.values])
    assert np.linalg.lstsq(items, rows.means.T)[1] == pytest.approx(0, abs=1e-9)
    assert (rows.available.sum(axis=1) == 5).all()
    assert np.flatnonzero(rows.available[:100].any(axis=0)).tolist() == list(range(20))
    assert np.flatnonzero(rows.available[500:].any(axis=0)).tolist() == list(range(20, 40))


@pytest.mark.parametrize("table", [dict, pd.DataFrame])
def test_a_function_world_takes_categories(table):
    world = worlds.Function(
        context=lambda rng, n: table({"country": rng.choice(["de", "uk"], n), "age": rng.random(n)}),
        mean=lambda rows: np.where(rows[["country"]] == "uk", [0.1, 0.6], [0.5, 0.2]),
        noise="bernoulli",
    )
    assert world.features == (Feature("country", ("de", "uk")), Feature("age"))
    assert bs.simulate(world).truth.current == pytest.approx(0.55, abs=0.01)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: worlds.Restricted(worlds.Cosine(), [0, 0]), "at least one action"),
        (lambda: worlds.Restricted(worlds.Cosine(), [1, 1, 1]), r"shape \(2,\)"),
        (lambda: worlds.Returning(worlds.Trend(worlds.Cosine(), 2, over=9)), "Apply Returning first"),
        (lambda: worlds.Rates([1.0, -1.0], noise=worlds.LogNormal()), "between 0 and inf"),
        (lambda: worlds.Trend(worlds.Rates([0.6]), 2, over=10).log(20), "between 0 and 1"),
        (
            lambda: worlds.Function(context=lambda r, n: r.random(n), mean=abs, noise=lambda m, u: m + u),
            "keep the mean",
        ),
        (
            lambda: worlds.Function(context=lambda r, n: r.random(n), mean=abs, noise=lambda r, m: r.poisson(m)),
            "means, u",
        ),
    ],
)
def test_bad_worlds_are_refused(build, named):
    with pytest.raises(bs.InputError, match=named):
        build()


class _Turncoat(worlds.World):
    """Sound at first, and then one of its tables is spoilt."""

    name, actions, noise = "turncoat", ("a", "b"), as_noise("bernoulli", 2)
    features = (Feature("x"), Feature("kind", ("p", "q")))

    def __init__(self, field, spoil):
        self.field, self.spoil = field, spoil

    def rows(self, draws):
        count = len(draws)
        tables = {
            "context": np.zeros((count, 2)),
            "means": np.full((count, 2), 0.5),
            "unit": draws.steps % 5,
            "available": np.ones((count, 2), bool),
            "returned": np.zeros((count, 2)),
        }
        if draws.start:
            tables[self.field] = self.spoil(tables[self.field])
        return worlds.Rows(*list(tables.values())[:4], {"returned": tables["returned"]})


def _with_cell(value, rng):
    def spoil(table):
        table = table.astype(float)
        table.flat[rng.integers(table.size)] = value
        return table

    return spoil


def test_whatever_a_world_gets_wrong_is_an_error_that_names_it():
    rng = np.random.default_rng(0)
    anywhere = [
        *(lambda t: t[1:], lambda t: np.concatenate([t, t]), lambda t: t[..., None], lambda t: np.column_stack([t, t])),
        *(lambda t: None, lambda t: "rows", lambda t: t.astype(str), lambda t: t + 1j, lambda t: t.astype(object)),
        *(lambda t: [[1], [1, 2]], lambda t: np.ma.masked_all(t.shape), lambda t: {"a": t}),
        *(_with_cell(value, rng) for value in (np.inf, -np.inf, 1e60) for _ in range(5)),
    ]
    cases = [(field, spoil) for field in ("context", "means", "unit", "available", "returned") for spoil in anywhere]
    cases += [("context", lambda t, row=row: t + row) for row in ([np.nan, 0], [0, 2], [0, 0.5], [0, -2])]
    cases += [("means", _with_cell(value, rng)) for value in (np.nan, -0.1, 1.1)]
    cases += [("unit", lambda t: t - 1), ("unit", lambda t: t + 2**40), ("available", lambda t: t & (t.cumsum(0) != 3))]
    for field, spoil in cases:
        with pytest.raises(bs.InputError, match=f"'turncoat'.*{field}"):
            _Turncoat(field, spoil).draw(Draws([0], 10, 10 + int(rng.integers(6, 40))))


def test_any_layout_of_the_right_numbers_is_made_fit_for_kernels():
    layouts = [np.asfortranarray, lambda t: t.astype("f4"), lambda t: t.astype(">f8"), np.ndarray.tolist, pd.DataFrame]
    for layout in [*layouts, lambda t: np.broadcast_to(t[0], t.shape), lambda t: t.repeat(2, axis=0)[::2]]:
        means = _Turncoat("means", layout).draw(Draws([0], 10, 20)).means
        assert (means.dtype, means.flags.carray, means.tolist()) == (np.dtype("f8"), True, [[0.5, 0.5]] * 10)


def test_a_function_world_takes_a_count_of_actions():
    world = worlds.Function(context=lambda rng, n: rng.random((n, 1)), mean=lambda x: np.c_[x, -x], actions=2)
    assert world.actions == (0, 1)
