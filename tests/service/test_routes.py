"""The service's requests, in this process and with no socket."""

import base64
import errno
import json
import os
import time
import tracemalloc

import pytest
from fastapi.testclient import TestClient

import banditsim as bs
from banditsim.service import guard, messages
from banditsim.service.routes import create_app

TOKEN = "open-sesame"
JSON = {"Content-Type": "application/json"}


def _client(experiment, **options):
    return TestClient(create_app(experiment, **options), "http://127.0.0.1:8000", raise_server_exceptions=False)


@pytest.fixture
def experiment(tmp_path):
    features = {"age": float, "city": ["Oslo"]}
    with bs.Experiment(actions=["a", "b"], features=features, bounds=(0, 1), journal=tmp_path / "journal") as live:
        yield live


@pytest.fixture
def http(experiment):
    return _client(experiment)


def test_a_repeated_id_gets_its_first_reply_and_a_reward_counts_once(http):
    first = [http.post("/decide", json={"context": {"age": 30}, "id": f"r{n}"}).json() for n in range(20)]
    assert first[3] == {"id": "r3", "action": first[3]["action"], "propensity": 0.5}
    replies = [
        http.post("/observe", json={"id": id, "reward": reward})
        for id, reward in [("r3", 1), ("r3", 1.0), ("r3", 0), ("r99", 1), (4, 1)]
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 409, 404, 404]
    assert [reply.json() for reply in replies[:2]] == [{"taken": 1}, {"taken": 0}]
    assert [http.post("/decide", json={"id": f"r{n}"}).json() for n in range(20)] == first
    status = http.get("/status").json()
    assert (status["steps"], status["pending"], [arm["action"] for arm in status["arms"]]) == (20, 19, ["a", "b"])


def test_an_id_that_one_service_drew_means_nothing_to_another(http):
    other = _client(bs.Experiment(actions=["a", "b"]))
    ours, theirs = ([client.post("/decide", json={}).json()["id"] for _ in range(2)] for client in (http, other))
    ids = [ours[0], ours[1], theirs[0], 0]
    assert [http.post("/observe", json={"id": id, "reward": True}).status_code for id in ids] == [200, 200, 404, 404]


def test_batches_are_whole_and_safe_to_repeat(http, experiment):
    requests = [{"id": "x", "unit": 7}, {"context": {"city": "Rome"}, "available": ["b"], "id": 5}, {"id": "x"}]
    replies = http.post("/decide_batch", json=requests).json()
    assert replies[0] == replies[2] and replies[1] == {"id": 5, "action": "b", "propensity": 1}
    assert http.post("/decide_batch", json=requests).json() == replies
    rewards = [{"id": "x", "reward": 1, "metrics": {"returned": 0}}, {"id": 5, "reward": 0}]
    assert http.post("/observe_batch", json=[*rewards, {"id": "y", "reward": 0}]).status_code == 404
    assert [http.post("/observe_batch", json=rewards).json()["taken"] for _ in range(2)] == [2, 0]
    assert http.post("/decide_batch", json=[]).json() == []
    assert (experiment.steps, list(experiment.log.reward), list(experiment.log.id)) == (2, [1, 0], ["x", "5"])


