from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from banditsim import InputError, Log, read_log
from banditsim.data.context import as_context
from banditsim.data.logs import log_format as stored


def example(actions=("=1+1", "NA", "never"), first=1, **context):
    probabilities = np.array([[0.5, 0.25, 0.25], [0.125, 0.75, 0.125], [0.25, 0.5, 0.25], [0.75, 0.25, 0]])
    taken = np.array([0, 1, 1, 0])
    return Log.from_indices(
        actions=actions,
        action_index=taken,
        reward=np.array([1.5, np.nan, 0.1, -2]),
        propensity=probabilities[np.arange(4), taken],
        context=as_context(
            context or {"age": [1.5, 2, None, 4], "reward": ["None", "b", "b", None], "p:x": [1, 2, 3, 4]}
        ),
        probabilities=probabilities,
        greedy_index=np.array([0, 1, 2, 0], np.int32),
        step=np.arange(first, first + 4),
        adaptive=True,
        full_rewards=np.arange(12.0).reshape(4, 3),
    )


def assert_same(got, expected):
    assert repr(got.actions) == repr(expected.actions)
    assert (got.adaptive, got.is_cost, got.pending) == (expected.adaptive, expected.is_cost, expected.pending)
    for name in ("action_index", "reward", "propensity", "probabilities", "greedy_index", "step", "full_rewards"):
        assert_array_equal(getattr(got, name), getattr(expected, name))
    assert got.context.features == expected.context.features
    assert_array_equal(got.context.values, expected.context.values)
    if expected.pending:
        assert_same(got.pending_rows, expected.pending_rows)


@pytest.mark.parametrize(
    "actions", [("=1+1", "NA", "never"), (3, 1, 2), ("1", "01", "2"), (0.5, 1.0, 2.0), (True, "a", 7)]
)
def test_a_saved_log_comes_back_exactly(tmp_path, actions):
    example(actions).save(tmp_path / "log.parquet")
    assert_same(read_log(tmp_path / "log.parquet"), example(actions))


def test_the_file_of_version_1_still_opens():
    assert_same(read_log(Path(__file__).parents[1] / "stored" / "log-v1.parquet"), example())


def test_columns_and_pending_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "_ROW_GROUP", 1)
    example(("a", "b", "c")).save(tmp_path / "log.parquet")
    table = pq.read_table(tmp_path / "log.parquet")
    assert table.column_names[:8] == ["step", "action", "reward", "propensity", "greedy", "p:a", "p:b", "p:c"]
    assert table.column_names[-3:] == ["age", "context:reward", "context:p:x"]
    assert table["reward"].to_pylist() == [1.5, None, 0.1, -2]
    assert read_log(tmp_path / "log.parquet", context="reward").context.names == ["reward"]


@pytest.mark.parametrize(
    "export", [lambda log, path: log.save(path), lambda log, path: log.to_frame().iloc[::-1].to_csv(path)]
)
def test_an_exported_log_is_known_by_its_columns(tmp_path, export):
    export(example(), tmp_path / "log.csv")
    assert_same(read_log(tmp_path / "log.csv"), example())


def test_costs_and_estimates_are_remembered(tmp_path):
    Log(action=[1, 2], cost=[0.1, 0.3], propensity="estimate").save(tmp_path / "log.parquet")
    log = read_log(tmp_path / "log.parquet")
    assert (log.is_cost, log.propensity_estimated, log.adaptive, log.context) == (True, True, False, None)
    assert pd.read_parquet(tmp_path / "log.parquet")["cost"].tolist() == [0.1, 0.3]


def test_later_parts_may_have_more_columns_and_categories(tmp_path):
    example(city=["Rome"] * 4).save(tmp_path / "part-9.parquet")
    example(first=5, city=["Oslo", "Rome"] * 2, age=[7] * 4).save(tmp_path / "part-10.parquet")
    log = read_log(tmp_path)
    assert (log.step.tolist(), log.pending) == ([1, 3, 4, 5, 7, 8], 2)
    assert log.context.features[0].categories == ("Rome", "Oslo")
    assert_array_equal(log.context.values.T, [[0, 0, 0, 1, 1, 0], [np.nan] * 3 + [7] * 3])


def test_a_newer_or_damaged_file_is_refused_by_name(tmp_path, monkeypatch):
    example().save(path := tmp_path / "log.parquet")
    data = path.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        example().save(path)
    for damaged in (
        data[:-20],
        data.replace(np.float64(0.1).tobytes(), np.float64(0.2).tobytes()),
        data.replace(b'"actions"', b'"actiuns"'),
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"log.parquet is damaged"):
            read_log(path)
    with monkeypatch.context() as future:
        future.setattr(stored, "VERSION", stored.VERSION + 1)
        example().save(path, overwrite=True)
    with pytest.raises(InputError, match=r"log.parquet was written by a newer"):
        read_log(path)
