import math

import numpy as np
import pytest

import banditsim as bs
from banditsim.studies import metrics

COSINE = bs.worlds.Cosine()


def figure(frame, **keys):
    rows = frame
    for name, value in ({"target": "own"} | keys).items():
        rows = rows[rows[name] == value]
    assert len(rows) == 1
    return rows.iloc[0]


@pytest.fixture(scope="module")
def result():
    return bs.replicate(COSINE, steps=200, replications=400, looks=[100], seed=3)


def test_the_first_replication_is_the_single_run(result):
    run, first = bs.simulate(COSINE, steps=200, seed=3), result.runs.iloc[0]
    assert (first.dream, first.current_upper, first.regret) == (run.dream.value, run.current.upper, run.regret)
    assert first.true_dream == run.truth.dream


@pytest.mark.parametrize(
    ("subject", "column", "truth"),
    [("dream", "dream", "true_dream"), ("mean_reward", "reward", "true_dream"), ("current", "current", "true_current")],
)
def test_figures_equal_those_worked_out_from_the_runs(result, subject, column, truth):
    runs, frame = result.runs, result.to_frame()
    lower, upper, miss = runs[f"{column}_lower"], runs[f"{column}_upper"], runs[column] - runs[truth]
    expected = {
        "coverage": runs[truth].between(lower, upper).mean(),
        "bias": miss.mean(),
        "spread": miss.std(),
        "se_ratio": runs[f"{column}_se"].mean() / miss.std(),
        "width": (upper - lower).mean(),
    }
    for name, value in expected.items():
        assert figure(frame, step=200, subject=subject, measure=name).value == pytest.approx(value)
    assert figure(frame, step=200, subject=subject, measure="bias").error == pytest.approx(miss.sem())
    optimal = figure(frame, step=200, subject=subject, measure="coverage", target="optimal")
    assert optimal.value == ((lower <= 3.274128) & (upper >= 3.274128)).mean()


def test_a_look_is_the_end_of_a_shorter_study(result):
    shorter = bs.replicate(COSINE, steps=100, replications=400, seed=3).to_frame()
    for keys in ({"subject": "dream", "measure": "width"}, {"subject": "run", "measure": "regret"}):
        assert figure(result.to_frame(), step=100, **keys).value == pytest.approx(
            figure(shorter, step=100, **keys).value
        )


def test_by_default_only_the_first_runs_are_followed_and_no_row_changes():
    followed, plain = (bs.replicate(COSINE, steps=80, replications=1_030, looks=looks) for looks in (None, ()))
    assert followed.runs.equals(plain.runs)
    assert list(followed.runs.replication) == list(range(1_030))
    assert followed.to_frame().query("measure == 'regret'")[["step", "runs"]].values.tolist() == [
        [40, 1_000],
        [80, 1_030],
    ]


def test_monte_carlo_errors_match_the_scatter_between_studies():
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 1.5, (2_000, 300))
    estimate, zero = se * rng.normal(size=se.shape), np.zeros(se.shape)
    runs = {"dream": estimate, "dream_se": se, "dream_lower": estimate - se, "dream_upper": estimate + se}
    figures = metrics.of_estimator(runs | {"true_dream": zero}, "dream")
    assert not figures.pop("withheld").value.any()
    for name, (value, error, _) in figures.items():
        assert error.mean() == pytest.approx(value.std(), rel=0.08), name


def test_exploration_of_epsilon_greedy_is_half_of_epsilon():
    agent = bs.EpsilonGreedy(epsilon=0.3, clipping="none")
    frame = bs.replicate(COSINE, agent, steps=300, replications=5, looks=[100]).to_frame()
    assert figure(frame, step=300, measure="recent_exploration").value == pytest.approx(0.15)


def test_false_stops_are_judged_by_the_true_values():
    near = COSINE.optimal + 0.001  # at so low a level, monitors often err
    result = bs.replicate(COSINE, steps=300, replications=300, level=0.3, stop_above=near, stop_below=near - 0.002)
    runs, found = result.runs, result.to_dict()
    assert found["false_stop"]["success"] == found["stopped"]["success"] == (runs.stopped == "success").mean() > 0
    assert found["false_stop"]["futility"] == found["stopped"]["futility"] > 0
    assert found["stop_step"]["success"] == pytest.approx(runs.steps[runs.stopped == "success"].mean())
    assert "It was wrong in" in " ".join(result.document().verdict)

    right = bs.replicate(COSINE, steps=1_000, replications=30, stop_below=4.0).to_dict()
    assert (right["stopped"]["futility"], right["false_stop"]["futility"]) == (1, 0)


