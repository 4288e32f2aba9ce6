"""The replay of Shen, Cai and Song on SEA data: OpenML's two sets, or with --river, river's generator."""

import banditsim as bs
from banditsim.studies.scripts import Document, Grid, Line, LineChart, Section, run_script

PAPER = {"clipping": bs.Clipping(warmup=20, budget=None, greedy_share=0, floor=0), "rescale": False, "half_life": None}
AGENTS = {
    "UCB": bs.UCB(optimism=2, **PAPER),
    "Thompson": bs.Thompson(spread=0.5, **PAPER),
    "epsilon-greedy": bs.EpsilonGreedy(epsilon=bs.Decay(1, 1 / 3), **PAPER),
}


def data_sets(options):
    if options.river or (options.quick and options.openml_server is None):
        rows = 2_000 if options.quick else 50_000
        return {"SEA": bs.worlds.Sea(rows=rows), "SEA, 10% flipped": bs.worlds.Sea(rows=rows, label_noise=0.1)}
    try:
        read = bs.worlds.Classification.read
        return {name: read(f"openml:{name}", openml_server=options.openml_server) for name in ("SEA(50)", "SEA(50000)")}
    except bs.InputError as error:
        raise bs.InputError(f"{error} To do without OpenML, add --river.") from error


def as_in_the_paper(name, data):
    """Standardised features, and noise on the reward."""
    values = data.table.values
    standardised = (values - values.mean(axis=0)) / values.std(axis=0)
    return bs.worlds.Classification(standardised, data.label_index, noise=0.5, name=name)


def study(options):
    worlds = {name: as_in_the_paper(name, data) for name, data in data_sets(options).items()}
    result = bs.replicate(
        steps=200,
        looks=[100] if options.quick else range(50, 200, 25),
        replications=20 if options.quick else 1_000,
        seed=options.seed,
        exploration="share",
        variance="published",
        grid={"world": worlds, "agent": AGENTS},
    )
    curves = dict(list(result.to_frame().groupby(["world", "agent", "subject", "target", "measure"])))
    shown = {
        "holds 1": ("dream", "optimal", "coverage"),
        "holds its own target": ("dream", "own", "coverage"),
        "mean reward holds 1": ("mean_reward", "optimal", "coverage"),
        "DREAM's estimate": ("dream", "own", "estimate"),
        "last policy's accuracy": ("run", "own", "policy_value"),
    }
    ends = {(w, a): [curves[w, a, *key].value.iloc[-1] for key in shown.values()] for w in worlds for a in AGENTS}
    optimal, own, *_ = (f"{min(column):.1%} to {max(column):.1%}" for column in zip(*ends.values(), strict=True))

    def chart(world):
        lines = [
            Line(f"{agent} {words}", rows.step, rows.value, dashed=words == "holds 1")
            for words in ("holds its own target", "holds 1")
            for agent in AGENTS
            for rows in [curves[world, agent, *shown[words]]]
        ]
        return LineChart(f"Coverage on {world}", "step", "share of runs", lines, {"promised": 0.95})

    grid = Grid(["data", "agent", *shown], [[*key, *(f"{cell:.1%}" for cell in cells)] for key, cells in ends.items()])
    return Document(
        "DREAM on SEA data, with the paper's settings",
        [
            f"The 95% interval holds its own target, the accuracy of the greedy policies used, in {own} of runs.",
            f"It holds 1, the value of knowing every label, in {optimal}: no policy is that good after 200 steps.",
        ],
        sections=[Section("At step 200", grid)],
        charts=lambda: [chart(world) for world in worlds],
        settings=result.settings(),
    )


def more_options(parser):
    parser.add_argument("--river", action="store_true", help="generate the data, as --quick does; no download")
    parser.add_argument("--openml-server", metavar="URL", help="an OpenML server to use")


if __name__ == "__main__":
    run_script(study, __doc__, more_options=more_options)
