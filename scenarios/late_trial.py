"""Plan a trial with late outcomes: how soon does it stop, and how often wrongly, if the drug works or does not?"""

from dataclasses import replace

import numpy as np

import banditsim as bs
from banditsim.studies.scripts import run_script

TARGET = 0.5  # the share of patients that must recover


def clinic(benefit):
    """The drug adds up to `benefit` to the chance of recovery, the more so the higher a patient's marker."""

    def recovery(patients):
        age, marker = patients.T
        usual = 0.45 - 0.2 * age
        return np.column_stack([usual, usual - 0.05 + benefit * marker])

    return bs.worlds.Function(
        context=lambda rng, n: rng.random((n, 2)),
        mean=recovery,
        noise="bernoulli",
        actions=["usual care", "drug"],
        features=["age", "marker"],
        name=f"benefit {benefit}",
    )


TRIAL = {
    "steps": 5_000,
    "arrivals": bs.Arrivals("poisson", rate=3),  # patients a day
    "delay": bs.Delay(mean=28, success_mean=14, kind="fixed", lost=0.02),  # good news comes sooner; some never comes
    "window": 35,  # days after which a patient who was lost is left out
    "stop_below": TARGET,
    "stop_above": TARGET,
}


def study(options):
    worlds = {"useless drug": clinic(0.0), "borderline drug": clinic(0.39), "good drug": clinic(0.6)}
    example = bs.simulate(worlds["good drug"], bs.Thompson(), seed=options.seed, **TRIAL).document()
    plan = bs.replicate(
        agent=bs.Thompson(),
        grid={"world": worlds},
        replications=10 if options.quick else 1_000,
        estimators=["sequence"],
        seed=options.seed,
        title=f"A trial that stops once a recovery rate of {TARGET:.0%} is reached, or out of reach",
        **TRIAL,
    ).document()
    return replace(
        plan,
        verdict=[*plan.verdict, f"One trial of the good drug: {' '.join(example.verdict[:2])}"],
        charts=lambda: [replace(example.charts()[0], title="One trial of the good drug"), *plan.charts()[:2]],
    )


if __name__ == "__main__":
    run_script(study, __doc__)
