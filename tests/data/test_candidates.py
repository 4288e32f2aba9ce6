"""Logs whose items change from one decision to the next."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import banditsim as bs
from banditsim.data import streaming
from banditsim.data.context import as_candidates
from banditsim.data.features import Feature

OFFERS = [
    {"hat": {"price": 20, "kind": "wool", "match": 0.5}, "=boots": {"price": 80, "kind": "hide", "match": 0.25}},
    {"scarf": {"price": 15, "match": 1.0}, "hat": {"price": 20, "kind": "wool", "match": 0.75}, "belt": None},
    {"=boots": {"price": 80, "kind": "hide", "match": 0.125}},
]


def shop(**changes):
    given = {
        "candidates": OFFERS,
        "action": ["=boots", "hat", "=boots"],
        "reward": [1, 0, 2],
        "propensity": [0.75, 0.25, 1],
        "probabilities": [[0.25, 0.75], {"hat": 0.25, "belt": 0.25, "scarf": 0.5}, [1]],
        "predictions": [[1, 2], [3, 4, 5], [6]],
        "greedy": ["hat", "scarf", "=boots"],
        "context": {"candidate:1": [7, 8, 9]},
    }
    return bs.Log(**given | changes)


def news(first, rows):
    """Each article is on offer in two rows, and never again."""
    offers = [{at + ahead: {"age": ahead, "desk": f"d{at + ahead}"[:3]} for ahead in (0, 1)} for at in range(rows)]
    offers = [{first + item: features for item, features in offer.items()} for offer in offers]
    steps = first + np.arange(rows)
    return bs.Log(candidates=offers, action=steps + steps % 2, reward=steps, propensity="uniform", step=steps)


def offers_of(log):
    """The inverse of building a log from dicts."""
    found = log.candidates

    def described(cells):
        pairs = [(feature, cell) for feature, cell in zip(found.features, cells, strict=True) if not np.isnan(cell)]
        return {f.name: cell if f.categories is None else f.categories[int(cell)] for f, cell in pairs} or None

    return [
        {log.item_labels[item]: described(cells) for item, cells in zip(items, values, strict=True) if item >= 0}
        for items, values in zip(found.items, found.values, strict=True)
    ]


def test_few_items_also_give_tables_by_action():
    log = shop()
    assert (log.actions, offers_of(log)) == (("hat", "=boots", "scarf", "belt"), OFFERS)
    assert log.available.astype(int).tolist() == [[1, 1, 0, 0], [1, 0, 1, 1], [0, 1, 0, 0]]
    assert log.probabilities.tolist() == [[0.25, 0.75, 0, 0], [0.25, 0, 0.5, 0.25], [0, 1, 0, 0]]
    assert_array_equal(log.predictions[1], [4, np.nan, 3, 5])
    assert log.action_features.names == ["price", "kind"]
    assert_array_equal(log.action_features.values[:, 0], [20, 80, 15, np.nan])
    assert log.take([2]).probabilities.tolist() == [[0, 1, 0, 0]]


def test_by_position_is_the_same_log_with_slots_for_actions():
    log = shop(status=["observed", "discarded", "observed"]).by_position()
    whole = log.decisions()
    assert (log.actions, log.discarded, offers_of(whole)) == ((0, 1, 2), 1, OFFERS)
    assert (whole.action_index.tolist(), whole.greedy_index.tolist()) == ([1, 1, 0], [0, 0, 0])
    assert whole.available.sum(axis=1).tolist() == [2, 3, 1]
    assert whole.probabilities.tolist() == [[0.25, 0.75, 0], [0.5, 0.25, 0.25], [1, 0, 0]]
    assert whole.action_features is None and whole.by_position() is whole


@pytest.mark.parametrize("name", ["log.parquet", "log.csv", "log.jsonl", "frame"])
def test_candidates_come_back(tmp_path, name):
    log = shop()
    log.to_frame().to_csv(tmp_path / name) if name == "frame" else log.save(tmp_path / name)
    back = bs.read_log(tmp_path / name)
    assert (offers_of(back), back.action.tolist()) == (OFFERS, log.action.tolist())
    assert back.context.names == ["candidate:1"]
    assert_array_equal(back.candidates.probabilities, log.candidates.probabilities)
    assert_array_equal(back.candidates.predictions, log.candidates.predictions)
    assert_array_equal(back.by_position().greedy_index, [0, 0, 0])
    assert name == "frame" or back.actions == log.actions
    assert bs.read_log(tmp_path / name, propensity="uniform").probabilities is None


def test_any_number_of_items_whole_in_chunks_and_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_CHUNK_ROWS", 700)
    parts = [news(1, 600), news(601, 1500)]
    for at, part in enumerate(parts):
        part.save(tmp_path / f"{at}.parquet")
    expected = offers_of(parts[0]) + offers_of(parts[1])
    whole = bs.read_log(tmp_path)
    scan = streaming.scan_log(tmp_path)
    follower = streaming.follow_log(tmp_path, poll_seconds=0)
    assert len(whole.actions) == 2101 and set(scan.actions) == set(whole.actions)
    assert all(chunk.actions == scan.actions for chunk in scan.chunks())
    for pieces in ([whole], list(scan.chunks()), [next(follower), next(follower)]):
        assert [offer for piece in pieces for offer in offers_of(piece)] == expected
        assert_array_equal(np.concatenate([piece.by_position().action_index for piece in pieces]), whole.step % 2)
    assert whole.probabilities is None and whole.action_features is None
    with pytest.raises(bs.LimitError, match="by_position"):
        _ = whole.available


def test_a_part_stores_only_its_own_items(tmp_path):
    news(1, 20_000).take(slice(0, 10)).save(tmp_path / "log.parquet")
    assert sorted(bs.read_log(tmp_path).actions) == list(range(1, 12))
    assert (tmp_path / "log.parquet").stat().st_size < 10_000


def test_parts_without_candidates_offer_their_actions(tmp_path):
    bs.Log(
        action=["hat", "cap"],
        reward=[1, 0],
        propensity=[0.5, 1],
        probabilities=[[0.5, 0.5], [0, 1]],
        available=[["hat", "cap"], ["cap"]],
        action_features={"hat": {"price": 19}, "cap": {"price": 5}},
    ).save(tmp_path / "1.parquet")
    shop(step=[3, 4, 5]).save(tmp_path / "2.parquet")
    log = bs.read_log(tmp_path)
    assert offers_of(log) == [{"hat": {"price": 19}, "cap": {"price": 5}}, {"cap": {"price": 5}}, *OFFERS]
    assert log.probabilities[:3, :3].tolist() == [[0.5, 0.5, 0], [0, 1, 0], [0.25, 0, 0.75]]


def test_candidates_conform_to_given_features():
    features = (Feature("kind", ("hide", "silk")), Feature("size"))
    found, labels = as_candidates(OFFERS[:1], features, labels=["=boots"])
    assert (labels, found.items.tolist(), found.features) == (("=boots", "hat"), [[1, 0]], features)
    assert_array_equal(found.values[0], [[-1, np.nan], [0, np.nan]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": ["scarf", "hat", "=boots"]}, "not on offer in candidates: row 1"),
        ({"candidates": [OFFERS[0], ["hat"], {}]}, "Not a dict of items.*row 2, row 3"),
        ({"candidates": OFFERS[0]}, "one dict for each row"),
        ({"candidates": [OFFERS[0], OFFERS[1], {"=boots": {}, "=boots ": {}}], "probabilities": None}, "row 3"),
        ({"probabilities": [[0.25, 0.75], [1], [1]]}, "probabilities: row 2"),
        ({"propensity": 0.5}, "not its propensity"),
        ({"available": [["hat"]] * 3}, "not both"),
    ],
)
def test_bad_candidates(change, message):
    with pytest.raises(bs.InputError, match=message):
        shop(**change)


def test_vowpal_wabbits_items_may_change_and_never_return(file):
    def event(at):
        items = [{"_tag": f"n{at + ahead}", "age": ahead + at / 8} for ahead in (0, 1)]
        label = {"_label_cost": at, "_label_probability": 0.75, "_label_Action": 2, "_labelIndex": 1}
        return json.dumps(label | {"a": [2, 1], "p": [0.75, 0.25], "c": {"_multi": items}})

    log = bs.read_log(file("\n".join(event(at) for at in range(0, 2400, 2))))
    assert (len(log.actions), log.action[1], log.notes) == (2400, "n3", ())
    assert offers_of(log)[1] == {"n2": {"age": 0.25}, "n3": {"age": 1.25}}
    assert_allclose(log.by_position().probabilities, [[0.25, 0.75]] * 1200)
