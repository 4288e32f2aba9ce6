"""One robust value with its interval, beside vw-estimators' IPS with its Gaussian interval.

Each side gets its input ready in its own form: a `Log` and a policy for us, lists of numbers for the peer, whose
propensities under the policy are looked up beforehand. We are timed for the whole call of `evaluate`. The
check of the design runs when a verdict is first read, so it has a row of its own.
"""

import numpy as np
import pandas as pd
import pyarrow as pa
from benchmarks.timing import timed

import banditsim as bs

ROWS = 1_000_000
ACTIONS = 10
TARGET = 10.0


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


def compare(work, log, policy, shares, read=lambda found: found.upper):
    columns = log.propensity.tolist(), log.reward.tolist(), shares.astype(float).tolist()
    plain = bs.evaluate(log, policy, delta=0)
    assert np.isclose(plain.value * plain.overlap.mean_weight, np.mean(peer_interval(*columns))), "IPS differs"
    peer_seconds = timed(lambda: peer_interval(*columns), 3)[0]
    our_seconds = timed(lambda: read(bs.evaluate(log, policy, delta=0.1)), 7)[0]
    return f"Robust value, 1,000,000 rows, {work}", "vw-estimators", peer_seconds, our_seconds, TARGET


def rows():
    rng = np.random.default_rng(0)
    context = rng.random((ROWS, 3))
    chances = np.linspace(0.05, 0.15, ACTIONS)
    action = rng.choice(ACTIONS, ROWS, p=chances)
    picks = Bands().predict(context)
    table = rng.dirichlet(np.ones(ACTIONS), ROWS)
    normal = context[:, 1] + rng.normal(size=ROWS)
    clicks = rng.random(ROWS) < 0.3
    for kind, reward in (("normal rewards", normal), ("clicks", clicks)):
        log = bs.Log(action=action, reward=reward, propensity=chances[action])
        yield compare(f"{kind}, one action a row", log, picks, picks == action)
        yield compare(f"{kind}, always one action", log, "always:3", action == 3)
        yield compare(f"{kind}, uniform", log, "uniform", np.full(ROWS, 1 / ACTIONS))
        yield compare(f"{kind}, a probability table", log, table, table[np.arange(ROWS), action])
    log = bs.Log(context=context, action=action, reward=normal, propensity=chances[action])
    yield compare("normal rewards, .predict", log, Bands(), picks == action)
    yield compare("normal rewards, a function", log, Bands().predict, picks == action)
    tree = bs.search_tree(context[:2_000], np.eye(ACTIONS)[picks[:2_000]], depth=2)
    yield compare("normal rewards, a tree", log, tree, tree.predict(context) == action)
    yield compare("normal rewards, design checked", log, picks, picks == action, lambda found: found.failed_checks)
    names = np.array([f"offer {number}" for number in range(ACTIONS)])
    log = bs.Log(action=names[action], reward=normal, propensity=chances[action])
    text = names[picks]
    forms = {"a list": text.tolist(), "an array": text, "a series": pd.Series(text), "Arrow": pa.array(text)}
    for form, policy in (forms | {"categories": pd.Series(text, dtype="category")}).items():
        yield compare(f"normal rewards, text as {form}", log, policy, picks == action)
    yield compare(
        "normal rewards, a list of numbers",
        bs.Log(action=action, reward=normal, propensity=chances[action]),
        picks.tolist(),
        picks == action,
    )
    frame = pd.DataFrame(table, columns=names)
    yield compare("normal rewards, a frame of probabilities", log, frame, table[np.arange(ROWS), action])
