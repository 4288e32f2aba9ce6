"""How long commands take from start to exit, beside importing river's bandits."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import timed

PEER = "import river.bandit"
COMMAND = Path(sys.executable).with_name("banditsim")


def seconds(arguments, repeats, **variables):
    def work():
        return subprocess.run(arguments, check=True, capture_output=True, text=True, env=os.environ | variables)

    return timed(work, repeats, time.perf_counter)


def rows():
    peer = seconds([sys.executable, "-c", PEER], 5)[0]
    yield "`banditsim --help`", PEER, peer, seconds([COMMAND, "--help"], 5)[0], 2
    with tempfile.TemporaryDirectory() as cache:
        first, done = seconds([COMMAND, "run", "cosine"], 1, NUMBA_CACHE_DIR=cache)
        assert "Compiling" in done.stderr
        yield "`banditsim run cosine`, the first time", PEER, peer, first, 1 / 24
        yield (
            "`banditsim run cosine`, later",
            PEER,
            peer,
            seconds([COMMAND, "run", "cosine"], 5, NUMBA_CACHE_DIR=cache)[0],
            0.5,
        )
