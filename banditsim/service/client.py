"""The client of a served experiment. It loads nothing heavy, so that a web worker starts quickly."""

import json
import os
import secrets
import time
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any, NamedTuple, Self

import urllib3

from banditsim.errors import DuplicateError, InputError, LimitError, StorageError, UnknownIdError, check_number

TOKEN_VARIABLE = "BANDITSIM_TOKEN"
_ERRORS = {kind.__name__: kind for kind in (InputError, LimitError, UnknownIdError, DuplicateError, StorageError)}
_GATEWAY_STATUSES = (502, 503, 504)  # what a proxy answers while the service restarts
_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25


class ServedDecision(NamedTuple):
    id: str | int
    action: Any
    propensity: float


class Client:
    """A served experiment, with the calls of `Experiment`. Safe in several threads, and in forked workers."""

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self.url = str(url).rstrip("/")
        self.timeout = check_number("timeout", timeout, above=0)
        try:
            parts = urllib3.util.parse_url(self.url)
        except ValueError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise InputError(f"The service's address must be like http://127.0.0.1:8000, not {url!r}.")
        self._prefix = parts.path or ""
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._pools: dict[int, urllib3.HTTPConnectionPool] = {}  # by process, since a fork must not share a socket

    def decide(
        self,
        context: Any = None,
        available: Any = None,
        *,
        unit: str | int | None = None,
        id: str | int | None = None,
        candidates: Mapping[Any, Any] | None = None,
    ) -> ServedDecision:
        """Ask for a decision. Without an `id` the client draws one, so that a retry cannot decide twice."""
        request = _decision_request(context, available, unit, id, candidates)
        return _decision(self._call("/decide", request), candidates)

    def decide_batch(
        self,
        contexts: Any,
        available: Any = None,
        *,
        units: Iterable[str | int | None] | None = None,
        ids: Iterable[str | int | None] | None = None,
        candidates: Iterable[Mapping[Any, Any]] | None = None,
    ) -> list[ServedDecision]:
        """`decide` for each row of a list, an array or a data frame, in one request; or so many times."""
        contexts = [None] * int(contexts) if isinstance(contexts, Integral) else contexts
        rows = _rows(contexts=contexts, available=available, units=units, ids=ids, candidates=candidates)
        replies = self._call("/decide_batch", [_decision_request(*row) for row in rows])
        return [_decision(reply, offer) for reply, (*_, offer) in zip(replies, rows, strict=True)]

    def observe(self, id: str | int, reward: float, metrics: Mapping[str, float] | None = None) -> bool:
        """Report a reward. False if it came after its window, or exactly repeats one that was taken."""
        return bool(self._call("/observe", {"id": id, "reward": reward, "metrics": metrics})["taken"])

    def observe_batch(self, ids: Iterable[str | int], rewards: Iterable[float], metrics: Any = None) -> int:
        """`observe` for each pair, in one request: all or none. Returns how many rewards were taken.

        metrics: a dict of columns, a data frame, or a dict for each row.
        """
        rows = _rows(
            ids=ids, rewards=rewards, metrics=None if isinstance(metrics, Mapping) and not metrics else metrics
        )
        requests = [{"id": id, "reward": reward, "metrics": others} for id, reward, others in rows]
        return self._call("/observe_batch", requests)["taken"]

    def discard(self, id: str | int) -> None:
        """Give up on a decision's reward."""
        self._call("/discard", {"id": id})

    def add_action(self, action: Any, features: Mapping[str, Any] | None = None) -> None:
        self._call("/add_action", {"action": action, "features": features})

    def retire_action(self, action: Any) -> None:
        self._call("/retire_action", {"action": action})

    def status(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return self._call("/status")

    def _call(self, path: str, request: Any = None) -> Any:
        """Every request is safe to repeat, so one that gets no answer is sent again until `timeout` has passed."""
        method = "GET" if request is None else "POST"
        body = None if request is None else json.dumps(request, default=_as_json).encode()
        pool = self._pool()
        deadline = time.monotonic() + self.timeout
        pause = _FIRST_PAUSE
        problem: object = "no time to ask"
        while (left := deadline - time.monotonic()) > 0:
            try:
                reply = pool.urlopen(method, self._prefix + path, body, self._headers, timeout=left, redirect=False)
                if reply.status not in _GATEWAY_STATUSES:
                    return self._content(reply)
                problem = f"status {reply.status}"
            except urllib3.exceptions.HTTPError as error:
                problem = error.__cause__ or error
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise ConnectionError(f"No answer from {self.url} in {self.timeout:g} seconds ({problem}).")

    def _pool(self) -> urllib3.HTTPConnectionPool:
        process = os.getpid()
        if process not in self._pools:
            self._pools[process] = urllib3.connection_from_url(self.url, maxsize=32, retries=False)
        return self._pools[process]

    def _content(self, reply: urllib3.BaseHTTPResponse) -> Any:
        try:
            content = json.loads(reply.data)
            if reply.status == 200:
                return content
            error = _ERRORS.get(content["type"], RuntimeError)(content["error"])
        except (ValueError, LookupError, TypeError):
            error = InputError(f"{self.url} did not answer as banditsim serve does (status {reply.status}).")
        raise error

    def close(self) -> None:
        pool = self._pools.pop(os.getpid(), None)
        if pool is not None:
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.url, self._headers.get("Authorization", "").removeprefix("Bearer "), self.timeout)

    def __repr__(self) -> str:
        return f"Client({self.url!r})"


