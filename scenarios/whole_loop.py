"""The whole loop: run a bandit, learn a robust tree from its log, and deploy the tree in a market that has turned."""

import numpy as np

import banditsim as bs
from banditsim.studies.scripts import Document, Grid, Line, LineChart, Section, run_script

DELTA = 0.1
NOISE = np.array([0.1, 1.0])  # the bold offer's profit is far less certain
DOWNTURNS = [0, 0.1, 0.2, 0.3, 0.4]


def market(downturn=0.0):
    """In a downturn, customers are less loyal and each offer earns less, both by that many standard deviations."""
    world = bs.worlds.Function(
        context=lambda rng, n: rng.random((n, 3)),
        mean=lambda x: np.column_stack([np.full(len(x), 0.8), 0.2 + 1.6 * x[:, 0]]) - downturn * NOISE,
        noise=NOISE,
        actions=["steady", "bold"],
        features=["loyalty", "income", "age"],
        name="market",
    )
    return bs.worlds.Shifted(world, {"loyalty": -downturn / 2})


def study(options):
    steps = 3_000 if options.quick else 30_000
    agent = bs.EpsilonGreedy(epsilon=0.3)  # plenty of exploration, so that the log can judge other policies
    run = bs.simulate(market(), agent, steps=steps, seed=options.seed)
    radii = {"plain tree": 0, "robust tree": DELTA}
    learned = {name: bs.learn_tree(run.log, delta=delta, depth=1, seed=options.seed) for name, delta in radii.items()}
    policies = {"bandit's policy": run.policy} | {name: result.tree for name, result in learned.items()}

    markets = [market(downturn) for downturn in DOWNTURNS]
    earned = {name: [world.true_value(policy) for world in markets] for name, policy in policies.items()}
    first, last = ({name: values[at] for name, values in earned.items()} for at in (0, -1))

    grid = Grid(["downturn", *map(str, DOWNTURNS)], [[name, *np.round(values, 3)] for name, values in earned.items()])
    trees = [
        Section(
            f"The {name}", verbatim=str(result.tree), notes=[f"Held out, at radius {radii[name]}: {result.held_out}."]
        )
        for name, result in learned.items()
    ]
    lines = [Line(name, DOWNTURNS, values) for name, values in earned.items()]
    return Document(
        "From a bandit's log to a tree that survives a downturn",
        [
            f"In an unchanged market the robust tree earns {first['robust tree']:.3f} and the plain tree "
            f"{first['plain tree']:.3f}. In the deepest downturn they earn {last['robust tree']:.3f} and "
            f"{last['plain tree']:.3f}.",
            f"After {steps:,} customers the bandit's policy is worth {run.current} a customer.",
        ],
        sections=[Section("True profit a customer after deployment", grid), *trees],
        charts=lambda: [
            LineChart("After deployment", "downturn", "profit a customer", lines),
            run.document().charts()[0],
        ],
        settings={"delta": DELTA, **run.settings()},
    )


if __name__ == "__main__":
    run_script(study, __doc__)
