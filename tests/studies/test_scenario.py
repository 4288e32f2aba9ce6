import copy
import json
import sys
import tomllib
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import banditsim as bs

EVERYTHING = """
title = "All keys"
steps = 120
seed = 4
replications = 3
level = 0.9
looks = [60]
estimators = ["dream", "ipw"]
exploration = "share"
variance = "sample"
sequence = "asymptotic"
batch = 2
window = 30
default_reward = 0
stop_below = -5
stop_above = 9
arrivals = { kind = "poisson", rate = 2 }
delay = { mean = 3, kind = "fixed", success_mean = 1, lost = 0.1 }
world = { name = "linear", actions = 3, features = 2, noise = 0.2, seed = 1 }
clipping = { name = "paper", warmup = 12, floor = 0.5 }
monitors = { precision = 0.001, baseline = 0, margin = 5.0 }

[agent]
name = "eg"
epsilon = { start = 2, power = 0.5 }
ridge = 3
clipping.budget = 0.1

[[shifts]]
at = 40
over = 10
towards = { x0 = 0.5 }

[[shifts]]
at = 80
rotate = true
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides, **options):
        (tmp_path / "study.toml").write_text(text)
        return bs.read_scenario(tmp_path / "study.toml", *overrides, **options)

    return read


def test_every_key_means_what_it_does_in_python(read):
    first = bs.worlds.Linear(actions=3, features=2, noise=0.2, seed=1)
    second = bs.worlds.Shifted(first, {"x0": 0.5})
    world = bs.worlds.Drift(bs.worlds.Drift(first, second, at=40, over=10), bs.worlds.Rotated(second), at=80)
    clipping = bs.Clipping(warmup=12, floor=0.5, budget=0.1, greedy_share=0)
    plain = {k: v for k, v in tomllib.loads(EVERYTHING).items() if not isinstance(v, dict) and k != "shifts"}
    expected = bs.replicate(
        world,
        bs.EpsilonGreedy(epsilon=bs.Decay(2, 0.5), ridge=3, clipping=clipping),
        arrivals=bs.Arrivals("poisson", 2),
        delay=bs.Delay(3, "fixed", 1, 0.1),
        monitors=[bs.monitors.Precision(0.001), bs.monitors.Baseline(0, margin=5.0)],
        **plain,
    )
    found = read(EVERYTHING).run()
    assert found.runs.equals(expected.runs)
    assert found.settings() == expected.settings()
    assert str(found) == str(expected)


TRAFFIC = """
steps = 100
replications = 2
world.name = "rates"
world.rates = { delay = 1.0, agent = 1.5 }
world.noise = { name = "lognormal", sigma = 1.5, basket = 20 }
shifts = [{ at = 30, scale = 0.5 }]
returning = { users = 40, spread = 0.5 }
trend = { factor = 1.2, over = 80 }
weekly = { weekend = 1.3, per_day = 10 }
available = [1, 0.5]
metrics.returned = { mean = [0.1, 0.2] }
"""


def test_traffic_means_what_it_does_in_python(read):
    w = bs.worlds
    base = w.Rates({"delay": 1.0, "agent": 1.5}, noise=w.LogNormal(1.5, basket=20))
    world = w.Drift(*(w.Returning(part, users=40, spread=0.5) for part in (base, w.Scaled(base, 0.5))), at=30)
    world = w.Weekly(w.Trend(world, 1.2, over=80), weekend=1.3, per_day=10)
    world = w.Restricted(w.WithMetric(world, "returned", mean=[0.1, 0.2]), [1, 0.5])
    built, expected = (each.log(200) for each in (read(TRAFFIC).settings[0].world, world))
    for name in ("reward", "unit_index", "available"):
        np.testing.assert_array_equal(getattr(built, name), getattr(expected, name))
    np.testing.assert_array_equal(built.metrics["returned"], expected.metrics["returned"])
    catalogue = read('world = { name = "catalogue", items = 12, on_offer = 3 }\nreturning = 50').settings[0].world
    assert (len(catalogue.actions), catalogue.has_availability, catalogue.has_units) == (12, True, True)


def test_agents_are_named_by_what_differs(read):
    agents = '[{ name = "eg", ridge = 2, epsilon = 0.1 }, { name = "eg", ridge = 2, epsilon = 0.3 }, { ridge = 3 }]'
    names = [setting.name for setting in read(f'world = "cosine"\nagents = {agents}').settings]
    assert names == ["eg epsilon=0.1", "eg epsilon=0.3", "ucb"]


def test_a_grid_reaches_into_tables(read):
    scenario = read("""
        agents = ["ucb", { name = "eg", epsilon = 0.2, label = "steady" }]
        agent.ridge = 2
        world = "linear"
        shifts = [{ at = 5, rotate = true }]
        [grid]
        "world.actions" = [2, 4]
        clipping.floor = [0, 0.5]
        shifts.at = [7]
        [cases.now]
        [cases.late]
        delay = 9
    """)
    assert (len(scenario.settings), scenario.replications) == (16, 100)
    last = scenario.settings[-1]
    assert last.labels == {"agent": "steady", "world.actions": 4, "clipping.floor": 0.5, "shifts.at": 7, "case": "late"}
    assert (last.agent.epsilon.start, last.agent.ridge, last.agent.clipping.floor) == (0.2, 2, 0.5)
    assert (len(last.world.actions), last.world.at, last.options["delay"].mean) == (4, 7, 9)
    assert len({id(setting.world) for setting in scenario.settings}) == 2


def test_overrides_replace_keys_and_axes(read):
    text = """
        world = "cosine"
        agents = [{ name = "eg", epsilon = 0.2 }, "ucb"]
        delay = { mean = 5, lost = 0.1 }
        grid = { delay = [1, 2], batch = [1, 2] }
    """
    picked = read(text, {"agent": {"name": "eg", "ridge": 5}, "delay": 7, "replications": 9})
    assert [setting.labels for setting in picked.settings] == [{"agent": "eg", "batch": size} for size in (1, 2)]
    first = picked.settings[0]
    assert (first.agent.epsilon.start, first.agent.ridge, picked.replications) == (0.2, 5, 9)
    assert first.options["delay"] == bs.Delay(7, lost=0.1)
    assert [setting.agent.name for setting in read(text, {"agent": "ts"}).settings] == ["Thompson"] * 4

    swapped = read('world = "cosine"\nagent = { name = "eg", epsilon = 0.2, ridge = 2 }', {"agent": "ts"})
    assert swapped.is_one_run and (swapped.settings[0].agent.name, swapped.settings[0].agent.ridge) == ("Thompson", 2)


def test_data_is_found_from_the_file(read, tmp_path):
    (tmp_path / "rows.csv").write_text("a,b,y\n" + "".join(f"{i},{i % 3},{'pq'[i % 2]}\n" for i in range(40)))
    scenario = read('[world]\ndata = "rows.csv"\ntarget = "y"\ncontext = ["b"]\norder = "file"')
    world = scenario.settings[0].world
    assert (world.actions, [feature.name for feature in world.features], world.most_steps) == (("p", "q"), ["b"], 40)
    assert str(tmp_path / "rows.csv") in scenario.inputs


def test_a_world_is_fitted_to_a_log(read, tmp_path):
    frame = bs.worlds.Rates({"a": 0.1, "b": 0.3}, features=2).log(2_000).to_frame()
    frame[["action", "reward", "x0", "x1"]].to_csv(tmp_path / "log.csv", index=False)
    text = 'world = { log = "log.csv", propensity = 0.5, context = ["x1"] }\ngrid.world.effect = [0, 0.5]'
    log = bs.read_log(tmp_path / "log.csv", propensity=0.5, context="x1")
    for setting, effect in zip(read(text).settings, (0, 0.5), strict=True):
        assert [feature.name for feature in setting.world.features] == ["x1"]
        assert setting.world.true_value("b") == bs.worlds.FromLog(log, effect=effect).true_value("b")


PLUGINS = """
import pathlib
import banditsim as bs
pathlib.Path(__file__).with_name("ran").touch()
class Lean:
    def __init__(self, share=0.5):
        self.share = share
    def probabilities(self, means, widths, step):
        return [self.share, 1 - self.share]
