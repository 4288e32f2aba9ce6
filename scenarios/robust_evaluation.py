"""Tables 2 and 3 of Si, Zhang, Zhou and Blanchet: three estimators of one tree's robust value."""

import numpy as np

import banditsim as bs
from banditsim.studies.scripts import Document, Grid, Line, LineChart, Section, run_script

WORLD = bs.worlds.Regions()
RADII = [0, 0.2, 0.4, 0.6, 0.8]
TABLE_2 = {  # mean and spread at radius 0.2, for 1,000, 10,000 and 100,000 rows
    "plain": [(0.0294, 0.0312), (0.0258, 0.0101), (0.0247, 0.0030)],
    "full": [(0.0267, 0.0099), (0.0254, 0.0034), (0.0247, 0.0010)],
    "stable": [(0.0256, 0.0207), (0.0255, 0.0066), (0.0245, 0.0021)],
}
TABLE_3 = {  # one log of 100,000 rows, at each radius
    "plain": [0.2489, 0.0243, -0.0587, -0.1207, -0.1723],
    "full": [0.2492, 0.0253, -0.0588, -0.1215, -0.1741],
    "stable": [0.2470, 0.0259, -0.0576, -0.1198, -0.1716],
}


def tree(x):
    """A stand-in for the paper's tree, which splits at the corners of the regions."""
    return np.where(x[:, 5] < 0.6, np.where(x[:, 7] < 0.3, 2, 1), np.where(x[:, 7] < 0.8, 0, 3))


def estimates(log, delta):
    chosen = tree(log.context.values)
    return {name: bs.evaluate(log, chosen, delta=delta, estimator=name) for name in TABLE_2}


def coverage(results, truth):
    """Among the logs that got both bounds."""
    return np.mean([each[0].covers(truth) for each in results if each[0].width is not None])


def study(options):
    logs = 5 if options.quick else 100
    sizes = [1_000, 10_000] if options.quick else [1_000, 10_000, 100_000]
    truths = [WORLD.true_value(tree, delta) for delta in RADII]
    seeds = iter(range(1_000 * options.seed, 1_000 * (options.seed + 1)))

    by_size = []
    spreads = {name: [] for name in TABLE_2}
    for column, rows in enumerate(sizes):
        found = [estimates(WORLD.log(rows, seed=next(seeds)), 0.2) for _ in range(logs)]
        for name, published in TABLE_2.items():
            values = np.array([each[name].value for each in found])
            covered = coverage([each[name] for each in found], truths[1])
            spreads[name].append(values.std(ddof=1))
            ours, theirs = (
                "{:.4f} ± {:.4f}".format(*pair) for pair in [(values.mean(), spreads[name][-1]), published[column]]
            )
            by_size.append([name, rows, ours, theirs, f"{covered:.0%}"])

    log = WORLD.log(sizes[-1], seed=next(seeds))
    found = [estimates(log, delta) for delta in RADII]
    curves = {name: [each[name].value for each in found] for name in TABLE_3}
    curves["plain"][0] = found[0]["plain"].estimators["ips"].value  # at radius 0 it is IPS; the dual is degenerate
    by_radius = [["true value", *np.round(truths, 4)]]
    for name, published in TABLE_3.items():
        by_radius += [[name, *np.round(curves[name], 4)], [f"{name}, published", *published]]

    values = [*(Line(name, RADII, curve) for name, curve in curves.items()), Line("true", RADII, truths, dashed=True)]
    errors = [Line(name, sizes, spread) for name, spread in spreads.items()]
    gap = max(np.abs(np.subtract(curves[name], TABLE_3[name])).max() for name in TABLE_3)
    return Document(
        "Robust evaluation, beside the paper's Tables 2 and 3",
        [
            f"The tree's true robust value at radius 0.2 is {truths[1]:.4f}. With 1,000 rows the stable estimator's "
            f"spread is {spreads['stable'][0]:.4f}, and the plain one's {spreads['plain'][0]:.4f}.",
            f"On one log of {sizes[-1]:,} rows, every estimate is within {gap:.4f} of the published one.",
        ],
        sections=[
            Section(
                f"Table 2: mean ± spread over {logs} logs, at radius 0.2",
                Grid(["estimator", "rows", "ours", "published", "our 95% interval covers"], by_size),
            ),
            Section(f"Table 3: one log of {sizes[-1]:,} rows", Grid(["radius", *map(str, RADII)], by_radius)),
        ],
        charts=lambda: [
            LineChart("Robust value against radius", "KL radius", "robust value", values),
            LineChart("Spread against size", "rows", "spread of the estimate", errors, log_x=True, log_y=True),
        ],
        settings={"logs": logs, "seed": options.seed, **WORLD.settings()},
    )


if __name__ == "__main__":
    run_script(study, __doc__)
