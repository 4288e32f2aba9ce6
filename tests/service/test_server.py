"""Real `banditsim serve` processes, on loopback."""

import http.client
import json
import os
import pickle
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import banditsim as bs
from banditsim.errors import DuplicateError, StorageError, UnknownIdError
from banditsim.service import server
from banditsim.service.routes import create_app
from banditsim.service.settings import open_experiment
from tests.service.serving import Service

KILLS, WORKERS = 20, 8
ROOT = Path(__file__).parents[2]

_WORKER = """
import json, sys, time
from pathlib import Path
import banditsim as bs
url, worker, stop = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
client, seen, step = bs.connect(url, timeout=300), [], 0
while not stop.exists():
    ids = [f"w{worker}-{step + n}" for n in range(1 if worker % 2 else 3)]
    contexts = [{"worker": worker, "step": step + n} for n in range(len(ids))]
    if worker % 2:
        made = [client.decide(contexts[0], id=ids[0], unit=worker)]
        client.observe(ids[0], step % 7)
    else:
        made = client.decide_batch(contexts, ids=ids)
        client.observe_batch(ids, [context["step"] % 7 for context in contexts])
    seen += made
    step += len(ids)
    time.sleep(0.002)
print(json.dumps(seen))
"""

# Forking from a process that has loaded everything makes twenty starts cheap. Each child is the real command.
_STARTER = """
import os, sys
import banditsim as bs, banditsim.service.server
from banditsim.cli.app import main
from banditsim.online.live import journal
journal.COMPACT_BYTES = 20_000
with bs.Experiment(log=sys.argv[1]) as warm:
    warm.observe_batch(warm.decide_batch([{"a": 1}]).id, [1]), warm.observe(warm.decide().id, 1), warm.to_dict()
for line in sys.stdin:
    if not (child := os.fork()):
        print(os.getpid(), flush=True)
        main([*sys.argv[2:], "--port", line.strip()])
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_twenty_kills_under_eight_workers_lose_and_double_nothing(tmp_path):
    service, rng = Service(tmp_path), random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", _STARTER, tmp_path / "warm", "serve", service.file, "--state", service.state]
    workers, child = [], None
    with subprocess.Popen(command, **pipes) as starter:

        def start(port):
            print(port, file=starter.stdin, flush=True)
            return int(starter.stdout.readline()), starter.stdout.readline().removeprefix("Serving at ").strip()

        try:
            child, url = start(0)
            client, stop = bs.connect(url, timeout=120), tmp_path / "stop"
            workers = [
                subprocess.Popen([sys.executable, "-c", _WORKER, url, str(n), stop], **pipes) for n in range(WORKERS)
            ]
            for _ in range(KILLS):
                goal = client.status()["steps"] + rng.randrange(20, 200)
                while client.status()["steps"] < goal:
                    assert all(worker.poll() is None for worker in workers)
                    time.sleep(0.02)
                time.sleep(rng.random() * 0.01)
                os.kill(child, signal.SIGKILL)
                child = None
                assert int(starter.stdout.readline()) == -signal.SIGKILL
                child, _ = start(url.rpartition(":")[2])
            stop.touch()
            seen = [tuple(made) for worker in workers for made in json.loads(worker.communicate()[0])]
            assert client.decide_batch([None] * len(seen), ids=[id for id, *_ in seen]) == seen
            os.kill(child, signal.SIGTERM)
            child = None
            assert int(starter.stdout.readline()) == 0
        finally:
            for worker in workers:
                worker.kill()
            if child is not None:
                os.kill(child, signal.SIGKILL)
    log = bs.read_log(service.state / "log")
    logged = zip(log.id, (log.actions[index] for index in log.action_index), log.propensity, strict=True)
    assert sorted(logged) == sorted(seen) and not log.pending
    assert list(log.reward) == [int(id.partition("-")[2]) % 7 for id in log.id]
    assert list(log.id) == [f"w{worker:.0f}-{step:.0f}" for worker, step in log.context.values]


def test_a_served_experiment_from_its_file_to_its_log(tmp_path):
    toml = """
    title = "Shop"
    agent = "ts"
    window = "2 days"
    default_reward = 0
    features = { age = "number", city = ["Oslo", "Rome"] }
    [actions]
    boots = { price = 80 }
    hat = { price = 15 }
    """
    with Service(tmp_path, toml, "--token", "open-sesame") as service:
        client = pickle.loads(pickle.dumps(bs.connect(service.url, token="open-sesame")))
        made = client.decide({"age": np.int64(30), "city": None}, unit="u1")
        assert [client.observe(made.id, np.float32(1), {"returned": False}) for _ in range(2)] == [True, False]
        client.add_action("scarf", {"price": 20})
        client.retire_action("hat")
        batch = client.decide_batch(pd.DataFrame({"age": np.arange(40.0), "city": "Rome"}))
        assert {decision.action for decision in batch} == {"boots", "scarf"}
        client.discard(batch[0].id)
        for error, call in (
            (DuplicateError, lambda: client.observe(made.id, 0)),
            (UnknownIdError, lambda: client.observe("nobody", 0)),
            (bs.InputError, lambda: bs.connect(service.url, token="").status()),
            (StorageError, lambda: open_experiment(service.file, service.state)),
        ):
            with pytest.raises(error):
                call()
        status = client.status()
        assert service.terminate() == 0
        with pytest.raises(ConnectionError, match="No answer"):
            bs.connect(service.url, timeout=0.05).status()
    with open_experiment(service.file, shutil.move(service.state, tmp_path / "moved")) as moved:
        assert json.loads(json.dumps(moved.to_dict())) == status
        assert (moved.steps, len(moved.log), moved.log.pending, moved.title) == (41, 1, 39, "Shop")


def test_candidates_from_a_file_with_no_actions(tmp_path):
    films = {12: {"rating": 4.1}, np.int64(977): {"rating": 3.2}, "new one": {"rating": None}}
    with Service(tmp_path, "") as service, bs.connect(service.url) as client:
        with pytest.raises(bs.InputError, match="Give each decision its candidates"):
            client.decide({"hour": 9})
        assert client.status()["actions"] == client.decide_batch([]) == []
        first = client.decide({"hour": 9}, candidates=films, id="first")
        frame = pl.DataFrame({"hour": range(50), "city": ["Oslo", "Rome"] * 25})
        batch = client.decide_batch(frame, candidates=[films] * 49 + [{5: {"rating": 1}}])
        assert {made.action for made in batch[:49]} == {12, 977, "new one"} and batch[49][1:] == (5, 1)
        metrics = pl.DataFrame({"seconds": range(50)})
        assert client.observe_batch([made.id for made in batch], pl.Series([1] * 50), metrics) == 50
        assert "51" in service.http.get("/").text
        service.kill()
        service.start()
        assert client.decide({"hour": 9}, candidates=films, id="first") == first
        assert service.terminate() == 0
    log = bs.read_log(service.state / "log")
    assert list(log.metrics["seconds"]) == list(log.context.values[:, 0]) == list(range(50))


def test_half_sent_requests_time_out_and_whole_ones_do_not(monkeypatch):
    monkeypatch.setattr(server, "REQUEST_SECONDS", 1)
    running = server._Server(create_app(bs.Experiment()))
    head = b"POST /decide HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            stalled = [socket.create_connection(address, timeout=60) for _ in range(3)]
            for connection, part in zip(stalled, (b"", head[:30], head + b"{"), strict=True):
                connection.sendall(part)
            with socket.create_connection(address, timeout=60) as busy:
                for _ in range(25):
                    busy.sendall(head + b"{}")
                    reply = http.client.HTTPResponse(busy)
                    reply.begin()
                    assert "action" in json.loads(reply.read())
                    time.sleep(0.1)
            for connection in stalled:
                with connection:
                    assert connection.recv(1) == b""
        finally:
            running.should_exit = True
            thread.join()


def test_the_manuals_example_runs(tmp_path):
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / "serve.md").read_text("utf-8"), re.M | re.S))
    with Service(tmp_path, blocks["toml"]) as service:
        before, after = blocks["py"].split("http://127.0.0.1:8000")
        exec(before + service.url + after, {})
        status = service.http.get("/status").json()
    assert (status["steps"], status["pending"], list(status["guardrails"])) == (1, 0, ["returned"])


@pytest.fixture
def never_served(monkeypatch):
    monkeypatch.setattr("banditsim.service.server.create_app", lambda *_, **__: pytest.fail("it would have served"))


@pytest.mark.usefixtures("never_served")
@pytest.mark.parametrize(
    ("toml", "named"),
    [
        ('actions = 2\ntitle = ""', "title is empty"),
        ("actions = []", "number of actions"),
        ('actions = 2\ncontrol = "old"', "no action 'old'"),
        ("horizon = 1000", "needs a list"),
        ("actions = 2\nbacklog = 0", "backlog"),
        ("actions = [", "not valid TOML"),
        ('actions = ["a", "a"]', "twice"),
        ('actions = 2\nagnet = "ts"', "Did you mean 'agent'"),
        ('actions = 2\nwindow = "soon"', "window must be"),
        ('actions = 2\nfeatures = { age = "old" }', "features.age"),
        ('actions = 2\nagent = "mine:Agent"', "--allow-plugins"),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_state(cli, tmp_path, toml, named):
    (tmp_path / "shop.toml").write_text(toml)
    refused = cli("serve", tmp_path / "shop.toml", "--port", 0)
    assert refused.code == 2 and named in refused.err and "shop.toml" in refused.err
    assert [path.name for path in tmp_path.iterdir()] == ["shop.toml"]


@pytest.mark.usefixtures("never_served")
def test_a_busy_port_or_a_folder_of_other_files_is_refused(cli, tmp_path):
    (tmp_path / "shop.toml").write_text("actions = 2")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "another --port" in cli("serve", tmp_path / "shop.toml", "--port", busy.getsockname()[1]).err
    assert "new or empty folder" in cli("serve", tmp_path / "shop.toml", "--port", 0, "--state", tmp_path).err


def test_the_client_loads_nothing_heavy():
    code = "import sys, banditsim as bs; bs.connect; print(*{'numpy', 'numba', 'pandas', 'fastapi'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_serve_says_how_to_install_what_it_lacks(cli, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    outcome = cli("serve", "shop.toml")
    assert outcome.code == 2
    assert "pip install '.[serve]'" in " ".join(outcome.err.split())