class Model:
    def learn_one(self, x, y): ...
    def predict_one(self, x):
        return 0.0
def coins(rate=0.5):
    return bs.worlds.Clicks([rate, 0.1])
def tired(status):
    return status.steps >= 50
def nightly(simulation):
    yield simulation.env.timeout(5)
"""


@pytest.mark.parametrize(
    "lines",
    [
        'world = "cosine"\nagent = { name = "beside:Lean", share = 0.3 }',
        'world = "cosine"\ngrid.agent = ["ucb", "beside:Lean"]',
        'world = "cosine"\nagent.model = "beside:Model"',
        'world = { name = "beside:coins", rate = 0.4 }',
        'world = "clicks"\nshifts = [{ at = 9, world = "beside:coins" }]',
        'world = "cosine"\ncases.a.monitors.plugins = ["beside:tired"]',
        'world = "cosine"\nprocesses = ["beside:nightly"]',
    ],
)
def test_code_is_imported_only_when_allowed(read, tmp_path, monkeypatch, lines):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    monkeypatch.delitem(sys.modules, "beside", raising=False)
    (tmp_path / "beside.py").write_text(PLUGINS)
    with pytest.raises(bs.InputError, match="--allow-plugins"):
        read(lines)
    assert not (tmp_path / "ran").exists()
    sys.path.pop()
    assert len(read(lines, {"steps": 60, "replications": 1}, allow_plugins=True).run().runs) >= 1
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("", "world is missing"),
        ("world = ", "not valid TOML"),
        ('world = "cosin"', "Did you mean 'cosine'"),
        ('wolrd = "cosine"', "no key 'wolrd'. Did you mean 'world'"),
        ('world = "cosine"\nreplicatons = 5', "Did you mean 'replications'"),
        ('world = "cosine"\nsteps = "many"', "steps must be a whole number, not 'many'"),
        ('world = "cosine"\nsteps = 0', "steps must be a whole number of at least 1"),
        ('world = "cosine"\nlooks = [5, "six"]', "looks holds 'six' where a whole number is needed"),
        ('world = "cosine"\nmonitors.best = false', "best needs a winner"),
        ('world = "cosine"\nagent = { name = "eg", epsilon = { strat = 1 } }', "epsilon.*strat"),
        ('world = "cosine"\nlevel = nan', "level must be a finite number"),
        ('[world]\nname = "cosine"\nsteps = 5', r"world does not take steps.*above the first \[table\]"),
        ('world = { name = "cosine", actions = 3 }', "The cosine world does not take actions"),
        ('world = { data = "absent.csv", target = "y" }', r"world: .*absent\.csv"),
        ('world = "river:Phishing"', "world.data"),
        ('world = "cosine"\nagent = { name = "eg", epsilom = 0.1 }', "agent: .*Did you mean 'epsilon'"),
        ('world = "cosine"\nagent = { name = "ucb", epsilon = 0.1 }', "agent: ucb does not take epsilon"),
        ('world = "cosine"\nagents = ["ucb", { name = "ts", ridge = 0 }]', "ts: agent: ridge must be above 0"),
        ('world = "cosine"\nclipping.flor = 1', "clipping: .*Did you mean 'floor'"),
        ('world = "cosine"\nshifts = [{ rotate = true }]', r"shifts\[1\]: A shift needs at"),
        ('world = "cosine"\nshifts = [{ at = 3 }]', r"shifts\[1\]: Say what changes"),
        ('world = "cosine"\ngrid.delay = 5', "grid.delay must be a list"),
        ('world = "cosine"\ngrid.dealy = [5]', "Did you mean 'delay'"),
        ('world = "cosine"\ngrid.replications = [5]', "cannot vary"),
        ('world = "cosine"\nagents = ["ucb"]\ngrid.agent = ["ts"]', "varied already"),
        (f'world = "cosine"\ngrid.seed = {[*range(40)]}\ngrid.batch = {[*range(1, 40)]}', "Settings in the grid"),
        ('world = "cosine"\nreplications = 1_000_000_000', "Rows in the study"),
        ("a = " + "[" * 5_000, "not valid TOML"),
        ("a" + ".a" * 3_000 + " = 1", "study.toml"),
    ],
    ids=lambda text: text[-40:],
)
def test_mistakes_name_the_file_and_the_key(read, lines, words):
    with pytest.raises(bs.InputError, match=words) as error:
        read(lines)
    assert "study.toml" in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_windows(tmp_path, encoding):
    (tmp_path / "study.toml").write_bytes('title = "Café"\r\nworld = "cosine"\r\n'.encode(encoding))
    assert bs.read_scenario(tmp_path / "study.toml").title == "Café"


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    return {"NaN": "nan", "Infinity": "inf", '"date"': "2020-01-01"}.get(json.dumps(value), json.dumps(value))


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


GRIDDED = {"grid": {"agent": {"ridge": [1, 2]}}, "cases": {"a": {"batch": 3}}, "agents": ["ucb", {"name": "ts"}]}
GUARDRAILS = {"returned": {"above": 0.5}}
STARTS = [
    tomllib.loads(EVERYTHING),
    tomllib.loads(TRAFFIC) | {"sticky": True, "monitors": {"winner": {"margin": 0.1}, "guardrails": GUARDRAILS}},
    {"world": {"name": "clicks", "rates": [0.2, 0.4], "features": 1}, "steps": 50, "replications": 2, **GRIDDED},
]
KEYS = sorted({key for start in STARTS for _, key in places(start) if isinstance(key, str)} | {"label", "a.b", ""})
ODD = [0, -1, 2, 0.5, 1e300, 2**70, np.nan, np.inf, True, "", "x", "none", "cosine", "date"]
ODD += [[], [0], ["x"], [[1]], [{}], {}, {"name": 1}]


@settings(max_examples=300)
@given(st.sampled_from(STARTS), st.integers(0, 2**32).map(Random))
def test_a_mutated_file_runs_or_gives_our_error(tmp_path_factory, start, random):
    table = copy.deepcopy(start)
    for _ in range(random.choice([1, 1, 2])):
        parent, key = random.choice(list(places(table)))
        value, change = parent.pop(key), random.choice(["replace", "replace", "rename", "drop"])
        if isinstance(parent, list):
            parent.append(copy.deepcopy(random.choice(ODD)))
        elif change != "drop":
            parent.update(
                {key: copy.deepcopy(random.choice(ODD))} if change == "replace" else {random.choice(KEYS): value}
            )
    text = "\n".join(f"{json.dumps(key)} = {as_toml(value)}" for key, value in table.items())
    if random.random() < 0.1:
        cut = random.randrange(len(text))
        text = text[:cut] + text[cut + 1 :]
    path = tmp_path_factory.getbasetemp() / "mutated.toml"
    path.write_text(text)
    try:
        scenario = bs.read_scenario(path)
        result = scenario.run(jobs=1)
    except bs.InputError as error:
        assert len(str(error)) > 20
    else:
        assert len(result.runs) == len(scenario.settings) * scenario.replications
        assert result.document().verdict


def test_verdicts_units_and_warm_starts_mean_what_they_do_in_python(read, tmp_path):
    base = bs.worlds.Rates({"old": 0.2, "new": 0.6})
    base.log(100).save(tmp_path / "before.parquet")
    scenario = read("""
        steps = 3000
        replications = 6
        world = { name = "rates", rates = { old = 0.2, new = 0.6 } }
        agent = { name = "ab", shares = { old = 0.4, new = 0.6 } }
        returning = 2000
        sticky = true
        warm_start = "before.parquet"
        metrics.returned.mean = [0.1, 0.1]
        monitors = { winner = { control = "old" }, guardrails.returned.above = 0.5 }
    """)
    expected = bs.replicate(
        bs.worlds.WithMetric(bs.worlds.Returning(base, users=2000), "returned", mean=[0.1, 0.1]),
        bs.FixedSplit({"old": 0.4, "new": 0.6}),
        steps=3000,
        replications=6,
        sticky=True,
        warm_start=tmp_path / "before.parquet",
        monitors=[bs.monitors.Winner(control="old"), bs.monitors.Guardrail("returned", above=0.5)],
    )
    found = scenario.run()
    assert found.runs.equals(expected.runs) and found.winners == {"new": 1}
    assert found.stopped == {"futility": 0, "success": 0, "winner": 1, "guardrail": 0, "no_winner": 0}
    assert str(tmp_path / "before.parquet") in scenario.inputs


def test_options_of_a_monitor_stand_in_its_table_or_beside_it(read):
    expected = [bs.monitors.Baseline(0, margin=0.1), bs.monitors.Winner(control=1)]
    for monitors in (
        "{ baseline = 0, margin = 0.1, winner = true, control = 1 }",
        "{ baseline = { action = 0, margin = 0.1 }, winner = { control = 1 } }",
    ):
        assert read(f'world = "cosine"\nmonitors = {monitors}').settings[0].options["monitors"] == expected
