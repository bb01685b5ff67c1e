"""What every request passes first: the token, and the clock and counter behind the metrics."""

import base64
import binascii
import secrets
import time
from collections.abc import Awaitable

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from backtrail.serving.errors import Refusal
from backtrail.serving.metrics import Metrics

_COUNTED = frozenset({"/act", "/reward", "/health", "/metrics"})
# Asking for Basic too makes a browser prompt for the token, so that the OpenAPI page opens.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="backtrail", Bearer realm="backtrail"'}


class TokenAndMetrics:
    """It hands `POST /act` straight to `act`, and all else to the framework's router."""

    def __init__(self, app: ASGIApp, token: str | None, metrics: Metrics, act: ASGIApp) -> None:
        self._app, self._metrics, self._act = app, metrics, act
        self._token = token.encode() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        def noting(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        answer = self._act if scope["path"] == "/act" and scope["method"] == "POST" else self._app
        if refusal := self._refusal(scope):
            challenge = _CHALLENGE if refusal.status == 401 else None
            answer = JSONResponse(refusal.to_dict(), refusal.status, challenge)
        try:
            await answer(scope, receive, noting)
        finally:
            route = scope["path"] if scope["path"] in _COUNTED else "other"
            self._metrics.request(route, status, time.perf_counter() - start)
        return None

    def _refusal(self, scope: Scope) -> Refusal | None:
        if scope["path"] == "/health":
            return None
        headers = dict(scope["headers"])
        authorization = headers.get(b"authorization", b"")
        if self._token and not secrets.compare_digest(_token_in(authorization), self._token):
            message = "This server needs the header 'Authorization: Bearer TOKEN' with its token."
            return Refusal(401, message, "Authorization")
        # Else any page open in a browser on this machine could write to the decision log.
        if headers.get(b"sec-fetch-site") == b"cross-site" and scope["method"] == "POST":
            return Refusal(403, "Pages of other sites may not post to this server.", "Origin")
        return None


def _token_in(authorization: bytes) -> bytes:
    scheme, _, value = authorization.partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    try:
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