def test_actions_come_and_go(http):
    for path, action in [("/add_action", "c"), ("/add_action", "c"), ("/retire_action", "a"), ("/retire_action", "a")]:
        offer = http.post(path, json={"action": action}).json()
    assert offer == {"actions": ["b", "c"]}
    assert {reply["action"] for reply in http.post("/decide_batch", json=[{}] * 60).json()} == {"b", "c"}


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/decide", '{"context": ', 400, "not valid JSON"),
        ("/decide", "", 400, "JSON object"),
        ("/decide", "[]", 400, "JSON object"),
        ("/decide", "[" * 100_000, 400, "body"),
        ("/decide", b'{"id": "\xff"}', 400, "body"),
        ("/decide", '{"contxt": {}}', 400, "no field 'contxt'"),
        ("/decide", '{"context": 3}', 400, "context must be"),
        ("/decide", '{"context": {"age": "old", "city": "Rome"}}', 400, "'age' must be a number"),
        ("/decide", '{"context": {"age": 1e999}}', 400, "'age'"),
        ("/decide", '{"context": {"city": {"a": 1}}}', 400, "'city' must be a category"),
        ("/decide", '{"context": {"\\ud800": 1}}', 400, ""),
        ("/decide", '{"id": 1.5}', 400, "id must be"),
        ("/decide", '{"id": ""}', 400, "id"),
        ("/decide", '{"id": "\\ud800"}', 400, "id"),
        ("/decide", json.dumps({"id": "x" * 5000}), 400, "limit"),
        ("/decide", '{"unit": [1]}', 400, "unit must be"),
        ("/decide", '{"available": []}', 400, "available is empty"),
        ("/decide", '{"available": ["z"]}', 400, "no action 'z'"),
        ("/decide", '{"available": {"a": {"price": 99}}}', 400, "candidates"),
        ("/decide", '{"available": [0, 0, 1]}', 400, "mask with 3 entries"),
        ("/decide", '{"candidates": {"x": {"price": 1}}}', 400, "its own actions"),
        ("/decide", '{"id": "known", "unit": "someone"}', 409, "another unit"),
        ("/decide", '{"id": "known", "available": ["b"]}', 409, "other actions on offer"),
        ("/decide_batch", '[{"id": 1, "unit": 1}, {"id": 1, "unit": 2}]', 409, "another unit"),
        ("/observe", '{"id": "known"}', 400, "reward is missing"),
        ("/observe", '{"id": "known", "reward": "1"}', 400, "reward must be a number"),
        ("/observe", '{"id": "known", "reward": NaN}', 400, "nan"),
        ("/observe", '{"id": "known", "reward": 2}', 400, "outside the bounds"),
        ("/observe", '{"id": "known", "reward": 1, "metrics": {"m": "x"}}', 400, "'m' must be a number"),
        ("/observe", '{"id": "known", "reward": 1, "metrics": {"m": Infinity}}', 400, "'m'"),
        ("/decide_batch", "{}", 400, "JSON list"),
        ("/decide_batch", '[{"context": {"city": "Rome"}}, {"available": 3}]', 400, "Row 1: available"),
        ("/decide_batch", '[{"context": {"city": "Rome"}}, {"context": {"agee": 3}}]', 400, "'agee'"),
        ("/decide_batch", json.dumps([{}] * (messages.BATCH_ROWS + 1)), 413, "10,000"),
        ("/decide", " " * (guard.BODY_BYTES + 1), 413, "8,000,000"),
        ("/decide", iter([b" " * 1_000_000] * 9), 413, "8,000,000"),
        ("/retire_action", '{"action": "z"}', 400, "no action 'z'"),
        ("/add_action", '{"action": ""}', 400, "action"),
        ("/status", "{}", 405, "Not Allowed"),
        ("/choose", "{}", 404, "openapi.json"),
    ],
    ids=lambda value: str(value)[:30].partition(" at 0x")[0],
)
def test_a_bad_request_names_its_cause_and_changes_nothing(http, tmp_path, path, body, status, named):
    http.post("/decide", json={"id": "known"})
    before = http.get("/status").json(), (tmp_path / "journal").read_bytes()
    reply = http.post(path, content=body, headers=JSON)
    assert reply.status_code == status and named in reply.json()["error"]
    assert (http.get("/status").json(), (tmp_path / "journal").read_bytes()) == before


@pytest.mark.parametrize("offer", [[0, 1], [False, True], {"a": False, "b": True}, {"b": 1}])
def test_a_mask_bars_what_it_says(http, offer):
    single = [http.post("/decide", json={"available": offer}).json() for _ in range(10)]
    batch = http.post("/decide_batch", json=[{"available": offer}] * 10).json()
    mixed = http.post("/decide_batch", json=[{"available": offer}, {}]).json()
    assert {(reply["action"], reply["propensity"]) for reply in [*single, *batch, mixed[0]]} == {("b", 1)}


def _many(template, count):
    return ",".join(template.replace("#", str(number)) for number in range(count))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/decide", lambda: '{"available": [' + _many("{}", 500_000) + "]}"),
        ("/decide", lambda: '{"available": [' + _many("{}", 200_000) + "]}"),
        ("/decide", lambda: '{"available": [' + _many("null", 300_000) + "]}"),
        ("/decide", lambda: '{"context": {' + _many('"k#": 1', 100_000) + "}}"),
        ("/decide", lambda: '{"context": [' + _many("1", 500_000) + "]}"),
        ("/decide", lambda: "{" + _many('"k#": 1', 100_000) + "}"),
        ("/observe", lambda: '{"id": "x", "reward": 1, "metrics": {' + _many('"k#": "x"', 100_000) + "}}"),
        ("/decide_batch", lambda: "[" + _many('{"context": {"k#": 1}}', 10_000) + "]"),
        ("/decide_batch", lambda: "[" + _many("{}", 9_000) + ', {"candidates": {' + _many('"#": {}', 9_000) + "}}]"),
        ("/observe_batch", lambda: "[" + _many('{"id": 1, "reward": 1, "metrics": {"k#": 1}}', 10_000) + "]"),
    ],
)
def test_a_huge_or_wide_request_is_refused_with_little_memory(path, body):
    http = _client(bs.Experiment(actions=["a", "b"]))
    content = body().encode()
    tracemalloc.start()
    try:
        reply = http.post(path, content=content, headers=JSON)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reply.status_code in (400, 413) and len(reply.content) < 3_000
    assert peak < 60_000_000


