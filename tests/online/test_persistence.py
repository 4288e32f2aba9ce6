import contextlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from river import linear_model

import banditsim as bs
from banditsim.errors import StorageError, UnknownIdError
from banditsim.online.engine import decider
from banditsim.online.live import calls, journal, log_folder
from tests.driving import AGENTS, Softmax, context_at, drive, timeless

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"


def _python(code, *arguments):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)], cwd=ROOT, stdout=subprocess.PIPE, text=True
    )


def test_a_new_process_goes_on_exactly(tmp_path):
    straight, halted = (bs.Experiment(bs.Thompson(), 3, seed=2, stop_above=0.5) for _ in range(2))
    drive(straight, range(1000), lag=7)
    drive(halted, range(500), lag=7)
    halted.save(tmp_path / "half")
    code = """import sys, banditsim as bs
from tests.driving import drive
experiment = bs.Experiment.load(sys.argv[1])
drive(experiment, range(500, 1000), lag=7)
experiment.save(sys.argv[1])"""
    with _python(code, tmp_path / "half") as child:
        assert child.wait() == 0
    resumed = bs.Experiment.load(tmp_path / "half")
    assert resumed.to_dict() == straight.to_dict()
    assert timeless(resumed.log).equals(timeless(straight.log))


@pytest.mark.parametrize(
    "options",
    [
        *({"agent": agent()} for agent in AGENTS),
        {"agent": bs.UCB(half_life=50, optimism=bs.Decay(2, 0.1)), "exploration": "logistic", "variance": "published"},
        {"monitors": [bs.monitors.Baseline(1, margin=0.1), bs.monitors.Drift()], "window": 2, "default_reward": 0},
        {"agent": bs.EpsilonGreedy(model=linear_model.LinearRegression())},
        {"agent": Softmax()},
    ],
)
@pytest.mark.parametrize("way", ["checkpoint", "journal"])
def test_every_kind_of_experiment_resumes_exactly(tmp_path, options, way):
    def steps(experiment, span):
        for step in span:
            decision = experiment.decide(dict(zip("ab", context_at(step), strict=False)) | {"c": f"c{step // 70}"})
            if step % 10:
                experiment.observe(decision.id, decision.action * np.sin(step))
            if step % 10 == 5:
                experiment.observe(step - 5, 1.0)

    straight, halted = bs.Experiment(**options, seed=0), bs.Experiment(**options, seed=0, journal=tmp_path / "journal")
    steps(straight, range(400))
    steps(halted, range(202))
    halted.save(tmp_path / "checkpoint")
    halted.close()
    own = isinstance(agent := options.get("agent"), Softmax) or not isinstance(getattr(agent, "model", ""), str)
    reopen = bs.Experiment.load if way == "checkpoint" else bs.Experiment.recover
    if own:
        with pytest.raises(bs.InputError, match="agent="):
            reopen(tmp_path / way)
    with reopen(tmp_path / way, agent=agent if own else None) as resumed:
        steps(resumed, range(202, 400))
    assert resumed.to_dict() == straight.to_dict()
    assert timeless(resumed.log).equals(timeless(straight.log))


@pytest.mark.parametrize("actions", [None, "candidates"])
def test_a_journal_of_candidates_recovers(tmp_path, actions):
    def steps(experiment, span):
        for step in span:
            films = {f"film {film}": {"year": film, "kind": "ab"[film % 2]} for film in range(step % 7, step % 7 + 3)}
            made = experiment.decide({"age": step % 50}, candidates=films)
            experiment.observe(made.id, films[made.action]["year"] + np.sin(step))

    straight = bs.Experiment(actions=actions, seed=0)
    steps(straight, range(100))
    with bs.Experiment(actions=actions, seed=0, journal=tmp_path / "journal") as halted:
        steps(halted, range(60))
    with bs.Experiment.recover(tmp_path / "journal") as resumed:
        steps(resumed, range(60, 100))
    assert resumed.to_dict() == straight.to_dict()
    assert timeless(resumed.log).equals(timeless(straight.log))


def test_a_killed_process_loses_nothing_it_acknowledged(tmp_path):
    code = """import sys, banditsim as bs
from tests.driving import drive
experiment = bs.Experiment(actions=3, seed=0, journal=sys.argv[1] + "/journal")
for step in range(10**6):
    drive(experiment, [step], lag=2)
    print(step, flush=True)
    experiment.save(sys.argv[1] + "/checkpoint")"""
    with _python(code, tmp_path) as child:
        for _ in range(80):
            child.stdout.readline()
        child.kill()
        acknowledged = 80 + len(child.stdout.readlines())
    with (tmp_path / "journal").open("ab") as file:
        file.write(b'0badc0de ["decis')
    with bs.Experiment.recover(tmp_path / "journal") as recovered:
        assert len(recovered.log) >= acknowledged - 2
        straight = bs.Experiment(actions=3, seed=0)
        drive(straight, range(len(recovered.log) + 2), lag=2)
        assert (recovered.dream, list(recovered.log.reward)) == (straight.dream, list(straight.log.reward))
        recovered.decide([0, 0, 0])
    with bs.Experiment.recover(tmp_path / "journal") as again:
        assert again.steps == recovered.steps
    assert bs.Experiment.load(tmp_path / "checkpoint").steps >= acknowledged - 1


