"""Install banditsim outside the checkout, from a wheel and from a git URL, and run every command.

    python3 tools/check_install.py [--source wheel|git] [PYTHON ...]

Each installation is treated as a container image would be. After `banditsim compile`, the package and the home folder
are made read-only, and the commands run as if on the oldest processor of this architecture. None of them may compile.
The git URL installs the last commit, and the wheel the files as they are.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ("wheel", "git")
JOBS = {  # a file that the command must write, and the command
    "plan.html": "plan --rates 0.1,0.15 --per-day 200 --max-days 10 --replications 50 --report plan.html",
    "run/report.html": "run regions --out run",
    "replay/report.html": "replay river:Phishing --out replay",
    "flexible.html": "replay river:Bananas --model flexible --steps 300 --report flexible.html",
    "monitor.html": "monitor run/log.parquet --report monitor.html",
    "learn.html": "learn run/log.parquet --delta 0.1 --out tree.json --report learn.html",
    "evaluate.html": "evaluate run/log.parquet --policy always:1 --report evaluate.html",
    "actions.csv": "predict tree.json run/log.parquet --out actions.csv",
}
CLIENT = """
import sys, banditsim
live = banditsim.connect(sys.argv[1])
live.observe(live.decide({"age": 3}).id, 1)
"""
# Root may write anywhere, unless it gives up that right.
WITHOUT_PRIVILEGE = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []


def own_variables():
    """Those of this process, less any that could lead to the checkout or to code compiled earlier."""
    unset = ("PYTHON", "NUMBA_", "XDG_", "MPL")
    return {name: value for name, value in os.environ.items() if not name.startswith(unset)}


def install(python, source, image):
    def run(*arguments):
        subprocess.run(arguments, cwd=image, env=own_variables(), check=True, stdout=subprocess.DEVNULL)

    run(python, "-m", "venv", image)
    if source == "wheel":
        run(image / "bin/pip", "wheel", "-q", "--no-deps", ROOT)
        address = next(image.glob("*.whl")).as_uri()
    else:
        address = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # older pips insist on a host
    run(image / "bin/pip", "install", "-q", f"banditsim[serve] @ {address}")
    run(image / "bin/banditsim", "compile")


class Container:
    """Runs the commands of a read-only image, which is also the home folder, in a folder that can be written."""

    def __init__(self, image, work):
        self.image = image
        self.work = work
        self.trace = work / "compiled.json"  # numba lists there what it compiled, when a process ends
        self.variables = own_variables() | {
            "HOME": str(image),
            "NUMBA_CPU_NAME": "generic",
            "NUMBA_CHROME_TRACE": str(self.trace),
        }

    def start(self, program, *arguments):
        command = [*WITHOUT_PRIVILEGE, self.image / "bin" / program, *arguments]
        return subprocess.Popen(command, cwd=self.work, env=self.variables, stdout=subprocess.PIPE, text=True)

    def finish(self, process):
        process.communicate()
        assert process.returncode == 0, process.args
        if self.trace.exists():
            assert not json.loads(self.trace.read_text("utf-8")), f"{process.args} compiled something"
            self.trace.unlink()

    def run_every_command(self):
        for output, command in JOBS.items():
            self.finish(self.start("banditsim", *command.split()))
            assert (self.work / output).stat().st_size > 0, output
        (self.work / "shop.toml").write_text('actions = ["a", "b"]')
        with self.start("banditsim", "serve", "shop.toml", "--port", "0") as server:
            try:
                address = re.search(r"http://[\w.]+:\d+", server.stdout.readline())[0]
                self.finish(self.start("python", "-c", CLIENT, address))
            finally:
                server.terminate()
            self.finish(server)


def check(python, source):
    with tempfile.TemporaryDirectory() as image, tempfile.TemporaryDirectory() as work:
        install(python, source, Path(image))
        subprocess.run(["chmod", "-R", "a-w", image], check=True)
        try:
            Container(Path(image), Path(work)).run_every_command()
        finally:
            subprocess.run(["chmod", "-R", "u+w", image], check=True)
    print(f"{python}, {source}: every command ran, and none compiled.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pythons", nargs="*", default=[sys.executable], metavar="PYTHON")
    parser.add_argument("--source", choices=SOURCES, help="by default, both")
    options = parser.parse_args()
    for python in options.pythons:
        for source in [options.source] if options.source else SOURCES:
            check(python, source)


if __name__ == "__main__":
    main()
