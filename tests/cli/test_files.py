"""Awkward files give the clean file's result in every command, and the public files go through those that suit them."""

import csv
import io

import pandas as pd
import pytest

from tests.openml_server import serving
from tests.spellings import SPELLINGS, as_csv, campaign, write

COMMANDS = {
    "evaluate": ["evaluate", "FILE", "--policy", "always:café", "--delta", "0,0.1", "--context", "age,region"],
    "learn": ["learn", "FILE", "--delta", "0.1", "--depth", "1", "--context", "age,region"],
    "monitor": ["monitor", "FILE", "--context", "age,region"],
    "replay a log": ["replay", "FILE", "--context", "age,region"],
    "replay classes": ["replay", "FILE", "--target", "action", "--steps", "150"],
    "population": ["evaluate", "CLEAN", "--policy", "always:café", "--context", "region", "--population", "FILE"],
    "predict": ["predict", "TREE", "FILE"],
}
ONE_OF_EACH_KIND = ("titled semicolons.csv", "windows.csv", "percent.csv", "packed.csv.gz", "book.xlsx", "lines.jsonl")
RESULTS = ("rows", "values", "estimators", "population", "tree", "held_out", "steps", "actions", "mean_reward", "dream")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture
def run(cli, folder):
    clean, tree = write(folder / "clean.csv", as_csv(campaign())), folder / "tree.json"
    if not tree.exists():
        assert cli("learn", clean, "--delta", "0.1", "--context", "age,region", "--out", tree).code == 0

    def run(command, path=clean):
        arguments = [{"FILE": path, "CLEAN": clean, "TREE": tree}.get(word, word) for word in COMMANDS[command]]
        return cli(*arguments, *([] if command == "predict" else ["--json"]))

    return run


def result(command, outcome):
    assert outcome.code == 0, outcome.err
    if command == "predict":
        return [row[-1] for row in csv.reader(io.StringIO(outcome.out))][1:]
    return {key: value for key, value in outcome.json.items() if key in RESULTS}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_spelling_gives_the_clean_result(run, folder, command):
    expected = result(command, run(command))
    assert len(expected) > 2
    for name in SPELLINGS if command in ("evaluate", "monitor", "predict") else ONE_OF_EACH_KIND:
        assert result(command, run(command, write(folder / name, SPELLINGS[name](campaign())))) == expected, name


@pytest.mark.parametrize("command", COMMANDS)
def test_headers_in_another_case(run, folder, command):
    header, *rows = campaign()
    path = write(folder / "upper.csv", as_csv([[f" {name.upper()}" for name in header], *rows]))
    assert str(result(command, run(command, path))).lower() == str(result(command, run(command))).lower()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("content", "message"),
    [(as_csv(campaign()) + "31,NA,em", "line 122 of"), ("", "is empty"), (b"PAR1\x15", "damaged"), (None, "No such")],
    ids=["cut short", "empty", "damaged", "missing"],
)
def test_a_broken_file_is_named(run, tmp_path, command, content, message):
    outcome = run(command, tmp_path / "bad.csv" if content is None else write(tmp_path / "bad.csv", content))
    assert (outcome.code, outcome.out) == (2, "")
    assert "bad.csv" in outcome.err and message in outcome.err


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "population"])
def test_an_ambiguous_number_is_asked_about(run, tmp_path, command):
    header, *rows = campaign()
    text = as_csv(
        [header, *([f"{int(age)}.500", *rest, str(chance).replace(".", ",")] for age, *rest, chance in rows)], ";"
    )
    outcome = run(command, write(tmp_path / "odd.csv", text))
    assert outcome.code == 2 and "Ambiguous number in column 'age'" in outcome.err


