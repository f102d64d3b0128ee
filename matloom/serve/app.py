"""The web application: its routes, and what every request goes through."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import AccessRules
from .bodies import RequestFields, fields_of
from .endpoints.completions import ChatFields, CompletionFields, chat, completions
from .endpoints.embeddings import EmbeddingFields, embeddings
from .endpoints.reranking import RerankFields, rerank
from .endpoints.transcriptions import TranscriptionFields, transcriptions
from .errors import HttpError, as_http_error
from .jobs import Ticket
from .responses import error_response, json_response
from .service import Service

_Handler = Callable[[Service, Ticket, Any], Awaitable[Response]]

_POSTS: dict[str, tuple[type[RequestFields], _Handler]] = {
    "/v1/chat/completions": (ChatFields, chat),
    "/v1/completions": (CompletionFields, completions),
    "/v1/embeddings": (EmbeddingFields, embeddings),
    "/v1/audio/transcriptions": (TranscriptionFields, transcriptions),
    "/v1/audio/translations": (TranscriptionFields, partial(transcriptions, task="translate")),
    "/v1/rerank": (RerankFields, rerank),
    "/v2/rerank": (RerankFields, rerank),
    "/rerank": (RerankFields, rerank),
}
#: Probes send no key, and these say only how many boards work.
_HEALTH = ("/health", "/v1/health")
#: The metrics count any other path as one, so that clients cannot make them grow.
_COUNTED = {*_POSTS, *_HEALTH, "/v1/models", "/metrics"}
#: nginx's status for a request whose client left before the end of the answer.
_CLIENT_LEFT = 499


def application(service: Service, rules: AccessRules) -> Starlette:
    routes = [
        Route(path, _Endpoint(service, kind, handler), methods=["POST"])
        for path, (kind, handler) in _POSTS.items()
    ]
    routes += [Route(path, partial(_health, service)) for path in _HEALTH]
    routes += [
        Route("/v1/models", partial(_models, service)),
        Route("/v1/models/{name:path}", partial(_model, service)),
        Route("/metrics", partial(_metrics, service)),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(_Gate, service, rules)],
        exception_handlers={HTTPException: _refuse_route},
    )


@dataclass
class _Gate:
    """Checks who sent a request, answers any failure in OpenAI's form, and counts the outcome."""

    app: ASGIApp
    service: Service
    rules: AccessRules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, path, headers = time.monotonic(), scope["path"], Headers(scope=scope)
        status, is_whole = None, False

        async def send_and_note(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = "body" in message and not message.get("more_body")
            await send(message)

        try:
            self.rules.check_sender(headers)
            if path not in _HEALTH:
                self.rules.check_key(headers)
            with suppress(ClientDisconnect):
                await self.app(scope, receive, send_and_note)
        except Exception as error:
            if status is not None:
                raise
            await error_response(as_http_error(error))(scope, receive, send_and_note)
        finally:
            outcome = status if status and is_whole else _CLIENT_LEFT
            counted = path if path in _COUNTED else "other"
            self.service.metrics.count_request(counted, outcome, time.monotonic() - start)


@dataclass
class _Endpoint:
    """A route that uses the boards. A request holds a place until it ends, or its client leaves."""

    service: Service
    kind: type[RequestFields]
    handler: _Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The place comes first, so that the queue's limit also bounds the bodies in memory.
        with self.service.queue.admit() as ticket:
            async with fields_of(scope, receive, self.kind) as fields:
                answering = asyncio.create_task(self._answer(ticket, fields, scope, send))
                leaving = asyncio.create_task(_wait_for_disconnect(receive))
                try:
                    await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                    if answering.done():
                        answering.result()
                finally:
                    answering.cancel()
                    leaving.cancel()

    async def _answer(self, ticket: Ticket, fields: Any, scope: Scope, send: Send) -> None:
        response = await self.handler(self.service, ticket, fields)
        # A stream would listen for the disconnect too. It is given a future that never ends.
        await response(scope, asyncio.get_running_loop().create_future, send)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _refuse_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    if error.status_code == 404:
        message = f"There is no such path. This server has /v1/models, {', '.join(_POSTS)}."
        return error_response(HttpError(404, "unknown_url", message))
    if error.status_code == 405 and error.headers:
        message = f"This path takes {error.headers['Allow']}, not {request.method}."
        return json_response(HttpError(405, "invalid_method", message).body, 405, error.headers)
    return error_response(as_http_error(error))


async def _health(service: Service, request: Request) -> Response:
    boards, up = len(service.boards), sum(board.is_up for board in service.boards)
    status = "ok" if up == boards else "degraded" if up else "unavailable"
    return json_response({"status": status, "boards": boards, "boards_up": up}, 200 if up else 503)


async def _models(service: Service, request: Request) -> Response:
    models = service.models
    return json_response({"object": "list", "data": [models.describe(each) for each in models]})


async def _model(service: Service, request: Request) -> Response:
    models = service.models
    return json_response(models.describe(models.named(request.path_params["name"])))


async def _metrics(service: Service, request: Request) -> Response:
    text = prometheus_client.generate_latest(service.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
