"""What an online result tells its reader first."""

import datetime
import re

import numpy as np
import pytest

import banditsim as bs
from banditsim.online.monitors import Baseline, Guardrail, Winner
from banditsim.report.document import BarChart

PRIVATE_WORDS = re.compile(r"dream|ceiling|greedy|scored|forced|a decision\b", re.IGNORECASE)


def feed(experiment, rates, decisions, returns=None):
    """Each action earns its rate as nearly as whole rewards can, so that no test rests on luck."""
    for _ in range(decisions // 500):
        made = experiment.decide_batch([None] * 500)
        rewards = np.zeros(500)
        returned = np.zeros(500)
        for action, rate in rates.items():
            rows = np.flatnonzero(made.action == action)
            earlier = experiment.arms[experiment.actions.index(action)].count - len(rows)
            counts = earlier + np.arange(len(rows) + 1)
            rewards[rows] = np.diff(np.floor(rate * counts))
            returned[rows] = np.diff(np.floor((returns or {}).get(action, 0) * counts))
        experiment.observe_batch(made.id, rewards, returns and {"returned": returned})
    return experiment


def split(rates, decisions, *monitors, returns=None):
    experiment = bs.Experiment(bs.FixedSplit(), actions=list(rates), monitors=monitors, seed=0)
    experiment.outcome_name = "purchase"
    return feed(experiment, rates, decisions, returns)


def first_table(result):
    grid = result.document().sections[0].grid
    return [dict(zip(grid.columns, row, strict=True)) for row in grid.rows]


def number(cell):
    return float(re.match(r"[-+]?[\d.]+", cell).group())


def test_an_ab_test_leads_with_the_decision_and_its_actions_in_percent():
    experiment = split({"old page": 0.1, "new page": 0.2}, 3000, Winner(control="old page"))
    verdict = experiment.document().verdict
    assert verdict[0].startswith("Stop and choose new page")
    old, new = (arm.observed for arm in experiment.arms)
    assert verdict[1].startswith(f"The purchase rate is {new:.1%} for new page, against {old:.1%} for old page")
    assert "at most 5%" in verdict[2]
    assert [row["Action"] for row in first_table(experiment)] == ["new page (winner)", "old page (control)"]
    assert not PRIVATE_WORDS.search(str(experiment))


@pytest.mark.parametrize("options", [{}, {"stop_above": 3.0}, {"stop_below": 3.55}, {"monitors": [Baseline(0)]}])
def test_a_bandit_leads_with_its_policy_in_plain_words(options):
    run = bs.simulate(bs.worlds.Cosine(), steps=1000, **options)
    assert first_table(run)[0]["Policy"] == "Learnt policy, lately"
    assert not PRIVATE_WORDS.search(str(run))


def test_verdicts_are_told_apart_at_a_glance_and_in_the_title():
    rates = {"old": 0.1, "new": 0.3}
    results = [
        split({"old": 0.1, "new": 0.1}, 500, Winner()),
        split(rates, 1000, Winner()),
        split(rates, 1000, Guardrail("returned", above=0.1), returns={"old": 0.05, "new": 0.4}),
    ]
    pages = [result.to_html() for result in results]
    titles = [re.search("<title>(.*?) ·", page)[1] for page in pages]
    assert titles == ["… Continue", "✓ Winner", "✕ Guardrail broken"]
    assert len({re.search('<div class="bs-verdict (.*?)"', page)[1] for page in pages}) == 3


def test_of_forty_actions_the_winner_the_control_and_the_harmful_one_come_first():
    rates = {f"banner {place}": 0.2 for place in range(40)} | {"banner 33": 0.6, "banner 20": 0.02}
    experiment = split(rates, 16_000, Winner(control="banner 7"))
    expected = ["banner 33 (winner)", "banner 7 (control)", "banner 20 (worse than the control)"]
    assert [row["Action"] for row in first_table(experiment)[:3]] == expected
    chart = experiment.document().charts()[0]
    assert isinstance(chart, BarChart) and chart.labels[:3] == expected


def test_the_figures_of_a_row_agree_and_stand_beside_the_observed_rate():
    run = bs.simulate(bs.worlds.Clicks([0.15, 0.2, 0.35]), steps=4000, monitors=[Winner(control=0)])
    rows = {row["Action"][0]: row for row in first_table(run)}
    log = run.log.to_frame()
    for action, row in rows.items():
        assert number(row["Observed"]) == pytest.approx(100 * log.reward[log.action == int(action)].mean(), abs=0.51)
    for arm in run.arms[1:]:
        row = rows[str(arm.action)]
        assert arm.difference.value == pytest.approx(arm.value - run.arms[0].value)
        assert number(row["Adjusted"]) == pytest.approx(100 * arm.value, abs=0.51)
        assert number(row["Difference (points)"]) == pytest.approx(100 * arm.difference.value, abs=0.51)


def test_actions_with_no_interval_are_not_ranked_by_their_noise():
    run = bs.simulate(bs.worlds.Catalogue(), steps=600)
    grids = [section.grid for section in run.document().sections if "action" in section.heading]
    listed = [run.arms[int(row[0])] for grid in grids for row in grid.rows][1:]
    unbounded = [
        arm for arm in listed if (arm.lower, arm.upper, arm.difference.lower, arm.difference.upper) == (None,) * 4
    ]
    assert unbounded and listed[-len(unbounded) :] == unbounded
    assert unbounded == sorted(unbounded, key=lambda arm: -arm.count)


@pytest.mark.parametrize(
    ("horizon", "headline"),
    [(None, "Continue: . and . surely beat the control"), (6000, "Stop and choose . or .: each surely beats")],
)
def test_two_like_variants_are_both_said_to_beat_the_control(horizon, headline):
    experiment = split({"a": 0.1, "b": 0.2, "c": 0.2}, 6000, Winner(control="a", horizon=horizon))
    assert re.match(headline, experiment.document().verdict[0])


def test_a_horizon_with_no_verdict_says_what_lift_is_ruled_out():
    experiment = split({"old": 0.1, "new": 0.1}, 4000, Winner(control="old", horizon=4000))
    verdict = experiment.document().verdict
    assert verdict[0].startswith("Stop and keep old")
    assert f"A lift of more than {experiment.arms[1].lift.upper:.0%}" in verdict[1]


def test_a_winner_that_seems_to_break_a_guardrail_is_doubted_until_the_guardrail_takes_over():
    rates = {"old": 0.1, "new": 0.4}
    returns = {"old": 0.05, "new": 0.13}
    experiment = split(rates, 500, Winner(), Guardrail("returned", above=0.1), returns=returns)
    assert experiment.stopped == "winner"
    assert experiment.document().verdict[0].startswith("Do not ship new yet")
    feed(experiment, rates, 8000, returns)
    document = experiment.document()
    assert document.verdict[0] == "Stop offering new: it breaks the guardrail on returned."
    assert document.sections[0].heading == "Guardrail: returned must be at most 10%"


def test_a_winner_says_which_guardrail_is_still_open():
    rates = {"old": 0.1, "new": 0.4}
    returns = {"old": 0.05, "new": 0.08}
    experiment = split(rates, 500, Winner(), Guardrail("returned", above=0.1), returns=returns)
    verdict = " ".join(experiment.document().verdict)
    assert verdict.startswith("Stop and choose new") and "not yet surely met" in verdict
    assert "guardrail" not in " ".join(feed(experiment, rates, 12_000, returns).document().verdict)


def test_later_rows_that_contradict_a_verdict_take_over_and_the_change_is_named():
    experiment = split({"old": 0.1, "new": 0.3}, 1000, Winner())
    document = feed(experiment, {"old": 0.3, "new": 0.1}, 5000).document()
    assert document.verdict[0].startswith("Do not act on the verdict")
    assert document.state.tone == "doubt"
    assert "detected a change" in document.verdict[-1]


def test_a_verdict_that_late_rewards_hold_back_says_so():
    run = bs.Experiment(
        bs.FixedSplit(), actions=["fast", "slow"], window=100, default_reward=0, monitors=[Winner()], seed=0
    )
    due = {}
    for step in range(3000):
        made = run.decide()
        if made.action == "fast" and step % 5 == 0:
            run.observe(made.id, 1)
        elif made.action == "slow" and step % 5 < 2:
            due[step + (150 if step % 20 else 0)] = made.id
        if step in due:
            run.observe(due.pop(step), 1)
    assert run.arms[0].difference.lower > 0 and run.stopped is None
    assert run.document().verdict[0].startswith("No verdict: rewards that are late")


def test_results_that_wait_for_the_window_say_so():
    experiment = bs.Experiment(bs.FixedSplit(), actions=2, window=datetime.timedelta(days=3), default_reward=0)
    made = experiment.decide_batch([None] * 5000)
    experiment.observe_batch(made.id[3::10], np.ones(500))
    assert "Of 5,000 decisions, none can be counted yet. Results wait for the window of 3 days" in " ".join(
        experiment.document().verdict
    )


@pytest.mark.parametrize(
    ("sticky", "has_units", "words"),
    [(False, False, "counts as a new user"), (True, True, "hold for new users"), (False, True, "for this traffic")],
)
def test_figures_say_whom_they_are_about(sticky, has_units, words):
    experiment = bs.Experiment(bs.FixedSplit(), actions=2, sticky=sticky, seed=0)
    units = [row // 3 for row in range(900)] if has_units else None
    made = experiment.decide_batch([None] * 900, units=units)
    experiment.observe_batch(made.id, np.arange(900) % 7 == 0)
    assert words in " ".join(experiment.document().sections[0].notes)


def test_a_propensity_that_cannot_fit_the_actions_is_not_a_reason_to_continue():
    rng = np.random.default_rng(0)
    log = bs.Log(action=rng.choice(["a", "b", "c"], 3_000), reward=rng.random(3_000) < 0.1, propensity=0.5)
    verdict = bs.monitor_log(log, monitors=[Winner(control="a")]).document().verdict
    assert verdict[0].startswith("No verdict: the propensities are wrong")
    assert "yet" not in " ".join(verdict)


def test_a_log_with_empty_outcomes_says_how_to_count_them():
    table = {"action": ["a", "b"] * 100, "reward": [None] * 199 + [1]}
    log = bs.read_log(table, propensity=0.5, allow_pending=True)
    assert "--default-reward 0" in " ".join(bs.monitor_log(log, monitors=[Winner()]).document().verdict)
