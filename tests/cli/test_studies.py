import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

import banditsim as bs
from banditsim.storage import WriterLock
from tests.openml_server import serving

STUDY = ("run", "cosine", "--steps", 100, "--replications", 40)
STUDY_FILES = {"summary.json", "report.html", "runs.parquet", "figures.csv", "replications.npz"}
RUN_FILES = {"summary.json", "report.html", "log.parquet", "trace.parquet", "policy.json", "checkpoint.npz"}


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_replications_give_the_documented_keys_and_files(cli, tmp_path):
    found = cli(*STUDY, "--stop-above", 2.8, "--seed", 2, "--json", "--out", tmp_path).json
    runs = pd.read_parquet(tmp_path / "runs.parquet")
    assert found["replications"] == len(runs) == 40
    assert found["coverage"]["dream"] == runs.true_dream.between(runs.dream_lower, runs.dream_upper).mean()
    assert found["coverage"]["optimal"] == runs.true_optimal.between(runs.dream_lower, runs.dream_upper).mean()
    assert found["width"]["current"] == pytest.approx((runs.current_upper - runs.current_lower).mean())
    assert found["stopped"] == {"futility": 0, "success": (runs.stopped == "success").mean()}
    assert 0 < found["stopped"]["success"] < 1
    assert names(tmp_path) == STUDY_FILES
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary.pop("settings")["seed"] == 2 and summary == found
    assert found == cli(*STUDY, "--stop-above", 2.8, "--seed", 2, "--json", "--jobs", 1).json
    assert runs.equals(bs.replicate(bs.worlds.Cosine(), steps=100, replications=40, stop_above=2.8, seed=2).runs)


