"""One robust value with its interval, beside vw-estimators' IPS with its Gaussian interval.

Each side gets its input ready in its own form: a `Log` and a policy for us, lists of numbers for the peer, whose
propensities under the policy are looked up beforehand. We are timed for the whole call of `evaluate`.
"""

import numpy as np
from benchmarks.timing import timed

import banditsim as bs

ROWS, ACTIONS, TARGET = 1_000_000, 10, 10.0


class Bands:
    """A policy that cuts the first feature into one band for each action."""

    def predict(self, context):
        return (context[:, 0] * ACTIONS).astype(np.int32)


def peer_interval(propensities, rewards, shares):
    """The middle of this interval is the IPS estimate, so the peer needs no second object."""
    from estimators.bandits import gaussian

    interval = gaussian.Interval()
    for propensity, reward, share in zip(propensities, rewards, shares, strict=True):
        interval.add_example(propensity, reward, share)
    return interval.get()


def compare(work, log, policy, shares):
    columns = log.propensity.tolist(), log.reward.tolist(), shares.astype(float).tolist()
    plain = bs.evaluate(log, policy, delta=0)
    assert np.isclose(plain.value * plain.overlap.mean_weight, np.mean(peer_interval(*columns))), "IPS differs"
    peer_seconds = timed(lambda: peer_interval(*columns), 3)[0]
    our_seconds = timed(lambda: bs.evaluate(log, policy, delta=0.1).upper, 7)[0]
    return f"Robust value, 1,000,000 rows, {work}", "vw-estimators", peer_seconds, our_seconds, TARGET


def rows():
    rng = np.random.default_rng(0)
    context, chances = rng.random((ROWS, 3)), np.linspace(0.05, 0.15, ACTIONS)
    action = rng.choice(ACTIONS, ROWS, p=chances)
    picks, table = Bands().predict(context), rng.dirichlet(np.ones(ACTIONS), ROWS)
    normal, clicks = context[:, 1] + rng.normal(size=ROWS), rng.random(ROWS) < 0.3
    for kind, reward in (("normal rewards", normal), ("clicks", clicks)):
        log = bs.Log(action=action, reward=reward, propensity=chances[action])
        yield compare(f"{kind}, one action a row", log, picks, picks == action)
        yield compare(f"{kind}, always one action", log, "always:3", action == 3)
        yield compare(f"{kind}, uniform", log, "uniform", np.full(ROWS, 1 / ACTIONS))
        yield compare(f"{kind}, a probability table", log, table, table[np.arange(ROWS), action])
    log = bs.Log(context=context, action=action, reward=normal, propensity=chances[action])
    yield compare("normal rewards, .predict", log, Bands(), picks == action)