def test_a_journal_and_a_folder_have_one_writer_and_any_number_of_readers(tmp_path):
    paths = {"journal": tmp_path / "journal", "log": tmp_path / "log"}
    with bs.Experiment(actions=3, **paths) as live:
        drive(live, range(40), lag=2)
        live.save(tmp_path / "checkpoint")
        drive(live, range(40, 50), lag=2)
        view = bs.Experiment.recover(paths["journal"], read_only=True)
        assert view.to_dict() == live.to_dict() and view.log.to_arrow().equals(live.log.to_arrow())
        for second in (
            lambda: bs.Experiment.recover(paths["journal"]),
            lambda: bs.Experiment(journal=paths["journal"]),
            lambda: bs.Experiment(log=paths["log"]),
            lambda: bs.Experiment.load(tmp_path / "checkpoint").decide([1, 2, 3]),
        ):
            with pytest.raises(StorageError, match="in use"):
                second()
        with pytest.raises(StorageError, match="read_only"):
            view.observe(49, 1.0)
        with pytest.raises(StorageError, match="not a checkpoint"):
            live.save(paths["journal"])
        drive(live, range(50, 60), lag=2)
    with pytest.raises(StorageError, match="recover"):
        bs.Experiment(journal=paths["journal"])
    with pytest.raises(StorageError, match="new or empty folder"):
        bs.Experiment(log=paths["log"])
    assert bs.Experiment.recover(paths["journal"]).to_dict() == live.to_dict()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_is_refused_and_a_normal_exit_writes_every_row(tmp_path):
    code = """import os, sys, banditsim as bs
from tests.driving import drive
experiments = [bs.Experiment(actions=3, **{name: f"{sys.argv[1]}/{name}"}) for name in ("log", "journal")]
for experiment in experiments:
    drive(experiment, range(30))
if not os.fork():
    for experiment in experiments:
        try:
            experiment.decide([1, 2, 3])
        except bs.InputError as error:
            print(type(error).__name__, "forked" in str(error))
    sys.exit()
os.wait()
for experiment in experiments:
    drive(experiment, range(30, 50))"""
    with _python(code, tmp_path) as parent:
        assert parent.stdout.read() == "StorageError True\n" * 2
    assert len(bs.read_log(tmp_path / "log")) == len(bs.Experiment.recover(tmp_path / "journal").log) == 50


@pytest.mark.parametrize(("name", "reopen"), [("checkpoint", "load"), ("journal", "recover")])
def test_a_copy_of_the_state_uses_its_own_log(tmp_path, monkeypatch, name, reopen):
    monkeypatch.setattr(log_folder, "PART_ROWS", 256)
    original, reopen = tmp_path / "original", getattr(bs.Experiment, reopen)
    with bs.Experiment(log=original / "log", journal=original / "journal") as live:
        live.observe_batch(live.decide_batch(1000).id, np.ones(1000))
        live.save(original / "checkpoint")
        shutil.copytree(original, tmp_path / "copy")
        live.observe_batch(live.decide_batch(4000).id, np.ones(4000))
    with reopen((tmp_path / "copy").rename(tmp_path / "moved") / name) as copy:
        copy.observe(copy.decide().id, 0.0)
    for alone in (tmp_path / name, original / "backup"):
        with pytest.raises(StorageError, match="log="):
            reopen(shutil.copy(original / name, alone)).decide()
    assert [len(bs.read_log(tmp_path / folder / "log")) for folder in ("original", "moved")] == [5000, 1001]