def test_other_monitors_are_counted_and_judged():
    def tired(status):
        return status.steps >= 60

    turned = bs.worlds.Drift(COSINE, bs.worlds.Rotated(COSINE), at=400)
    cases = {
        "own": {"monitors": [tired]},
        "drift": {"world": turned, "monitors": [bs.monitors.Drift()]},
        "baseline": {"monitors": [bs.monitors.Baseline(0)]},
        "precision": {"monitors": [bs.monitors.Precision(0.5)]},
    }
    own, *others = bs.replicate(COSINE, steps=800, replications=4, cases=cases).to_dict()["grid"]
    assert (own["stopped"]["tired"], own["stop_step"]["tired"], own["false_stop"]) == (1, 60, {})
    for cell in others:
        name = cell["setting"]["case"]
        assert (cell["stopped"][name], cell["false_stop"][name]) == (1, 0)


def test_agents_are_compared_run_by_run():
    result = bs.replicate(COSINE, steps=200, replications=200, grid={"delay": [0, 10], "agent": ["ucb", "ts"]})
    regret = result.runs.query("delay == 10").pivot(index="replication", columns="agent", values="regret")
    row = result.compare().query("delay == 10 and measure == 'regret'").iloc[0]
    assert (row.agent, row.against) == ("ts", "ucb")
    assert (row.difference, row.error) == pytest.approx(
        ((regret.ts - regret.ucb).mean(), (regret.ts - regret.ucb).sem())
    )
    assert row.error < math.hypot(regret.ts.sem(), regret.ucb.sem()) / 2
    assert set(result.compare("delay").against) == {0}


def test_the_verdict_tells_sound_intervals_from_short_ones():
    agent = bs.EpsilonGreedy(epsilon=0.5)
    sound, short = bs.replicate(COSINE, agent, steps=300, estimators=["dream", "mean_reward"]).document().verdict[:2]
    assert sound.endswith("as it should.")
    assert short.endswith(": too seldom.")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{"steps": 5, "replications": 3}, {"steps": 100, "replications": 1}])
def test_too_little_data_gives_nulls_and_a_report(options, tmp_path):
    result = bs.replicate(COSINE, **options)
    result.save(tmp_path)
    assert "nan" not in str(result).lower()
    assert (result.coverage["dream"] is None) == bool(result.warnings) == (options["steps"] == 5)
    assert result.to_dict()["monte_carlo_error"]["width"]["dream"] is None


@pytest.mark.parametrize("values", [[1], [1, 2], range(1, 10)])
def test_charts_for_one_a_few_and_many_settings(values):
    result = bs.replicate(COSINE, steps=160, replications=5, stop_above=2.0, grid={"batch": values}, title="<b>x</b>")
    titles = [chart.title for chart in result.document().charts()]
    assert titles[1].startswith("Coverage" if len(values) == 1 else "Regret") and "Regret" in titles
    assert "<b>x</b>" not in result.to_html()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"replications": 0}, "replications must be"),
        ({"replications": 10**12}, "Rows in the study"),
        ({"grid": {"seed": range(100), "batch": range(1, 100)}}, "Settings in the grid"),
        ({"grid": {"seed": range(10**9)}}, "past the limit"),
        ({"grid": {"dealy": [1]}}, "Did you mean 'delay'"),
        ({"grid": {"delay": 5}}, "list of values"),
        ({"grid": {"delay": []}}, "no values for delay"),
        ({"grid": {"batch": [1, 0]}}, "batch 0: batch must be"),
        ({"cases": {"wild": {"clipping": {"clip_rate": 0.9}}}}, "wild: clip_rate must be below"),
        ({"estimators": ["dreem"]}, "Did you mean 'dream'"),
        ({"looks": 10**9}, "Looks"),
        ({"looks": [0.5]}, "looks must be"),
        ({"jobs": 0}, "jobs must be"),
        ({"resume": True}, "checkpoint"),
    ],
)
def test_bad_options_are_refused_by_name(options, words):
    with pytest.raises(bs.InputError, match=words):
        bs.replicate(COSINE, **options)


