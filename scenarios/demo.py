"""Three agents learn on real data, and their DREAM intervals are set beside the truth."""

import banditsim as bs
from banditsim.studies.scripts import Document, Grid, Line, LineChart, Section, run_script

AGENTS = {"UCB": bs.UCB(), "Thompson sampling": bs.Thompson(), "Epsilon-greedy": bs.EpsilonGreedy()}
CREDIT = (
    "The data are the Statlog Image Segmentation set of the UCI Machine Learning Repository, which comes with the "
    "river package."
)


def holds_truth(run):
    return run.dream.covers(run.truth.dream)


def table_row(name, repeats):
    first = repeats[0]
    interval = f"{first.dream.lower:.1%} to {first.dream.upper:.1%}"
    held = f"{sum(map(holds_truth, repeats))} of {len(repeats)} runs"
    return [name, f"{first.dream.value:.1%}", interval, f"{first.truth.dream:.1%}", held]


def chart(name, world, looks, seed):
    """A shorter run with the same seed is the beginning of the longer one."""
    runs = [bs.simulate(world, AGENTS[name], steps=steps, seed=seed) for steps in looks]
    estimate = Line(
        "estimate, with its 95% interval",
        looks,
        [100 * run.dream.value for run in runs],
        [100 * run.dream.lower for run in runs],
        [100 * run.dream.upper for run in runs],
    )
    truth = Line("truth", looks, [100 * run.truth.dream for run in runs], dashed=True)
    return LineChart(name, "decisions so far", "average accuracy so far (%)", [estimate, truth])


def study(options):
    steps = 600 if options.quick else 3_000
    count = 10 if options.quick else 100
    seeds = range(options.seed * count, (options.seed + 1) * count)
    looks = list(range(200, steps + 1, 100))
    world = bs.worlds.Classification.read("river:ImageSegments")
    rows = []
    held = 0
    for name, agent in AGENTS.items():
        repeats = [bs.simulate(world, agent, steps=steps, seed=seed) for seed in seeds]
        rows.append(table_row(name, repeats))
        held += sum(map(holds_truth, repeats))
    runs = count * len(AGENTS)
    verdict = [
        f"The 95% intervals held the true accuracy in {held} of {runs} runs ({held / runs:.0%}).",
        f"In each run an agent sees {steps:,} patches of outdoor photographs, and guesses which of "
        f"{len(world.actions)} things each one shows, such as sky or grass. It learns only whether it was right.",
    ]
    notes = [
        "The accuracy is that of the agent's best guesses, averaged over the run. The estimate and its interval come "
        "from DREAM, a doubly robust method that uses only what the agent saw, and allows for the guesses that it made "
        "in order to explore. The truth comes from the labels, which the agent never sees.",
        "The first three figures and the charts are those of each agent's first run.",
        CREDIT,
    ]
    grid = Grid(["agent", "estimate", "95% interval", "truth", "interval held the truth in"], rows)
    return Document(
        "Can an agent tell how accurate it is while it learns?",
        verdict,
        sections=[Section("Accuracy", grid, notes=notes)],
        charts=lambda: [chart(name, world, looks, seeds[0]) for name in AGENTS],
        settings={"runs of each agent": count, "decisions in a run": steps, "seed": options.seed},
    )


if __name__ == "__main__":
    run_script(study, __doc__)
