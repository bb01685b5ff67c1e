"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from backtrail.policy import RowError
from backtrail.serving.errors import Refusal
from backtrail.serving.middleware import TokenAndMetrics
from backtrail.serving.schema import openapi
from backtrail.serving.service import Service
from backtrail.spec import LogError, parse_size

_ROUTES = "The routes are POST /act, POST /reward, GET /health, GET /metrics and GET /docs."
_REWARD_BYTES = 1_000_000


def build_app(service: Service, token: str | None) -> FastAPI:
    """The app closes the service when it stops."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(service.follow())
        yield
        following.cancel()
        service.close()

    # The OpenAPI page comes with its own scripts, and so asks no other host for anything.
    app = FastAPIOffline(
        title="backtrail",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url="/docs/redirect",
        swagger_ui_parameters={"validatorUrl": None},
        redirect_slashes=False,
        lifespan=lifespan,
    )
    limit = parse_size(service.options.max_body)

    act = _Act(service, limit)

    async def reward(request: Request) -> Response:
        key = request.headers.get("idempotency-key")
        return _json(service.reward(await _body(request.receive, min(limit, _REWARD_BYTES)), key))

    async def health(request: Request) -> Response:
        found = service.health()
        return _json(found, 200 if found["status"] == "ok" else 503)

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    documentation = len(app.router.routes)
    app.add_route("/act", act, ["POST"])  # type: ignore[arg-type]
    app.add_route("/reward", reward, ["POST"])
    app.add_route("/health", health, ["GET"])
    app.add_route("/metrics", metrics, ["GET"])
    # Routes are tried in order, so the busy ones go first.
    app.router.routes[:] = app.router.routes[documentation:] + app.router.routes[:documentation]
    app.openapi = lambda: openapi(service.served, service.options.max_rows, bool(token))  # type: ignore[method-assign]
    for kind in (Refusal, LogError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(TokenAndMetrics, token=token, metrics=service.metrics, act=act)
    return app


class _Act:
    """`POST /act` as a bare ASGI app, since a framework's layers take as long as a decision.

    The schema changes with the policy, so bodies are checked by hand and not by FastAPI.
    """

    def __init__(self, service: Service, limit: int) -> None:
        self._service, self._limit, self._client = service, limit, None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Two requests in a row from one connection suggest that no other is waiting.
        earlier, self._client = self._client, scope.get("client")
        alone = earlier is not None and earlier == self._client
        try:
            answer = await self._service.act(await _body(receive, self._limit), alone)
        except (Refusal, LogError) as error:
            return await (await _refuse(None, error))(scope, receive, send)
        body = to_json(answer, inf_nan_mode="null")
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        return await send({"type": "http.response.body", "body": body})


async def _body(receive: Receive, limit: int) -> bytes:
    """Reading stops at the limit, whatever length was announced."""
    parts, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise Refusal(400, "The connection closed before the body was complete.", "body")
        parts.append(message.get("body", b""))
        size, more = size + len(parts[-1]), message.get("more_body", False)
        if size > limit:
            raise Refusal(413, f"The body is larger than the limit of {limit:,} bytes.", "body")
    return b"".join(parts)


def _json(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content, inf_nan_mode="null"), status, headers, "application/json")


async def _refuse(request: Request | None, error: Exception) -> Response:
    refusal, headers = Refusal(500, "The server failed; its output has the details."), None
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, RowError):
        refusal = Refusal(422, str(error), error.field, error.row)
    elif isinstance(error, LogError):  # A rule has no action for some row.
        refusal = Refusal(422, str(error), "rows")
    elif isinstance(error, HTTPException):
        refusal, headers = Refusal(error.status_code, f"{error.detail}. {_ROUTES}"), error.headers
    # Its frames hold the parsed body, in a cycle that the collector may not reach for long.
    error.__traceback__ = None if refusal.status != 500 else error.__traceback__
    return _json(refusal.to_dict(), refusal.status, headers)
