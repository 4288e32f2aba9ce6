from statistics import NormalDist

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from river import linear_model, preprocessing, tree
from scipy import integrate, stats

import banditsim as bs
from tests.driving import AGENTS, TEXTBOOK, Softmax, teach


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("options", [{}, TEXTBOOK])
def test_fresh_actions_share_equally(agent, options):
    decisions = bs.Experiment(agent(**options), actions=3).decide_batch(np.ones((3000, 2)))
    assert np.bincount(decisions.action) == pytest.approx([1000] * 3, abs=90)
    assert decisions.propensity == pytest.approx(1 / 3)


def test_epsilon_greedy_without_features():
    experiment = bs.Experiment(bs.EpsilonGreedy(epsilon=0.4, **TEXTBOOK), actions=4)
    for action, reward in enumerate([0, 0, 0.9, 0]):
        teach(experiment, action, reward)
    assert experiment.decide([]).probabilities == pytest.approx([0.1, 0.1, 0.7, 0.1])


def test_only_available_actions_get_a_chance():
    experiment = bs.Experiment(bs.EpsilonGreedy(epsilon=0.2, **TEXTBOOK), actions=["a", "b", "c"])
    teach(experiment, "a", 1.0)
    assert experiment.decide([], available=["a", "b"]).probabilities == pytest.approx([0.9, 0.1, 0])
    assert experiment.decide([], available=["c"]).greedy == "c"
    with pytest.raises(bs.InputError, match="empty"):
        experiment.decide([], available=[])
    with pytest.raises(bs.InputError, match="no action 'd'"):
        experiment.decide([], available=["d"])


@pytest.mark.parametrize("agent", [*AGENTS, Softmax])
def test_clipping_never_reaches_an_unavailable_action(agent):
    rng, experiment = np.random.default_rng(0), bs.Experiment(agent(), actions=4)
    for _ in range(300):
        available = rng.permutation(4)[: rng.integers(1, 5)]
        decision = experiment.decide(rng.normal(size=2), available=available)
        assert set(np.flatnonzero(decision.probabilities)) == set(available)
        assert decision.probabilities.sum() == pytest.approx(1)
        experiment.observe(decision.id, decision.action + rng.normal())


def test_thompson_with_two_actions_is_the_closed_form():
    chance = bs.Thompson().probabilities(np.array([1.0, 0.0]), np.ones(2), 1)[0]
    assert chance == pytest.approx(NormalDist().cdf(0.5**0.5), abs=1e-6)
    assert round(chance, 4) == 0.7602


@given(st.lists(st.tuples(st.floats(-2, 2), st.floats(-3, 1)), min_size=3, max_size=6))
def test_thompson_matches_adaptive_quadrature(scores):
    means, widths = np.array(scores).T
    widths = 10**widths
    grid = np.unique((means[:, None] + widths[:, None] * np.linspace(-7, 7, 1500)).ravel())
    cdf, pdf = (function(grid, means[:, None], widths[:, None]) for function in (stats.norm.cdf, stats.norm.pdf))
    exact = [integrate.trapezoid(pdf[a] * np.delete(cdf, a, 0).prod(0), grid) for a in range(len(means))]
    assert bs.Thompson().probabilities(means, widths, 1) == pytest.approx(exact, abs=5e-4)


def test_parameters_decay():
    agent = bs.EpsilonGreedy(epsilon=bs.Decay(0.1, 0.4))
    assert agent.probabilities(np.array([1.0, 0.0]), np.ones(2), 50)[1] == pytest.approx(0.1 * 50**-0.4 / 2)
    means, widths = np.array([1.0, 0.0]), np.array([0.0, 1.0])
    assert list(bs.UCB(optimism=bs.Decay(4, 0.5)).probabilities(means, widths, 9)) == [0, 1]
    assert list(bs.UCB(optimism=bs.Decay(4, 0.5)).probabilities(means, widths, 16)) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("options", "named"),
    [({"ridge": 0}, "ridge"), ({"ridge": -1}, "ridge"), ({"rigde": 1}, "'ridge'"), ({"epsilon": 2}, "epsilon")],
)
def test_bad_options_are_named(options, named):
    with pytest.raises(bs.InputError, match=named):
        bs.EpsilonGreedy(**options)


