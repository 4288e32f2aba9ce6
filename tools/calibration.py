"""What the calibration scripts for online runs share: agents, public data sets, and a Markdown table."""

import argparse
import os
from pathlib import Path

import numpy as np

import banditsim as bs
from banditsim.online.simulation.replicate import run_replications

AGENTS = {"ucb": bs.UCB, "ts": bs.Thompson, "eg": bs.EpsilonGreedy}
OPENML = {"credit-g": 31, "banknote": 1462, "electricity": 151, "pc1": 1068, "cmc": 23, "anneal": 2}


def arguments(description, tables):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("tables", nargs="*", default=list(tables), help=f"any of: {', '.join(tables)}")
    parser.add_argument("--replications", type=int, default=1000)
    return parser.parse_args()


def data_set(name, **options):
    """River's sets need nothing. OpenML's are read from openml/ID/dataset.arff under BANDITSIM_TEST_DATA, if set."""
    source = f"river:{name}"
    if name in OPENML:
        folder = os.environ.get("BANDITSIM_TEST_DATA")
        source = Path(folder, "openml", str(OPENML[name]), "dataset.arff") if folder else f"openml:{OPENML[name]}"
    return bs.worlds.Classification.read(source, **options)


def runs(world, agent, replications, steps, **options):
    return run_replications(world, agent, range(replications), steps=steps, **options)


def coverage(table, estimate, truth):
    truth = table[f"true_{truth}"]
    return np.mean((table[f"{estimate}_lower"] <= truth) & (truth <= table[f"{estimate}_upper"]))


def width(table, estimate):
    return np.nanmean(table[f"{estimate}_upper"] - table[f"{estimate}_lower"])


def heading(title, *columns):
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def row(name, *cells, digits=3):
    """Each cell is one figure, or one for each agent."""
    texts = [" / ".join(f"{figure:.{digits}f}" for figure in np.atleast_1d(cell)) for cell in cells]
    print(f"| {name} | {' | '.join(texts)} |", flush=True)
