"""Theorem 1 of Shen, Cai and Song: how the probability of exploring falls over time."""

import numpy as np

import banditsim as bs
from banditsim.studies.scripts import Document, Grid, Line, LineChart, Section, run_script

PAPER = {"clipping": "paper", "rescale": False, "half_life": None}
AGENTS = {
    "UCB": bs.UCB(optimism=1, **PAPER),
    "Thompson": bs.Thompson(spread=1, **PAPER),
    "epsilon-greedy": bs.EpsilonGreedy(epsilon=bs.Decay(0.1, 0.4), **PAPER),
}
WARMUP = 30
CLIP_RATE = 0.05
NOISE = 0.5
EIGENVALUE = 0.5  # the smallest of E[x x'] for x = (1, cos x1, cos x2), whose entries are at most 1


def theorem(agent, first, last, gaps):
    """Theorem 1 for the steps after `first`, up to `last`: an upper bound, or for epsilon-greedy the exact value."""
    if agent == "epsilon-greedy":
        return np.mean(0.1 * np.arange(first + 1, last + 1) ** -0.4 / 2)
    reach = np.sqrt(first) * CLIP_RATE * gaps
    if agent == "UCB":
        bound = 2 * np.exp(-np.sqrt(EIGENVALUE) / 4 * np.abs(np.sqrt(CLIP_RATE) - np.sqrt(EIGENVALUE) * reach))
    else:
        bound = np.exp(-(gaps**2) * first * CLIP_RATE * EIGENVALUE / 2) + 2 * np.exp(-EIGENVALUE * reach / (4 * NOISE))
    return np.minimum(bound, 1).mean()


def study(options):
    world = bs.worlds.Cosine()
    last = 400 if options.quick else 6_400
    looks = [WARMUP, *(step for step in (50, 100, 200, 400, 800, 1_600, 3_200, 6_400) if step <= last)]
    result = bs.replicate(
        world,
        steps=last,
        looks=looks,
        replications=50 if options.quick else 1_000,
        seed=options.seed,
        grid={"agent": AGENTS},
    )
    figures = result.to_frame().query(f"step > {WARMUP}").set_index(["agent", "measure"]).sort_index()
    gaps = world.shortfalls.max(axis=1)  # how much worse the other action is
    steps = np.array(looks[1:])
    lines = []
    rows = []
    powers = {}
    for agent in AGENTS:
        explored, forced = (figures.loc[agent, f"recent_{name}"].value.to_numpy() for name in ("exploration", "forced"))
        said = np.array([theorem(agent, first, step, gaps) for first, step in zip(looks, steps, strict=False)])
        powers[agent] = np.polyfit(np.log(steps[1:]), np.log(explored[1:]), 1)[0]
        lines += [Line(agent, steps, explored), Line(f"{agent}, Theorem 1", steps, said, dashed=True)]
        rows += [
            [agent, *cells] for cells in zip(steps, explored.round(5), forced.round(5), said.round(5), strict=True)
        ]
    grid = Grid(["agent", "up to step", "exploring", "of which forced", "Theorem 1"], rows)
    notes = [
        "Each row averages the steps since the row before. The theorem speaks of the agent's own choice; steps that "
        "clipping forces come on top. Its bounds are averaged over contexts."
    ]
    return Document(
        "The probability of exploring, beside Theorem 1",
        [
            *(
                f"{agent} explores with a chance that falls about as step^{power:.2f}."
                for agent, power in powers.items()
            ),
            "For epsilon-greedy the theorem gives epsilon / 2, a power of -0.4. For the others it gives upper bounds.",
        ],
        sections=[Section("Probability of a non-greedy action", grid, notes=notes)],
        charts=lambda: [LineChart("Exploration", "step", "probability", lines, log_x=True, log_y=True)],
        settings=result.settings(),
    )


if __name__ == "__main__":
    run_script(study, __doc__)
