import functools
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import banditsim as bs
from banditsim.data.context import as_candidates, as_context
from banditsim.policies.base import Catalogue, Labels
from tests.models.ports import model_for, teach

ITEMS = {"boots": {"kind": "shoe"}, "pumps": {"kind": "shoe"}, "cap": {"kind": "hat"}, "beret": {"kind": "hat"}}
OFFERS = [{"sandals": {"kind": "shoe"}, "cap": {"kind": "hat"}}] * 2 + [
    {"boots": {"kind": "shoe"}, "pumps": {"kind": "shoe"}, "fez": None}
]
AGES = {"age": [70, 20, 70]}


@functools.cache
def _model(name):
    """The old like shoes and the young hats, and everyone likes pumps a little more."""
    rng = np.random.default_rng(0)
    ages, taken = as_context({"age": rng.uniform(18, 80, 400)}), rng.integers(4, size=400)
    described = as_context(list(ITEMS.values()))
    rewards = (ages.values[:, 0] - 50) / 20 * np.where(taken < 2, 1, -1) + (taken == 1) + 0.1 * rng.normal(size=400)
    return teach(model_for(name, ages, candidates=described), ages.values, taken, rewards, described.values[taken])


def _policy(name="ridge", catalogue=False):
    spec = _model(name).spec
    policy = _model(name).policy(Labels(tuple(ITEMS), spec.features, spec.candidate_features))
    if catalogue:
        policy.catalogue = Catalogue(policy.actions, as_context(list(ITEMS.values())))
    return policy


def _saved(policy, folder):
    policy.save(folder / "policy.json")
    return bs.load_policy(folder / "policy.json")


@pytest.mark.parametrize("name", ["ridge", "flexible"])
def test_a_saved_policy_chooses_among_known_and_new_items(tmp_path, name):
    policy = _saved(_policy(name), tmp_path)
    assert policy.predict(AGES, candidates=OFFERS).tolist() == ["sandals", "cap", "pumps"]
    assert policy.predict(AGES, candidates=OFFERS[0]).tolist() == ["sandals", "cap", "sandals"]
    with pytest.raises(bs.InputError, match="no list of items"):
        policy.predict(AGES)
    with pytest.raises(bs.InputError, match="3 rows, but there are candidates for 2"):
        policy.predict(AGES, candidates=OFFERS[:2])


def test_candidates_are_matched_by_name_whatever_their_codes():
    offers = [{"x": {"size": 1, "kind": "hat"}, "y": {"size": 2, "kind": "shoe"}}] * 3
    assert _policy().choose_among(as_context(AGES), *as_candidates(offers)).tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", ["ridge", "flexible"])
def test_a_catalogue_stands_in_for_candidates_and_for_their_features(tmp_path, name):
    policy = _policy(name, catalogue=True)
    policy.retired = ("beret",)
    policy = _saved(policy, tmp_path)
    assert policy.predict(AGES).tolist() == ["pumps", "cap", "pumps"]
    assert policy.predict(AGES, available=["boots", "cap"]).tolist() == ["boots", "cap", "boots"]
    assert policy.predict(AGES, candidates={"beret": {}, "boots": {}, "cap": {}}).tolist() == ["boots", "cap", "boots"]


def test_a_policy_with_no_context_needs_none():
    nothing = np.zeros((40, 0))
    model = teach(model_for("ridge", nothing, candidates=nothing), nothing, [0, 1] * 20, [0.0, 1.0] * 20, nothing)
    policy, offers = model.policy(Labels(("a", "b"), (), ())), [{"a": {}, "b": {}}, {"a": {}, "new": {}}]
    for context in (None, [{}, {}], nothing[:2]):
        assert policy.predict(context, candidates=offers).tolist() == ["b", "new"]


def test_a_policy_for_fixed_actions_takes_its_best_candidate():
    policy = bs.load_policy(Path(__file__).parent.parent / "stored" / "linear-v1.json")
    offers = [{1: {}, 0: {}}, {1: {}, 0: {}}, {"new": {}, 1: {}}]
    assert policy.predict([[1, -1], [-1, 1], [-1, 1]], candidates=offers).tolist() == [1, 0, 1]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_command_reads_a_log_with_candidates(cli, tmp_path, suffix):
    _policy().save(tmp_path / "policy.json")
    log = bs.Log(context=AGES, candidates=OFFERS, action=["cap", "cap", "fez"], reward=[0, 1, 0], propensity=[0.5] * 3)
    log.save(tmp_path / f"log.{suffix}")
    done = cli("predict", tmp_path / "policy.json", tmp_path / f"log.{suffix}")
    assert pd.read_csv(io.StringIO(done.out)).action.tolist() == ["sandals", "cap", "pumps"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored.pop("candidate_features"),
        lambda stored: stored["catalogue"].pop(),
        lambda stored: stored["body"].pop("effects"),
        lambda stored: stored["body"]["effects"]["keys"].pop(),
        lambda stored: stored["body"]["effects"]["values"].pop(),
        lambda stored: stored["body"]["coefficients"].pop(),
        lambda stored: stored["body"]["context"]["low"].append(0),
        lambda stored: stored["body"]["candidate"].pop("centre"),
        lambda stored: stored["body"]["candidate"].update(columns=[1]),
        lambda stored: stored["body"].update(context=None),
    ],
)
def test_a_damaged_policy_is_refused(tmp_path, damage):
    stored = json.loads(json.dumps(_policy(catalogue=True).to_dict()))
    damage(stored)
    (tmp_path / "policy.json").write_text(json.dumps(stored))
    with pytest.raises(bs.InputError, match="damaged"):
        bs.load_policy(tmp_path / "policy.json")
