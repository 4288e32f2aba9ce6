import numpy as np
import pytest
from river import linear_model
from scipy import optimize, stats

import banditsim as bs
from banditsim import tuning
from banditsim.online.simulation.replicate import run_replications
from tests.driving import AGENTS, TEXTBOOK, teach

WARMUP = 30


def _fit(rows, rewards):
    return np.linalg.solve(rows.T @ rows + np.eye(rows.shape[1]), rows.T @ rewards)


def _transcribed(log, exploration):
    """The paper's formulas, with every model refitted from nothing at every step."""
    rows, greedy_steps, terms = np.column_stack([np.ones(len(log)), log.context.values]), 0, []
    for step in range(WARMUP, len(log)):
        own = [np.flatnonzero(log.action_index[:step] == action) for action in (0, 1)]
        fits = [_fit(rows[past], log.reward[past]) for past in own]
        means = [rows[step] @ fit for fit in fits]
        greedy = int(np.argmax(means))
        played = log.action_index[step] == greedy
        share = (greedy_steps + 1) / (step - WARMUP + 1)
        chance = {"exact": log.probabilities[step, greedy], "share": share, "constant": 0.5}[exploration]
        residuals = log.reward[own[greedy]] - rows[own[greedy]] @ fits[greedy]
        weight, variance = played / chance, residuals @ residuals / (len(residuals) - 3)
        score = means[greedy] + weight * (log.reward[step] - means[greedy])
        terms.append((score, variance / chance, weight * log.reward[step], means[greedy]))
        greedy_steps += played
    final = [_fit(rows[log.action_index == action], log.reward[log.action_index == action]) for action in (0, 1)]
    return *np.array(terms).T, (rows[WARMUP:] @ np.transpose(final)).max(axis=1)


def _is_textbook(bounds, scores, critical):
    """Corrections may only widen an interval, and on these nearly symmetric scores only a little."""
    reaches = np.array([scores.mean() - bounds.lower, bounds.upper - scores.mean()]) / stats.sem(scores)
    return reaches.min() == pytest.approx(critical) and reaches.max() < 1.15 * critical


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("exploration", ["exact", "share", "constant"])
def test_dream_equals_a_literal_transcription(agent, exploration):
    options = {"steps": 200, "exploration": exploration, "seed": 4}
    run = bs.simulate(bs.worlds.Cosine(), agent(rescale=False), **options)
    published = bs.simulate(bs.worlds.Cosine(), agent(rescale=False), variance="published", **options)
    scores, variances, ipw, direct, best_means = _transcribed(run.log, exploration)
    count = len(scores)

    assert (run.dream.value, run.dream.se) == pytest.approx((scores.mean(), stats.sem(scores)))
    assert _is_textbook(run.dream, scores, stats.t.ppf(0.975, count - 1))
    assert published.dream.se == pytest.approx(np.sqrt((variances.mean() + best_means.var()) / count))
    for name, terms in {"mean_reward": run.log.reward[WARMUP:], "ipw": ipw, "direct": direct}.items():
        assert (run.baselines[name].value, run.baselines[name].se) == pytest.approx((terms.mean(), stats.sem(terms)))

    first, last = run.stretches["current"]
    latest = scores[first - WARMUP - 1 :]
    assert (last, len(latest) / count) == (200, pytest.approx(0.25, abs=0.05))
    assert run.current.value == pytest.approx(latest.mean())
    assert run.current.se == pytest.approx(stats.sem(latest))

    def martingale(z):
        scales = np.array(tuning.MIXTURE_ROWS)
        return tuning.VALUE_SHARES @ (np.sqrt(scales / (count + scales)) * np.exp(z * z * count / (count + scales) / 2))

    z = optimize.brentq(lambda z: martingale(z) - 1 / 0.05, 1, 10)
    assert _is_textbook(run.sequence, scores, z * (1 + (z * z + 1) / (4 * count - 4)))
    assert run.trace["dream"].to_numpy()[WARMUP:] == pytest.approx(scores.cumsum() / np.arange(1, count + 1))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_an_offset_costs_no_precision(offset):
    experiment = bs.Experiment(bs.UCB(**TEXTBOOK), actions=2)
    for score in (1, 2, 3, 4):
        teach(experiment, 0, score + offset)
    assert experiment.dream.se == pytest.approx(0.645497, abs=1e-6)


def test_no_data_gives_no_numbers():
    experiment = bs.Experiment(bs.UCB(**TEXTBOOK), actions=2, stop_below=10, stop_above=-10)
    assert experiment.dream == experiment.current == bs.Interval()
    teach(experiment, 0, 2.5)
    assert experiment.dream == bs.Interval(2.5)
    assert (experiment.ceiling, experiment.stopped) == (None, None)


@pytest.mark.parametrize("bounds", [(0, 1), None])
def test_nothing_but_zeros_has_an_interval_only_with_bounds(bounds):
    experiment = bs.Experiment(actions=1, bounds=bounds)
    for _ in range(130):
        experiment.observe(experiment.decide([]).id, 0)
    if bounds is None:  # they could be purchases of any size
        assert (experiment.dream.lower, experiment.dream.upper) == (None, None)
    else:
        assert experiment.dream.value == experiment.dream.lower == 0
        assert 0.02 < experiment.dream.upper < 0.05  # the rule of three gives 0.03


def test_few_scores_get_students_quantile():
    experiment = bs.Experiment(bs.UCB(**TEXTBOOK), actions=1)
    for score, quantile in ((-1, None), (1, 12.706), (1e-9, 4.303)):
        teach(experiment, 0, score)
        assert quantile is None or experiment.dream.width / 2 / experiment.dream.se == pytest.approx(
            quantile, abs=0.001
        )


def _covers(table, estimate, truth):
    return np.mean((table[f"{estimate}_lower"] <= table[truth]) & (table[truth] <= table[f"{estimate}_upper"]))


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("exploration", ["exact", "share", "logistic", "constant"])
def test_dream_covers_the_optimal_value_with_any_exploration_model(agent, exploration):
    table = run_replications(bs.worlds.Cosine(), agent(), range(2000), steps=200, exploration=exploration)
    assert 0.93 <= _covers(table, "dream", "true_optimal") <= (0.98 if exploration == "constant" else 0.97)
    assert _covers(table, "reward", "true_optimal") < 0.9


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_intervals_cover_their_own_targets_under_a_wrong_model(level):
    table = run_replications(bs.worlds.Cosine(features="mixed"), bs.Thompson(), range(1000), steps=1000, level=level)
    assert _covers(table, "dream", "true_dream") == pytest.approx(level, abs=0.035)
    assert _covers(table, "current", "true_current") == pytest.approx(level, abs=0.035)
    assert _covers(table, "dream", "true_optimal") < 0.5


@pytest.mark.parametrize("model", ["logistic", linear_model.LogisticRegression()])
def test_a_context_model_finds_where_an_agent_explores(model):
    experiment, rng = (
        bs.Experiment(bs.EpsilonGreedy(epsilon=1, clipping="none"), 2, exploration=model, seed=0),
        np.random.default_rng(0),
    )
    for _ in range(3000):
        sign = rng.choice([-1.0, 1.0])
        decision = experiment.decide([sign], available=[0] if sign > 0 else [0, 1])
        experiment.observe(decision.id, 1 - decision.action)
    page = experiment.engine.chunk.between(2800, 3000)
    chance, signs = page.decisions["greedy_propensity"], page.contexts[:, 0]
    assert chance[signs > 0].mean() > 0.85
    assert chance[signs < 0].mean() == pytest.approx(0.5, abs=0.1)
