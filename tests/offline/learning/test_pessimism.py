import numpy as np
import pytest

import banditsim as bs
from banditsim.offline.learning.pessimism import Handicap, implied_probabilities


def fixed_shares(shares, means, seed, rows=2000):
    rng, shares = np.random.default_rng(seed), np.array(shares)
    action = rng.choice(len(shares), rows, p=shares)
    reward = np.array(means)[action] + rng.normal(size=rows)
    return bs.Log(context=rng.normal(size=(rows, 2)), action=action, reward=reward, propensity=shares[action])


def test_probabilities_are_recovered_where_the_logging_policy_ignores_the_context():
    log = fixed_shares([0.7, 0.25, 0.05], [0, 0, 0], 0)
    np.testing.assert_allclose(implied_probabilities(log), np.tile([0.7, 0.25, 0.05], (2000, 1)))


def test_only_rare_actions_bring_a_handicap():
    even, uneven = (
        Handicap(fixed_shares(shares, [0, 0], 0), np.ones(2000), 1.0) for shares in ([0.6, 0.4], [0.99, 0.01])
    )
    assert even.of(np.ones(2000, int), 0) == 0
    assert uneven.of(np.ones(2000, int), 0) / uneven.of(np.zeros(2000, int), 0) == pytest.approx(10, rel=0.2)


@pytest.mark.parametrize(("second", "best"), [(0.0, 0), (1.8, 1)])
def test_a_rare_action_wins_on_merit_and_not_on_luck(second, best):
    logs = (fixed_shares([0.94] + [0.01] * 6, [0.3, second] + [0] * 5, seed) for seed in range(8))
    assert sum(bs.learn_tree(log, depth=0, validate=False).best_action == best for log in logs) >= 7


def test_a_good_logging_rule_is_found_among_rarely_tried_actions():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 4))
    best = (x[:, 0] > 0) * 1
    action = np.where(rng.random(3000) < 0.1, rng.integers(0, 10, 3000), best)
    reward = 0.3 * (action == best) + rng.normal(size=3000)
    log = bs.Log(context=x, action=action, reward=reward, propensity=0.01 + 0.9 * (action == best))
    assert (bs.learn_tree(log).tree.predict(x) == best).mean() > 0.9


@pytest.mark.parametrize("outcome", ["reward", "cost"])
def test_a_rule_that_trails_the_logging_policy_is_flagged(outcome):
    rng = np.random.default_rng(0)
    x, obeyed = rng.normal(size=600), rng.random(600) < 0.8
    reward = obeyed + rng.normal(size=600) / 4
    columns = {"action": (x > 0) ^ obeyed, outcome: reward if outcome == "reward" else -reward}
    log = bs.Log(context=x, propensity=np.where(obeyed, 0.8, 0.2), **columns)
    flagged = ["worse than the logging policy" in " ".join(bs.learn_tree(log, depth=d).warnings) for d in (0, 1)]
    assert flagged == [True, False]
