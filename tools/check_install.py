"""Install banditsim outside the checkout, from a wheel and from a git URL, and run each job through to its report.

python3 tools/check_install.py [PYTHON ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOBS = {
    "run/report.html": "run regions --out run",
    "replay/report.html": "replay river:Phishing --out replay",
    "learn.html": "learn run/log.parquet --delta 0.1 --out tree.json --report learn.html",
    "evaluate.html": "evaluate run/log.parquet --policy tree.json --report evaluate.html",
}


def check(python, source):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*arguments):
            subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run(python, "-m", "venv", "env")
        if source == "wheel":
            run(folder / "env/bin/pip", "wheel", "-q", "--no-deps", ROOT)
        run(folder / "env/bin/pip", "install", "-q", next(folder.glob("*.whl"), f"git+{ROOT.as_uri()}"))
        for report, command in JOBS.items():
            run(folder / "env/bin/banditsim", *command.split())
            assert "</html>" in (folder / report).read_text("utf-8"), report
    print(f"{python}, {source}: all {len(JOBS)} jobs wrote their reports")


if __name__ == "__main__":
    for python in sys.argv[1:] or [sys.executable]:
        for source in ("wheel", "git"):
            check(python, source)