def test_a_withheld_bound_is_no_miss_but_the_other_bound_is_judged():
    lower = np.array([0, 0, 2, np.nan, -np.inf, np.nan])
    upper = np.array([2, np.nan, np.inf, 2, 0.5, np.nan])
    runs = dict.fromkeys(("dream", "dream_se", "true_dream"), np.ones(6)) | {"dream_lower": lower, "dream_upper": upper}
    figures = metrics.of_estimator(runs, "dream")
    assert (figures["coverage"].value, figures["coverage"].count) == (3 / 5, 5)
    assert (figures["withheld"].value, figures["width"].value) == (5 / 6, 2)


@pytest.mark.parametrize("at", [1, 777, 10**7 - 1, 10**7])
def test_the_first_change_is_found_inside_other_worlds(at):
    world = bs.worlds.Restricted(bs.worlds.Drift(COSINE, bs.worlds.Rotated(COSINE), at=at), [1, 0.5])
    assert metrics._first_change(world, 10**7) == (at if at < 10**7 else math.inf)


def test_winners_are_counted_by_action_and_judged():
    def study(rates, **winner):
        world, monitors = bs.worlds.Rates(rates), [bs.monitors.Winner(**winner)]
        return bs.replicate(world, "ab", steps=1_500, replications=200, level=0.1, monitors=monitors)

    result = study({"old": 0.5, "new": 0.502})  # at so low a level, the monitor often errs
    named, found = result.runs.winner, result.to_dict()
    assert result.winners == {action: (named == action).mean() for action in ("old", "new")}
    assert found["false_stop"]["winner"] == result.winners["old"] > 0
    assert (named.notna() == (result.runs.stopped == "winner")).all()
    assert figure(result.to_frame(), step=1_500, subject="new", measure="winner").value == result.winners["new"]
    assert "The winner named was" in str(result)

    equal = study([0.5, 0.5]).to_dict()
    assert equal["false_stop"]["winner"] == equal["stopped"]["winner"] > 0
    small = study([0.5, 0.5], margin=0.2, control=0).to_dict()
    assert small["stopped"]["no_winner"] > 0.5 and small["false_stop"]["no_winner"] == 0
    assert small["false_stop"]["winner"] == small["stopped"]["winner"]


def test_processes_run_in_every_replication():
    def close_at_night(simulation):
        yield simulation.env.timeout(70)
        simulation.stop("closed")

    options = {"steps": 200, "processes": [bs.processes.Shift(30, bs.worlds.Rotated(COSINE)), close_at_night]}
    result = bs.replicate(COSINE, replications=3, **options)
    assert result.stopped["closed"] == 1 and result.runs.regret[0] == bs.simulate(COSINE, **options).regret
    assert result.settings()["processes"][1] == "close_at_night"


def test_a_warm_start_is_an_axis_like_any_other():
    grid = {"warm_start": {"cold": None, "warm": COSINE.log(2_000)}}
    result = bs.replicate(COSINE, steps=100, replications=20, grid=grid)
    assert result.document().verdict[0].startswith("warm_start warm lost least")


def test_an_estimator_of_ones_own_is_judged_beside_dream():
    class Shifted(bs.Estimator):
        def scores(self, log):
            return log.reward + 10

    result = bs.replicate(COSINE, steps=100, replications=3, estimators=["mean_reward", Shifted()])
    bias = result.to_dict()["bias"]
    assert bias["Shifted"] == pytest.approx(bias["mean_reward"] + 10) and result.coverage["Shifted"] == 0
    assert figure(result.to_frame(), step=100, subject="Shifted", measure="bias").value == bias["Shifted"]


def test_rewards_lost_to_a_window_are_counted_and_explained():
    result = bs.replicate(COSINE, steps=300, replications=5, delay=20, default_reward=0, grid={"window": [10, 1_000]})
    assert [cell["late"] > 100 for cell in result.to_dict()["grid"]] == [True, False]
    assert any("missed their window with window 10." in warning for warning in result.warnings)
