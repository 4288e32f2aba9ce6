"""Time banditsim beside its peers, in one run, and print a Markdown table.

    python3 tools/benchmark.py [SUITE ...]

The peers and this checkout are installed in an environment of their own, `.peers`, on first use.
"""

import argparse
import importlib
import os
import subprocess
import sys
import venv
from pathlib import Path

TOOLS = Path(__file__).resolve().parent
SUITES = ("online", "live", "commands", "offline", "trees", "studies", "verdicts")
ENVIRONMENT = TOOLS.parent / ".peers"


def relaunch():
    python, requirements = ENVIRONMENT / "bin" / "python", TOOLS / "benchmarks" / "requirements.txt"
    ready = ENVIRONMENT / "ready"
    changed = max(
        path.stat().st_mtime
        for path in (*requirements.parent.glob("requirements*.txt"), TOOLS.parent / "pyproject.toml")
    )
    if not ready.exists() or ready.stat().st_mtime < changed:
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "-r", requirements, "-e", f"{TOOLS.parent}[serve]"], check=True
        )
        unpinned = requirements.with_name("requirements-no-deps.txt")
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-deps", "-r", unpinned], check=True)
        ready.touch()
    variables = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execve(python, [python, __file__, *sys.argv[1:]], variables)


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= size or unit == "ns":
            return f"{seconds / size:.3g} {unit}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of: {', '.join(SUITES)}")
    suites = parser.parse_args().suites
    if Path(sys.prefix) != ENVIRONMENT:
        relaunch()
    missed = 0
    for suite in suites:
        module = importlib.import_module(f"benchmarks.{suite}")
        print(f"\n## {suite}\n")
        if hasattr(module, "report"):  # its figures are no timings, so it prints its own tables
            missed += module.report()
            continue
        print("| Work | Ours | Beside | Its time | Ratio | Target |\n|---|---|---|---|---|---|")
        for work, peer, theirs, ours, target in module.rows():
            short = target is not None and theirs / ours < target
            goal = "" if target is None else f"{target:.3g}{' (missed)' if short else ''}"
            print(
                f"| {work} | {duration(ours)} | {peer} | {duration(theirs)} | {theirs / ours:.3g} | {goal} |",
                flush=True,
            )
            missed += short
    sys.exit(f"Targets missed: {missed}" if missed else 0)


if __name__ == "__main__":
    main()
