"""Answers as JSON, and as server-sent events."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

import pydantic_core
from starlette.responses import Response, StreamingResponse

from .errors import HttpError, as_http_error


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(pydantic_core.to_json(content), status, headers, "application/json")


def error_response(error: HttpError) -> Response:
    return json_response(error.body, error.status, error.headers)


async def event_stream(events: AsyncIterator[Any]) -> Response:
    """Wait for the first event, so that a request that fails before it gets its status.

    A later failure is the last event, which OpenAI's clients raise as an error.
    """
    first = await anext(events)

    async def lines() -> AsyncIterator[bytes]:
        yield _event(first)
        try:
            async for event in events:
                yield _event(event)
        except Exception as error:
            yield _event(as_http_error(error).body)
        else:
            yield b"data: [DONE]\n\n"

    # The second header keeps nginx from holding the events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), headers=headers, media_type="text/event-stream")


def _event(content: Any) -> bytes:
    # Some clients also end a line at Unicode's own separators, so those are escaped.
    return b"data: " + pydantic_core.to_json(content, ensure_ascii=True) + b"\n\n"