@pytest.mark.parametrize("damage", ["remove", "replace", "cut"])
def test_a_lost_journal_is_507_in_calls_in_health_and_on_the_page(http, tmp_path, damage):
    journal = tmp_path / "journal"
    assert http.post("/decide", json={}).status_code == http.get("/health").status_code == 200
    if damage == "cut":
        os.truncate(journal, journal.stat().st_size - 10)
    else:
        content = journal.read_bytes()
        journal.unlink()
        if damage == "replace":
            journal.write_bytes(content)
    time.sleep(0.3)
    assert http.post("/decide", json={}).status_code == http.get("/health").status_code == 507
    assert "<title>✕ Needs attention" in http.get("/").text


def test_a_full_disk_is_507_and_the_retry_works(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with bs.Experiment(journal=tmp_path / "journal", sync=True) as experiment:
        http = _client(experiment)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            reply = http.post("/decide", json={"id": "x"})
            health = http.get("/health")
            page = http.get("/")
        assert (reply.status_code, reply.json()["type"], experiment.steps) == (507, "StorageError", 0)
        assert (health.status_code, "No space left" in page.text) == (507, True)
        assert (http.get("/health").status_code, "No space left" in http.get("/").text) == (200, False)
        assert (http.post("/decide", json={"id": "x"}).status_code, experiment.steps) == (200, 1)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({}, 415),
        (JSON | {"Origin": "http://other.invalid"}, 403),
        (JSON | {"Origin": "http://127.0.0.1:9999"}, 403),
        (JSON | {"Origin": "null"}, 403),
        (JSON | {"Host": "other.invalid:8000", "Origin": "http://other.invalid:8000"}, 403),
        (JSON | {"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({"Content-Type": "application/json; charset=utf-8", "Host": "[::1]:8000"}, 200),
    ],
)
def test_what_a_page_on_another_site_could_send_is_refused(http, experiment, headers, status):
    assert http.post("/decide", content="{}", headers=headers).status_code == status
    assert experiment.steps == (status == 200)


@pytest.mark.parametrize("header", ["Forwarded", "X-Forwarded-For", "X-Real-IP", "Via"])
def test_a_forwarded_request_needs_a_token(experiment, header):
    request = {"url": "/retire_action", "json": {"action": "a"}}
    refused = _client(experiment).post(**request, headers={header: "127.0.0.1"})
    assert (refused.status_code, "token" in refused.json()["error"], experiment.on_offer) == (403, True, ("a", "b"))
    headers = {header: "127.0.0.1", "Authorization": f"Bearer {TOKEN}"}
    assert _client(experiment, token=TOKEN).post(**request, headers=headers).json() == {"actions": ["b"]}


def test_a_token_guards_every_route(experiment):
    http, bearer = _client(experiment, token=TOKEN), {"Authorization": f"Bearer {TOKEN}"}
    paths = http.get("/openapi.json", headers=bearer).json()["paths"]
    assert {"/decide", "/observe", "/status", "/health", "/"} <= paths.keys()
    for path in (*paths, "/openapi.json"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic !"}):
            assert http.request(next(iter(paths.get(path, ["get"]))), path, json={}, headers=headers).status_code == 401
    basic = {"Authorization": "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()}
    assert [http.get("/health", headers=headers).json()["ok"] for headers in (bearer, basic)] == [True, True]


@pytest.mark.parametrize(
    ("host", "token"), [("0.0.0.0", None), ("", None), ("::", None), ("0.0.0.0", ""), ("::1", "short")]
)
def test_only_loopback_goes_without_a_token(host, token):
    with pytest.raises(bs.InputError, match="token"):
        guard.check_access(host, token)
    guard.check_access(host, TOKEN)
    guard.check_access("127.0.0.1", None)