def test_ambiguous_dates_are_asked_about(cli, tmp_path):
    header, *rows = campaign()
    dated = [["day", *header], *([("01/02/2024", "02/01/2024")[at // 60], *row] for at, row in enumerate(rows))]
    outcome = cli("monitor", write(tmp_path / "log.csv", as_csv(dated)), "--time", "day", "--context", "none")
    assert outcome.code == 2 and "Ambiguous dates in column 'day'" in outcome.err


def test_odd_labels_stay_text(cli, tmp_path):
    text = as_csv(campaign()).replace("email", "=1+1").replace("café", "[red]<b>x</b>").replace("age", "$x$")
    log, tree, report = write(tmp_path / "log.csv", text), tmp_path / "tree.json", tmp_path / "report.html"
    learned = cli("learn", log, "--delta", "0.1", "--context", "$x$", "--out", tree, "--report", report)
    assert all(label in learned.out for label in ("=1+1", "[red]<b>x</b>", "$x$"))
    assert "<b>x</b>" not in report.read_text(encoding="utf-8")
    assert set(result("predict", cli("predict", tree, log))) == {"'=1+1", "[red]<b>x</b>"}


def test_ids_are_refused_with_a_hint(cli, tmp_path):
    header, *rows = campaign()
    path = write(tmp_path / "log.csv", as_csv([["user", *header], *([f"u{at}", *row] for at, row in enumerate(rows))]))
    for arguments in (
        ["replay", path, "--target", "user"],
        ["replay", path, "--target", "action", "--context", "user,age"],
        ["learn", path, "--context", "all"],
    ):
        outcome = cli(*arguments)
        assert outcome.code == 2 and "column 'user'" in outcome.err and "looks like an id" in outcome.err


@pytest.mark.parametrize(("number", "classes"), [(2, 5), (23, 3), (31, 2), (151, 2), (1068, 2), (1462, 2)])
def test_public_classification_sets(cli, public_data, tmp_path, monkeypatch, number, classes):
    folder, options = public_data / "openml" / str(number), ["--steps", "200", "--json"]
    from_file = result("replay", cli("replay", folder / "dataset.arff", *options))
    assert len(from_file["actions"]) == classes
    with serving(tmp_path, monkeypatch) as server:
        server.add_folder(folder)
        assert result("replay", cli("replay", f"openml:{number}", "--openml-server", server.url, *options)) == from_file
    for path in folder.glob("*.pq"):
        target = {23: "Contraceptive_method_used", 31: "class"}[number]
        assert len(cli("replay", path, "--target", target, *options).json["actions"]) == classes


OPEN_BANDIT = "--action item_id --reward click --propensity propensity_score --context user_feature_0,position"


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        (
            "logs/hillstrom.csv",
            64_000,
            "--action segment --reward visit --propensity uniform --context recency,channel",
        ),
        ("logs/nsw.csv", 445, "--action treat --reward re78 --propensity estimate --context age,educ"),
        ("logs/obd_men_random.csv", 10_000, OPEN_BANDIT),
        ("logs/obd_men_thompson.csv", 10_000, OPEN_BANDIT),
        (
            "logs/pad_odisha_adaptive.csv",
            8_400,
            "--action treatment --reward outcome --propensity estimate --context date",
        ),
        ("vw/cb_load.dat", 113, ""),
        ("vw/dsjson_cb.json", 23, ""),
        ("vw/rcv1_raw_cb_small.vw", 1_000, "--context year,percent,million"),
    ],
)
def test_public_logs(cli, public_data, tmp_path, name, rows, options):
    log, tree = [public_data / name, *options.split(), "--json"], tmp_path / "tree.json"
    assert cli("learn", *log, "--delta", "0", "--depth", "1", "--out", tree).json["rows"] == rows
    assert cli("evaluate", *log, "--policy", "uniform", "--delta", "0", "--context", "none").json["rows"] == rows
    assert cli("predict", tree, log[0], "--out", tmp_path / "out.parquet").code == 0
    assert cli("replay", *log, "--steps", rows).json["rows"] == rows
    if "nsw" in name:
        assert "grouped by action" in cli("monitor", *log).err
    else:
        assert cli("monitor", *log).json["steps"] == rows


def test_a_policy_meets_the_same_dates_in_csv_and_parquet_and_says_when_it_meets_others(cli, tmp_path):
    days = pd.to_datetime(["2024-01-01", "2024-01-02"] * 200)
    frame = pd.DataFrame({"day": days, "action": ["a", "a", "b", "b"] * 100, "reward": [1, 0, 0, 1] * 100})
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.assign(reward=2 * frame["reward"]).to_parquet(tmp_path / "log.parquet")
    frame.assign(day=days + pd.Timedelta(days=9)).to_parquet(tmp_path / "later.parquet")
    options, tree = ["--propensity", "uniform", "--delta", 0, "--json"], tmp_path / "tree.json"
    cli("learn", tmp_path / "log.csv", "--context", "day", "--out", tree, *options)
    assert cli("evaluate", tmp_path / "log.parquet", "--policy", tree, *options).json["values"][0]["value"] == 2
    assert "never seen" in cli("evaluate", tmp_path / "later.parquet", "--policy", tree, *options).err
    assert "not .xlsx" in cli("predict", tree, tmp_path / "log.csv", "--out", tmp_path / "out.xlsx").err


@pytest.mark.parametrize(
    ("row", "named"), [("a,€5,0.5", "currencies"), ("a,$5,1e-300", "Too small"), ("a,1e160,0.5", "Too large")]
)
def test_numbers_that_cannot_be_added_up_are_refused(cli, tmp_path, row, named):
    (tmp_path / "log.csv").write_text(f"action,reward,propensity\nb,$4,0.5\n{row}\n", encoding="utf-8")
    outcome = cli("evaluate", tmp_path / "log.csv", "--policy", "uniform")
    assert (outcome.code, named in outcome.err) == (2, True)
