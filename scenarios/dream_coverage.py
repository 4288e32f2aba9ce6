"""The simulation of Shen, Cai and Song: coverage, bias and standard errors of DREAM for the optimal value."""

import banditsim as bs
from banditsim.studies.scripts import Document, Grid, Line, LineChart, Section, run_script

# 30 uniform steps, then eigenvalue clipping at 0.05
PAPER = {"clipping": "paper", "rescale": False, "half_life": None}
AGENTS = {
    "UCB": bs.UCB(optimism=1, **PAPER),
    "Thompson": bs.Thompson(spread=1, **PAPER),
    "epsilon-greedy": bs.EpsilonGreedy(epsilon=bs.Decay(0.1, 0.4), **PAPER),
}
CASES = {
    "both models right": {},
    "reward model wrong": {"world": bs.worlds.Cosine(features="spare")},  # as the authors have it: two spare features
    "exploration model wrong": {"exploration": 0.5},
    "reward model lacks cos x2": {"world": bs.worlds.Cosine(features="mixed")},  # ours: it cannot express the truth
}
CHARTS = {"coverage": ("Coverage", 0.95), "bias": ("Bias", 0), "se_ratio": ("Standard error over spread", 1)}


def study(options):
    replications = 30 if options.quick else 1_000
    result = bs.replicate(
        bs.worlds.Cosine(),
        steps=200,
        looks=[100] if options.quick else range(50, 200, 25),
        replications=replications,
        seed=options.seed,
        exploration="share",
        variance="published",
        grid={"agent": AGENTS},
        cases=CASES,
    )
    everything = result.to_frame()
    own = everything.query("subject == 'dream' and target == 'own' and measure == 'coverage' and step == 200")
    figures = everything.query("target == 'optimal'")
    baseline = figures.query("subject == 'mean_reward' and case == 'both models right'").assign(case="mean reward")
    curves = {
        key: rows
        for part in (figures.query("subject == 'dream'"), baseline)
        for key, rows in part.groupby(["agent", "case", "measure"])
    }
    cases = [*CASES, "mean reward"]

    def at_end(agent, case, measure):
        return curves[agent, case, measure].value.iloc[-1]

    def spanned(case):
        shares = [at_end(agent, case, "coverage") for agent in AGENTS]
        return f"{min(shares):.1%} to {max(shares):.1%}"

    def chart(agent, measure):
        title, ideal = CHARTS[measure]
        lines = [Line(case, curves[agent, case, measure].step, curves[agent, case, measure].value) for case in cases]
        return LineChart(f"{agent}: {title.lower()}", "step", title.lower(), lines, {"ideal": ideal})

    rows = [
        [
            agent,
            case,
            f"{at_end(agent, case, 'coverage'):.1%}",
            *(round(at_end(agent, case, m), 3) for m in list(CHARTS)[1:]),
        ]
        for agent in AGENTS
        for case in cases
    ]
    notes = [
        f"Coverage near 95% has a Monte Carlo error of {(0.95 * 0.05 / replications) ** 0.5:.1%}.",
        f"DREAM covers its own target, the policies it used, in {own.value.min():.1%} to {own.value.max():.1%}.",
    ]
    grid = Grid(["agent", "case", "coverage", "bias", "se / spread"], rows)
    return Document(
        "DREAM on the cosine world, with the paper's settings",
        [
            f"With both models right, the 95% interval holds the optimum in {spanned('both models right')} of runs.",
            f"With the paper's wrong reward model it does in {spanned('reward model wrong')}, and with its wrong "
            f"exploration model in {spanned('exploration model wrong')}.",
            f"The mean reward's interval holds it in {spanned('mean reward')}.",
            f"If the model cannot express the best policy, DREAM does in {spanned('reward model lacks cos x2')}.",
        ],
        sections=[Section("For the optimal value, at step 200", grid, notes=notes)],
        charts=lambda: [chart(agent, measure) for measure in CHARTS for agent in AGENTS],
        settings=result.settings(),
    )


if __name__ == "__main__":
    run_script(study, __doc__)