@pytest.mark.parametrize("log", [False, "log"])
def test_a_journal_does_not_grow_with_age(tmp_path, monkeypatch, log):
    for module, name, value in (
        (journal, "COMPACT_BYTES", 50_000),
        (calls, "REMEMBERED", 400),
        (calls, "UPKEEP_ROWS", 200),
        (log_folder, "PART_ROWS", 256),
    ):
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr("banditsim.online.engine.decider.DROPPED_CHUNK_BYTES", 1)
    path, sizes = tmp_path / "journal", []
    with bs.Experiment(journal=path, log=log and tmp_path / log) as live:
        for step in range(8000):
            made = live.decide({"x": step % 7}, id=f"r{step}")
            live.observe(made.id, step % 3)
            sizes.append(path.stat().st_size)
    assert max(sizes[6000:]) - max(sizes[:3000]) < 1e5  # rows go a chunk at a time; those in between take 800 kB
    with bs.Experiment.recover(path) as recovered:
        assert recovered.to_dict() == live.to_dict()
        assert recovered.decide(id="r7601")[:3] == live.decide(id="r7601")[:3] and recovered.steps == 8000
        with pytest.raises(UnknownIdError, match="too old"):
            recovered.observe("r0", 1.0)
        assert "Value of the learnt policy" in recovered.document().charts()[0].title
        assert not log or list(recovered.log.id) == [f"r{step}" for step in range(8000)]


@pytest.mark.parametrize("log", [False, "log"])
def test_the_backlog_has_a_limit_and_memory_stays_flat_behind_an_unanswered_decision(tmp_path, monkeypatch, log):
    monkeypatch.setattr(decider, "DROPPED_CHUNK_BYTES", 2**20)  # memory moves by whole chunks, so keep them small
    experiment, kept = (bs.Experiment(log=where, seed=0, backlog=30_000) for where in (log and tmp_path / log, True))
    rows, held = np.random.default_rng(0).normal(size=(10_000, 2)), []

    def run(live):
        for _ in range(30):
            live.decide(rows[0])
            live.observe_batch(live.decide_batch(rows).id, rows[:, 0])
            held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    run(experiment)
    tracemalloc.stop()
    assert max(held[20:]) - max(held[:15]) < 2e6  # the rows in between take 18 MB
    assert (experiment.discarded, experiment.pending) == (28, 2)
    run(kept)
    experiment.save(tmp_path / "checkpoint")
    experiment.close()
    with bs.Experiment.load(tmp_path / "checkpoint") as resumed:
        for live in (resumed, kept):
            live.observe_batch(live.pending_ids, [1.0] * 2), live.observe(live.decide(rows[0]).id, 1.0)
        assert resumed.to_dict() == kept.to_dict() and resumed.scored > 299_000
        assert not log or timeless(resumed.log).equals(timeless(kept.log))


def test_a_folder_keeps_every_category(tmp_path, monkeypatch):
    monkeypatch.setattr(log_folder, "PART_ROWS", 256)
    with bs.Experiment(log=tmp_path / "log") as experiment:
        for step in range(1500):
            experiment.observe(experiment.decide({"page": f"p{step}"}).id, step % 2)
    assert list(bs.read_log(tmp_path / "log").to_frame()["page"]) == [f"p{step}" for step in range(1500)]


def test_going_back_to_a_checkpoint_keeps_the_later_log_aside(tmp_path):
    with bs.Experiment(actions=3, log=tmp_path / "log") as experiment:
        drive(experiment, range(50))
        experiment.save(tmp_path / "checkpoint")
        drive(experiment, range(50, 80))
    with bs.Experiment.load(tmp_path / "checkpoint") as resumed:
        drive(resumed, range(50, 60))
    assert [len(bs.read_log(tmp_path / name)) for name in ("log", "log/_superseded-1")] == [60, 80]


def test_looking_at_a_checkpoint_leaves_the_live_log_alone(tmp_path):
    with bs.Experiment(actions=3, log=tmp_path / "log") as live:
        drive(live, range(50), lag=2)
        live.save(tmp_path / "checkpoint")
        drive(live, range(50, 80), lag=2)
        live.flush()
        with bs.Experiment.load(tmp_path / "checkpoint") as earlier:
            assert (len(earlier.log), earlier.log.pending) == (48, 2)
        assert len(bs.read_log(tmp_path / "log")) == 78
    with pytest.raises(bs.InputError, match="closed"):
        live.observe(79, 1.0)


def test_rows_on_disk_stay_there_behind_an_unanswered_decision(tmp_path):
    with bs.Experiment(actions=2, log=tmp_path / "log") as experiment:
        ids = experiment.decide_batch(np.ones((100, 1))).id
        experiment.observe_batch(np.delete(ids, 10), np.ones(99))
        experiment.save(tmp_path / "checkpoint")
    bs.Experiment.load(tmp_path / "checkpoint").decide([1.0])
    assert len(bs.read_log(tmp_path / "log")) == 99


@pytest.mark.parametrize(("name", "reopen"), [("experiment-v1.npz", "load"), ("journal-v1.txt", "recover")])
def test_stored_experiments_open(tmp_path, name, reopen):
    with getattr(bs.Experiment, reopen)(shutil.copy(STORED / name, tmp_path)) as experiment:
        assert (experiment.actions, experiment.steps, experiment.pending_ids) == (("mail", "call"), 60, [59])
        assert experiment.log.reward.sum() == 29
        assert experiment.dream.value == pytest.approx(json.loads((STORED / "experiment-v1.json").read_text())["dream"])
        experiment.observe(59, 1.0)
        assert experiment.decide({"age": 30, "region": "north"}).id == 60


