"""Each way of making a live ridge decision and reporting its reward, beside Vowpal Wabbit's predict and learn.

Vowpal Wabbit gets the same features as lines of text, ready made. Then the service's requests beside an empty route of
the same framework and server, by the processor time that the server's process spends on one.
"""

import http.client
import json
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.timing import timed

import banditsim as bs

VW, DECISIONS, REPEATS, REQUESTS = "Vowpal Wabbit", 20_000, 3, 4_000
EVERYDAY, JOURNAL, ANY = 2, 0.5, None  # targets for Vowpal Wabbit's time over ours
_PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}


def vowpal_step(contexts, actions):
    import vowpalwabbit

    def cell(name, value):
        return f"{name}={value}" if isinstance(value, str) else f"{name}:{value:.4f}"

    lines = ["| " + " ".join(cell(*pair) for pair in row.items() if pair[1] is not None) for row in contexts]
    answers = [f"{step % actions + 1}:{-(step % 3 == 0):d}:{1 / actions:.4f} {line}" for step, line in enumerate(lines)]

    def work():
        workspace = vowpalwabbit.Workspace(f"--cb_explore {actions} --epsilon 0.1 --quiet")
        for line, answer in zip(lines, answers, strict=True):
            workspace.predict(line)
            workspace.learn(answer)

    return timed(work, REPEATS)[0] / len(lines)


def live_step(rewards, contexts, *, available=None, unit=None, id=None, metrics=None, files=(), **options):
    nothing = [None] * len(contexts)
    calls = list(zip(contexts, available or nothing, unit or nothing, id or nothing, rewards, strict=False))

    def work():
        with tempfile.TemporaryDirectory() as folder:
            paths = {name: Path(folder, name) for name in files}
            with bs.Experiment(actions=len(rewards[0]), **options, **paths) as experiment:
                for context, offer, who, name, paid in calls:
                    decision = experiment.decide(context, offer, unit=who, id=name)
                    experiment.observe(decision.id, paid[decision.action], metrics)

    return timed(work, REPEATS)[0] / len(calls)


def batch_step(log, size):
    pieces = [(log.context.values[at : at + size], log.full_rewards[at : at + size]) for at in range(0, len(log), size)]

    def work():
        experiment, rows = bs.Experiment(actions=len(log.actions)), np.arange(size)
        for contexts, rewards in pieces:
            decisions = experiment.decide_batch(contexts)
            experiment.observe_batch(decisions.id, rewards[rows, decisions.action])

    return timed(work, REPEATS)[0] / len(log)


