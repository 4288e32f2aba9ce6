import numpy as np

import banditsim as bs
from banditsim.data.tables.table import as_table, read_table
from banditsim.policies.applying import with_actions


def late_gets_1():
    times = np.arange(40.0)
    return bs.search_tree({"time": times}, np.column_stack([times < 20, times >= 20]), depth=1)


def test_a_feature_is_not_taken_for_our_own_column_of_that_name(tmp_path):
    bs.Log(context={"time": [1, 30]}, time=[1e9, 0], action=["a", "b"], reward=[0, 1], propensity=0.5).save(
        tmp_path / "log.parquet"
    )
    assert with_actions(late_gets_1(), read_table(tmp_path / "log.parquet"))[0]["action"].to_pylist() == [0, 1]


def test_only_actions_on_offer_are_given_and_blank_rows_are_named():
    rows, warnings = with_actions(
        late_gets_1(), as_table({"time": [30, 30, None], "available:1": [True, False, False]})
    )
    assert rows["action"].to_pylist() == [1, 0, 0]
    assert warnings == ["Every column that the policy uses is missing in row 3 of the data."]
