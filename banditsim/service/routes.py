"""The service's requests and replies, from which its OpenAPI description is made."""

import secrets
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Body, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException

from banditsim.errors import DuplicateError, InputError, LimitError, StorageError, UnknownIdError
from banditsim.online.live.experiment import Experiment
from banditsim.outputs import strict_json
from banditsim.report.html import page
from banditsim.service.guard import Guard, error_reply, json_reply
from banditsim.version import __version__

BATCH_ROWS = 10_000
REFRESH_SECONDS = 5

_STATUSES = {UnknownIdError: 404, DuplicateError: 409, StorageError: 507}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
}

Id = Annotated[str | int, Field(description="Text or a whole number.")]
Label = Annotated[str | int | float | bool, Field(description="An action's label.")]
Number = float | bool


class _Request(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class DecisionRequest(_Request):
    context: dict[str, Any] | list[Any] | None = Field(None, description="Named numbers and categories, or numbers.")
    id: Id | None = Field(None, description="By default one is drawn. A repeated id gets its first reply.")
    unit: Id | None = Field(None, description="Who the decision is for, if they may come back.")
    available: list[Label] | None = Field(None, description="The actions to choose from. By default, all on offer.")


class RewardRequest(_Request):
    id: Id
    reward: Number
    metrics: dict[str, Number | None] | None = Field(None, description="Other outcomes, such as guardrails watch.")


class DiscardRequest(_Request):
    id: Id


class RetireRequest(_Request):
    action: Label


class AddRequest(RetireRequest):
    features: dict[str, Any] | None = Field(None, description="Needed if the other actions have features.")


class DecisionReply(BaseModel):
    id: Id
    action: Label
    propensity: float = Field(description="The probability with which the action was drawn.")


class RewardReply(BaseModel):
    taken: int = Field(description="How many rewards were taken: not those after their window, nor exact repeats.")


class ActionsReply(BaseModel):
    actions: list[Label] = Field(description="The actions now on offer.")


class ErrorReply(BaseModel):
    error: str = Field(description="The cause. Nothing was changed.")
    type: str = Field(description="InputError, LimitError, UnknownIdError, DuplicateError or StorageError.")


class _QuickRoute(APIRoute):
    """A valid single request skips FastAPI's general handling, which takes longer than the decision does."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        general, model = super().get_route_handler(), self.endpoint.__annotations__.get("request")
        if model is None:
            return general

        async def handle(request: Request) -> Response:
            try:
                parsed = model.model_validate_json(await request.body())
            except ValidationError:
                return await general(request)
            return await self.endpoint(parsed)

        return handle


class _StatusPage:
    """Drawing takes far longer than a decision, so viewers share one page, which is redrawn only now and then."""

    _PATIENCE = 10  # the page is kept for this many times as long as it took to draw

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._lock = experiment, threading.Lock()
        self._html, self._due = "", 0.0

    def html(self) -> str:
        with self._lock:
            if (started := time.monotonic()) >= self._due:
                self._html = page(self._experiment.document(), refresh=REFRESH_SECONDS)
                self._due = started + min(self._PATIENCE * (time.monotonic() - started), REFRESH_SECONDS - 1)
            return self._html


def create_app(experiment: Experiment, *, token: str | None = None) -> Guard:
    """Calls that change the experiment run on the event loop, one after another: each takes microseconds."""
    app = FastAPI(
        title=experiment.title,
        version=__version__,
        description="An experiment served by banditsim.",
        docs_url=None,  # these pages load scripts from elsewhere
        redoc_url=None,
        responses={"4XX": {"model": ErrorReply}, 507: {"model": ErrorReply}},
        exception_handlers=dict.fromkeys((InputError, RequestValidationError, HTTPException, Exception), _refuse),
        generate_unique_id_function=lambda route: route.name,
    )
    app.router.route_class = _QuickRoute
    status_page = _StatusPage(experiment)

    @app.post("/decide", response_model=DecisionReply)
    async def decide(request: DecisionRequest) -> Response:
        """Choose an action."""
        made = experiment.decide(request.context, request.available, unit=request.unit, id=_id_of(request))
        return json_reply({"id": made.id, "action": made.action, "propensity": made.propensity})

    @app.post("/observe", response_model=RewardReply)
    async def observe(request: RewardRequest) -> Response:
        """Report a reward. An exact repeat is harmless; a different reward gets 409, and an unknown id 404."""
        taken = experiment.observe(request.id, request.reward, request.metrics, allow_repeat=True)
        return json_reply({"taken": int(taken)})

    @app.post("/decide_batch", response_model=list[DecisionReply])
    async def decide_batch(requests: Annotated[list[DecisionRequest], Body(max_length=BATCH_ROWS)]) -> Response:
        """Choose an action for each request: for all, or for none."""
        contexts, available, units = ([getattr(r, name) for r in requests] for name in ("context", "available", "unit"))
        made = experiment.decide_batch(contexts, available, units=units, ids=list(map(_id_of, requests)))
        rows = zip(made.id.tolist(), made.action.tolist(), made.propensity.tolist(), strict=True)
        return json_reply([dict(zip(DecisionReply.model_fields, row, strict=True)) for row in rows])

    @app.post("/observe_batch", response_model=RewardReply)
    async def observe_batch(requests: Annotated[list[RewardRequest], Body(max_length=BATCH_ROWS)]) -> Response:
        """Report several rewards: all, or none."""
        ids, rewards = [request.id for request in requests], [request.reward for request in requests]
        metrics = [request.metrics for request in requests]
        return json_reply({"taken": experiment.observe_batch(ids, rewards, metrics, allow_repeat=True)})

    @app.post("/discard", response_model=RewardReply)
    async def discard(request: DiscardRequest) -> Response:
        """Give up on a decision's reward, so that it no longer holds the intervals back."""
        experiment.discard(request.id, allow_repeat=True)
        return json_reply({"taken": 0})

    @app.post("/add_action", response_model=ActionsReply)
    async def add_action(request: AddRequest) -> Response:
        """Put a new action on offer."""
        experiment.add_action(request.action, request.features, allow_repeat=True)
        return json_reply({"actions": experiment.on_offer})

    @app.post("/retire_action", response_model=ActionsReply)
    async def retire_action(request: RetireRequest) -> Response:
        """Stop choosing an action. Its pending decisions still take their rewards."""
        experiment.retire_action(request.action, allow_repeat=True)
        return json_reply({"actions": experiment.on_offer})

    @app.get("/status", response_model=dict[str, Any])
    async def status() -> Response:
        """The intervals, the actions and the verdict: the object that `--json` prints."""
        return Response(strict_json(experiment.to_dict()), media_type="application/json")

    @app.get("/health", response_model=dict[str, Any])
    async def health() -> Response:
        """200 while the service can write to its folder."""
        experiment.check_writable()
        return json_reply({"ok": True, "steps": experiment.steps})

    @app.get("/", response_class=HTMLResponse)
    def status_for_people() -> Response:
        """A page that refreshes itself."""
        return HTMLResponse(status_page.html(), headers=_PAGE_HEADERS)

    return Guard(app, token)


def _id_of(request: DecisionRequest) -> str | int:
    """A drawn id, unlike a count, means nothing to any other experiment."""
    return secrets.token_hex(12) if request.id is None else request.id


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        too_long = error.errors()[0]["type"] == "too_long"
        return error_reply(413 if too_long else 400, (LimitError if too_long else InputError)(_complaint(error)))
    if isinstance(error, HTTPException):
        hint = "" if error.status_code == 400 else " GET /openapi.json lists the routes."
        cause = InputError(f"{request.method} {request.url.path}: {error.detail}.{hint}")
        return error_reply(error.status_code, cause, error.headers)
    return error_reply(_STATUSES.get(type(error), 400) if isinstance(error, InputError) else 500, error)


_KINDS = {
    "context": "an object, a list of numbers or null",
    "id": "text or a whole number",
    "unit": "text or a whole number",
    "available": "a list of actions",
    "reward": "a number",
    "metrics": "an object of names and numbers",
    "action": "text or a number",
    "features": "an object",
}


def _complaint(invalid: RequestValidationError) -> str:
    error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
    kind, (_, *place) = error["type"], error["loc"]
    if kind == "json_invalid":
        return f"The body is not valid JSON: {error['ctx']['error']}, at character {place[0]}."
    if kind == "too_long":
        return f"The batch has {len(error['input']):,} rows, past the limit of {BATCH_ROWS:,}. Send smaller batches."
    row = f"Row {place.pop(0)}: " if place and isinstance(place[0], int) else ""
    if not place:
        return f"{row}The request must be a JSON {'list' if kind == 'list_type' else 'object'}."
    if kind == "extra_forbidden" or place[0] not in _KINDS:
        return f"{row}This request has no field {place[0]!r:.60}."
    if kind == "missing":
        return f"{row}{place[0]} is missing."
    return f"{row}{place[0]} must be {_KINDS[place[0]]}, not {error['input']!r:.60}."
