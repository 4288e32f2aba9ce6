import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import banditsim as bs
from banditsim.offline.estimators.intervals import sample_interval
from banditsim.offline.weights import extremes_of
from banditsim.stats.divergences import KL
from banditsim.stats.sample import Block, Sample


def robust_interval(rewards, weights, delta):
    sample = Sample.of(rewards, weights)
    extremes = extremes_of(bs.Log(action=np.zeros(len(rewards)), reward=rewards, propensity=1.0))
    return sample_interval(sample, KL.worst_case(sample, delta), delta, 0.95, extremes)


def primal(rewards, weights, delta):
    """Minimise the mean over distributions within the ball, with a general solver that knows nothing of tilting.

    The variables are the changes of probability, scaled so that the problem is as well posed at any radius.
    """
    base = weights / weights.sum()
    low = rewards.min()
    span = np.ptp(rewards)
    unit = (rewards - low) / span
    step = min(math.sqrt(delta), 1.0) * np.sqrt(base)

    def divergence(x):
        change = np.maximum(step * x / base, -1 + 1e-15)
        return base @ ((1 + change) * np.log1p(change) - change), step * np.log1p(change)

    constraints = [
        {"type": "eq", "fun": lambda x: np.sqrt(base) @ x, "jac": lambda x: np.sqrt(base)},
        {"type": "ineq", "fun": lambda x: 1 - divergence(x)[0] / delta, "jac": lambda x: -divergence(x)[1] / delta},
    ]
    x = np.zeros(len(base))
    for _ in range(5):  # SLSQP can stall where a probability nears 0, and a fresh start from there frees it
        x = optimize.minimize(
            lambda x: (unit @ (np.sqrt(base) * x), unit * np.sqrt(base)),
            x,
            jac=True,
            method="SLSQP",
            bounds=[(bound, None) for bound in -base / step],
            constraints=constraints,
            options={"ftol": 1e-14, "maxiter": 1000},
        ).x
    return low + span * unit @ (base + step * x)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(2, 12),
    size=st.floats(-6, 9),
    radius=st.floats(-8, 1),
    tied=st.booleans(),
)
def test_dual_agrees_with_a_primal_solve(seed, rows, size, radius, tied):
    rng = np.random.default_rng(seed)
    rewards = (np.arange(rows) % 3 if tied else rng.normal(size=rows)) * 10.0**size
    weights = rng.lognormal(size=rows)
    delta = 10.0**radius
    assert KL.solve(rewards, weights, delta).value == pytest.approx(
        primal(rewards, weights, delta), abs=1e-6 * 10**size
    )


@settings(max_examples=200)
@given(seed=st.integers(0, 10**6), radius=st.floats(-8, 1), tail=st.floats(0.1, 6), sign=st.sampled_from([-1, 1]))
def test_wild_rewards_and_weights_reach_the_best_of_the_dual(seed, radius, tail, sign):
    rng = np.random.default_rng(seed)
    rewards = sign * rng.lognormal(0, tail, 200)
    weights = rng.lognormal(0, 3, 200)
    delta = 10.0**radius
    gaps = rewards - rewards.min()
    shares = weights / weights.sum()
    best = optimize.minimize_scalar(
        lambda at: (special.logsumexp(-gaps * np.exp(at), b=shares) + delta) / np.exp(at),
        bounds=(-math.log(gaps.max()) - 12, -math.log(np.sort(gaps)[1]) + 8),
        options={"xatol": 1e-7},
    )
    assert KL.solve(rewards, weights, delta).value - rewards.min() == pytest.approx(
        max(-best.fun, 0), abs=1e-7 * (shares @ gaps)
    )


@pytest.mark.parametrize(("mean", "sd", "expected"), [(1, 1, 0.553), (0.8, 0.1, 0.755)])
def test_normal_rewards_have_the_closed_form(mean, sd, expected):
    rewards = stats.norm.ppf((np.arange(300_000) + 0.5) / 300_000, mean, sd)  # sorted, so the first guess is bad
    found = KL.solve(rewards, None, 0.1)
    assert found.value == pytest.approx(mean - sd * math.sqrt(0.2), abs=1e-4)
    assert round(found.value, 3) == expected
    assert found.alpha == pytest.approx(sd / math.sqrt(0.2), rel=1e-3)


def test_standard_error_is_the_delta_method():
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=500)
    weights = rng.random(500) * (rng.random(500) < 0.5)
    found = KL.solve(rewards, weights, 0.2)
    factors = np.exp(-rewards / found.alpha)
    mean = weights @ factors / weights.sum()
    expected = found.alpha / mean * np.linalg.norm(weights * (factors - mean)) / weights.sum()
    rows = weights.sum() ** 2 / (weights @ weights)
    assert found.se == pytest.approx(expected * math.sqrt(rows / (rows - 1)))


def test_value_is_the_lowest_reward_from_the_log_of_its_share():
    assert KL.lowest_rate(0.182757, 0.001) == pytest.approx(0.165689, abs=1e-6)
    assert KL.lowest_rate(0.182757, 0.2017) > 0 == KL.lowest_rate(0.182757, 0.2019)
    assert KL.solve([3, 4, 9], None, math.log(3)).value == 3


@pytest.mark.parametrize("delta", [0, 1e-30, 1e-16, 1e-10, 0.1])
def test_an_offset_moves_only_the_value(delta):
    rewards = np.random.default_rng(1).integers(0, 50, 400).astype(float)
    near = KL.solve(rewards, None, delta)
    far = KL.solve(rewards + 1e9, None, delta)
    assert (far.value - 1e9, far.se) == pytest.approx((near.value, near.se), abs=1e-5)


def test_pieces_give_the_value_of_the_whole():
    rng = np.random.default_rng(2)
    rewards = rng.exponential(size=250_000)
    weights = rng.random(250_000)
    pieces = Sample(lambda: map(Block, np.array_split(rewards, 77), np.array_split(weights, 77)))
    assert KL.worst_case(pieces, 0.3).value == pytest.approx(KL.solve(rewards, weights, 0.3).value, abs=1e-8)


def test_clicks_get_wilsons_bounds_through_the_robust_value():
    wilson = stats.binomtest(30, 200).proportion_ci(method="wilson")
    found = robust_interval(np.arange(200) < 30, None, 0.05)
    assert (found.lower, found.upper) == pytest.approx([KL.lowest_rate(rate, 0.05) for rate in wilson])


def test_no_clicks_yet_leaves_room_for_some():
    found = robust_interval(np.zeros(300), None, 0.0)
    assert found.lower == 0
    assert 0.01 < found.upper < 0.02


def test_a_value_that_is_one_rows_reward_has_no_lower_bound():
    found = robust_interval(np.random.default_rng(0).normal(size=100), None, 9.0)
    assert found.lower is None


def test_nothing_gives_nothing():
    assert robust_interval([1.0, 2.0], [0.0, 0.0], 0.1).value is None
    assert robust_interval([2.5], None, 0.1).lower is None