def test_replay_with_replications(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{i / 2},{'ab'[i > 20]}\n" for i in range(40)))
    found = cli("replay", tmp_path / "rows.csv", "--target", "y", "--steps", 200, "--replications", 20, "--json").json
    assert found["actions"] == ["a", "b"] and found["policy_value"] > 0.9
    assert set(found["coverage"]) == {"dream", "current", "optimal"}


def test_a_folder_holds_one_result(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    single = ("run", "cosine", "--steps", 100, "--out", tmp_path)
    assert cli(*single).code == 0
    assert "already exists" in cli(*STUDY, "--out", tmp_path).err
    assert "holds a single run" in cli(*STUDY, "--out", tmp_path, "--resume").err
    assert names(tmp_path) == RUN_FILES | {"notes.txt"}
    assert cli(*STUDY, "--out", tmp_path, "--overwrite").code == 0
    assert names(tmp_path) == STUDY_FILES | {"notes.txt"}
    assert "holds replications" in cli(*single, "--resume").err
    assert cli(*single, "--overwrite").code == 0
    assert names(tmp_path) == RUN_FILES | {"notes.txt"}
    assert cli(*single, "--overwrite", "--no-log").code == 0
    assert names(tmp_path) == RUN_FILES - {"log.parquet", "trace.parquet"} | {"notes.txt"}


@pytest.mark.parametrize("command", [STUDY, ("run", "cosine"), ("replay", "river:Phishing")])
def test_a_folder_has_one_writer(cli, tmp_path, command):
    with WriterLock(tmp_path):
        refused = cli(*command, "--out", tmp_path, "--overwrite")
        assert refused.code == 2 and "in use" in refused.err and names(tmp_path) == {".lock"}


def test_a_refused_command_leaves_no_folder(cli, tmp_path):
    assert cli("run", "cosin", "--out", tmp_path / "new" / "deeper").code == 2
    assert not names(tmp_path)


def test_a_suite_is_a_study_over_its_sets(cli, tmp_path, monkeypatch):
    def arff(classes):
        head = f"@relation r\n@attribute x numeric\n@attribute class {{{','.join(map(str, range(classes)))}}}\n@data\n"
        return head + "".join(f"{row % classes + row / 1e5},{row % classes}\n" for row in range(3 * max(classes, 30)))

    with serving(tmp_path, monkeypatch) as server:
        for number, (name, classes) in enumerate({"two": 2, "three": 3, "too-many": 1_100}.items(), 1):
            server.add(number, name, arff(classes))
            server.add_task(10 + number, number)
        server.add_suite(99, [11, 12, 13])
        options = ("--steps", 100, "--openml-server", server.url, "--json")
        found = cli("replay", "openml:suite/99", *options).json
        alone = cli("replay", "openml:task/12", "--replications", 10, *options).json
        (tmp_path / "suite.toml").write_text('world.data = "openml:suite/99"\nagents = ["ucb", "eg"]')
        compared = cli("run", tmp_path / "suite.toml", "--replications", 3, *options).json
    assert [len(cell["actions"]) for cell in found["grid"]] == [2, 3]
    assert "three" in found["grid"][1]["setting"]["world.data"] and found["grid"][1]["regret"] == alone["regret"]
    assert "openml:task/13 is left out" in found["warnings"][0]
    assert len(compared["grid"]) == 4 and {row["against"] for row in compared["comparisons"]} == {"ucb"}


def test_resuming_names_what_differs(cli, tmp_path):
    cli(*STUDY, "--out", tmp_path)
    refused = cli(*STUDY, "--out", tmp_path, "--resume", "--agent", "ts")
    assert refused.code == 2 and "agent was UCB and is now Thompson" in refused.err
    assert "success.threshold was None" in cli(*STUDY, "--out", tmp_path, "--resume", "--stop-above", 3).err


@pytest.mark.parametrize(("how", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_killed_study_keeps_its_finished_runs(cli, tmp_path, how, code):
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from banditsim.studies import checkpoints; checkpoints.SAVE_SECONDS = 0\n"
        "from banditsim.cli.app import main; main()"
    )
    command = ["run", "cosine", "--steps", "40", "--out", str(tmp_path), "--jobs", "1", "--replications"]
    with subprocess.Popen([sys.executable, "-c", program, *command, "1000000"], stderr=subprocess.PIPE) as process:
        while not (tmp_path / "replications.npz").exists() and process.poll() is None:
            time.sleep(0.01)
        os.kill(process.pid, how)
        complaint = process.communicate()[1].decode()
    assert process.returncode == code
    assert "Traceback" not in complaint and ("Add --resume" in complaint) == (how == signal.SIGINT)
    assert "only 1 are asked for" in cli(*command, 1, "--resume").err
    resumed = cli(*command, 12_000, "--resume", "--json").json
    assert resumed == cli("run", "cosine", "--steps", 40, "--replications", 12_000, "--jobs", 1, "--json").json


def test_ctrl_c_while_a_worker_starts():
    psutil = pytest.importorskip("psutil")
    program = "import signal; signal.signal(2, signal.default_int_handler); from banditsim.cli.app import main; main()"
    command = [sys.executable, "-c", program, "run", "cosine", "--replications", "1000000", "--jobs", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while process.poll() is None and len(psutil.Process(process.pid).children()) < 3:  # two are joblib's trackers
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGINT)
        try:
            complaint = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in complaint


def test_a_scenario_of_one_run_is_that_run(cli, tmp_path):
    (tmp_path / "one.toml").write_text('world = "linear"\nagent = "eg"\nsteps = 50\ndelay = 2')
    flags = ("--steps", 150, "--actions", 3, "--set", "epsilon=0.3", "--set", "clipping=none", "--json")
    from_file = cli("run", tmp_path / "one.toml", *flags, "--out", tmp_path / "out").json
    assert from_file == cli("run", "linear", "--agent", "eg", "--delay", 2, *flags).json
    assert names(tmp_path / "out") == RUN_FILES


def test_a_scenario_with_a_grid(cli, tmp_path):
    (tmp_path / "grid.toml").write_text('world = "cosine"\nsteps = 80\nagents = ["ucb", "ts"]\ngrid.batch = [1, 5]')
    found = cli("run", tmp_path / "grid.toml", "--replications", 10, "--json", "--out", tmp_path / "out").json
    alone = cli("run", "cosine", "--steps", 80, "--agent", "ts", "--batch", 5, "--replications", 10, "--json").json
    assert found["grid"][-1]["setting"] == {"agent": "ts", "batch": 5}
    assert found["grid"][-1]["width"] == alone["width"]
    assert pd.read_parquet(tmp_path / "out" / "runs.parquet").groupby(["agent", "batch"]).size().tolist() == [10] * 4


def test_an_agent_typed_on_the_command_line_needs_no_permission(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "even.py").write_text("class Even:\n    def probabilities(self, *_):\n        return [0.5, 0.5]\n")
    (tmp_path / "own.toml").write_text('world = "cosine"\nagent = "even:Even"\nsteps = 50')
    refused = cli("run", "own.toml")
    assert refused.code == 2 and "--allow-plugins" in refused.err
    assert cli("run", "own.toml", "--allow-plugins").out == cli("run", "own.toml", "--agent", "even:Even").out != ""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("cosine", "--replications", 0), "replications must be"),
        (("cosine", "--replications", 10**10), "past the limit"),
        (("cosine", "--replications", 2, "--jobs", 0), "jobs must be"),
        (("cosine", "--scheduler", "somewhere"), "Add --replications"),
        (("cosine", "--replications", 2, "--resume"), "--out"),
        (("cosine", "--actions", 3), "does not take --actions"),
        (("absent.toml",), "Cannot read absent.toml"),
    ],
)
def test_bad_input(cli, arguments, words):
    outcome = cli("run", *arguments)
    assert outcome.code == 2 and words in outcome.err
