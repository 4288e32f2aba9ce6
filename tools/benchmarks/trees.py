"""Exact depth-2 search and the default learner beside econml's greedy trees and pystreed, on one thread."""

import numpy as np
from benchmarks.timing import timed

import banditsim as bs

STREED_SECONDS = 20
STREED_MOST_ROWS = 30_000  # beyond this it runs into its time limit


def regions(rows):
    log = bs.worlds.Regions().log(rows, seed=rows)
    return log.context.values, log.full_rewards


def noise(rows):
    rng = np.random.default_rng(1)
    return rng.random((rows, 10)), rng.normal(size=(rows, 4))


def one_best_action(rows):
    features, scores = noise(rows)
    return features, scores + np.array([0, 0.75, 0, 0])


def sparse(rows):
    """The scores of one turn of the stable learner."""
    log = bs.worlds.Regions().log(rows, seed=2)
    scores = (0.9 - np.exp(-log.reward / 0.75)) / log.propensity
    return log.context.values, np.eye(4)[log.action_index] * scores[:, None]


def wide(rows):
    features, scores = regions(rows)
    return np.hstack([features, np.random.default_rng(3).random((rows, 40))]), scores


def many_actions(rows):
    rng = np.random.default_rng(4)
    features = rng.random((rows, 10))
    return features, (features - 0.5) @ rng.normal(size=(10, 20)) + rng.normal(size=(rows, 20))


def few_values(rows):
    features, scores = regions(rows)
    return np.floor(features * 6), scores


def econml_tree(features, scores):
    from econml.policy import PolicyTree

    return PolicyTree(max_depth=2, honest=False, random_state=0).fit(features, scores)


def streed_tree(features, scores):
    """Its direct-method teacher takes a table of predictions, which is a table of scores."""
    from pystreed import STreeDPrescriptivePolicyGenerator

    rows, actions = scores.shape
    table = np.column_stack([np.arange(rows) % actions, np.zeros(rows), np.ones(rows), scores])
    tree = STreeDPrescriptivePolicyGenerator(
        max_depth=2, teacher_method="DM", n_thresholds=31, time_limit=STREED_SECONDS
    )
    tree.fit(features, table)
    return tree


def compare(work, problem, peers):
    features, scores = problem
    repeats = 5 if len(scores) <= 3_000 else 2 if len(scores) <= 30_000 else 1
    ours, tree = timed(lambda: bs.search_tree(features, scores, depth=2, jobs=1), repeats)

    def total(policy):
        return scores[np.arange(len(scores)), np.asarray(policy.predict(features), dtype=int)].sum()

    for name, fit, target in peers:
        theirs, rival = timed(lambda fit=fit: fit(features, scores), repeats)
        if not tree.optimal or total(tree) < total(rival) - 1e-6:
            raise AssertionError(f"{work}: the total {total(tree)} is below {name}'s {total(rival)}, or not proven")
        yield work, name, theirs, ours, target


def econml_learner(log):
    from econml.policy import DRPolicyTree
    from sklearn.dummy import DummyClassifier
    from sklearn.ensemble import HistGradientBoostingRegressor

    models = {"model_regression": HistGradientBoostingRegressor(max_iter=50), "model_propensity": DummyClassifier()}
    return DRPolicyTree(max_depth=2, cv=5, random_state=0, **models).fit(
        log.reward, log.action_index, X=log.context.values
    )


def learners():
    """Ours includes the held-out values, which econml does not give."""
    world = bs.worlds.Regions()
    bs.learn_tree(world.log(500))  # compiles
    for count, repeats in ((30_000, 5), (300_000, 1)):
        log = world.log(count, seed=count)
        ours, learned = timed(lambda log=log: bs.learn_tree(log, jobs=1), repeats)  # which stores them in the tree
        theirs, rival = timed(lambda log=log: econml_learner(log), repeats)
        value, other = (world.true_value(policy, 0.1) for policy in (learned.tree, rival))
        if learned.held_out.value is None or value < other:
            raise AssertionError(f"the robust value {value} is below econml's {other}, or has no held-out estimate")
        yield f"learn_tree, regions, {count:,} rows", "econml DRPolicyTree", theirs, ours, 2.0


def rows():
    yield from learners()
    bs.search_tree(*regions(100))  # compiles
    for count in (3_000, 30_000, 300_000):
        peers = [("econml greedy", econml_tree, 1 / 1.5)]
        peers += [("pystreed, 31 thresholds", streed_tree, 10.0)] if count <= STREED_MOST_ROWS else []
        yield from compare(f"exact depth 2, regions, {count:,} rows", regions(count), peers)
    others = {"pure noise": noise, "one best action": one_best_action, "sparse scores": sparse}
    others |= {"50 features": wide, "20 actions": many_actions, "6 values a feature": few_values}
    for name, make in others.items():
        yield from compare(f"exact depth 2, {name}, 30,000 rows", make(30_000), [("econml greedy", econml_tree, None)])
