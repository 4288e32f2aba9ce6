import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.openml_server import serving

FOLDER = Path(__file__).parents[1] / "scenarios"


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    """Run a script's quick mode in this process, and return what it prints."""

    def run(name, *more):
        monkeypatch.setattr(sys, "argv", [str(FOLDER / f"{name}.py"), "--quick", "--out", str(tmp_path), *more])
        monkeypatch.setenv("COLUMNS", "200")
        runpy.run_path(sys.argv[0], run_name="__main__")
        assert "<figure" in (tmp_path / f"{name}.html").read_text()
        return capsys.readouterr().out

    return run


def numbers(text, *labels):
    """The numbers of the table row that starts with these cells."""
    start = r"\s{2,}".join(map(re.escape, labels))
    row = re.search(rf"^\s+{start}\s{{2,}}(.*)$", text, re.MULTILINE)[1]
    return [float(number.replace(",", "")) for number in re.findall(r"-?[\d,.]+(?:e-\d+)?", row)]


def test_every_script_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in FOLDER.glob("*.py"))


def test_demo(script):
    text = script("demo")
    for agent in ("UCB", "Thompson sampling", "Epsilon-greedy"):
        estimate, lower, upper, truth, held, runs = numbers(text, agent)
        assert lower < estimate < upper
        assert abs(estimate - truth) < upper - lower < 15
        assert held >= 7
        assert runs == 10


def test_dream_coverage(script):
    text = script("dream_coverage")
    for agent in ("UCB", "Thompson", "epsilon-greedy"):
        assert numbers(text, agent, "both models right")[0] > 80
        assert numbers(text, agent, "reward model lacks cos x2")[1] < -0.1


def test_dream_exploration(script):
    text = script("dream_exploration")
    explored, forced, theorem = numbers(text, "epsilon-greedy", "400")
    assert explored - forced == pytest.approx(theorem, abs=1e-4)
    assert numbers(text, "UCB", "400")[0] < numbers(text, "UCB", "50")[0]
    assert script("dream_exploration") == text  # it can be run again


def test_dream_ridge(script):
    text = script("dream_ridge")
    assert numbers(text, "UCB", "200")[0] < numbers(text, "UCB", "50")[0]
    assert 0.5 < numbers(text, "UCB", "200")[2] < 1.5


def test_dream_sea(script):
    holds_one, holds_own, *_ = numbers(script("dream_sea"), "SEA, 10% flipped", "UCB")
    assert holds_one < 30 < 70 < holds_own


def test_dream_sea_from_openml(script, tmp_path, monkeypatch, capsys):
    rows = np.random.default_rng(0).uniform(0, 10, (500, 3)).round(3)
    head = (
        "@relation sea\n" + "".join(f"@attribute a{i} numeric\n" for i in range(3)) + "@attribute class {A,B}\n@data\n"
    )
    arff = head + "".join(f"{a},{b},{c},{'AB'[int(a + b > 8)]}\n" for a, b, c in rows)
    with serving(tmp_path, monkeypatch) as server:
        with pytest.raises(SystemExit, match="2"):
            script("dream_sea", "--openml-server", server.url)
        assert "--river" in capsys.readouterr().err
        server.add(161, "SEA(50)", arff)
        server.add(162, "SEA(50000)", arff)
        text = script("dream_sea", "--openml-server", server.url)
    assert numbers(text, "SEA(50)", "UCB") == numbers(text, "SEA(50000)", "UCB")
    assert numbers(text, "SEA(50)", "UCB")[-1] > 85


def test_robust_evaluation(script):
    text = script("robust_evaluation")
    assert numbers(text, "true value") == pytest.approx([0.2494, 0.0267, -0.0573, -0.1198, -0.1721], abs=3e-4)
    table_3 = text[text.index("Table 3:") :]
    for name in ("plain", "full", "stable"):
        assert numbers(table_3, name) == pytest.approx(numbers(text, "true value"), abs=0.04)


def test_robust_learning(script):
    mean, _, robust, _, lowest, _ = numbers(script("robust_learning"), "banditsim's default", "exact")
    assert 0.06 < robust < lowest < mean + 0.03


def test_shifted_test_sets_lie_on_the_ball():
    module = runpy.run_path(str(FOLDER / "robust_learning.py"))
    weights = module["shifted_weights"](module["WORLD"].log(9_000), 3, np.random.default_rng(0))
    assert (weights * np.log(3_000 * weights)).sum(axis=1) == pytest.approx([0.1] * 3, rel=1e-2)


def test_late_trial(script):
    text = script("late_trial")
    assert numbers(text, "useless drug", "target out of reach")[0] == 100
    assert numbers(text, "good drug", "target met")[0] == 100


def test_whole_loop(script):
    text = script("whole_loop")
    plain, robust = numbers(text, "plain tree"), numbers(text, "robust tree")
    assert plain[0] > robust[0]
    assert plain[0] - plain[-1] > robust[0] - robust[-1] > 0


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.toml")), ids=lambda path: path.stem)
def test_scenario_files(cli, tmp_path, path):
    found = cli("run", path, "--replications", 2, "--json", "--out", tmp_path).json
    assert all(cell["regret"] > 0 for cell in found.get("grid", [found]))
    assert (tmp_path / "report.html").stat().st_size < 500_000
