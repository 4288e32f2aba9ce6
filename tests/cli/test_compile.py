"""After `banditsim compile`, nothing compiles: no command, and none of the parts that only Python reaches."""

import os
import subprocess
import sys

EVERYTHING = """
import shlex
import numpy as np, pandas as pd
from numba.core import event
from river import linear_model
import banditsim as bs
from banditsim.cli.app import app
from banditsim.service import server

COMMANDS = '''
plan --rates 0.1,0.2 --per-day 100 --max-days 4 --replications 20
run regions --out run
run cosine --agent ts --delay 5 --stop-below 1 --stop-above 9 --steps 300
run rates --rates 0.1,0.2 --agent toptwo --stop-winner --steps 300
run linear --agent eg --replications 3 --jobs 1 --steps 100
run catalogue --model flexible --steps 200
replay river:Phishing --model flexible --steps 200
replay run/log.parquet
monitor run/log.parquet
learn run/log.parquet --out tree.json
evaluate run/log.parquet --policy run/policy.json
predict tree.json run/log.parquet --out actions.csv
serve shop.toml --port 0
compile
'''.strip().splitlines()
registered = {each.name or each.callback.__name__ for each in app.registered_commands}
assert {line.split()[0] for line in COMMANDS} == registered

open("shop.toml", "w").write('actions = ["a", "b"]')
server.uvicorn.Server.run = lambda *_: None  # it starts, and ends where it would wait for requests
table = pd.DataFrame(np.asfortranarray(np.random.default_rng(0).random((60, 2))), columns=["age", "income"])
with event.install_recorder("numba:run_pass") as compiling:
    for line in COMMANDS:
        app(shlex.split(line), standalone_mode=False)
    bs.simulate(bs.worlds.Cosine(), bs.FixedSplit(), steps=100, exploration="logistic").to_dict()
    bs.simulate(bs.worlds.Returning(bs.worlds.Linear()), bs.UCB(model=linear_model.LinearRegression()), steps=100)
    for model in ("ridge", "flexible"):
        live = bs.Experiment(bs.UCB(model=model), actions=2)
        decisions = live.decide_batch(table.assign(city="Oslo"))
        live.observe_batch(decisions.id, table["age"])
        live.policy.predict(table.assign(city="Rome"))
        live.to_dict()
        shop = bs.Experiment(bs.UCB(model=model))
        shop.observe(shop.decide({"hour": 9}, candidates={"film": {"rating": 4}, "show": {"rating": 3}}).id, 1)
        shop.to_dict()
    bs.search_tree(table, table, depth=2)
assert not compiling.buffer, {happening.data["qualname"] for _, happening in compiling.buffer}
"""


def test_nothing_compiles_after_compile_even_on_the_oldest_processor(cli, tmp_path):
    assert cli("compile").code == 0
    assert "already compiled" in cli("compile").out
    variables = os.environ | {"NUMBA_CPU_NAME": "generic"}
    done = subprocess.run(
        [sys.executable, "-c", EVERYTHING], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
