"""Candidates that differ on every request: in the simulator, and from a live experiment through to its policy."""

import json

import numpy as np
import pytest

import banditsim as bs
from banditsim import worlds
from banditsim.jit.draws import Draws
from banditsim.online.simulation.setup import world_key

TOPICS = ("sport", "politics", "science")


def click_rate(context, article, features):
    return 0.1 + 0.4 * (features["topic"] == context["likes"]) + 0.2 * features["fresh"] + 0.1 * (article % 2)


def news(rng, step):
    """Fifty new articles every ten steps. A new feature, a missing cell and a new category all come late."""
    articles = (50 * (step // 10) + rng.choice(100, rng.integers(2, 7), replace=False)).tolist()
    context = {"likes": TOPICS[rng.integers(3)], "age": None if step == 90 else rng.uniform(18, 80)}
    if step > 70:
        context["device"] = "tablet" if step == 130 else "phone"
    candidates = {article: {"topic": TOPICS[article % 3], "fresh": rng.random()} for article in articles}
    return context, candidates, {article: click_rate(context, article, candidates[article]) for article in articles}


NEWS = worlds.FromRequests(news, noise="bernoulli")


def requests_of(seed, steps):
    rows = NEWS.draw(Draws([world_key(seed)], 0, steps))
    return list(zip(rows.contexts, rows.offers, strict=True))


@pytest.fixture(scope="module")
def run():
    return bs.simulate(NEWS, bs.Thompson(), steps=2_000, seed=3)


def test_regret_and_truth_follow_from_the_log_and_the_formula(run):
    rates = [
        {article: click_rate(context, article, features) for article, features in offer.items()}
        for context, offer in requests_of(3, 2_000)
    ]
    log = run.log
    played, greedy = (
        np.array([row[log.actions[index]] for row, index in zip(rates, indices, strict=True)])
        for indices in (log.action_index, log.greedy_index)
    )
    best = np.array([max(row.values()) for row in rates])
    assert len(log.actions) > 5_000
    assert run.regret == pytest.approx((best - played).sum())
    assert run.regret < 0.4 * (best - [np.mean(list(row.values())) for row in rates]).sum()
    assert run.truth.dream == pytest.approx(greedy[30:].mean())
    assert run.truth.current == pytest.approx(greedy[1_000:].mean(), abs=0.01)
    assert run.truth.optimal == pytest.approx(best[1_000:].mean(), abs=0.01)
    assert abs(log.reward.mean() - played.mean()) < 3.5 * 0.5 / np.sqrt(2_000)
    assert abs(run.dream.value - run.truth.dream) < 3.5 * run.dream.se
    assert run.policy_value == pytest.approx(NEWS.true_value(run.policy), abs=0.02)


def test_true_values_are_those_worked_out_by_hand():
    def request(rng, step):
        prices = dict(enumerate(rng.random(3), 3 * step))
        return None, {item: {"price": price} for item, price in prices.items()}, prices

    world = worlds.FromRequests(request, steps=4_000)
    assert world.optimal == pytest.approx(0.75, abs=0.01)  # the mean of the largest of three uniform numbers
    assert world.true_value(lambda _, candidates: min(candidates)) == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize("model", ["ridge", "flexible"])
def test_live_decisions_are_the_simulated_ones(model):
    run = bs.simulate(NEWS, bs.Thompson(model=model), steps=200, seed=5)
    live = bs.Experiment(bs.Thompson(model=model), seed=5)
    for (context, offer), action, reward in zip(requests_of(5, 200), run.log.action, run.log.reward, strict=True):
        made = live.decide(context, candidates=offer)
        assert made.action == action
        live.observe(made.id, reward)
    assert live.dream == run.dream


@pytest.mark.parametrize("options", [{}, {"delay": bs.Delay(9, success_mean=2), "window": 12}, {"log": False}])
def test_a_resumed_run_is_the_straight_one(tmp_path, options):
    bs.simulate(NEWS, steps=81, checkpoint=tmp_path / "run.npz", **options)
    resumed = bs.simulate(NEWS, steps=180, checkpoint=tmp_path / "run.npz", resume=True, **options)
    assert resumed.to_dict() == bs.simulate(NEWS, steps=180, **options).to_dict()


def test_a_monitor_stops_it_and_a_warm_start_helps():
    assert bs.simulate(NEWS, stop_above=0.3).stopped == "success"
    warm = bs.simulate(NEWS, steps=200, warm_start=NEWS.log(1_000))
    assert warm.regret < 0.6 * bs.simulate(NEWS, steps=200).regret


def test_a_study_repeats_it():
    study = bs.replicate(NEWS, steps=100, replications=3)
    assert study.runs["regret"][0] == bs.simulate(NEWS, steps=100).regret


def test_its_log_serves_monitor_evaluate_and_predict(run, cli, tmp_path):
    run.save(tmp_path)
    status = json.loads(cli("monitor", tmp_path / "log.parquet", "--json").out)
    assert status["dream"]["value"] == pytest.approx(run.dream.value, abs=0.001)  # it knows all features at once
    policy = bs.load_policy(tmp_path / "policy.json")
    value = bs.evaluate(NEWS.log(2_000), policy)
    assert abs(value.value - NEWS.true_value(policy)) < 3.5 * value.se
    unseen = {"a": {"topic": "sport", "fresh": 0.5}, "b": {"topic": "science", "fresh": 0.5}}
    assert policy.predict([{"likes": "science", "age": 30, "device": "phone"}], candidates=unseen).tolist() == ["b"]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (({}, {"a": {}}), "must return .context, candidates, means.*step 20"),
        (({}, {}, {}), "candidates must be a dict.*step 20"),
        (({}, {"a": {}}, {"b": 0.5}), "each candidate's id.*step 20"),
        (({}, {"a": {}}, {"a": 1.5}), "between 0 and 1"),
        (({"age": np.inf}, {"a": {}}, {"a": 0.5}), "step 20.*inf"),
        (({}, {"a": {"title": "a long title " * 9}}, {"a": 0.5}), "step 20.*free text"),
    ],
)
def test_a_bad_request_is_refused(answer, words):
    world = worlds.FromRequests(lambda rng, step: answer if step == 20 else news(rng, step), noise="bernoulli")
    with pytest.raises(bs.InputError, match=words):
        bs.simulate(world, steps=50)


def test_what_cannot_work_is_refused():
    stateful = np.random.default_rng(0)
    with pytest.raises(bs.InputError, match="two answers for one step"):
        worlds.FromRequests(lambda _, step: news(stateful, step))
    with pytest.raises(bs.InputError, match="Write the change into its requests"):
        worlds.Weekly(NEWS, weekend=1.2, per_day=100)
    with pytest.raises(bs.InputError, match="not compared one by one"):
        bs.simulate(NEWS, monitors=[bs.monitors.Winner()])


def test_a_preview_that_widens_the_request_adds_no_rows_to_the_exploration_chart():
    live = bs.Experiment(bs.Thompson(), seed=1)
    offer = {"a": {"price": 1.0}, "b": {"price": 2.0}}
    for step in range(200):
        live.observe(live.decide({"x": step / 200}, candidates=offer).id, step % 2)
    live.probabilities({"x": 0.1, "new": 1.0}, candidates=offer | {"c": {"price": 3.0}})
    (chart,) = (chart for chart in live._charts(live._summary()) if chart.title.startswith("Exploration"))
    assert chart.lines[0].x[-1] == 200