def decision_rows(actions, features):
    log, rng = bs.worlds.Linear(actions=actions, features=features).log(DECISIONS), np.random.default_rng(0)
    rewards, arrays = log.full_rewards.tolist(), list(log.context.values)
    named = [dict(zip(log.context.names, row, strict=True)) for row in log.context.values.tolist()]
    first, last = log.context.names[0], log.context.names[-1]

    def with_last(values):
        return [row | {last: value} for row, value in zip(named, values, strict=True)]

    offers = [rng.permutation(actions)[: rng.integers(1, actions + 1)].tolist() for _ in named]
    users, names = [f"u{user}" for user in rng.integers(5000, size=DECISIONS)], [f"r{n}" for n in range(DECISIONS)]
    gaps = [row | {first: None} if step % 3 == 0 else row for step, row in enumerate(named)]
    few, many = with_last(f"c{n}" for n in rng.integers(5, size=DECISIONS)), with_last(names)
    peer = vowpal_step(named, actions)
    ways = {
        "arrays": (EVERYDAY, peer, arrays, {}),
        "lists": (EVERYDAY, peer, log.context.values.tolist(), {}),
        "dicts": (EVERYDAY, peer, named, {}),
        "dicts with None": (EVERYDAY, vowpal_step(gaps, actions), gaps, {}),
        "dicts with a category": (EVERYDAY, vowpal_step(few, actions), few, {}),
        "no context": (EVERYDAY, vowpal_step([{}] * DECISIONS, actions), [None] * DECISIONS, {}),
        "available=": (EVERYDAY, peer, arrays, {"available": offers}),
        "unit=": (EVERYDAY, peer, arrays, {"unit": users}),
        "id=": (EVERYDAY, peer, arrays, {"id": names}),
        "None, ids, units and offers": (EVERYDAY, peer, gaps, {"id": names, "unit": users, "available": offers}),
        "a window of decisions": (ANY, peer, arrays, {"window": 500, "default_reward": 0}),
        "a window of time": (ANY, peer, arrays, {"window": timedelta(hours=1), "default_reward": 0}),
        "units and ids as numbers": (
            ANY,
            peer,
            arrays,
            {"unit": [n % 5000 for n in range(DECISIONS)], "id": range(DECISIONS)},
        ),
        "sticky units": (ANY, peer, arrays, {"unit": users, "sticky": True}),
        "metrics": (ANY, peer, arrays, {"metrics": {"returned": 0, "seconds": 1.5}}),
        "a new category every time": (ANY, vowpal_step(many, actions), many, {}),
        "numpy scalars": (ANY, peer, [dict(zip(log.context.names, row, strict=True)) for row in arrays], {}),
        "numbers as text": (ANY, peer, [{name: f"{cell:.4f}" for name, cell in row.items()} for row in named], {}),
        "a frame's rows": (ANY, peer, [row for _, row in pd.DataFrame(named).iterrows()], {}),
        "a log folder": (ANY, peer, arrays, {"files": ["log"]}),
        "a journal": (JOURNAL, peer, arrays, {"files": ["journal"]}),
        "a journal, None, ids, units and offers": (
            *(JOURNAL, peer, gaps),
            {"files": ["journal"], "id": names, "unit": users, "available": offers},
        ),
    }
    for way, (target, theirs, contexts, options) in ways.items():
        yield f"K={actions}, d={features}, {way}", VW, theirs, live_step(rewards, contexts, **options), target
    for size, target in ((10, ANY), (100, EVERYDAY)):
        yield f"K={actions}, d={features}, batches of {size}", VW, peer, batch_step(log, size), target


_EMPTY_ROUTE = """
import socket, fastapi, uvicorn
app = fastapi.FastAPI()
@app.post("/decide")
@app.post("/observe")
async def nothing():
    return {}
listener = socket.socket(proto=socket.IPPROTO_TCP)
listener.bind(("127.0.0.1", 0))
listener.listen()
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning")).run([listener])
"""


def request_time(*arguments):
    """The server's processor time for one request, which is what bounds its requests a second. Linux only."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], **_PIPES) as server:
        try:
            connection = http.client.HTTPConnection("127.0.0.1", int(server.stdout.readline().rpartition(":")[2]))
            spent = []
            for turn in range(REPEATS + 1):
                for step in range(REQUESTS // 2):
                    name, visitor = f"r{turn}-{step}", {"age": step % 60, "region": "nsew"[step % 4], "score": step / 7}
                    for path, body in (("/decide", {"context": visitor}), ("/observe", {"reward": step % 2})):
                        text = json.dumps(body | {"id": name}).encode()
                        connection.request("POST", path, text, {"Content-Type": "application/json"})
                        reply = connection.getresponse()
                        if reply.read() and reply.status != 200:
                            raise RuntimeError(f"{path} answered {reply.status}")
                tasks = Path(f"/proc/{server.pid}/task").glob("*/schedstat")
                spent.append(sum(int(task.read_text().split()[0]) for task in tasks) / 1e9)
        finally:
            server.terminate()
    return np.diff(spent).min() / REQUESTS


def service_row():
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "shop.toml")).write_text('actions = ["a", "b"]')
        ours = request_time("-m", "banditsim", "serve", file, "--port", 0)
    return "a request to serve", "an empty FastAPI route", request_time("-c", _EMPTY_ROUTE), ours, 0.5


def rows():
    yield from decision_rows(2, 3)
    yield from decision_rows(10, 20)
    yield service_row()
