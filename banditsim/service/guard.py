"""Who may call the service, and how much they may send."""

import base64
import hmac
import ipaddress
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from banditsim.errors import InputError, LimitError

BODY_BYTES = 8_000_000
SHORTEST_TOKEN = 8
_MESSAGE_CHARACTERS = 2_000
_PROXY_HEADERS = frozenset(
    (b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip")
)


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower().rstrip(".") == "localhost"


def check_access(host: str, token: str | None) -> None:
    """Refuse to listen where strangers could drive the experiment."""
    if token is None and not is_loopback(host):
        raise InputError(
            f"--host {host} lets other machines in, so it needs a token: set BANDITSIM_TOKEN, or give --token."
        )
    if token is not None and not (len(token) >= SHORTEST_TOKEN and all("!" <= letter <= "~" for letter in token)):
        raise InputError(f"The token must be at least {SHORTEST_TOKEN} ASCII letters, digits or signs, with no space.")


def json_reply(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, media_type="application/json")


def error_reply(status: int, error: Exception, headers: Mapping[str, str] | None = None) -> Response:
    """A message may quote what was sent, which can be megabytes."""
    return json_reply({"error": str(error)[:_MESSAGE_CHARACTERS], "type": type(error).__name__}, status, headers)


def _too_large() -> Response:
    message = f"The request's body is past the limit of {BODY_BYTES:,} bytes. Send smaller batches."
    return error_reply(413, LimitError(message))


class Guard:
    """Middleware before every route.

    A page on another site cannot drive the service: a browser names that site in `Origin`, and asks our leave, which
    it never gets, before it sends JSON. With no token, `Host` must be this machine, or a site could point its own name
    at the loopback address and count as ours. Nor may a proxy have passed the request on, since it lets anyone in.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token and token.encode()
        self._known_host: bytes | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        refusal = self._refusal(scope["method"], dict(scope["headers"]))
        if refusal is not None:
            return await refusal(scope, receive, send)
        body = bytearray()
        has_more = True
        while has_more:
            message = await receive()
            if message["type"] != "http.request":
                return None
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
            if len(body) > BODY_BYTES:
                return await _too_large()(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, receive_again, send)

    def _refusal(self, method: str, headers: dict[bytes, bytes]) -> Response | None:
        host = headers.get(b"host", b"localhost")
        if self._token:
            if not hmac.compare_digest(_token_in(headers.get(b"authorization", b"")), self._token):
                message = "Send the service's token as `Authorization: Bearer TOKEN`, or as the password in a browser."
                return error_reply(401, InputError(message), {"WWW-Authenticate": 'Basic realm="banditsim"'})
        elif not _PROXY_HEADERS.isdisjoint(headers):
            message = (
                "This request came through a proxy, so the service needs a token. Restart it with BANDITSIM_TOKEN."
            )
            return error_reply(403, InputError(message))
        elif host != self._known_host:
            if not is_loopback(_host_name(host)):
                return error_reply(403, InputError("With no token, the Host must be localhost or a loopback address."))
            self._known_host = host
        if b"origin" in headers and headers[b"origin"].partition(b"://")[2] != host:
            return error_reply(403, InputError("The request's Origin is another site. Call from your server instead."))
        if method == "POST":
            if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
                return error_reply(415, InputError("The body must be JSON, with `Content-Type: application/json`."))
            if int(headers.get(b"content-length", 0)) > BODY_BYTES:
                return _too_large()
        return None


def _host_name(header: bytes) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{header.decode()}").hostname or ""
    return ""


def _token_in(authorization: bytes) -> bytes:
    scheme, _, value = authorization.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip() if scheme.lower() == b"bearer" else b""
