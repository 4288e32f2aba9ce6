"""What the service does with each request."""

import secrets
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, Response
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException

from banditsim.errors import DuplicateError, InputError, LimitError, StorageError, UnknownIdError
from banditsim.online.live.experiment import Experiment
from banditsim.outputs import strict_json
from banditsim.report.live import LivePage, content_policy
from banditsim.service import messages
from banditsim.service.guard import Guard, error_reply, json_reply
from banditsim.version import __version__

REFRESH_SECONDS = 5

_STATUSES = {UnknownIdError: 404, DuplicateError: 409, StorageError: 507}


class _CheckedRoute(APIRoute):
    """Bodies go through `read_body`. FastAPI's own handling takes longer than a decision does, and has no limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if "body" not in self.endpoint.__annotations__:
            return super().get_route_handler()
        kind = TypeAdapter(self.endpoint.__annotations__["body"])

        async def handle(request: Request) -> Response:
            try:
                body = messages.read_body(await request.body(), kind)
            except LimitError as error:
                return error_reply(413, error)
            return await self.endpoint(body)

        return handle


def create_app(
    experiment: Experiment, *, token: str | None = None, check_health: Callable[[], None] | None = None
) -> Guard:
    """Calls that change the experiment run on the event loop, one after another: each takes microseconds.

    check_health: raises a `StorageError` while the service cannot keep what it is told.
    """
    app = FastAPI(
        title=experiment.title,
        version=__version__,
        description="An experiment served by banditsim.",
        docs_url=None,  # these pages load scripts from elsewhere
        redoc_url=None,
        responses={"4XX": {"model": messages.ErrorReply}, 507: {"model": messages.ErrorReply}},
        exception_handlers=dict.fromkeys((InputError, HTTPException, Exception), _refuse),
        generate_unique_id_function=lambda route: route.name,
    )
    app.router.route_class = _CheckedRoute
    _add_calls(app, experiment)
    _add_readings(app, experiment, check_health or experiment.check_writable)
    return Guard(app, token)


def _add_calls(app: FastAPI, experiment: Experiment) -> None:
    @app.post("/decide", response_model=messages.DecisionReply)
    async def decide(body: messages.DecisionRequest) -> Response:
        """Choose an action. A repeated id gets its first reply, or 409 if it was used for another unit or offer."""
        made = experiment.decide(
            body.context, body.available, unit=body.unit, id=_id_of(body), candidates=body.candidates
        )
        return json_reply({"id": made.id, "action": made.action, "propensity": made.propensity})

    @app.post("/observe", response_model=messages.RewardReply)
    async def observe(body: messages.RewardRequest) -> Response:
        """Report a reward. An exact repeat is harmless; a different reward gets 409, and an unknown id 404."""
        taken = experiment.observe(body.id, body.reward, body.metrics, allow_repeat=True)
        return json_reply({"taken": int(taken)})

    @app.post("/decide_batch", response_model=list[messages.DecisionReply])
    async def decide_batch(body: messages.DecisionBatch) -> Response:
        """Choose an action for each request: for all, or for none."""
        made = experiment.decide_batch(
            [row.context for row in body],
            [row.available for row in body],
            units=[row.unit for row in body],
            ids=[_id_of(row) for row in body],
            candidates=messages.candidates_of(body),
        )
        rows = zip(made.id.tolist(), made.action.tolist(), made.propensity.tolist(), strict=True)
        return json_reply([{"id": id, "action": action, "propensity": propensity} for id, action, propensity in rows])

    @app.post("/observe_batch", response_model=messages.RewardReply)
    async def observe_batch(body: messages.RewardBatch) -> Response:
        """Report several rewards: all, or none."""
        taken = experiment.observe_batch(
            [row.id for row in body], [row.reward for row in body], [row.metrics for row in body], allow_repeat=True
        )
        return json_reply({"taken": taken})

    @app.post("/discard", response_model=messages.RewardReply)
    async def discard(body: messages.DiscardRequest) -> Response:
        """Give up on a decision's reward, so that it no longer holds the intervals back."""
        experiment.discard(body.id, allow_repeat=True)
        return json_reply({"taken": 0})

    @app.post("/add_action", response_model=messages.ActionsReply)
    async def add_action(body: messages.AddRequest) -> Response:
        """Put a new action on offer."""
        experiment.add_action(body.action, body.features, allow_repeat=True)
        return json_reply({"actions": experiment.on_offer})

    @app.post("/retire_action", response_model=messages.ActionsReply)
    async def retire_action(body: messages.RetireRequest) -> Response:
        """Stop choosing an action, for good. Its pending decisions still take their rewards."""
        experiment.retire_action(body.action, allow_repeat=True)
        return json_reply({"actions": experiment.on_offer})


def _add_readings(app: FastAPI, experiment: Experiment, check_health: Callable[[], None]) -> None:
    page = LivePage(REFRESH_SECONDS, "the service")

    @app.get("/status", response_model=dict[str, Any])
    async def status() -> Response:
        """The intervals, the actions and the verdict: the object that `--json` prints."""
        return Response(strict_json(experiment.to_dict()), media_type="application/json")

    @app.get("/health", response_model=dict[str, Any])
    async def health() -> Response:
        """200 while the service can write to its folder, and otherwise 507."""
        check_health()
        return json_reply({"ok": True, "steps": experiment.steps})

    @app.get("/", response_class=HTMLResponse)
    def status_for_people() -> Response:
        """A page that keeps itself up to date."""
        try:
            check_health()
            trouble = []
        except StorageError as error:
            trouble = ["The service cannot save its data, and needs attention now.", str(error)]
        html = page.html(experiment.document, trouble=trouble, last_event=("decision", experiment.last_decision_time))
        return HTMLResponse(html, headers={"Content-Security-Policy": content_policy(), "Cache-Control": "no-store"})


def _id_of(request: messages.DecisionRequest) -> str | int:
    """A drawn id, unlike a count, means nothing to any other experiment."""
    return secrets.token_hex(12) if request.id is None else request.id


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        cause = InputError(f"{request.method} {request.url.path}: {error.detail}. GET /openapi.json lists the routes.")
        return error_reply(error.status_code, cause, error.headers)
    return error_reply(_STATUSES.get(type(error), 400) if isinstance(error, InputError) else 500, error)
