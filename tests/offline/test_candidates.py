"""Logs whose rows each have their own candidates."""

import numpy as np
import pytest

import banditsim as bs
from banditsim.data import streaming
from banditsim.data.features import Feature
from banditsim.policies.candidates import CandidatePolicy


def offers(rows, items, seed=0):
    """Two to four candidates a row, of which one is drawn evenly. Its reward is its quality, plus noise."""
    rng = np.random.default_rng(seed)
    drawn = (rng.choice(items, rng.integers(2, 5), replace=False) for _ in range(rows))
    candidates = [{f"item {each}": {"quality": rng.random()} for each in row} for row in drawn]
    action = [rng.choice(list(row)) for row in candidates]
    reward = [rng.normal(row[taken]["quality"], 0.1) for row, taken in zip(candidates, action, strict=True)]
    propensity = [1 / len(row) for row in candidates]
    log = bs.Log(
        context={"x": rng.random(rows)}, action=action, reward=reward, propensity=propensity, candidates=candidates
    )
    return log, candidates


@pytest.fixture(scope="module")
def films():
    return offers(3_000, 50_000)


def best_of(candidates):
    return [max(row, key=lambda item: row[item]["quality"]) for row in candidates]


def test_ids_and_a_table_by_position_give_one_value_however_many_items_there_are(films):
    log, candidates = films
    best = best_of(candidates)
    table = np.eye(4)[[list(row).index(item) for row, item in zip(candidates, best, strict=True)]]
    by_id, by_position = (bs.evaluate(log, policy, baseline="uniform") for policy in (best, table))
    matched = log.action == np.array(best)
    assert by_id.value == pytest.approx(np.average(log.reward[matched], weights=1 / log.propensity[matched]))
    assert by_position.value == pytest.approx(by_id.value)
    assert by_id.difference.value == pytest.approx(by_id.value - log.reward.mean())
    assert (len(log.actions) > 5_000, by_id.better, by_id.warnings) == (True, True, [])
    assert by_id.estimators["dr"].covers((2 / 3 + 3 / 4 + 4 / 5) / 3)


def test_one_item_is_valued_where_it_was_on_offer():
    log, candidates = offers(3_000, 12)
    found = bs.evaluate(log, "always:item 3", baseline="logged")
    assert (found.value, found.where_available.rows) == (None, sum("item 3" in row for row in candidates))
    assert found.where_available.covers(0.5)
    assert bs.evaluate(log)["item 3"].value == pytest.approx(found.where_available.value, abs=0.02)
    assert bs.learn_tree(log, depth=1, delta=0).held_out_mean.covers(0.5)


class HighestQuality(CandidatePolicy):
    candidate_features = (Feature("quality"),)
    features = ()
    actions = ()

    def __init__(self):
        pass

    def slot_means(self, contexts, items, candidates):
        return np.where(items < 0, -np.inf, candidates[:, :, 0])

    body = from_body = None


def test_a_policy_over_candidates_chooses_among_items_that_it_has_never_seen(films):
    log, candidates = films
    assert bs.evaluate(log, HighestQuality()).values == bs.evaluate(log, best_of(candidates)).values


def test_a_log_of_candidates_can_be_read_in_pieces(films, tmp_path, monkeypatch):
    log, _ = films
    log.save(tmp_path / "log.parquet")
    monkeypatch.setattr(streaming, "_CHUNK_ROWS", 700)
    found = bs.evaluate(streaming.scan_log(tmp_path / "log.parquet"), "uniform", delta=0)
    assert (found.value, found.failed_checks) == (pytest.approx(log.reward.mean()), [])


def test_too_many_items_for_a_tree_or_a_readout_are_refused(films):
    for command in (bs.learn_tree, bs.evaluate):
        with pytest.raises(bs.LimitError, match="Use evaluate with --policy"):
            command(films[0])


def test_vowpal_wabbits_logs_with_action_features(cli, tmp_path):
    rng = np.random.default_rng(0)
    lines = []
    for _ in range(400):
        prices = rng.integers(1, 9, 3)
        taken = rng.integers(3)
        labels = [f"0:{prices[at]}:0.3333 " if at == taken else "" for at in range(3)]
        lines += ["shared |user age:30", *(f"{x}|item price:{y}" for x, y in zip(labels, prices, strict=True)), ""]
    (tmp_path / "log.vw").write_text("\n".join(lines))
    log = bs.read_log(tmp_path / "log.vw")
    cheapest = np.eye(3)[log.candidates.values[:, :, 0].argmin(axis=1)]
    assert bs.evaluate(log, cheapest, baseline="logged").better is True
    found = cli("evaluate", tmp_path / "log.vw", "--policy", "uniform", "--json").json
    assert found["values"][0]["value"] == pytest.approx(-log.reward.mean())
