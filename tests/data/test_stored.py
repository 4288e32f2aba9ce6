from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal, assert_equal

from banditsim import InputError, Log, read_log
from banditsim.data.context import as_context
from banditsim.data.features import Context, Feature
from banditsim.data.logs import log_format as stored
from banditsim.data.logs import metadata
from banditsim.data.streaming import scan_log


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


def full_example(units=("ann", "bo", None, "ann"), **context):
    """With every column of version 2."""
    log = example(
        **context or {"unit": ["kg", "g", "g", None], "size": pd.Categorical([1, 2, 2, 1]), "x": [1, 2, 3, 4]}
    )
    parts = (log, log.pending_rows)
    order = np.argsort(np.concatenate([part.step for part in parts]))

    def joined(name):
        return np.concatenate([getattr(part, name) for part in parts])[order]

    labels = list(dict.fromkeys(unit for unit in units if unit is not None))
    return Log.from_indices(
        actions=log.actions,
        **{name: joined(name) for name in ("action_index", "reward", "propensity", "probabilities", "greedy_index")},
        context=Context(log.context.features, np.concatenate([part.context.values for part in parts])[order]),
        adaptive=True,
        unit_index=np.array([-1 if unit is None else labels.index(unit) for unit in units]),
        units=labels,
        id=np.array(["r-1", None, "007", "r-4"], object),
        weight=np.array([1, 0.5, 0, 2.25]),
        available=joined("probabilities") > 0,
        time=1.7e9 + np.array([0.25, 7, 3, 9]),
        metrics={"returned": np.array([0, 1, np.nan, 1])},
        predictions=np.arange(12.0).reshape(4, 3) / 7,
        action_features=as_context({"price": [80, -1.5, None], "kind": ["shoe", None, 'a "hat", red']}),
        outcome_name="spend",
    )


def unit_labels(log):
    return None if log.units is None else [log.units[code] for code in log.unit_index]


def assert_same(got, expected):
    assert repr(got.actions) == repr(expected.actions)
    assert (got.adaptive, got.is_cost, got.pending) == (expected.adaptive, expected.is_cost, expected.pending)
    for name in ("action_index", "reward", "propensity", "probabilities", "greedy_index", "step", "full_rewards"):
        assert_array_equal(getattr(got, name), getattr(expected, name))
    for name in ("id", "weight", "available", "time", "predictions", "action_features"):
        assert_array_equal(getattr(got, name), getattr(expected, name))
    assert_equal(got.metrics, expected.metrics)
    assert (unit_labels(got), got.outcome_name) == (unit_labels(expected), expected.outcome_name)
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
        future.setattr(metadata, "VERSION", metadata.VERSION + 1)
        example().save(path, overwrite=True)
    with pytest.raises(InputError, match=r"log.parquet was written by a newer"):
        read_log(path)


@pytest.mark.parametrize("name", ["log.parquet", "log.csv", "log.jsonl"])
def test_every_column_comes_back(tmp_path, name):
    full_example().save(tmp_path / name)
    log = read_log(tmp_path / name)
    assert_same(log, full_example())
    assert log.action_features.features == full_example().action_features.features
    assert read_log(tmp_path / name, reward="returned", propensity=0.5).outcome_name == "returned"


@pytest.mark.parametrize("name", ["log-v2.parquet", "log-v2.csv", "log-v2.jsonl"])
def test_the_files_of_version_2_still_open(name):
    assert_same(read_log(Path(__file__).parents[1] / "stored" / name), full_example())


def test_a_frame_keeps_units_apart_from_features_of_that_name():
    log = read_log(full_example().to_frame())
    assert (unit_labels(log), log.weight.tolist()) == (["ann", None, "ann"], [1, 0, 2.25])
    assert log.context.names == ["unit", "size", "x"]
    plain = read_log(example(unit=[1, 2, 3, 4], weight=[60, 70, 80, 90]).to_frame())
    assert (plain.units, plain.weight, plain.context.names) == (None, None, ["unit", "weight"])


def test_text_with_no_probabilities_is_still_known_as_ours(tmp_path):
    Log(action=[2, 1], actions=[2, 1, 3], cost=[1, 2], propensity=0.25, unit=["a", "b"]).save(tmp_path / "log.csv")
    log = read_log(tmp_path / "log.csv")
    assert (log.actions, log.is_cost, log.units, log.context) == ((2, 1, 3), True, ["a", "b"], None)


def test_a_feature_in_an_old_part_gives_way_to_the_units_of_a_new_one(tmp_path):
    example(unit=["kg"] * 4).save(tmp_path / "1.parquet")
    full_example(unit=["g"] * 4).save(tmp_path / "2.parquet")
    log = read_log(tmp_path, adaptive=False)
    assert log.context.to_frame()["unit"].tolist() == ["kg"] * 3 + ["g"] * 3
    assert unit_labels(log) == [None] * 3 + ["ann", None, "ann"]
    assert len(set(log.unit_index)) == 5 and log.available[:3].all() and (log.weight[:3] == 1).all()


def test_an_action_added_later_was_not_on_offer_before(tmp_path):
    for part, count in enumerate((2, 3)):
        Log(
            action=["a", "b"],
            reward=[1, 0],
            propensity="uniform",
            probabilities=np.full((2, count), 1 / count),
            action_features={action: {"kind": action * 2} for action in "abc"[:count]},
            unit=["u", f"v{part}"],
        ).save(tmp_path / f"{part}.parquet")
    (chunk,) = scan_log(tmp_path).chunks()
    for log in (read_log(tmp_path), chunk):
        assert log.actions == ("a", "b", "c") and log.unit_index.tolist() == [0, 1, 0, 2]
        assert log.available.tolist() == [[True, True, False]] * 2 + [[True] * 3] * 2
        assert log.probabilities[:, 2].tolist() == [0, 0, 1 / 3, 1 / 3]
        assert log.action_features.to_frame()["kind"].tolist() == ["aa", "bb", "cc"]


def test_an_action_that_a_day_happened_not_to_take_is_still_on_offer(tmp_path):
    Log(action=["a", "b"], reward=[1, 0], propensity=0.25).save(tmp_path / "1.parquet")
    Log(action=["a", "c"], reward=[1, 0], propensity=0.25).save(tmp_path / "2.parquet")
    assert read_log(tmp_path).available is None


def test_any_number_of_categories_is_kept(tmp_path):
    context = Context((Feature("page", tuple(f"p{at}" for at in range(3000))),), np.arange(3000.0)[:, None])
    Log(context=context, action=[0, 1] * 1500, reward=np.ones(3000), propensity=0.5).save(tmp_path / "log.parquet")
    assert_array_equal(read_log(tmp_path / "log.parquet").context, context)
