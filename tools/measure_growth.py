"""A service's memory, journal size and recovery time as its decisions grow, under default settings.

    python tools/measure_growth.py --decisions 10000000 [--lost 10000] [--units]

The experiment is opened as `banditsim serve` opens it, and gets batches with drawn ids, as over HTTP. Each row of the
table covers a tenth of the run. Memory and journal rise and fall, so it gives their largest values in that tenth.
Recovery is that of the largest journal, in a process of its own, by the processor's time. It needs Linux.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from banditsim.service.settings import open_experiment

BATCH = 5_000
ROWS = 10
_RECOVER = """
import sys, time
import banditsim as bs
bs.Experiment.recover(sys.argv[2], read_only=True)  # an empty one, so that loading the code is not counted
started = time.process_time()
bs.Experiment.recover(sys.argv[1], read_only=True)
print(time.process_time() - started)
"""


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def serve_a_batch(experiment, rng, lost, has_units):
    steps = experiment.steps + np.arange(BATCH)
    drawn = rng.bytes(12 * BATCH).hex()
    ids = np.array([drawn[start : start + 24] for start in range(0, len(drawn), 24)], object)
    units = [f"user-{step:09}" for step in steps.tolist()] if has_units else None
    experiment.decide_batch(rng.normal(size=(BATCH, 5)), ids=ids.tolist(), units=units)
    answered = ids[steps % lost > 0] if lost else ids
    experiment.observe_batch(answered.tolist(), rng.integers(2, size=len(answered)))


def recovery_seconds(journal, empty):
    return float(
        subprocess.run([sys.executable, "-c", _RECOVER, journal, empty], capture_output=True, check=True).stdout
    )


def measure(folder, decisions, lost, has_units):
    (folder / "shop.toml").write_text('actions = ["a", "b", "c"]\n')
    journal = folder / "state" / "journal"
    largest = journal.with_name("largest")
    rng = np.random.default_rng(0)
    print("decisions  memory (MB)  journal (MB)  recovery (s)  log (MB)")
    with open_experiment(folder / "shop.toml", folder / "state") as experiment:
        empty = shutil.copy(journal, journal.with_name("empty"))
        for row in range(1, ROWS + 1):
            memory = size = 0
            while experiment.steps < decisions * row // ROWS:
                serve_a_batch(experiment, rng, lost, has_units)
                memory = max(memory, resident_bytes())
                if journal.stat().st_size > size:
                    size = journal.stat().st_size
                    largest.unlink(missing_ok=True)
                    os.link(journal, largest)  # it outlives the next snapshot
            log = sum(part.stat().st_size for part in (folder / "state" / "log").iterdir())
            seconds = recovery_seconds(largest, empty)
            line = (
                f"{experiment.steps:>9,}  {memory / 1e6:11.0f}  {size / 1e6:12.1f}  {seconds:12.2f}  {log / 1e6:8.0f}"
            )
            print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decisions", type=int, default=10_000_000)
    parser.add_argument("--lost", type=int, default=0, help="one reward in so many never comes")
    parser.add_argument("--units", action="store_true", help="each decision is for a new unit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        measure(Path(name), arguments.decisions, arguments.lost, arguments.units)