@pytest.mark.parametrize(("name", "reopen"), [("experiment-v2.npz", "load"), ("journal-v2.txt", "recover")])
def test_stored_experiments_of_version_2_open(tmp_path, caplog, name, reopen):
    expected = json.loads((STORED / "experiment-v2.json").read_text())
    with getattr(bs.Experiment, reopen)(shutil.copy(STORED / name, tmp_path)) as experiment:
        log = experiment.log
        assert ("judged again" in caplog.text) == (reopen == "recover")
        assert (experiment.steps, experiment.late, experiment.pending_ids) == (72, 1, ["r69"])
        assert (experiment.on_offer, log.action_features.names) == (("boots", "scarf"), ["price", "kind"])
        assert (len(log), log.reward.sum(), len(log.units), list(log.metrics)) == (70, 34, 26, ["returned", "seconds"])
        assert log.to_frame().set_index("id")["page"]["r61"] == "p61"
        close = {"abs": 0.1} if reopen == "recover" else {}  # a journal's rewards are learnt again, by today's model
        # A sticky unit is now scored by the greedy action of its first visit, so the estimate has moved.
        assert experiment.dream.lower < expected["dream"] < experiment.dream.upper
        assert experiment.means({"age": 40}) == pytest.approx(expected["means"], **close)
        assert list(experiment.decide(id="r3")[:3]) == expected["r3"]
        assert experiment.observe("r69", 1.0) and experiment.decide(unit="u1").id == 72


def test_a_stored_simulation_and_policy_open(tmp_path):
    run = bs.simulate(
        bs.worlds.Cosine(), steps=100, checkpoint=shutil.copy(STORED / "simulation-v1.npz", tmp_path), resume=True
    )
    assert len(run.log) == 100
    assert list(bs.load_policy(STORED / "linear-v1.json").predict([[1, -1], [-1, 1]])) == [1, 0]


def test_a_newer_checkpoint_is_refused_by_name(tmp_path):
    with np.load(STORED / "experiment-v1.npz") as stored:
        header = json.dumps(json.loads(stored["header"].tobytes()) | {"version": 99})
        np.savez(tmp_path / "newer.npz", **{**stored, "header": np.frombuffer(header.encode(), np.uint8)})
    with pytest.raises(bs.InputError, match=r"newer\.npz.*newer banditsim"):
        bs.Experiment.load(tmp_path / "newer.npz")


def test_a_checkpoint_never_unpickles_or_imports(tmp_path):
    with np.load(STORED / "experiment-v1.npz") as stored:
        np.savez(tmp_path / "pickled.npz", **{**stored, "key": np.array([print], dtype=object)})
        header = json.loads(stored["header"].tobytes())
        header["design"]["agent"] = "this:s"
        np.savez(tmp_path / "named.npz", **{**stored, "header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    for name in ("pickled.npz", "named.npz"):
        with pytest.raises(bs.InputError, match=name):
            bs.Experiment.load(tmp_path / name)
    assert "this" not in sys.modules
    assert all(name.endswith(".npy") for name in zipfile.ZipFile(STORED / "experiment-v1.npz").namelist())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    st.sampled_from([("experiment-v1.npz", "load"), ("journal-v1.txt", "recover")]),
    st.floats(0, 1),
    st.binary(max_size=3),
)
def test_damage_gives_the_right_experiment_or_our_error(tmp_path, stored, place, junk):
    content = (STORED / stored[0]).read_bytes()
    at = int(place * (len(content) - 5))
    (tmp_path / "damaged").write_bytes(content[:at] + junk + content[at + 2 :])
    with contextlib.suppress(bs.InputError), getattr(bs.Experiment, stored[1])(tmp_path / "damaged") as experiment:
        assert (experiment.steps, experiment.log.reward.sum()) == (60, 29)


def test_a_stored_simulation_with_a_flexible_model_resumes(tmp_path):
    options = {"steps": 900, "seed": 3, "delay": 4}
    agent = bs.Thompson(model="flexible")
    stored = shutil.copy(STORED / "simulation-v2.npz", tmp_path)
    resumed = bs.simulate(bs.worlds.Cosine(), agent, checkpoint=stored, resume=True, **options)
    expected = json.loads((STORED / "simulation-v2.json").read_text())
    assert resumed.steps == 900 and len(resumed.log) + resumed.pending == 900
    assert resumed.log.reward[:590].sum() == pytest.approx(expected["reward"])
    assert resumed.dream.lower < resumed.dream.value < resumed.dream.upper