def _world(scale=1.0, offset=0.0, unit=1.0):
    def mean(rows):
        first = rows[:, 0] / unit - 10
        return np.column_stack([first, -first, 0 * first + 0.5]) * scale + offset

    return bs.worlds.Function(context=lambda rng, n: (10 + rng.normal(size=(n, 2))) * unit, mean=mean, noise=scale)


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("units", [{"offset": -50}, {"scale": 1000, "offset": 1e6}, {"scale": 1e-6}, {"unit": 1e8}])
def test_units_change_no_decision(agent, units):
    plain, changed = (bs.simulate(world, agent(), steps=500) for world in (_world(), _world(**units)))
    assert (plain.log.action == changed.log.action).all()
    assert changed.dream.se == pytest.approx(plain.dream.se * units.get("scale", 1))


def test_a_plain_class_is_an_agent_and_runs_do_not_share_it():
    class Counting:
        calls = 0

        def probabilities(self, means, widths, step):
            self.calls += 1
            return [0.9, 0.1] if self.calls < 50 else [0.1, 0.9]

    agent = Counting()
    first, second = (bs.simulate(bs.worlds.Cosine(), agent, steps=200) for _ in range(2))
    assert first.dream == second.dream
    assert agent.calls == 0


def test_a_compiled_rule_gives_the_python_rules_run():
    def rule(means, widths, step):
        odds = np.exp(means - means.max())
        return odds / odds.sum()

    kinds = [type("Rule", (bs.Agent,), {"probabilities": staticmethod(body)}) for body in (rule, numba.njit(rule))]
    slow, quick = (bs.simulate(bs.worlds.Cosine(), kind(), steps=300).log for kind in kinds)
    assert quick.probabilities == pytest.approx(slow.probabilities)


@pytest.mark.parametrize("answer", [[0.5, 0.6], [1.0], [np.nan, 1.0], [-0.5, 1.5], "a", None])
def test_a_wrong_answer_is_an_error_and_no_decision(answer):
    class Wrong(bs.Agent):
        def probabilities(self, means, widths, step):
            return answer

    experiment = bs.Experiment(Wrong(clipping="none"), actions=2)
    with pytest.raises(bs.InputError, match=r"Wrong\.probabilities"):
        experiment.decide([1.0])
    assert experiment.steps == 0


def test_an_agents_own_exception_comes_through():
    class Broken(bs.Agent):
        def probabilities(self, means, widths, step):
            raise KeyError(step)

    with pytest.raises(KeyError, match="31"):
        bs.simulate(bs.worlds.Cosine(), Broken())


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_compiled_rule_that_raises_ends_the_run():
    @numba.njit
    def rule(means, widths, step):
        if step > 50:
            raise ValueError
        return [0.5, 0.5]

    with pytest.raises(bs.InputError, match=r"Raising\.probabilities"):
        bs.simulate(bs.worlds.Cosine(), type("Raising", (bs.Agent,), {"probabilities": staticmethod(rule)})())


def test_conformance_passes_good_agents_and_names_what_bad_ones_do():
    class Drawing(bs.Agent):
        def probabilities(self, means, widths, step):
            return np.random.default_rng().dirichlet(np.ones(len(means)))

    class Overflowing(bs.Agent):
        def probabilities(self, means, widths, step):
            return np.exp(means) / np.exp(means).sum()

    for agent in (*AGENTS, Softmax):
        bs.check_agent(agent())
    with pytest.raises(bs.InputError, match="not a draw"):
        bs.check_agent(Drawing())
    with pytest.raises(bs.InputError, match="large negative means"):
        bs.check_agent(Overflowing())


def test_a_river_tree_learns_what_the_linear_model_cannot():
    world, model = (
        bs.worlds.Cosine(features="raw"),
        tree.HoeffdingTreeRegressor(grace_period=30, leaf_prediction="mean"),
    )
    linear, bent = (bs.simulate(world, bs.EpsilonGreedy(model=choice), steps=1500) for choice in (None, model))
    assert bent.truth.current > linear.truth.current + 0.5
    assert abs(bent.dream.value - bent.truth.dream) < 4 * bent.dream.se


def test_a_river_pipeline_is_copied_for_each_action():
    model = preprocessing.StandardScaler() | linear_model.LinearRegression()
    run = bs.simulate(bs.worlds.Cosine(), bs.UCB(model=model), steps=600)
    assert list(run.policy.predict([[1, -1], [-1, 1]])) == [1, 0]
    assert model.predict_one({"cos_x1": 1.0}) == 0
