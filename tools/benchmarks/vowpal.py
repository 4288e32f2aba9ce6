"""Vowpal Wabbit as the peer of the benchmark of learning. It gets its lines of text ready made."""

import time

import numpy as np
import pandas as pd
import vowpalwabbit


def word(text):
    return str(text).replace(" ", "_").replace(":", "_").replace("|", "_")


def lines_of(table, *, raw_indicators=True):
    """Each row's features. Numbers are standardised, and columns of 0 and 1 too unless `raw_indicators`."""
    table = pd.DataFrame(table)
    if not len(table.columns):
        return [""] * len(table)
    table = pd.get_dummies(table).astype(float)
    standardised = ((table - table.mean()) / table.std(ddof=0)).fillna(0.0)
    if raw_indicators:
        is_indicator = table.isin((0, 1)).all()
        standardised.loc[:, is_indicator] = table.loc[:, is_indicator]
    names = [word(name) for name in table.columns]
    return [" ".join(f"{names[at]}:{row[at]:.5g}" for at in np.flatnonzero(row)) for row in standardised.to_numpy()]


def choices(setting, contexts, offers, rewards, seed=0):
    """The slot that it takes in each request, and its time for a decision and its reward.

    `contexts` has a line for each request, `offers` a list of lines, and `rewards` a list of what each of those pays.
    """
    workspace = vowpalwabbit.Workspace(f"--cb_explore_adf -q ui {setting} --quiet")
    requests = [[f"shared |u one {context}", *offer] for context, offer in zip(contexts, offers, strict=True)]
    draws = np.random.default_rng(seed).random(len(requests)).tolist()
    slots = []
    started = time.process_time()
    for lines, paid, left in zip(requests, rewards, draws, strict=True):
        chances = workspace.predict(lines)
        slot = 0
        while slot < len(chances) - 1 and left >= chances[slot]:
            left -= chances[slot]
            slot += 1
        lines[slot + 1] = f"0:{-paid[slot]:.5g}:{max(chances[slot], 1e-6):.5g} {lines[slot + 1]}"
        workspace.learn(lines)
        slots.append(slot)
    return np.array(slots), (time.process_time() - started) / len(slots)


def mistakes(setting, contexts, labels):
    """Those of one pass over a table of classes."""
    workspace = vowpalwabbit.Workspace(f"--cbify {labels.max() + 1} --cb_explore_adf {setting} --quiet")
    for context, label in zip(contexts, labels, strict=True):
        workspace.learn(f"{label + 1} | {context}")
    return round(workspace.get_sum_loss())
