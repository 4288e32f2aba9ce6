"""Decisions that are pending, discarded, defaulted or repeated."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import banditsim as bs
from banditsim.data import streaming
from banditsim.data.logs.base import DEFAULTED, DISCARDED, OBSERVED, PENDING

STATUS = [OBSERVED, DISCARDED, DEFAULTED, OBSERVED, PENDING, DISCARDED, OBSERVED]
REWARDS = [1, np.nan, 0, 2, np.nan, np.nan, 3]


def trial(first=1, status=STATUS, **changes):
    given = {
        "action": list("abababa"),
        "reward": np.nan_to_num(REWARDS),
        "propensity": 0.5,
        "probabilities": np.full((7, 2), 0.5),
        "greedy": list("aaabbbb"),
        "step": first + np.arange(7),
        "id": [f"r{first + at}" for at in range(7)],
        "status": status,
        "waited": [None, 4, 5, None, None, 2, None],
        "late": [None, None, None, '[[2, 1.5], "a,b"]', None, None, None],
        "design": {"warmup": first, "sticky": False},
        "context": {"reward_status": np.arange(7)},
        "adaptive": True,
    }
    return bs.Log(**given | changes)


def each_way(folder, **options):
    """The pieces that reading whole, scanning and following give."""
    follower = streaming.follow_log(folder, poll_seconds=0, wait_for_rewards=False, **options)
    scan = streaming.scan_log(folder, **options)
    return [[bs.read_log(folder, **options)], list(scan.chunks()), list(iter(follower.__next__, None))]


def joined(pieces, name):
    return np.concatenate([getattr(piece.decisions(), name) for piece in pieces])


def test_discarded_rows_are_set_aside_and_hold_nothing_back():
    log = trial()
    assert (log.step.tolist(), log.pending, log.discarded_rows.step.tolist()) == ([1, 3, 4, 7], 1, [2, 6])
    assert_array_equal(log.decisions().reward, REWARDS)
    assert log.decisions().status.tolist() == STATUS
    assert log.settled().decisions().status.tolist() == STATUS[:4]
    assert repr(log).startswith("Log(4 rows, 1 pending, 2 discarded;")


@pytest.mark.parametrize("name", ["log.parquet", "log.csv", "log.jsonl", "frame"])
def test_every_decision_comes_back(tmp_path, name):
    log = trial()
    log.to_frame().to_csv(tmp_path / name) if name == "frame" else log.save(tmp_path / name)
    back = bs.read_log(tmp_path / name)
    for column in ("reward", "status", "waited", "late", "id", "greedy_index", "step", "context"):
        assert_array_equal(getattr(back.decisions(), column), getattr(log.decisions(), column))
    assert back.design == (None if name == "frame" else {"warmup": 1, "sticky": False})
    assert back.decisions().table.numbers("step").tolist() == list(range(1, 8))


def test_the_status_is_stored_only_where_it_tells_something(tmp_path):
    trial(status=[OBSERVED] * 6 + [PENDING], context=None).save(tmp_path / "log.parquet")
    assert "reward_status" not in pq.read_schema(tmp_path / "log.parquet").names
    stored = trial().to_frame()
    assert stored["reward_status"].tolist()[:5] == ["observed", "discarded", "default", "observed", "pending"]
    with pytest.raises(bs.InputError, match=r"unknown status.*row 3"):
        bs.read_log(stored.replace({"reward_status": {"default": "lost"}}))


def test_a_folder_gives_the_same_decisions_however_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_ROWS", 4)
    trial(status=None, waited=None, late=None).save(tmp_path / "1.parquet")
    trial(8).save(tmp_path / "2.parquet")
    for pieces in each_way(tmp_path):
        assert joined(pieces, "status").tolist() == [OBSERVED] * 7 + STATUS
        assert joined(pieces, "id").tolist() == [f"r{step}" for step in range(1, 15)]
        assert_array_equal(joined(pieces, "waited")[7:], trial().decisions().waited)
        assert_array_equal(joined(pieces, "context")[:, 0], [*range(7), *range(7)])
        assert pieces[-1].design["warmup"] == 8
    whole = bs.read_log(tmp_path).settled()
    scan = streaming.scan_log(tmp_path).settled()
    assert scan.backlog == whole.backlog
    assert_array_equal(joined(scan.chunks(), "status"), whole.decisions().status)
    waiting = streaming.follow_log(tmp_path, poll_seconds=0)
    assert joined(list(iter(waiting.__next__, None)), "step").tolist() == list(range(1, 12))


def test_dropped_rows_are_discarded_and_the_choice_is_kept(tmp_path):
    trial().save(tmp_path / "log.parquet")
    for pieces in each_way(tmp_path, missing_outcome="drop"):
        assert [(log.pending, log.discarded, log.missing_outcome) for log in pieces] == [(0, 3, "drop")]
    whole = {"action": ["a", "b"], "reward": [1, 0], "propensity": [0.5, 0.5]}
    for how in ("drop", "reweight"):
        log = bs.read_log(whole, missing_outcome=how)
        log.save(tmp_path / "kept.csv", overwrite=True)
        assert (len(log), log.notes, bs.read_log(tmp_path / "kept.csv").missing_outcome) == (2, (), how)


@pytest.mark.parametrize("ids", [True, False])
def test_a_copied_part_counts_once(tmp_path, monkeypatch, ids):
    monkeypatch.setattr(streaming, "_CHUNK_ROWS", 4)
    for first in (1, 8, 22):
        trial(first, **{} if ids else {"id": None}).save(tmp_path / f"steps-{first}.parquet")
    shutil.copy(tmp_path / "steps-8.parquet", tmp_path / "Copy of steps-8.parquet")
    ways = each_way(tmp_path)
    for pieces in ways:
        assert joined(pieces, "step").tolist() == [*range(1, 15), *range(22, 29)]
    assert all("7 rows are exact copies" in pieces[0].notes[0] for pieces in ways[:2])


def test_runs_that_share_their_steps_lose_no_row_that_agrees_by_chance(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_ROWS", 2)
    bs.Log(action=list("aabb"), reward=[0, 0, 0, 1], propensity=0.5).save(tmp_path / "monday.parquet")
    bs.Log(action=list("aabb"), reward=[0, 0, 1, 1], propensity=0.5).save(tmp_path / "tuesday.parquet")
    for pieces in each_way(tmp_path):
        assert sorted(joined(pieces, "step")) == [1, 1, 2, 2, 3, 3, 4, 4]


def test_an_id_that_an_experiment_had_forgotten_is_a_new_decision(tmp_path):
    trial().save(tmp_path / "1.parquet")
    trial(8, id=trial().decisions().id).save(tmp_path / "2.parquet")
    assert len(bs.read_log(tmp_path).decisions()) == 14
    trial(reward=np.arange(7)).save(tmp_path / "3.parquet")
    with pytest.raises(bs.InputError, match=r"id is used again with other contents.*'r1'"):
        bs.read_log(tmp_path)


def test_an_export_that_holds_each_event_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_ROWS", 3)
    events = pd.DataFrame({"event": ["e1", "e2", None, "e3"], "action": list("abab"), "reward": [1, 0, 0, 1], "x": 5})
    options = {"id": "event", "propensity": 0.5, "context": "all"}
    events.to_parquet(tmp_path / "1.parquet")
    events[::-1].to_parquet(tmp_path / "2.parquet")
    for pieces in each_way(tmp_path, **options):
        assert joined(pieces, "id").tolist() == ["e1", "e2", None, "e3", None]
        assert pieces[0].context.names == ["x"]
    events.assign(reward=0).to_parquet(tmp_path / "2.parquet")
    for read in (bs.read_log, streaming.scan_log):
        with pytest.raises(bs.InputError, match=r"column 'event'.*row 5 \('e1'\)"):
            read(tmp_path, **options)
    with pytest.raises(bs.InputError, match="repeated id"):
        bs.Log(action=[1, 2], reward=[1, 1], propensity=0.5, id=["e1", "e1 "])


def test_dsjson_counts_a_repeated_event_once(file):
    def event(name, cost):
        label = {"_label_cost": cost, "_label_probability": 0.5, "_label_Action": 1, "_labelIndex": 0}
        return json.dumps(label | {"EventId": name, "a": [1, 2], "c": {"_multi": [{"x": cost}, {"y": 1}]}}) + "\n"

    log = bs.read_log(file(event("e1", 1) + event("e1", 1) + event("e2", 3)))
    assert (log.id.tolist(), log.candidates.values[:, 0, 0].tolist()) == (["e1", "e2"], [1, 3])
    with pytest.raises(bs.InputError, match="'EventId'"):
        bs.read_log(file(event("e1", 1) + event("e1", 2)))
