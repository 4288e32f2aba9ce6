import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from banditsim import InputError, Log, read_log
from banditsim.data import streaming
from banditsim.data.context import as_context
from banditsim.data.streaming import follow_log, scan_log
from tests.spellings import SPELLINGS, as_csv, campaign

HEADER = "action,reward,propensity\n"


def append(path, data):
    with path.open("ab") as file:
        file.write(data.encode() if isinstance(data, str) else data)


def rewards(follower):
    log = next(follower)
    return None if log is None else log.reward.tolist()


@pytest.fixture
def parts(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_ROWS", 25)
    header, *rows = campaign()
    frame = pd.DataFrame(rows, columns=header)
    frame.loc[110, ["action", "region"]] = "a late one"
    frame[:70].to_parquet(tmp_path / "1.parquet")
    frame[70:].to_parquet(tmp_path / "2.parquet")
    return tmp_path


def test_chunks_add_up_to_the_whole_log(parts):
    scan, whole = scan_log(parts, context="region", propensity="uniform"), read_log(parts, context="region")
    assert (scan.rows, scan.actions) == (120, whole.actions)
    for _ in range(2):
        chunks = list(scan.chunks(columns=["age"]))
        assert len(chunks) == 5 and all(
            chunk.actions == whole.actions and chunk.propensity[0] == 1 / 3 for chunk in chunks
        )
        assert_array_equal(np.concatenate([chunk.action_index for chunk in chunks]), whole.action_index)
        assert_array_equal(np.concatenate([chunk.table.numbers("age") for chunk in chunks]), whole.table.numbers("age"))
        regions = pd.concat(chunk.context.to_frame() for chunk in chunks)["region"]
        assert regions.tolist() == whole.context.to_frame()["region"].tolist()
    assert next(scan.chunks(context=False)).table.names == ["action", "reward"]


def test_a_bad_row_in_a_late_chunk_has_its_own_number(parts):
    pd.DataFrame({"action": ["email"], "reward": [1], "propensity": [0.0]}).to_parquet(parts / "3.parquet")
    with pytest.raises(InputError, match=r"row 121 \(0\)"):
        list(scan_log(parts).chunks())


@pytest.mark.parametrize("name", ["titled semicolons.csv", "windows.csv", "bom.csv", "quoted.csv", "lines.jsonl"])
def test_a_file_written_a_few_bytes_at_a_time(file, name):
    data, path = SPELLINGS[name](campaign(12)), file("", name)
    data = data.encode() if isinstance(data, str) else data
    follower, logs = follow_log(path, context="region", poll_seconds=0), []
    for start in range(0, len(data), 23):
        append(path, data[start : start + 23])
        logs += filter(None, [next(follower)])
    seen = [
        (log.context.to_frame()["region"][at], log.action[at], log.reward[at], log.propensity[at])
        for log in logs
        for at in range(len(log))
    ]
    assert seen == [tuple(row[1:]) for row in campaign(12)[1:]]
    assert logs[-1].actions == ("café", "email")
    assert logs[-1].context.features[0].categories[0] == "NA"


def test_a_line_break_inside_a_half_written_cell(file):
    path = file('action,reward,propensity,note\na,1,0.5,5" disk\nb,2,0.5,"two\n')
    follower = follow_log(path, poll_seconds=0)
    assert (rewards(follower), rewards(follower)) == ([1], None)
    append(path, 'lines"\n')
    assert rewards(follower) == [2]


def test_old_mac_line_ends_and_new_spellings(file, caplog):
    path = file(HEADER.replace("\n", "\r") + "a,1,0.5\rA,2,0.5\rb")
    assert rewards(follow_log(path, poll_seconds=0)) == [1, 2]
    assert "'A', 'a'" in caplog.text


def test_a_rotated_file_brings_new_rows(file, caplog):
    path = file(HEADER + "a,1,0.5\n")
    follower = follow_log(path, poll_seconds=0)
    assert rewards(follower) == [1]
    append(path, "a,2,0.5\n")
    path.rename(path.with_name("old.csv"))
    assert (rewards(follower), rewards(follower)) == ([2], None)
    file(HEADER + "a,1,0.5\na,3,0.5\n")
    assert rewards(follower) == [1, 3] and "count as new" in caplog.text


def test_without_ids_a_file_may_be_written_again_only_with_rows_added(file):
    path = file(HEADER + "a,1,0.5\na,2,0.5\n")
    follower = follow_log(path, poll_seconds=0)
    assert rewards(follower) == [1, 2]
    path.write_text(HEADER + "a,1,0.5\n")
    assert rewards(follower) is None
    file(HEADER + "a,1,0.5\na,2,0.5\na,3,0.5\n", "new.csv").replace(path)
    assert rewards(follower) == [3]
    path.write_text(HEADER + "a,2,0.5\na,3,0.5\na,4,0.5\n")
    with pytest.raises(InputError, match=r"already counted have changed.*--id"):
        next(follower)


def test_a_json_row_without_a_reward_is_pending(file):
    path = file('{"action": "a", "reward": 1, "propensity": 0.5}\n')
    follower = follow_log(path, poll_seconds=0, allow_pending=True)
    assert rewards(follower) == [1]
    append(path, '{"action": "a", "propensity": 0.5}\n')
    assert next(follower).pending == 1


def test_uniform_propensities_wait_until_the_actions_are_known(file):
    path = file("action,reward\na,1\nb,1\n")
    follower = follow_log(path, propensity="uniform", poll_seconds=0)
    assert next(follower) is None
    append(path, "a,1\nb,1\nc,1\n" * 20)
    assert next(follower).propensity.tolist() == [1 / 3] * 62
    append(path, "d,1\n")
    with pytest.raises(InputError, match="new action"):
        next(follower)


def test_what_cannot_be_followed_or_scanned(file):
    with pytest.raises(InputError, match="only a plain CSV or JSON Lines"):
        next(follow_log(file(SPELLINGS["packed.csv.gz"](campaign()))))
    with pytest.raises(InputError, match="Only Parquet"):
        scan_log(file(as_csv(campaign())))


def test_chunks_share_their_unit_codes(parts):
    options = {"unit": "age", "weight": "propensity", "propensity": 0.5, "missing_outcome": "drop"}
    chunks, whole = list(scan_log(parts, **options).chunks()), read_log(parts, **options)
    for name in ("unit_index", "weight"):
        assert_array_equal(np.concatenate([getattr(chunk, name) for chunk in chunks]), getattr(whole, name))
    with pytest.raises(InputError, match="cannot be reweighted"):
        scan_log(parts, missing_outcome="reweight")


def save_part(folder, first, outcomes, actions="ab"):
    count = len(outcomes)
    Log.from_indices(
        actions=actions,
        action_index=np.full(count, len(actions) - 1),
        reward=np.array(outcomes, float),
        propensity=np.full(count, 1 / len(actions)),
        step=first + np.arange(count),
        context=as_context({"page": [actions] * count}),
        adaptive=True,
    ).save(folder / f"part-{first}.parquet", overwrite=True)


def test_an_experiments_folder_gives_each_row_once_when_it_has_its_reward(tmp_path, caplog):
    follower = follow_log(tmp_path, poll_seconds=0)
    assert rewards(follower) is None
    save_part(tmp_path, 1, [1, None, 3])
    save_part(tmp_path, 4, [4])
    assert [rewards(follower) for _ in range(3)] == [[1], None, None] and "Step 2" in caplog.text
    save_part(tmp_path, 1, [1, 2, 3])
    assert [rewards(follower) for _ in range(3)] == [[2, 3], [4], None]
    save_part(tmp_path, 4, [4, 5])
    save_part(tmp_path, 10, [10], "abc")
    assert rewards(follower) == [5]
    log = next(follower)
    assert (log.action.tolist(), log.context.features[0].categories, log.context[0, 0]) == (["c"], ("ab", "abc"), 1)
    (tmp_path / "part-4.parquet").rename(tmp_path / "part-5.parquet")
    assert [rewards(follower) for _ in range(3)] == [None] * 3


def test_pending_rows_of_a_folder_need_not_be_waited_for(tmp_path):
    save_part(tmp_path, 1, [1, None, 3])
    assert next(follow_log(tmp_path, wait_for_rewards=False)).pending == 1


def test_a_folder_of_any_parts_can_be_followed(parts):
    follower = follow_log(parts, context="region", poll_seconds=0)
    logs = [next(follower), next(follower)]
    assert next(follower) is None and logs[1].actions == ("café", "email", "a late one")
    assert np.concatenate([log.action for log in logs]).tolist() == read_log(parts).action.tolist()
    (parts / "2.parquet").rename(parts / "3.parquet")
    with pytest.raises(InputError, match="may repeat their rows"):
        [next(follower) for _ in range(3)]


def numbered(start, stop):
    return HEADER + "".join(f"a,{at},0.5\n" for at in range(start, stop))


def drained(follower):
    return [reward for piece in iter(lambda: rewards(follower), None) for reward in piece]


def test_rows_added_to_a_rotated_file_still_count(file):
    path = file(numbered(0, 2))
    follower = follow_log(path, poll_seconds=0)
    assert drained(follower) == [0, 1]
    path.rename(old := path.with_name("old.csv"))
    file(numbered(5, 6))
    assert drained(follower) == [5]
    append(old, "a,2,0.5\n")
    append(path, "a,6,0.5\n")
    assert drained(follower) == [2, 6]


def export(ids, changed=()):
    return "event," + HEADER + "".join(f"e{at},a,{-1 if at in changed else at},0.5\n" for at in ids)


@pytest.mark.parametrize("how", ["in place", "replaced", "renamed", "slowly", "newest first"])
def test_with_ids_any_export_gives_each_row_once(file, how):
    path = file("")
    follower, seen = follow_log(path, id="event", poll_seconds=0), []
    for start, stop in [(0, 100), (30, 130), (129, 140), (140, 141)]:
        if how == "renamed":
            path.rename(path.with_name(f"{start}.csv"))
        if how == "slowly":
            file(export(range(start, start + 1)))
            seen += drained(follower)
        text = export(range(start, stop)[:: -1 if how == "newest first" else 1])
        file(text, "new.csv").replace(path) if how == "replaced" else file(text)
        seen += drained(follower)
    assert sorted(seen) == list(range(141))
    file(export(range(120, 150), changed=[125]))
    with pytest.raises(InputError, match=r"other contents.*'e125'"):
        drained(follower)
