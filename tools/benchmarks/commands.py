"""How long commands take from start to exit, and `serve` to its first decision, beside importing river's bandits."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests
from benchmarks.timing import timed

PEER = "import river.bandit"
COMMAND = Path(sys.executable).with_name("banditsim")
REPEATS = 5


def seconds(arguments, repeats=REPEATS, **variables):
    def work():
        subprocess.run(arguments, check=True, capture_output=True, env=os.environ | variables)

    return timed(work, repeats, time.perf_counter)[0]


def seconds_to_first_decision(**variables):
    with tempfile.TemporaryDirectory() as folder, requests.Session() as session:
        session.trust_env = False  # no proxy
        Path(folder, "shop.toml").write_text('actions = ["a", "b"]')
        arguments = [COMMAND, "serve", "shop.toml", "--port", "0"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        started = time.perf_counter()
        with subprocess.Popen(arguments, cwd=folder, env=os.environ | variables, text=True, **pipes) as server:
            try:
                address = re.search(r"http://[\w.]+:\d+", server.stdout.readline())[0]
                session.post(f"{address}/decide", json={"context": {"age": 30}}, timeout=60).raise_for_status()
                return time.perf_counter() - started
            finally:
                server.terminate()


def rows():
    peer = seconds([sys.executable, "-c", PEER])
    yield "`banditsim --help`", PEER, peer, seconds([COMMAND, "--help"]), 2
    with tempfile.TemporaryDirectory() as cache:
        run = [COMMAND, "run", "cosine"]
        yield "`banditsim run cosine`, the first time", PEER, peer, seconds(run, 1, NUMBA_CACHE_DIR=cache), 1 / 12
        yield "`banditsim run cosine`, later", PEER, peer, seconds(run, NUMBA_CACHE_DIR=cache), 1 / 2
    with tempfile.TemporaryDirectory() as cache:
        yield "`banditsim compile`", PEER, peer, seconds([COMMAND, "compile"], 1, NUMBA_CACHE_DIR=cache), None
        serving = min(seconds_to_first_decision(NUMBA_CACHE_DIR=cache) for _ in range(REPEATS))
        yield "`banditsim serve`, to its first decision after `compile`", PEER, peer, serving, 1 / 4
