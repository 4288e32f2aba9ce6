"""The client of a served experiment. It loads nothing heavy, so that a web worker starts quickly."""

import json
import os
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import urllib3

from banditsim.errors import DuplicateError, InputError, LimitError, StorageError, UnknownIdError, check_number

TOKEN_VARIABLE = "BANDITSIM_TOKEN"
_ERRORS = {kind.__name__: kind for kind in (InputError, LimitError, UnknownIdError, DuplicateError, StorageError)}
_GATEWAY_STATUSES = (502, 503, 504)  # what a proxy answers while the service restarts
_LONGEST_PAUSE = 0.25


class ServedDecision(NamedTuple):
    id: str | int
    action: Any
    propensity: float


class Client:
    """A served experiment, with the calls of `Experiment`. Safe in several threads, and in forked workers."""

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self.url, self.timeout = str(url).rstrip("/"), check_number("timeout", timeout, above=0)
        try:
            parts = urllib3.util.parse_url(self.url)
        except ValueError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host:
            raise InputError(f"The service's address must be like http://127.0.0.1:8000, not {url!r}.")
        self._prefix, self._headers = parts.path or "", {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._pools: dict[int, urllib3.HTTPConnectionPool] = {}  # by process, since a fork must not share a socket

    def decide(
        self,
        context: Any = None,
        available: Sequence[Any] | None = None,
        *,
        unit: str | int | None = None,
        id: str | int | None = None,
    ) -> ServedDecision:
        """Ask for a decision. Without an `id` the client draws one, so that a retry cannot decide twice."""
        return ServedDecision(**self._call("/decide", _decision_request(context, available, unit, id)))

    def decide_batch(
        self,
        contexts: Any,
        available: Iterable[Sequence[Any] | None] | None = None,
        *,
        units: Iterable[str | int | None] | None = None,
        ids: Iterable[str | int | None] | None = None,
    ) -> list[ServedDecision]:
        """`decide` for each row of a list, an array or a data frame, in one request."""
        rows = contexts.to_dict("records") if hasattr(contexts, "iloc") else contexts
        requests = [_decision_request(*row) for row in _rows(contexts=rows, available=available, units=units, ids=ids)]
        return [ServedDecision(**reply) for reply in self._call("/decide_batch", requests)]

    def observe(self, id: str | int, reward: float, metrics: Mapping[str, float] | None = None) -> bool:
        """Report a reward. False if it came after its window, or exactly repeats one that was taken."""
        return bool(self._call("/observe", {"id": id, "reward": reward, "metrics": metrics})["taken"])

    def observe_batch(
        self, ids: Iterable[str | int], rewards: Iterable[float], metrics: Mapping[str, Iterable[float]] | None = None
    ) -> int:
        """`observe` for each pair, in one request: all or none. Returns how many rewards were taken."""
        names = list(metrics or {})
        columns = {f"metrics[{name!r}]": (metrics or {})[name] for name in names}
        requests = [
            {"id": id, "reward": reward, "metrics": dict(zip(names, values, strict=True))}
            for id, reward, *values in _rows(ids=ids, rewards=rewards, **columns)
        ]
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
        method, body = ("GET", None) if request is None else ("POST", json.dumps(request, default=_as_json).encode())
        if (pool := self._pools.get(os.getpid())) is None:
            pool = self._pools[os.getpid()] = urllib3.connection_from_url(self.url, maxsize=32, retries=False)
        deadline, pause = time.monotonic() + self.timeout, 0.005
        while (left := deadline - time.monotonic()) > 0:
            try:
                reply = pool.urlopen(method, self._prefix + path, body, self._headers, timeout=left, redirect=False)
                if reply.status not in _GATEWAY_STATUSES:
                    return self._content(reply)
                problem: object = f"status {reply.status}"
            except urllib3.exceptions.HTTPError as error:
                problem = error.__cause__ or error
            time.sleep(max(min(pause := min(2 * pause, _LONGEST_PAUSE), deadline - time.monotonic()), 0))
        raise ConnectionError(f"No answer from {self.url} in {self.timeout:g} seconds ({problem}).")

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
        if (pool := self._pools.pop(os.getpid(), None)) is not None:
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


def _decision_request(context: Any, available: Any, unit: Any, id: Any) -> dict[str, Any]:
    return {"context": context, "available": available, "unit": unit, "id": secrets.token_hex(12) if id is None else id}


def _rows(**columns: Iterable[Any] | None) -> Iterable[tuple[Any, ...]]:
    given = {name: list(column) for name, column in columns.items() if column is not None}
    if len(lengths := set(map(len, given.values()))) != 1:
        raise InputError(f"The batch's parts differ in length: { {name: len(part) for name, part in given.items()} }.")
    blank = [None] * lengths.pop()
    return zip(*(given.get(name, blank) for name in columns), strict=True)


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