def connect(url: str, *, token: str | None = None, timeout: float = 10.0) -> Client:
    """A client of the experiment that `banditsim serve` runs at `url`.

    token: the service's, by default from the environment variable BANDITSIM_TOKEN.
    timeout: how many seconds a call goes on trying, as across a restart, before it raises `ConnectionError`.

    Example:
        experiment = bs.connect("http://127.0.0.1:8000")
        decision = experiment.decide({"age": 42}, unit="u17")
        experiment.observe(decision.id, 1.0)
    """
    return Client(url, os.environ.get(TOKEN_VARIABLE) if token is None else token, timeout)


def _decision_request(context: Any, available: Any, unit: Any, id: Any, candidates: Any) -> dict[str, Any]:
    request = {"context": context, "available": available, "unit": unit}
    request["id"] = secrets.token_hex(12) if id is None else id
    if isinstance(candidates, Mapping):
        request["candidates"] = {str(item): features for item, features in candidates.items()}
        if len(request["candidates"]) < len(candidates):
            raise InputError("One item is among the candidates twice, in two spellings. Give each its own id.")
    elif candidates is not None:
        raise InputError(f"candidates must be a dict from each item's id to its features, not {candidates!r:.80}.")
    return request


def _decision(reply: dict[str, Any], candidates: Mapping[Any, Any] | None) -> ServedDecision:
    """JSON's keys are text, so a candidate whose id is a number is given back as that number."""
    own_ids = {str(item): item for item in candidates or ()}
    return ServedDecision(reply["id"], own_ids.get(str(reply["action"]), reply["action"]), reply["propensity"])


def _entries(name: str, part: Any) -> list[Any]:
    """One for each row. Tables of pandas, polars and Arrow, and a dict of columns, would each iterate by column."""
    if hasattr(part, "iloc") and part.ndim == 2:
        is_unnamed = list(part.columns) == list(range(part.shape[1]))
        return part.to_numpy().tolist() if is_unnamed else part.to_dict("records")
    for method in ("to_dicts", "to_pylist"):
        if hasattr(part, method):
            return getattr(part, method)()
    if getattr(getattr(part, "dtype", None), "names", None):
        part = {column: part[column] for column in part.dtype.names}
    if isinstance(part, Mapping):
        columns = {f"{name}[{column!r}]": values for column, values in part.items()}
        return [dict(zip(part, row, strict=True)) for row in _rows(**columns)]
    if isinstance(part, str | bytes) or not hasattr(part, "__iter__"):
        raise InputError(f"{name} must have an entry for each row, and cannot be {part!r:.80}.")
    return list(part)


def _rows(**parts: Any) -> list[tuple[Any, ...]]:
    given = {name: _entries(name, part) for name, part in parts.items() if part is not None}
    lengths = {name: len(entries) for name, entries in given.items()}
    if len(set(lengths.values())) != 1:
        raise InputError(f"The batch's parts differ in length: {lengths}.")
    blank = [None] * max(lengths.values())
    return list(zip(*(given.get(name, blank) for name in parts), strict=True))


def _as_json(value: Any) -> Any:
    if hasattr(value, "iloc") and value.ndim == 1 and all(isinstance(name, str) for name in value.index):
        return value.to_dict()
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ == "NAType":
        return None
    if type(value).__name__ == "UUID":
        return str(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if hasattr(value, "__float__") and not isinstance(value, complex):
        return float(value)
    raise InputError(f"A request holds numbers, text, lists and dicts, not {value!r:.80}.")
