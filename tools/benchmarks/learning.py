"""How well and how fast the reward models learn, beside Vowpal Wabbit in one run. Prints Markdown tables.

    python tools/benchmarks/learning.py [mistakes] [catalogue] [speed] [--data FOLDER]

`mistakes` reads every Parquet file in the folder, by default $BANDITSIM_TEST_DATA/bakeoff, with the class in `label`.
Vowpal Wabbit gets its lines of text ready made. Our agents have their defaults, and `simulate` is timed whole.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import vowpalwabbit

import banditsim as bs

# The best of twelve settings on the twenty sets of the bakeoff.
CLASSIFYING = "--cb_explore_adf --cb_type mtr --squarecb --gamma_scale 1000 --gamma_exponent 0.5 -b 20"
RANKING = [
    *(f"--squarecb --gamma_scale {scale}" for scale in (10, 100, 1000)),
    *(f"--epsilon {epsilon}" for epsilon in (0.02, 0.1)),
]
AGENTS = {  # each with the most mistakes that it should make, as a share of Vowpal Wabbit's
    "Flexible UCB": (bs.UCB(model="flexible"), 0.55),
    "Flexible Thompson": (bs.Thompson(model="flexible"), 0.6),
    "Flexible epsilon-greedy": (bs.EpsilonGreedy(model="flexible"), 1.1),
    "Ridge UCB": (bs.UCB(), 0.97),
    "Ridge Thompson": (bs.Thompson(), 1.1),
    "Ridge epsilon-greedy": (bs.EpsilonGreedy(), 1.1),
}


def cells(row):
    return " ".join(f"x{at}:{cell:.5f}" for at, cell in enumerate(row) if cell)


def head(*names):
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def line(*values):
    print(
        f"| {' | '.join(f'{value:.3g}' if isinstance(value, float) else str(value) for value in values)} |", flush=True
    )


def vowpal_mistakes(context, labels):
    table = pd.get_dummies(context).astype(float)
    table = ((table - table.mean()) / table.std(ddof=0)).fillna(0.0).to_numpy()
    workspace = vowpalwabbit.Workspace(f"--cbify {labels.max() + 1} {CLASSIFYING} --quiet")
    for row, label in zip(table.tolist(), labels, strict=True):
        workspace.learn(f"{label + 1} | {cells(row)}")
    return round(workspace.get_sum_loss())


def mistakes(folder):
    """One pass over each set, in file order."""
    paths, ratios = sorted(folder.glob("*.parquet")), []
    if not paths:
        sys.exit(f"There is no Parquet file in {folder}. Name a folder with --data.")
    head("Set", "Vowpal Wabbit's mistakes", *AGENTS)
    for path in paths:
        context = pd.read_parquet(path)
        labels = pd.factorize(context.pop("label"), sort=True)[0]
        world, theirs = bs.worlds.Classification(context, labels, order="file"), vowpal_mistakes(context, labels)
        runs = (bs.simulate(world, agent, steps=len(labels)) for agent, _ in AGENTS.values())
        ratios.append([run.regret / theirs for run in runs])
        line(path.stem, theirs, *ratios[-1])
    table = pd.DataFrame(ratios, columns=list(AGENTS))
    for name, (_, target) in AGENTS.items():
        yield f"{name}: mistakes, geometric mean", float(np.exp(np.log(table[name]).mean())), target
    yield "Flexible UCB over ridge UCB, on the worst set", (table["Flexible UCB"] / table["Ridge UCB"]).max(), 1.1


def vowpal_ranking(world, log, means, setting):
    """Its regret and its time a decision, on the contexts, offers and rewards of a log."""
    items = [f"|i id{at} {cells(row)}" for at, row in enumerate(world.action_features.values.tolist())]
    workspace = vowpalwabbit.Workspace(f"--cb_explore_adf -q ui {setting} --quiet")
    draws, regret, seconds = np.random.default_rng(0).random(len(log)), 0.0, 0.0
    for step, row in enumerate(log.context.values.tolist()):
        offered = np.flatnonzero(log.available[step])
        lines = [f"shared |u one {cells(row)}", *(items[item] for item in offered)]
        started = time.process_time()
        chances = workspace.predict(lines)
        seconds += time.process_time() - started
        place = int(np.searchsorted(np.cumsum(chances), draws[step] * sum(chances)))
        lines[place + 1] = f"0:{-log.full_rewards[step, offered[place]]:.5f}:{chances[place]:.6g} {lines[place + 1]}"
        started = time.process_time()
        workspace.learn(lines)
        seconds += time.process_time() - started
        regret += means[step, offered].max() - means[step, offered[place]]
    return regret, seconds / len(log)


def simulated(world, agent, steps, **options):
    bs.simulate(world, agent, steps=100)
    started = time.process_time()
    run = bs.simulate(world, agent, steps=steps, **options)
    return run.regret, (time.process_time() - started) / steps


def catalogue(_, steps=6_000, seeds=3):
    results = {}
    for seed in range(seeds):
        world = bs.worlds.Catalogue(items=100, on_offer=20, seed=seed)
        log = world.log(steps)
        means = world.coefficients[:, 0] + log.context.values @ world.coefficients[:, 1:].T
        for setting in RANKING:
            results.setdefault(setting, []).append(vowpal_ranking(world, log, means, setting))
        for name in ("Ridge UCB", "Ridge Thompson", "Flexible UCB"):
            results.setdefault(name, []).append(simulated(world, AGENTS[name][0], steps))
    results = {name: np.mean(runs, axis=0) for name, runs in results.items()}
    head(f"100 items, 20 on offer, {steps:,} steps", "Regret", "µs a decision")
    for name, (regret, seconds) in results.items():
        line(name, round(regret), round(seconds * 1e6))
    ratios = results["Ridge UCB"] / results[min(RANKING, key=lambda setting: results[setting][0])]
    yield "Catalogue, UCB: regret", ratios[0], 0.6
    yield "Catalogue, UCB: time a decision", ratios[1], 1.0


def speed(_):
    sys.path.insert(0, str(Path(__file__).parent.parent))
    from benchmarks.online import vowpal_step

    world, agent = bs.worlds.Linear(actions=2, features=20), bs.UCB(model="flexible")
    head("K=2, d=20", "Flexible UCB, µs a step", "Vowpal Wabbit")
    for steps, repeats, target in ((5_000, 3, 15.0), (1_000_000, 1, 3.0)):
        theirs = vowpal_step(world.log(20_000))
        ours = min(simulated(world, agent, steps)[1] for _ in range(repeats))
        line(f"{steps:,} steps", ours * 1e6, theirs * 1e6)
        yield f"Flexible UCB: time of {steps:,} steps", ours / theirs, target


def main():
    parts = {"mistakes": mistakes, "catalogue": catalogue, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of: {', '.join(parts)}")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("BANDITSIM_TEST_DATA", "."), "bakeoff"))
    options = parser.parse_args()
    results = [result for part in options.parts for result in parts[part](options.data)]
    head("Figure", "Ratio", "Target")
    for name, ratio, target in results:
        line(name, ratio, f"{target:g}{' (missed)' * bool(ratio > target)}")
    sys.exit(any(ratio > target for _, ratio, target in results))


if __name__ == "__main__":
    main()
