"""What replications cost beside one long run, and what a second core gains. The second row needs two idle cores."""

import time

from benchmarks.timing import timed

import banditsim as bs

WORLD = bs.worlds.Cosine()
LARGE = 500_000  # replications of 200 steps


def best_seconds(work, repeats):
    return timed(work, repeats, time.perf_counter)[0]


def study(replications, jobs):
    return bs.replicate(WORLD, steps=200, replications=replications, jobs=jobs).to_dict()


def short_runs():
    """At most five times as long as the one run is a ratio of at least 0.2."""
    bs.simulate(WORLD), study(10, 1)
    one_run = best_seconds(lambda: bs.simulate(WORLD, steps=2_000_000).to_dict(), 5)
    many = best_seconds(lambda: study(10_000, 1), 5)
    return "10,000 replications of 200 cosine steps, one core", "one run of 2,000,000 steps", one_run, many, 0.2


def rows():
    yield short_runs()
    one_core, two_cores = (best_seconds(lambda jobs=jobs: study(LARGE, jobs), 1) for jobs in (1, 2))
    yield f"{LARGE:,} replications of 200 cosine steps, two cores", "one core", one_core, two_cores, 1.7
