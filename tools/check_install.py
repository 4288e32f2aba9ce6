"""Install banditsim outside the checkout, from a wheel and from a git URL, and run every command.

python3 tools/check_install.py [PYTHON ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
JOBS = {
    "plan.html": "plan --rates 0.1,0.15 --per-day 200 --max-days 20 --report plan.html",
    "run/report.html": "run regions --out run",
    "replay/report.html": "replay river:Phishing --out replay",
    "flexible.html": "replay river:Bananas --model flexible --steps 300 --report flexible.html",
    "monitor.html": "monitor run/log.parquet --report monitor.html",
    "learn.html": "learn run/log.parquet --delta 0.1 --out tree.json --report learn.html",
    "evaluate.html": "evaluate run/log.parquet --policy always:1 --report evaluate.html",
}
CLIENT = "import sys, banditsim; live = banditsim.connect(sys.argv[1]); live.observe(live.decide({'age': 3}).id, 1)"


def check(python, source):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*arguments):
            subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run(python, "-m", "venv", "env")
        if source == "wheel":
            run(folder / "env/bin/pip", "wheel", "-q", "--no-deps", ROOT)
        repository = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # older pips insist on a host
        address = next((wheel.as_uri() for wheel in folder.glob("*.whl")), repository)
        run(folder / "env/bin/pip", "install", "-q", f"banditsim[serve] @ {address}")
        for report, command in JOBS.items():
            run(folder / "env/bin/banditsim", *command.split())
            assert "</html>" in (folder / report).read_text("utf-8"), report
        run(folder / "env/bin/banditsim", "predict", "tree.json", "run/log.parquet", "--out", "actions.csv")
        (folder / "shop.toml").write_text('actions = ["a", "b"]')
        serving = [folder / "env/bin/banditsim", "serve", "shop.toml", "--port", "0"]
        with subprocess.Popen(
            serving, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as server:
            url = next(line for line in server.stdout if line.startswith("Serving at")).split()[2]
            try:
                run(folder / "env/bin/python", "-c", CLIENT, url)
            finally:
                server.terminate()
        assert server.returncode == 0
    print(f"{python}, {source}: every command ran")


if __name__ == "__main__":
    for python in sys.argv[1:] or [sys.executable]:
        for source in ("wheel", "git"):
            check(python, source)
