import numpy as np
import pytest

import banditsim as bs
from banditsim.policies.training import Fingerprint


def trial(seed, *, people=0, discrete=False, rows=4000):
    known = np.random.default_rng([people, 1])
    rng = np.random.default_rng(seed)
    context = {
        "shop": known.choice(list("abc"), rows),
        "spend": known.integers(400 if discrete else 10**9, size=rows) / 7,
    }
    return bs.Log(context=context, action=rng.choice(["x", "y"], rows), reward=rng.random(rows) < 0.1, propensity=0.5)


def shared(trained, *pieces):
    return Fingerprint.of(trained).shared_rows(pieces, trained.context.features)


@pytest.mark.parametrize("discrete", [False, True])
def test_the_same_log_is_known_reordered_resaved_and_in_pieces(discrete, tmp_path):
    log = trial(0, discrete=discrete)
    log.take(np.random.default_rng(1).permutation(4000)).save(tmp_path / "log.csv")
    assert shared(log, bs.read_log(tmp_path / "log.csv")) == 4000
    assert shared(log, log.take(slice(900)), log.take(slice(900, None))) == 4000


def test_a_part_and_a_longer_log_are_known():
    log = trial(0)
    assert shared(log, log.take(slice(1000))) == pytest.approx(1000, rel=0.3)
    assert shared(log, log, trial(1, people=1)) == 3999


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("people", [0, 1])
def test_a_fresh_trial_is_not_mistaken_for_it_even_on_the_same_people(discrete, people):
    log = trial(0, discrete=discrete)
    assert [shared(log, trial(seed, people=people, discrete=discrete)) for seed in range(1, 6)] == [0] * 5


def test_where_a_part_of_the_training_log_cannot_be_known_the_result_says_so():
    rng = np.random.default_rng(0)
    coarse = {"shop": rng.choice(list("abc"), 600)}
    log = bs.Log(context=coarse, action=rng.choice(["x", "y"], 600), reward=rng.normal(size=600), propensity=0.5)
    tree = bs.learn_tree(log, depth=0, delta=0).tree
    assert "could not be checked" in bs.evaluate(log.take(slice(1, None)), tree, delta=0).warnings[0]
    assert "could not be checked" in bs.learn_tree(log.take(slice(300)), baseline=tree, depth=0, delta=0).warnings[0]
    fine = Fingerprint.of(trial(0))
    assert [fine.could_miss(rows) for rows in (40, 1000, 10**6)] == [True, False, False]


def test_a_refusal_quotes_only_figures_of_the_rule_that_was_saved():
    log = trial(0, rows=600)
    learned = bs.learn_tree(log, depth=1, delta=0)
    assert learned.fell_back
    with pytest.raises(bs.InputError, match="On held-out rows its mean was") as refusal:
        bs.evaluate(log, learned.tree)
    assert "gain" not in str(refusal.value)
    with pytest.raises(bs.InputError, match="It has no held-out figures, so evaluate it on rows"):
        bs.evaluate(log, bs.learn_tree(log, depth=1, delta=0, validate=False).tree)


def test_the_result_of_learning_stands_for_its_tree():
    learned = bs.learn_tree(trial(0, rows=600), depth=0, delta=0)
    fresh = trial(1, rows=600)
    assert bs.evaluate(fresh, learned).value == bs.evaluate(fresh, learned.tree).value
    assert bs.evaluate(fresh, [learned, "uniform"], baseline=learned)[0].difference.value == 0
    with pytest.raises(bs.InputError, match="this very log"):
        bs.evaluate(trial(0, rows=600), learned)
