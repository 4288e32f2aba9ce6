"""Table 4 of Si, Zhang, Zhou and Blanchet: five ways to learn a tree, beside banditsim's default learner."""

import numpy as np

import banditsim as bs
from banditsim.studies.scripts import BarChart, Document, Grid, Section, run_script

WORLD = bs.worlds.Regions()
DELTA = 0.1
ROWS = 3_000
POLICIES = {  # the radius and estimator that it is learnt with, and its published mean, robust and lowest value
    "not robust": (0, "plain", "0.243 ± 0.023", "0.059 ± 0.029", "0.191 ± 0.024"),
    "not robust, full information": (0, "full", "0.246 ± 0.013", "0.067 ± 0.018", "0.195 ± 0.019"),
    "robust, plain": (DELTA, "plain", "0.240 ± 0.012", "0.067 ± 0.018", "0.195 ± 0.018"),
    "robust, full information": (DELTA, "full", "0.246 ± 0.011", "0.078 ± 0.015", "0.203 ± 0.016"),
    "robust, stable": (DELTA, "stable", "0.243 ± 0.013", "0.075 ± 0.016", "0.203 ± 0.017"),
}
DEFAULT = "banditsim's default"


def learn(log):
    """The paper's depth-3 tree has two levels of splits. The paper searches greedily, and has none of our guards."""
    trees = {}
    for name, (delta, estimator, *_) in POLICIES.items():
        for search in ("greedy", "exact"):
            bare = {"estimator": estimator, "search": search, "guards": False, "validate": False}
            trees[name, search] = bs.learn_tree(log, delta=delta, depth=2, **bare).tree
    return trees | {(DEFAULT, "exact"): bs.learn_tree(log, delta=DELTA, depth=2).tree}


def shifted_weights(tests, count, rng):
    """Reweight each of `count` test sets by a tilt of KL size DELTA, in a random direction of features and rewards."""
    columns = np.hstack([tests.context.values, tests.full_rewards])
    columns = ((columns - columns.mean(axis=0)) / columns.std(axis=0)).reshape(count, ROWS, -1)
    tilt = np.einsum("src,sc->sr", columns, rng.normal(size=(count, columns.shape[2])))
    tilt *= np.sqrt(2 * DELTA) / tilt.std(axis=1, keepdims=True)
    for _ in range(5):  # the distance grows about as the square of the tilt
        weights = np.exp(tilt)
        weights /= weights.sum(axis=1, keepdims=True)
        tilt *= np.sqrt(DELTA / (weights * np.log(ROWS * weights)).sum(axis=1, keepdims=True))
    return weights


def experiment(seed, shifted_sets):
    """For each tree: its mean and robust value on a test set, and its lowest mean over the shifted test sets."""
    train, test, tests = (WORLD.log(ROWS * sets, seed=3 * seed + at) for at, sets in enumerate((1, 1, shifted_sets)))
    weights = shifted_weights(tests, shifted_sets, np.random.default_rng(seed))
    figures = {}
    for key, tree in learn(train).items():
        values = (bs.evaluate(test, tree, delta=delta, estimator="full").value for delta in (0, DELTA))
        rewards = tests.full_rewards[np.arange(len(tests)), tree.predict(tests.context)].reshape(weights.shape)
        figures[key] = [*values, (weights * rewards).sum(axis=1).min()]
    return figures


def study(options):
    repeats = 2 if options.quick else 100
    shifted_sets = 5 if options.quick else 100
    found = [experiment(options.seed * repeats + repeat, shifted_sets) for repeat in range(repeats)]
    figures = {key: np.array([each[key] for each in found]) for key in found[0]}
    robust = {key: table[:, 1].mean() for key, table in figures.items()}

    rows = []
    for (name, search), table in figures.items():
        if search == "greedy":
            rows.append([name, "published", *POLICIES[name][2:]])
        rows.append([name, search, *(f"{column.mean():.3f} ± {column.std(ddof=1):.3f}" for column in table.T)])
    notes = [f"Mean ± spread over {repeats} experiments. The lowest is over {shifted_sets} randomly tilted test sets."]
    grid = Grid(["policy", "search", "mean value", "robust value", "lowest shifted value"], rows)
    labels = [f"{name} ({search})" for name, search in robust]
    return Document(
        "Robust learning, beside the paper's Table 4",
        [
            f"banditsim's default learner reaches a robust value of {robust[DEFAULT, 'exact']:.3f}. The paper reports "
            "0.075 for its stable learner, and 0.078 with full information.",
            f"Our stable learner reaches {robust['robust, stable', 'greedy']:.3f} with greedy search and "
            f"{robust['robust, stable', 'exact']:.3f} with exact search; a learner that is not robust, "
            f"{robust['not robust', 'greedy']:.3f} and {robust['not robust', 'exact']:.3f}.",
        ],
        sections=[Section("Table 4", grid, notes=notes)],
        charts=lambda: [BarChart("Robust value on a test set", f"at radius {DELTA}", labels, list(robust.values()))],
        settings={"experiments": repeats, "rows": ROWS, "delta": DELTA, "seed": options.seed, **WORLD.settings()},
    )


if __name__ == "__main__":
    run_script(study, __doc__)
