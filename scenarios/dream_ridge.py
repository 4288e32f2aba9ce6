"""Theorems 3 and 4 of Shen, Cai and Song: the online ridge estimator has a thin tail and becomes normal."""

from statistics import NormalDist

import numpy as np

import banditsim as bs
from banditsim.studies.scripts import Document, Grid, Line, LineChart, Section, run_script

PAPER = {"clipping": "paper", "rescale": False, "half_life": None}
AGENTS = {
    "UCB": bs.UCB(optimism=1, **PAPER),
    "Thompson": bs.Thompson(spread=1, **PAPER),
    "epsilon-greedy": bs.EpsilonGreedy(epsilon=bs.Decay(0.1, 0.4), **PAPER),
}
WORLD = bs.worlds.Cosine()
ACTION = 1
CONTEXT = [0.5, 0.0]  # cos x1 and cos x2
FAR = 0.5  # the summed error of the coefficients whose tail is measured


def one_run(agent, looks, seed):
    """At each look: the summed error of one action's coefficients, and its mean's error in standard errors."""
    truth = WORLD.coefficients[ACTION]
    found = []

    def watch(simulation):  # a SimPy process; `look` decisions have been made at time `look`
        for look in looks:
            yield simulation.env.timeout(look - simulation.env.now)
            base, first, second, mean = (
                simulation.mean_intervals(x)[ACTION] for x in ([0, 0], [1, 0], [0, 1], CONTEXT)
            )
            fitted = np.array([base.value, first.value - base.value, second.value - base.value])
            found.append([np.abs(fitted - truth).sum(), (mean.value - truth @ [1, *CONTEXT]) / mean.se])

    bs.simulate(WORLD, agent, steps=looks[-1] + 1, seed=seed, log=False, processes=[watch])
    return found


def study(options):
    runs, looks = (15, [50, 200]) if options.quick else (1_000, [50, 100, 200, 400, 800, 1_600, 3_200])
    normal = [NormalDist().inv_cdf((rank + 0.5) / runs) for rank in range(runs)]
    tails = []
    quantiles = []
    rows = []
    verdict = []
    for name, agent in AGENTS.items():
        misses, scores = np.array([one_run(agent, looks, options.seed * runs + run) for run in range(runs)]).T
        far = (misses > FAR).mean(axis=1)
        covered = (np.abs(scores) < 1.96).mean(axis=1)
        tails.append(Line(name, looks, far))
        quantiles.append(Line(name, normal, np.sort(scores[-1])))
        for at, look in enumerate(looks):
            moments = scores[at].mean().round(2), scores[at].std().round(2)
            rows.append([name, look, f"{far[at]:.1%}", *moments, f"{covered[at]:.1%}"])
        verdict.append(
            f"{name}: the coefficients are off by over {FAR} in {far[0]:.0%} of runs at step {looks[0]} and in "
            f"{far[-1]:.0%} at step {looks[-1]:,}, where the 95% interval for a mean covers in {covered[-1]:.1%}."
        )
    quantiles.append(Line("normal", normal, normal, dashed=True))
    grid = Grid(["agent", "step", f"off by over {FAR}", "mean of z", "spread of z", "coverage"], rows)
    notes = [f"z is the error of action {ACTION}'s mean at {CONTEXT} over its standard error. It tends to N(0, 1)."]
    return Document(
        "The ridge estimator's tail and normality",
        verdict,
        sections=[Section("Over time", grid, notes=notes)],
        charts=lambda: [
            LineChart("Tail (Theorem 3)", "step", f"share of runs off by over {FAR}", tails, log_y=True),
            LineChart(f"Normality at step {looks[-1]:,} (Theorem 4)", "normal quantile", "quantile of z", quantiles),
        ],
        settings={"runs": runs, "seed": options.seed, **WORLD.settings(), **PAPER},
    )


if __name__ == "__main__":
    run_script(study, __doc__)
